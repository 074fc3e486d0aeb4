"""Turning a traced graph into a functional one, with no operator that its outputs do not need."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.trace.graph import Graph, Node, Value, values_in
from hyperloss._engine.trace.tracer import trace

aten = torch.ops.aten


def functional_graph(
    fn: Callable[..., Sequence[Tensor | None]], examples: Sequence[Tensor]
) -> Graph:
    """`fn` as a graph in which nothing is written in place, so that a view is as good as a copy."""
    graph = _out_of_place(trace(fn, examples))
    if any(_torch.is_mutating(node.op) for node in graph.nodes):
        graph = trace(torch.func.functionalize(graph), examples)
    return pruned(graph)


def _out_of_place(graph: Graph) -> Graph:
    """A write to a tensor that has no views can simply make a new one, which saves a trace."""
    nodes, unaliased = [], set[Value]()
    for node in graph.nodes:
        first = next(node.operands(), None)
        if _torch.is_mutating(node.op):
            twin = _torch.out_of_place_twin(node.op)
            dtypes = {value.dtype for value in node.operands()} - {torch.bool}
            if twin is None or first not in unaliased or dtypes - {first.dtype}:
                return graph
            node = node._replace(op=twin)
        if node.op.is_view or node.op in _torch.VIEWS:
            unaliased.discard(first)
        else:
            unaliased.update(values_in(node.result))
        nodes.append(node)
    return replace(graph, nodes=nodes)


def decomposed(
    graph: Graph, examples: Sequence[Tensor], table: Mapping[Any, Callable[..., Any]]
) -> Graph:
    """`graph`, with each operator that is in `table` replaced by what its function there runs."""
    if not any(node.op in table for node in graph.nodes):
        return graph
    traced = trace(graph, examples, table)
    return replace(functional_graph(pruned(traced), examples), origins=traced.origins)


def _for_any_strides(node: Node) -> Node:
    """A backend picks its own strides, for which a view may not exist. A reshape always does."""
    if node.op in _torch.VIEWS:
        return node._replace(op=aten.reshape.default)
    if node.op is aten.slice_scatter.default and len(node.args) > 4 and node.args[4] == sys.maxsize:
        # This end stands for "all", and overflows under vmap.
        whole, _, dim, *_ = node.args
        return node._replace(args=(*node.args[:4], whole.shape[dim], *node.args[5:]))
    return node._replace(kwargs={}) if node.op is aten.clone.default else node


def pruned(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        has_effect = node.result is None or _torch.is_mutating(node.op)
        if has_effect or not needed.isdisjoint(values_in(node.result)):
            needed.update(node.operands())
            nodes.append(node)
    nodes.reverse()
    if not any(_torch.is_mutating(node.op) for node in nodes):
        nodes = list(map(_for_any_strides, nodes))
    return replace(graph, nodes=nodes)
