"""An ordinary autograd graph of K sets, behind one node whose backward can leave sets out."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.left_out import (
    Gradients,
    active_sets,
    is_readable,
    partial_derivatives,
    without_left_out,
)
from hyperloss._engine.autograd.node import attach

Rows = list[int] | None  # The indices of some sets. None is all of them.


class InnerGraph(NamedTuple):
    """An ordinary autograd graph of K sets, which the caller sees as one node."""

    results: Gradients
    inputs: Sequence[Tensor]
    results_per_set: Sequence[bool]  # Others are shared, or in a derivative, sums over the sets.
    inputs_per_set: Sequence[bool]
    # `again(inputs, rows)` computes the results anew. Rows of other sets may be left as zeros.
    again: Callable[[Sequence[Tensor], Rows], Gradients]
    is_derivative: bool = False  # Whether it is the graph of a backward pass.
    active: Tensor | None = None  # If so, the sets that took part.


def behind_one_node(graph: InnerGraph, inputs: Sequence[Tensor]) -> Sequence[Any]:
    """The graph's results, as a function of the `inputs` that its own inputs stand for."""
    # The backward pass of a gradient crosses the forward's graph too, so neither may free it.
    retains = graph.is_derivative or not all(t.is_leaf for t in graph.inputs)

    def backward(node: Any, _: Any, grad_outputs: Gradients) -> Gradients:
        nonlocal retains
        create_graph = torch.is_grad_enabled()
        retains |= create_graph
        needs = [_torch.will_execute(parent) for parent, _ in node.next_functions]
        retain_graph = retains or _torch.keeps_graph()
        return _backward(graph, inputs, needs, grad_outputs, create_graph, retain_graph)

    outputs = [None if result is None else result.detach() for result in graph.results]
    flags = [result is not None and result.requires_grad for result in graph.results]
    return attach(outputs, inputs, backward, differentiable=flags)


def _backward(
    graph: InnerGraph,
    outer: Sequence[Tensor],
    needs: Sequence[bool],
    grad_outputs: Sequence[Any],
    create_graph: bool,
    retain_graph: bool,
) -> Sequence[Any]:
    by_set = list(compress(grad_outputs, graph.results_per_set))
    has_sum = graph.is_derivative and _count(by_set) < _count(grad_outputs)
    active = graph.active if has_sum else active_sets(by_set, graph.active)
    tracked = [
        i for i, g in enumerate(grad_outputs) if create_graph and g is not None and g.requires_grad
    ]
    count = len(graph.inputs)

    def differentiate(
        results: Gradients, inputs: Sequence[Tensor], retain_graph: bool
    ) -> list[Any]:
        """`inputs` are those of the graph, and then stand-ins for the `tracked` gradients."""
        sources = [t if wants else t.detach() for t, wants in zip(inputs, needs, strict=False)]
        given = dict(enumerate(grad_outputs)) | dict(zip(tracked, inputs[count:], strict=False))
        return partial_derivatives(results, sources, [*given.values()], create_graph, retain_graph)

    def again(inputs: Sequence[Tensor], rows: Rows) -> list[Any]:
        with torch.enable_grad(), _torch.below_transforms():
            results = graph.again(inputs[:count], rows)
        return differentiate(results, inputs, retain_graph=True)

    if create_graph and not all(g is None or _torch.is_ordinary(g) for g in grad_outputs):
        # A batch of gradients cannot go behind a node, so its graph must start from `outer`.
        with _torch.below_transforms():
            views = [
                a if a is b else a.view_as(a) for a, b in zip(outer, graph.inputs, strict=True)
            ]
        return again(views, None)

    inner = [*graph.inputs, *(grad_outputs[i].detach().requires_grad_() for i in tracked)]
    found = differentiate(graph.results, inner, retain_graph)
    shared = [g for g, per_set in zip(found, graph.inputs_per_set, strict=True) if not per_set]
    if active is not None and is_readable(active) and _is_spoilt(shared, active):
        # Where `grad_outputs` are differentiated, an inactive set that does no harm must stay.
        stays = [
            a or (tracked and _are_finite(again(inner, [k]))) for k, a in enumerate(active.tolist())
        ]
        rows = [k for k, flag in enumerate(stays) if flag]
        found = again(inner, rows) if rows else [None] * len(found)
    else:
        pairs = zip(found, graph.inputs_per_set, strict=True)
        found = [without_left_out(g, active) if per_set else g for g, per_set in pairs]
    if not (create_graph and any(g is not None and g.requires_grad for g in found)):
        return found
    derivative = InnerGraph(
        results=found,
        inputs=inner,
        results_per_set=graph.inputs_per_set,
        inputs_per_set=[*graph.inputs_per_set, *(graph.results_per_set[i] for i in tracked)],
        again=again,
        is_derivative=True,
        active=active,
    )
    return behind_one_node(derivative, [*outer, *(grad_outputs[i] for i in tracked)])


def _count(gradients: Gradients) -> int:
    return sum(gradient is not None for gradient in gradients)


def _is_spoilt(shared: Gradients, active: Tensor) -> bool:
    """Whether an inactive set may have put NaN into these gradients. It waits for the device."""
    return any(g is not None for g in shared) and not (active.all() or _are_finite(shared))


def _are_finite(tensors: Gradients) -> bool:
    return all(t is None or t.detach().to_dense().isfinite().all() for t in tensors)
