"""Evaluate one unmodified `nn.Module` at K parameter sets at once, differentiably."""

from hyperloss import (
    _compatibility,  # noqa: F401
    heads,
    optim,
    pruning,
)
from hyperloss._core.errors import BatchingError, BatchingWarning
from hyperloss._core.layout import Layout
from hyperloss._editing.freeze import freeze, unfreeze
from hyperloss._editing.resize import resize
from hyperloss._editing.resize.loading import load_resized
from hyperloss._editing.resize.pretrained import load_pretrained
from hyperloss._engine import PerSet, Ragged, Target, supervised
from hyperloss._export import load_sets, save_sets, to_module
from hyperloss._sharing import low_rank, scaled
from hyperloss._stack import repeat, stack
from hyperloss._training.history import History
from hyperloss._training.implicit import implicit
from hyperloss._training.trainer import Trainer
from hyperloss._training.unroll import unroll

__version__ = "0.3.0"

__all__ = [
    "BatchingError",
    "BatchingWarning",
    "History",
    "Layout",
    "PerSet",
    "Ragged",
    "Target",
    "Trainer",
    "freeze",
    "heads",
    "implicit",
    "load_pretrained",
    "load_resized",
    "load_sets",
    "low_rank",
    "optim",
    "pruning",
    "repeat",
    "resize",
    "save_sets",
    "scaled",
    "stack",
    "supervised",
    "to_module",
    "unfreeze",
    "unroll",
]
