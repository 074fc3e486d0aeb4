"""A population search for masks.

The candidates follow the sparsity schedule together, and each trains its own weights along the way.
In each round, meta-gradients at those weights propose a candidate's next mask. So the mask keeps
what matters to a partly trained network, and pruned weights may return. Candidates differ in how
they weigh the layers against each other, and large weights against small ones.

The mask is meant for the module's starting weights, so candidates are compared by a longer training
run from those weights, without meta-gradients. The worse half is then replaced by mutated copies of
the better half.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hyperloss._core.masks import Mask
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._training.unrolling import Unrolling
from hyperloss.pruning._problem import Method, Problem
from hyperloss.pruning._scores import Scores

_TRAINING_STEPS = 10  # In each round.
_DECAY = 0.8  # The decay of the moving average of saliency, which is noisy over a few batches.
_SELECTIONS = (0.7, 0.85)  # As fractions of the rounds. The last round picks the winner.
_JUDGING_BATCHES = 8
_SPREAD = 0.3  # The standard deviation of the candidates' preferences, on a log scale.


def search(
    problem: Problem, sparsities: Sequence[float], population: int, trial_steps: int
) -> Mask:
    """The best mask found for each sparsity, as name -> `[len(sparsities), ...]`."""
    method = _Search(problem, len(sparsities), population, trial_steps)
    goals = [sparsity for sparsity in sparsities for _ in range(population)]
    with torch.no_grad():
        masks = problem.prune(goals, method)
    return problem.ranks.fetch(masks, len(goals), method.common["winners"].tolist())


class _Search(Method):
    """`groups` populations, one for each sparsity, concatenated along K.

    Each rank trains its own candidates. Ranks exchange only the losses and the winners' state.
    """

    def __init__(self, problem: Problem, groups: int, population: int, trial_steps: int) -> None:
        super().__init__(regrow=True)
        self.problem = problem
        self.population = population
        self.trial_steps = trial_steps
        self.count = groups * population
        self.rows = problem.ranks.rows(self.count)
        local_count, start = self.rows.stop - self.rows.start, problem.scorer.weights
        weights = {
            name: weight.expand(local_count, *weight.shape) for name, weight in start.items()
        }
        self.candidates = {"weights": weights, "saliency": {}}
        # For each candidate: a power of the weights' magnitude, then a log gain for each layer.
        preferences = _SPREAD * torch.randn(self.count, 1 + len(problem.allowed), device="cpu")
        preferences[::population] = 0
        winners = torch.arange(0, self.count, population, device="cpu")
        self.common = {"preferences": preferences, "winners": winners}

    def score(self, masks: Mask) -> Mask:
        problem = self.problem
        weights, means = self.candidates["weights"], self.candidates["saliency"]
        trained = self._train(masks, _TRAINING_STEPS, weights).sets()
        for name, mask in masks.items():
            # A pruned weight keeps its last value, with which it competes to return.
            trained[name] = torch.where(mask, trained[name], weights[name])
        batches = problem.stream.take(problem.steps + 1)
        saliency = problem.scorer.score(masks, batches, problem.optimizer, trained).saliency
        assert saliency is not None

        total = sum(value.flatten(1).sum(1) for value in saliency.values())
        assert isinstance(total, Tensor)
        # A candidate that has diverged keeps its previous weights and saliency.
        finite = total.isfinite()
        if not problem.ranks.anywhere("a round of the search", [bool(finite.any())])[0]:
            return saliency  # `Problem.prune` raises on non-finite scores.
        total = total.clamp(min=torch.finfo(total.dtype).tiny)
        for name, value in trained.items():
            weights[name] = _where(finite, value, weights.get(name, value))
        for name, value in saliency.items():
            before = means.get(name, value.new_zeros(()))
            share = value / _per_set(total, value)
            means[name] = _where(finite, _DECAY * before + (1 - _DECAY) * share, before)

        power, *gains = self.common["preferences"][self.rows].T
        return {
            name: value
            * _per_set(gain.exp(), value)
            * weights[name].abs() ** _per_set(power.abs(), value)
            for (name, value), gain in zip(means.items(), gains, strict=True)
        }

    def after_round(self, done: int, masks: Mask) -> Mask:
        rounds, size = self.problem.rounds, self.population
        due = done == rounds or done in [round(share * rounds) for share in _SELECTIONS]
        if not due or size == 1:
            return masks
        run = self._train(masks, self.trial_steps, None)
        batches = self.problem.stream.take(_JUDGING_BATCHES)
        losses = torch.stack([run.losses(batch, Seed()) for batch in batches]).mean(0)
        losses = self.problem.ranks.gather({"losses": losses}, self.count)["losses"].cpu()
        ranked = torch.stack([Scores(group, None).ranking for group in losses.split(size)])
        ranked += torch.arange(0, self.count, size, device="cpu")[:, None]
        self.common["winners"] = ranked[:, 0]
        if done == rounds:
            return masks

        better, worse = ranked[:, : size // 2].flatten(), ranked[:, -(size // 2) :].flatten()
        preferences = self.common["preferences"]
        preferences[worse] = preferences[better] + _SPREAD * torch.randn_like(preferences[worse])
        take_over = partial(self._take_over, better.tolist(), worse.tolist())
        self.candidates = {kind: take_over(table) for kind, table in self.candidates.items()}
        return take_over(masks)

    def _take_over(self, better: list[int], worse: list[int], local: Mask) -> Mask:
        """This rank's rows, with each `worse` candidate replaced by the matching `better` one."""
        fetched = self.problem.ranks.fetch(local, self.count, better)
        rows = range(self.count)[self.rows]
        order = [len(rows) + worse.index(k) if k in worse else i for i, k in enumerate(rows)]
        return {name: torch.cat([value, fetched[name]])[order] for name, value in local.items()}

    def _train(self, masks: Mask, steps: int, weights: Mask | None) -> Unrolling:
        run = self.problem.scorer.train(masks, self.problem.optimizer, weights)
        for _ in range(steps):
            run.step(self.problem.stream.take(1)[0], Seed())
        return run


def _per_set(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like).reshape(-1, *[1] * (like.ndim - 1))


def _where(chosen: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(_per_set(chosen, a).bool(), a, b)
