"""Tracing the ATen operators that some code runs, below autograd and `torch.func`.

`make_fx` does this too, but takes over a millisecond for each operator, which a loop whose batch
size keeps changing would pay on every call. It also turns autograd's saved outputs into `detach`
nodes, so that its graphs cannot be differentiated again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.trace.graph import Graph, Node, Value, substitute, values_in

aten = torch.ops.aten

READS_A_VALUE = "it reads the value of a tensor in Python. Keep it a tensor"

# What to put in the graph in place of an operator. The first four change only a tensor's shape.
_REPLACED = {
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.lift_fresh.default: aten.lift_fresh_copy.default,
    _torch.ZERO_TENSOR: aten.zeros.default,
}
_TAKES_CONSTANT = (aten.lift_fresh.default, aten.lift_fresh_copy.default)  # From Python numbers.
_READS_VALUE = (_torch.READ_SCALAR, aten.is_nonzero.default)


class Tracer(_torch.OperatorMode):
    """Adds each operator to `graph`. If one cannot be added, `problem` says why.

    Args:
        decompositions: Functions to trace in place of some operators.
    """

    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]] | None = None) -> None:
        super().__init__()
        self.graph = Graph()
        self.problem: str | None = None
        self._decompositions = decompositions or {}
        self._paused = False
        # By id. The tensors are held, so that no id is used twice.
        self.values: dict[int, tuple[Value, Tensor]] = {}
        self._detached_from: dict[int, Tensor] = {}
        self._unpacked: dict[int, Tensor] = {}  # Those that were detached during a backward pass.

    def add_input(self, tensor: Tensor) -> Value:
        self.graph.inputs.append(value := self._new_value(tensor))
        return value

    def roll_back(self, nodes: int, inputs: Sequence[Value]) -> None:
        """Forget all but the first `nodes` operators, and some inputs."""
        gone = {value for node in self.graph.nodes[nodes:] for value in values_in(node.result)}
        gone.update(inputs)
        del self.graph.nodes[nodes:]
        keys = [key for key, (value, _) in self.values.items() if value in gone] if gone else []
        for key in keys:
            del self.values[key]
            self._detached_from.pop(key, None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or op in _torch.SHAPE_QUERIES:
            return op(*args, **kwargs)
        if op in self._decompositions or _torch.is_composite(op):
            first = len(self.graph.nodes)
            with self:
                result = self._decompositions.get(op, op.decompose)(*args, **kwargs)
            self.graph.origins |= {node.op: op for node in self.graph.nodes[first:]}
            if result is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        self.add(op, args, kwargs, result)
        return result

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if op in _READS_VALUE and type(result) is bool:
            # The code took a branch. The graph holds for the sets that would take the same one.
            with self:
                _torch.ASSERT(args[0] if result else args[0].logical_not())
            return
        if isinstance(result, Tensor) and result.is_meta:
            return  # Forward mode works out the shape of a tangent that is zero.
        if op in _TAKES_CONSTANT:
            self.graph.constants[self._new_value(args[0])] = args[0].clone()
        elif op is aten.detach.default:
            self._detached_from[id(result)] = args[0]
            if _torch.in_backward():
                self._unpacked[id(result)] = result
        elif op not in _REPLACED and (problem := _why_untraceable(op, result)):
            self.problem = self.problem or problem
        if isinstance(result, int | float):  # Not read from a tensor: a dtype's code, say.
            return
        args = tuple(substitute(args, Tensor, self.value_of))
        kwargs = {name: substitute(arg, Tensor, self.value_of) for name, arg in kwargs.items()}
        values = substitute(result, Tensor, self._new_value)
        node = Node(_REPLACED.get(op, op), args, kwargs, values, torch.is_grad_enabled())
        self.graph.nodes.append(node)

    def value_of(self, tensor: Tensor) -> Value:
        # Autograd saves an output by detaching it. Backward detaches that again, and gives it its
        # history back. Such a tensor stands for the original, and is not a constant.
        if id(tensor) in self._unpacked and tensor.requires_grad:
            tensor = self._detached_from[id(tensor)]
            while not tensor.requires_grad and id(tensor) in self._detached_from:
                tensor = self._detached_from[id(tensor)]
        if id(tensor) not in self.values and _torch.is_zero_tensor(tensor):
            options = {"dtype": tensor.dtype, "device": tensor.device}
            self.add(_torch.ZERO_TENSOR, [list(tensor.shape)], options, tensor)
        if id(tensor) not in self.values:
            self.problem = self.problem or "it gets a tensor by a route that cannot be followed"
            return Value(tensor)
        return self.values[id(tensor)][0]

    def _new_value(self, tensor: Tensor) -> Value:
        self.values[id(tensor)] = (value := Value(tensor)), tensor
        return value


_DECOMPOSE_A_MATRIX = ("aten::linalg_eig", "aten::_linalg_eigh", "aten::_linalg_svd")
_PROBLEMS = {
    torch.Tag.data_dependent_output: READS_A_VALUE,
    torch.Tag.inplace_view: "it changes the shape of a tensor in place",
}


def _why_untraceable(op: Any, result: Any) -> str | None:
    if op is aten.as_strided.default:  # A backend picks its own strides.
        return "it calls as_strided"
    if op.name() in _DECOMPOSE_A_MATRIX and any(part.is_complex() for part in result):
        return "torch checks the gradient of complex eigenvectors only where it is not recorded"
    if op.name() == "aten::_cdist_forward" and not result.numel():  # vmap misshapes its gradient.
        return "it takes distances in an empty batch"
    return next((_PROBLEMS[tag] for tag in op.tags if tag in _PROBLEMS), None)


@_torch.entry_point
def trace(
    fn: Callable[..., Sequence[Tensor | None]],
    examples: Sequence[Tensor],
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Graph:
    """The operators that `fn(*examples)` runs, with gradients off unless `fn` turns them on."""
    tracer = Tracer(decompositions)
    for example in examples:
        tracer.add_input(example)
    with _torch.plain_torch(), _torch.replaying_views(), torch.no_grad(), tracer:
        outputs = fn(*examples)
    tracer.graph.outputs = substitute(outputs, Tensor, tracer.value_of)
    if tracer.problem:
        raise Unsupported(tracer.problem)
    return tracer.graph
