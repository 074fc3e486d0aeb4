"""Tensors that would share memory in a single model, but do not under vmap.

Batching sometimes makes a copy where a single model has a view, or skips a write to a shared tensor
that cannot hold a value for each set. Both are harmless unless the model then reads the tensor that
missed the write. That is rare, so it is only detected, and the call then runs set by set.
"""

from collections.abc import Iterable

from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.fallback import Unbatchable

_UNWRITTEN = (
    "it writes values that differ between sets into a shared tensor, and reads that again",
    "Go on with what the write returns, as `a += b` does, or start from `h.new_zeros(...)`.",
)
_COPIED = (
    "it writes to a reshaped tensor in place, and reads the result through another view",
    "Make the earlier operation out of place.",
)


class Aliases:
    def __init__(self) -> None:
        self.outdated: dict[int, tuple[str, str]] = {}  # By memory key.
        self._groups: dict[int, set[int]] = {}
        self._pins: list[object] = []

    def copied(self, source: Tensor, copy: Tensor) -> None:
        """Record that `copy` would be a view of `source` in a single model."""
        if _torch.memory_key(source) != _torch.memory_key(copy):
            key, copy_key = self._key(source), self._key(copy)
            group = self._groups[copy_key] = self._groups.setdefault(key, {key})
            group.add(copy_key)

    def wrote(self, tensor: Tensor) -> None:
        key = _torch.memory_key(tensor)
        self.outdated.update(dict.fromkeys(self._groups.get(key, {key}) - {key}, _COPIED))

    def skipped_write(self, tensor: Tensor) -> None:
        self.outdated[self._key(tensor)] = _UNWRITTEN

    def check(self, tensors: Iterable[Tensor]) -> None:
        """Raise if any of `tensors`, which are about to be read, has missed a write."""
        for tensor in tensors if self.outdated else ():
            if reason := self.outdated.get(_torch.memory_key(tensor)):
                raise Unbatchable(*reason)

    def _key(self, tensor: Tensor) -> int:
        self._pins.append(_torch.pin(tensor))
        return _torch.memory_key(tensor)
