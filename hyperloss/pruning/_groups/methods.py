"""The methods that choose among groups. Each gives the members that stay, and any gates."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperloss._training.batches import Batch, Stream
from hyperloss.optim import Optimizer
from hyperloss.pruning._groups import criteria
from hyperloss.pruning._groups.budget import Budget
from hyperloss.pruning._groups.gates import Gates
from hyperloss.pruning._problem import check_finite

Choice = tuple[Tensor, Tensor | None]

_FISHER_BATCHES = 64  # In all rounds together, at an effort of 1.
_DESCENT_BATCHES = 2  # In each round.
_FINAL_STEPS = 32
_FISHER_DECAY = 0.8  # For each batch.
_STAGES = 3
_TILT = 0.7


@dataclass(frozen=True)
class Job:
    """The arguments of `find_mask`, checked, and with the method's defaults filled in."""

    budget: Budget
    gates: Gates
    stream: Stream
    optimizer: Optimizer
    rounds: int
    effort: float
    population: int
    trial_steps: int
    bar: Any

    def everything(self) -> Tensor:
        return torch.ones(self.budget.catalogue.size, dtype=torch.bool)

    def on_the_way(self, goal: float, done: float) -> float:
        """The cost after so many rounds. Each removes the same share of what is left."""
        dense = self.budget.cost.dense
        return goal if done >= self.rounds else dense * (goal / dense) ** (done / self.rounds)

    def batches(self, count: float) -> list[Batch]:
        with torch.device(self.stream.device):
            return self.stream.take(math.ceil(self.effort * count))


def by_magnitude(job: Job, goal: float) -> Choice:
    """The cost of a member plays no part in its rank."""
    budget, keep = job.budget, job.everything()
    scores, groups = criteria.magnitudes(budget.catalogue), budget.catalogue.group_of[:-1]
    slopes = budget.cost.slopes(budget.counts(keep))
    job.bar.update(job.rounds)
    return budget.choose(scores * slopes[groups], keep, goal), None


def by_fisher(job: Job, goal: float) -> Choice:
    gates, keep = job.gates, job.everything()
    for done in range(1, job.rounds + 1):
        gates.focus(keep)
        values = gates.flags(keep).to(torch.get_default_dtype())
        batches = job.batches(_FISHER_BATCHES / job.rounds)
        gradients = (gates.example_gradients(values, batch) for batch in batches)
        scores = torch.stack([criteria.fisher(gates, values, g) for g in gradients]).mean(0)
        check_finite({"the gates": scores})
        keep = job.budget.choose(scores, keep, job.on_the_way(goal, done))
        job.bar.update()
    return keep, None


class _Search:
    """Trains the gates as it prunes, so that the units which stay make up for those that go."""

    def __init__(self, job: Job) -> None:
        self.job, self.gates, self.keep = job, job.gates, job.everything()
        self.values = torch.ones(len(job.gates.members))
        self.scores = torch.zeros(len(self.keep))
        self.tilts = torch.zeros(len(job.budget.catalogue.sizes))
        self.state: dict[str, Tensor] = {}
        self.steps = 0

    def run(self, goal: float) -> Choice:
        job = self.job
        stages = _STAGES if job.population > 1 else 0
        ends = [job.rounds - job.rounds * stage // (2 * stages) for stage in range(stages)]
        done = 0
        while done < job.rounds:
            self.train(job.batches(_DESCENT_BATCHES))
            end = next((end for end in ends if done < end <= done + _SPAN), None)
            target = job.on_the_way(goal, end or done + 1)
            if end:
                self.try_candidates(target)
            else:
                self.keep = self.propose(self.tilts, target)
            job.bar.update((end or done + 1) - done)
            done = end or done + 1
        self.train(job.batches(_FINAL_STEPS), settle=True)
        return self.keep, self.values

    def train(self, batches: list[Batch], settle: bool = False) -> None:
        gates, flags = self.gates, self.gates.flags(self.keep)
        gates.focus(self.keep)
        for number, batch in enumerate(batches):
            values = self.values * flags
            gradients = gates.example_gradients(values, batch)
            self.scores.lerp_(criteria.fisher(gates, values, gradients), 1 - _FISHER_DECAY)
            check_finite({"the gates": self.scores})
            self.steps += 1
            rate = 1 - number / len(batches) if settle else 1
            self.values = self.values.lerp(
                self.stepped(self.values, gradients.mean(0), self.state, self.steps), rate
            )

    def stepped(
        self, values: Tensor, gradient: Tensor, state: dict[str, Tensor], step: int
    ) -> Tensor:
        is_pruned = self.gates.members < len(self.keep)  # The others' gates stay at 1.
        return self.job.optimizer.update(values, gradient, state, step).where(is_pruned, 1)

    def propose(self, tilts: Tensor, target: float) -> Tensor:
        groups = self.job.budget.catalogue.group_of[:-1]
        return self.job.budget.choose(self.scores * tilts.exp()[groups], self.keep, target)

    def try_candidates(self, target: float) -> None:
        job, gates = self.job, self.gates
        noise = _TILT * torch.randn(job.population // 2, len(self.tilts))
        tilts = (
            self.tilts + torch.cat([torch.zeros_like(noise[:1]), noise, -noise])[: job.population]
        )
        keeps = torch.stack([self.propose(own, target) for own in tilts])
        gates.focus(keeps.any(0))
        flags, values = gates.flags(keeps), self.values.repeat(len(keeps), 1)
        state = {key: value.repeat(len(keeps), 1) for key, value in self.state.items()}
        history = []
        for batch in job.batches(job.trial_steps):
            losses, gradients = gates.gradients(values * flags, batch)
            self.steps += 1
            values = self.stepped(values, gradients * flags, state, self.steps)
            history.append(losses)
        losses = torch.stack(history[len(history) // 4 :]).mean(0)
        best = int(losses.nan_to_num(torch.inf).argmin())
        self.keep, self.values, self.tilts = keeps[best], values[best], tilts[best]
        self.state = {key: value[best] for key, value in state.items()}


_SPAN = 3


def by_search(job: Job, goal: float) -> Choice:
    return _Search(job).run(goal)
