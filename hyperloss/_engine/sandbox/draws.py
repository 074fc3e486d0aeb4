"""Random numbers that do not depend on how the sets are tiled.

A call takes one seed from torch's global generator, and only if something draws. What set k gets
from the n-th random operation is a function of (seed, n, k), and on an accelerator of K. So every
tiling, every backend and every recomputation sees the same draws, and no global state is swapped
under another thread. If each set has a seed of its own, its draws depend only on that and on n.

A CUDA graph would repeat a seeded draw at every replay. So while the user captures one, the values
come from the device's own generator, and the seed keeps them for the other tiles and for backward.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.forking import cached_property
from hyperloss._engine.devices import policy
from hyperloss._engine.fallback import Unbatchable


class Seed:
    """The seed of one call, drawn when first needed."""

    places: Sequence[int] | None = None  # For a group of sets, their indices in the whole call.

    def __init__(self, value: int | None = None) -> None:
        self.captured: dict[tuple[int, int], Tensor] = {}  # By operation and stream.
        if value is not None:
            self.value = value

    @cached_property
    def value(self) -> int:
        with _torch.untransformed():
            return int(torch.randint(2**62, (), device="cpu"))

    def for_sets(self, places: Sequence[int]) -> "Seed":
        """The seed for a call of some of the sets, which then draw as in the whole call."""
        return _Derived(self, 0, places)

    def for_each(self) -> "Seed":
        """A seed that gives each set its own stream, which is quicker for draws of many shapes."""
        return SeedForEach(lambda k: hash((self.value, k)))

    def next(self) -> "Seed":
        """The seed for a second call, whose draws must differ from those of the first."""
        return _Derived(self, 1, None)


class _Derived(Seed):
    def __init__(self, first: Seed, offset: int, places: Sequence[int] | None) -> None:
        super().__init__()
        self._first, self._offset, self.places = first, offset, places

    @cached_property
    def value(self) -> int:
        return self._first.value + self._offset


class SeedForEach(Seed):
    """`of_set(k)` gives the seed of the call's set k."""

    def __init__(self, of_set: Callable[[int], int]) -> None:
        super().__init__()
        self.of_set = of_set

    def for_sets(self, places: Sequence[int]) -> Seed:
        return SeedForEach(lambda k: self.of_set(places[k]))

    def for_each(self) -> Seed:
        return self

    def next(self) -> Seed:
        return SeedForEach(lambda k: hash((self.of_set(k), 1)))


class Request(NamedTuple):
    """The arguments of `Draws.noise`."""

    sample: Callable[..., Tensor]
    shape: Sequence[int]
    device: torch.device
    operation: int  # Which of the code's random operations it is, from 1.


