"""A few numbers that tell whether a tensor's values have changed.

They are random projections. Unlike a sum or a norm, those change with a flipped sign or a new
order, and after a softmax too. Unlike a hash, they let rounding pass.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32, is_continuous
from hyperloss._core.operations import tensors_in
from hyperloss._engine.backward.left_out import is_readable
from hyperloss._engine.sandbox.strides import outermost_first, unexpanded

_WIDTH, _PROJECTIONS = 256, 4


class Sketch(NamedTuple):
    shape: torch.Size
    projections: Tensor
    tolerance: float  # Kernels that use atomics differ in the last digits from run to run.


def sketch(tensor: Tensor) -> Sketch:
    with _torch.plain_torch():
        values = tensor.detach()
        values = values.to_dense() if values.layout != torch.strided else values
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        tolerance = torch.finfo(values.dtype).eps ** 0.6
        values = unexpanded(values)
        flat = values.permute(outermost_first(values.stride())).reshape(-1)
        flat = at_least_float32(flat)
        # Otherwise one set that has diverged would hide the others.
        rows = F.pad(flat, (0, -len(flat) % _WIDTH)).nan_to_num_(0, 0, 0).view(-1, _WIDTH)
        weights = torch.arange(len(rows), dtype=rows.dtype, device=rows.device).cos_()
        return Sketch(tensor.shape, weights @ rows @ _probe(rows.dtype, rows.device), tolerance)


def alike(found: Sequence[object], expected: Sequence[object]) -> bool:
    """Whether the tensors among two results are equal but for rounding, as far as can be told."""
    a, b = ([_torch.physical(t) for t in tensors_in(values)] for values in (found, expected))
    if not all(map(is_readable, a)):
        return True
    sketches = ([sketch(t if is_continuous(t) else t.float()) for t in each] for each in (a, b))
    return all_match(*sketches)


def all_match(found: Sequence[Sketch], expected: Sequence[Sketch]) -> bool:
    if [s.shape for s in found] != [s.shape for s in expected]:
        return False
    with _torch.plain_torch():
        gaps = [
            (a.projections - b.projections).norm() > b.tolerance * b.projections.norm()
            for a, b in zip(found, expected, strict=True)
            if not b.projections.is_meta
        ]
        return not (gaps and torch.stack([gap.to(gaps[0].device) for gap in gaps]).any())


@cache
def _probe(dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_WIDTH, _PROJECTIONS, generator=generator, device="cpu").to(device, dtype)
