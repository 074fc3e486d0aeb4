"""From a job to its result: finding the plan, and revising it when the code proves it wrong."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.errors import BatchingError, BatchingWarning, warn
from hyperloss._engine.answers import Astray
from hyperloss._engine.backward.per_tile import OpenGraph
from hyperloss._engine.call import Job
from hyperloss._engine.compiled import route as compiled
from hyperloss._engine.compiled.fingerprint import NotCompilable
from hyperloss._engine.executors import tiled
from hyperloss._engine.executors.tile_plan import Plan, make_plan
from hyperloss._engine.executors.tiled import Outcome, VmapFailed
from hyperloss._engine.fallback import Obstacle
from hyperloss._engine.fused import route as fused
from hyperloss._engine.fused.chain import NotAChain
from hyperloss._engine.report import format_bytes
from hyperloss._engine.sandbox.guard import NeedsCopies
from hyperloss._engine.signature import signature

T = TypeVar("T")

_MOST_PLANS = 64
_KEPT: WeakKeyDictionary[nn.Module, dict[Hashable, "Planner"]] = WeakKeyDictionary()


class Planner:
    """Runs the jobs of one Target, and remembers its plans and what it has warned of."""

    def __init__(self, backend: str, limit: int | None) -> None:
        self.backend = backend
        self.limit = limit
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._programs: compiled.Cache = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self.backend, self.limit)

    def kept_for(self, module: nn.Module) -> "Planner":
        """A runner like this one that lives as long as `module`, for Targets that do not."""
        return _KEPT.setdefault(module, {}).setdefault((self.backend, self.limit), self)

    def plan(self, job: Job) -> Plan:
        return self._plan(job, self._key(job))

    def evaluate(self, job: Job) -> Outcome:
        return self.run(job, partial(self.execute, job))

    def execute(self, job: Job, plan: Plan) -> Outcome:
        """One attempt at the job, in the fastest way that the plan allows."""
        if fused.hindrance(plan.fusion, job.count, self.limit) is None:
            try:
                return fused.run(job, plan.private, self.evaluate)
            except NotAChain:
                pass  # This call differs from the one that was planned for.
        if self._compiles(job, plan):
            try:
                return compiled.run(job, plan, self._programs)
            except NotCompilable as reason:
                outcome = tiled.run(job, plan)  # An error in the user's code comes first.
                self.warn_once(str(reason), f"This call runs uncompiled, because {reason}.")
                return outcome
        return tiled.run(job, plan)

    def compiling(self, job: Job, plan: Plan) -> str | None:
        """Whether the job's tiles would be compiled, in words."""
        return compiled.describe(job, plan, self._programs) if self._compiles(job, plan) else None

    def _compiles(self, job: Job, plan: Plan) -> bool:
        return self.backend == "compile" and plan.obstacle is None and not job.opening

    def run(self, job: Job, work: Callable[[Plan], T]) -> T:
        """`work(plan)`, which runs the job, under the first plan that proves right for it."""
        key = self._key(job)
        plan = known = self._plan(job, key)
        job.differentiates = plan.differentiates
        # Each revision is one that cannot be needed again, and a job has no side effects.
        while True:
            try:
                result = work(plan)
                break
            except NeedsCopies as needed:
                plan = replace(plan, private=needed.added_to(plan.private))
            except Astray:
                if isinstance(plan.fusion, str):
                    raise  # It is for the job that handed the kernel's outputs to this one.
                plan = replace(plan, fusion="it uses a hidden layer's values twice")
            except OpenGraph:
                plan = replace(plan, eager=False)
            except VmapFailed as failed:
                plan = plan.set_by_set(failed.obstacle)
        # Only now is it certain that an obstacle was vmap's, and not an error in the user's code.
        if plan is not known or plan.obstacle is not None:
            self._store(key, plan)
        if plan.obstacle is not None:
            self._report(plan.obstacle)
        self._check_limit(plan, job.count)
        return result

    def _key(self, job: Job) -> Hashable:
        return signature(job), job.count > 1, torch.get_num_threads()

    def _plan(self, job: Job, key: Hashable) -> Plan:
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
                return self._plans[key]
        plan = make_plan(job, self.backend, self.limit)
        if plan.obstacle is None:
            self._store(key, plan)
        return plan

    def _store(self, key: Hashable, plan: Plan) -> None:
        with self._lock:
            self._plans[key] = plan
            if len(self._plans) > _MOST_PLANS:
                self._plans.popitem(last=False)

    def _report(self, obstacle: Obstacle) -> None:
        if self.backend == "vmap":
            raise BatchingError(f'{obstacle} Or use backend="auto", which runs it set by set.')
        self.warn_once(
            obstacle.where,
            f"{obstacle} Until then the sets run one at a time, with the same results; "
            'backend="loop" does so without this warning.',
        )

    def _check_limit(self, plan: Plan, count: int) -> None:
        if self.limit is None:
            return
        if plan.exceeds_limit(1):
            self.warn_once(
                "one set",
                f"One set needs about {format_bytes(plan.set_bytes + plan.shared_bytes)}, which is "
                f"more than memory_limit ({format_bytes(self.limit)}). The sets run one at a time. "
                "To stay under the limit, use a smaller batch.",
            )
        elif plan.exceeds_limit(count) and torch.is_grad_enabled() and _torch.transformed():
            self.warn_once(
                "transform",
                "Under a torch.func transform every tile's activations are kept for backward, "
                "so memory_limit may be passed. Use `backward` or `torch.autograd.grad` instead.",
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message, BatchingWarning)
