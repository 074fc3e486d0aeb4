"""Deciding how a job runs. The decision is made once for each shape; `tiling` carries it out."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from hyperloss import _internals
from hyperloss._engine import eager
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.guard import NeedsCopies
from hyperloss._engine.job import Job
from hyperloss._engine.meter import Meter
from hyperloss._autocast import autocast_dtype

# A tile may outgrow the cache so that each operation moves this many bytes on average. Below that,
# the time goes to Python and to dispatch instead.
_BYTES_PER_OPERATION = 2**18
# Likewise, so that its own work is this many times the shared work, which every tile repeats.
_SHARED_WORK_RATIO = 4


@dataclass(frozen=True)
class Plan:
    """How to run jobs of one signature, for any K."""

    tile: int | None  # The most sets to run at once. None is all of them.
    reason: str  # Why that many.
    set_bytes: int  # A bound on the memory that one set needs, forward and backward.
    shared_bytes: int  # The same for work that does not depend on the set.
    private: frozenset[str]  # The borrowed tensors that the code writes to.
    eager: bool  # Whether a tile's gradient may be taken right after its forward.
    always_vmap: bool = False  # Otherwise a tile of one set runs without it.
    obstacle: Obstacle | None = None

    def tiles(self, count: int) -> list[range]:
        """Runs of sets that cover `count`, as even in size as they can be."""
        size = math.ceil(count / math.ceil(count / (self.tile or count)))
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def batched(self, sets: range) -> bool:
        return self.always_vmap or len(sets) > 1

    def set_by_set(self, obstacle: Obstacle) -> "Plan":
        reason = "the code cannot be batched"
        return replace(self, tile=1, reason=reason, always_vmap=False, obstacle=obstacle)

    def exceeds(self, limit: int | None, count: int) -> bool:
        """Whether keeping the activations of all `count` sets for backward would pass the limit."""
        needed = count * self.set_bytes + len(self.tiles(count)) * self.shared_bytes
        return limit is not None and needed > limit


def make_plan(job: Job, backend: str, limit: int | None) -> Plan:
    """Try the job on its first set alone, then on two under vmap, and size tiles from that.

    The plain trial comes first, so that a mistake in the user's code surfaces as itself.
    """
    # Lending every buffer as a copy finds all those that are written in a single pass.
    buffers = frozenset(job.inventory.buffers)
    one, _, closed = _trial(job, 1, buffers)
    private = frozenset(job.written) | (buffers if job.blueprint.scripts else frozenset())
    set_work, shared_work, largest, obstacle = one.total, 0, one.largest, None
    if backend != "loop" and job.count > 1:
        try:
            two, private, _ = _trial(job, 2, private)
        except Exception as error:
            obstacle = Obstacle.from_error(error)
        else:
            shared_work = max(2 * one.total - two.total, 0)
            set_work = max(two.total - shared_work, 2) // 2
            largest = min(two.largest // 2, set_work)

    # Backward adds the gradients of the set, and of an operation's input and output at a time.
    own = sum(_bytes(value) // job.count for value in job.stacked.values())
    set_bytes = max(set_work + 2 * largest + 2 * own * torch.is_grad_enabled(), 1)
    shared_bytes = 2 * shared_work

    bounds: list[tuple[int, str]] = []
    if backend == "loop":
        bounds.append((1, 'backend="loop"'))
    if limit is not None:
        bounds.append(((limit - shared_bytes) // set_bytes, "sized to memory_limit"))
    if backend == "auto" and job.device.type == "cpu":
        shared = shared_work + sum(
            _bytes(value)
            for name, value in job.inventory.parameters.items()
            if name not in job.layout.shapes
        )
        budget = max(
            _cache_bytes() * torch.get_num_threads(),
            _BYTES_PER_OPERATION * one.operations,
            _SHARED_WORK_RATIO * shared,
        )
        bounds.append((budget // max(set_work + own, 1), "sized to the CPU cache"))
    tile, reason = min(bounds, key=lambda b: max(b[0], 1), default=(None, "nothing limits it"))

    may_be_eager = (
        backend == "auto"
        and job.is_loss
        and closed
        and not _internals.transformed()
        # Loss scaling must reach a half-precision backward before its values underflow.
        and torch.float16
        not in (autocast_dtype(job.device), *(t.dtype for t in job.stacked.values()))
    )
    tile = None if tile is None else max(tile, 1)
    plan = Plan(tile, reason, set_bytes, shared_bytes, private, may_be_eager, backend == "vmap")
    return plan.set_by_set(obstacle) if obstacle else plan


def _trial(job: Job, size: int, private: frozenset[str]) -> tuple[Meter, frozenset[str], bool]:
    """What `size` sets allocate, the tensors that need copies, and whether the graph is closed."""
    transformed = _internals.transformed()
    stacked = {key: value[:size] for key, value in job.stacked.items()}
    if not transformed:
        stacked = eager.as_leaves(stacked)
    while True:
        try:
            with Meter() as meter:
                tile = job.run_tile(stacked, range(size), private, batched=size > 1, trial=True)
        except NeedsCopies as needed:
            private |= needed.labels
        else:
            closed = job.is_loss and not transformed and eager.is_closed(job, tile, stacked)
            return meter, private, closed


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


@cache
def _cache_bytes() -> int:
    """What one core can keep close: its level-2 cache, and a like share of the next level."""
    return 4 * (torch.cpu.get_capabilities().get("l2_cache_size") or 2**20)
