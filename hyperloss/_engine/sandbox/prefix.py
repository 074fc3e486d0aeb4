"""Computing the layers before the first factored weight once, however many tiles there are.

Under vmap, the sets of one tile share those layers anyway. The first tile also keeps the results of
their matrix products and convolutions. A later tile takes a result only if it makes the same call
with the same values, so code that differs from tile to tile is still right.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32
from hyperloss._torch.autocast import autocast_dtype, autocast_to

PRODUCTS = frozenset([F.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d])


class _Entry(NamedTuple):
    key: list[Any]
    fingerprints: list[Tensor]
    result: Tensor


class Prefix:
    """What the tiles of one call share. No tile can write to the `constant` tensors."""

    def __init__(self, constant: Iterable[Tensor]) -> None:
        self._constant = set(map(_torch.memory_key, constant))
        self._entries: list[_Entry] = []
        self._tiles = 0
        self._position: int | None = None  # None once the tile has left the prefix.

    def start_tile(self) -> None:
        self._tiles, self._position = self._tiles + 1, 0

    def result(self, compute: Callable[[], Tensor], func: Any, args: tuple[Any, ...]) -> Tensor:
        """`compute()`, which is `func(*args)` for one of the `PRODUCTS`."""
        position, self._position = self._position, None
        is_first = self._tiles == 1
        if position is None or not (is_first or position < len(self._entries)):
            return compute()
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        is_shared = _torch.only_vmap() and all(map(_torch.is_ordinary, tensors))
        if not is_shared or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
            return compute()

        key = [func, autocast_dtype(tensors[0].device), *map(self._describe, args)]
        fingerprints = [_fingerprint(t) for t in tensors if not self._is_constant(t)]
        entry = _Entry(key, fingerprints, compute()) if is_first else self._entries[position]
        if is_first:
            self._entries.append(entry)
        elif entry.key != key or not all(map(torch.equal, entry.fingerprints, fingerprints)):
            return compute()
        self._position = position + 1
        return entry.result.clone()  # The code may write to it.

    def _is_constant(self, tensor: Tensor) -> bool:
        return _torch.memory_key(tensor) in self._constant

    def _describe(self, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        place = arg.data_ptr() if self._is_constant(arg) else None
        return place, arg.shape, arg.stride(), arg.dtype


def _fingerprint(tensor: Tensor) -> Tensor:
    """A weighted sum along the last axis. Keeping the tensor itself would double the memory."""
    tensor = at_least_float32(torch.atleast_1d(tensor))
    weights = torch.arange(tensor.shape[-1], device=tensor.device).square().cos()
    with autocast_to(tensor.device, None):
        return tensor @ weights.to(tensor.dtype)
