"""Running the user's code against its tapes, with no arithmetic on anything that varies by set.

The code gets tensors on the meta device, and each of its calls is answered from the tape. It may
read any Python state on the way: if that changes what it computes, it leaves the tape.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.factors import part_label
from hyperloss._core.operations import tensors_in
from hyperloss._engine import outputs, structure
from hyperloss._engine.call import Call
from hyperloss._engine.fallback import location
from hyperloss._engine.losses import as_loss
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox import module_copy
from hyperloss._engine.sandbox.aliases import overlap
from hyperloss._engine.sandbox.draws import Draws, Seed
from hyperloss._engine.sandbox.lender import (
    Lender,
    NeedsPrecautions,
    Precautions,
    is_attribute,
    is_counter,
)
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.sandbox.module_copy import ModuleCopy
from hyperloss._engine.trace import tape
from hyperloss._engine.trace.fixed_shapes import spelled_out
from hyperloss._engine.trace.tape import Entry, Reader, Record, Tapes
from hyperloss._engine.vmap import rules


class Result(NamedTuple):
    """What one set returned, taken apart, and the buffers that it may have written."""

    leaves: list[Any]
    node: structure.Structure
    buffers: dict[str, Tensor]

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)] + [*self.buffers.values()]


class Trail(NamedTuple):
    """What the code did on its way to the end of a tape."""

    records: list[Record]
    shared: list[Tensor]
    numbers: list[float]
    result: Result


class _OffTape(BaseException):
    """The code did something that no tape has."""


class Observer(Protocol):
    """Is told what a check does beside following the tape, so that guards can replace it."""

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn`, which reads the user's objects."""

    def shared_call(self, func: Any, args: Any, kwargs: Any, result: Any, by_rule: bool) -> None:
        """A torch call that is not on the tape has given `result`, which may be an exception."""

    def before_write(self, tensor: Tensor) -> None:
        """Such a call is about to write to `tensor`."""


def check(call: Call, tapes: Tapes, observer: Observer | None = None) -> Trail | None:
    """None if the code leaves the tapes. If it fails, recording it again will show how."""
    checker = Checker(tapes.root, observer)
    try:
        return checker.run(call, tapes.precautions)
    except (_OffTape, NeedsPrecautions, Unsupported, Exception) as error:
        _torch.raise_hidden_interrupt(error)
        return None


def where_it_leaves(call: Call, tapes: Tapes) -> str | None:
    """The user's line at which the code leaves the tapes, if it does."""
    try:
        Checker(tapes.root, None).run(call, tapes.precautions)
    except (_OffTape, NeedsPrecautions, Unsupported, Exception) as error:
        _torch.raise_hidden_interrupt(error)
        return location(error)
    return None


def borrowed_tensors(
    call: Call, private: frozenset[str], clone: Callable[[Tensor], Tensor]
) -> tuple[dict[str, Tensor], ...]:
    """The shared tensors that the code writes to. Each set needs its own, except of counters."""
    if not private:
        return {}, {}
    shared = call.shared_tensors()
    if not are_apart(shared | call.stacked, private):
        raise Unsupported("it writes to a tensor that shares its memory with another")
    found = {label: t for label, t in shared.items() if label in private}
    counters = {label: clone(t) for label, t in found.items() if is_counter(t)}
    return {label: t for label, t in found.items() if label not in counters}, counters


def bases_of(call: Call, private: frozenset[str]) -> dict[str, Tensor]:
    """What the sets share of each weight that they have in parts, by label."""
    if not private.isdisjoint(call.bases.keys() - call.factored()):
        raise Unsupported("it writes to a weight that all sets share")
    return {part_label(name, "base"): call.bases[name] for name in call.factored()}


