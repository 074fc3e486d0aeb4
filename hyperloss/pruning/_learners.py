"""Copies of the module in training, under masks that change between rounds."""

import json
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyperloss._core.masks import Mask
from hyperloss._core.numerics import at_least_float32
from hyperloss._engine import Seed
from hyperloss._training import hyperparameters
from hyperloss._training.batches import Batch
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.state import GATE, State
from hyperloss.pruning._problem import Problem

# The learning rate rises over so many steps. At its full size from the start, the dense network's
# first steps can kill units that the mask would have needed.
_WARMUP_STEPS = 100


class Learners:
    """Copies of the module's weights, each trained under one row of the `[rows, ...]` masks.

    Between runs of steps, their state is dense. During one, a sparse weight is a list of the
    entries that are `held`. Those change only when the masks outgrow them or fall to half of them,
    because the engine records the step anew for lists of other lengths.
    """

    def __init__(self, problem: Problem, masks: Mask, optimizer: Optimizers) -> None:
        self._problem, self.optimizer = problem, optimizer
        self.masks = self._held = masks
        with torch.no_grad():
            self._run = problem.scorer.train(masks, optimizer)
        self._positions = self._run.state.positions()
        self.state = self._run.dense_state()

    @property
    def weights(self) -> Mask:
        """The weights that have a mask. They are zero where it prunes."""
        return {name: self.state.weights[name] for name in self.masks}

    @torch.no_grad()
    def train(
        self,
        steps: int,
        rate: Callable[[int], float] = lambda step: 1.0,
        observe: Callable[[Mask, Mask], None] | None = None,
    ) -> None:
        """Take `steps` steps.

        Args:
            rate: For each of them, from 0, a factor on the learning rate.
            observe: Gets each step's weights and their gradients, those of pruned entries too.
        """
        run = self._run
        run.restart_from_dense(self.state, positions={} if observe else self._positions)
        for step, batch in enumerate(self._problem.stream.read(steps)):
            factor = rate(step) * min((run.steps + 1) / _WARMUP_STEPS, 1)
            run.optimizer = hyperparameters.at_step(self.optimizer, run.steps, factor)
            run.step(batch, Seed(), observe=observe)
        self.state = run.dense_state()

    @torch.no_grad()
    def losses(self, batches: Sequence[Batch]) -> Tensor:
        """The mean over `batches`, with the same random draws in every call."""
        self._run.restart_from_dense(self.state, positions={})
        losses = [self._run.losses(batch, Seed(i)) for i, batch in enumerate(batches)]
        return torch.stack(losses).mean(0)

    def gradients(self, lookahead: int = 0) -> Mask:
        """The gradient of the loss after `lookahead` more steps, in pruned entries too."""
        problem = self._problem
        # The derivative in a mask is the weight times that in the weight.
        factors = {name: weight + (weight == 0) for name, weight in self.weights.items()}
        live = {name: weight != 0 for name, weight in self.weights.items()}
        sets = self.state.weights | self.state.buffers | factors
        batches = problem.stream.take(lookahead + 1)
        optimizer = hyperparameters.at_step(self.optimizer, self._run.steps)
        found = problem.scorer.score(live, batches, optimizer, sets).gradients
        assert found is not None
        return {name: at_least_float32(found[name]) / factors[name].conj() for name in live}

    def remask(self, masks: Mask, returning: Mask | None = None) -> None:
        """Go on under other masks.

        An entry that returns starts at its value in `returning`, or else at zero, which leaves the
        outputs as they are. A frozen weight cannot grow from there, and gets its own value back.
        """
        scorer, state = self._problem.scorer, self.state
        values = {name: scorer.weights[name] for name in scorer.fixed} | (returning or {})
        weights, slots = dict(state.weights), dict(state.slots)
        for name, mask in masks.items():
            if name in values:
                weights[name] = torch.where(self.masks[name], weights[name], values[name])
            gate = slots[name, GATE] = mask.to(weights[name].dtype)
            weights[name] = weights[name] * gate
            for key, slot in state.slots.items():
                if key[0] == name and key[1] != GATE and slot.shape == mask.shape:
                    slots[key] = slot * gate.to(slot.dtype)
        self.state, self.masks = state._replace(weights=weights, slots=slots), masks
        outgrown = any((mask & ~self._held[name]).any() for name, mask in masks.items())
        if outgrown or 2 * _size(masks) <= _size(self._held):
            self._hold(masks)

    def tables(self) -> dict[str, Mask]:
        """All that differs between the learners, as tables of `[rows, ...]` tensors."""
        slots = {json.dumps(key): t for key, t in self.state.slots.items() if key[1] != GATE}
        tables = {"masks": self.masks, "held": self._held, "weights": self.state.weights}
        return tables | {"slots": slots, "buffers": self.state.buffers}

    def counters(self) -> dict[str, Tensor]:
        """The steps that have been taken: in all, and for each weight."""
        counts = {f"steps of {name}": count for name, count in self.state.steps.items()}
        counts["steps"] = self._run.steps
        return {key: torch.tensor(count, device="cpu") for key, count in counts.items()}

    @classmethod
    def of(
        cls, problem: Problem, tables: dict[str, Mask], counters: Mask, optimizer: Optimizers
    ) -> "Learners":
        """From `tables` and `counters`. Only the masks and the weights are needed."""
        masks = {name: tables["masks"][name] for name in problem.allowed}
        learners = cls(problem, masks, optimizer)
        saved = {tuple(json.loads(key)): t for key, t in tables.get("slots", {}).items()}
        weights = {name: tables["weights"][name] for name in learners.state.weights}
        steps = {n: int(counters[key]) for n in weights if (key := f"steps of {n}") in counters}
        learners.state = State(weights, dict(saved), tables.get("buffers", {}), {}, steps)
        learners._run.steps = int(counters.get("steps", 0))
        learners.remask(masks)
        learners._hold(tables.get("held", masks))
        return learners

    def _hold(self, entries: Mask) -> None:
        self._held, self._positions = entries, self._run.positions_for(entries)


def _size(masks: Mask) -> int:
    return sum(int(mask.count_nonzero()) for mask in masks.values())
