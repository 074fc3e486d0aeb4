"""Functions whose usual derivative would be NaN where training often is."""

import torch
from torch import Tensor

from hyperloss import _torch


def safe_sqrt(square: Tensor) -> Tensor:
    """A square root whose derivative at zero, where every masked weight sits, is 0 and not NaN."""
    if not (torch.is_grad_enabled() or _torch.transformed()):
        return square.sqrt()
    empty = square <= 0
    return square.masked_fill(empty, 1).sqrt().masked_fill(empty, 0)
