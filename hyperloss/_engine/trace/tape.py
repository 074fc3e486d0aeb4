"""The torch calls that the user's code makes, in a form that is quick to compare.

Only calls that may differ between sets are on the tape. The others run as usual on every call,
once for all sets, and the tensors that they give are inputs of the graph like any other.

The tapes of one kind of call form a tree, which forks where the code has been seen to do different
things. The way from one `Entry` to the next is the description of a call.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._core.forking import cached_property
from hyperloss._engine.sandbox.draws import Request
from hyperloss._engine.sandbox.lender import NO_PRECAUTIONS, Precautions
from hyperloss._engine.trace.graph import Graph, Node, Value

# These run as they are. A tensor answers for its shape whether it has values or not, and a setter
# must work even when the code is being stopped, or `no_grad` would stay on.
UNTAPED = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
    + [*_torch.SETTERS]
)

# A Python number among the first two arguments of these can become an input of the graph.
ARITHMETIC = frozenset(
    getattr(owner, spelling.format(name))
    for name in ("add", "sub", "mul", "div", "truediv", "pow", "lt", "le", "gt", "ge")
    for spelling in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    for owner in (torch, Tensor)
    if hasattr(owner, spelling.format(name))
)

_CONSTANTS = frozenset(
    {type(None), type(...), bool, int, str, torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)


@dataclass(eq=False)
class Record:
    """What one set computes, for code that has followed one tape to its end.

    The graph takes the random draws, the call's per-set tensors, the bases of its factored weights,
    the shared tensors in the order in which the tape meets them, and then the lifted numbers. It
    gives the tensors of the result, and then the new buffers.
    """

    steps: list[tuple[Hashable, Any]]  # The description of each call on the tape, and its result.
    graph: Graph
    requests: list[Request]
    differentiable: list[bool]  # For each output.
    # The Python numbers in arithmetic, by position: those that are constants of the graph, and
    # those that were seen to change, which are lifted to inputs of this dtype.
    constants: dict[int, float]
    lifted: dict[int, torch.dtype]
    changing: list[Value]  # The inputs that the code writes to, and the lifted numbers.
    lines: dict[Any, str]  # Where the user's code first meets each operator and dtype.
    hoisted: Sequence[bool] = ()  # For the last inputs, if `hoist` added any: which are per set.
    programs: dict[Hashable, Any] = field(default_factory=dict)  # What backends have built.

    @cached_property
    def bytes(self) -> int:
        """What one set allocates in all."""
        return sum(value.nbytes for value in self.graph.allocated())

    @cached_property
    def operators(self) -> dict[Any, Node]:
        """Each operator in the graph, with a node that runs it."""
        return {node.op: node for node in self.graph.nodes}

    @cached_property
    def has_float16(self) -> bool:
        return any(value.dtype == torch.float16 for value in self.graph.allocated())

    @cached_property
    def multiplications(self) -> int:
        return self.graph.multiplications()

    @cached_property
    def bytes_per_operator(self) -> float:
        return self.bytes / max(len(self.graph.allocated()), 1)


class Entry:
    """One call on a tape."""

    __slots__ = ("next", "records", "result")

    def __init__(self, result: Any = None) -> None:
        self.result = result  # What it returns: a tensor on the meta device, or a class below.
        self.next: dict[Hashable, Entry] = {}
        self.records: list[Record] = []  # At the end of a tape. They differ in their numbers.


class PythonValue(NamedTuple):
    value: Any


class Seen(NamedTuple):
    """A tensor that the code already has, such as the result of an in-place operation."""

    number: int


class Wrapped(NamedTuple):
    """A tensor inside a `torch.func` transform of the user's."""

    inner: Any
    wrapper: _torch.Wrapper


class Several(NamedTuple):
    cls: Any
    items: list[Any]


@dataclass(eq=False)
class Tapes:
    """All that is known of one kind of call."""

    precautions: Precautions = NO_PRECAUTIONS
    # Whether arithmetic on shared tensors is on the tape too, as autograd inside the code needs.
    with_shared_ops: bool = False
    prefers_shared_ops: bool = False  # Whether that is only so that it can be hoisted.
    # These functions are always on the tape, because the code writes to what they give.
    always_taped: frozenset[Any] = frozenset()
    root: Entry = field(default_factory=Entry)
    count: int = 0  # Of records.
    latest: Record | None = None

    def add(self, record: Record) -> None:
        entry = self.root
        for description, result in record.steps:
            entry = entry.next.setdefault(description, Entry(result))
        entry.records.insert(0, record)
        self.count, self.latest = self.count + 1, record

    def start_over(self, **changes: Any) -> None:
        vars(self).update(changes, root=Entry(), count=0, latest=None)


