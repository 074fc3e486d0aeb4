"""Running the user's code on one set, for its tape and its graph."""

import gc
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import is_continuous
from hyperloss._core.operations import tensors_in
from hyperloss._core.sizes import format_bytes
from hyperloss._engine.autograd import walking
from hyperloss._engine.call import Call
from hyperloss._engine.fallback import current_location
from hyperloss._engine.outcomes import Unsupported, no_kernel
from hyperloss._engine.sandbox.draws import Draws, Request, Seed
from hyperloss._engine.sandbox.lender import Lender, Precautions
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.sandbox.module_copy import ModuleCopy
from hyperloss._engine.sandbox.placeholder import Placeholder
from hyperloss._engine.trace import check, tape
from hyperloss._engine.trace.fixed_shapes import spelled_out
from hyperloss._engine.trace.graph import Node, Value, values_in
from hyperloss._engine.trace.tape import Reader, Record, Tapes
from hyperloss._engine.trace.tracer import READS_A_VALUE, Tracer
from hyperloss._engine.vmap.rules.values import CONSTRUCTORS, called_by_library
from hyperloss._torch.autocast import uncached_autocast

MOST_OPERATORS = 100_000
KEEPS_A_TENSOR = "it keeps a tensor beyond the call. Return it as `(loss, extra)` instead"
_USE_WHERE = "Choose between values with `torch.where`"

# Methods that give a Python value without reading a tensor's values.
_METADATA = frozenset(
    "stride is_contiguous is_complex is_conj element_size get_device ndimension nelement "  # noqa: SIM905
    "numel is_floating_point result_type type is_same_size".split()
)
# These read lengths straight from memory, where no tracer sees it.
_READ_LENGTHS = (_torch.PACK_SEQUENCE, _torch.PAD_SEQUENCE, torch.ctc_loss)
# Hoisted work needs no arena. It is bounded only because a recording holds all its results at once.
_HOISTED_SHARE = 1 / 8


class Limits(NamedTuple):
    """What is worth recording. A recording stops as soon as it passes these."""

    accepts: Callable[[Node], bool]
    operators: int
    bytes: float
    bound: str = ""  # Where the bytes come from, for `explain`.

    def under(self, memory_limit: int | None) -> "Limits":
        if memory_limit is None or memory_limit / 2 >= self.bytes:
            return self
        return self._replace(bytes=memory_limit / 2, bound=", which is half of `memory_limit`")


