"""Scores for members: by how much the outputs would move if they went, and the rest were refitted.

For each weight W that reads units, let H be the Gram matrix of its inputs, C its inverse, and G the
covariance of the gradient in its outputs. Dropping the columns g then costs tr(G W_g C_gg⁻¹ W_gᵀ),
as in the Optimal Brain Surgeon (Hassibi and Stork 1993). The cheapest members are dropped first,
and W and C are updated, so a member's score is its cost once all cheaper ones are gone.
"""

import math
import statistics
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._core.numerics import at_least_float32, widest_float
from hyperloss._editing.resize.borrowing import assign, value_of
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._engine import matmul, memory
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.probing import Probes
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.regression import Gram, penalties, solved
from hyperloss.pruning._refit.replay import Replay
from hyperloss.pruning._refit.sites import Site
from hyperloss.pruning._refit.targets import StageWatcher, shifted

_SHARE = 0.5  # Of the data.
_RIDGE, _RIDGE_FOR_TOKENS = 0.05, 0.01  # Times the ratio of a layer's inputs to its rows.
_LARGEST_IN_FLOAT64 = 1024  # Inputs. Small layers get small ridges, which need the digits.
_LARGEST_FACTOR = 4  # From a probe. One that cuts only dead units says nothing of the others.
_STEPS = 48  # In which a layer's members are dropped.


class Ranking(NamedTuple):
    """Scores for the members. They are NaN where no weight that can be refitted reads one."""

    scores: Tensor
    probed: Tensor  # Each layer's part of the scores, scaled to what a probe of that layer lost.
    # For a stack of experts: the members along its columns, and each expert's score for each.
    by_expert: list[tuple[Tensor, Tensor]]
    means: list[tuple[Site, str, Tensor]]  # For each site with a bias: that, and the mean input.

    def with_ties_broken(self, scores: Tensor, may_go: Tensor) -> Tensor:
        """Scores for `Budget.choose`. Members that may not go, or have no score, go last."""
        scores, order = scores.nan_to_num(0), torch.linspace(2, 1, len(scores), device="cpu")
        scores = scores / (scores.max() or 1) + 1e-14 * order
        return scores.where(may_go & ~self.scores.isnan(), 1e9 * (1 + scores) + order)

    def replace_by_means(self, catalogue: Catalogue, module: nn.Module, keep: Tensor) -> None:
        """Add to each bias of a borrowed copy what the members that go gave on average."""
        tensors, goes = Inventory(module).tensors, ~F.pad(keep, (0, 1), value=True)
        for site, offset, mean in self.means:
            if (columns := goes[members_read(catalogue, site)].to(mean.device)).any():
                lost = site.matrix(value_of(tensors[site.name])).to(mean.dtype) @ (mean * columns)
                assign(tensors[offset], shifted(offset, tensors[offset], lost))


