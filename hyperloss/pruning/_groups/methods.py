"""The methods that choose among groups. Each gives the members that stay, and any gates."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory, copy_module
from hyperloss._core.sets import resolve_names
from hyperloss._engine import LossFn
from hyperloss._io.progress import Part
from hyperloss._training.batches import Batch, Stream
from hyperloss.optim import Optimizer
from hyperloss.pruning._calls import device_of, examples_in, own_modes
from hyperloss.pruning._groups.budget import Budget
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.gates import Gates, mask_of
from hyperloss.pruning._groups.reconstruction import rank
from hyperloss.pruning._problem import check_finite
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.data import Data
from hyperloss.pruning._top_mask import check_shapes

Choice = tuple[Tensor, Tensor | None]

_FISHER_BATCHES = 64  # In all rounds together, at an effort of 1.
_DESCENT_BATCHES = 2  # In each round.
_FINAL_STEPS = 32  # The gates settle for this many steps after the last round.
_FISHER_DECAY = 0.8  # For each batch.
_TRIALS = 3  # How often the search compares a population of candidates.
_TRIAL_ROUNDS = 3  # A trial prunes as much as so many rounds, so that its candidates differ.
_TILT = 0.7  # The standard deviation of a candidate's change to each tilt.


@dataclass(frozen=True)
class Job:
    """The arguments of `find_mask`, checked, and with the method's defaults filled in."""

    budget: Budget
    gates: Gates
    stream: Stream
    loader: Any
    loss_fn: LossFn | None
    optimizer: Optimizer
    rounds: int
    effort: float
    population: int
    trial_steps: int
    bar: Any

    def everything(self) -> Tensor:
        return torch.ones(self.budget.catalogue.size, dtype=torch.bool, device="cpu")

    def on_the_way(self, goal: float, done: float) -> float:
        """The cost after so many rounds. Each removes the same share of what is left."""
        dense = self.budget.cost.dense
        return goal if done >= self.rounds else dense * (goal / dense) ** (done / self.rounds)

    def batches(self, count: float) -> Iterator[Batch]:
        return self.stream.read(math.ceil(self.effort * count))


def by_magnitude(job: Job, goal: float) -> Choice:
    """The cost of a member plays no part in its rank."""
    budget, keep = job.budget, job.everything()
    scores, groups = _magnitudes(budget.catalogue), budget.catalogue.group_of[:-1]
    slopes = budget.cost.slopes(budget.catalogue.counts(keep))
    job.bar.update(job.rounds)
    return budget.choose(scores * slopes[groups], keep, goal), None


def by_fisher(job: Job, goal: float) -> Choice:
    gates, keep = job.gates, job.everything()
    for done in range(1, job.rounds + 1):
        gates.focus(keep)
        values = gates.flags(keep).to(torch.get_default_dtype())
        batches = job.batches(_FISHER_BATCHES / job.rounds)
        scores = torch.zeros(len(keep), device="cpu")
        for batch in batches:
            scores += _fisher(gates, values, gates.example_gradients(values, batch))
        keep = job.budget.choose(scores, keep, job.on_the_way(goal, done))
        job.bar.update()
    return keep, None


def by_reconstruction(job: Job, goal: float) -> Choice:
    """Choose by the probed scores, as the first of `shrink`'s candidates does."""
    catalogue, share = job.budget.catalogue, 1 - goal / job.budget.cost.dense
    others = islice(examples_in(catalogue.module, job.loader, job.loss_fn), 1, None)
    examples = chain([catalogue.example], others)
    with own_modes(device_of(catalogue.module)):
        data = Data(catalogue.module, catalogue.units, examples, job.effort)
        ranking = rank(catalogue, Calibration(data), share, Part(job.bar, job.rounds / 2))
    scores = ranking.with_ties_broken(ranking.probed, keep := job.everything())
    return job.budget.choose(scores, keep, goal), None


def by_criterion(criterion: Callable[..., Any], job: Job, goal: float) -> Choice:
    """A member's score is the sum of the user's scores for its weights."""
    catalogue, keep = job.budget.catalogue, job.everything()
    slots, what = catalogue.slot_members(), "the result of `method`"
    for done in range(1, job.rounds + 1):
        inventory = Inventory(copy_module(catalogue.module))
        for name, kept in mask_of(catalogue, keep, None).items():
            inventory.parameters[name].mul_(kept)
        for parameter in inventory.parameters.values():
            parameter.requires_grad_(parameter.is_floating_point())
        named = resolve_names(criterion(inventory.root, job.loss_fn, job.loader), inventory, what)
        check_shapes(named, {name: inventory.tensors[name] for name in named}, what)
        totals = torch.zeros(2, catalogue.size + 1, dtype=torch.double, device="cpu")
        for slot in [slot for slot in slots if slot.name in named]:
            rows = named[slot.name].detach().movedim(slot.axis, 0).reshape(len(slots[slot]), -1)
            sums = rows.cpu().double().sum(1)
            totals.index_add_(1, slots[slot], torch.stack([sums, torch.ones_like(sums)]))
        if missing := catalogue.group_of[:-1][totals[1, :-1] == 0].unique().tolist():
            names = listing([catalogue.names[group] for group in missing])
            raise ValueError(
                f"`method` gave no scores for the units of {names}. "
                "Give some for any of their weights, or leave them with `select` or `exclude`."
            )
        keep = job.budget.choose(totals[0, :-1], keep, job.on_the_way(goal, done))
        job.bar.update()
    return keep, None


