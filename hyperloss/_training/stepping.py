"""One optimiser step on K sets, as a function from one state to the next."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import InPlace
from hyperloss._core.inventory import Inventory
from hyperloss._core.numerics import is_continuous, is_differentiated
from hyperloss._core.operations import tensors_in
from hyperloss._core.sets import Sets
from hyperloss._core.sparse import entries
from hyperloss._engine import outputs, structure
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.autograd_nodes import Boundary
from hyperloss._engine.backward.one_node import with_hooks
from hyperloss._engine.backward.per_tile import differentiate, unreached, warn_of_no_gradients
from hyperloss._engine.call import Call, Memo, Rule, Stepped, Tensors, Update
from hyperloss._engine.evaluator import Evaluator
from hyperloss._engine.executors.later_steps import LaterSteps
from hyperloss._engine.losses import LossFn, without_extra
from hyperloss._engine.sandbox.blueprint import Blueprint
from hyperloss._engine.sandbox.draws import NextSeed, Seed
from hyperloss._training import hyperparameters, uneven, update, user_update
from hyperloss._training.batches import Batch
from hyperloss._training.sparse import at_entries
from hyperloss._training.state import GATE, State, is_about_members
from hyperloss.optim import Optimizer


class Lost(NamedTuple):
    """Members with whose weights the loss raises an error."""

    rows: frozenset[int]
    stand_in: int | None  # One with whose weights it does not. None stands for the module's own.


class Step(NamedTuple):
    """All that a step takes beside the state. The batch and hyper-parameters are for all ranks."""

    loss_fn: LossFn
    batch: Batch
    keywords: dict[str, Any]
    seed: Seed
    optimizer: Optimizer  # With no schedule left in it.
    clip_norm: float | Tensor | None
    transform: user_update.Transform | None
    total: int  # K.
    rows: slice | None = None  # This rank's, if there are several.
    wants_losses: bool = False  # Whether they must be differentiable in first-order training too.
    lost: Lost | None = None
    # For a step that is taken again: the module as it was. See `Call` and `Update` for the rest.
    blueprint: Blueprint | None = None
    boundary: Boundary | None = None
    needs_values: bool = True
    # Gets the weights and their gradients, before any mask is applied to those.
    observe: Callable[[Tensors, Tensors], None] | None = None


class Stepper:
    """What stays the same over the steps of one run.

    Args:
        trained: The selected parameters that are updated, or for factored ones, their parts.
        bases: Of the factored weights.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        inventory: Inventory,
        trained: Collection[str],
        first_order: bool,
        bases: Tensors,
    ) -> None:
        self.bases = bases
        self.evaluator, self.trained, self.first_order = evaluator, tuple(trained), first_order
        self.memo, self.later_steps = Memo(), LaterSteps()
        self.was_fused = False  # Whether an executor had the last step's update in its graph.
        self.differentiable: Sequence[bool] = ()  # As the last step's `Stepped` has it.
        self._has_untrained = len(trained) < len(inventory.parameters)
        self.by_parameter = hyperparameters.ByParameter(inventory, evaluator.layout.shapes, trained)

    def weights(self, state: State) -> Tensors:
        """As the user sees them. In first order, their derivative in the start is the identity."""
        if not (state.starts and is_differentiated()):
            return state.weights
        shifts = {name: start - start.detach() for name, start in state.starts.items()}
        return state.weights | {name: state.weights[name] + shifts[name] for name in shifts}

    def advance(
        self, state: State, step: Step, in_place: InPlace | None = None
    ) -> tuple[Any, State]:
        """What the loss function gave, and the next state. Only `in_place` lets tensors change."""
        if step.lost:
            return self._advance_without(state, step, step.lost)
        optimizers, clip_norm, rule = self._optimizers(state, step)
        if rule is not None and in_place and in_place.keys:
            rule = rule._replace(in_place=in_place)
            in_place.finish = partial(self._updated, state, step, optimizers, clip_norm, rule)
        if not self.trained:
            with torch.enable_grad():  # The loss may take derivatives of its own.
                result, buffers = self.evaluator.planner.run(
                    self.call(self.weights(state), state, step)
                )
            flags = [t.requires_grad for t in tensors_in(structure.flatten(result)[0])]
            result = result if is_differentiated() else outputs.detached(result)
            stepped = Stepped(result, differentiable=flags)
        elif _torch.transformed():
            stepped, buffers = self._under_transform(state, step)
        elif self.first_order and torch.is_grad_enabled() and step.wants_losses:
            stepped, buffers = self._with_first_order_losses(state, step)
        else:
            fusible = None if step.observe else rule
            call = self.call(state.weights, state, step, self.update(fusible, step))
            with torch.enable_grad():
                stepped, buffers = self.evaluator.planner.run(call)

        # Once a weight has moved, a step without gradients may just have taken another branch.
        has_moved = stepped.gradients or stepped.updated or state.steps
        if self.trained and step.needs_values and not has_moved:
            warn_of_no_gradients("trained parameters")
        if step.observe and stepped.gradients:
            step.observe(state.weights, stepped.gradients)
        self.was_fused, self.differentiable = stepped.updated is not None, stepped.differentiable
        outcome = stepped, buffers
        return stepped.result, self._updated(state, step, optimizers, clip_norm, rule, outcome)

    def _updated(
        self,
        state: State,
        step: Step,
        optimizers: dict[str, Optimizer],
        clip_norm: Any,
        rule: Rule | None,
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
                update_rows = partial(self._by_users_code, step, optimizers, clip_norm)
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
        return _after(state, updated | flags)

    def _advance_without(self, state: State, step: Step, lost: Lost) -> tuple[Any, State]:
        """Each lost member takes the step with the stand-in's tensors, and ends up as NaN."""
        rows = range(_local_count(step))
        is_lost, source = torch.tensor([k in lost.rows for k in rows]), lost.stand_in

        def where_lost(value: Tensor, replacement: Any) -> Tensor:
            return torch.where(uneven.column(is_lost, value), replacement, value)

        def blanked(value: Any) -> Any:
            has_nan = isinstance(value, Tensor) and is_continuous(value)
            return where_lost(value, torch.nan) if has_nan else value

        if source is not None:
            patched = state.map(lambda tensor: where_lost(tensor, tensor.detach()[source]))
        else:
            blueprint = step.blueprint or self.evaluator.latest.of(self.evaluator.module)
            own, flat = blueprint.inventory.tensors, state.flat()
            keys = [key for key in flat if key[1] in own]  # Those of weights and buffers.
            patched = state.replaced({k: where_lost(flat[k], own[k[1]].detach()) for k in keys})
        result, after = self.advance(patched, step._replace(lost=None))
        leaves, node = structure.flatten(result)
        weights = {name: blanked(weight) for name, weight in after.weights.items()}
        after = after._replace(
            weights=weights, slots=after.slots | state.masks(), starts=state.starts
        )
        return structure.unflatten(node, map(blanked, leaves)), after

    def update(self, rule: Rule | None, step: Step) -> Update | None:
        if not self.trained:
            return None
        grad_enabled = torch.is_grad_enabled()
        exact, transient = grad_enabled and not self.first_order, step.blueprint is not None
        needs_values = step.needs_values or rule is None
        memo = self.memo if self._has_untrained and not transient else None
        return Update(self.trained, rule, grad_enabled, exact, transient, needs_values, memo)

    def planned_call(self, state: State, step: Step) -> Call:
        """The call that `advance` would make."""
        rule = self._optimizers(state, step)[2]
        return self.call(state.weights, state, step, self.update(rule, step))

    def call(
        self, weights: Tensors, state: State, step: Step, update: Update | None = None
    ) -> Call:
        """The loss function on the step's batch."""
        arguments, count = Arguments(step.batch, step.keywords, step.total), _local_count(step)
        if step.rows is not None:
            arguments.per_set = {i: value[step.rows] for i, value in arguments.per_set.items()}
        sets = Sets(count, weights | state.buffers, positions=state.positions(), bases=self.bases)
        call = self.evaluator.call(
            sets, step.loss_fn, arguments, True, step.seed, update, step.blueprint
        )
        call.keeps_writes, call.check_later_steps = True, self.later_steps.check
        return _placed(call, step)

    def _optimizers(
        self, state: State, step: Step
    ) -> tuple[dict[str, Optimizer], Any, Rule | None]:
        """This rank's hyper-parameters, and the rule for them unless the user's code is needed."""
        optimizer, clip_norm = step.optimizer, step.clip_norm
        if step.rows is not None:
            optimizer = hyperparameters.for_rows(optimizer, step.rows, step.total)
        if isinstance(clip_norm, Tensor):
            clip_norm = hyperparameters.pick_rows(
                "clip_norm", clip_norm, step.rows or slice(None), step.total
            )
        optimizers = self.by_parameter(optimizer, _local_count(step))
        for name, positions in state.positions().items():
            if name in optimizers:
                shape = self.evaluator.layout.shapes[name]
                optimizers[name] = at_entries(optimizers[name], positions, shape)
        if step.transform is not None or not (optimizers and update.has_formula(optimizer)):
            return optimizers, clip_norm, None
        return optimizers, clip_norm, update.rule_for(optimizers, clip_norm, state)

    def _by_users_code(
        self,
        step: Step,
        optimizers: dict[str, Optimizer],
        clip_norm: Any,
        state: State,
        gradients: Tensors,
        rows: slice | None = None,
    ) -> State:
        """The next state of all members, or of those at `rows`, whose `state` this then is."""
        if not gradients:
            return state
        options = clip_norm, step.transform, state, gradients, rows
        fn, arguments = user_update.call_for(optimizers, *options)
        count, seed = len(next(iter(gradients.values()))), NextSeed(step.seed)
        given = Arguments(arguments, {}, count)
        call = self.evaluator.call(Sets(count, {}), fn, given, False, seed, None, step.blueprint)
        _placed(call, step).first += rows.start if rows else 0
        # The user's `update` gives a parameter's whole state, and may have removed some of it.
        slots = {k: t for k, t in state.slots.items() if k[0] not in gradients or k[1] == GATE}
        return _after(state._replace(slots=slots), self.evaluator.planner.run(call)[0])

    def _under_transform(self, state: State, step: Step) -> tuple[Stepped, Tensors]:
        """Under the user's own `torch.func` transform, where autograd is not available."""
        shell: list[Any] = []
        used: list[Any] = []

        def total(trained: Tensors) -> tuple[Tensor, tuple[list[Tensor], Tensors]]:
            result, buffers, reached = self._losses(weights, trained, state, step)
            used[:] = unreached(without_extra(result), trained), reached
            shell[:] = structure.flatten(result)
            tensors = [leaf for leaf in shell[0] if isinstance(leaf, Tensor)]
            return without_extra(result).sum(), (tensors, buffers)

        weights = self.weights(state)
        trained = {name: weights[name] for name in self.trained}
        shared = self.call(weights, state, step).shared_tensors()
        with_gradients = torch.func.grad(total, has_aux=True)
        gradients, (tensors, buffers) = with_hooks(with_gradients, trained, shared)
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in shell[0]]
        unused, reached = used
        gradients = {name: gradient for name, gradient in gradients.items() if name not in unused}
        if self.first_order:
            gradients = {name: gradient.detach() for name, gradient in gradients.items()}
        return Stepped(structure.unflatten(shell[1], leaves), gradients, reached=reached), buffers

    def _with_first_order_losses(self, state: State, step: Step) -> tuple[Stepped, Tensors]:
        """The losses keep their graph, and the gradients have none."""
        weights = self.weights(state)
        untracked = [name for name in self.trained if not weights[name].requires_grad]
        leaves = {name: weights[name].detach().requires_grad_() for name in untracked}
        handles = {
            n: leaves[n] if n in leaves else weights[n].view_as(weights[n]) for n in self.trained
        }
        result, buffers, reached = self._losses(weights, handles, state, step)
        gradients = differentiate(without_extra(result), handles, retain_graph=True)
        if len(leaves) == len(handles) and not outputs.reaches_beyond(result, leaves.values()):
            result = outputs.detached(result)
        return Stepped(result, gradients, reached=reached), buffers

    def _losses(
        self, weights: Tensors, trained: Tensors, state: State, step: Step
    ) -> tuple[Any, Tensors, Tensors]:
        """The loss function's result, the buffers, and `Stepped.reached` for `trained`."""
        call = self.call(weights | trained, state, step)
        call.unreached = {name: set() for name in trained}
        return *self.evaluator.planner.run(call), call.reached()


def _local_count(step: Step) -> int:
    return step.total if step.rows is None else step.rows.stop - step.rows.start


def _placed(call: Call, step: Step) -> Call:
    call.first, call.boundary = 0 if step.rows is None else step.rows.start, step.boundary
    call.total = step.total
    return call


def _by_runs_of_members(
    advance: Callable[..., State], state: State, gradients: Tensors, reached: Mapping[str, Tensor]
) -> State:
    """The user's code sees one step count, and one set of names, for all members in a call."""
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


def _after(state: State, updated: Mapping[Any, Any]) -> State:
    """`updated` has new weights by name, and new slots. None removes a slot."""
    weights, slots, steps = dict(state.weights), dict(state.slots), dict(state.steps)
    for key, value in updated.items():
        if type(key) is str:
            weights[key], steps[key] = value, steps.get(key, 0) + 1
        elif value is None:
            slots.pop(key, None)
        else:
            slots[key] = value
    return State(weights, slots, state.buffers, state.starts, steps)
