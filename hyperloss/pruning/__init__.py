"""Scoring, finding and using pruning masks.

A mask maps parameter names to tensors of their shapes, in which True or 1 means keep.
"""

from hyperloss.pruning._applying import apply_mask, make_permanent
from hyperloss.pruning._examples.checking import ExampleCheck
from hyperloss.pruning._examples.scoring import score_examples
from hyperloss.pruning._files import load_mask, load_pruned, save_mask, save_pruned
from hyperloss.pruning._finding import find_mask
from hyperloss.pruning._groups.listing import Groups, list_groups
from hyperloss.pruning._groups.shrinking import shrink
from hyperloss.pruning._refit.masks import refit
from hyperloss.pruning._scores import Scores
from hyperloss.pruning._scoring import score_masks
from hyperloss.pruning._summary import Summary, summarize
from hyperloss.pruning._top_mask import top_mask

__all__ = [
    "ExampleCheck",
    "Groups",
    "Scores",
    "Summary",
    "apply_mask",
    "find_mask",
    "list_groups",
    "load_mask",
    "load_pruned",
    "make_permanent",
    "refit",
    "save_mask",
    "save_pruned",
    "score_examples",
    "score_masks",
    "shrink",
    "summarize",
    "top_mask",
]
