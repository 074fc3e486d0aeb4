"""Ways to share a budget among the groups, and the trial that finds the best of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._editing.resize.borrowing import borrow
from hyperloss._editing.resize.edit import Edit
from hyperloss._io.progress import Part
from hyperloss.pruning._groups.budget import Budget
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.experts import sort_units
from hyperloss.pruning._groups.reconstruction import Ranking, members_read, rank
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.fitting import Pruned, fit

_TRIAL_SHARE = 1 / 8  # Of the data, on which the candidates are refitted.


class Candidate(NamedTuple):
    keep: Tensor
    edit: Edit
    pruned: Pruned


def best_candidate(budget: Budget, calibration: Calibration, goal: float, bar: Any) -> Candidate:
    """Refit each candidate on a little of the data, and return the best one without that refit."""
    catalogue, data = budget.catalogue, calibration.data
    ranking = rank(catalogue, calibration, 1 - goal / budget.cost.dense, bar)
    calibration.module = dense = borrow(catalogue.module, lazy=True)
    for members, by_expert in ranking.by_expert:
        if (scores := sort_units(catalogue, dense, members, by_expert)) is not None:
            for each in (ranking.scores, ranking.probed):
                each[members] = scores * (each[members].sum() / scores.sum()).nan_to_num(1)

    def candidate(keep: Tensor, edit: Edit) -> Candidate:
        module = borrow(dense, lazy=True)
        ranking.replace_by_means(catalogue, module, keep)
        edit.disconnect(module, only_emptied=True)
        edit.apply(module, catalogue.example)
        return Candidate(keep, edit, Pruned(module, edit.sources, {}))

    choices = [(keep, catalogue.edit(keep)) for keep in _choices(budget, ranking, goal)]
    errors, pieces = list[float](), data.count(_TRIAL_SHARE)
    while len(choices) > 1 and len(errors) < len(choices):
        # As many run beside one dense module as have room for their refitted weights.
        together, names, size = list[Pruned](), set[str](), 0
        for keep, edit in choices[len(errors) :]:
            own = to_refit(catalogue, calibration, edit, everything=False)
            size += sum(catalogue.units.inventory.tensors[name].nbytes for name in own)
            if together and size * goal / budget.cost.dense > data.memory / 2:
                break
            together.append(candidate(keep, edit).pruned)
            names |= own
        fit(calibration, together, names, pieces, Part(bar, len(together) / len(choices)))
        errors += data.divergences([each.module for each in together])
    bar.update(len(choices) == 1)
    best = int(torch.tensor(errors or [0.0]).nan_to_num(torch.inf).argmin())
    return candidate(*choices[best])


def _choices(budget: Budget, ranking: Ranking, goal: float) -> list[Tensor]:
    """Ways to share the budget among the groups. All rank the members of a group alike."""
    catalogue = budget.catalogue
    groups, slopes = catalogue.group_of[:-1], budget.cost.slopes(budget.cost.sizes)
    places = [(p.argsort().argsort() + 0.5) / len(p) for p in ranking.scores.split(catalogue.sizes)]
    equal_shares = torch.cat(places) * slopes[groups]
    is_exact = torch.tensor(catalogue.is_exact, device="cpu")[groups]
    ways = [(scores, is_exact) for scores in (ranking.probed, ranking.scores, equal_shares)]
    if not is_exact.all():
        ways.append((ranking.probed, torch.ones_like(is_exact)))
    found: list[Tensor] = []
    for scores, may_go in ways:
        keep = budget.choose(
            ranking.with_ties_broken(scores, may_go), torch.ones_like(may_go), goal
        )
        if not any(keep.equal(other) for other in found):
            found.append(keep)
    return found


def to_refit(
    catalogue: Catalogue, calibration: Calibration, edit: Edit, everything: bool
) -> set[str]:
    """The weights that read any group, and with `everything`, all selected ones after those."""
    sites, is_exact = calibration.sites, torch.tensor([*catalogue.is_exact, False], device="cpu")
    cut = [site for site in sites if (site.name, site.axis) in edit.sources]
    later = [site for site in sites if cut and site.nodes.start >= cut[0].nodes.start]
    return {site.name for site in cut} | {
        site.name
        for site in later
        if site.name in catalogue.selected
        if everything or is_exact[catalogue.group_of[members_read(catalogue, site)]].any()
    }
