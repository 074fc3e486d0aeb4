"""A Trainer's plain steps, once each is just like the last: check the guards, and launch.

The state is then one flat dict of tensors that only these steps hold, so that they can overwrite
it. Anything else that is asked of the Trainer first turns it back into a run.
"""

from operator import attrgetter
from typing import Any

import torch

from hyperloss import _torch
from hyperloss._core.in_place import InPlace
from hyperloss._engine import GuardedPlan, Seed, Tensors, policy
from hyperloss._training import hyperparameters
from hyperloss._training.advancing import LaterRules, updated_state
from hyperloss._training.batches import Batch
from hyperloss._training.run import Run
from hyperloss._training.state import POSITIONS


class SteadySteps:
    """Steps that follow those of `run`, by the `plan` of its last."""

    def __init__(self, run: Run, plan: GuardedPlan) -> None:
        assert plan.update is not None and plan.update.rule is not None
        state, rule = run.state, plan.update.rule
        self._run, self._settings = run, _torch.SettingsGuard()
        self._tensors = state.weights | state.buffers | state.slots
        self._sets = [*state.weights, *state.buffers, *((n, POSITIONS) for n in state.positions())]
        # Nothing may hold the state from before the last step.
        now = {key: state.slots.get(key, tensor) for key, tensor in rule.tensors.items()}
        rule = rule._replace(tensors=now, in_place=None)
        self._plan = plan._replace(update=plan.update._replace(rule=rule))
        self._rules = LaterRules(
            state, run.next_step((), {}, Seed(0), scheduled=False), rule, first=0
        )
        self._has_schedule = hyperparameters.has_schedule(run.optimizer)
        self._slots = now.keys() & state.slots.keys()
        self._device = next(iter(state.weights.values())).device
        self._window = run.window if torch.is_grad_enabled() else None
        # The steps so far, the tensors that they have given, and the step that is under way. One
        # assignment changes all three, so that no interrupt falls between them.
        self._progress: tuple[int, Tensors, InPlace | None] = 0, {}, None

    def step(self, batch: Batch, keywords: dict[str, Any], seed: Seed) -> tuple[Any] | None:
        """What the loss function gave, or None if this step needs the run."""
        run, window, (count, updated, unfinished) = self._run, self._window, self._progress
        if unfinished is not None or not self._settings.hold() or policy.is_capturing(self._device):
            return None
        optimizer, seed = run.optimizer, run.roster.seed(run.steps + count, seed)
        if self._has_schedule:
            optimizer = hyperparameters.at_step(optimizer, run.roster.steps(run.steps + count))
        if (rule := self._rules.rule(optimizer, count)) is None:
            return None
        if window is not None and any(map(attrgetter("requires_grad"), rule.tensors.values())):
            return None
        tensors, in_place = self._tensors | updated, InPlace(run.overwritable)
        rule.tensors.update(zip(self._slots, map(tensors.get, self._slots), strict=True))  # type: ignore[arg-type]
        sets, module = [*map(tensors.__getitem__, self._sets)], run.evaluator.module
        self._progress = count, updated, in_place
        outcome = self._plan.run(sets, module, run.loss_fn, batch, keywords, seed, rule, in_place)
        if outcome is None:
            return None
        stepped, buffers = outcome
        self._progress = count + 1, stepped.updated | buffers, None
        in_place.close()
        if window is None:
            return (stepped.result,)
        return (window.guarded_result(stepped.result, stepped.differentiable, count),)

    def count(self) -> int:
        return self._completed()[0]

    def finished(self) -> Run:
        """A copy of the run, after these steps."""
        (count, updated), run = self._completed(), self._run.fork()
        buffers = {name: updated.get(name, t) for name, t in run.state.buffers.items()}
        updated = {key: tensor for key, tensor in updated.items() if key not in buffers}
        run.state = updated_state(run.state._replace(buffers=buffers), updated, count)
        run.steps += count
        return run

    def _completed(self) -> tuple[int, Tensors]:
        """A step that was interrupted counts if it has overwritten the state."""
        count, updated, unfinished = self._progress
        if unfinished is not None and (outcome := unfinished.outcome()):
            return count + 1, outcome.result.updated | outcome.buffers
        return count, updated
