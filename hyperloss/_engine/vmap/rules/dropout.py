"""The dropout family, with masks from the sets' own random streams."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.sandbox.mode import Mode, rule

# Alpha dropout sets dropped units to -_SELU_LIMIT, the limit of SELU.
_SELU_LIMIT = 1.7580993408473766
_KINDS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def drop(mode: Mode, input: Tensor, p: float) -> Tensor:
    """Ordinary dropout, for the rules of operations that have it built in."""
    return dropout(mode, torch.dropout, input, p, True)


@rule(*(getattr(torch, kind + end) for kind in _KINDS for end in ("", "_")), always=True)
def dropout(mode: Mode, op: Callable[..., Tensor], input: Tensor, p: float, train: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, but got {p}.")
    if not train or p == 0 or input.numel() == 0:
        return input
    name = op.__name__
    shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if "feature" in name else input.shape
    # A recorded graph keeps `sample`, so `sample` must not close over a tensor.
    dtype, device = input.dtype, input.device

    def sample(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        empty = torch.empty(shape, dtype=dtype, device=device)
        return torch.bernoulli(empty, 1 - p, generator=generator)

    mask: Any = 0 if p == 1 else mode.draws.noise(sample, shape, device)
    if "alpha" in name and p < 1:
        gain = ((_SELU_LIMIT**2 * p + 1) * (1 - p)) ** -0.5
        output = input * (mask * gain) + (mask + p - 1) * (_SELU_LIMIT * gain)
    else:
        output = input * (mask / (1 - p) if p < 1 else 0)
    return mode.overwrite(input, output) if name.endswith("_") else output
