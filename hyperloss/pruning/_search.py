"""The default search: a slow gradual descent, and then any cycles of regrowing and pruning back.

The mask is meant for the module's starting weights. A sparse network learns slowly whatever needs
one of its weights to cross zero, so the search favours weights that keep their starting sign.

Each cycle regrows the entries at which the loss falls fastest in the mask, trains, and prunes back
to the goal. No cycle depends on how many follow it, and the best mask so far is kept. So more
cycles repeat the search that fewer make, and go on from there.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hyperloss._core.masks import Mask
from hyperloss._core.numerics import at_least_float32
from hyperloss.pruning._checkpoint import State
from hyperloss.pruning._gradual import Training, front_loaded
from hyperloss.pruning._learners import Learners
from hyperloss.pruning._problem import Problem, check_finite
from hyperloss.pruning._scores import Scores
from hyperloss.pruning._sparsities import with_density

_CYCLE_STEPS = 50  # In each round of a cycle.
_CYCLE_ROUNDS = 10
_GROWTH = 2  # A cycle starts at this multiple of the goal's density.
_FLIPPED = 0.1  # The factor on the score of a weight that has changed its sign.
_PROPOSAL_BATCHES = 8  # The gradients of this many batches pick the entries to regrow.
_JUDGING_BATCHES = 16  # Candidates are compared by their loss on the loader's first batches.


class Search(Training):
    """The descent has one row for each sparsity. In a cycle, each has a population.

    Every row carries its population's best mask so far, so that rows can be copied as they are.
    """

    steps_per_round = 75

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.cycle_rounds = min(_CYCLE_ROUNDS, problem.rounds)
        self.rounds = problem.rounds + problem.cycles * self.cycle_rounds
        self.extra = {"best masks": {}, "best weights": {}, "best": {}}
        # Conjugated, so that the real part of a product with one says how far the two agree.
        self.signs = {name: problem.scorer.weights[name].sgn().conj() for name in self.masks}
        problem.stream.remember(_JUDGING_BATCHES)

    def advance(self, done: int) -> None:
        if done <= self.problem.rounds:
            self.learners.train(self.steps)
            self.remask(self.prune(self._scores(), front_loaded(done / self.problem.rounds)))
        else:
            self._advance_cycle(*divmod(done - self.problem.rounds - 1, self.cycle_rounds))

    def result(self) -> Mask:
        return self.problem.ranks.gather(self.extra["best masks"] or self.masks, self.count)

    def load(self, state: State) -> int:
        if state.done > self.rounds:
            raise ValueError(
                f"The checkpoint is from a search with more than {self.problem.cycles} cycles. "
                "Pass as many or more, or give another checkpoint_path."
            )
        self.count = state.total
        if state.version == 1:
            return self._load_version_1(state)
        return super().load(state)

    def _advance_cycle(self, cycle: int, done: int) -> None:
        if not done:
            if not cycle:
                self._judge()  # The mask of the descent is the one to beat.
            self._regrow()
        total = self.cycle_rounds * _CYCLE_STEPS
        # The rate falls within a cycle: new weights have far to go, and choices need settled ones.
        self.learners.train(_CYCLE_STEPS, lambda step: 1.5 - (done * _CYCLE_STEPS + step) / total)
        progress = front_loaded((done + 1) / self.cycle_rounds)

        def narrowed(density: float) -> float:
            return density**progress * _widened(density) ** (1 - progress)

        goals = self.goals if progress == 1 else [with_density(s, narrowed) for s in self.goals]
        # A candidate that has diverged goes on with arbitrary masks, and then loses its trial.
        scores = {name: score.nan_to_num(0, 0, 0) for name, score in self._scores().items()}
        self.remask(self.problem.choose(scores, self.masks, goals))
        if progress == 1:
            self._judge()

    def _scores(self) -> Mask:
        """A weight's size, times a factor if its sign has changed."""
        scores = {}
        for name, weight in self.learners.weights.items():
            flipped = (at_least_float32(weight) * self.signs[name]).real.clamp_(max=0)
            scores[name] = flipped.mul_(1 - _FLIPPED).add_(weight.abs())
        return scores

    def _regrow(self) -> None:
        problem = self.problem
        proposals = self._proposals()
        if problem.population > 1:
            parents = [k for k in range(self.count) for _ in range(problem.population)]
            proposals = self._select(parents, {"proposals": proposals})["proposals"]
            proposals = self._varied(proposals)
        scores = {n: proposals[n].masked_fill(kept, torch.inf) for n, kept in self.masks.items()}
        goals = [with_density(goal, _widened) for goal in self.goals]
        self.remask(problem.choose(scores, problem.allowed, goals))

    def _proposals(self) -> Mask:
        """How fast the loss falls as each entry grows towards its starting value."""
        total = self.learners.gradients(self.problem.steps)
        for _ in range(_PROPOSAL_BATCHES - 1):
            for name, gradient in self.learners.gradients(self.problem.steps).items():
                total[name] += gradient
        proposals = {}
        for name, gradient in total.items():
            sign = self.signs[name]
            gain = torch.where(sign == 0, gradient.abs(), -(gradient * sign).real).relu()
            proposals[name] = gain.nan_to_num(0, 0, 0)
        return proposals

    def _varied(self, proposals: Mask) -> Mask:
        """The first candidate of a population gets all proposals, and each other a random half."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        for row, k in enumerate(range(self.count)[self.rows]):
            if k % self.problem.population:
                generator = torch.Generator().manual_seed(seed + k)
                for value in proposals.values():
                    noise = torch.rand(value.shape[1:], generator=generator, device="cpu")
                    value[row] *= (noise < 0.5).to(value.device)
        return proposals

    def _judge(self) -> None:
        """Train briefly, go on with each population's best, and save it if none was better yet."""
        steps = self.problem.trial_steps
        self.learners.train(steps, lambda step: 0.5 * (1 - step / steps))
        losses = self._keep_winners()
        best = self.extra["best"].get("losses")
        if best is None:
            check_finite({"the loss": losses})
            is_record = torch.ones_like(losses, dtype=torch.bool)
        else:
            is_record = losses.isfinite() & (losses < best)
        now = {"best masks": self.masks, "best weights": self.learners.state.weights}
        for kind, table in (now | {"best": {"losses": losses}}).items():
            self.extra[kind] = _where(is_record, table, self.extra[kind] or table)
        if not (finite := losses.isfinite()).all():
            tables = self.learners.tables() | self.extra
            for kind in ("masks", "weights"):
                tables[kind] = _where(finite, tables[kind], tables[f"best {kind}"])
            for kind in ("slots", "buffers"):
                tables[kind] = {name: t.nan_to_num(0, 0, 0) for name, t in tables[kind].items()}
            super().load(State(0, tables | {"held": tables["masks"]}, self.learners.counters()))

    def _keep_winners(self) -> Tensor:
        """Cut each population down to its candidate of lowest loss, and give those losses."""
        problem = self.problem
        losses = self.learners.losses(problem.stream.remembered())
        if (size := self.count // len(problem.sparsities)) == 1:
            return losses
        everyone = problem.ranks.gather({"losses": losses}, self.count)["losses"].cpu()
        groups = enumerate(everyone.split(size))
        winners = [i * size + int(Scores(group, None).ranking[0]) for i, group in groups]
        return self._select(winners, {"trial": {"losses": losses}})["trial"]["losses"]

    def _select(self, indices: Sequence[int], others: dict[str, Mask]) -> dict[str, Mask]:
        """Make row k a copy of row `indices[k]`. Returns the `others` tables, treated alike."""
        ranks, before = self.problem.ranks, self.count
        self.count = len(indices)
        wanted = sorted(set(indices))
        own = [wanted.index(k) for k in indices[self.rows]]
        tables = {
            kind: {name: t[own] for name, t in ranks.fetch(table, before, wanted).items()}
            for kind, table in (self.learners.tables() | self.extra | others).items()
        }
        super().load(State(0, tables, self.learners.counters()))
        return tables

    def _load_version_1(self, state: State) -> int:
        """It held a population for each sparsity, at density ** (done / rounds)."""
        problem, tables = self.problem, state.candidates
        if state.done == problem.rounds:
            winners = state.common["winners"].tolist()
            masks = problem.ranks.fetch(tables["masks"], self.count, winners)
            self.count = len(winners)
            self.extra["best masks"] = {name: mask[self.rows] for name, mask in masks.items()}
            return self.rounds
        self.learners = Learners.of(problem, tables, {}, self.optimizer)
        self.masks = self.learners.masks
        self._keep_winners()
        # The round of the descent that has come as far.
        return int(problem.rounds * (1 - math.sqrt(1 - state.done / problem.rounds)))


def _widened(density: float) -> float:
    """The density at which a cycle starts, if it ends at `density`."""
    return min(_GROWTH * density, (1 + density) / 2)


def _where(chosen: Tensor, a: Mask, b: Mask) -> Mask:
    """The `chosen` rows of `a`, and the others of `b`."""
    return {
        name: torch.where(chosen.to(t.device).view(-1, *[1] * (t.ndim - 1)), t, b[name])
        for name, t in a.items()
    }