class Draws:
    """The random streams of the sets in one tile.

    Args:
        seed: The call's seed.
        randomness: "different", "same" or "error".
        sets: Which sets of the call the tile holds.
        anchor: Under vmap, any tensor that is batched over those sets.
        trial: Whether the result will be thrown away, so that no generator of the user's may move.
        total: How many sets the call has, on all ranks.
    """

    def __init__(
        self,
        seed: Seed,
        randomness: str,
        sets: range,
        anchor: Tensor | None,
        trial: bool,
        total: int = 1,
    ) -> None:
        self.trial, self.total = trial, total
        self.seed = seed
        self.randomness = randomness
        self.sets = sets
        self._places = sets if seed.places is None else seed.places[sets.start : sets.stop]
        self.anchor = anchor
        self.depth = len(_torch.transforms())
        self.operations = 0

    def noise(
        self, sample: Callable[..., Tensor], shape: Sequence[int], device: torch.device
    ) -> Tensor:
        """Independent, identically distributed values, from `sample(shape, generator=...)`."""
        self._check_batchable()
        self.operations += 1
        tile = partial(self.draw, Request(sample, shape, device, self.operations))
        return self._outside(tile, stacked=self.randomness != "same")

    def draw(self, request: Request) -> Tensor:
        """The values behind `noise`: `[tile, *shape]`, or `shape` if all sets get the same."""
        sample, shape, device, operation = request
        is_capturing, captured = policy.is_capturing(device), self.seed.captured

        def block(shape: Sequence[int], index: int) -> Tensor:
            if not is_capturing:
                return sample(shape, generator=self._generator(operation, index, device))
            if (key := (operation, index)) not in captured:
                captured[key] = sample(shape, generator=None)
            return captured[key].clone()

        if self.randomness == "same":
            return block(shape, 0)
        if type(self.seed) is SeedForEach:
            return torch.stack([block(shape, k) for k in self.sets])
        rows = policy.sets_per_stream(device, math.prod(shape), self.total)
        if self._places is not self.sets:
            found = {k: block((rows, *shape), k) for k in {k - k % rows for k in self._places}}
            return torch.stack([found[k - k % rows][k % rows] for k in self._places])
        first, stop = self.sets.start, self.sets.stop
        blocks = [
            block((rows, *shape), start)[max(first - start, 0) : stop - start]
            for start in range(first - first % rows, stop, rows)
        ]
        # Always a copy: a slice would keep its whole block alive.
        return torch.cat(blocks) if rows > 1 or len(blocks) > 1 else blocks[0]

    def each(
        self, sample: Callable[..., Tensor], tensors: Sequence[Tensor], device: torch.device
    ) -> Tensor:
        """`sample(*tensors, generator=...)`, for each set in turn."""
        self._check_batchable()
        if policy.is_capturing(device):
            raise RuntimeError(
                "This distribution is sampled with a seed for each set, which a CUDA graph would "
                "repeat at every replay. Sample outside the call, and pass the values in."
            )
        self.operations += 1
        stream = partial(self._generator, self.operations, device=device)
        same = self.randomness == "same"

        def tile(*stacked: Tensor) -> Tensor:
            return torch.stack(
                [
                    sample(*(t[row] for t in stacked), generator=stream(0 if same else k))
                    for row, k in enumerate(self._places)
                ]
            )

        return self._outside(tile, *tensors, stacked=True)

    @contextmanager
    def seeding_torch(self, device: torch.device) -> Iterator[None]:
        """Seed torch's own generators for one set, for code whose draws cannot be intercepted."""
        index = self._places[0] if self.randomness == "different" else 0
        with policy.seeded_generators(self._mix(-1, index), device):
            state = policy.random_state(device)
            yield
            if not torch.equal(state, policy.random_state(device)):
                self.check_allowed()

    def check_allowed(self) -> None:
        if self.randomness == "error":
            raise RuntimeError(
                'The model draws random numbers, but randomness="error". '
                'Call `module.eval()`, or choose randomness="different" or "same".'
            )

    def _mix(self, operation: int, index: int) -> int:
        if type(self.seed) is SeedForEach:
            return hash((self.seed.of_set(index), operation)) % 2**63
        return hash((self.seed.value, operation, index)) % 2**63

    def _check_batchable(self) -> None:
        self.check_allowed()
        inner = _torch.transforms()[self.depth :]
        if self.anchor is not None and any(kind == "vmap" for kind, _ in inner):
            raise Unbatchable(
                "it draws random numbers inside a vmap of its own",
                "Draw them outside that vmap, and pass them in.",
            )

    def _generator(self, operation: int, index: int, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self._mix(operation, index))

    def _outside(self, tile: Callable[..., Tensor], *tensors: Tensor, stacked: bool) -> Tensor:
        """Call `tile` on tensors that lead with the sets' axis, as its result does if stacked."""
        if self.anchor is not None:
            return _OutsideVmap.apply(tile, stacked, self.anchor, *tensors)
        result = tile(*(tensor[None] for tensor in tensors))
        return result[0] if stacked else result


class _OutsideVmap(torch.autograd.Function):
    """A vmap rule is the public way to step out of the engine's vmap, and of that one only."""

    @staticmethod
    def forward(*args: Any) -> Tensor:
        raise AssertionError("The anchor is batched, so only the vmap rule runs.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, *args: Any) -> tuple[Tensor, int | None]:
        tile, stacked, _, *tensors = args
        leading = [
            tensor.expand(info.batch_size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[3:], strict=True)
        ]
        return tile(*leading), 0 if stacked else None
