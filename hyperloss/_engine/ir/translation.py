"""From a functional ATen graph to `expressions`."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir import integers
from hyperloss._engine.ir.expressions import Expression, pointwise
from hyperloss._engine.ir.formulas import FORMULAS
from hyperloss._engine.ir.operators.table import TABLE, Checked, overload
from hyperloss._engine.ir.rewriting import rewritten
from hyperloss._engine.outcomes import Unsupported, no_kernel
from hyperloss._engine.trace.graph import Graph, Node, Value, values_in


def _overloads(names: str) -> frozenset[Any]:
    return frozenset(map(overload, names.split()))


_UNINITIALIZED = _overloads(
    "empty.memory_format empty_strided empty_like new_empty new_empty_strided"
)
# These do not read the values of their operand.
_FACTORIES = _UNINITIALIZED | _overloads(
    "zeros_like ones_like full_like new_zeros new_ones new_full zero fill.Scalar"
)
_NOT_FOR_INTEGERS = _overloads(
    "bitwise_not bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor pow.Tensor_Tensor "
    "pow.Scalar fmod.Tensor fmod.Scalar convolution avg_pool2d avg_pool3d "
    "scatter_reduce.two"
)
_MASKED = _overloads("index.Tensor index_put _index_put_impl")  # These may take a mask as an index.
_CAT = overload("cat")
_KNOWN = TABLE.keys() | _FACTORIES

_INTEGERS = (torch.int64, torch.int32)


class Translation(NamedTuple):
    dtype: torch.dtype  # Of all arithmetic.
    outputs: list[Expression | None]
    failures: list[Expression]  # Scalars, which are zero unless torch would raise an error.


@cache
def decompositions() -> dict[Any, Any]:
    """Torch's decompositions of the operators that have no entry in the table."""
    return {op: fn for op, fn in _torch.decompositions().items() if op not in _KNOWN}


def may_translate(node: Node) -> bool:
    """False if a recorded operator cannot be translated, even once its graph is simplified."""
    op = node.op
    if op in _KNOWN or op in FORMULAS or _torch.is_mutating(op) or not any(node.operands()):
        return True
    return op in decompositions()


def translate(graph: Graph, per_set: Sequence[bool]) -> Translation:
    ex.start_afresh()
    translator = _Translator(graph, per_set)
    with _torch.plain_torch():
        for node in graph.nodes:
            translator.add(node)
        outputs = [None if value is None else translator[value] for value in graph.outputs]
    for value in graph.outputs:
        if value is not None:
            translator.check_output(value)
    if not all(output.size for output in outputs if output is not None):
        raise Unsupported("it has no kernel for empty tensors")
    for x in ex.in_order([*filter(None, outputs), *translator.failures]):
        translator.check_indices(x)
    new = rewritten([*filter(None, outputs), *translator.failures])
    failures = [new[x] for x in translator.failures]
    return Translation(translator.dtype or torch.float32, [x and new[x] for x in outputs], failures)


