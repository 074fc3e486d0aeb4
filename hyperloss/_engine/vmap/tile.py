"""Running the user's code for some of a call's sets, under vmap and in the sandbox."""

import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine import outputs
from hyperloss._engine.call import Call
from hyperloss._engine.losses import as_loss
from hyperloss._engine.outputs import Tile
from hyperloss._engine.sandbox import escaped
from hyperloss._engine.sandbox.draws import Draws
from hyperloss._engine.sandbox.lender import HiddenWrites, Lender, NeedsPrecautions, Precautions
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.sandbox.module_copy import ModuleCopy
from hyperloss._engine.vmap import rules
from hyperloss._engine.vmap.meter import Meter


def run_tile(
    call: Call,
    stacked: Mapping[str, Tensor],
    sets: range,
    precautions: Precautions,
    batched: bool,
    trial: bool = False,
) -> Tile:
    """Evaluate some sets.

    Args:
        stacked: The sets' rows of `call.stacked`.
        sets: The sets' indices in the call. Without `batched`, there is exactly one.
        batched: Whether to use vmap.
        trial: Whether the result will be thrown away.
    """
    named = call.by_name(stacked, exact_strides=not batched or precautions.exact_strides)
    outer = _outer_anchor(call)
    returned: list[Any] = []
    made: list[weakref.ref[Tensor]] = []

    def evaluate(anchor: Tensor | None, *values: Tensor) -> tuple[Tensor, ...]:
        per_set = dict(zip(named, values, strict=True))
        lender = Lender(precautions, outer if anchor is None else anchor)
        returned.extend(_evaluate(call, per_set, lender, call.draws(sets, anchor, trial), made))
        leaves, _, buffers = returned
        return (*(leaf for leaf in leaves if isinstance(leaf, Tensor)), *buffers.values())

    if batched:
        rules.script.check_batchable(call.blueprint.scripts.values())
        # The rules handle known random operations. vmap sees only the others, and must raise.
        anchor = torch.empty(len(sets), device=call.device)
        anchor = anchor if outer is None else anchor + outer
        try:
            tensors = iter(torch.func.vmap(evaluate, randomness="error")(anchor, *named.values()))
        finally:
            escaped.mark(made, _torch.current_level() + 1)
    else:
        alone = evaluate(None, *(value.squeeze(0) for value in named.values()))
        tensors = (tensor.unsqueeze(0) for tensor in alone)
    leaves, node, buffers = returned
    leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return Tile(len(sets), leaves, node, {name: next(tensors) for name in buffers})


def try_tile(
    call: Call, stacked: Mapping[str, Tensor], size: int, precautions: Precautions, batched: bool
) -> tuple[Tile, Precautions, Meter]:
    """A trial of the first sets, which starts again until it has the precautions that it needs."""
    while True:
        try:
            with _torch.saving_unseen(), Meter() as meter:
                tile = run_tile(call, stacked, range(size), precautions, batched, trial=True)
            return tile, precautions, meter
        except NeedsPrecautions as needed:
            precautions = needed.added_to(precautions)


def _outer_anchor(call: Call) -> Tensor | None:
    """Inside the user's own vmap, a scalar that is batched at every level where any input is."""
    if not any(kind == "vmap" for kind, _ in _torch.transforms()):
        return None
    inputs = [*call.stacked.values(), *call.inventory.tensors.values(), *call.arguments.leaves]
    options: Any = {"dtype": torch.float32, "device": call.device}
    return torch.stack([t.new_zeros((), **options) for t in tensors_in(inputs)]).sum()


def _evaluate(
    call: Call,
    per_set: dict[str, Tensor],
    lender: Lender,
    draws: Draws,
    made: list[weakref.ref[Tensor]],
) -> tuple[Any, ...]:
    """One set's result as leaves and their structure, and its new buffers.

    `made` gets the tensors that the code could keep beyond the call.
    """
    is_alone = draws.anchor is None
    state = call.lend_state(per_set, lender, is_alone)
    copy = ModuleCopy(call.blueprint, state, lender, call.fn)
    args, kwargs = call.lend_arguments(per_set, lender, copy)
    mode = Mode(lender, draws, copy)
    mode.results, mode.boundary = made, call.boundary
    mode.second_order = call.update is not None and call.update.exact
    if call.prefix is not None:
        mode.prefix = call.prefix
        mode.prefix.start_tile()
    made += map(weakref.ref, per_set.values())

    fn = partial(rules.call, copy.copies, call.on_copy(call.fn, copy, lender))
    may_draw_unseen = is_alone and (call.blueprint.scripts or call.in_turn)
    is_untried = is_alone and (draws.trial or call.in_turn)
    with (
        draws.seeding_torch(call.device) if may_draw_unseen else nullcontext(),
        HiddenWrites(lender) if is_untried else nullcontext(),
        mode,
    ):
        result = fn(copy.model, *args, **kwargs)
    if mode.failure is not None:
        raise mode.failure
    call.observed.pure &= mode.pure

    leaves, node = outputs.split(as_loss(result) if call.is_loss else result)
    buffers = call.final_buffers(copy.tensors, copy.assigned(), lender)
    call.observed.written |= lender.written
    lender.before_read(tensors_in([*leaves, *buffers.values()]))
    return leaves, node, buffers
