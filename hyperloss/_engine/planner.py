"""Making the plan for a call, and making it again when running it proves that plan wrong.

A call is first matched with a record of its code: by guards, by the tape check, or by recording it
anew. The first backend that accepts that record runs it. Any other call takes the general path.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.errors import BatchingError, BatchingWarning, listing, warn
from hyperloss._core.recent import Recent
from hyperloss._core.sizes import format_bytes
from hyperloss._engine.backends import ORDER, KernelBuilder, aten, cpu
from hyperloss._engine.backends.cpu import build
from hyperloss._engine.backends.hoist import hoisted
from hyperloss._engine.call import Call
from hyperloss._engine.groups import Split, Splitter
from hyperloss._engine.guards import GuardCache, Guards
from hyperloss._engine.lengths import AnyLength
from hyperloss._engine.outcomes import (
    CannotSplit,
    Declined,
    KernelFailed,
    Outcome,
    Replan,
    Unsupported,
    unsupported,
)
from hyperloss._engine.payback import Payback
from hyperloss._engine.plan import (
    GuardedPlan,
    Launch,
    loop_length,
    plan_call,
    plan_loop,
    recomputes,
)
from hyperloss._engine.sandbox.lender import NeedsPrecautions
from hyperloss._engine.sandbox.outside import Generator, OutsideState, RunInTurn, reach_of
from hyperloss._engine.signature import function_key, plan_key, record_key
from hyperloss._engine.trace import cache
from hyperloss._engine.trace.cache import Match
from hyperloss._engine.trace.tape import Tapes
from hyperloss._engine.vmap import general
from hyperloss._engine.vmap.general import Tiles
from hyperloss._engine.vmap.tile_plan import TilePlan, make_plan, plan_in_turn

T = TypeVar("T")

_MOST_SHORTCUTS = 16  # A call that has none is tried against each.
# From then on, a loop of steps is worth a pause of up to a second to build it as one program.
_STEPS_UNTIL_HOT = 100
_KEPT: WeakKeyDictionary[nn.Module, dict[Hashable, "Planner"]] = WeakKeyDictionary()


@dataclass
class _Kind:
    """All that is known of the recorded calls that have one `record_key`."""

    tapes: Tapes
    payback: Payback  # The kinds that differ only in their shapes share these two.
    any_length: AnyLength
    is_derived: bool = False  # Whether its tape comes from those of other lengths.
    guards: GuardCache = field(default_factory=GuardCache)
    declined: dict[str, str] = field(default_factory=dict)  # By backend, with its reason.
    runs_loops: bool = True
    too_long: Declined | None = None  # If its recording has been put off.
    steps: int = 0  # How many training steps have come with a lookahead.


class Planner:
    """Plans the calls of one Target, and remembers what it has learned of them."""

    def __init__(self, backend: str, limit: int | None) -> None:
        self.backend, self.limit = backend, limit
        self.backends = ORDER[backend]
        # Each is bounded, and keeps the kinds of call that were made last.
        self.tile_plans, self.kinds, self.functions = Recent(), Recent(), Recent()
        self.splitter = Splitter()
        self.shortcuts: tuple[Any, ...] = ()  # The newest comes first. See `shortcut`.
        self.generators: dict[int, Generator] = {}  # Those that the code names, by id.
        # If True, no choice depends on earlier calls, since such choices change the rounding. Every
        # shape is then recorded at once, long code never is, and no loop becomes hot.
        self.is_repeatable = False
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a Planner a leaf for `structure`, where its Target is part of another module."""
        return Planner, (self.backend, self.limit)

    def kept_for(self, module: nn.Module) -> "Planner":
        """A planner like this one that lives as long as `module`, for callers that do not."""
        key = self.backend, self.limit, self.is_repeatable
        return _KEPT.setdefault(module, {}).setdefault(key, self)

    def add_shortcut(self, shortcut: Any) -> None:
        self.shortcuts = shortcut, *self.shortcuts[: _MOST_SHORTCUTS - 1]

    def run(self, call: Call) -> Outcome:
        if call.settings or call.arguments.ragged:
            return self.splitter.run(call, partial(self.attempt, work=Attempt.run))
        return self.attempt(call, Attempt.run)

    def try_first(self, call: Call, work: Callable[["Attempt"], T]) -> tuple[T, int]:
        """The result of `work` for the call's first group of sets, and the number of groups."""

        def on_first(split: Split) -> tuple[T, int]:
            first = split.whole() if len(split.groups) == 1 else split.first()
            return self.attempt(first, work, reports=False), len(split.groups)

        return self.splitter.with_groups(call, on_first)

    def attempt(self, call: Call, work: Callable[["Attempt"], T], reports: bool = True) -> T:
        """Run `work`, and repeat it after each revision of the plan."""
        attempt = Attempt(self, call)
        # Each revision is one that cannot be needed again, and a call has no side effects.
        while True:
            try:
                outcome = work(attempt)
                break
            except KernelFailed:
                attempt.reject_backend("a check on the values failed")
            except NeedsPrecautions as needed:
                attempt.revise(precautions=needed.added_to(attempt.tile_plan().precautions))
            except Replan as revision:
                attempt.revise(**revision.changes)
            except RunInTurn as why:
                attempt.run_in_turn(why)
        # Only now is it certain that what went wrong on the way was not an error of the user's.
        if reports and (attempt.reasons or attempt.known_plan):
            attempt.remember()
            self._report(attempt)
        return outcome

    def explain(self, call: Call) -> dict[str, str]:
        """The lines of `Target.explain`, by heading."""
        lines, groups = self.try_first(call, Attempt.describe)
        if groups == 1:
            return lines
        cause = "their Ragged items" if call.arguments.ragged else "numbers that the code must read"
        return {"groups": f"{groups}, which differ in {cause}; the first is below"} | lines

    def tile_plan(self, call: Call) -> TilePlan:
        """How many of the call's sets would run at once, and what each would keep for backward."""
        if isinstance(planned := self.try_first(call, Attempt.plan)[0], Tiles):
            return planned.plan
        # No activations are saved. A step holds its inputs for backward, which gives as many.
        set_bytes = 3 * sum(t.nbytes for t in call.stacked.values()) // call.count
        return TilePlan(None, "", set_bytes, 0, self.limit, keeps_activations=False)

    def make_tile_plan(self, call: Call) -> TilePlan:
        return make_plan(call, self.backend, self.limit)

    def _report(self, attempt: "Attempt") -> None:
        build.warn_if_missing(attempt.reasons.get("native"))
        if (plan := attempt.known_plan) is None:
            return
        count = attempt.call.count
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
        elif (reason := attempt.reasons.get("compile")) and reason != aten.SLOWER_COMPILED:
            self.warn_once(reason, f"This call runs uncompiled, because {reason}.")
        elif self.backend in ("replay", "cudagraphs"):
            reason = attempt.reasons["replay"]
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


