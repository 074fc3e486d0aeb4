"""Evaluate one unmodified `nn.Module` at K parameter sets at once, differentiably."""

from hyperloss import optim, pruning
from hyperloss._engine.arguments import PerSet
from hyperloss._engine.losses import supervised
from hyperloss._engine.target import Target
from hyperloss._errors import BatchingError, BatchingWarning
from hyperloss._layout import Layout
from hyperloss._sets import stack
from hyperloss._unroll import unroll

__all__ = [
    "BatchingError",
    "BatchingWarning",
    "Layout",
    "PerSet",
    "Target",
    "optim",
    "pruning",
    "stack",
    "supervised",
    "unroll",
]
