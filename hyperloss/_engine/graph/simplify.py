"""Turning a traced graph into a functional one, with no operator that its outputs do not need."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.graph.graph import Graph, values_in
from hyperloss._engine.graph.tracer import trace

aten = torch.ops.aten


def functional_graph(
    fn: Callable[..., Sequence[Tensor | None]], examples: Sequence[Tensor]
) -> Graph:
    """`fn` as a graph in which nothing is written in place, so that a view is as good as a copy."""
    graph = trace(fn, examples)
    if any(_torch.is_mutating(node.op) for node in graph.nodes):
        graph = trace(torch.func.functionalize(graph), examples)
    return _pruned(graph)


def decomposed(graph: Graph, examples: Sequence[Tensor], known: Container[Any]) -> Graph:
    """`graph`, with torch's decompositions in place of the operators that are not `known`."""
    table = {op: fn for op, fn in _torch.decompositions().items() if op not in known}
    if not any(node.op in table for node in graph.nodes):
        return graph
    return functional_graph(_pruned(trace(graph, examples, table)), examples)


def _pruned(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        has_effect = node.result is None or _torch.is_mutating(node.op)
        if has_effect or not needed.isdisjoint(values_in(node.result)):
            needed.update(node.operands())
            nodes.append(node)
    nodes.reverse()
    if not any(_torch.is_mutating(node.op) for node in nodes):
        # An executor picks its own strides, for which a view may not exist. A reshape always does.
        reshape = aten.reshape.default
        nodes = [node._replace(op=reshape) if node.op in _torch.VIEWS else node for node in nodes]
    return replace(graph, nodes=nodes)
