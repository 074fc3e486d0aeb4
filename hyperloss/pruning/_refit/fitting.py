"""Refitting pruned modules, stage by stage from the input up, beside one dense module."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._core.numerics import at_least_float32
from hyperloss._editing.resize.borrowing import assign, value_of
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._engine import matmul, memory
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.regression import Regression
from hyperloss.pruning._refit.replay import Replay
from hyperloss.pruning._refit.sites import Site
from hyperloss.pruning._refit.targets import Seen, StageWatcher, shifted
from hyperloss.pruning._refit.uses import Rows


class Pruned(NamedTuple):
    """A borrowed copy of the dense module, with fewer units or with zeros."""

    module: nn.Module
    sources: Mapping[Slot, list[int]]  # As in `Edit`.
    mask: Mapping[str, Tensor]  # Its zeros stay zeros.


@torch.no_grad()
def fit(
    calibration: Calibration,
    modules: Sequence[Pruned],
    names: Collection[str],
    pieces: int,
    bar: Any,
) -> None:
    """Give the modules new values for these weights and their biases, from the first `pieces`."""
    data, plan = calibration.data.pieces[:pieces], calibration.plan(names)
    bar.update(not plan)
    room = calibration.data.room / (1 + len(modules))
    dense, *replays = (
        Replay(m, data, room) for m in (calibration.module, *(p.module for p in modules))
    )
    for (stage, cut), (_, ahead) in zip(plan, [*plan[1:], *plan[-1:]], strict=True):
        # The dense weights stay as they are, so that module runs on to the next stage's cut.
        teacher = StageWatcher(calibration.module, stage, calibration.sites, dense.has_all)
        fits = [
            _Fit(teacher.inventory, *pair, stage) for pair in zip(modules, replays, strict=True)
        ]
        for piece, rows in enumerate(calibration.rows(stage, pieces)):
            dense.run(piece, ahead, teacher)
            for each in fits if (uses := teacher.with_rows(rows)) else ():
                if each.sites and stage[0].is_aligned:
                    each.replay.run(piece, cut, each.watcher)
                    each.add(teacher.seen, uses[0][1])
                elif each.sites:
                    each.add_from_dense(uses)
        while fits:
            memory.trim_heap()
            fits.pop().solve()
        bar.update(1 / len(plan))


class _Fit:
    """The regressions of one stage of one pruned module."""

    def __init__(self, dense: Inventory, pruned: Pruned, replay: Replay, stage: list[Site]) -> None:
        self.pruned, self.replay, tensors = pruned, replay, Inventory(pruned.module).tensors
        self.sites = [s for s in stage if s.name in tensors and tensors[s.name].numel()]
        self.watcher = StageWatcher(pruned.module, self.sites, (), replay.has_all)
        self.tensors, self.dense = tensors, dense.tensors
        self.weights = [s.matrix(at_least_float32(value_of(tensors[s.name]))) for s in self.sites]
        self.originals = [s.matrix(value_of(self.dense[s.name])) for s in self.sites]
        # The dense matrix's rows and columns that each site's matrix has.
        self.kept = [self._kept(site) for site in self.sites]
        self.regressions: dict[range | None, Regression] = {}  # For each part, or for the whole.
        self.seen: list[Seen] = []

    def _kept(self, site: Site) -> tuple[Tensor, Tensor]:
        weight, found = self.dense[site.name], []
        for is_input in (False, True):
            reads = [a > 0 if site.is_kernel else a == site.axis for a in range(weight.ndim)]
            axes = [axis for axis, flag in enumerate(reads) if flag == is_input]
            shape = torch.Size(weight.shape[axis] for axis in axes)
            numbers = torch.arange(shape.numel(), device=weight.device).view(shape)
            for place, axis in enumerate(axes):
                if (source := self.pruned.sources.get(Slot(site.name, axis))) is not None:
                    numbers = numbers.movedim(place, 0)[source].movedim(0, place)
            found.append(numbers.flatten())
        return found[0], found[1]

    def add(self, dense: list[Seen], rows: Rows) -> None:
        """The inputs are the pruned module's own, and the errors are against the dense outputs."""
        theirs, ours = ({s.use.site.name: s for s in seen} for seen in (dense, self.watcher.seen))
        errors = []
        for site, (kept, _) in zip(self.sites, self.kept, strict=True):
            if site.name not in ours or site.name not in theirs:
                return
            pair = theirs[site.name], ours[site.name]
            has_sums = pair[0].sums == pair[1].sums
            wanted, given = (
                s.use.outputs(s.total if has_sums and s.total is not None else s.output)
                for s in pair
            )
            if len(wanted) != len(given):
                return
            wanted = wanted[rows.places]
            wanted = wanted if len(kept) == wanted.shape[1] else wanted.index_select(1, kept)
            errors.append(at_least_float32(wanted) - given[rows.places])
        self.seen = [ours[site.name] for site in self.sites]
        x = self.seen[0].use.inputs(rows)
        self._add(None, x, torch.cat(errors, 1).to(x.dtype).mul_(rows.scale[:, None]))

    def add_from_dense(self, uses: list[tuple[Seen, Rows]]) -> None:
        """Where the two modules' rows differ, the inputs are the dense module's too."""
        (weight,), (original,), ((outputs, inputs),) = self.weights, self.originals, self.kept
        for (use, output, *_), rows in uses:
            for part, own in use.parts(rows, use.outputs(output).shape[1]):
                if len(own.places) and (inside := _inside(outputs, part)).any():
                    x = use.inputs(own)
                    wanted = matmul.product(x[:, :-1], original[outputs[inside]].T.to(x.dtype))
                    x = torch.cat([x[:, inputs], x[:, -1:]], 1)
                    self._add(part, x, wanted - matmul.product(x[:, :-1], weight[inside].T))

    def _add(self, part: range | None, x: Tensor, errors: Tensor) -> None:
        self.regressions.setdefault(part, Regression()).add(x, errors)

    def solve(self) -> None:
        if not self.regressions:
            return
        offsets = [seen.offset for seen in self.seen] or [None]
        offsets = offsets if all(offsets) else [None] * len(offsets)
        pairs = [*zip(self.sites, offsets, strict=True)]
        free = self._free(pairs)
        sizes = [
            F.pad(o[k[0]].square().mean(1, keepdim=True).sqrt().expand(-1, len(k[1])), (0, 1))
            for o, k in zip(map(at_least_float32, self.originals), self.kept, strict=True)
        ]
        dense = torch.cat(sizes)
        change = torch.zeros_like(dense)
        while self.regressions:
            part, regression = self.regressions.popitem()
            rows = slice(None) if part is None else _inside(self.kept[0][0], part)
            change[rows] = regression.solve(free[rows], dense[rows])
        changes = change.split([*map(len, self.weights)])
        for (site, offset), weight, own in zip(pairs, self.weights, changes, strict=True):
            old = self.tensors[site.name]
            assign(old, site.weight(weight + own[:, :-1], old.shape).to(old.dtype))
            if offset:
                assign(self.tensors[offset], shifted(offset, self.tensors[offset], own[:, -1]))

    def _free(self, pairs: list[tuple[Site, str | None]]) -> Tensor:
        """Which entries may change, with a last column for the bias."""
        mask, parts = self.pruned.mask, []
        for (site, offset), weight in zip(pairs, self.weights, strict=True):
            free = F.pad(torch.ones_like(weight, dtype=torch.bool), (0, 1), value=bool(offset))
            if site.name in mask:
                kept = (mask[site.name] != 0).expand_as(self.tensors[site.name])
                free[:, :-1] = site.matrix(kept)
            if offset and offset in mask:
                free[:, -1] = mask[offset] != 0
            parts.append(free)
        return torch.cat(parts)


def _inside(rows: Tensor, part: range) -> Tensor:
    return (rows >= part.start) & (rows < part.stop)
