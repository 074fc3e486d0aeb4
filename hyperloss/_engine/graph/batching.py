"""From one set's graph to one for a tile of sets, and from a graph to straight-line code."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from hyperloss import _torch
from hyperloss._engine.graph.graph import Graph, Node, Value, substitute, values_in
from hyperloss._engine.graph.program import under_vmap
from hyperloss._engine.graph.simplify import decomposed, functional_graph, pruned

aten = torch.ops.aten
# Where these keep the number of elements, they keep their order too.
_RESHAPES = {
    *(aten.reshape.default, aten.expand.default, aten.detach.default, aten.alias.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.select.int),
}
# vmap multiplies a bias by 1, in a kernel of its own.
_SIMPLER = {
    aten.addmm.default: lambda bias, left, right, **scales: (
        NotImplemented if scales else torch.mm(left, right) + bias
    )
}


def batched(
    graph: Graph, examples: Sequence[Tensor], per_set: Sequence[bool], size: int
) -> tuple[Graph, list[Tensor]]:
    """The operators that vmap runs for `size` sets, and inputs for them.

    The new graph takes contiguous inputs. Its outputs are those of `graph` that are not None. Each
    is contiguous, and has memory of its own.
    """
    kernel = under_vmap(decomposed(graph, examples, _SIMPLER), examples, per_set)

    def run(*inputs: Tensor) -> list[Tensor]:
        return [output for output in kernel(inputs, size, None) or () if output is not None]

    with _torch.plain_torch(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        tile = [
            (example.expand(size, *example.shape) if flag else example).detach().contiguous()
            for example, flag in zip(examples, per_set, strict=True)
        ]
        return _with_own_outputs(_without_no_ops(functional_graph(run, tile)), tile), tile


def _with_own_outputs(graph: Graph, examples: Sequence[Tensor]) -> Graph:
    taken = set(map(_torch.memory_key, [*examples, *graph.constants.values()]))
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for i, output in enumerate(graph(*examples)):
        if _torch.memory_key(output) in taken or not output.is_contiguous():
            copy, options = Value(output), {"memory_format": torch.contiguous_format}
            nodes.append(Node(aten.clone.default, (outputs[i],), options, copy, False))
            outputs[i] = copy
        taken.add(_torch.memory_key(output))
    return replace(graph, nodes=nodes, outputs=outputs)


def _without_no_ops(graph: Graph) -> Graph:
    """Over half of the operators that vmap runs change nothing, or only reshape a reshape."""
    same: dict[Value, Value] = {}
    reshaped_from: dict[Value, Value] = {}
    nodes = []

    def resolved(argument: Any) -> Any:
        return substitute(argument, Value, lambda value: same.get(value, value))

    for node in graph.nodes:
        kwargs = {name: resolved(value) for name, value in node.kwargs.items()}
        node = node._replace(args=tuple(resolved(node.args)), kwargs=kwargs)
        result, source = node.result, next(iter(node.args), None)
        if not (isinstance(result, Value) and isinstance(source, Value)):
            nodes.append(node)
            continue
        keeps_size = math.prod(source.shape) == math.prod(result.shape)
        if node.op in _RESHAPES and keeps_size:
            source = reshaped_from.get(source, source)
            if source.shape == result.shape:
                same[result] = source
                continue
            reshaped_from[result] = source
            node = node._replace(op=aten.reshape.default, args=(source, result.shape), kwargs={})
        nodes.append(node)
    return pruned(replace(graph, nodes=nodes, outputs=resolved(graph.outputs)))


def straight_line(graph: Graph) -> Callable[..., Sequence[Tensor]]:
    """Generated code that calls each operator in turn, and frees each tensor after its last use."""
    code, holder = fx.Graph(), torch.nn.Module()
    known: dict[Value, Any] = {v: code.placeholder(f"x{i}") for i, v in enumerate(graph.inputs)}
    for i, (value, tensor) in enumerate(graph.constants.items()):
        setattr(holder, f"constant{i}", tensor)
        known[value] = code.get_attr(f"constant{i}")
    for node in graph.nodes:
        args, kwargs = node.arguments(known)
        result = code.call_function(node.op, tuple(args), kwargs)
        if isinstance(parts := node.result, list):
            items = [code.call_function(operator.getitem, (result, i)) for i in range(len(parts))]
        node.store(items if isinstance(parts, list) else result, known)
    code.output([known[value] for value in values_in(graph.outputs)])
    return fx.GraphModule(holder, code).forward