class _Search:
    """Trains the gates as it prunes, so that the units which stay make up for those that go.

    Scores say little about one group's worth beside another's. So in a few trials, several
    candidates each weigh the groups differently, and are judged by their loss as they recover.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.gates, self.keep = job, job.gates, job.everything()
        self.values = torch.ones(len(job.gates.members), device="cpu")
        self.scores = torch.zeros(len(self.keep), device="cpu")
        # For each group, the logarithm of a factor on its scores.
        self.tilts = torch.zeros(len(job.budget.catalogue.sizes), device="cpu")
        self.state: dict[str, Tensor] = {}
        self.steps = 0

    def run(self, goal: float) -> Choice:
        job, done = self.job, 0
        count = _TRIALS if job.population > 1 else 0
        ends = sorted(job.rounds - job.rounds * trial // (2 * count) for trial in range(count))
        while done < job.rounds:
            self._train(_DESCENT_BATCHES)
            end = next((end for end in ends if done < end <= done + _TRIAL_ROUNDS), None)
            if end is None:
                end = done + 1
                self.keep = self._proposal(self.tilts, job.on_the_way(goal, end))
            else:
                self._try_candidates(job.on_the_way(goal, end))
            job.bar.update(end - done)
            done = end
        self._train(_FINAL_STEPS, settle=True)
        check_finite({"the gates": self.values})
        return self.keep, self.values

    def _train(self, count: int, settle: bool = False) -> None:
        """With `settle`, the steps shrink to nothing."""
        gates, flags = self.gates, self.gates.flags(self.keep)
        gates.focus(self.keep)
        for number, batch in enumerate(self.job.batches(count)):
            values = self.values * flags
            gradients = gates.example_gradients(values, batch)
            self.scores.lerp_(_fisher(gates, values, gradients), 1 - _FISHER_DECAY)
            check_finite({"the gates": self.scores})
            stepped = self._stepped(self.values, gradients.mean(0), self.state)
            rate = 1 - settle * number / math.ceil(self.job.effort * count)
            self.values = self.values.lerp(stepped, rate)

    def _stepped(self, values: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        self.steps += 1
        new = self.job.optimizer.update(values, gradient, state, self.steps)
        return new.where(self.gates.members < len(self.keep), 1)  # Other units are left alone.

    def _proposal(self, tilts: Tensor, cost: float) -> Tensor:
        groups = self.job.budget.catalogue.group_of[:-1]
        return self.job.budget.choose(self.scores * tilts.exp()[groups], self.keep, cost)

    def _try_candidates(self, cost: float) -> None:
        """The first candidate keeps the present tilts. The best one's gates and tilts go on."""
        job, gates = self.job, self.gates
        noise = _TILT * torch.randn(job.population // 2, len(self.tilts), device="cpu")
        changes = torch.cat([torch.zeros_like(noise[:1]), noise, -noise])
        tilts = self.tilts + changes[: job.population]
        keeps = torch.stack([self._proposal(own, cost) for own in tilts])
        gates.focus(keeps.any(0))
        flags, values = gates.flags(keeps), self.values.repeat(len(keeps), 1)
        state = {key: t.expand(len(keeps), -1) if t.ndim else t for key, t in self.state.items()}
        history = []
        for batch in job.batches(job.trial_steps):
            losses, gradients = gates.gradients(values * flags, batch)
            values = self._stepped(values, gradients * flags, state)
            history.append(losses)
        losses = torch.stack(history[len(history) // 4 :]).mean(0)  # After the first shock.
        best = int(losses.nan_to_num(torch.inf).argmin())
        self.keep, self.values, self.tilts = keeps[best], values[best], tilts[best]
        self.state = {key: t[best] if t.ndim else t for key, t in state.items()}


def by_search(job: Job, goal: float) -> Choice:
    return _Search(job).run(goal)


def _magnitudes(catalogue: Catalogue) -> Tensor:
    """The sum of the squares of a member's weights, over the mean of those of its group."""
    total = torch.zeros(catalogue.size + 1, device="cpu")
    parameters = catalogue.units.inventory.parameters
    for slot, members in catalogue.slot_members().items():
        if (weight := parameters[slot.name]).ndim > 1:
            squares = weight.movedim(slot.axis, 0).flatten(1).float().square().sum(1)
            total.index_add_(0, members, squares.cpu().to(total.dtype))
    parts = total[:-1].split(catalogue.sizes)
    return torch.cat([part / part.mean() if part.any() else part for part in parts])


def _fisher(gates: Gates, values: Tensor, gradients: Tensor) -> Tensor:
    """For each member, the mean square of the gradient in a factor on all its gates.

    Args:
        gradients: In the gates, at these `values`, with a row for each example.
    """
    by_member = gradients.new_zeros(len(gradients), gates.catalogue.size + 1)
    return by_member.index_add_(1, gates.members, gradients * values)[:, :-1].square().mean(0)
