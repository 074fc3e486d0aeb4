"""`find_mask` with `pattern="groups"`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperloss._core.errors import check_choice, listing, warn
from hyperloss._core.masks import Mask
from hyperloss._core.selection import Selection
from hyperloss._distributed.ranks import Ranks
from hyperloss._editing.resize.example import Example
from hyperloss._engine import LossFn
from hyperloss._io.progress import progress_bar
from hyperloss._training.batches import Stream, reusable
from hyperloss._training.hyperparameters import checked
from hyperloss._training.run import check_grad_is_available
from hyperloss.optim import Adam
from hyperloss.pruning._calls import device_of, examples_in, forward_on
from hyperloss.pruning._groups import methods
from hyperloss.pruning._groups.budget import TOLERANCE, Budget
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.costs import Cost, check_countable
from hyperloss.pruning._groups.gates import Gates, mask_of
from hyperloss.pruning._limits import check_size

# Each with its default number of rounds.
_METHODS = {
    "search": (methods.by_search, 32),
    "fisher": (methods.by_fisher, 1),
    "magnitude": (methods.by_magnitude, 1),
    "reconstruction": (methods.by_reconstruction, 1),
}


class BudgetOptions(NamedTuple):
    """The arguments of `find_mask` and `shrink` that say what may be removed, and what it costs."""

    select: Selection
    exclude: Selection
    cost: str
    multiple: int
    uniform: bool
    query_heads: bool

    def budget(self, module: nn.Module, example: Example, exact: bool) -> Budget:
        """`exact` is as for `Catalogue`."""
        check_choice("cost", self.cost, ("flops", "parameters"))
        check_size("multiple", self.multiple, 1)
        catalogue = Catalogue(
            module, example, self.select, self.exclude, exact=exact, query_heads=self.query_heads
        )
        if self.cost == "flops":
            check_countable(catalogue)
        if not catalogue.size:
            reasons = [f"\n- {name!r}: {why}." for name, why in catalogue.left_out.items()]
            raise ValueError(f"No selected layer has units that can go.{''.join(reasons[:6])}")
        return Budget(catalogue, Cost(catalogue, self.cost), self.multiple, self.uniform)


def find_group_masks(
    module: nn.Module,
    loss_fn: LossFn | None,
    loader: Any,
    sparsities: Sequence[Any],
    method: Any,
    options: BudgetOptions,
    *,
    optimizer: Any,
    rounds: int | None,
    effort: float,
    population: int | None,
    trial_steps: int | None,
    progress: bool,
    engine: dict[str, Any],
) -> list[Mask]:
    """The arguments are those of `find_mask`. `engine` holds those for `Target`."""
    choose: Any
    if callable(method):
        choose, default_rounds = partial(methods.by_criterion, method), 1
    else:
        check_choice('With pattern="groups", method', method, _METHODS)
        choose, default_rounds = _METHODS[method]
    rounds = default_rounds if rounds is None else rounds
    population = 4 if population is None else population
    trial_steps = 8 if trial_steps is None else trial_steps
    check_size("rounds", rounds, 1)
    check_size("population", population, 1)
    check_size("trial_steps", trial_steps, 1)
    if method in ("search", "fisher"):
        if not callable(loss_fn):
            raise TypeError(f"{method!r} needs a loss_fn(model, *batch), but got {loss_fn!r}.")
        check_grad_is_available()
    if optimizer is not None:
        _check_numbers(optimizer)
    for share in sparsities:
        check_share(share)

    loader = loader if method in ("search", "fisher", "magnitude") else reusable(loader)
    stream = Stream(loader, device_of(module), Ranks(False, module))
    budget = options.budget(module, next(examples_in(module, stream.take(1), loss_fn)), exact=True)
    catalogue, goals = budget.catalogue, [goal_of(budget, share) for share in sparsities]
    gates, masks = Gates(catalogue, loss_fn or forward_on, engine), []
    if optimizer is None:
        # Adam moves every gate by about its rate, so this gives a step the same norm in any model.
        optimizer = Adam(min(1.5 / math.sqrt(len(gates.members)), 0.08))
    label = getattr(method, "__name__", str(method))
    with progress_bar(label, rounds * len(goals), progress) as bar:
        work = optimizer, rounds, effort, population, trial_steps
        job = methods.Job(budget, gates, stream, loader, loss_fn, *work, bar)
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
            warn_if_short(budget, keep, goal)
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


def check_share(share: Any) -> None:
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < 1:
        raise ValueError(
            "For whole groups, sparsity is the share of the cost to remove, from 0 up to but not "
            f"including 1. Got {share!r}."
        )


def goal_of(budget: Budget, share: float) -> float:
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


def warn_if_short(budget: Budget, keep: torch.Tensor, goal: float) -> None:
    cost = budget.cost
    if (reached := cost(budget.catalogue.counts(keep))) < (1 - TOLERANCE) * goal:
        warn(
            f"The mask keeps {reached / cost.dense:.1%} of the {cost.kind}, where "
            f"{goal / cost.dense:.1%} was allowed: any more units would go over the budget.",
            UserWarning,
        )
