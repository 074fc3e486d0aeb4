"""What the user's code runs in: a private copy of the module, a write guard, random streams."""
