"""Carrying out a plan: running the tiles, and keeping what backward will need."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine import outputs
from hyperloss._engine.backward import per_tile
from hyperloss._engine.backward.attach import attach, scaled
from hyperloss._engine.backward.recompute import Recomputer, Replay
from hyperloss._engine.call import Job
from hyperloss._engine.devices import memory
from hyperloss._engine.executors.tile_plan import Plan
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.outputs import Tile

# A job's result, and the new `[K, ...]` values of the buffers that it writes.
Outcome = tuple[Any, dict[str, Tensor]]
Strategy = Literal["keep", "eager", "recompute"]


class VmapFailed(Exception):
    """A tile raised under vmap. Running it without tells whether vmap or the user is at fault."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def choose_strategy(job: Job, plan: Plan) -> Strategy:
    """How backward gets its activations."""
    one_tile = job.count <= plan.size(job.count)
    if one_tile or not torch.is_grad_enabled() or _torch.transformed():
        return "keep"
    if plan.eager:
        return "eager"
    return "recompute" if plan.exceeds_limit(job.count) else "keep"


def run(job: Job, plan: Plan, strategy: Strategy | None = None) -> Outcome:
    strategy = strategy or choose_strategy(job, plan)
    if strategy == "eager":
        return run_eagerly(job, plan, plan.tiles(job.count), partial(_step, job, plan))
    if strategy == "keep":
        return outputs.join(run_tiles(job, plan, job.stacked))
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


def run_tiles(job: Job, plan: Plan, stacked: Mapping[str, Tensor]) -> list[Tile]:
    parts = _split(stacked, plan.tiles(job.count))
    return [_run_tile(job, plan, *part) for part in parts]


def run_eagerly(
    job: Job, plan: Plan, tiles: list[range], step: per_tile.Step, exact: bool = True
) -> Outcome:
    """The losses, with a backward that scales gradients, or for more derivatives runs the job."""
    with _torch.saving_unseen():
        done, gradients = per_tile.sweep(job, tiles, step)
    losses, buffers = outputs.join(done)
    later, keys = job.for_later(), list(gradients)
    replay: Replay[list[Tensor]] = Replay(job.device, list, exact)

    def again(inputs: list[Tensor]) -> list[Tensor]:
        stacked = later.stacked | dict(zip(keys, inputs, strict=True))
        return replay.again(lambda: outputs.merge(run_tiles(later, plan, stacked)).leaves)

    inputs = [job.stacked[key] for key in keys]
    attached = attach([losses], inputs, scaled, again, list(gradients.values()))
    return replay.remember(list(attached))[0], buffers


def _step(
    job: Job, plan: Plan, leaves: dict[str, Tensor], sets: range
) -> tuple[Tile, dict[str, Tensor]]:
    return per_tile.differentiate(job, _run_tile(job, plan, leaves, sets), leaves)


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
        memory.release_holes()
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