def are_apart(tensors: dict[str, Tensor], private: frozenset[str]) -> bool:
    """Whether each tensor that is written has memory of its own, as the graph takes it to have."""
    by_memory: dict[int, list[str]] = {}
    for label, tensor in tensors.items():
        by_memory.setdefault(_torch.memory_key(tensor), []).append(label)
    for labels in by_memory.values() if len(by_memory) < len(tensors) else ():
        for written, other in product(private.intersection(labels), labels):
            a, b = tensors[written], tensors[other]
            if a is not b and overlap(a, b):
                return False
    return True


def describe_start(borrowed: dict[str, Tensor]) -> Hashable:
    return tuple([(label, tape.specification(tensor)) for label, tensor in borrowed.items()])


def describe_end(reader: Reader, result: Result) -> Hashable:
    return tuple(map(reader.describe, result.tensors()))


def evaluate(
    call: Call,
    copy: ModuleCopy,
    per_set: dict[str, Tensor],
    lender: Lender,
    reader: Reader,
    observer: Observer | None = None,
) -> Result:
    """Run the call's function on the private `copy`, under `reader`."""
    args, kwargs = call.lend_arguments(per_set, lender, copy)
    reader.replaced = copy.replaced
    with reader:
        fn, layers = call.fn, () if copy.reused else copy.copies
        if observer is not None:
            observer.run(rules.adapt, layers)
            fn, layers = partial(observer.run, fn), ()
        result = rules.call(layers, call.on_copy(fn, copy, lender), copy.model, *args, **kwargs)
        leaves, node = outputs.split(as_loss(result) if call.is_loss else result)
        return Result(leaves, node, call.final_buffers(copy.tensors, copy.assigned(), lender))


class ReportingLender(Lender):
    """Lends tensors that have been copied already, and reports each write to `on_write`."""

    def __init__(self, precautions: Precautions, on_write: Callable[[Tensor], None]) -> None:
        super().__init__(precautions, None)
        self._on_write = on_write

    def lend(self, label: str, tensor: Tensor, owner: str = "module") -> Tensor:
        if label in self.private and is_attribute(label):
            raise NeedsPrecautions([label])
        self.lent.append((label, tensor))
        return tensor

    def tracked(self, tensor: Tensor) -> Tensor:
        raise Unsupported("it takes a gradient in parameters whose sets want none")

    def before_write(self, tensor: Tensor) -> None:
        super().before_write(tensor)
        self._on_write(tensor)


