"""How much each row of a layer's inputs counts, and in which stages the layers are run."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.numerics import at_least_float32
from hyperloss._editing.resize.comparing import agree
from hyperloss._editing.resize.example import Example
from hyperloss._engine import memory
from hyperloss.pruning._refit.data import Data
from hyperloss.pruning._refit.outputs import outputs_of, random_directions
from hyperloss.pruning._refit.regression import Gram
from hyperloss.pruning._refit.replay import NO_CUT, Cut, Replay, cuts_for
from hyperloss.pruning._refit.sites import Site, sites_of, stages_of
from hyperloss.pruning._refit.targets import StageWatcher
from hyperloss.pruning._refit.uses import Rows, Use, Watcher, output_rows

_ROWS_FOR_EACH_INPUT, _FEWEST_ROWS = 64, 32_768  # A convolution with more rows takes a sample.
# Of the data, for the gradients' covariances. A language model's logits make them costly.
_SHARE, _SHARE_FOR_TOKENS = 0.5, 0.15

Norms = dict[str, list[Tensor]]  # For each use of each site, the gradient's norm in each row.


class Calibration:
    """Weights each row by the square root of the norm of the outputs' gradient. Padding has none.

    In a language model that gradient is mostly noise, and all rows that have one count alike.

    Attributes:
        covariances: See `measure`.
    """

    def __init__(self, data: Data) -> None:
        self.data, self.module, self.units = data, data.module, data.units
        self.sites, self.covariances = sites_of(data.units), dict[str, Tensor]()
        self._norms: list[Norms | None] = []  # For each piece.
        self._plans: dict[frozenset[str], list[tuple[list[Site], Cut]]] = {}

    def measure(self, names: Collection[str], bar: Any) -> None:
        """Take the gradients of the outputs. Call this before `rows`.

        Args:
            names: The sites for which `covariances` gets the sum of the gradient's outer products,
                or just their diagonal if that would be much larger than the weight.
        """
        data, grams = self.data, dict[str, Gram]()

        def add(name: str, rows: Tensor) -> None:
            if name not in names:
                return
            if rows.shape[1] ** 2 <= 2 * self.units.inventory.tensors[name].numel():
                grams.setdefault(name, Gram()).add(rows)
            else:
                self.covariances[name] = rows.square().sum(0) + self.covariances.get(name, 0)

        sample = data.count(_SHARE_FOR_TOKENS if data.predicts_tokens else _SHARE)
        for number, piece in enumerate(data.pieces):
            is_needed = data.needs_gradient(piece)
            self._norms.append(
                self._gradients(piece, add if number < sample else None) if is_needed else None
            )
            if names and number < sample and not is_needed:
                for part in data.for_gradients(piece):
                    self._gradients(part, add)
            bar.update(1 / len(data.pieces))
        self.covariances |= {name: gram.sums()[0] for name, gram in grams.items()}

    def _gradients(self, piece: Example, add: Any) -> Norms:
        norms, anchor = Norms(), torch.zeros((), requires_grad=True)

        def note(name: str, axis: int, place: int, gradient: Tensor) -> None:
            rows = at_least_float32(output_rows(gradient, axis)).nan_to_num(0, 0, 0)
            if add:
                add(name, rows)
            norms[name][place] = rows.norm(dim=1).float()

        def on_use(use: Use, output: Tensor) -> Tensor:
            own = norms.setdefault(use.site.name, [])
            own.append(output.new_zeros(use.row_count(output), dtype=torch.float))
            if (output := output + anchor).requires_grad:
                output.register_hook(partial(note, use.site.name, use.axis, len(own) - 1))
            return output

        with torch.enable_grad():
            with Watcher(self.module, self.sites, on_use):
                result = piece.call(self.module)
            outputs = outputs_of(self.module, *piece.arguments(), result)
            del result
        if any(output.rows.isnan().any() for output in outputs):
            raise ValueError("The module's outputs on these batches are not finite.")
        if not (outputs := [output for output in outputs if output.rows.requires_grad]):
            raise ValueError(
                "The module's outputs have no gradient in its layers, so nothing shows which "
                "activations matter. Does its forward run under `torch.no_grad()`?"
            )
        directions = random_directions(outputs)
        torch.autograd.grad([each.rows for each in outputs], anchor, directions, allow_unused=True)
        memory.trim_heap()
        return norms

    def rows(self, stage: list[Site], pieces: int) -> list[list[Rows] | None]:
        """For each of the first pieces, the rows that count in each use, or None for all rows."""
        norms: list[list[Tensor]] = []
        for table in filter(None, self._norms[:pieces]):
            uses = zip(*(table[site.name] for site in stage if site.name in table), strict=False)
            norms.append([torch.stack(use).norm(dim=0) for use in uses])
        flat = [each for uses in norms for each in uses]
        weights = torch.cat(flat) if flat else torch.zeros(0)
        if self.data.predicts_tokens:
            weights = weights.sign()
        else:
            weights = weights.sqrt()
            weights /= weights.mean().clamp(min=torch.finfo(weights.dtype).tiny)
        inputs = self.units.inventory.tensors[stage[0].name].shape[1:].numel()
        most = max(_ROWS_FOR_EACH_INPUT * inputs, _FEWEST_ROWS)
        if stage[0].is_kernel and len(weights) > most:
            chances = (weights * most / len(weights)).clamp(max=1)
            weights = (weights / chances).where(torch.rand_like(chances) < chances, 0)
        parts = iter(weights.split([*map(len, flat)]) if flat else ())
        found = iter([[_rows(next(parts)) for _ in uses] for uses in norms])
        return [next(found) if table else None for table in self._norms[:pieces]]

    def plan(self, names: Collection[str]) -> list[tuple[list[Site], Cut]]:
        """The stages of these sites, with cuts. Nothing is cut if that would change any input."""
        if (key := frozenset(names)) not in self._plans:
            stages = stages_of([site for site in self.sites if site.name in names])
            cuts = cuts_for(stages, self.units.recording, self.module)
            self._plans[key] = [(stage, NO_CUT) for stage in stages]
            with suppress(Exception):  # A forward may fail in any way on zeros in place of results.
                if stages and self._replays(stages, cuts):
                    self._plans[key] = [*zip(stages, cuts, strict=True)]
        return self._plans[key]

    @torch.no_grad()
    def _replays(self, stages: list[list[Site]], cuts: list[Cut]) -> bool:
        sums: dict[str, Tensor] = {}

        def on_use(use: Use, output: Tensor) -> Tensor:
            sums.setdefault(use.site.name, use.outputs(output).float().nan_to_num().sum(0))
            return output

        piece = self.data.cut(self.data.pieces[-1], 0)[0]
        with Watcher(self.module, [stage[0] for stage in stages], on_use):
            piece.call(self.module)
        expected, replay = sums.copy(), Replay(self.module, [piece])
        for stage, ahead in zip(stages, [*cuts[1:], cuts[-1]], strict=True):
            sums.clear()
            watcher = StageWatcher(self.module, stage, self.sites, replay.has_all)
            replay.run(0, ahead, watcher)
            for seen in watcher.seen[:1]:
                on_use(seen.use, seen.output)
            if (name := stage[0].name) in expected and not agree(sums[name], expected[name]):
                return False
        return True


def _rows(weights: Tensor) -> Rows:
    index = weights.nonzero()[:, 0]
    return Rows(index, weights[index].sqrt())
