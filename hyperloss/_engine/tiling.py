"""Carrying out a plan: running the tiles, and keeping what backward will need."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from hyperloss import _internals
from hyperloss._engine import allocator, eager, outputs
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.fused import kernel
from hyperloss._engine.fused.chain import Chain, NotAChain
from hyperloss._engine.job import Job
from hyperloss._engine.outputs import Tile
from hyperloss._engine.plan import Plan
from hyperloss._engine.recompute import Recomputer, Replay
from hyperloss._engine.trace import Trace

Strategy = Literal["keep", "eager", "recompute", "fused"]


class VmapFailed(Exception):
    """A tile raised under vmap. Running it without tells whether vmap or the user is at fault."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def why_not_fused(job: Job, plan: Plan) -> str | None:
    if isinstance(plan.chain, Chain):
        return kernel.hindrance(job, plan.chain)
    return plan.chain or 'it is for `loss` under backend="auto"'


def choose_strategy(job: Job, plan: Plan, may_fuse: bool = True) -> Strategy:
    """How backward gets its activations."""
    if may_fuse and why_not_fused(job, plan) is None:
        return "fused"
    one_tile = job.count <= plan.size(job.count)
    if one_tile or not torch.is_grad_enabled() or _internals.transformed():
        return "keep"
    if plan.eager:
        return "eager"
    return "recompute" if plan.exceeds_limit(job.count) else "keep"


def run(job: Job, plan: Plan, strategy: Strategy | None = None) -> tuple[Any, dict[str, Tensor]]:
    """The job's result, and the new `[K, ...]` values of the buffers that it writes."""
    strategy = strategy or choose_strategy(job, plan)
    if strategy == "fused":
        try:
            return _run_fused(job, plan), {}
        except NotAChain:
            strategy = choose_strategy(job, plan, may_fuse=False)
    if strategy == "eager":
        return _run_eagerly(job, plan)
    if strategy == "keep":
        return _run_and_keep(job, plan, job.stacked)
    recomputer, later = Recomputer(job.device), job.for_later()
    return outputs.join(
        [
            recomputer.run(
                partial(_run_tile, job, plan, stacked, sets),
                partial(_run_tile, later, plan, stacked, sets),
                lambda tile: tile.leaves,
            )
            for stacked, sets in _split(job.stacked, plan.tiles(job.count))
        ]
    )


def _run_and_keep(
    job: Job, plan: Plan, stacked: Mapping[str, Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    parts = _split(stacked, plan.tiles(job.count))
    return outputs.join([_run_tile(job, plan, *part) for part in parts])


def _run_eagerly(job: Job, plan: Plan) -> tuple[Tensor, dict[str, Tensor]]:
    with _internals.saving_unseen():
        tiles, gradients = eager.sweep(job, plan.tiles(job.count), partial(_run_tile, job, plan))
    losses, buffers = outputs.join(tiles)
    return _attach(job, plan, losses, gradients, exact=True), buffers


def _run_fused(job: Job, plan: Plan) -> Tensor:
    # The first set is traced on every call. A plan does not know of a changed frequency, say.
    trace, first = Trace(), eager.as_leaves({key: value[:1] for key, value in job.stacked.items()})
    with _internals.saving_unseen():
        job.run_tile(first, range(1), plan.private, batched=False, trial=True, trace=trace)
    losses, gradients = kernel.run(job, trace)
    return _attach(job, plan, losses, gradients, exact=False) if gradients else losses


def _attach(
    job: Job, plan: Plan, losses: Tensor, gradients: dict[str, Tensor], exact: bool
) -> Tensor:
    """`losses`, with a backward that scales `gradients`, or for more derivatives runs the job."""
    later, keys = job.for_later(), list(gradients)
    replay: Replay[Tensor] = Replay(job.device, lambda losses: [losses], exact)

    def again(inputs: list[Tensor]) -> Tensor:
        stacked = later.stacked | dict(zip(keys, inputs, strict=True))
        return replay.again(lambda: _run_and_keep(later, plan, stacked)[0])

    inputs = [job.stacked[key] for key in keys]
    return replay.remember(eager.Attach.apply(losses, again, list(gradients.values()), *inputs))


def _split(
    stacked: Mapping[str, Tensor], tiles: list[range]
) -> list[tuple[Mapping[str, Tensor], range]]:
    if len(tiles) == 1:
        return [(stacked, tiles[0])]
    # One split, because the backward of each slice would fill a whole `[K, ...]` tensor.
    pieces = {key: value.split([len(sets) for sets in tiles]) for key, value in stacked.items()}
    return [({key: pieces[key][i] for key in pieces}, sets) for i, sets in enumerate(tiles)]


def _run_tile(job: Job, plan: Plan, stacked: Mapping[str, Tensor], sets: range) -> Tile:
    batched = plan.batched(sets)
    if sets.start and job.device.type == "cpu" and plan.exceeds_limit(job.count):
        allocator.release_holes()
    try:
        return job.run_tile(stacked, sets, plan.private, batched)
    except Exception as error:
        if "saved tensor hooks" in str(error):
            raise ValueError(
                "To save memory, this call would be run again during backward, which torch does "
                "not allow around `torch.func.grad`, `vjp` or `jacrev`. Use `jvp` or `jacfwd`; or "
                "call `loss` with only per-set tensors requiring gradients; or go without "
                "`memory_limit` and `checkpoint`."
            ) from error
        if batched:
            raise VmapFailed(Obstacle.from_error(error)) from error
        raise