class RetraceWithSharedOps(BaseException):
    """The code must be recorded again, with more of its calls on shared tensors on the tape."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes  # To the `Tapes`.


class TooLong(Unsupported):
    """The code runs more operators than the limits allow."""


def record(call: Call, tapes: Tapes, lift: Collection[int], limits: Limits) -> None:
    """Add what the code does now to `tapes`.

    Args:
        lift: The positions of the Python numbers that should become inputs, where they can.
    """
    recorder = _Recorder(tapes, lift, limits)
    with _torch.saving_unseen(), _torch.replaying_views(), uncached_autocast():
        made = recorder.run(call, tapes.precautions)
    results = recorder.results
    del recorder
    for generation in range(3):
        if any(result() is not None for result in results):
            gc.collect(generation)
    if any(result() is not None for result in results):
        raise Unsupported(KEEPS_A_TENSOR)
    tapes.add(made)


class _CallTracer(Tracer):
    """Also follows what happens between torch calls, where `torch.func` moves axes."""

    def __init__(self) -> None:
        super().__init__()
        self.in_call = False
        self.bases: dict[int, Tensor] = {}  # Of the views that were made between calls, by id.
        self.shared: set[Value] = set()
        self.draws_unseen = False
        self.lender: Lender | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.lender is not None:
            self.lender.before_operator(op, args, kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.draws_unseen |= torch.Tag.nondeterministic_seeded in op.tags
        if not self.in_call:
            known = [self.values[id(t)][0] for t in tensors_in(args) if id(t) in self.values]
            if self.shared.issuperset(known):
                return
            if op.is_view and isinstance(result, Tensor):
                self.bases[id(result)] = self.bases.get(id(args[0]), args[0])
            elif op is not torch.ops.aten._unsafe_view.default:
                self.problem = "it computes outside Python, as in TorchScript"
        super().add(op, args, kwargs, result)


class _RecordedDraws(Draws):
    """Makes each random draw an input of the graph."""

    def __init__(self, randomness: str, tracer: Tracer) -> None:
        super().__init__(Seed(0), randomness, range(1), None, trial=True)
        self._tracer = tracer
        self.requests: list[Request] = []
        self.values: list[Value] = []

    def noise(
        self, sample: Callable[..., Tensor], shape: Sequence[int], device: torch.device
    ) -> Tensor:
        if _torch.transforms():
            raise Unsupported("it draws random numbers inside a torch.func transform")
        with self._tracer.paused():
            noise = super().noise(sample, shape, device).clone()
        self.requests.append(Request(sample, tuple(shape), device, self.operations))
        self.values.append(self._tracer.add_input(noise))
        return noise.clone()  # The code may write to it.

    def each(self, *args: Any) -> Tensor:
        raise Unsupported(
            "`randperm`, `poisson` and `binomial` are sampled set by set. "
            "Draw outside the call, and pass the values in"
        )


class _Recorder(Reader):
    def __init__(self, tapes: Tapes, lift: Collection[int], limits: Limits) -> None:
        super().__init__()
        self.steps: list[tuple[Hashable, Any]] = []
        self.results: list[weakref.ref[Tensor]] = []
        self._tapes, self._lift = tapes, lift
        self._makers: dict[int, Any] = {}  # By `memory_key`, the untaped function that made it.
        self._per_set: set[Value] = set()  # What is known to differ between sets.
        self._lines: dict[Any, str] = {}
        self._limits, self._bytes_left = limits, limits.bytes
        self._tracer = _CallTracer()
        self._shared_values: list[Value] = []
        self._lifted: dict[int, Value] = {}
        self._unknown: str | None = None
        self._written: list[Tensor] = []
        self._differentiates = False
        self._default_dtype = torch.get_default_dtype()
        # If part of a step will be hoisted, the limits hold for what the trained weights reach.
        self._stepped: set[Value] | None = None

    def run(self, call: Call, precautions: Precautions) -> Record:
        tracer, private = self._tracer, precautions.copy
        borrowed, counters = check.borrowed_tensors(call, private, self.clone)
        given = {
            label: rows[0].detach().clone().requires_grad_(call.requires_grad(label))
            for label, rows in call.stacked.items()
        }
        bases = check.bases_of(call, private)
        given |= {label: t.detach().requires_grad_(t.requires_grad) for label, t in bases.items()}
        given |= {
            label: t.detach().clone().requires_grad_(t.requires_grad)
            for label, t in borrowed.items()
        }
        inputs = [tracer.add_input(tensor) for tensor in given.values()]
        self._per_set.update(inputs[: len(call.stacked)])
        if call.hoists:
            trained = call.update.trained if call.update else ()
            self._stepped = {v for label, v in zip(given, inputs, strict=True) if label in trained}
        self._draws = draws = _RecordedDraws(call.randomness, tracer)
        lender = check.ReportingLender(precautions, self._written.append)
        try:
            with tracer:
                tracer.in_call = True
                per_set = call.by_name(given, exact_strides=True)
                per_set = {
                    label: t.clone() if label in private else t for label, t in per_set.items()
                }
                for name, label in zip(call.factored(), bases, strict=True):
                    per_set[name] = call.assemble(name, per_set.pop(label), per_set, lender)
                tracer.in_call = False
                with tracer.paused():
                    start = {label: self._describe_result(t) for label, t in per_set.items()}
                self.steps.append((check.describe_start(bases | borrowed), start))
                per_set |= counters
                state = call.lend_state(per_set, lender)
                with tracer.paused():
                    copy = ModuleCopy(call.blueprint, state, lender, call.fn)
                if not all(_is_plain(tensor) for tensor, _ in copy.stand_ins.pairs):
                    raise Unsupported("a parameter is sparse or a subclass")
                tracer.lender = lender
                mode = Mode(lender, draws, copy, recording=True)
                with mode:
                    result = check.evaluate(call, copy, per_set, lender, self)
            self._unknown = None
            self.steps.append((check.describe_end(self, result), None))
            self._add_shared_inputs()
            outputs = result.tensors()
            tracer.graph.outputs = [tracer.value_of(tensor) for tensor in outputs]
            self._check_problems()
            self._check_backward(outputs, mode)
        finally:
            self._written.clear()
            tracer.lender = None
        tracer.graph.inputs = [*draws.values, *inputs, *self._shared_values, *self._lifted.values()]
        constants = {i: number for i, number in enumerate(self.numbers) if i not in self._lifted}
        lifted = {i: value.dtype for i, value in self._lifted.items()}
        flags = [tensor.requires_grad for tensor in outputs]
        written = [value for label, value in zip(given, inputs, strict=True) if label in private]
        changing = [*written, *self._lifted.values()]
        graph, requests = tracer.graph, draws.requests
        return Record(self.steps, graph, requests, flags, constants, lifted, changing, self._lines)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, self._tracer
        if func in tape.UNTAPED:
            return func(*args, **kwargs)
        self._check_problems()
        with _torch.ignoring_function_modes():
            other_way = spelled_out(func, args, kwargs, self.varies)
        if other_way is not None:
            with self:
                return other_way()
        numbers, nodes, draws = len(self.numbers), len(tracer.graph.nodes), len(self._draws.values)
        with _torch.ignoring_function_modes():
            description = self.describe_call(func, args, kwargs)
            given = list(tensors_in([*args, *kwargs.values()]))
            shapes = [tensor.shape for tensor in given]
            varies = any(map(self.varies, given))
            self._add_shared_inputs()
            constants = len(tracer.graph.constants)
            if varies or func is _torch.MAKE_DUAL:
                self._check_call(func, given, varies)
                args = self._lifting(args) if len(self.numbers) > numbers else args

        tracer.in_call = True
        try:
            result = func(*args, **kwargs)
        except Exception:
            # The code may catch this and go on, which the tape could not repeat.
            tracer.problem = "it catches an error from a torch call" if varies else None
            self._discard(numbers, nodes)
            raise
        finally:
            tracer.in_call = False

        with _torch.ignoring_function_modes(), tracer.paused():
            made = [t for t in tensors_in([result]) if id(t) not in self.numbered]
            if is_opaque(func):
                tracer.problem = f"it calls {func.__name__}, which cannot be recorded"
            elif len(tracer.graph.constants) > constants and _lists_tensors(func, args, kwargs):
                # torch reads their values straight from memory, and the tracer sees a constant.
                tracer.problem = "it passes a list of tensors where torch expects numbers"
            is_arithmetic = self._tapes.with_shared_ops and any(map(is_continuous, made))
            wanted = is_arithmetic or (made and func in self._tapes.always_taped)
            wanted = wanted and not (self._unknown or tracer.problem)
            if varies or wanted or len(self._draws.values) > draws:
                if shapes != [tensor.shape for tensor in given]:
                    raise Unsupported("it changes the shape of a tensor in place")
                self._check_result(func, result)
                self._check_operators(given, nodes)
                self.steps.append((description, self._describe_result(result)))
                self.keep_shared()
            else:
                tracer.problem = None
                self._discard(numbers, nodes)
                new = {*map(_torch.memory_key, made)} - {*map(_torch.memory_key, given)}
                self._makers |= dict.fromkeys(new, func)
            self._check_writes()  # First, since a retrace with shared ops may remove a problem.
            self._check_problems()
        return result

    def view_of(self, tensor: Tensor) -> Tensor | None:
        return self._tracer.bases.get(id(tensor))

    def describe_unknown(self, value: Any) -> Hashable:
        kind = "sparse tensor or a subclass" if isinstance(value, Tensor) else type(value).__name__
        self._unknown = f"a {kind}"
        return super().describe_unknown(value)

    def _add_shared_inputs(self) -> None:
        for tensor in self.shared[len(self._shared_values) :]:
            self._shared_values.append(value := self._tracer.add_input(tensor))
            self._tracer.shared.add(value)

    def _discard(self, numbers: int, nodes: int) -> None:
        """Take the last call out of the graph: it is shared work, which every check does again."""
        tracer, self._unknown = self._tracer, None
        tracer.roll_back(nodes, self._shared_values[len(self.inputs) :])
        del self._shared_values[len(self.inputs) :]
        self.forget_shared(numbers)

    def _lifting(self, args: tuple[Any, Any]) -> tuple[Any, Any]:
        """The two operands, with a tensor in place of the number if that is known to change."""
        position, first = len(self.numbers) - 1, isinstance(args[0], Tensor)
        tensor, number = args if first else args[::-1]
        if position not in self._lift or tensor.dtype not in (torch.float32, torch.float64):
            return args
        with self._tracer.paused(), _torch.untransformed():
            scalar = torch.scalar_tensor(number, dtype=tensor.dtype, device=tensor.device)
        self._lifted[position] = self._tracer.add_input(scalar)
        return (tensor, scalar) if first else (scalar, tensor)

    def _describe_result(self, result: Any) -> Any:
        if isinstance(result, list | tuple) and any(True for _ in tensors_in(result)):
            return tape.Several(type(result), [self._describe_result(item) for item in result])
        if not isinstance(result, Tensor):
            return tape.PythonValue(result)
        if id(result) in self.numbered:
            return tape.Seen(self.numbered[id(result)])
        if wrapper := _torch.wrapper_of(result):
            made: Any = tape.Wrapped(self._describe_result(_torch.unwrapped(result)), wrapper)
        elif type(result) is Placeholder:
            made = torch.empty(result.shape, dtype=result.dtype, device="meta")
        elif _torch.is_ordinary(result):
            made = torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device="meta"
            )
        else:
            raise Unsupported("it makes a sparse tensor or a subclass")
        self.add_varying(result)
        self.results.append(weakref.ref(result))
        return made

    # The rest finds what a tape cannot stand for.

    def _check_call(self, func: Any, given: list[Tensor], varies: bool) -> None:
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad or func is _torch.MAKE_DUAL:
            if not ((varies and _torch.transforms()) or self._tapes.with_shared_ops):
                raise RetraceWithSharedOps(with_shared_ops=True)
            self._differentiates |= not _torch.transforms()
        if torch.get_default_dtype() != self._default_dtype:
            raise Unsupported("it changes the default dtype")
        if func is Tensor.__bool__ and not called_by_library():
            # For a shared value, the graph asserts that the code would take the same branch again.
            value = self._tracer.value_of(_torch.physical(given[0]))
            if value in self._per_set or self._tapes.prefers_shared_ops:
                raise Unsupported(f"it branches on a value that differs between sets. {_USE_WHERE}")
        sets_data = name == "__set__" and func.__self__.__name__ != "requires_grad"
        if sets_data or name == "detach_" or is_opaque(func):
            raise Unsupported(f"it calls {name}, which cannot be recorded")

    def _check_result(self, func: Any, result: Any) -> None:
        name = getattr(func, "__name__", "")
        no_parts = type(result) is tuple and not result  # As from `unbind` of an empty tensor.
        if result is None or no_parts or any(True for _ in tensors_in([result])):
            return
        is_property = name == "__get__" and type(result) in (bool, torch.device, torch.layout)
        if not (is_property or name in _METADATA or func is Tensor.__bool__):
            raise Unsupported(READS_A_VALUE)

    def _check_operators(self, given: list[Tensor], first: int) -> None:
        """Check the nodes from `first` on, which the last torch call added for `given` tensors."""
        tracer = self._tracer
        nodes = tracer.graph.nodes[first:]
        self._per_set.update(self._draws.values[-1:])
        for node in nodes:
            results = [*values_in(node.result)]
            if not self._per_set.isdisjoint(node.operands()):
                self._per_set.update(results)
            for subject in {node.op, *(value.dtype for value in results)} - self._lines.keys():
                self._lines[subject] = current_location(record.__code__) or ""
            is_hoisted = self._stepped is not None and self._stepped.isdisjoint(node.operands())
            if self._stepped is not None and not is_hoisted:
                self._stepped.update(results)
            if not (is_hoisted or self._limits.accepts(node)):
                raise no_kernel(node.op)
            if _has_dynamic_shape(node.op, node.args):
                raise Unsupported(f"the shape of a result depends on values. {_USE_WHERE}")
            if not node.op.is_view:
                made = sum(value.nbytes for value in results)
                self._bytes_left -= made * (_HOISTED_SHARE if is_hoisted else 1)
        if len(tracer.graph.nodes) > self._limits.operators:
            raise TooLong(f"one set runs more than {self._limits.operators:,} operators")
        if self._bytes_left < 0:
            size, bound = format_bytes(int(self._limits.bytes)), self._limits.bound
            raise Unsupported(f"one set's activations pass {size}{bound}. Use a smaller batch")
        used = {value for node in nodes for value in node.operands()}
        for tensor in given if nodes else ():
            is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.ndim == 1
            if is_index and tracer.value_of(_torch.physical(tensor)) not in used:
                raise Unsupported("it takes sizes from the values of a tensor")

    def _check_problems(self) -> None:
        if self._tracer.draws_unseen:
            raise Unsupported("it draws random numbers outside the engine's streams")
        if self._unknown:
            raise Unsupported(f"it passes {self._unknown} to torch")
        if self._tracer.problem:
            raise Unsupported(self._tracer.problem)

    def _check_writes(self) -> None:
        while self._written:
            written, taped = self._written.pop(), self._tapes.always_taped
            if check.shares_memory(written, self.shared):
                maker = self._makers.get(_torch.memory_key(written))
                if maker is not None and maker not in taped:
                    raise RetraceWithSharedOps(always_taped=taped | {maker})
                raise Unsupported("it writes to a tensor from outside the call. Write to a copy")

    def _check_backward(self, outputs: list[Tensor], mode: Mode) -> None:
        inputs = [tensor for tensor in self.shared if tensor.requires_grad]
        made = [_torch.physical(t) for t in (*outputs, *self.varying) if type(t) is not Placeholder]
        nodes = walking.behind(*made, until=[t.grad_fn for t in inputs])
        if not mode.pure or walking.has_custom_backward(nodes):
            raise Unsupported("it has hooks or a backward of its own, which may read any state")
        if self._differentiates and len(inputs) > 1 and not all(t.is_leaf for t in inputs):
            raise Unsupported("its call of autograd may reach tensors from before the call")


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Placeholder or _torch.is_ordinary(tensor)


def is_opaque(func: Any) -> bool:
    """Whether what it computes may depend on something that neither the tape nor the graph has."""
    if isinstance(func, FunctionType):
        return str(func.__module__).partition(".")[0] != "torch"
    return _torch.is_custom_operator(func) or func in _READ_LENGTHS


def _lists_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether any argument, or any one index among several, is a sequence that holds tensors."""
    if func in CONSTRUCTORS:  # Their rule stacks the tensors.
        return False
    if func in (Tensor.__getitem__, Tensor.__setitem__) and type(args[1]) is tuple:
        args = args[1]
    sequences = [arg for arg in (*args, *kwargs.values()) if not isinstance(arg, Tensor)]
    return any(True for _ in tensors_in(sequences))


def _has_dynamic_shape(op: Any, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:  # With integers alone, the shape is known.
        return any(index.dtype in (torch.bool, torch.uint8) for index in values_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags
