"""Training K sets at once, and keeping earlier weights."""
