"""Small functions of tensors that keep values and their derivatives accurate."""

import torch
from torch import Tensor

from hyperloss import _torch


def is_differentiated() -> bool:
    """Whether a derivative may be taken. `no_grad` does not turn forward mode off."""
    return torch.is_grad_enabled() or _torch.transformed()


def is_continuous(tensor: Tensor) -> bool:
    """Real or complex, as a tensor must be to have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def at_least_float32(tensor: Tensor) -> Tensor:
    """In half precision, sums would lose digits, and small scores would underflow and tie."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def inverse_sqrt(square: Tensor) -> Tensor:
    """As `rsqrt`, whose backward cubes the result, and so underflows when that is below 1e-13."""
    return square.sqrt().reciprocal()


def safe_sqrt(square: Tensor) -> Tensor:
    """A square root whose derivative at zero, where every masked weight sits, is 0 and not NaN."""
    if not is_differentiated():
        return square.sqrt()
    empty = square <= 0
    return square.masked_fill(empty, 1).sqrt().masked_fill(empty, 0)
