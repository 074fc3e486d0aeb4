"""Training under weights for the examples, and the meta-gradients of many queries in those.

A run is trained once for all its queries. It is then differentiated from its end to its start, one
segment of steps at a time: the segment is taken again with its graph, and each query's gradient
goes back through that graph in turn. So even the steps that are repeated are shared.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._core.errors import listing
from hyperloss._core.numerics import is_continuous
from hyperloss._engine import PerSet, Seed, partial_derivatives
from hyperloss._torch.autocast import autocast_to
from hyperloss._training.batches import Batch
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.recomputing import confirm
from hyperloss._training.run import Run
from hyperloss._training.snapshots import Snapshots
from hyperloss._training.step import loss_call
from hyperloss.pruning._examples.batch_norm import Statistics
from hyperloss.pruning._examples.functions import WeightedLoss, try_functions
from hyperloss.pruning._examples.inputs import Table
from hyperloss.pruning._examples.tiles import Sizes, Tile, sets_to_keep_busy, split
from hyperloss.pruning._generators import python_states, set_python_states
from hyperloss.pruning._scorer import Scorer, bytes_per_candidate, room_for

_QUERIES_TRIED = 16


class Point(NamedTuple):
    """Some sets between two steps."""

    run: Run
    statistics: Statistics
    generators: str  # Python's and NumPy's. Torch's draws follow from each step's seed.
    losses: Tensor | None = None  # Of the step before.

    def tensors(self) -> dict[Any, Tensor]:
        """Those through which a gradient passes."""
        flat = self.run.state.flat().items()
        own = {key: t for key, t in flat if key.table != "buffers" and is_continuous(t)}
        return {**own, **self.statistics}

    def as_leaves(self) -> "Point":
        """A copy without a graph, in which those require gradients as the grad mode says."""
        run, wanted = self.run.fork(), torch.is_grad_enabled()
        leaves = {key: t.detach().requires_grad_(wanted) for key, t in self.tensors().items()}
        statistics = {name: leaves.pop(name) for name in self.statistics}
        run.restart(run.state.replaced(leaves))
        return self._replace(run=run, statistics=statistics)


class Training:
    """One way of training a module, and the queries by which the result is measured."""

    def __init__(
        self,
        scorer: Scorer,
        data: Table,
        order: list[Tensor],
        optimizer: Optimizers,
        measure: Any,
        queries: Table,
    ) -> None:
        self.scorer, self.optimizer = scorer, optimizer
        self.data, self.order, self.queries = data, order, queries
        self.like = next(iter(scorer.weights.values())).real
        self._seeds = torch.randint(2**62, (len(order),), device="cpu").tolist()
        self._generators = python_states()
        self._largest, self._checked_buffers = max(order, key=len), set[str]()
        assert isinstance(scorer.loss_fn, WeightedLoss)
        batch = self.like.new_ones(len(order[0])), *data[order[0]]
        tried = map(self._query, range(len(queries))[:_QUERIES_TRIED])
        self.trial = try_functions(scorer.evaluator.module, scorer.loss_fn, batch, measure, tried)

    def _query(self, index: int) -> Batch:
        return self.queries[torch.tensor([index], device="cpu")]

    def start(self, count: int) -> Point:
        weights = {name: w.expand(count, *w.shape) for name, w in self.scorer.weights.items()}
        statistics = {name: t.expand(count, *t.shape) for name, t in self.trial.statistics.items()}
        return Point(self.scorer.train({}, self.optimizer, weights), statistics, self._generators)

    def _batch(self, point: Point, weights: Tensor, rows: Tensor) -> Batch:
        return PerSet(weights), _per_set(point.statistics), *self.data[rows]

    def train(self, start: Point, weights: Tensor, steps: range) -> tuple[Point, list[Tensor]]:
        """The sets after these steps, and the leaf that each step has read its `weights` from."""
        point, leaves = start._replace(run=start.run.fork()), []
        set_python_states(start.generators)
        for step in steps:
            rows = self.order[step]
            leaves.append(weights[:, rows].to(self.like).requires_grad_(torch.is_grad_enabled()))
            batch = self._batch(point, leaves[-1], rows)
            losses, statistics = point.run.step(batch, Seed(self._seeds[step])).result
            point = point._replace(statistics=statistics, losses=losses.detach())
        return point._replace(generators=python_states()), leaves

    def measured(self, point: Point, query: int) -> Tensor:
        """Each set's measure of one query."""
        run, batch = point.run, (_per_set(point.statistics), *self._query(query))
        step = run.next_step(batch, {}, Seed(0), scheduled=False)
        call = loss_call(run.state.weights, run.state, step._replace(loss_fn=self.trial.measure))
        set_python_states(point.generators)
        with torch.enable_grad():  # The measure may take derivatives of its own.
            values, _ = run.evaluator.planner.run(replace(call, check_later_steps=None)).result
        if not values.isfinite().all():
            raise ValueError(
                f"The measure of query {query} is not finite after training. Check the data for "
                "NaN, or lower the learning rate."
            )
        return values

    def tiles(self, candidates: range, queries: range, snapshots: int | None) -> list[Tile]:
        """Without queries, they are for plain training."""
        trial, rows = self.start(2).as_leaves(), self._largest
        weights = self.like.new_ones(2, len(rows)).requires_grad_(torch.is_grad_enabled())
        plan = trial.run.plan([self._batch(trial, weights, rows)] * 2)
        step = bytes_per_candidate(plan, trial.run, live=1, held=0)
        state = 3 * sum(weight.nbytes for weight in self.scorer.weights.values())  # As with Adam.
        sizes = Sizes(
            state=state,
            running_step=step,
            held_step=step if plan.keeps_activations else state,
            batch=sum(tensor[0].nbytes for tensor in self.data.tensors) * len(rows),
            limit=room_for(plan),
            most_sets=plan.tile,
        )
        busy = sets_to_keep_busy(self.like.device, self.trial.step_bytes)
        return sizes.tiles(candidates, queries, busy, snapshots)

    def add_slopes(self, scores: Tensor, masks: Tensor, tile: Tile, bar: Any) -> None:
        """Add the tile's meta-gradients to `[Q, N]` scores. It advances `bar` by one."""
        weights = masks[tile.candidates.start : tile.candidates.stop].repeat(tile.copies, 1)
        passes, gradients = tile.passes(), list[Any]()
        share = 1 / (len(self.order) * (len(passes) + 1))
        for steps, start, end, leaves in self._backwards(weights, tile, bar, share):
            gradients = gradients or [self._gradients_of(end, own, tile) for own in passes]
            inputs, outputs = start.tensors(), end.tensors()
            rows = torch.cat(self.order[steps.start : steps.stop]).to(scores.device)
            for index, own in enumerate(passes):
                given = [gradients[index].get(key) for key in outputs]
                found = self._backward([*outputs.values()], [*inputs.values(), *leaves], given)
                gradients[index] = dict(zip(inputs, found, strict=False))
                pairs = zip(found[len(inputs) :], leaves, strict=True)
                slopes = torch.cat([torch.zeros_like(w) if g is None else g for g, w in pairs], 1)
                slopes = slopes.to(scores).view(tile.copies, len(tile.candidates), -1).sum(1)
                scores[own.start : own.stop].index_add_(1, rows, slopes[: len(own)])
                bar.update(len(steps) * share)
            del end, outputs  # With the graph, before the next one is made.

    def _backwards(
        self, weights: Tensor, tile: Tile, bar: Any, share: float
    ) -> Iterator[tuple[range, Point, Point, list[Tensor]]]:
        """From the last segment to the first: its steps, its start, and what `train` gives."""
        segments = split(range(len(self.order)), tile.segment)
        snapshots, losses = Snapshots[Point](tile.snapshots, len(segments)), dict[int, Any]()

        def take(start: Point, index: int) -> tuple[Point, list[Tensor]]:
            """It always keeps the graph, so that a segment rounds in the same way each time."""
            end, leaves = self.train(start, weights, segments[index])
            confirm(end.losses, losses.setdefault(index, end.losses))  # type: ignore[arg-type]
            return end, leaves

        def advance(point: Point, indices: range) -> Point:
            for index in indices:
                point = take(point, index)[0].as_leaves()
            return point

        start, last = self.start(len(weights)).as_leaves(), len(segments) - 1
        for index in range(last):
            snapshots.offer(index, start)
            start = advance(start, range(index, index + 1))
            bar.update(len(segments[index]) * share)
        bar.update(len(segments[last]) * share)
        for index in range(last, -1, -1):
            start = start if index == last else snapshots.before(index, advance)
            yield segments[index], start, *take(start, index)

    def _gradients_of(self, end: Point, queries: range, tile: Tile) -> dict[Any, Tensor]:
        """In the trained sets. The first copy of each candidate has the first query, and so on."""
        point = end.as_leaves()
        self._check_buffers(point)
        values = [
            self.measured(point, query).view(tile.copies, -1)[copy]
            for copy, query in enumerate(queries)
        ]
        inputs, total = point.tensors(), torch.stack(values).sum()
        found = self._backward([total], [*inputs.values()], [torch.ones_like(total)])
        if not total.is_floating_point() or all(gradient is None for gradient in found):
            raise ValueError(
                "measure has no gradient in the weights. It must call the `model` that it is "
                "given, and be differentiable, as a loss or a margin is and an accuracy is not."
            )
        return dict(zip(inputs, found, strict=True))

    @torch.no_grad()
    def _check_buffers(self, end: Point) -> None:
        """Autograd takes a buffer for a constant, which is wrong if the weights can change it."""
        written = {name for name, t in end.run.state.buffers.items() if is_continuous(t)}
        names = {name for name in written if name.rpartition(".")[0] not in end.statistics}
        if not (names := names - self._checked_buffers):
            return
        uneven = torch.linspace(0.25, 0.75, len(self.data), device="cpu")
        weights = torch.stack([uneven, torch.ones_like(uneven)])
        buffers = self.train(self.start(2), weights, range(len(self.order)))[0].run.state.buffers
        if moved := sorted(n for n in names if n in buffers and not torch.equal(*buffers[n])):
            raise ValueError(
                f"The buffers {listing(moved)} depend on the examples' weights, but no gradient "
                "passes through them, so the scores would be wrong. Put their layers in eval mode."
            )
        self._checked_buffers |= names

    def _backward(self, outputs: list[Tensor], inputs: list[Tensor], given: list[Any]) -> list[Any]:
        with autocast_to(self.like.device, None):
            return partial_derivatives(outputs, inputs, given, create_graph=False)


def _per_set(statistics: Statistics) -> dict[str, PerSet]:
    return {name: PerSet(tensor) for name, tensor in statistics.items()}