def shares_memory(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return _torch.memory_key(tensor) in map(_torch.memory_key, others)


class _NoDraws(Draws):
    """Random numbers differ between sets, so a call that draws them belongs on the tape."""

    def check_allowed(self) -> None:
        raise _OffTape


def mode_for_shared_work(lender: Lender, copy: ModuleCopy | None) -> Mode:
    return Mode(lender, _NoDraws(Seed(0), "different", range(1), None, trial=True), copy)


class Checker(Reader):
    """Answers each torch call from the tapes, or runs it if it takes only shared tensors."""

    def __init__(self, root: Entry, observer: Observer | None) -> None:
        super().__init__()
        self._observer = observer
        self._entry: Entry | None = root
        self._mode: Mode | None = None

    def run(self, call: Call, precautions: Precautions) -> Trail:
        observer = self._observer
        borrowed, counters = borrowed_tensors(call, precautions.copy, self.clone)
        self._boundary = call.boundary
        bases = bases_of(call, precautions.copy) if call.bases else {}
        start = self._advance(describe_start(bases | borrowed))
        for label, tensor in start.result.items():
            if label not in call.layout.shapes:  # A parameter gets its attributes anew later.
                vars(tensor).clear()
            self.add_varying(tensor)
        per_set = start.result | counters
        self._lender = lender = ReportingLender(precautions, self._before_write)
        # An observer must see a new copy being adapted. A copy holds the weights that sets share.
        shared = call.bases.keys() - start.result.keys()
        is_own = all([call.bases[name] is call.inventory.tensors[name] for name in shared])  # noqa: C419
        # The tapes of all lengths start with the same tensors, which the copy keeps alive.
        held = [
            t for n, t in start.result.items() if n in call.inventory.tensors or n in call.settings
        ]
        may_reuse = held and is_own and not (counters or observer)
        key = (*map(id, held), call.answers) if may_reuse else None
        self._copy = copy = module_copy.take(
            call.blueprint, key, partial(call.lend_state, per_set), lender, call.fn
        )
        result = evaluate(call, copy, per_set, lender, self, observer)
        end = self._advance(describe_end(self, result))
        self.keep_shared()
        if key is not None:
            module_copy.put_back(call.blueprint, key, copy)
        self._lender = self._mode = None  # type: ignore[assignment]  # No cycle keeps data alive.
        if call.boundary is not None:
            call.boundary.note([*bases.values(), *borrowed.values(), *self.shared])
        copies = [*map(self.clone, borrowed.values())]  # Backward may need these values.
        return Trail(end.records, [*bases.values(), *copies, *self.inputs], self.numbers, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in tape.UNTAPED:
            return func(*args, **kwargs) if kwargs else func(*args)
        numbers = len(self.numbers)
        description = self.describe_call(func, args, kwargs)
        entry = self._entry and self._entry.next.get(description)
        if entry is None:
            return self._run_shared(func, types, args, kwargs or {}, numbers)
        self._entry = entry
        result = self._answer(entry.result)
        if len(self.shared) > len(self.inputs):
            self.keep_shared()
        return result

    def _run_shared(self, func: Any, types: Any, args: Any, kwargs: Any, numbers: int) -> Any:
        given = tensors_in([*args, *kwargs.values()])
        varies = any(self.varies(tensor) or tensor.is_meta for tensor in given)
        self.forget_shared(numbers)
        if varies:
            other_way = spelled_out(func, args, kwargs, self.varies) or self._leave()
            with self:
                return other_way()
        if self._mode is None:
            self._mode = mode_for_shared_work(self._lender, self._copy)
            self._mode.boundary = self._boundary
        result, applied = None, self._mode.rules_applied
        try:
            result = self._mode.__torch_function__(func, types, args, kwargs)
        except (_OffTape, NeedsPrecautions):
            self._leave()
        except Exception as error:
            if self._observer is not None:
                self._observer.shared_call(func, args, kwargs, error, False)
            raise
        if self._observer is not None:
            by_rule = self._mode.rules_applied > applied
            self._observer.shared_call(func, args, kwargs, result, by_rule)
        return result if self._mode.pure else self._leave()

    def clone(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        if self._observer is not None:
            self._observer.shared_call(Tensor.clone, (tensor,), {}, copy, False)
        return copy

    def _before_write(self, tensor: Tensor) -> None:
        if shares_memory(tensor, self.inputs):  # The graph would read the new values too early.
            self._leave()
        if self._observer is not None:
            self._observer.before_write(tensor)

    def _leave(self) -> Any:
        self._entry = None  # In case a bare `except` in the user's code carries on.
        raise _OffTape

    def _advance(self, description: Hashable) -> Entry:
        self._entry = self._entry and self._entry.next.get(description)
        return self._entry or self._leave()

    def _answer(self, result: Any) -> Any:
        cls = type(result)
        if cls is tape.PythonValue:
            return result.value
        if cls is tape.Seen:
            number = result.number
            return self.varying[number - 1] if number > 0 else self.shared[~number]
        if cls is tape.Several:
            return result.cls([self._answer(item) for item in result.items])
        if cls is tape.Wrapped:
            result = _torch.wrap(self._answer(result.inner), result.wrapper)
        else:  # A new object, since the code may keep it or give it attributes.
            result = _torch.new_alias(result)
        self.varying.append(result)
        self.numbered[id(result)] = len(self.varying)
        return result

    def view_of(self, tensor: Tensor) -> Tensor | None:
        return _torch.view_base(tensor) if tensor.is_meta else None
