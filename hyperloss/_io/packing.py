"""Tensors that are mostly zeros, stored as a bitmap and the values that it marks.

A packed tensor `name` is three tensors in a file. `name/shape` is int64. `name/bits` is a zlib
stream with a bit for each entry in row-major order, the first in a byte's highest bit.
`name/values` has the marked entries in that order. If all are 1, it is empty, and gives the dtype.
"""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hyperloss._io.storage import PathLike

_PARTS = ("shape", "bits", "values")
_WHOLE = "whole"  # The one part of a tensor that is not packed.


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
            parts = {_WHOLE: tensor}
        stored |= {f"{name}/{kind}": part for kind, part in parts.items()}
    return stored


def unpacked(stored: Mapping[str, Tensor], path: PathLike) -> dict[str, Tensor]:
    tensors = {}
    for name in dict.fromkeys(key.rpartition("/")[0] for key in stored):
        try:
            whole = stored.get(f"{name}/{_WHOLE}")
            parts = (stored[f"{name}/{kind}"] for kind in _PARTS)
            tensors[name] = _from_parts(*parts) if whole is None else whole
        except (KeyError, ValueError, TypeError, OverflowError, RuntimeError, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {name!r} cannot be unpacked ({error}).") from None
    return tensors


def _from_parts(shape: Tensor, bits: Tensor, values: Tensor) -> Tensor:
    size = torch.Size(shape.tolist())
    expected, stream = (size.numel() + 7) // 8, zlib.decompressobj()
    bitmap = stream.decompress(bits.numpy().tobytes(), max(expected, 0) + 1)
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
