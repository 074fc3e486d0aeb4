"""Changing a module during training, with its optimiser state: freezing and resizing."""
