"""Scoring, finding and using pruning masks.

A mask maps parameter names to tensors of their shapes, in which True or 1 means keep.
"""

from hyperloss.pruning._applying import apply_mask, make_permanent
from hyperloss.pruning._files import load_mask, save_mask
from hyperloss.pruning._finding import find_mask
from hyperloss.pruning._scores import Scores
from hyperloss.pruning._scoring import score_masks
from hyperloss.pruning._summary import Summary, summarize

__all__ = [
    "Scores",
    "Summary",
    "apply_mask",
    "find_mask",
    "load_mask",
    "make_permanent",
    "save_mask",
    "score_masks",
    "summarize",
]
