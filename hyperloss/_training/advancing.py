"""One optimiser step on K sets, as a pure function from one state to the next."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import InPlace
from hyperloss._core.numerics import is_continuous, is_differentiated
from hyperloss._core.operations import tensors_in
from hyperloss._core.sets import Sets
from hyperloss._core.sparse import entries
from hyperloss._engine import (
    Arguments,
    Call,
    Lookahead,
    Ragged,
    Stepped,
    Tensors,
    Update,
    UpdateRule,
    outputs,
    structure,
    warn_of_no_gradients,
)
from hyperloss._training import hyperparameters, uneven, update, user_update
from hyperloss._training.gradients import (
    skipping,
    under_transform,
    with_first_order_losses,
    with_shared_gradients,
)
from hyperloss._training.hyperparameters import Optimizers, each_of
from hyperloss._training.sparse import at_entries
from hyperloss._training.state import GATE, State, is_about_members
from hyperloss._training.step import Lost, Step, Taken, loss_call, placement
from hyperloss.optim import Optimizer


class LaterRules:
    """The rules for further steps from `state`, for as long as they have the form of `rule`.

    Args:
        first: How many steps come between `state` and the first of them.
    """

    def __init__(self, state: State, step: Step, rule: UpdateRule, first: int) -> None:
        self._state, self._step, self._rule, self._first = state, step, rule, first
        self._known: tuple[Optimizers | None, Any] = None, None

    def rule(self, optimizer: Optimizers, index: int) -> UpdateRule | None:
        known, recipe = self._known
        if known is not optimizer:
            optimizers, clip_norm = _optimizers(self._state, self._step, optimizer)
            recipe = update.Recipe(optimizers, clip_norm, self._state, is_later=True)
            # Values that were picked out of a dict or a tensor may change.
            is_direct = {*map(id, optimizers.values())} <= {*map(id, each_of(optimizer))}
            self._known = optimizer if is_direct else None, recipe
        return recipe.later(self._rule, self._first + index)


def advance(state: State, step: Step, in_place: InPlace | None = None) -> Taken:
    """Take the step. Only `in_place` lets any tensor of `state` change."""
    if step.lost:
        return _advance_without(state, step, step.lost)
    setup, plan = step.setup, None
    shared: Any = (), 0  # See `Taken.shared`.
    optimizers, clip_norm, rule = _rule(state, step)
    if rule is not None and in_place and in_place.keys:
        rule = rule._replace(in_place=in_place)
        in_place.finish = partial(_updated, state, step, optimizers, clip_norm, rule)
    if step.shared:
        call, stepped, buffers, shared = with_shared_gradients(state, step)
    elif not setup.trained:
        with torch.enable_grad():  # The loss may take derivatives of its own.
            call = loss_call(setup.weights(state), state, step)
            result, buffers = setup.evaluator.planner.run(call)
        flags = [t.requires_grad for t in tensors_in(structure.flatten(result)[0])]
        result = result if is_differentiated() else outputs.detached(result)
        stepped = Stepped(result, differentiable=flags)
    elif _torch.transformed():
        call, stepped, buffers = under_transform(state, step)
    elif setup.first_order and torch.is_grad_enabled() and step.wants_losses:
        call, stepped, buffers = with_first_order_losses(state, step)
    else:
        call = _step_call(state, step, rule)
        with torch.enable_grad():
            stepped, buffers = setup.evaluator.planner.run(call)
        plan = call.observed.plan
    if stepped.gradients and call.may_overflow():  # In float16, skip steps as a GradScaler does.
        are_finite = uneven.are_finite(stepped.gradients.values())
        stepped, buffers = skipping(are_finite, call, stepped, buffers)

    # Once a weight has moved, a step without gradients may just have taken another branch.
    gave_only_losses = stepped.batches > 1 and step.following and step.following.ends_in_loss
    has_moved = stepped.gradients or stepped.updated or state.steps or gave_only_losses
    if setup.trained and step.needs_values and not has_moved:
        warn_of_no_gradients("trained parameters")
    if step.observe and stepped.gradients:
        step.observe(state.weights, stepped.gradients)
    after = _updated(state, step, optimizers, clip_norm, rule, (stepped, buffers))
    is_fused, tracked = stepped.updated is not None, stepped.differentiable
    return Taken(stepped.result, after, is_fused, tracked, stepped.batches, plan, shared)


def planned_call(state: State, step: Step) -> Call:
    """The call that `advance` would make."""
    if not step.setup.trained:
        return loss_call(state.weights, state, step)
    return _step_call(state, step, _rule(state, step)[2])


def _optimizers(
    state: State, step: Step, optimizer: Optimizers
) -> tuple[dict[str, Optimizer], Any]:
    """This rank's hyper-parameters for each trained weight, and its `clip_norm`."""
    clip_norm = step.clip_norm
    if step.rows is not None:
        optimizer = hyperparameters.for_rows(optimizer, step.rows, step.total)
        clip_norm = hyperparameters.pick_rows("clip_norm", clip_norm, step.rows, step.total)
    elif isinstance(clip_norm, Tensor):
        hyperparameters.check_leading_axis("clip_norm", clip_norm, step.total)
    optimizers = step.setup.by_parameter(optimizer, step.local_count)
    for name, positions in state.positions().items():
        if name in optimizers:
            shape = step.setup.evaluator.layout.shapes[name]
            optimizers[name] = at_entries(optimizers[name], positions, shape)
    return optimizers, clip_norm


