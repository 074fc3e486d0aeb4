"""The general path: the user's code in tiles of sets under vmap, or set by set."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.sizes import format_bytes
from hyperloss._engine import outputs, structure
from hyperloss._engine.autograd.node import with_gradients
from hyperloss._engine.call import Call, Stepped, Update
from hyperloss._engine.devices import memory, policy
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.losses import without_extra
from hyperloss._engine.outcomes import Outcome, Replan
from hyperloss._engine.outputs import Tile
from hyperloss._engine.sandbox.prefix import Prefix
from hyperloss._engine.vmap import per_tile
from hyperloss._engine.vmap.one_node import as_one_node
from hyperloss._engine.vmap.recompute import ActivationRecomputer, Rerun
from hyperloss._engine.vmap.tile import run_tile
from hyperloss._engine.vmap.tile_plan import TilePlan, set_by_set

Strategy = Literal["keep", "per tile", "recompute"]

_BACKWARD = {
    "keep": "ordinary autograd; activations are kept until then",
    "per tile": "each tile's gradient is taken at once, and its activations are freed",
    "recompute": "each tile runs again, with the same draws, to save memory",
}


class Tiles(NamedTuple):
    """A call that is planned to take the general path."""

    call: Call
    plan: TilePlan

    def run(self) -> Outcome:
        call, plan = self
        _check_result_fits(call, plan)
        call.observed.has_float16 = plan.has_float16
        if _shares_a_prefix(call, plan):
            call = replace(call, prefix=Prefix(call.inventory.tensors.values()))
        try:
            if call.update is None:
                return as_one_node(call, lambda call: _run(call, plan, _strategy(call, plan)))
            tracked = any(call.stacked[name].requires_grad for name in call.update.trained)
            step = partial(_step, plan=plan, update=call.update, tracked=tracked)
            handles = with_weight_handles(call)
            return as_one_node(handles, step) if call.update.exact else step(handles)
        except Exception as error:
            if memory.ran_out(error) and (changes := plan.with_less_memory(call.count)):
                raise Replan(**changes) from None
            raise

    def describe(self) -> dict[str, str]:
        call, plan = self
        size = plan.size(call.count)
        tiles = math.ceil(call.count / size)
        how = f"vmap, in {tiles} tile{'s' * (tiles > 1)} of {size} sets"
        reason = "all sets fit at once" if tiles == 1 and not plan.obstacle else plan.reason
        shared = f", and {format_bytes(plan.shared_bytes)} shared" if plan.shared_bytes else ""
        lines = {
            "runs": f"{how if plan.batched(size) else 'set by set'} ({reason})",
            "memory": f"up to {format_bytes(plan.set_bytes)} a set{shared}",
            "backward": _BACKWARD[_strategy(call, plan)],
        }
        if copied := sorted(plan.precautions.copy.difference(call.factored())):
            lines["copies"] = f"{listing(copied)}, which the code writes to"
        if plan.precautions.exact_strides:
            lines["strides"] = "those of a single model, because the code depends on them"
        if plan.obstacle:
            lines["obstacle"] = str(plan.obstacle)
        return lines


def _check_result_fits(call: Call, plan: TilePlan) -> None:
    """Refuse at once a call whose tiles would run for a long time, and then fill the memory."""
    needed = call.count * plan.result_bytes
    if not memory.can_hold(call.device, needed):
        raise torch.OutOfMemoryError(
            f"The results of {call.count:,} sets, with any gradient, need {format_bytes(needed)}, "
            f"which is more than {call.device} has. Evaluate fewer sets in one call."
        )


def _shares_a_prefix(call: Call, plan: TilePlan) -> bool:
    """Whether to use a `Prefix`. It holds its results to the end, which a memory limit forbids."""
    is_tiled = call.count > plan.size(call.count) and plan.limit is None
    return is_tiled and bool(call.factored()) and policy.reads_values_cheaply(call.device)


def _strategy(call: Call, plan: TilePlan) -> Strategy:
    """How backward gets its activations."""
    one_tile = call.count <= plan.size(call.count)
    if one_tile or not torch.is_grad_enabled() or _torch.transformed():
        return "keep"
    if plan.per_tile:
        return "per tile"
    return "recompute" if plan.recomputes and plan.exceeds_limit(call.count) else "keep"


def _run(call: Call, plan: TilePlan, strategy: Strategy) -> Outcome:
    if strategy == "keep":
        return outputs.join(_run_tiles(call, plan, call.stacked))
    if strategy == "per tile":
        return _run_with_gradients(call, plan)
    recomputer, later = ActivationRecomputer(call.device), call.for_later()
    return outputs.join(
        [
            recomputer.run(
                partial(_run_tile, call, plan, stacked, sets),
                partial(_run_tile, later, plan, stacked, sets),
                lambda tile: tile.leaves,
            )
            for stacked, sets in _split(call.stacked, plan.tiles(call.count))
        ]
    )


def _run_with_gradients(call: Call, plan: TilePlan) -> Outcome:
    """The losses, with a backward that scales their gradients. Double backward reruns the call."""
    with _torch.saving_unseen():
        done, gradients = per_tile.sweep(
            call, plan.tiles(call.count), partial(_run_tile, call, plan)
        )
    whole = outputs.merge(done)
    places = [i for i, x in enumerate(whole.leaves) if isinstance(x, Tensor) and x.requires_grad]
    later, keys = call.for_later(), list(gradients)
    rerun: Rerun[list[Tensor]] = Rerun(call.device, list)

    def again(inputs: list[Tensor]) -> list[Tensor]:
        stacked = later.stacked | dict(zip(keys, inputs, strict=True))

        def results() -> list[Tensor]:
            leaves = outputs.merge(_run_tiles(later, plan, stacked)).leaves
            return [leaves[i] for i in places]

        return rerun.again(results)

    results, inputs = [whole.leaves[i] for i in places], [call.stacked[key] for key in keys]
    attached = rerun.remember(
        list(with_gradients(results, inputs, list(gradients.values()), again))
    )
    for i, result in zip(places, attached, strict=True):
        whole.leaves[i] = result
    return outputs.join([whole])


def with_weight_handles(call: Call) -> Call:
    """The call with a new tensor for each weight that it trains, to take the gradient in."""
    if call.update is None:
        return call
    handles = {}
    for name in call.update.trained:
        weight = call.stacked[name]
        # A view keeps the derivative partial, if `loss_fn` also closes over the same tensor.
        tracked = call.update.exact and weight.requires_grad
        handles[name] = weight.view_as(weight) if tracked else weight.detach().requires_grad_()
    return replace(call, stacked=call.stacked | handles)


def _step(call: Call, plan: TilePlan, update: Update, tracked: bool) -> Outcome:
    """Only the forward runs under vmap. Autograd differentiates it outside, so any code works.

    Args:
        tracked: Whether any trained weight required a gradient before it was given a handle.
    """
    handles = {name: call.stacked[name] for name in update.trained}
    call.observed.unreached = {name: set() for name in handles}
    result, buffers = _run(call, plan, "keep" if update.exact else _strategy(call, plan))
    # If nothing outside wants a gradient, a graph would only pile up.
    create_graph = update.exact and (tracked or outputs.reaches_beyond(result, handles.values()))
    gradients = per_tile.differentiate(without_extra(result), handles, create_graph)
    flags = [t.requires_grad for t in structure.flatten(result)[0] if isinstance(t, Tensor)]
    result = result if create_graph else outputs.detached(result)
    stepped = Stepped(result, gradients, reached=call.reached(), differentiable=flags)
    return Outcome(stepped, buffers)


def _run_tiles(call: Call, plan: TilePlan, stacked: Mapping[str, Tensor]) -> list[Tile]:
    return [_run_tile(call, plan, *part) for part in _split(stacked, plan.tiles(call.count))]


def _split(
    stacked: Mapping[str, Tensor], tiles: list[range]
) -> list[tuple[Mapping[str, Tensor], range]]:
    if len(tiles) == 1:
        return [(stacked, tiles[0])]
    # One split, because the backward of each slice would fill a whole `[K, ...]` tensor.
    pieces = {key: value.split([len(sets) for sets in tiles]) for key, value in stacked.items()}
    return [({key: pieces[key][i] for key in pieces}, sets) for i, sets in enumerate(tiles)]


def _run_tile(call: Call, plan: TilePlan, stacked: Mapping[str, Tensor], sets: range) -> Tile:
    batched = plan.batched(len(sets))
    if sets.start and plan.exceeds_limit(call.count):
        memory.release_holes(call.device)
    if call.in_turn is not None:
        call.in_turn()
    try:
        tile = run_tile(call, stacked, sets, plan.precautions, batched)
    except Exception as error:
        _torch.raise_hidden_interrupt(error)
        if "saved tensor hooks" in str(error):
            if plan.follows_device and plan.recomputes:  # The user set no limit, and it may fit.
                raise Replan(recomputes=False) from error
            raise ValueError(
                "To save memory, this call would be run again during backward, which torch does "
                "not allow around `torch.func.grad`, `vjp` or `jacrev`. Use `jvp` or `jacfwd`; or "
                "call `loss` with only per-set tensors requiring gradients; or go without "
                "`memory_limit` and `checkpoint`."
            ) from error
        if batched and not (memory.ran_out(error) or _torch.ends_recomputation(error)):
            # Running the sets one by one tells whether vmap or the user's code is at fault.
            raise Replan(**set_by_set(Obstacle.from_error(error))) from error
        raise
    if (unreached := call.observed.unreached) and len(sets) < call.count:
        for name in per_tile.unreached(tile.leaves[0], {n: stacked[n] for n in unreached}):
            unreached[name].update(sets)
    return tile
