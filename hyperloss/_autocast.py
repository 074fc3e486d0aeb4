"""Reading torch's autocast state."""

from typing import Any

import torch
from torch import Tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of matrix products on `device` if autocast is on there, else None."""
    kind = device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def lowered(value: Any) -> Any:
    """An operand of a matrix product, cast as autocast would cast it."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
        dtype = autocast_dtype(value.device)
        return value if dtype is None else value.to(dtype)
    return value
