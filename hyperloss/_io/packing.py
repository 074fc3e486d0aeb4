"""Tensors that are mostly zeros, stored as a bitmap and the values that it marks.

A packed tensor `name` is three tensors in a file. `name/shape` is int64. `name/bits` is a zlib
stream with a bit for each entry in row-major order, the first in a byte's highest bit.
`name/values` has the marked entries in that order. If all are 1, it is empty, and gives the dtype.
"""

import zlib
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from hyperloss._io.storage import PathLike

_PARTS = ("shape", "bits", "values")
WHOLE = "whole"  # The one part of a tensor that is not packed.
# A file may unpack to this many bytes, and this many times its own size. A float32 weight that
# keeps one entry in a thousand unpacks to about 600 times its size.
_ANY_SIZE, _LARGEST_RATIO = 2**28, 1024


def packed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor in parts, or as `name/whole` if it is no larger that way."""
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().to_dense()
        flat = tensor.flatten()
        marked = flat != 0
        values = flat[marked]
        bits = zlib.compress(np.packbits(marked.numpy()).tobytes())
        parts = {
            "shape": torch.tensor(tensor.shape, dtype=torch.int64, device="cpu"),
            "bits": torch.frombuffer(bytearray(bits), dtype=torch.uint8),
            "values": values[:0] if (values == 1).all() else values,
        }
        if sum(part.nbytes for part in parts.values()) >= flat.nbytes:
            parts = {WHOLE: tensor}
        stored |= {f"{name}/{kind}": part for kind, part in parts.items()}
    return stored


def outlines(stored: Mapping[str, Tensor], path: PathLike) -> dict[str, Tensor]:
    """As `unpacked`, but each packed tensor is a meta tensor, which takes no memory."""
    return _each(stored, path, _outline)


def check_size(stored: Mapping[str, Tensor], path: PathLike) -> None:
    """Refuse a small file that would unpack to a vast size. For loading without a module."""
    size = sum(tensor.nbytes for tensor in stored.values())
    claimed = sum(tensor.nbytes for tensor in outlines(stored, path).values())
    if claimed > _ANY_SIZE + _LARGEST_RATIO * size:
        raise ValueError(
            f"{path} holds {size / 1e6:,.2f} MB, but claims to unpack to {claimed / 1e6:,.0f} MB. "
            "If that is right, pass the `module` that it is for."
        )


def unpacked(stored: Mapping[str, Tensor], path: PathLike) -> dict[str, Tensor]:
    """The caller must first check the `outlines` against a module, or else call `check_size`."""
    return _each(stored, path, _from_parts)


def _each(
    stored: Mapping[str, Tensor], path: PathLike, read: Callable[..., Tensor]
) -> dict[str, Tensor]:
    tensors = {}
    for name in dict.fromkeys(key.rpartition("/")[0] for key in stored):
        try:
            whole = stored.get(f"{name}/{WHOLE}")
            parts = (stored[f"{name}/{kind}"] for kind in _PARTS)
            tensors[name] = read(*parts) if whole is None else whole
        except (KeyError, ValueError, TypeError, OverflowError, RuntimeError, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {name!r} cannot be unpacked ({error}).") from None
    return tensors


def _outline(shape: Tensor, bits: Tensor, values: Tensor) -> Tensor:
    return torch.empty(shape.tolist(), dtype=values.dtype, device="meta")


def _from_parts(shape: Tensor, bits: Tensor, values: Tensor) -> Tensor:
    size = _outline(shape, bits, values).shape
    expected, stream = (size.numel() + 7) // 8, zlib.decompressobj()
    bitmap = stream.decompress(bits.numpy().tobytes(), expected + 1)
    if len(bitmap) != expected or not stream.eof:
        raise ValueError(f"its bitmap does not have {size.numel()} bits")
    flags = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=size.numel())
    marked = torch.from_numpy(flags).view(torch.bool).view(size)
    if not len(values):
        return marked.to(values.dtype)
    if len(values) != marked.count_nonzero():
        raise ValueError("its bitmap and its values differ in number")
    # As bytes, because torch cannot index into every dtype.
    data = torch.zeros(size.numel(), values.itemsize, dtype=torch.uint8, device="cpu")
    data[marked.flatten()] = values.view(torch.uint8).view(len(values), -1)
    return data.view(values.dtype).view(size)
