"""Telling whether a tensor has been written to since it was used."""

from functools import cache

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.strides import outermost_first, unexpanded

_LARGEST_COPY = 2**14  # Elements.
_OWN_CHECKSUM = 2**12  # Up to so many elements, a copy is quicker to make and compare.
_WIDTH = 1024  # Of the rows that are each hashed to one number.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watched:
    """A tensor from which a result was computed and kept."""

    def __init__(self, tensor: Tensor, by_value: bool) -> None:
        self._tensor, self._marks = tensor, (tensor.requires_grad, _version(tensor))
        self._checksum = checksum_of(tensor) if by_value else None

    def stands_for(self, tensor: Tensor) -> bool:
        """Whether the result still holds for `tensor`."""
        if tensor is not self._tensor or (tensor.requires_grad, _version(tensor)) != self._marks:
            return False
        return self._checksum is None or self._checksum.equal(checksum_of(tensor))


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else _torch.version(tensor)


class Constant:
    """An input that requires no gradient, as backward will need it.

    Plain autograd might not have saved it, and the user may then change it before backward. So it
    is copied where that costs next to nothing, and otherwise watched.
    """

    __slots__ = ("_checksum", "_tensor", "_version")

    def __init__(self, tensor: Tensor, is_private: bool) -> None:
        small = not is_private and tensor.numel() <= _LARGEST_COPY
        copies = small or tensor.is_inference()
        self._tensor = tensor.clone() if copies else tensor
        self._version = _torch.version(self._tensor)
        self._checksum = None if copies or is_private else checksum_of(tensor)

    def value(self) -> Tensor:
        written = _torch.version(self._tensor) != self._version
        return unchanged(self._tensor, self._checksum, written)


def unchanged(tensor: Tensor, checksum: Tensor | None, written: bool = False) -> Tensor:
    if written or (checksum is not None and not checksum.equal(checksum_of(tensor))):
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that this call used has since been "
            "modified by an inplace operation, but backward needs it. Pass a `.clone()`."
        )
    return tensor


def checksum_of(tensor: Tensor) -> Tensor:
    """A hash of the values and their places. A write through `.data` leaves the version alone."""
    if _torch.current_level():
        with _torch.below_transforms():
            return checksum_of(tensor)
    bits = tensor.detach() if tensor.ndim else tensor.detach()[None]
    if bits.is_complex() or bits.is_neg():
        bits = bits.resolve_conj().resolve_neg()
        bits = torch.view_as_real(bits) if bits.is_complex() else bits
    bits = unexpanded(bits.view(_INTEGERS[bits.itemsize]))
    if bits.numel() <= _OWN_CHECKSUM:
        return bits.clone()
    bits = bits.permute(outermost_first(bits.stride())).contiguous().view(-1)
    words = bits.view(torch.int32) if bits.itemsize == 8 else bits.int()
    rows, rest = words.tensor_split([len(words) // _WIDTH * _WIDTH])
    # Products wrap around, which would lose a change in the highest bits, such as a sign.
    mixed = (rows >> 19).bitwise_xor_(rows).view(-1, _WIDTH)
    return torch.cat([mixed.mul_(_multipliers(words.device)).sum(1, dtype=torch.int32), rest])


@cache
def _multipliers(device: torch.device) -> Tensor:
    """A random odd number for each place in a row."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(2**31, (_WIDTH,), generator=generator, dtype=torch.int32, device="cpu")
    return (drawn | 1).to(device)