@torch.no_grad()
def rank(catalogue: Catalogue, calibration: Calibration, sparsity: float, bar: Any) -> Ranking:
    """A probe cuts that share of a layer's members."""
    units, size = catalogue.units, catalogue.size
    members = {site.name: members_read(catalogue, site) for site in calibration.sites}
    members = {name: own for name, own in members.items() if (own < size).any()}
    routers = {
        slot.name: catalogue.members(units.slots[slot])
        for slot in units.writers
        if any(units.slots[slot].equal(experts.units) for experts in units.experts)
    }
    calibration.measure(members.keys() | routers.keys(), bar)
    parts: dict[str, tuple[Tensor, Tensor]] = {}  # For each weight, some members and their costs.
    for name in routers.keys() & calibration.covariances.keys():
        # The gradient in an expert's logit is what losing that expert changes, to first order.
        squares = calibration.covariances[name]
        squares = squares.diagonal() if squares.ndim == 2 else squares
        parts[f"{name} as a router"] = routers[name], squares.cpu().double()
    probes, predicted = Probes(calibration.data), dict[str, float]()
    by_expert, means = [], []
    strength = _RIDGE_FOR_TOKENS if calibration.data.predicts_tokens else _RIDGE
    for site, grams, offset, count in _grams(calibration, members, bar):
        own, weight = members[site.name], units.inventory.tensors[site.name]
        matrix = at_least_float32(site.matrix(weight))
        covariance = calibration.covariances.pop(site.name, matrix.new_zeros(1))
        ridge = min(max(strength * matrix.shape[1] * len(grams) / count, 1e-4), 0.1)
        is_stack = weight.ndim == 3 and not site.is_kernel
        costs = torch.zeros(
            len(weight) if is_stack else 1, size + 1, dtype=torch.double, device="cpu"
        )
        for part, each in grams.items():
            rows = _whitened(matrix[part.start : part.stop], covariance)
            costs[part.start // len(part) if is_stack else 0] += costs_of(
                rows, each, own, size, bool(offset), ridge
            )
        numbers = own[own < size].unique()
        parts[site.name] = numbers, costs.sum(0)[numbers]
        if is_stack:
            by_expert.append((own, costs[:, own]))
        elif (
            (gram := grams.get(range(len(matrix)))) is not None
            and len(numbers) > 1
            and sparsity * probes.trust
        ):
            cheapest = parts[site.name][1].topk(
                min(math.ceil(sparsity * len(numbers)), len(numbers) - 1), largest=False
            )
            predicted[site.name] = float(cheapest.values.sum())
            new = _without(
                matrix, gram, torch.isin(own, numbers[cheapest.indices]), bool(offset), ridge
            )
            probe = {site.name: site.weight(new[:, :-1], weight.shape).to(weight.dtype)}
            if offset:
                probe[offset] = shifted(offset, units.inventory.tensors[offset], new[:, -1])
            probes.add(site.name, probe)
        if offset and range(len(matrix)) in grams:
            means.append((site, offset, grams[range(len(matrix))][-1, :-1].clone()))
    probes.flush()
    ratios = {n: lost / predicted[n] for n, lost in probes.divergences.items() if predicted[n] > 0}
    ratios = {name: ratio for name, ratio in ratios.items() if 0 < ratio < math.inf}
    usual = statistics.median(ratios.values()) if ratios else 1
    totals = torch.zeros(3, size + 1, dtype=torch.double, device="cpu")
    for name, (numbers, own) in parts.items():
        factor = min(max(ratios.get(name, usual) / usual, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
        factor **= probes.trust
        totals.index_add_(1, numbers, torch.stack([own, own * factor, torch.ones_like(own)]))
    scores, probed = totals[:2, :-1].where(totals[2, :-1] > 0, torch.nan)
    return Ranking(scores, probed, by_expert, means)


def members_read(catalogue: Catalogue, site: Site) -> Tensor:
    """The member that each column of the site's matrix reads."""
    members = catalogue.members(catalogue.units.slots[Slot(site.name, site.axis)])
    shape = catalogue.units.inventory.tensors[site.name].shape
    return members.repeat_interleave(shape[2:].numel() if site.is_kernel else 1)


def _grams(
    calibration: Calibration, names: Collection[str], bar: Any
) -> Iterator[tuple[Site, dict[range, Tensor], str | None, int]]:
    """For each site: each part's mean Gram matrix, the name of its bias, and its count of rows."""
    pieces = calibration.data.pieces[: calibration.data.count(_SHARE)]
    plan, replay = (
        calibration.plan(names),
        Replay(calibration.module, pieces, calibration.data.room / 2),
    )
    for (stage, _), (_, ahead) in zip(plan, [*plan[1:], *plan[-1:]], strict=True):
        watcher = StageWatcher(calibration.module, stage, calibration.sites, replay.has_all)
        grams, total, offsets = dict[range, Gram](), 0.0, dict[str, str | None]()
        count = 0
        for piece, uses in enumerate(calibration.rows(stage, len(pieces))):
            replay.run(piece, ahead, watcher)
            offsets |= {seen.use.site.name: seen.offset for seen in watcher.seen}
            for (use, output, *_), rows in watcher.with_rows(uses):
                total, count = total + float(rows.scale.square().sum()), count + len(rows.places)
                for part, own in use.parts(rows, output.shape[use.axis]):
                    grams.setdefault(part, Gram()).add(use.inputs(own))
        means = {part: gram.sums()[0].div_(total or 1) for part, gram in grams.items()}
        for site in stage if means else ():
            if len(stage) > 1:
                size = len(site.matrix(calibration.units.inventory.tensors[site.name]))
                means = {range(size): gram for gram in means.values()}
            yield site, means, offsets.get(site.name), max(count, 1)
        bar.update(1 / len(plan))


def _without(weight: Tensor, gram: Tensor, dropped: Tensor, has_bias: bool, ridge: float) -> Tensor:
    """The weight refitted without these columns, and in a last column the change to its bias."""
    free = F.pad(~dropped.to(gram.device), (0, 1), value=has_bias)[None]
    weight = F.pad(weight, (0, 1))
    lost = matmul.product(weight * ~free, gram)
    return weight * free + solved(gram, lost, ridge * penalties(gram), free, torch.zeros_like(lost))


def _whitened(weight: Tensor, covariance: Any) -> Tensor:
    """The rows R for which RᵀR is WᵀGW."""
    if covariance.ndim == 1:
        return weight * covariance.sqrt()[:, None]
    covariance = covariance.to(widest_float(weight.device), copy=True)
    covariance.diagonal().add_(1e-3 * covariance.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(covariance).T.to(weight.dtype) @ weight


def costs_of(
    weight: Tensor, gram: Tensor, members: Tensor, size: int, has_bias: bool, ridge: float
) -> Tensor:
    """For each member, and lastly for none. The Gram matrix has a last column for the bias."""
    if not gram.sum().isfinite():
        raise ValueError("The module's activations on these batches are not finite.")
    while ridge < 1:
        with suppress(torch.linalg.LinAlgError):  # The ridge is too small for the dtype's digits.
            return _dropping_all(weight, gram, members, size, has_bias, ridge)
        ridge *= 10
    return _dropping_all(weight, gram, members, size, has_bias, ridge)


def _dropping_all(
    weight: Tensor, gram: Tensor, members: Tensor, size: int, has_bias: bool, ridge: float
) -> Tensor:
    count, costs = (
        len(gram) - (not has_bias),
        torch.zeros(size + 1, dtype=torch.double, device="cpu"),
    )
    if count <= _LARGEST_IN_FLOAT64:
        gram, weight = (each.to(widest_float(gram.device)) for each in (gram, weight))
    scales = penalties(gram)[:count].sqrt()
    gram = (gram[:count, :count] / scales).div_(scales[:, None])
    gram.diagonal().add_(ridge)
    gram = torch.linalg.cholesky(gram)
    inverse = torch.cholesky_inverse(gram)
    del gram
    memory.trim_heap()
    members = F.pad(members, (0, int(has_bias)), value=size).to(weight.device)
    weight = F.pad(weight, (0, int(has_bias))) * scales
    step = math.ceil(len(members[members < size].unique()) / _STEPS)
    while (members < size).any():
        columns = _cheapest(weight, inverse, members, size, step)
        # With C_gg = LLᵀ, each column of W_g L⁻ᵀ is what one more dropped column adds to the error.
        block = inverse[columns][:, columns].to(widest_float(inverse.device))
        factor = torch.linalg.cholesky(block).to(inverse.dtype)
        errors = torch.linalg.solve_triangular(factor, weight[:, columns].T, upper=False)
        costs.index_add_(0, members[columns].cpu(), errors.square().sum(1).cpu().double())
        rest = (
            torch.ones_like(members, dtype=torch.bool)
            .index_fill_(0, columns, False)
            .nonzero()[:, 0]
        )
        moves = torch.linalg.solve_triangular(factor, inverse[columns][:, rest], upper=False)
        weight = weight.index_select(1, rest).addmm_(errors.T, moves, alpha=-1)
        inverse = inverse[rest]
        inverse = inverse.index_select(1, rest).addmm_(moves.T, moves, alpha=-1)
        members = members[rest]
    return costs


def _cheapest(weight: Tensor, inverse: Tensor, members: Tensor, size: int, count: int) -> Tensor:
    """The columns of so many members, from the one that costs least for each column."""
    order = members.argsort(stable=True)
    numbers, widths = members[order].unique_consecutive(return_counts=True)
    starts, costs = widths.cumsum(0) - widths, weight.new_full([len(numbers)], torch.inf)
    for width in widths[numbers < size].unique().tolist():
        alike = ((widths == width) & (numbers < size)).nonzero()[:, 0]
        columns = order[starts[alike, None] + torch.arange(width, device=order.device)]
        blocks = inverse[columns[:, :, None], columns[:, None]]
        if width == 1:
            costs[alike] = weight.square().sum(0)[columns[:, 0]] / blocks.flatten()
        else:
            rows = weight.T[columns]
            costs[alike] = (torch.linalg.inv(blocks) * (rows @ rows.mT)).sum((1, 2)) / width
    chosen = costs.argsort(stable=True)[: min(count, int((numbers < size).sum()))].tolist()
    return torch.cat([order[starts[i] : starts[i] + widths[i]] for i in chosen])
