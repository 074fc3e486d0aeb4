"""A Trainer's run, which stays consistent wherever an error or Ctrl-C arrives.

Each change is made to a copy, which then takes the run's place in one assignment. The exception is
a step in place. If that is interrupted, it is finished before the run is next used.
"""

from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.factors import weight_of
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.operations import tensors_in
from hyperloss._engine import Seed, for_sets, outputs, sharding
from hyperloss._training import active, shared
from hyperloss._training.batches import Batch
from hyperloss._training.run import Run
from hyperloss._training.starting import check_same_parts
from hyperloss._training.state import copy_of
from hyperloss._training.steady import SteadySteps


class _ActiveMembers(NamedTuple):
    """The members that have been stepping without the others."""

    current: "CurrentRun"
    indices: Tensor
    picked: active.Picked


class CurrentRun:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._stepping: Run | None = None  # The copy that is taking a step.
        # These two hold steps that have been taken since `_run`, and that `get` merges into it.
        self.steady: SteadySteps | None = None
        self._active: _ActiveMembers | None = None

    def get(self) -> Run:
        if self._active is not None:
            self.set(active.merged(self._run, self._active.current.get()))
        if self.steady is not None:
            self.set(self.steady.finished())
        if (other := self._stepping) is not None:
            self.set(other if other.has_finished(self._run.steps + 1) else self._run)
        return self._run

    def peek(self) -> Run:
        """The run, for its options only. Its state and its step count may be behind."""
        return self._run

    def steps(self) -> int:
        if self._active is not None:
            return self._active.current.steps()
        return self.get().steps if self.steady is None else self._run.steps + self.steady.count()

    def set(self, run: Run) -> None:
        # No interrupt falls between these.
        vars(self).update(_run=run, _stepping=None, steady=None, _active=None)

    def guarded(self) -> Run:
        """The run, with a state that may be given out or computed with."""
        run = self.get()
        run.guard()
        return run

    def step(self, batch: Batch, keywords: dict[str, Any], seed: Seed, given_out: Set[int]) -> Any:
        """Take a step. `given_out` has the `memory_key` of each tensor that the user may hold."""
        if self._run.options.shared is None:
            return self._step(batch, keywords, seed, given_out)
        with torch.no_grad(), uninterrupted():  # The two optimisers step together or not at all.
            return self._step(batch, keywords, seed, given_out)

    def step_some(
        self,
        rows: list[int],
        batch: Batch,
        keywords: dict[str, Any],
        seed: Seed,
        given_out: Set[int],
    ) -> Any:
        """As `step`, for the members at `rows`."""
        count, known = self._run.members.total, self._active
        if not (
            known and known.current.peek().numbering == rows and known.picked.are_current(self._run)
        ):
            run = self.get()
            _take_back(run, given_out)
            if not rows:
                result = active.blank_result(run, batch, keywords)
                self.set(active.after_idle_steps(run.fork(), 1, rows))
                return result
            part, indices = CurrentRun(active.part_of(run, rows)), torch.tensor(rows, device="cpu")
            known = self._active = _ActiveMembers(part, indices, active.Picked(run))
        part, indices, _ = known
        batch, keywords = for_sets(batch, keywords, indices, count)
        outcome = part.steady and part.steady.step(batch, keywords, seed)
        result = outcome[0] if outcome else part.step(batch, keywords, seed, set())
        return active.with_blanks(result, indices, count)

    def _step(self, batch: Batch, keywords: dict[str, Any], seed: Seed, given_out: Set[int]) -> Any:
        before = self.get()
        run = before.fork()
        if run.members.rows is not None:
            return self._step_on_all_ranks(run, batch, keywords)
        self._stepping = run
        taken = run.step(batch, seed, keywords, wants_losses=True)
        self.set(run)
        _take_back(run, given_out)
        has_same_buffers = run.state.buffers.keys() == before.state.buffers.keys()
        if (optimizer := run.options.shared) is not None:
            shared.step(optimizer, shared.mean_gradients(optimizer, *taken.shared, run.members))
        elif taken.plan is not None and taken.is_fused and has_same_buffers:
            self.steady = SteadySteps(run, taken.plan)
        return taken.result

    def _step_on_all_ranks(self, run: Run, batch: Batch, keywords: dict[str, Any]) -> Any:
        """Only the results, and any shared gradients, are sent. The members stay on their ranks."""
        members, optimizer, whole = run.members, run.options.shared, None
        run.overwritable = set()  # An error on any rank must be able to undo the step on all.
        try:
            with members.ranks.together():
                taken = run.step(batch, Seed(), keywords, wants_losses=True)
                local = outputs.as_tile(taken.result, 1)
                sharding.check_alike(local, members.ranks)
                if optimizer is not None:
                    gradients = shared.mean_gradients(optimizer, *taken.shared, members)
                whole = members.gather(dict(enumerate(tensors_in(local.leaves))))
            self.set(run)
        except KeyboardInterrupt:
            if whole is not None:  # It came too late to stop the other ranks.
                self.set(run)
            raise
        if optimizer is not None:
            shared.step(optimizer, gradients)
        return outputs.with_tensors(local, whole.values(), members.total)

    def assigned(self, sets: dict[str, Tensor]) -> Run:
        """A copy of the run, with some or all of its sets replaced by these checked ones."""
        run = self.guarded().fork()
        parts, bases = run.in_parts(sets)
        for tensor in sets.values():
            if len(tensor) != run.members.total:
                raise ValueError(
                    f"There are {len(tensor)} sets, but {run.members.total} members. "
                    "Use `select` to change K."
                )
        check_same_parts(
            parts, {k: t for k, t in run.state.weights.items() if weight_of(k) in sets}
        )
        local = {key: copy_of(tensor) for key, tensor in run.members.scatter(parts).items()}
        is_partial = not run.evaluator.layout.shapes.keys() <= sets.keys()
        with torch.set_grad_enabled(is_partial or torch.is_grad_enabled()):
            run.assign(local, bases)  # The other weights keep their graph, even under `no_grad`.
        return run


def _take_back(run: Run, given_out: Set[int]) -> None:
    """Copy each weight that is still in memory which the user may hold."""
    if given_out and not _torch.transformed():
        kept = {n: w for n, w in run.state.weights.items() if _torch.memory_key(w) in given_out}
        copies = {n: copy_of(w) for n, w in kept.items() if not _torch.is_sole_owner(w)}
        run.state = run.state._replace(weights=run.state.weights | copies)
        if not run.state.has_graph():
            run.overwritable = run.overwritable | copies.keys()
