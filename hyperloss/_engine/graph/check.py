"""Running the user's code against its tapes, with no arithmetic on anything that varies by set.

The code gets tensors on the meta device, and each of its calls is answered from the tape. It may
read any Python state on the way: if that changes what it computes, it leaves the tape.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine import outputs, rules, structure
from hyperloss._engine.call import Call
from hyperloss._engine.graph import tape
from hyperloss._engine.graph.tape import Reader, Record, Step, Tapes
from hyperloss._engine.losses import as_loss
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox import module_copy
from hyperloss._engine.sandbox.aliases import overlap
from hyperloss._engine.sandbox.draws import Draws, Seed
from hyperloss._engine.sandbox.guard import Guard, NeedsCopies, is_attribute, is_counter
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.sandbox.module_copy import ModuleCopy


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


def check(call: Call, tapes: Tapes) -> Trail | None:
    """None if the code leaves the tapes. If it fails, recording it again will show how."""
    checker = _Checker(tapes.root)
    try:
        return checker.run(call, tapes.private)
    except (_OffTape, NeedsCopies, Unsupported, Exception) as error:
        _torch.raise_hidden_interrupt(error)
        return None


def borrowed_tensors(call: Call, private: frozenset[str]) -> tuple[dict[str, Tensor], ...]:
    """The shared tensors that the code writes to. Each set needs its own, except of counters."""
    if not private:
        return {}, {}
    shared = call.shared_tensors()
    _check_apart(shared | call.stacked, private)
    found = {label: t for label, t in shared.items() if label in private}
    counters = {label: t.clone() for label, t in found.items() if is_counter(t)}
    return {label: t for label, t in found.items() if label not in counters}, counters


def _check_apart(tensors: dict[str, Tensor], private: frozenset[str]) -> None:
    """The graph takes each input to have memory of its own."""
    by_memory: dict[int, list[str]] = {}
    for label, tensor in tensors.items():
        by_memory.setdefault(_torch.memory_key(tensor), []).append(label)
    for labels in by_memory.values() if len(by_memory) < len(tensors) else ():
        for written, other in product(private.intersection(labels), labels):
            a, b = tensors[written], tensors[other]
            if a is not b and overlap(a, b):
                raise Unsupported("it writes to a tensor that shares its memory with another")


def describe_start(borrowed: dict[str, Tensor]) -> Hashable:
    return tuple([(label, tape.specification(tensor)) for label, tensor in borrowed.items()])


def describe_end(reader: Reader, result: Result) -> Hashable:
    return tuple(map(reader.describe, result.tensors()))


def evaluate(
    call: Call, copy: ModuleCopy, per_set: dict[str, Tensor], guard: Guard, reader: Reader
) -> Result:
    """Run the call's function on the private `copy`, under `reader`."""
    args, kwargs = call.lend_arguments(per_set, guard, copy)
    reader.replaced = copy.replaced
    with reader:
        fn = call.function_for(copy, guard)
        result = rules.call(() if copy.reused else copy.copies, fn, copy.model, *args, **kwargs)
        leaves, node = outputs.split(as_loss(result) if call.is_loss else result)
        return Result(leaves, node, call.final_buffers(copy.tensors, copy.assigned(), guard))


class WriteGuard(Guard):
    """A guard for tensors that have been copied already. It reports each write to `on_write`."""

    def __init__(self, private: frozenset[str], on_write: Callable[[Tensor], None]) -> None:
        super().__init__(private, None)
        self._on_write = on_write

    def lend(self, label: str, tensor: Tensor, owner: str = "module") -> Tensor:
        if label in self.private and is_attribute(label):
            raise NeedsCopies([label])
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


class _Checker(Reader):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step: Step | None = step
        self._mode: Mode | None = None

    def run(self, call: Call, private: frozenset[str]) -> Trail:
        borrowed, counters = borrowed_tensors(call, private)
        self._boundary = call.boundary
        start = self._advance(describe_start(borrowed))
        for label, tensor in start.result.items():
            if label not in call.layout.shapes:  # A parameter gets its attributes anew later.
                vars(tensor).clear()
            self.add_varying(tensor)
        per_set = start.result | counters
        self._guard = guard = WriteGuard(private, self._before_write)
        self._copy = copy = module_copy.take(
            call.blueprint, start, partial(call.lend_state, per_set), guard, call.fn
        )
        result = evaluate(call, copy, per_set, guard, self)
        end = self._advance(describe_end(self, result))
        self.keep_shared()
        if not counters:
            module_copy.put_back(call.blueprint, start, copy)
        self._guard = self._mode = None  # type: ignore[assignment]  # No cycle keeps data alive.
        if call.boundary is not None:
            call.boundary.note([*borrowed.values(), *self.shared])
        copies = [tensor.clone() for tensor in borrowed.values()]  # Backward may need these values.
        return Trail(end.records, copies + self.inputs, self.numbers, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in tape.UNTAPED:
            return func(*args, **kwargs) if kwargs else func(*args)
        numbers = len(self.numbers)
        description = self.describe_call(func, args, kwargs)
        step = self._step and self._step.next.get(description)
        if step is None:
            return self._run_shared(func, types, args, kwargs or {}, numbers)
        self._step = step
        result = self._answer(step.result)
        if len(self.shared) > len(self.inputs):
            self.keep_shared()
        return result

    def _run_shared(self, func: Any, types: Any, args: Any, kwargs: Any, numbers: int) -> Any:
        given = tensors_in([*args, *kwargs.values()])
        if any(self.varies(tensor) or tensor.is_meta for tensor in given):
            self._leave()
        self.forget_shared(numbers)
        if self._mode is None:
            draws = _NoDraws(Seed(0), "different", range(1), None, trial=True)
            self._mode = Mode(self._guard, draws, self._copy)
            self._mode.boundary = self._boundary
        try:
            result = self._mode.__torch_function__(func, types, args, kwargs)
        except (_OffTape, NeedsCopies):
            self._leave()
        return result if self._mode.pure else self._leave()

    def _before_write(self, tensor: Tensor) -> None:
        if shares_memory(tensor, self.inputs):  # The graph would read the new values too early.
            self._leave()

    def _leave(self) -> Any:
        self._step = None  # In case a bare `except` in the user's code carries on.
        raise _OffTape

    def _advance(self, description: Hashable) -> Step:
        self._step = self._step and self._step.next.get(description)
        return self._step or self._leave()

    def _answer(self, result: Any) -> Any:
        cls = type(result)
        if cls is tape.Constant:
            return result.value
        if cls is tape.Seen:
            return (
                self.varying[result.number - 1]
                if result.number > 0
                else self.shared[~result.number]
            )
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
