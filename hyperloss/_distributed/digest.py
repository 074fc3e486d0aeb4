"""Short descriptions of a call's inputs, which tell whether another process has the same ones.

A tensor is described by its shape, its dtype and a sample of its values. That is enough to detect a
different seed, shuffle or checkpoint, takes constant time, and tolerates rounding errors. It does
not detect a single changed entry.
"""

import math
from collections.abc import Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch

# label -> [description], or for a tensor [description, weighted sum of its sample, tolerance].
Digest = dict[str, list[Any]]

_SAMPLE = 256
# Multiples of the golden ratio spread evenly modulo 1, and line up with no tensor's strides.
_GOLDEN = (math.sqrt(5) - 1) / 2


def digest(values: Mapping[str, Any]) -> Digest:
    """A JSON-serialisable digest. Objects other than tensors and plain values give their type."""
    result: Digest = {}
    steps = torch.arange(_SAMPLE, dtype=torch.float64, device="cpu")
    positions, weights = steps * _GOLDEN % 1, steps.square().cos()
    samples: dict[str, Tensor] = {}
    for label, value in values.items():
        if not isinstance(value, Tensor):
            result[label] = [_describe(value)]
        elif value.is_nested or not _torch.is_ordinary(value) or not value.numel():
            result[label] = [f"a tensor of {value.dtype}"]
        else:
            result[label] = [f"{list(value.shape)} of {value.dtype}"]
            samples[label] = _sample(value.detach(), (positions * value.numel()).long())
    for label, sample in _on_cpu(samples).items():
        dtype, sample = samples[label].dtype, sample.double().nan_to_num(0, 0, 0)
        rounding = 100 * torch.finfo(dtype).eps if dtype.is_floating_point else 1e-12
        result[label] += float(sample @ weights), min(rounding, 1e-2) * float(sample.norm())
    return result


def _sample(tensor: Tensor, positions: Tensor) -> Tensor:
    """As `take`, for which MPS has no kernel."""
    positions = positions.to(tensor.device, non_blocking=tensor.is_cuda)
    if tensor.is_contiguous():
        return tensor.view(-1)[positions].real
    steps = [tensor.shape[axis + 1 :].numel() for axis in range(tensor.ndim)]
    return tensor[tuple(positions // s % n for s, n in zip(steps, tensor.shape, strict=True))].real


def _on_cpu(samples: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each transfer waits for the device, so all the samples of one dtype go together."""
    found: dict[str, Tensor] = {}
    for kind in {(sample.device, sample.dtype) for sample in samples.values()}:
        alike = {label: s for label, s in samples.items() if (s.device, s.dtype) == kind}
        found |= zip(alike, torch.stack(list(alike.values())).cpu(), strict=True)
    return found


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    return str(value) if isinstance(value, Number | str | None) else f"a {type(value).__name__}"


def difference(first: Digest, second: Digest, here: str, there: str) -> str | None:
    """A description of the first difference, or None. Shapes are compared before values."""
    for label in first | second:
        a, b = (side.get(label, ["missing"])[0] for side in (first, second))
        if a != b:
            return f"{label} is {a} {here}, but {b} {there}"
    for label, (_, *numbers) in first.items():
        if numbers and abs(numbers[0] - second[label][1]) > numbers[1]:
            return f"{label} has other values {there} than {here}"
    return None
