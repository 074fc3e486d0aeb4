"""What the user's code runs in: a private copy of the module, write protection, random streams."""
