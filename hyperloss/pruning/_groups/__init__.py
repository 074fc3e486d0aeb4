"""Structured pruning: whole channels, heads and feed-forward units, to a budget."""
