"""Masks over the training examples: `score_examples` and its check."""
