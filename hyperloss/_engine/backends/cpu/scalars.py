"""Work on a set's float64 scalars in a graph that is otherwise float32.

A kernel has one dtype, but a setting such as a dropout rate is a Python float. So torch does that
work first, for all sets at once, and the kernel gets what it is converted to.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from hyperloss._engine.trace.graph import Graph, Value, aten, values_in


def split_off(graph: Graph, per_set: Sequence[bool]) -> tuple[Graph | None, Graph]:
    """A graph of that work, if there is any, and the rest, which takes its results as inputs."""
    known = {value for value, flag in zip(graph.inputs, per_set, strict=True) if flag}
    known = {value for value in known if not value.shape}
    if not any(value.dtype == torch.float32 for value in graph.allocated()):
        return None, graph
    own, rest, results = [], [], list[Value]()
    for node in graph.nodes:
        operands = [*node.operands()]
        is_scalar = operands and known.issuperset(operands)
        is_elementwise = torch.Tag.pointwise in node.op.tags or node.op is aten._to_copy.default
        made = [*values_in(node.result)]
        if is_scalar and is_elementwise and torch.float64 in [v.dtype for v in operands + made]:
            own.append(node)
            results += made
            known.update(made)
        else:
            rest.append(node)
    if not own:
        return None, graph
    used = {value for node in rest for value in node.operands()}.union(graph.outputs)
    results = [value for value in results if value in used]
    first = Graph(graph.inputs, {}, own, [*results])
    return first, replace(graph, inputs=[*graph.inputs, *results], nodes=rest)
