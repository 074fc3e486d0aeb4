"""Trying a call on one and two sets, to decide how many should run at once."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine.call import Call
from hyperloss._engine.changes import alike
from hyperloss._engine.devices import memory, policy
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.sandbox.lender import NO_PRECAUTIONS, Precautions
from hyperloss._engine.sandbox.outside import RunInTurn
from hyperloss._engine.vmap import per_tile
from hyperloss._engine.vmap.meter import Meter
from hyperloss._engine.vmap.tile import try_tile
from hyperloss._torch.autocast import autocast_dtype

# What the forward of a tile may allocate on the CPU. Much of it is freed again at once.
_BYTES_PER_THREAD = 24 * 2**20
# A tile may outgrow that until an operation makes this many bytes on average. Below it, the time
# goes to Python and to dispatch.
_BYTES_PER_OPERATION = 2**21
# Likewise, until its own work is this many times the shared work, which every tile repeats.
_SHARED_WORK_RATIO = 4
# Up to this size, batching a set for each thread still beats running them alone.
_LARGEST_BATCHED_SET = 2**26
# Sets with factored weights gain from a tile only by having more rows in each product. With an
# activation of this many bytes, they have enough.
_LARGEST_TENSOR = 2**27
# Asking a device for its free memory takes time, so a call that needs less than this does not.
_NOTICEABLE_BYTES = 2**28


@dataclass(frozen=True)
class TilePlan:
    """How to run calls of one signature, for any K."""

    tile: int | None  # The most sets to run at once. None is all of them.
    reason: str  # Why that many.
    set_bytes: int  # A bound on the memory that one set needs, forward and backward.
    shared_bytes: int  # The same for work that does not depend on the set.
    limit: int | None
    precautions: Precautions = NO_PRECAUTIONS
    per_tile: bool = False  # Whether a tile's gradient may be taken right after its forward.
    always_vmap: bool = False  # Otherwise a tile of one set runs without it.
    obstacle: Obstacle | None = None
    result_bytes: int = 0  # Of one set's result and gradient.
    # Whether the device's free memory sets the limit. It is then read again for each large call.
    follows_device: bool = False
    bound: tuple[int, str] | None = None  # The `tile` and `reason` without any memory limit.
    recomputes: bool = True  # Whether the code may be run again during backward.
    repeats: bool = True  # Whether the first set gave the same result in each trial.
    in_turn: RunInTurn | None = None  # Why each set must run exactly once, if so.
    keeps_activations: bool = True  # A recorded graph keeps only its inputs for backward.
    has_float16: bool = False  # Whether the code computes in it, as under an autocast of its own.

    def fitted_to_device(self, call: Call) -> "TilePlan":
        """With smaller tiles, if memory has been taken since, as by an optimiser's state."""
        if not self.follows_device or call.count * self.set_bytes < _NOTICEABLE_BYTES:
            return self
        return self.limited_to(memory.room_on(call.device), "the device's free memory")

    def limited_to(self, limit: int | None, source: str) -> "TilePlan":
        if limit is None:
            return self
        size = max((limit - self.shared_bytes) // self.set_bytes, 1)
        tile, reason = size, f"sized to {source}"
        if self.bound and self.bound[0] <= size:
            tile, reason = self.bound
        return replace(self, tile=tile, reason=reason, limit=limit)

    def size(self, count: int) -> int:
        """How many of `count` sets go in a tile."""
        tile = self.tile or count
        # Only a limit is strict. A few sets over the cache cost less than a tile of their own.
        most = tile if self.limit is not None else 5 * tile // 4
        even = math.ceil(count / math.ceil(count / most))
        # Batched kernels deal sets out to threads, so a remainder would leave some of them idle.
        return min(even + -even % torch.get_num_threads(), most, count)

    def tiles(self, count: int) -> list[range]:
        size = self.size(count)
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def batched(self, size: int) -> bool:
        return self.always_vmap or size > 1

    def exceeds_limit(self, count: int) -> bool:
        """Whether keeping the activations of `count` sets for backward would pass the limit."""
        if self.limit is None:
            return False
        tiles = math.ceil(count / self.size(count))
        return count * self.set_bytes + tiles * self.shared_bytes > self.limit

    def with_less_memory(self, count: int) -> dict[str, Any]:
        """The changes after memory has run out: half the tile, and one tile's activations kept."""
        size = self.size(count)
        if size == 1 and (count == 1 or self.exceeds_limit(count)):
            return {}
        tile = math.ceil(size / 2)
        limit = tile * self.set_bytes + self.shared_bytes
        reason = "a larger tile ran out of memory"
        return {"tile": tile, "limit": limit, "reason": reason, "follows_device": False}


def set_by_set(obstacle: Obstacle) -> dict[str, Any]:
    """The changes to a plan whose code has failed under vmap."""
    reason = "the code cannot be batched"
    sizes = {"tile": 1, "reason": reason, "bound": (1, reason)}
    return sizes | {"always_vmap": False, "obstacle": obstacle}


def plan_in_turn(call: Call, why: RunInTurn, warns: bool) -> TilePlan:
    """The plan for code that must run exactly once for each set.

    There can be no trial, so whatever the code is likely to write to is copied in advance. Nor can
    it be recomputed, so all activations are kept, whatever the memory limit.
    """
    likely = [*call.inventory.buffers, *call.argument_labels(), *call.factored()]
    obstacle = Obstacle("The model or loss", why.cause, why.fix) if warns else None
    precautions = Precautions(frozenset(() if why.is_random else likely))
    plan = TilePlan(1, why.cause, 1, 0, None, precautions, obstacle=obstacle, in_turn=why)
    return replace(plan, has_float16=autocast_dtype(call.device) == torch.float16)


class _Trial(NamedTuple):
    results: list[Any]
    meter: Meter
    precautions: Precautions
    closed: bool
    result_bytes: int


def make_plan(call: Call, backend: str, limit: int | None) -> TilePlan:
    """Size the tiles by trying the first set alone, and then one and two sets under vmap.

    The plain trial comes first, so that a mistake in the user's code surfaces as itself. The
    difference between the other two tells a set's own work from the work that sets share.
    """
    # Lending every buffer as a copy finds all those that are written in a single pass.
    buffers = Precautions(frozenset(call.inventory.buffers))
    free = backend not in ("vmap", "loop")  # To choose the tiles.
    results, alone, precautions, closed, result_bytes = _try(call, 1, buffers, batched=False)
    again: list[Any] = []
    unseen = buffers.copy if call.blueprint.scripts else frozenset()
    precautions = precautions._replace(copy=unseen | call.observed.written)
    set_work, shared_work, largest, obstacle = alone.total, 0, alone.largest, None
    operations, elements = alone.operations, alone.most_elements
    bounds: list[tuple[int, str]] = [(1, 'backend="loop"')] if backend == "loop" else []
    if backend != "loop" and call.count > 1:
        try:
            again, one, precautions, *_ = _try(call, 1, precautions, batched=True)
            _, two, precautions, *_ = _try(call, 2, precautions, batched=True)
        except Exception as error:
            _torch.raise_hidden_interrupt(error)
            if memory.ran_out(error):
                bounds.append((1, "two sets ran out of memory"))
            else:
                obstacle = Obstacle.from_error(error)
        else:
            shared_work = max(2 * one.total - two.total, 0)
            set_work = (two.total - shared_work) // 2
            operations = max(operations, two.operations)  # A rule may write a fused operator out.
            largest = min(two.largest // 2, set_work)
            elements = max(elements, two.most_elements // 2)

    repeats = backend == "loop" or (bool(again) and alike(again, results))
    repeats = repeats or _repeats(call, precautions.union(buffers), results)

    # Backward adds the gradients of the set, and of one operation at a time, with its scratch.
    per_set = sum(_bytes(value) for value in call.stacked.values()) // call.count
    set_bytes = max(set_work + 3 * largest + 2 * per_set * torch.is_grad_enabled(), 1)
    shared_bytes = 2 * shared_work  # Forward and backward.

    if free and (most := policy.most_elements(call.device)):
        elements = max(elements, *(t.shape[1:].numel() for t in call.stacked.values()), 1)
        # `TilePlan.size` may add a quarter.
        bounds.append((max(4 * most // (5 * elements), 1), "sized to 32-bit indexing"))
    if free and policy.tiles_fit_the_cache(call.device):
        memory.reuse_between_tiles()
        size = _cache_tile(call, max(set_work + per_set, 1), shared_work, operations)
        if call.factored():
            size = min(size, max(_LARGEST_TENSOR // max(largest, 1), 2))
        bounds.append((size, "sized to the CPU cache"))
    bound = min(bounds, key=lambda bound: bound[0], default=None)
    tile, reason = bound or (None, "")
    room = memory.room_on(call.device) if limit is None and free else None

    # Loss scaling must reach a half-precision backward before its values underflow.
    dtypes = {autocast_dtype(call.device), *(value.dtype for value in call.stacked.values())}
    has_float16 = alone.has_float16 or torch.float16 in dtypes
    plan = TilePlan(
        tile,
        reason,
        set_bytes,
        shared_bytes,
        None,
        precautions,
        per_tile=closed and free and not has_float16,
        has_float16=has_float16,
        always_vmap=backend == "vmap",
        result_bytes=result_bytes,
        follows_device=room is not None,
        bound=bound,
        repeats=repeats,
    )
    plan = plan.limited_to(limit, "memory_limit").limited_to(room, "the device's free memory")
    return replace(plan, **set_by_set(obstacle)) if obstacle else plan


def _repeats(call: Call, precautions: Precautions, results: list[Any]) -> bool:
    """Whether the first set, alone, gives these results again."""
    before = policy.random_state(call.device)
    if alike(_try(call, 1, precautions, batched=False).results, results):
        return True
    if not before.equal(policy.random_state(call.device)):
        fix = "Draw them with `torch.rand`, `torch.randn` or `F.dropout` in plain Python."
        raise RunInTurn("it draws random numbers inside a custom operator", fix)
    return False


def _cache_tile(call: Call, set_work: int, shared_work: int, operations: int) -> int:
    threads = torch.get_num_threads()
    parameters = call.inventory.parameters
    selected = call.layout.shapes.keys() - call.bases.keys()
    shared_work += sum(_bytes(p) for name, p in parameters.items() if name not in selected)
    budget = max(
        _BYTES_PER_THREAD * threads,
        _BYTES_PER_OPERATION * operations,
        _SHARED_WORK_RATIO * shared_work,
    )
    if set_work > max(_LARGEST_BATCHED_SET, budget):
        return 1
    return threads * math.ceil(budget / set_work / threads)


def _try(call: Call, size: int, precautions: Precautions, batched: bool) -> _Trial:
    """Run the first `size` sets for what they allocate, what they write to, and their graph."""
    transformed = _torch.transformed()
    stacked = {key: value[:size] for key, value in call.stacked.items()}
    if not transformed:
        stacked = per_tile.as_leaves(stacked)
    tile, precautions, meter = try_tile(call, stacked, size, precautions, batched)
    closed = call.is_loss and not transformed and per_tile.is_closed(call, tile, stacked)
    gradients = [t for t in stacked.values() if t.requires_grad and torch.is_grad_enabled()]
    kept = sum(map(_bytes, [*tensors_in(tile.leaves), *gradients]))
    results = [tensor.detach() for tensor in tensors_in(tile.leaves)]
    return _Trial(results, meter, precautions, closed, kept // size)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()  # `nbytes` raises for a sparse COO tensor.