def _rule(state: State, step: Step) -> tuple[dict[str, Optimizer], Any, UpdateRule | None]:
    """As `_optimizers`, with the rule for them unless the user's code is needed."""
    optimizers, clip_norm = _optimizers(state, step, step.optimizer)
    if step.transform is not None or not (optimizers and update.has_formula(step.optimizer)):
        return optimizers, clip_norm, None
    return optimizers, clip_norm, update.Recipe(optimizers, clip_norm, state).first()


def _step_call(state: State, step: Step, rule: UpdateRule | None) -> Call:
    grad_enabled, is_repeat, ahead = torch.is_grad_enabled(), step.blueprint is not None, None
    formula: Any = rule and rule.apply
    if rule is not None and (step.observe or not formula.may_fuse()):
        rule = None
    if rule is not None and (following := step.following) is not None:
        later = LaterRules(state, step, rule, first=1)

        def later_rule(i: int) -> UpdateRule | None:
            with nullcontext() if grad_enabled else torch.no_grad():  # The call has gradients on.
                return later.rule(step.optimizer, i)

        batches, seeds, total, ends_in_loss = following
        ahead = Lookahead(batches, seeds, later_rule, total, ends_in_loss)
    training = Update(
        trained=step.setup.trained,
        rule=rule,
        grad_enabled=grad_enabled,
        exact=grad_enabled and not step.setup.first_order,
        transient=is_repeat,
        needs_values=step.needs_values or rule is None,
        memo=None if is_repeat else step.setup.memo,  # None with checkpoint, snapshots or ranks.
        lookahead=ahead,
    )
    return loss_call(state.weights, state, step, training)


def _updated(
    state: State,
    step: Step,
    optimizers: dict[str, Optimizer],
    clip_norm: Any,
    rule: UpdateRule | None,
    outcome: tuple[Stepped, Tensors],
) -> State:
    """The state after a step, from what the engine gave for it."""
    stepped, buffers = outcome
    gradients, updated, reached = stepped.gradients, stepped.updated, stepped.reached
    if buffers:
        state, buffers = _rewritten(state, buffers)
        state = state._replace(buffers=state.buffers | buffers)
    if updated is None:
        if not gradients:
            return state
        if rule is None:
            update_rows = partial(_by_users_code, step, optimizers, clip_norm)
            return _by_runs_of_members(update_rows, state, gradients, reached)
        if is_differentiated() or reached:
            updated = update.apply(rule, state.weights, gradients)
        else:
            if (in_place := rule.in_place) is not None:
                in_place.outcome = lambda: outcome if in_place.begun else None
            updated = update.apply_in_place(rule, optimizers, state, gradients)
    flags = update.still_new(optimizers, state, updated, reached)
    if reached:
        updated = uneven.only_where_reached(state, updated, reached)
    return updated_state(state, updated | flags, stepped.batches)


