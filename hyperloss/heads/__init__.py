"""Heads: modules that turn features `[K, F]` into K sets for a `Target`.

The body that makes the features is your own module. Heads for different parts of one target are
joined as dicts are, with `|`.
"""

from hyperloss.heads._adapters import save_adapter
from hyperloss.heads._chunked import Chunked
from hyperloss.heads._continual import output_penalty
from hyperloss.heads._dense import Dense
from hyperloss.heads._encoding import MagnitudeInvariant
from hyperloss.heads._film import FiLM
from hyperloss.heads._gaussian import Gaussian
from hyperloss.heads._low_rank import LowRank
from hyperloss.heads._shared_low_rank import SharedLowRank

__all__ = [
    "Chunked",
    "Dense",
    "FiLM",
    "Gaussian",
    "LowRank",
    "MagnitudeInvariant",
    "SharedLowRank",
    "output_penalty",
    "save_adapter",
]
