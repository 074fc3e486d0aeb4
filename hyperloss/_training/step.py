"""What one training step takes and gives, and the call of its loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hyperloss._core.numerics import is_differentiated
from hyperloss._core.sets import Sets
from hyperloss._engine import (
    Arguments,
    Blueprint,
    Boundary,
    Call,
    Evaluator,
    GuardedPlan,
    LaterSteps,
    LossFn,
    Memo,
    Seed,
    Tensors,
    Update,
    for_sets,
)
from hyperloss._training import hyperparameters, user_update
from hyperloss._training.batches import Batch
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.state import State


class Lost(NamedTuple):
    """Members with whose weights the loss raises an error."""

    rows: frozenset[int]
    stand_in: int | None  # The member whose weights replace theirs, or None for the module's own.


class Setup(NamedTuple):
    """What stays the same over the steps of one run."""

    evaluator: Evaluator
    trained: tuple[str, ...]  # The parameters that are updated, or for factored ones, their parts.
    bases: Tensors  # Of the factored weights.
    first_order: bool
    by_parameter: hyperparameters.ByParameter
    memo: Memo | None  # None if all parameters are trained.
    later_steps: LaterSteps

    def weights(self, state: State) -> Tensors:
        """The weights that users see. In first order, their Jacobian in the start is identity."""
        if not (state.starts and is_differentiated()):
            return state.weights
        shifts = {name: start - start.detach() for name, start in state.starts.items()}
        return state.weights | {name: state.weights[name] + shifts[name] for name in shifts}


class Following(NamedTuple):
    """The steps after this one, if they are known. The fields are as in `Lookahead`."""

    batches: Sequence[Batch]
    seeds: Sequence[Seed]
    total: int
    ends_in_loss: bool


class Step(NamedTuple):
    """All that a step takes beside the state. The batch and hyper-parameters are for all ranks."""

    setup: Setup
    loss_fn: LossFn
    batch: Batch
    keywords: dict[str, Any]
    seed: Seed
    optimizer: Optimizers  # With no schedule left in it.
    clip_norm: float | Tensor | None
    transform: user_update.Transform | None
    total: int  # K.
    rows: slice | None = None  # This rank's, if there are several.
    wants_losses: bool = False  # Whether the losses must be differentiable even in first order.
    lost: Lost | None = None
    following: Following | None = None
    shared: Sequence[Tensor] = ()  # The parameters beside the sets whose gradients are wanted.
    lost_rows: frozenset[int] = frozenset()  # These members are left out of those gradients.
    # For a step that is taken again: the module as it was. See `Call` and `Update` for the rest.
    blueprint: Blueprint | None = None
    boundary: Boundary | None = None
    needs_values: bool = True
    # Gets the weights and their gradients, before any mask is applied to those.
    observe: Callable[[Tensors, Tensors], None] | None = None

    @property
    def local_count(self) -> int:
        """How many members this rank has."""
        return self.total if self.rows is None else self.rows.stop - self.rows.start


class Taken(NamedTuple):
    """What a step gave."""

    result: Any  # Of the loss function.
    state: State
    is_fused: bool = False  # Whether a backend had the update in its graph.
    differentiable: Sequence[bool] = ()  # As in `Stepped`.
    batches: int = 1  # How many batches it used, counting those from `Step.following`.
    plan: GuardedPlan | None = None  # For repeating the step without making a call.
    # The gradients in `Step.shared`, summed over the members that count, and how many those are.
    shared: tuple[Sequence[Tensor | None], int] = (), 0


def loss_call(weights: Tensors, state: State, step: Step, update: Update | None = None) -> Call:
    """The loss function on the step's batch."""
    setup, given = step.setup, (step.batch, step.keywords)
    if step.rows is not None:
        given = for_sets(*given, step.rows, step.total)
    arguments = Arguments(*given, step.local_count)
    sets = Sets(step.local_count, weights | state.buffers, {}, state.positions(), setup.bases)
    return setup.evaluator.call(
        sets,
        step.loss_fn,
        arguments,
        is_loss=True,
        seed=step.seed,
        update=update,
        keeps_writes=True,
        check_later_steps=setup.later_steps.check,
        **placement(step),
    )


def placement(step: Step, offset: int = 0) -> dict[str, Any]:
    """The fields of a `Call` that are the same for all of a step's calls."""
    first = offset + (0 if step.rows is None else step.rows.start)
    return {
        "first": first,
        "total": step.total,
        "boundary": step.boundary,
        "blueprint": step.blueprint,
    }
