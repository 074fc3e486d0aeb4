"""From a batched graph to Python code that calls as few operators as it can."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.trace.graph import Graph, Node, Value, substitute
from hyperloss._engine.trace.simplify import pruned

aten = torch.ops.aten
# Where these keep the number of elements, they keep their order too.
_RESHAPES = {
    *(aten.reshape.default, aten.expand.default, aten.detach.default, aten.alias.default),
    *(aten.clone.default, aten.sum.dim_IntList),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.select.int),
}
_FILLS = {
    **dict.fromkeys([aten.ones_like.default, aten.ones.default, aten.new_ones.default], 1),
    **dict.fromkeys([aten.zeros_like.default, aten.zeros.default, aten.new_zeros.default], 0),
}
_FILL_VIEWS = {aten.reshape.default, aten.expand.default, aten.permute.default}
# These give their first operand if the second is 1. Adding 0 does not, since it turns -0.0 into 0.
_UNCHANGED_BY_ONE = {aten.mul, aten.div, aten.pow}
_LARGEST_FOLDED = 2**16  # Bytes.
# As methods of a tensor these take the same arguments, and are called in half the time.
_METHODS = frozenset(
    "add addcmul baddbmm bmm div exp expand mean mm mul neg permute pow relu reshape sigmoid "  # noqa: SIM905
    "sqrt sub sum tanh".split()
)


def simplified(graph: Graph) -> Graph:
    """`graph` without its constant, repeated and no-op operators, which are over half of them."""
    same: dict[Value, Value] = {}
    made_by: dict[Value, Node] = {}
    seen: dict[Any, Value] = {}
    fills: dict[Any, int] = {}  # The values that are all zeros or all ones.
    nodes, constants = [], dict(graph.constants)

    def resolved(argument: Any) -> Any:
        return substitute(argument, Value, lambda value: same.get(value, value))

    for node in graph.nodes:
        kwargs = {name: resolved(value) for name, value in node.kwargs.items()}
        node = node._replace(args=tuple(resolved(node.args)), kwargs=kwargs)
        if isinstance(result := node.result, Value):
            node = _merged_with_source(node, made_by)
            key = node.op, repr(substitute([*node.args, *node.kwargs.items()], Value, id))
            if (twin := _unchanged_operand(node, fills) or seen.get(key)) is not None:
                same[result] = twin
                continue
            seen[key], made_by[result] = result, node
            if node.op in _FILLS or (node.op in _FILL_VIEWS and node.args[0] in fills):
                fills[result] = _FILLS[node.op] if node.op in _FILLS else fills[node.args[0]]
                one = torch.full((), fills[result], dtype=result.dtype, device=result.device)
                constants[result] = one.expand(result.shape)
                continue
            if result.nbytes <= _LARGEST_FOLDED and constants.keys() >= {*node.operands()}:
                args, kwargs = node.arguments(constants)
                constants[result] = node.op(*args, **kwargs)
                continue
        nodes.append(node)
    graph = pruned(replace(graph, nodes=nodes, outputs=resolved(graph.outputs)))
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.operands())}
    return replace(graph, constants={v: t for v, t in constants.items() if v in used})


def _merged_with_source(node: Node, made_by: dict[Value, Node]) -> Node:
    """A reshape of a reshape is one reshape, and likewise for permutations of the axes."""
    source, result = next(iter(node.args), None), node.result
    if not (isinstance(source, Value) and isinstance(result, Value)):
        return node
    earlier, rank = made_by.get(source), len(source.shape)
    is_copy = node.op is _torch.TO_COPY and source.device == result.device
    is_whole = math.prod(source.shape) == math.prod(result.shape) and source.dtype == result.dtype
    if (node.op in _RESHAPES or is_copy) and is_whole:
        source = earlier.args[0] if earlier and earlier.op is aten.reshape.default else source
        return node._replace(op=aten.reshape.default, args=(source, result.shape), kwargs={})
    if node.op in (aten.transpose.int, aten.permute.default) and rank:
        order = [axis % rank for axis in node.args[1]] if len(node.args) == 2 else [*range(rank)]
        if len(node.args) == 3:
            a, b = node.args[1:]
            order[a], order[b] = order[b], order[a]
        if earlier and earlier.op is aten.permute.default:
            source, order = earlier.args[0], [earlier.args[1][axis] for axis in order]
        return node._replace(op=aten.permute.default, args=(source, order))
    return node


def _unchanged_operand(node: Node, fills: dict[Any, int]) -> Value | None:
    """The operand that the node merely hands on, if any."""
    kind, args, result = node.op.overloadpacket, node.args, node.result
    assert isinstance(result, Value)
    kept = None
    if kind is aten.reshape or (kind is aten.permute and args[1] == sorted(args[1])):
        kept = args[0]
    elif kind in _UNCHANGED_BY_ONE and len(args) == 2 and not node.kwargs:
        pairs = [args, args[::-1]] if kind is aten.mul else [args]
        kept = next((a for a, b in pairs if fills.get(b, b) == 1), None)
    fits = isinstance(kept, Value) and (kept.shape, kept.dtype) == (result.shape, result.dtype)
    return kept if fits else None


def straight_line(graph: Graph) -> Callable[..., Sequence[Tensor]]:
    """Code that frees each tensor after its last use, or has an operator write over it."""
    names = {value: f"x{i}" for i, value in enumerate([*graph.inputs, *graph.constants])}
    scope: dict[str, Any] = {names[value]: tensor for value, tensor in graph.constants.items()}
    lines = [f"def run({', '.join(names[value] for value in graph.inputs)}):"]

    def text(value: Any) -> str:
        if isinstance(value, Value):
            return names.setdefault(value, f"x{len(names)}")
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        scope[name := f"c{len(scope)}"] = value
        return name

    uses = Counter([*(v for node in graph.nodes for v in node.operands()), *graph.outputs])
    owners: set[Value] = set()  # The results that nothing else shares memory with.
    for node in graph.nodes:
        op, args, operands = node.op, node.args, [*node.operands()]
        uses.subtract(operands)
        if op.overloadpacket in (aten.add, aten.mul) and not node.kwargs and uses[args[0]]:
            args = args[::-1] if isinstance(args[1], Value) else args
        first: Any = next(iter(args), None)
        result = node.result
        is_free = isinstance(first, Value) and first in owners and not uses[first]
        if is_free and isinstance(result, Value) and operands.count(first) == 1:
            dtypes = {value.dtype for value in operands} - {torch.bool}
            if first.shape == result.shape and dtypes == {first.dtype} == {result.dtype}:
                op = _torch.in_place_twin(op) or op
        if node.op.is_view or not isinstance(result, Value):
            owners.difference_update(operands)
        else:
            owners.add(result)
        name = op.overloadpacket.__name__
        is_method = name.removesuffix("_") in _METHODS and isinstance(first, Value)
        function = getattr(_torch.TensorBase, name) if is_method else op
        parts = [*map(text, args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        if isinstance(result, list):
            target = f"[{', '.join(text(value) if value else '_' for value in result)}]"
        else:
            target = text(result) if result else "_"
        lines.append(f"    {target} = {text(function)}({', '.join(parts)})")
        if dead := {names[v] for v in operands if not uses[v] and v not in graph.constants}:
            lines.append(f"    del {', '.join(sorted(dead))}")
    # A result that took an operand's place has its strides too.
    lines.append(f"    return [{', '.join(f'{text(v)}.contiguous()' for v in graph.outputs)}]")
    exec(compile("\n".join(lines), "<hyperloss replay>", "exec"), scope)
    return scope.pop("run")
