"""Reading batches from whatever users keep them in."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from hyperloss._distributed.digest import Digest, digest
from hyperloss._distributed.ranks import Ranks
from hyperloss._engine import Ragged, structure

Batch = tuple[Any, ...]  # The arguments of `loss_fn` after the model.

# A generator cannot start again, so this many of its batches are kept in case it runs out.
_MOST_KEPT = 256
NO_BATCHES = "loader gave no batches. If it is a generator, it may be used up."


def read_batches(batches: Iterable[Any], argument: str) -> Iterator[Batch]:
    """A tuple or list is unpacked into arguments. Anything else, even a dict, is one argument."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"{argument} must be an iterable of batches, such as `[(x, y), ...]` or a DataLoader, "
            f"but got {type(batches).__name__}. For a single batch, pass `[batch]`."
        )
    if isinstance(batches, torch.utils.data.TensorDataset):
        raise TypeError(f"{argument} is a dataset of single examples. Wrap it in a DataLoader.")
    return (
        tuple(batch) if isinstance(batch, tuple | list) and type(batch) is not Ragged else (batch,)
        for batch in batches
    )


def reusable(loader: Any) -> Any:
    """The loader, or for a generator, a list of its first batches."""
    if not isinstance(loader, Iterator):
        return loader
    # Copies, since a generator may fill the same tensors again for its next batch.
    return [
        structure.map_tensors(lambda t: t.clone(), batch) for batch in islice(loader, _MOST_KEPT)
    ]


def describe_batches(batches: Iterable[Batch]) -> dict[str, Any]:
    """The leaves of the batches, by a label for error messages."""
    flat = (structure.flatten(batch)[0] for batch in batches)
    return {
        f"item {j} of batch {i}": v for i, items in enumerate(flat) for j, v in enumerate(items)
    }


class Stream:
    """As many batches as are asked for, from a loader that is read again whenever it runs out.

    Args:
        ranks: The processes, which must all read the same batches.
    """

    def __init__(self, loader: Any, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self._loader, self._batches = loader, _endless(loader)
        self._first: list[Batch] = []
        self._first_count = 0
        self._last: list[Batch] = []
        self.taken = 0
        # The loader shares torch's global generator with the search. `jumps` maps a batch's index
        # to the RNG state before that batch, if the loader drew random numbers for it and other
        # code had drawn since the loader last did. That is enough to replay the loader.
        self.jumps: dict[int, Tensor] = {}
        self._left: Tensor | None = None  # The RNG state after the loader's last draw.

    def take(self, count: int) -> list[Batch]:
        return list(self.read(count))

    def read(self, count: int) -> Iterator[Batch]:
        """Yield `count` batches. The ranks compare only the last, to avoid a wait at each step."""
        for _ in range(count):
            yield moved(self._next(), self._device)
        self._ranks.agree("the loader", self.last)

    def remember(self, count: int) -> None:
        """Hold on to the first `count` batches. Call this before any is taken."""
        self._first_count = count

    def remembered(self) -> list[Batch]:
        self.take(max(self._first_count - self.taken, 0))
        return [moved(batch, self._device) for batch in self._first]

    def sample(self, most: int) -> list[Batch]:
        """The batches of one pass over the loader, up to `most`. They do not count as taken."""
        batches = list(islice(read_batches(self._loader, "loader"), most))
        if not batches:
            raise ValueError(NO_BATCHES)
        self._last = batches[-1:]
        self._ranks.agree("the loader", self.last)
        return [moved(batch, self._device) for batch in batches]

    def last(self) -> Digest:
        """A digest of the batch that was read last."""
        return digest(describe_batches(self._last))

    def replay(self, taken: int, jumps: Mapping[int, Tensor]) -> None:
        """Advance to the position of an earlier stream over the same loader."""
        while self.taken < taken:
            if self.taken in jumps:
                torch.set_rng_state(jumps[self.taken])
            self._next()

    def _next(self) -> Batch:
        before = torch.get_rng_state()
        self._last = [next(self._batches)]
        if not torch.equal(before, after := torch.get_rng_state()):
            if self._left is None or not torch.equal(before, self._left):
                self.jumps[self.taken] = before
            self._left = after
        if self.taken < self._first_count:
            self._first += self._last
        self.taken += 1
        return self._last[0]


def _endless(loader: Iterable[Any]) -> Iterator[Batch]:
    kept: list[Batch] = []
    for batch in _without_short_tail(read_batches(loader, "loader")):
        if len(kept) < _MOST_KEPT and (not kept or isinstance(loader, Iterator)):
            kept.append(batch)
        yield batch
    if not kept:
        raise ValueError(NO_BATCHES)
    while True:
        again = _without_short_tail(read_batches(loader, "loader"))
        if (first := next(again, None)) is None:
            yield from cycle(kept)
        else:
            yield first
            yield from again


def _without_short_tail(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Leave out a last batch under half the size of the one before it.

    It would count as much as a full one, with far more noise, and BatchNorm rejects a batch of one.
    """
    previous_size, current = 0, next(batches, None)
    while current is not None:
        following = next(batches, None)
        size = _size(current)
        if following is not None or 2 * size >= previous_size:
            yield current
        previous_size, current = size, following


def _size(batch: Batch) -> int:
    leaves = structure.flatten(batch)[0]
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 0)


def moved(batch: Batch, device: torch.device) -> Batch:
    return batch if device.type == "cpu" else structure.map_tensors(lambda t: t.to(device), batch)