class Reader(TorchFunctionMode):
    """Describes torch calls, for both recording and checking.

    A tensor is described by the order of its first appearance: from 1 up if it may differ between
    sets, and from -1 down if it is shared. A shared one is first described by its shape and type.
    """

    def __init__(self) -> None:
        super().__init__()
        self.replaced: dict[int, str] = {}  # The module's tensors that the sets stand in for.
        self.numbered: dict[int, int] = {}  # By id.
        self.varying: list[Tensor] = []
        self.shared: list[Tensor] = []
        self.inputs: list[Tensor] = []  # What the graph gets for each of `shared`.
        self.numbers: list[float] = []

    def view_of(self, tensor: Tensor) -> Tensor | None:
        """For a tensor that no torch call gave: the varying one that it is a view of, if any."""
        raise NotImplementedError

    def clone(self, tensor: Tensor) -> Tensor:
        """A copy of a shared tensor, to be used in its place."""
        return tensor.clone()

    def describe_call(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        get, describe = self.numbered.get, self.describe
        if func in ARITHMETIC and len(args) == 2:
            describe = self._describe_operand
        parts = [get(id(arg)) or describe(arg) for arg in args]
        if kwargs:
            parts += [(name, self.describe(value)) for name, value in kwargs.items()]
        return func, _torch.ambient_state(), torch.get_default_dtype(), *parts

    def describe(self, value: Any) -> Hashable:
        cls: Any = type(value)
        if cls in _CONSTANTS:
            return cls, value
        if isinstance(value, Tensor):
            return self.numbered.get(id(value)) or self._describe_new(value)
        if isinstance(value, float):
            return value.hex()  # NaN equals itself, and the two zeros differ.
        if isinstance(value, list | tuple):
            return cls, *map(self.describe, value)
        if cls is slice:
            return cls, *map(self.describe, (value.start, value.stop, value.step))
        if isinstance(value, Real):  # One of NumPy's.
            return cls, repr(value)
        return self.describe_unknown(value)

    def describe_unknown(self, value: Any) -> Hashable:
        return object()  # It equals no other description.

    def _describe_operand(self, value: Any) -> Hashable:
        if type(value) is int or isinstance(value, float):
            self.numbers.append(value)
            return type(value) is int, "number"
        return self.describe(value)

    def _describe_new(self, tensor: Tensor) -> Hashable:
        # `torch.func` wraps tensors, and moves their axes, without any torch call.
        if wrapper := _torch.wrapper_of(tensor):
            description: Hashable = wrapper, self.describe(_torch.unwrapped(tensor))
        elif (base := self.view_of(tensor)) is not None:
            offset = tensor.storage_offset() - base.storage_offset()
            description = self.describe(base), type(tensor), tensor.shape, tensor.stride(), offset
        elif _torch.is_ordinary(tensor) and not (tensor.is_meta or tensor.is_nested):
            self.shared.append(tensor)
            self.numbered[id(tensor)] = -len(self.shared)
            return *specification(tensor), tensor.is_leaf, id(tensor) in self.replaced
        else:
            return self.describe_unknown(tensor)
        self.add_varying(tensor)
        return description

    def add_varying(self, tensor: Tensor) -> None:
        self.varying.append(tensor)
        self.numbered[id(tensor)] = len(self.varying)

    def varies(self, tensor: Tensor) -> bool:
        return self.numbered.get(id(tensor), 0) > 0

    def keep_shared(self) -> None:
        """The last call is on the tape, so the shared tensors that it met are inputs."""
        for tensor in self.shared[len(self.inputs) :]:
            if _torch.owns_memory(tensor):
                self.inputs.append(tensor)
            else:  # NumPy may write to it unseen, so each use takes the values of that moment.
                self.inputs.append(self.clone(tensor))
                del self.numbered[id(tensor)]

    def forget_shared(self, numbers: int) -> None:
        """The last call is not on the tape. `numbers` is how many there were before it."""
        while len(self.shared) > len(self.inputs):
            del self.numbered[id(self.shared.pop())]
        del self.numbers[numbers:]


def specification(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
