"""The published methods that train the network while they prune it."""

import math

import torch

from hyperloss._core.masks import Mask
from hyperloss._core.numerics import at_least_float32
from hyperloss.pruning._checkpoint import State
from hyperloss.pruning._learners import Learners
from hyperloss.pruning._problem import Method, Problem


def front_loaded(progress: float) -> float:
    """Prune fast at first, when most weights are redundant, and slowly at the end."""
    return 1 - (1 - progress) ** 2


class Training(Method):
    """A method with `learners`, and with `extra` tables of its own that go from round to round."""

    steps_per_round: int  # At an effort of 1.

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.learners = Learners(problem, self.masks, self.optimizer)
        self.extra: dict[str, Mask] = {}

    @property
    def steps(self) -> int:
        return math.ceil(self.problem.effort * self.steps_per_round)

    def remask(self, masks: Mask, returning: Mask | None = None) -> None:
        self.learners.remask(masks, returning)
        self.masks = masks

    def state(self, done: int) -> State:
        return State(done, self.learners.tables() | self.extra, self.learners.counters())

    def load(self, state: State) -> int:
        tables = state.candidates
        self.learners = Learners.of(self.problem, tables, state.common, self.optimizer)
        self.extra = {kind: tables.get(kind, {}) for kind in self.extra}
        self.masks = self.learners.masks
        return state.done


class GradualMagnitude(Training):
    """Prunes the smallest weights of one network as it trains (Zhu and Gupta 2017)."""

    steps_per_round = 40

    def advance(self, done: int) -> None:
        self.learners.train(self.steps)
        scores = {name: weight.abs() for name, weight in self.learners.weights.items()}
        self.remask(self.prune(scores, front_loaded(done / self.rounds)))


class IterativeMagnitude(GradualMagnitude):
    """Trains, prunes the smallest weights, and rewinds the others (Frankle and Carbin 2019)."""

    steps_per_round = 400

    def remask(self, masks: Mask, returning: Mask | None = None) -> None:
        self.masks = masks
        self.learners = Learners(self.problem, self.masks, self.optimizer)


class Movement(Training):
    """Learns the mask along with the weights (Sanh, Wolf and Rush 2020).

    Each weight has a score, which descends the straight-through gradient of the loss in the mask.
    A pruned weight keeps its value, and returns if its score rises again.
    """

    steps_per_round = 10
    decay = 0.99  # Of the mean square that scales the scores' steps, as in RMSprop.

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        weights = self.learners.weights
        for kind in ("scores", "squares"):
            self.extra[kind] = {n: torch.zeros_like(at_least_float32(weights[n])) for n in weights}
        self.extra["latent"] = weights

    def advance(self, done: int) -> None:
        scores, squares, latent = (self.extra[kind] for kind in ("scores", "squares", "latent"))
        pruned = {name: weight * ~self.masks[name] for name, weight in latent.items()}

        def observe(weights: Mask, gradients: Mask) -> None:
            for name in scores.keys() & gradients.keys():
                gradient = at_least_float32(weights[name] + pruned[name]).mul_(gradients[name])
                squares[name].mul_(self.decay).addcmul_(gradient, gradient, value=1 - self.decay)
                scores[name].addcdiv_(gradient, squares[name].sqrt().add_(1e-8), value=-1)

        self.learners.train(self.steps, observe=observe)
        latent = {name: weight + pruned[name] for name, weight in self.learners.weights.items()}
        self.extra["latent"] = latent
        self.remask(self.prune(scores, front_loaded(done / self.rounds), regrow=True), latent)
