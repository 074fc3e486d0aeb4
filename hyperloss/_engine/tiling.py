"""Carrying out a plan: running the tiles, and keeping what backward will need."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from hyperloss import _internals
from hyperloss._engine import allocator, eager, outputs
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.job import Job
from hyperloss._engine.outputs import Tile
from hyperloss._engine.plan import Plan
from hyperloss._engine.recompute import Recomputer, Replay

Strategy = Literal["keep", "eager", "recompute"]


class VmapFailed(Exception):
    """A tile raised under vmap. Running it without tells whether vmap or the user is at fault."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def choose_strategy(plan: Plan, count: int) -> Strategy:
    """How backward gets its activations."""
    if count <= (plan.tile or count) or not torch.is_grad_enabled() or _internals.transformed():
        return "keep"
    if plan.eager:
        return "eager"
    return "recompute" if plan.exceeds_limit(count) else "keep"


def run(job: Job, plan: Plan, strategy: Strategy | None = None) -> tuple[Any, dict[str, Tensor]]:
    """The job's result, and the new `[K, ...]` values of the buffers that it writes."""
    strategy = strategy or choose_strategy(plan, job.count)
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
    later = job.for_later()
    replay: Replay[Tensor] = Replay(job.device, lambda losses: [losses])

    def again(inputs: list[Tensor]) -> Tensor:
        stacked = later.stacked | dict(zip(keys, inputs, strict=True))
        return replay.again(lambda: _run_and_keep(later, plan, stacked)[0])

    keys = list(gradients)
    inputs = [job.stacked[key] for key in keys]
    losses = eager.Attach.apply(losses, again, list(gradients.values()), *inputs)
    return replay.remember(losses), buffers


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