class Attempt:
    """One call on its way to a plan that runs it."""

    def __init__(self, planner: Planner, call: Call) -> None:
        self.call, self._planner = call, planner
        self.reasons: dict[str, str] = {}  # Why backends have declined.
        self.known_plan: TilePlan | None = None
        self._chosen = ""
        self._kind: _Kind | None = None
        self._match: Match | Declined | None = None
        self._guards: Guards | None = None
        self._is_explaining = False  # `explain` never postpones a recording.
        self._is_typical = True  # Whether the reasons hold for later calls of this kind too.
        reach = partial(reach_of, call.blueprint, call.fn, call.arguments.leaves, libraries=False)
        self._outside = OutsideState(planner.generators, reach, call.count != call.total)

    def run(self) -> Outcome:
        planned, call = self.plan(), self.call
        if isinstance(planned, Tiles):
            outcome = self._watching(planned.run)
            if call.check_later_steps is not None:
                call.check_later_steps(call)
            return outcome
        return planned.run()

    def plan(self) -> Launch | Tiles:
        for name in self._planner.backends:
            if name not in self.reasons:
                try:
                    self._chosen = name
                    return self._plan_on(name)
                except Unsupported as reason:
                    self.reasons[name] = str(reason)
        plan = self.tile_plan()  # This may replace `self.call`, so it comes first.
        return Tiles(self.call, plan)

    def _plan_on(self, name: str) -> Launch:
        call, planner = self.call, self._planner
        backend = KernelBuilder(name, planner.backend, planner.limit, call.count, call.device)
        backend.check_call(call)
        match = self._matched(backend)
        assert self._kind is not None
        call.observed.has_float16 = match.record.has_float16
        if may_skip := call.update is not None and call.may_overflow():
            # The caller applies the rule, once it has checked that the gradients are finite.
            call = replace(call, update=call.update._replace(rule=None))
        is_hot = self._kind.steps >= _STEPS_UNTIL_HOT and not planner.is_repeatable
        length = loop_length(call, match, is_hot)
        with _building(match):
            backend.check_record(call, match.record, recomputes(call, match, length))
        # This check must come after the code has run, and before a launch overwrites the sets.
        # A call is settled if later ones may repeat its plan with no work of the planner's.
        is_settled = call.check_later_steps is None or not call.check_later_steps(call)
        with _building(match):
            if call.hoists and name == "native":
                cut = hoisted(call, match, backend.build, cpu.may_translate, planner.limit)
                is_settled, match = is_settled and cut is match, cut
            if is_settled and (launch := self._loop(self._kind, match, length, backend)):
                return launch
            launch = plan_call(call, match, backend)
        is_settled = is_settled and not may_skip
        if is_settled and self._guards and call.constant.keys().isdisjoint(match.result.buffers):
            fixed = call.factored_bases(), call.constant
            call.observed.plan = GuardedPlan(self._guards, launch.plan, launch.update, *fixed)
        return launch

    def _matched(self, backend: KernelBuilder) -> Match:
        """The record that the call's code follows, and the call's inputs for it."""
        call = self.call
        if self._kind is None and self._match is None:
            if reason := cache.why_not_recordable(call):
                raise Unsupported(reason)
            self._kind = self._found_kind()
        if self._kind is None:
            self._match = Declined("its shapes keep changing, and these have been rare so far")
            raise Unsupported(self._match.reason)
        if reason := self._kind.declined.get(backend.name):
            raise Unsupported(reason)
        if self._match is None:
            if found := self._kind.guards.find(call):
                self._match, self._guards = found
            else:
                self._match = self._watching(partial(self._check, self._kind, backend))
                self._check_counters(repeats=True)
        if isinstance(self._match, Declined):
            raise Unsupported(self._match.reason)
        return self._match

    def _found_kind(self) -> _Kind | None:
        """The call's kind, or None if that is new and not yet worth recording."""
        call, planner, key = self.call, self._planner, record_key(self.call)
        share = call.count / call.total
        if (kind := planner.kinds.get(key)) is None:
            if (known := planner.functions.get(function := function_key(call))) is None:
                known = planner.functions.put(function, (Payback(), AnyLength()))
            payback, lengths = known
            chooses = planner.backend == "auto" and not planner.is_repeatable
            if chooses and planner.limit is None and (tapes := lengths.tapes_for(key)):
                payback.note_use(share)
                guards = GuardCache(is_one_of_many=True)
                derived = _Kind(tapes, payback, lengths, is_derived=True, guards=guards)
                return planner.kinds.put(key, derived)
            if self._is_explaining or not chooses or payback.allows_shape(key, share):
                tapes = Tapes(with_shared_ops=call.hoists, prefers_shared_ops=call.hoists)
                lengths.note(key, tapes)
                return planner.kinds.put(key, _Kind(tapes, payback, lengths))
        elif kind.tapes.count and len(kind.declined) < len(planner.backends):
            kind.payback.note_use(share)
        return kind

    def _check(self, kind: _Kind, backend: KernelBuilder) -> Match | Declined:
        """Run the code against its tapes, or record it. Now and then, try to make guards."""
        if kind.tapes.count and kind.guards.is_due(self.call):
            match, self._guards = kind.guards.check(self.call, kind.tapes, runs=1)
            if match is not None:
                return match
        look = partial(self._outside.look, self.call.blueprint)
        if kind.too_long and not (self._is_explaining or kind.payback.allows_long_code(id(kind))):
            self._is_typical = False
            return kind.too_long
        is_hot = self._is_explaining or kind.too_long is not None
        found = cache.find(self.call, kind.tapes, backend.limits(is_hot), look)
        if kind.is_derived and kind.tapes.count != 1:
            kind.any_length.forget()
        may_record_later = not (is_hot or self._planner.is_repeatable)
        if may_record_later and isinstance(found, Declined) and found.is_too_long:
            kind.too_long, self._is_typical = found, False
        return found

    def _guards_now(self) -> Guards | None:
        """Make the call's guards at once, which otherwise happens over the next few calls."""
        assert self._kind is not None
        if self._guards is None:
            check = partial(self._kind.guards.check, self.call, self._kind.tapes, runs=4)
            self._guards = self._watching(check)[1]
        return self._guards

    def _loop(
        self, kind: _Kind, match: Match, length: int, backend: KernelBuilder
    ) -> Launch | None:
        """A launch of several training steps, if the call looks ahead and they are alike."""
        if (update := self.call.update) is not None and update.lookahead is not None:
            kind.steps += length
        if length == 1 or not kind.runs_loops:
            return None
        guards = self._guards or (self._guards_now() if kind.guards.is_worth_trying() else None)
        if guards is None or guards.record is not match.record:
            return None
        try:
            return plan_loop(self.call, match, guards, length, backend)
        except Unsupported:
            kind.runs_loops = False
            return None

    def describe(self) -> dict[str, str]:
        self._is_explaining = True
        lines = (planned := self.plan()).describe()
        if isinstance(planned, Launch) and self._kind is not None:
            lines["checks"] = "guards, so a warm call runs none of your Python"
            if self._guards_now() is None:
                why = self._kind.guards.reason
                lines["checks"] = f"your code runs against its record at each call, because {why}"
        known: Any = planned.plan if isinstance(planned, Tiles) else self._kind and self._kind.tapes
        given, private = self.call.factored(), known.precautions.copy
        if factored := [name for name in given if name not in private]:
            lines["factored"] = listing(factored)
        if built := [name for name in given if name in private]:
            lines["built"] = f"{listing(built)}, because the code needs the whole weight"
        if not torch.is_grad_enabled():
            lines["backward"] = "none; gradients are off"
        for name, why in self.reasons.items():
            if (line := f"not used, because {why}") not in lines.values():
                lines[name] = line
        return lines

    # The rest is for the general path.

    def tile_plan(self) -> TilePlan:
        """What trials on one and two sets show: their memory, and whether they run under vmap."""
        if self.known_plan is None:
            self._plan_key = plan_key(self.call, self._planner.limit is None)
            plan = self._planner.tile_plans.get(self._plan_key)
            if plan is None:
                self._outside.look(self.call.blueprint)
                handles = general.with_weight_handles(self.call)
                plan = self._watching(partial(self._planner.make_tile_plan, handles))
                self._check_counters(plan.repeats)
                if plan.obstacle is None:
                    self._planner.tile_plans.put(self._plan_key, plan)
            self._adopt(plan.fitted_to_device(self.call))
        assert self.known_plan is not None
        return self.known_plan

    def _adopt(self, plan: TilePlan) -> None:
        self.known_plan, call = plan, self.call
        if plan.in_turn is not None:
            if call.total != call.count:
                raise CannotSplit(
                    f"The sets cannot be split over ranks or groups, because {plan.in_turn.cause}. "
                    f"{plan.in_turn.fix}"
                )
            before = self._outside.rewind if call.randomness == "same" else lambda: None
            self.call = replace(call, in_turn=before)

    def _watching(self, run: Callable[[], T]) -> T:
        return run() if self.call.in_turn else self._outside.watching(run)

    def _check_counters(self, repeats: bool) -> None:
        try:
            if self._planner.backend != "loop":
                self._outside.check_counters(repeats)
        except ValueError:
            self._planner.kinds = Recent()  # With a record, the next call would skip this check.
            raise

    def run_in_turn(self, why: RunInTurn) -> None:
        call, planner = self.call, self._planner
        if why.is_random:
            call.draws(range(0)).check_allowed()
        self.reasons |= dict.fromkeys(planner.backends, why.cause)
        self._plan_key = plan_key(call, planner.limit is None)
        self._adopt(plan_in_turn(call, why, warns=planner.backend != "loop" and call.count > 1))

    def revise(self, **changes: Any) -> None:
        if self.known_plan is not None and (why := self.known_plan.in_turn):
            if not why.is_random:
                raise ValueError(
                    f"This call would have to start again, which it cannot, because {why.cause}. "
                    f"{why.fix}"
                ) from None
            self._outside.rewind()
        self.known_plan = replace(self.tile_plan(), **changes)

    def reject_backend(self, reason: str) -> None:
        """Pass over the chosen backend, for this call only."""
        self.reasons[self._chosen], self._is_typical = reason, False
        self.call.observed.plan = None

    def remember(self) -> None:
        if self.known_plan is not None:
            self._planner.tile_plans.put(self._plan_key, self.known_plan)
        if self._kind is not None and self._is_typical:
            self._kind.declined |= self.reasons


@contextmanager
def _building(match: Match) -> Iterator[None]:
    """Whatever goes wrong becomes a reason to decline, with the user's line if that is known."""
    try:
        yield
    except Unsupported as reason:
        raise Unsupported(reason.at(match.record.lines.get(reason.subject))) from None
    except Exception as error:
        raise unsupported(error) from error
