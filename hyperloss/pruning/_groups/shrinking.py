"""`shrink`: choosing units, refitting what stays, and resizing, in one call."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core.errors import warn
from hyperloss._core.inventory import unwrapped
from hyperloss._core.selection import Selection
from hyperloss._distributed.ranks import Ranks
from hyperloss._editing.resize import adopt
from hyperloss._editing.resize.borrowing import assign, borrow, value_of
from hyperloss._editing.resize.edit import Edit
from hyperloss._editing.resize.example import Example
from hyperloss._editing.surgery import in_the_modules_mode
from hyperloss._engine import LossFn
from hyperloss._io.progress import Part, progress_bar
from hyperloss._training.batches import Stream, reusable
from hyperloss.pruning._calls import device_of, examples_in, own_modes, seeded
from hyperloss.pruning._groups.budget import Budget
from hyperloss.pruning._groups.experts import sort_units
from hyperloss.pruning._groups.finding import budget_for, check_share, goal_of, warn_if_short
from hyperloss.pruning._groups.gating import train_gates
from hyperloss.pruning._groups.listing import Groups, groups_of
from hyperloss.pruning._groups.reconstruction import Ranking, members_read, rank
from hyperloss.pruning._limits import check_effort
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.data import Data
from hyperloss.pruning._refit.fitting import Pruned, fit

_TRIAL_SHARE = 1 / 8  # Of the data, on which the candidates are refitted.
# With a loss, the gates gain more by the time than the refit would. So that reads only a share of
# its usual data, and they read a multiple of this.
_REFIT_SHARE, _GATE_MULTIPLE = 0.2, 3
_PHASES = 4  # For the progress bar: gradients, scores, candidates and the refit.


@in_the_modules_mode
def shrink(
    module: nn.Module,
    loader: Iterable[Any],
    sparsity: float,
    loss_fn: LossFn | None = None,
    select: Selection = None,
    *,
    exclude: Selection = None,
    cost: str = "flops",
    multiple: int = 1,
    uniform: bool = False,
    query_heads: bool = False,
    effort: float = 1.0,
    seed: int | None = None,
    progress: bool = True,
) -> Groups:
    """Make a trained module smaller, in place, and keep its outputs as near as possible.

    It removes channels, attention heads, feed-forward units and experts, and solves for the weights
    that stay. It needs no labels. If it fails or is interrupted, the module is as it was.

    >>> module = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> groups = hl.pruning.shrink(module, torch.randn(8, 64, 4).unbind(), 0.5)
    >>> module[0]
    Linear(in_features=4, out_features=16, bias=True)

    Args:
        module: The network. It is judged in eval mode, and keeps the mode that it has.
        loader: Any iterable of batches like those that the module will see. Without a `loss_fn`,
            the module gets a batch's first item, or as many items as its forward requires. A dict
            gives keyword arguments.
        sparsity: The share of the cost to remove, from 0 up to but not including 1.
        loss_fn: `loss_fn(model, *batch)`, a scalar. At the end, a gate on each row and column of
            the weights is trained on this, and so are their biases.
        select: The layers that are pruned and whose cost counts, as for `Target`. None is all.
        exclude: Layers that keep their units, and whose cost still counts.
        cost: "flops", on the loader's first batch, or "parameters".
        multiple: A number of which every pruned width is a multiple.
        uniform: Whether all blocks keep the same widths. A Hugging Face model then loads with
            plain `from_pretrained`.
        query_heads: Whether a grouped-query attention loses single heads of queries, and keeps its
            keys and values. Otherwise it loses a head of keys with all its queries.
        effort: A factor on the amount of data that is read, and so on the time.
        seed: Makes the result repeatable, and leaves torch's random state as it was.
        progress: Whether to show a progress bar once the work has lasted two seconds.

    Returns:
        What each group has kept, how far the outputs have moved, and how long a forward takes.
    """
    check_effort(effort)
    check_share(sparsity)
    module, loader = unwrapped(module), loader if loss_fn is None else reusable(loader)
    device = device_of(module)
    with (
        seeded(seed, device),
        progress_bar("shrink", _PHASES + (loss_fn is not None), progress) as bar,
    ):
        with own_modes(device):
            examples = examples_in(module, loader, loss_fn)
            first, options = next(examples), {"exact": False, "query_heads": query_heads}
            budget = budget_for(module, first, select, exclude, cost, multiple, uniform, options)
            catalogue, goal = budget.catalogue, goal_of(budget, sparsity)
            share = effort if loss_fn is None else effort * _REFIT_SHARE
            data = Data(catalogue.module, catalogue.units, chain([first], examples), share)
            calibration = Calibration(data, catalogue.units)
            keep, edit, pruned = _best(budget, calibration, goal, bar)
            names = _to_refit(budget, calibration, edit, everything=loss_fn is None)
            fit(calibration, [pruned], names, len(data.pieces), bar)
            for parameter in pruned.module.parameters():
                assign(parameter, value_of(parameter).detach())
            smaller = borrow(pruned.module)
            if loss_fn is not None:
                gated = {site.name for site in calibration.sites} & catalogue.selected
                steps = math.ceil(min(max(_GATE_MULTIPLE * data.wanted, 32 * effort), 256 * effort))
                stream = Stream(loader, device, Ranks(False, module))
                train_gates(smaller, gated, loss_fn, stream, steps, bar)
            (moved,) = data.divergences([smaller])
            seconds = _seconds(smaller, first), _seconds(catalogue.module, first)
        if not math.isfinite(moved):
            raise ValueError("The outputs of the smaller module are not finite. Remove less.")
        warn_if_short(budget, keep, goal)
        if select is None:
            _warn_if_mostly_fixed(budget, keep)
        catalogue.draft.make(edit, borrow(smaller))  # In the module's own inference mode.
        adopt(module, catalogue.draft, [])
    groups = groups_of(catalogue, catalogue.counts(keep))
    measure = "KL divergence for each token" if data.predicts_tokens else "relative squared error"
    found = moved if data.is_held_out else None
    return replace(groups, divergence=found, measure=measure, seconds=seconds)


class _Candidate(NamedTuple):
    keep: Tensor
    edit: Edit
    pruned: Pruned


def _best(budget: Budget, calibration: Calibration, goal: float, bar: Any) -> _Candidate:
    """Refit each candidate on a little of the data. The best one is returned as it was before."""
    catalogue, data = budget.catalogue, calibration.data
    ranking = rank(catalogue, calibration, 1 - goal / budget.cost.dense, bar)
    calibration.module = dense = borrow(catalogue.module, lazy=True)
    for members, by_expert in ranking.by_expert:
        if (scores := sort_units(catalogue, dense, members, by_expert)) is not None:
            for each in (ranking.scores, ranking.probed):
                each[members] = scores * (each[members].sum() / scores.sum()).nan_to_num(1)

    def candidate(keep: Tensor, edit: Edit) -> _Candidate:
        module = borrow(dense, lazy=True)
        ranking.replace_by_means(catalogue, module, keep)
        edit.disconnect(module, only_emptied=True)
        edit.apply(module, catalogue.example)
        return _Candidate(keep, edit, Pruned(module, edit.sources, {}))

    choices = [(keep, catalogue.edit(keep)) for keep in _choices(budget, ranking, goal)]
    errors, pieces = list[float](), data.count(_TRIAL_SHARE)
    while len(choices) > 1 and len(errors) < len(choices):
        # As many run beside one dense module as have room for their refitted weights.
        together, names, size = list[Pruned](), set[str](), 0
        for keep, edit in choices[len(errors) :]:
            own = _to_refit(budget, calibration, edit, everything=False)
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


def _to_refit(budget: Budget, calibration: Calibration, edit: Edit, everything: bool) -> set[str]:
    """The weights that read any group, and with `everything`, all selected ones after those."""
    catalogue, sites = budget.catalogue, calibration.sites
    cut = [site for site in sites if (site.name, site.axis) in edit.sources]
    later = [site for site in sites if cut and site.nodes.start >= cut[0].nodes.start]
    return {site.name for site in cut} | {
        site.name
        for site in later
        if site.name in catalogue.selected
        if everything or _reads_exact_group(budget, site)
    }


def _reads_exact_group(budget: Budget, site: Any) -> bool:
    catalogue = budget.catalogue
    is_exact = torch.tensor([*catalogue.is_exact, False], device="cpu")
    return bool(is_exact[catalogue.group_of[members_read(catalogue, site)]].any())


def _seconds(module: nn.Module, example: Example) -> float:
    """The shortest of three forward passes."""
    times, device = [], device_of(module)
    for _ in range(3):
        args, kwargs = example.arguments()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        module(*args, **kwargs)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _warn_if_mostly_fixed(budget: Budget, keep: Tensor) -> None:
    cost, exact = budget.cost, torch.tensor(budget.catalogue.is_exact, device="cpu")
    fixed = cost(counts := budget.smallest.where(exact, cost.sizes))
    left = cost(budget.catalogue.counts(keep).where(exact, cost.sizes)) - fixed
    if fixed > cost.dense / 4 and left < (cost.dense - fixed) / 4:
        warn(
            f"{fixed / cost.dense:.0%} of the {cost.kind} lie in layers that can hardly shrink, "
            f"such as {cost.largest_at(counts)!r}, so the others lose far more than was asked. To "
            "count only some layers, such as a language model's blocks, pass them as `select`.",
            UserWarning,
        )
