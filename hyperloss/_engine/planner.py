"""Choosing the executor for a call, and choosing again when running it proves the choice wrong."""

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
from hyperloss._core.forking import fork_safe_lock
from hyperloss._engine.call import Call
from hyperloss._engine.executors import compiled, general, native, recorded, replay
from hyperloss._engine.executors.native import build
from hyperloss._engine.executors.protocol import Executor, Prepared
from hyperloss._engine.executors.tile_plan import TilePlan, make_plan, plan_in_turn
from hyperloss._engine.graph import cache
from hyperloss._engine.graph.tape import Tapes
from hyperloss._engine.outcomes import Declined, Outcome, Replan
from hyperloss._engine.sandbox.guard import NeedsCopies
from hyperloss._engine.sandbox.outside import Generator, OutsideState, RunInTurn, reach_of
from hyperloss._engine.signature import plan_key, record_key
from hyperloss._engine.sizes import format_bytes

T = TypeVar("T")

_GENERAL: dict[str, Executor] = {"vmap": general.vmap, "loop": general.loop}
# For each backend, the executors to ask, in order. The last never declines.
EXECUTORS: dict[str, dict[str, Executor]] = {
    "auto": {"native": native.prepare, "replay": replay.prepare_if_faster, **_GENERAL},
    "vmap": _GENERAL,
    "loop": {"loop": general.loop},
    "compile": {"native": native.prepare, "compile": compiled.prepare, **_GENERAL},
    "replay": {"replay": replay.prepare, **_GENERAL},
    "cudagraphs": {"replay": partial(replay.prepare, captures=True), **_GENERAL},
}

_MOST_KINDS = 64  # Of call, for which plans and records are kept.
_LOCK = fork_safe_lock()
_KEPT: WeakKeyDictionary[nn.Module, dict[Hashable, "Planner"]] = WeakKeyDictionary()


class Planner:
    """Runs the calls of one Target, and remembers what it has learned of them."""

    def __init__(self, backend: str, limit: int | None) -> None:
        self.backend = backend
        self.limit = limit
        self.executors = EXECUTORS[backend]
        self.plans, self.tapes = _Recent(), _Recent()
        self.generators: dict[int, Generator] = {}  # Those that the code names, by id.
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self.backend, self.limit)

    def kept_for(self, module: nn.Module) -> "Planner":
        """A planner like this one that lives as long as `module`, for callers that do not."""
        return _KEPT.setdefault(module, {}).setdefault((self.backend, self.limit), self)

    def prepare(self, call: Call) -> tuple[Prepared, dict[str, str]]:
        """How `run` would run the call, and why the executors before that one declined."""
        facts = Facts(self, call)
        try:
            return self._choose(facts), facts.reasons
        except RunInTurn as why:
            facts.run_in_turn(why)
            return self._choose(facts), facts.reasons

    def run(self, call: Call) -> Outcome:
        return self.attempt(call, self._run)

    def _run(self, facts: "Facts") -> Outcome:
        call, prepared = facts.call, self._choose(facts)
        # A recorded executor has run the user's code already, and may go on to overwrite the sets.
        outcome = facts.watching(prepared.run) if facts.chosen in _GENERAL else None
        if call.check_later_steps is not None:
            call.check_later_steps(call)
        return outcome or prepared.run()

    def attempt(self, call: Call, work: Callable[["Facts"], T]) -> T:
        """`work`, which runs the call, again and again until it needs no revision."""
        facts = Facts(self, call)
        # Each revision is one that cannot be needed again, and a call has no side effects.
        while True:
            try:
                outcome = work(facts)
                break
            except NeedsCopies as needed:
                facts.revise(private=needed.added_to(facts.plan().private))
            except Replan as revision:
                facts.revise(**revision.changes)
            except RunInTurn as why:
                facts.run_in_turn(why)
        # Only now is it certain that what went wrong on the way was not an error of the user's.
        if facts.reasons or facts.known_plan:
            facts.remember()
            self._report(facts)
        return outcome

    def make_plan(self, call: Call) -> TilePlan:
        return make_plan(call, self.backend, self.limit)

    def _choose(self, facts: "Facts") -> Prepared:
        for name, prepare in self.executors.items():
            if name not in facts.reasons:
                answer = prepare(facts)
                if not isinstance(answer, Declined):
                    facts.chosen = name
                    return answer
                facts.reasons[name] = answer.reason
        raise AssertionError("The loop accepts every call.")

    def _report(self, facts: "Facts") -> None:
        build.warn_if_missing(facts.reasons.get("native"))
        plan, count = facts.known_plan, facts.call.count
        if plan is None or facts.chosen not in ("vmap", "loop"):
            return
        if plan.obstacle is not None:
            if self.backend == "vmap":
                raise BatchingError(
                    f'{plan.obstacle} Or use backend="auto", which runs it set by set.'
                )
            self.warn_once(
                plan.obstacle.where,
                f"{plan.obstacle} Until then the sets run one at a time, with the same results; "
                'backend="loop" does so without this warning.',
            )
        elif (reason := facts.reasons.get("compile")) and reason != compiled.SLOWER:
            self.warn_once(reason, f"This call runs uncompiled, because {reason}.")
        elif self.backend in ("replay", "cudagraphs"):
            reason = facts.reasons["replay"]
            self.warn_once(reason, f"This call runs without the replay, because {reason}.")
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


