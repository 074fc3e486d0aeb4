"""Making guards from one check of the user's code against its tape."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine import structure
from hyperloss._engine.call import Call
from hyperloss._engine.guards import kinds
from hyperloss._engine.guards.lines import Lines, is_debugged, run_noting_lines
from hyperloss._engine.guards.walk import Walk
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox.attributes import Place
from hyperloss._engine.sandbox.lender import NO_PRECAUTIONS, Lender
from hyperloss._engine.trace import check
from hyperloss._engine.trace.cache import Match
from hyperloss._engine.trace.record import is_opaque
from hyperloss._engine.trace.tape import Record
from hyperloss._torch.autocast import any_autocast

_HITS_FOR_A_WASTE = 8  # Guards are dropped if they hold fewer times for each `note_waste`.


@dataclass(eq=False)
class Guards:
    """While these hold, the user's code would follow `record` and have no other effect."""

    # `inputs(module, fn, args, kwargs)` is None, or three lists: the `PerSet` arguments, the
    # record's shared inputs, and the user's tensors from which those were computed.
    inputs: Callable[..., tuple[list[Tensor], ...] | None]
    record: Record
    result: check.Result
    stored: frozenset[Place]  # The attributes that the code sets on its copy of the module.
    hits: int = 0
    wasted: int = 0

    def note_waste(self) -> None:
        """A check has failed after work on shared tensors, which the tape check must do again."""
        self.wasted += 1
        if self.hits < _HITS_FOR_A_WASTE * self.wasted:
            self.inputs = lambda *_: None

    def match(self, call: Call) -> Match | None:
        given = None if any_autocast() else call.arguments.given
        found = given and self.inputs(call.inventory.root, call.fn, *given)
        if not found:
            return None
        _, shared, sources = found
        self.hits += 1
        call.observed.stored |= self.stored
        bases = call.factored_bases()
        if call.boundary is not None:
            call.boundary.note([*bases, *shared, *sources])
        return Match(self.record, [*call.stacked.values(), *bases, *shared], self.result)


