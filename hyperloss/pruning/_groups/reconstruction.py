"""Scores for members: how far the outputs would move if they went, and the rest were refitted."""

import math
import statistics
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._core.numerics import at_least_float32
from hyperloss._editing.resize.borrowing import assign, value_of
from hyperloss._editing.resize.units.labels import Slot
from hyperloss.pruning._groups import surgeon
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.probing import Probes
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.regression import Gram
from hyperloss.pruning._refit.replay import Replay
from hyperloss.pruning._refit.sites import Site
from hyperloss.pruning._refit.targets import StageWatcher, shifted

_SHARE = 0.5  # Of the data.
_RIDGE, _RIDGE_FOR_TOKENS = 0.05, 0.01  # Times the ratio of a layer's inputs to its rows.
_LARGEST_FACTOR = 4  # From a probe. One that cuts only dead units says nothing of the others.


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
    """Score the members, and probe each layer by cutting the share `sparsity` of its members."""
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
    probes, predicted, by_expert, means = Probes(calibration.data), dict[str, float](), [], []
    for layer in _layers(calibration, members, bar):
        site, own, weight = layer.site, members[layer.site.name], layer.weight
        costs, numbers = layer.costs(own, size), own[own < size].unique()
        parts[site.name] = numbers, costs.sum(0)[numbers]
        if layer.is_stack:
            by_expert.append((own, costs[:, own]))
        if (gram := layer.grams.get(range(len(site.matrix(weight))))) is None:
            continue
        if layer.offset:
            means.append((site, layer.offset, gram[-1, :-1].clone()))
        if probes.trust and (count := min(math.ceil(sparsity * len(numbers)), len(numbers) - 1)):
            cheapest = parts[site.name][1].topk(count, largest=False)
            predicted[site.name] = float(cheapest.values.sum())
            dropped = torch.isin(own, numbers[cheapest.indices])
            probes.add(site.name, layer.without(dropped, gram, units.inventory.tensors))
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


class _Layer(NamedTuple):
    """A site, with what the dense module has shown of it."""

    site: Site
    weight: Tensor
    offset: str | None  # As in `Seen`.
    grams: dict[range, Tensor]  # The mean Gram matrix of each part's inputs.
    covariance: Tensor
    ridge: float

    @property
    def is_stack(self) -> bool:
        return self.weight.ndim == 3 and not self.site.is_kernel

    def costs(self, members: Tensor, size: int) -> Tensor:
        """As from `surgeon.costs_of`, in one row, or in one for each expert of a stack."""
        matrix, count = self.site.matrix(self.weight), len(self.weight) if self.is_stack else 1
        costs = torch.zeros(count, size + 1, dtype=torch.double, device="cpu")
        for part, gram in self.grams.items():
            rows = at_least_float32(matrix[part.start : part.stop])
            rows = surgeon.whitened(rows, self.covariance)
            own = surgeon.costs_of(rows, gram, members, size, bool(self.offset), self.ridge)
            costs[part.start // len(part) if self.is_stack else 0] += own
        return costs

    def without(self, dropped: Tensor, gram: Tensor, dense: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weight and the offset, refitted without these columns."""
        site, weight, offset = self.site, self.weight, self.offset
        matrix = at_least_float32(site.matrix(weight))
        new = surgeon.without(matrix, gram, dropped, bool(offset), self.ridge)
        tensors = {site.name: site.weight(new[:, :-1], weight.shape).to(weight.dtype)}
        return tensors | ({offset: shifted(offset, dense[offset], new[:, -1])} if offset else {})


def _layers(calibration: Calibration, names: Collection[str], bar: Any) -> Iterator[_Layer]:
    """Yield the layers one at a time, so that only one stage's Gram matrices take memory."""
    data, plan = calibration.data, calibration.plan(names)
    pieces = data.pieces[: data.count(_SHARE)]
    replay = Replay(calibration.module, pieces, data.room / 2)
    strength = _RIDGE_FOR_TOKENS if data.predicts_tokens else _RIDGE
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
            weight = calibration.units.inventory.tensors[site.name]
            outputs, inputs = site.matrix(weight).shape
            parts = {range(outputs): gram for gram in means.values()} if len(stage) > 1 else means
            covariance = calibration.covariances.pop(
                site.name, at_least_float32(weight.new_zeros(1))
            )
            ridge = min(max(strength * inputs * len(parts) / max(count, 1), 1e-4), 0.1)
            yield _Layer(site, weight, offsets.get(site.name), parts, covariance, ridge)
        bar.update(1 / len(plan))
