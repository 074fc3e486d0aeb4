"""A list of ATen operators that can be run again."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.convolution import FORMULAS

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


class Value:
    """Stands for one tensor in a graph."""

    __slots__ = ("device", "dtype", "shape")

    def __init__(self, like: Tensor) -> None:
        self.shape, self.dtype, self.device = tuple(like.shape), like.dtype, like.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


class Node(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Value | list[Value | None] | None
    grad_enabled: bool

    def operands(self) -> Iterator[Value]:
        return values_in([*self.args, *self.kwargs.values()])

    def arguments(self, known: Mapping[Value, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Its args and kwargs, with what `known` holds in place of each `Value`."""
        get = known.__getitem__
        kwargs = {name: substitute(value, Value, get) for name, value in self.kwargs.items()}
        return substitute(self.args, Value, get), kwargs

    def store(self, result: Any, known: dict[Value, Any]) -> None:
        if isinstance(self.result, Value):
            known[self.result] = result
        elif self.result:
            pairs = zip(self.result, result, strict=True)
            known.update({value: part for value, part in pairs if value is not None})


@dataclass
class Graph:
    """Traced operators, with their in-place writes, `detach` and the grad mode of each.

    Running it under autograd therefore gives the derivatives of the code that was traced.
    """

    inputs: list[Value] = field(default_factory=list)
    constants: dict[Value, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value | None] = field(default_factory=list)
    # For an operator that came out of a decomposition, the one that was decomposed.
    origins: dict[Any, Any] = field(default_factory=dict)
    # What to run in place of some operators. A backend may have its own.
    formulas: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)

    def allocated(self) -> list[Value]:
        """The results that are not views."""
        return [v for node in self.nodes if not node.op.is_view for v in values_in(node.result)]

    def multiplications(self) -> int:
        """How many multiplications its matrix products and convolutions take."""
        total = 0
        for op, args, _, result, _ in self.nodes:
            if isinstance(result, Value) and op in (*_PRODUCTS, aten.convolution.default):
                depth = args[-1].shape[-2] if op in _PRODUCTS else math.prod(args[1].shape[1:])
                total += math.prod(result.shape) * depth
        return total

    def __call__(self, *inputs: Tensor) -> list[Any]:
        known = self.constants | dict(zip(self.inputs, inputs, strict=True))
        grad_enabled, formulas = torch.is_grad_enabled(), {}
        if _torch.operators_are_watched() and not _torch.transformed():  # It is being traced.
            formulas = {**(FORMULAS if grad_enabled else {}), **self.formulas}
        for node in self.nodes:
            (args, kwargs), op = node.arguments(known), formulas.get(node.op, node.op)
            if grad_enabled and not node.grad_enabled:
                with torch.no_grad():
                    node.store(op(*args, **kwargs), known)
            else:
                node.store(op(*args, **kwargs), known)
        return [None if value is None else known[value] for value in self.outputs]


def substitute(value: Any, cls: type, replace: Callable[[Any], Any]) -> Any:
    """An operator's argument or result, with each instance of `cls` replaced."""
    if isinstance(value, cls):
        return replace(value)
    if isinstance(value, (list, tuple)):
        return [item if type(item) is int else substitute(item, cls, replace) for item in value]
    return value


def values_in(value: Any) -> Iterator[Value]:
    if isinstance(value, Value):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from values_in(item)
