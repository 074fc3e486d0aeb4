"""Changing a module under its optimiser: freezing parts of it, and resizing it."""