class _Translator(dict[Value, Expression]):
    """Each value's expression. Operators that depend on no input are run at once, by torch."""

    def __init__(self, graph: Graph, per_set: Sequence[bool]) -> None:
        self.dtype: torch.dtype | None = None
        self.failures: list[Expression] = []
        self._constants, self._origins = dict(graph.constants), graph.origins
        self._types = [value.dtype for value in graph.inputs]
        self._inputs = {value: (i, per_set[i]) for i, value in enumerate(graph.inputs)}

    def __missing__(self, value: Value) -> Expression:
        if value in self._constants:
            self[value] = _constant(self._constants[value])
        else:
            self._check_type(value, is_copy=True)
            position, per_set = self._inputs[value]
            self[value] = ex.argument(position, value.shape, per_set)
        return self[value]

    def add(self, node: Node) -> None:
        op, operands = node.op, list(node.operands())
        if op in _FACTORIES or all(value in self._constants for value in operands):
            known = {v: v.zeros() for v in operands} if op in _FACTORIES else self._constants
            args, kwargs = node.arguments(known)
            result = op(*args, **kwargs)
            return node.store(result.zero_() if op in _UNINITIALIZED else result, self._constants)

        name = self._origins.get(op, op)
        if op not in TABLE or _needs_other_kernel(node):
            raise no_kernel(name)
        results = list(values_in(node.result))
        if not op.is_view and any(0 in v.shape for v in results + operands * (op is not _CAT)):
            raise Unsupported("it has no kernel for empty tensors")
        if dtype := integers.converted_to(node, self._constants):
            if not dtype.is_floating_point:
                raise Unsupported(f"an operand of {name} may wrap around in {dtype}")
            self._check_dtype(dtype)
        args, kwargs = node.arguments(self)
        try:
            found = TABLE[op](*args, **kwargs)
        except NotImplementedError:
            raise no_kernel(name, " with these arguments") from None
        if isinstance(found, Checked):
            self._require(found.condition)
            found = found.result
        node.store(found, self)
        for value in results:
            if self[value].shape != value.shape:
                raise no_kernel(name, " at this shape")
            self._check_type(value, op.is_view)
            if not (op.is_view or value.dtype.is_floating_point):
                self[value] = self._cast(self[value], value.dtype, operands)

    def check_output(self, value: Value) -> None:
        """An output may be a constant, whose type and size no operator has checked."""
        self._check_type(value, is_copy=True)
        if value.dtype in _INTEGERS:
            self._require(integers.is_small(self[value]))

    def check_indices(self, x: Expression) -> None:
        """The kernels check these too, but a step must know before it overwrites anything."""
        if x.kind in ("gather", "scatter"):
            axis = x.option if x.kind == "gather" else x.option[0]
            index = x.args[1].args[0] if x.args[1].kind == "axes" else x.args[1]
            if x.args[0].shape[axis] > 2 * integers.LIMIT and self.dtype != torch.float64:
                raise Unsupported("it indexes more elements than float32 can count")
            if index.kind != "constant":
                self._require(ex.is_index(index, x.args[0].shape[axis]))
        elif x.kind == "argument" and x.per_set and self._types[x.option] in _INTEGERS:
            self._require(integers.is_small(x))

    def _check_type(self, value: Value, is_copy: bool) -> None:
        if not (is_copy and value.dtype == torch.uint8):
            self._check_dtype(value.dtype)
        if value.device.type != "cpu":
            raise Unsupported(f"it has no kernels for {value.device.type}")

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if dtype in (torch.float32, torch.float64):
            self.dtype = self.dtype or dtype
            if dtype != self.dtype:
                raise Unsupported("it mixes float32 and float64. Use one of them throughout", dtype)
        elif dtype not in (torch.bool, *_INTEGERS):
            raise Unsupported(f"it has no kernels for {dtype}. Use float32 or int64", dtype)

    def _cast(self, x: Expression, dtype: torch.dtype, operands: list[Value]) -> Expression:
        """`x` is the result of an operator on `operands`."""
        if dtype == torch.bool:
            compares = x.kind == "pointwise" and x.option in ("eq", "ne", "lt", "le")
            return x if compares else pointwise("ne", x, 0)
        if ex.is_argmax(ex.before_reshape(x)) or (
            x.kind == "ranking" and x.args[0].size < integers.LIMIT
        ):
            return x
        self._require(integers.is_small(x))
        if any(value.dtype in _INTEGERS for value in operands):  # A count of bools only grows.
            for bound in integers.intermediates(x, [self[value] for value in operands]):
                self._require(integers.is_small(bound))
        return integers.truncated(x)

    def _require(self, condition: Expression) -> None:
        self.failures.append(ex.reduce_all("max", pointwise("eq", condition, 0)))


def _needs_other_kernel(node: Node) -> bool:
    """Whether the entry for this operator would be wrong for the node's dtypes."""
    if node.op in _MASKED:
        return any(index.dtype not in _INTEGERS for index in values_in(node.args[1]))
    return node.op in _NOT_FOR_INTEGERS and next(values_in(node.result)).dtype in _INTEGERS


def _constant(tensor: Tensor) -> Expression:
    """`tensor` as a constant in which only the axes along which the values differ take memory."""
    shape = tuple(tensor.shape)
    if tensor.is_complex() or not tensor.is_cpu:
        raise Unsupported(f"it has no kernels for {tensor.dtype} on {tensor.device.type}")
    if not tensor.numel():
        return ex.full(shape, 0)
    for axis in range(tensor.ndim):
        first = tensor.narrow(axis, 0, 1)
        if shape[axis] > 1 and (not tensor.stride(axis) or first.expand_as(tensor).equal(tensor)):
            tensor = first
    values = tensor.flatten().tolist()
    if len(values) == 1:
        return ex.full(shape, values[0])
    return ex.full(shape, ex.constant(values, tuple(tensor.shape)))