class GuardBuilder:
    """The `check.Observer` of one run of the code.

    Args:
        expected: The lines that the last run took. The walk must come before this run, to tell
            whether the run changes anything, and so it goes by those.
    """

    def __init__(self, call: Call, expected: Lines) -> None:
        self.lines: Lines = {}
        self._call, self._expected = call, expected
        self._problem = _why_no_guards(call)
        self._has_settings_problem = self._problem is not None
        self._grad_enabled = torch.is_grad_enabled()
        self._read: dict[str, None] = {}  # The user's tensors that shared calls take.
        self._walk: Walk | None = None
        self._on_waste: list[Callable[[], None]] = []  # It gets its item once the guards exist.
        if expected and self._problem is None:
            try:
                self._walk = self._walked()
                self._walk.source.on_failure = f"{self._walk.source.constant(self._on_waste)}[0]()"
            except Unsupported as reason:
                self._problem = str(reason)

    def _walked(self) -> Walk:
        call = self._call
        assert call.arguments.given is not None
        args, kwargs = call.arguments.given
        roots = {"fn": call.fn, "args": args, "kwargs": kwargs, "module": call.inventory.root}
        try:
            return Walk(self._expected, roots)
        except Exception as error:
            _torch.raise_hidden_interrupt(error)
            raise Unsupported(f"looking at its objects raised {type(error).__name__}") from error

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._has_settings_problem:
            return fn(*args, **kwargs)
        unseen = check.Checker.__torch_function__.__code__
        return run_noting_lines(partial(fn, *args, **kwargs), self.lines, unseen)

    def shared_call(self, func: Any, args: Any, kwargs: Any, result: Any, by_rule: bool) -> None:
        """The guards make the same call, and check that it gives the code the same answer."""
        if self._walk is None or self._problem is not None:
            return
        source, name = self._walk.source, getattr(func, "__name__", "a function")
        try:
            if isinstance(result, Exception):
                raise Unsupported(f"it catches an error from `{name}`")
            if name == "__set__" or is_opaque(func):
                raise Unsupported(f"it calls `{name}` on shared tensors, which may have any effect")
            parts = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
            tracked = any(t.requires_grad for t in tensors_in([*args, *kwargs.values(), result]))
            grad_enabled = torch.is_grad_enabled()
            if any_autocast() or (_torch.transformed() and any(True for _ in tensors_in([result]))):
                raise Unsupported("it computes with shared tensors under autocast or a transform")
            if by_rule or (tracked and grad_enabled != self._grad_enabled):
                func = partial(_call_with_rules, func, grad_enabled)
            self._expect(source.variable(f"{source.constant(func)}({', '.join(parts)})"), result)
        except Unsupported as reason:
            self._problem = str(reason)

    def before_write(self, tensor: Tensor) -> None:
        if self._walk is not None and check.shares_memory(tensor, self._walk.tensors.values()):
            self._problem = self._problem or "it writes to a tensor from outside the call"

    def finish(self, match: Match, written: frozenset[str]) -> Guards | None:
        """None if the code ran other lines than expected, so that it must be observed again.

        Args:
            written: The labels of the tensors that the code writes to.
        """
        call, expected, walk = self._call, self._expected, self._walk
        is_expected = all(own <= expected.get(code, set()) for code, own in self.lines.items())
        if self._has_settings_problem or (self._problem and is_expected and self.lines == expected):
            raise Unsupported(self._problem)
        if walk is None or self._problem or not is_expected:
            return None
        _check_unchanged(walk, self._walked())
        _check_result(walk, match.result)

        source, lifted = walk.source, len(match.inputs) - len(match.record.lifted)
        per_set = [self._text(call.arguments.leaves[i]) for i in call.arguments.per_set]
        shared = [*map(self._text, match.inputs[len(call.stacked) + len(call.factored()) : lifted])]
        shared += map(source.constant, match.inputs[lifted:])  # The numbers are guarded.
        if written:
            tensors = (call.shared_tensors() | call.stacked).items()
            named = [
                f"{k!r}: {source.known[id(t)][0]}" for k, t in tensors if id(t) in source.known
            ]
            are_apart = source.constant(partial(check.are_apart, private=written))
            source.fail_if(f"not {are_apart}({{{', '.join(named)}}})")
        lists = [f"[{', '.join(names)}]" for names in (per_set, shared, self._read)]
        inputs = source.compiled(", ".join(lists))
        leaves, node, buffers = match.result
        blank = torch.empty(0, device="meta")  # The result may hold one of the user's tensors.
        leaves = [blank if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        result = check.Result(leaves, node, dict.fromkeys(buffers, blank))
        guards = Guards(inputs, match.record, result, frozenset(call.observed.stored))
        # A cycle would leave the record's CUDA graphs to the garbage collector.
        self._on_waste.append(partial(Guards.note_waste, weakref.proxy(guards)))
        if guards.match(call) is None:
            raise Unsupported("its work on shared tensors gives something else each time")
        return guards

    def _text(self, value: Any) -> str:
        """An expression for an argument of a torch call."""
        assert self._walk is not None
        source = self._walk.source
        if kinds.is_constant(value):
            return source.constant(value)
        if isinstance(value, Tensor):
            if id(value) not in source.known:
                raise Unsupported("it gets a tensor by a way that cannot be followed")
            if (name := source.known[id(value)][0]) in self._walk.tensors:
                self._read[name] = None
            return name
        if type(value) in (list, tuple):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) is slice:
            return f"slice(*{self._text((value.start, value.stop, value.step))})"
        raise Unsupported(f"it passes a {type(value).__name__} to torch")

    def _expect(self, name: str, result: Any) -> None:
        assert self._walk is not None
        source = self._walk.source
        if kinds.is_constant(result):
            source.expect(name, result)
        elif isinstance(result, Tensor) and id(result) in source.known:
            source.fail_if(f"{name} is not {source.known[id(result)][0]}")
        elif isinstance(result, Tensor) and _torch.is_ordinary(result) and not result.is_nested:
            source.known[id(result)] = name, result
            found = f"{name}.shape, {name}.stride(), {name}.dtype, {name}.requires_grad"
            kind = result.shape, result.stride(), result.dtype, result.requires_grad
            source.fail_if(f"({found}) != {source.constant(kind)}")
        elif isinstance(result, list | tuple) and len(result) <= 256:
            for part, item in zip(source.unpack(name, len(result)), result, strict=True):
                self._expect(part, item)
        else:
            raise Unsupported(f"it gets a {type(result).__name__} from a shared tensor")


def _why_no_guards(call: Call) -> str | None:
    if is_debugged():
        return "a debugger or a coverage tool is watching it"
    if any_autocast():
        return "autocast is on"
    if call.arguments.given is None or call.blueprint.averages_over_ranks:
        return "it runs on several ranks"
    return None


@_torch.entry_point
def _call_with_rules(func: Any, grad_enabled: bool, /, *args: Any, **kwargs: Any) -> Any:
    mode = check.mode_for_shared_work(Lender(NO_PRECAUTIONS, None), None)
    with torch.set_grad_enabled(grad_enabled):
        return mode.__torch_function__(func, (), args, kwargs)


def _check_unchanged(before: Walk, after: Walk) -> None:
    """If the code has left all that it can reach as it was, skipping it changes nothing."""
    for (label, old), (_, new) in zip(before.seen, after.seen, strict=False):
        if old is not new and not (kinds.is_constant(old) and kinds.same(new, old)):
            what = label if " " in label else f"`{label}`"
            raise Unsupported(f"it has a side effect: it changes {what}")
    if len(before.seen) != len(after.seen):
        raise Unsupported("it has a side effect")


def _check_result(walk: Walk, result: check.Result) -> None:
    """Later calls reuse all of the result but its tensors, so the rest must not be able to vary."""
    parts = structure.Parts(structure.unflatten(result.node, result.leaves))
    for value in (*parts.leaves, *parts.keys):
        if not (isinstance(value, Tensor) or kinds.is_constant(value)):
            raise Unsupported(f"it returns a {type(value).__name__}")
    if given := walk.instances.intersection(map(type, parts.objects)):
        raise Unsupported(f"it returns a {given.pop().__name__} that it may have been given")
