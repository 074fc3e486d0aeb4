"""Which tensors share memory under vmap, where a single model's would not, and the reverse.

Batching lays tensors out in its own way. So a reshape may copy where a single model has a view, or
be a view where it has a copy. Batching also skips a write to a shared tensor that cannot hold a
value for each set. All this is harmless unless the model then writes, and reads the other tensor.
That is rare, so it is only detected here, and the call then starts again in a slower way.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.strides import span

_UNWRITTEN = (
    "it writes values that differ between sets into a shared tensor, and reads that again",
    "Go on with what the write returns, as `a += b` does, or start from `h.new_zeros(...)`.",
)
COPIED = (
    "it writes to a reshaped tensor in place, and reads the result through another view",
    "Make the earlier operation out of place.",
)
OVERLAPS = (
    "The code writes to a tensor, and then uses another that shares its memory: an argument or an "
    "attribute of the module. In a call, each of those is a copy of its own.",
    "Take the view inside the forward or the loss.",
)


class Aliases:
    """Tracks the tensors of one tile that have missed a write. Tables are keyed by `memory_key`."""

    def __init__(self) -> None:
        self.outdated: dict[int, tuple[str, str]] = {}  # With the cause and its fix.
        self.doubtful: set[int] = set()  # Memory of views that may be copies in a single model.
        self.origins: dict[int, str] = {}  # For a shared tensor that the code made, the line.
        self._groups: dict[int, set[int]] = {}  # Copies that may be views in a single model.
        self._pins: list[object] = []  # They keep the keys from being reused.

    def reshaped(self, source: Tensor, result: Tensor, always_a_view: bool) -> None:
        key = self._key(source)
        if _torch.memory_key(result) != key:
            copy_key = self._key(result)
            group = self._groups[copy_key] = self._groups.setdefault(key, {key})
            group.add(copy_key)
        elif not always_a_view:
            self.doubtful.add(key)

    def made(self, tensor: Tensor, line: str) -> None:
        self.origins[self._key(tensor)] = line

    def wrote(self, key: int) -> None:
        self.outdated.update(dict.fromkeys(self._groups.get(key, {key}) - {key}, COPIED))

    def skipped_write(self, tensor: Tensor, reason: tuple[str, str] = _UNWRITTEN) -> None:
        self.outdated[self._key(tensor)] = reason

    def missed_writes(self, tensors: Iterable[Tensor]) -> tuple[str, str] | None:
        """The cause and its fix, if any of `tensors` has missed a write."""
        return next(filter(None, map(self.outdated.get, map(_torch.memory_key, tensors))), None)

    def _key(self, tensor: Tensor) -> int:
        self._pins.append(_torch.pin(tensor))
        return _torch.memory_key(tensor)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether any element of one is an element of the other. Under vmap, in the first set."""
    if _torch.memory_key(a) != _torch.memory_key(b) or not (a.numel() and b.numel()):
        return False
    if a.itemsize != b.itemsize:
        return True
    places = [(t.shape, t.stride(), int(t.storage_offset())) for t in (a, b)]
    ends = [start + span(shape, strides) for shape, strides, start in places]
    if min(ends) <= max(start for *_, start in places):
        return False
    with _torch.plain_torch():
        used = torch.zeros(max(ends), dtype=torch.bool, device="cpu")
        used.as_strided(*places[0]).fill_(True)
        return bool(used.as_strided(*places[1]).any())
