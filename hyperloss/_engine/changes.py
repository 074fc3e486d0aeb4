"""Telling whether the values of a tensor have changed.

A checksum notices any change to the tensor itself. A sketch compares a tensor with one that was
computed again, and so must let rounding pass. It is a few random projections, which unlike a sum or
a norm change with a flipped sign or a new order, and after a softmax too.
"""

import ctypes
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32, is_continuous
from hyperloss._core.operations import tensors_in
from hyperloss._engine.autograd.left_out import is_readable
from hyperloss._engine.autograd.walking import is_own
from hyperloss._engine.sandbox.strides import outermost_first, span, unexpanded

# An input up to this size is copied for backward. A larger one is compared by its checksum.
_LARGEST_COPY = 2**14  # Elements, on the CPU.
_LARGEST_DEVICE_COPY = 2**26  # Bytes. For more, the comparison's wait for the device hardly counts.
_WIDTH = 1024  # Of the rows that are each hashed to one number.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watched:
    """A tensor from which a result was computed and kept."""

    __slots__ = ("_checksum", "_marks", "tensor")

    def __init__(self, tensor: Tensor, by_value: bool) -> None:
        version = None if tensor.is_inference() else _torch.version(tensor)
        self.tensor, self._marks = tensor, (tensor.requires_grad, version)
        self._checksum: Any = _contents(tensor) if by_value else None

    def stands_for(self, tensor: Tensor) -> bool:
        """Whether the result still holds for `tensor`."""
        if tensor is not self.tensor or Watched(tensor, by_value=False)._marks != self._marks:
            return False
        if (before := self._checksum) is None:
            return True
        now = _contents(tensor)
        return before.equal(now) if type(before) is type(now) is Tensor else before == now


def protect(inputs: list[Tensor], positions: Iterable[int], is_cpu: bool) -> list[Watched]:
    """Make sure that backward gets these of its `inputs` as they are now, or raises.

    Those that are cheap to copy are replaced by copies. The others are watched.
    """
    watched = []
    for i in positions:
        if (tensor := inputs[i]).requires_grad and is_own(tensor.grad_fn):
            continue  # An earlier step has made it.
        if is_cpu:
            is_cheap = tensor.numel() <= _LARGEST_COPY and not tensor.requires_grad
        else:  # Comparing checksums would wait for the device.
            is_cheap = tensor.nbytes <= _LARGEST_DEVICE_COPY
        if is_cheap or tensor.is_inference():
            inputs[i] = tensor.clone()
        else:
            watched.append(Watched(tensor, by_value=True))
    return watched


def check_unchanged(watched: Iterable[Watched]) -> None:
    for each in watched:
        if not each.stands_for(each.tensor):
            raise RuntimeError(
                f"A tensor of shape {list(each.tensor.shape)} that this call used has since been "
                "modified by an inplace operation, but backward needs it. Pass a `.clone()`."
            )


def _contents(tensor: Tensor) -> Any:
    """The bytes of a small tensor on the CPU, which are quicker to get than its checksum."""
    if tensor.is_cpu and _torch.is_strided(tensor):
        pairs = zip(tensor.shape, strides := tensor.stride(), strict=True)
        length = math.prod([size for size, step in pairs if step or not size])
        if length <= _LARGEST_COPY and length == span(tensor.shape, strides):
            return ctypes.string_at(tensor.data_ptr(), length * tensor.itemsize)
    return checksum_of(tensor)


def checksum_of(tensor: Tensor) -> Tensor:
    """A hash of the values and their places. A write through `.data` leaves the version alone."""
    if _torch.current_level():
        with _torch.below_transforms():
            return checksum_of(tensor)
    bits = unexpanded(as_bits(tensor.detach() if tensor.ndim else tensor.detach()[None]))
    # Unlike `view`, this gives a single element a stride of 1.
    bits = bits.permute(outermost_first(bits.stride())).contiguous().as_strided([bits.numel()], [1])
    words = bits.view(torch.int32) if bits.itemsize == 8 else bits.int()
    rows, rest = words.tensor_split([len(words) // _WIDTH * _WIDTH])
    # Products wrap around, which would lose a change in the highest bits, such as a sign.
    mixed = (rows >> 19).bitwise_xor_(rows).view(-1, _WIDTH)
    return torch.cat([mixed.mul_(_multipliers(words.device)).sum(1, dtype=torch.int32), rest])


def as_bits(tensor: Tensor) -> Tensor:
    """The tensor viewed as integers, so that NaN equals itself and the two zeros differ."""
    if tensor.is_complex() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.itemsize])


@cache
def _multipliers(device: torch.device) -> Tensor:
    """A random odd number for each place in a row."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(2**31, (_WIDTH,), generator=generator, dtype=torch.int32, device="cpu")
    return (drawn | 1).to(device)


_SKETCH_WIDTH, _PROJECTIONS = 256, 4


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
        flat = at_least_float32(values.permute(outermost_first(values.stride())).reshape(-1))
        rows = F.pad(flat, (0, -len(flat) % _SKETCH_WIDTH)).view(-1, _SKETCH_WIDTH)
        rows.nan_to_num_(0, 0, 0)  # Otherwise one set that has diverged would hide the others.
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
    probe = torch.randn(_SKETCH_WIDTH, _PROJECTIONS, generator=generator, device="cpu")
    return probe.to(device, dtype)
