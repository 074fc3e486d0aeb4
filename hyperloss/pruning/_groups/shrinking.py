"""`shrink`: choosing units, refitting what stays, and resizing, in one call."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import warn
from hyperloss._core.inventory import unwrapped
from hyperloss._core.selection import Selection
from hyperloss._distributed.ranks import Ranks
from hyperloss._editing.resize import adopt
from hyperloss._editing.resize.borrowing import assign, borrow, borrow_for, value_of
from hyperloss._editing.resize.example import Example
from hyperloss._editing.surgery import in_the_modules_mode
from hyperloss._engine import LossFn
from hyperloss._io.progress import progress_bar
from hyperloss._training.batches import Stream, reusable
from hyperloss.pruning._calls import device_of, examples_in, own_modes, seeded
from hyperloss.pruning._groups.budget import Budget
from hyperloss.pruning._groups.candidates import best_candidate, to_refit
from hyperloss.pruning._groups.finding import BudgetOptions, check_share, goal_of, warn_if_short
from hyperloss.pruning._groups.gating import train_gates
from hyperloss.pruning._groups.listing import Groups, groups_of
from hyperloss.pruning._limits import check_effort
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.data import Data
from hyperloss.pruning._refit.fitting import fit

# With a loss, time is better spent on the gates than on the refit. So the refit reads only a share
# of its usual data, and the gates train on a multiple of that amount.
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
    that stay. It needs no labels. If it fails or is interrupted, the module is as it was. Make an
    optimiser only afterwards. All outputs count equally, and they must have a gradient.

    >>> module = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> groups = hl.pruning.shrink(module, torch.randn(8, 64, 4).unbind(), 0.5)
    >>> module[0]
    Linear(in_features=4, out_features=16, bias=True)

    Args:
        module: The network. It is judged in eval mode, and keeps the mode that it has.
        loader: Any iterable of batches like those that the module will see. Without a `loss_fn`,
            the module gets a batch's first item, or as many items as its forward requires. A dict
            gives keyword arguments, and the padding in its `attention_mask` is left out.
        sparsity: The share of the cost to remove, from 0 up to but not including 1.
        loss_fn: `loss_fn(model, *batch)`, a scalar. At the end, a gate on each row and column of
            the weights is trained on this, and so are their biases.
        select: The layers that are pruned and whose cost counts, as for `Target`. None is all. For
            a language model pass its blocks, or they will make up for its output layer's cost.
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
    options = BudgetOptions(select, exclude, cost, multiple, uniform, query_heads)
    with (
        seeded(seed, device),
        progress_bar("shrink", _PHASES + (loss_fn is not None), progress) as bar,
    ):
        with own_modes(device):
            examples = examples_in(module, loader, loss_fn)
            budget = options.budget(module, first := next(examples), exact=False)
            catalogue, goal = budget.catalogue, goal_of(budget, sparsity)
            share = effort if loss_fn is None else effort * _REFIT_SHARE
            data = Data(catalogue.module, catalogue.units, chain([first], examples), share)
            calibration = Calibration(data)
            keep, edit, pruned = best_candidate(budget, calibration, goal, bar)
            names = to_refit(catalogue, calibration, edit, everything=loss_fn is None)
            fit(calibration, [pruned], names, len(data.pieces), bar)
            for parameter in pruned.module.parameters():
                assign(parameter, value_of(parameter).detach())
            smaller = borrow(pruned.module)
            if loss_fn is not None:
                gated = [site for site in calibration.sites if site.name in catalogue.selected]
                steps = math.ceil(min(max(_GATE_MULTIPLE * data.wanted, 32 * effort), 256 * effort))
                stream = Stream(loader, device, Ranks(False, module))
                train_gates(smaller, gated, loss_fn, stream, steps, bar)
            (moved,) = data.divergences([smaller])
            # The catalogue's copy does without the fused kernels of torch's attention layers.
            dense = borrow_for(module, lambda copy: first.call(copy.eval()))
            seconds = _seconds(smaller, first), _seconds(dense, first)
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


def _seconds(module: nn.Module, example: Example) -> float:
    """The shortest of three forward passes."""
    times, device = [], device_of(module)
    for _ in range(3):
        args, kwargs = example.cloned().arguments()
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