class Facts:
    """What executors may ask about one call. Each answer is worked out when first needed."""

    def __init__(self, planner: Planner, call: Call) -> None:
        self.call, self.limit = call, planner.limit
        self.reasons: dict[str, str] = {}  # Why executors have declined.
        self.chosen = ""
        self.known_plan: TilePlan | None = None
        self._planner = planner
        self._tapes: Tapes | None = None
        self._typical = True  # Whether the reasons hold for later calls of this kind too.
        self._match: cache.Match | Declined | None = None
        reach = partial(reach_of, call.blueprint, call.fn, call.arguments.leaves, libraries=False)
        self._outside = OutsideState(planner.generators, reach, call.count != call.total)

    def plan(self) -> TilePlan:
        if self.known_plan is None:
            self._plan_key = plan_key(self.call)
            plan = self._planner.plans.get(self._plan_key)
            if plan is None:
                self._outside.look(self.call.blueprint)
                handles = general.with_weight_handles(self.call)
                plan = self.watching(partial(self._planner.make_plan, handles))
                self._check_counters(plan.repeats)
                if plan.obstacle is None:
                    self._planner.plans.put(self._plan_key, plan)
            self._adopt(plan.fitted_to_device(self.call))
        assert self.known_plan is not None
        return self.known_plan

    def _adopt(self, plan: TilePlan) -> None:
        self.known_plan, call = plan, self.call
        if plan.in_turn is not None:
            if call.total != call.count:
                raise ValueError(
                    f"The sets cannot be split over ranks, because {plan.in_turn.cause}. "
                    f"{plan.in_turn.fix}"
                )
            call.in_turn = self._outside.rewind if call.randomness == "same" else lambda: None

    def watching(self, run: Callable[[], T]) -> T:
        return run() if self.call.in_turn else self._outside.watching(run)

    def _check_counters(self, repeats: bool) -> None:
        try:
            if self._planner.backend != "loop":
                self._outside.check_counters(repeats)
        except ValueError:
            self._planner.tapes = _Recent()  # Or the next call would find a record, and not look.
            raise

    def run_in_turn(self, why: RunInTurn) -> None:
        call, planner = self.call, self._planner
        if why.is_random:
            call.draws(range(0)).check_allowed()
        self.reasons |= {name: why.cause for name in planner.executors if name not in _GENERAL}
        self._plan_key = plan_key(call)
        self._adopt(plan_in_turn(call, why, warns=planner.backend != "loop" and call.count > 1))

    def match(self, executor: str) -> cache.Match | Declined:
        """The record that the call's code follows, unless `executor` has declined such calls."""
        if self._tapes is None:
            if declined := cache.hindrance(self.call):
                return declined
            key = record_key(self.call)
            self._tapes = self._planner.tapes.get(key) or self._planner.tapes.put(
                key, Tapes(everything=self.call.hoists, prefers_everything=self.call.hoists)
            )
        if executor in self._tapes.declined:
            return Declined(self._tapes.declined[executor])
        if self._match is None:
            limits = native.LIMITS if self._planner.backend == "auto" else recorded.ANY_GRAPH
            look = partial(self._outside.look, self.call.blueprint)
            find = partial(cache.find, self.call, self._tapes, limits.under(self.limit), look)
            self._match = self.watching(find)
            self._check_counters(repeats=True)
        return self._match

    def revise(self, **changes: Any) -> None:
        if self.known_plan is not None and (why := self.known_plan.in_turn):
            if not why.is_random:
                raise ValueError(
                    f"This call would have to start again, which it cannot, because {why.cause}. "
                    f"{why.fix}"
                ) from None
            self._outside.rewind()
        if changes:
            self.known_plan = replace(self.plan(), **changes)
        else:
            self.reasons[self.chosen] = "a check on the values failed"
            self._typical = False

    def remember(self) -> None:
        if self.known_plan is not None:
            self._planner.plans.put(self._plan_key, self.known_plan)
        if self._tapes is not None and self._typical:
            self._tapes.declined |= self.reasons


class _Recent:
    """A dict that keeps the entries which were used last."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._last: tuple[Hashable, Any] = None, None

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Any:
        last_key, value = self._last
        if key == last_key:  # Comparing is quicker than hashing.
            return value
        with _LOCK:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
                self._last = key, value
            return value

    def put(self, key: Hashable, value: T) -> T:
        with _LOCK:
            self._entries[key] = value
            self._last = key, value
            if len(self._entries) > _MOST_KINDS:
                self._entries.popitem(last=False)
        return value