def _advance_without(state: State, step: Step, lost: Lost) -> Taken:
    """Each lost member takes the step with the stand-in's tensors, and ends up as NaN."""
    rows = range(step.local_count)
    is_lost, source = torch.tensor([k in lost.rows for k in rows]), lost.stand_in

    def where_lost(value: Tensor, replacement: Any) -> Tensor:
        return torch.where(uneven.column(is_lost, value), replacement, value)

    def blanked(value: Any) -> Any:
        if type(value) is Ragged:
            return Ragged(
                item * torch.nan if k in lost.rows else item for k, item in enumerate(value)
            )
        has_nan = isinstance(value, Tensor) and is_continuous(value)
        return where_lost(value, torch.nan) if has_nan else value

    blueprint = step.blueprint or step.setup.evaluator.latest.of(step.setup.evaluator.module)
    own, flat = blueprint.inventory.tensors, state.flat()
    if source is not None:  # Each keeps its settings, so an error that is due to those stands.
        keys = [key for key in flat if key.table != "buffers" or key.name in own]
        patched = state.replaced({k: where_lost(flat[k], flat[k].detach()[source]) for k in keys})
    else:
        keys = [key for key in flat if key.name in own]  # Those of weights and buffers.
        patched = state.replaced({k: where_lost(flat[k], own[k.name].detach()) for k in keys})
    taken = advance(patched, step._replace(lost=None, following=None, lost_rows=lost.rows))
    after, parts = taken.state, structure.Parts(taken.result, structure.ATOMS | {Ragged})
    weights = {name: blanked(weight) for name, weight in after.weights.items()}
    after = after._replace(weights=weights, slots=after.slots | state.masks(), starts=state.starts)
    result = structure.unflatten(parts.node, map(blanked, parts.leaves))
    return taken._replace(result=result, state=after, plan=None)


def _by_users_code(
    step: Step,
    optimizers: dict[str, Optimizer],
    clip_norm: Any,
    state: State,
    gradients: Tensors,
    rows: slice | None = None,
) -> State:
    """Update by the user's `transform` or optimiser. With `rows`, `state` has just those."""
    if not gradients:
        return state
    options = clip_norm, step.transform, state, gradients, rows
    fn, arguments = user_update.call_for(optimizers, *options)
    count, seed = len(next(iter(gradients.values()))), step.seed.next()
    given = Arguments(arguments, {}, count)
    fields = placement(step, rows.start if rows else 0)
    call = step.setup.evaluator.call(Sets(count, {}), fn, given, is_loss=False, seed=seed, **fields)
    # The user's `update` gives a parameter's whole state, and may have removed some of it.
    slots = {k: t for k, t in state.slots.items() if k[0] not in gradients or k[1] == GATE}
    return updated_state(state._replace(slots=slots), step.setup.evaluator.planner.run(call).result)


def _by_runs_of_members(
    advance: Callable[..., State], state: State, gradients: Tensors, reached: Mapping[str, Tensor]
) -> State:
    """Call `advance` for each run of members with the same step counts and the same used weights.

    The user's code gets one step count and one set of names for all members in a call.
    """
    if not (reached or any(is_about_members(key) and key[0] in gradients for key in state.slots)):
        return advance(state, gradients)
    new = uneven.joined(
        [
            advance(part, {name: gradients[name][rows] for name in names}, rows)
            for rows, names, part in uneven.alike(state, gradients, reached)
        ]
    )
    slots = {key: t for key, t in state.slots.items() if key[0] not in gradients} | new.slots
    steps = {**state.steps, **new.steps}
    return state._replace(weights=state.weights | new.weights, slots=slots, steps=steps)


def _rewritten(state: State, written: Tensors) -> tuple[State, Tensors]:
    """The state with what the forward wrote to its weights, and the buffers that are left.

    An Embedding's `max_norm` does that. Autograd does not see such a write, here as in torch.
    """
    weights, buffers = dict(state.weights), dict(written)
    for name in weights.keys() & written.keys():
        old, new = weights[name], buffers.pop(name)
        if (positions := state.positions().get(name)) is not None:
            new = entries(new, positions)
        weights[name] = new + (old - old.detach()) if is_differentiated() else new
    return state._replace(weights=weights), buffers


def updated_state(state: State, updated: Mapping[Any, Any], count: int = 1) -> State:
    """The state after `count` steps. `updated` has weights and slots, and None removes a slot."""
    weights, slots, steps = dict(state.weights), dict(state.slots), dict(state.steps)
    for key, value in updated.items():
        if type(key) is str:
            weights[key], steps[key] = value, steps.get(key, 0) + count
        elif value is None:
            slots.pop(key, None)
        else:
            slots[key] = value
    return State(weights, slots, state.buffers, state.starts, steps)
