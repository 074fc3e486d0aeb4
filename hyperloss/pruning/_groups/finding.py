"""`find_mask` with `pattern="groups"`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import nn

from hyperloss._core.errors import check_choice, listing, warn
from hyperloss._core.inventory import unwrapped
from hyperloss._core.masks import Mask
from hyperloss._core.selection import Selection
from hyperloss._editing.resize.borrowing import borrow
from hyperloss._editing.resize.example import Example
from hyperloss._engine import LossFn
from hyperloss._io.progress import progress_bar
from hyperloss._training.batches import Batch, Stream
from hyperloss._training.hyperparameters import checked
from hyperloss._training.run import check_grad_is_available
from hyperloss.optim import Adam
from hyperloss.pruning._groups import methods
from hyperloss.pruning._groups.budget import TOLERANCE, Budget
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.costs import Cost, check_countable
from hyperloss.pruning._groups.gates import Gates, mask_of
from hyperloss.pruning._limits import check_size
from hyperloss.pruning._scorer import forward_on

# Each with its default number of rounds.
_METHODS = {
    "search": (methods.by_search, 32),
    "fisher": (methods.by_fisher, 1),
    "magnitude": (methods.by_magnitude, 1),
}


def find_group_masks(
    module: nn.Module,
    loss_fn: LossFn | None,
    stream: Stream,
    sparsities: Sequence[Any],
    method: Any,
    *,
    cost: str,
    multiple: int,
    uniform: bool,
    select: Selection,
    exclude: Selection,
    optimizer: Any,
    rounds: int | None,
    effort: float,
    population: int | None,
    trial_steps: int | None,
    progress: bool,
    engine: dict[str, Any],
) -> list[Mask]:
    """The arguments are those of `find_mask`. `engine` holds those for `Target`."""
    check_choice('With pattern="groups", method', method, _METHODS)
    check_choice("cost", cost, ("flops", "parameters"))
    choose, default_rounds = _METHODS[method]
    rounds = default_rounds if rounds is None else rounds
    population = 4 if population is None else population
    trial_steps = 8 if trial_steps is None else trial_steps
    check_size("multiple", multiple, 1)
    check_size("rounds", rounds, 1)
    check_size("population", population, 1)
    check_size("trial_steps", trial_steps, 1)
    if method != "magnitude":
        if not callable(loss_fn):
            raise TypeError(f"{method!r} needs a loss_fn(model, *batch), but got {loss_fn!r}.")
        check_grad_is_available()
    if optimizer is not None:
        _check_numbers(optimizer)
    for share in sparsities:
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < 1:
            raise ValueError(
                'With pattern="groups", sparsity is the share of the cost to remove, from 0 up to '
                f"but not including 1. Got {share!r}."
            )

    run: Any = loss_fn or forward_on
    example = _example(module, run, stream.take(1)[0])
    catalogue = Catalogue(module, example, select, exclude)
    if cost == "flops":
        check_countable(catalogue)
    if not catalogue.size:
        reasons = [f"\n- {name!r}: {why}." for name, why in catalogue.left_out.items()]
        raise ValueError(f"No selected layer has units that can go.{''.join(reasons[:6])}")
    budget = Budget(catalogue, Cost(catalogue, cost), multiple, uniform)
    goals = [_goal(budget, share) for share in sparsities]
    gates, masks = Gates(catalogue, run, engine), []
    if optimizer is None:
        # Adam moves every gate by about its rate, so this gives a step the same norm in any model.
        optimizer = Adam(min(1.5 / math.sqrt(len(gates.members)), 0.08))
    with progress_bar(method, rounds * len(goals), progress) as bar:
        job = methods.Job(
            budget, gates, stream, optimizer, rounds, effort, population, trial_steps, bar
        )
        for goal in goals:
            try:
                keep, values = choose(job, goal)
            except RuntimeError as error:
                if idle := catalogue.units.idle():
                    error.add_note(
                        f"Groups come from loss_fn's first call of the model, in which "
                        f"{listing(idle)} did not run. Let one call run all layers that it uses."
                    )
                raise
            _warn_if_short(budget, keep, goal)
            masks.append(mask_of(catalogue, keep, values))
    return masks


def _check_numbers(optimizer: Any) -> None:
    if isinstance(checked(optimizer), Mapping):
        raise TypeError("The optimizer trains all gates alike, so it cannot be a dict.")
    if unusual := [
        name
        for name, value in vars(optimizer).items()
        if callable(value) or isinstance(value, Mapping) or (torch.is_tensor(value) and value.ndim)
    ]:
        raise ValueError(
            f"The optimizer trains all gates alike, so its {listing(unusual)} must be a number."
        )


class _Called(Exception):
    pass


def _example(module: nn.Module, run: LossFn, batch: Batch) -> Example:
    """The arguments with which `run` calls the module."""
    examples, copy = [], borrow(unwrapped(module))

    def stop(layer: nn.Module, args: Any, kwargs: Any) -> None:
        examples.append(Example.of(layer, args, kwargs))
        raise _Called

    copy.register_forward_pre_hook(stop, with_kwargs=True)
    with suppress(_Called), torch.no_grad():
        run(copy, *batch)
    if not examples:
        raise ValueError(
            "Groups are found from the module's forward, but loss_fn never calls `model(...)`. "
            "If it calls another method or a submodule, wrap that in a module of your own."
        )
    return examples[0]


def _goal(budget: Budget, share: float) -> float:
    cost = budget.cost
    if (goal := (1 - share) * cost.dense) < budget.least:
        raise ValueError(
            f"No mask removes {share:.1%} of the {cost.kind}: the groups allow at most "
            f"{1 - budget.least / cost.dense:.1%}. {_why_so_few(budget, goal)}"
        )
    return goal


def _why_so_few(budget: Budget, goal: float) -> str:
    if Budget(budget.catalogue, budget.cost, 1, False).least > goal:
        return (
            f"The largest cost that stays is in {budget.cost.largest_at(budget.smallest)!r}. See "
            "`list_groups`. To count only some layers, such as a language model's blocks, pass "
            "them as `select`."
        )
    if Budget(budget.catalogue, budget.cost, budget.multiple, False).least > goal:
        return "A smaller `multiple` would allow more."
    return (
        "Without `uniform=True` they would allow more. With it, all blocks keep the same sizes, "
        "which a Hugging Face model's config must be able to state."
    )


def _warn_if_short(budget: Budget, keep: torch.Tensor, goal: float) -> None:
    cost = budget.cost
    if (reached := cost(budget.catalogue.counts(keep))) < (1 - TOLERANCE) * goal:
        warn(
            f"The mask keeps {reached / cost.dense:.1%} of the {cost.kind}, where "
            f"{goal / cost.dense:.1%} was allowed: any more units would go over the budget.",
            UserWarning,
        )
