"""Short descriptions of a job's inputs, which tell whether another process has the same ones.

A tensor is described by its shape, its dtype and a sample of its values. That is enough to notice
another seed, shuffle or checkpoint, takes no time at any size, and forgives rounding.
"""

import math
from collections.abc import Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch

# label -> [words; for a tensor also a weighted sum of its sample, and the tolerance of that].
Digest = dict[str, list[Any]]

_SAMPLE = 256
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, and follow no tensor's strides.


def digest(values: Mapping[str, Any]) -> Digest:
    """In a form that JSON holds. Other objects than tensors and plain values count by type."""
    found: Digest = {}
    steps = torch.arange(_SAMPLE, dtype=torch.float64, device="cpu")
    places, weights = steps * _GOLDEN % 1, steps.square().cos()
    for label, value in values.items():
        if not isinstance(value, Tensor):
            found[label] = [_words(value)]
        elif value.is_nested or not _torch.is_ordinary(value) or not value.numel():
            found[label] = [f"a tensor of {value.dtype}"]
        else:
            sample = value.detach().take((places * value.numel()).long().to(value.device))
            sample = sample.real.cpu().double().nan_to_num(0, 0, 0)
            rounding = 100 * torch.finfo(value.dtype).eps if value.is_floating_point() else 1e-12
            tolerance = min(rounding, 1e-2) * float(sample.norm())
            words = f"{list(value.shape)} of {value.dtype}"
            found[label] = [words, float(sample @ weights), tolerance]
    return found


def _words(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_words, value))}]"
    return str(value) if isinstance(value, Number | str | None) else f"a {type(value).__name__}"


def difference(first: Digest, second: Digest, here: str, there: str) -> str | None:
    """The first thing that differs, in words; shapes come before values."""
    for label in first | second:
        a, b = (side.get(label, ["missing"])[0] for side in (first, second))
        if a != b:
            return f"{label} is {a} {here}, but {b} {there}"
    for label, (_, *numbers) in first.items():
        if numbers and abs(numbers[0] - second[label][1]) > numbers[1]:
            return f"{label} has other values {there} than {here}"
    return None
