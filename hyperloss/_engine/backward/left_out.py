"""Keeping a set that is left out of the loss out of the gradients.

With separate copies, backward never enters the graph of a copy whose result is not used. Here all
sets share one graph. An unused set gets a gradient of zeros, and zero times its NaN is NaN. So a
set whose `grad_outputs` are all zero counts as left out, and the NaN that it causes is removed.

In a per-set gradient, that NaN has a row of its own. In the gradient of a shared tensor it has been
added up already, so the other sets are run again without it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.devices import policy

Gradients = Sequence[Tensor | None]
Rows = list[int] | None  # The indices of some sets. None is all of them.


def active_sets(grad_outputs: Gradients, among: Tensor | None = None) -> Tensor | None:
    """`[K]` flags for the sets that have a gradient. None means that all are known to have one.

    Args:
        grad_outputs: Each leads with K.
        among: Flags from an earlier backward, which is now being differentiated.
    """
    flags = []
    for gradient in grad_outputs:
        if gradient is not None and gradient.numel():
            rows = gradient if gradient.layout == torch.strided else gradient.to_dense()
            if policy.reads_values_cheaply(rows.device) and is_readable(rows):
                firsts = rows
                while firsts.ndim > 1:
                    firsts = firsts.select(1, 0)
                if firsts.all():  # The usual case, which needs only one entry of each row.
                    return among
            flags.append((rows != 0).reshape(len(rows), -1).any(1))
    if not flags:
        return among
    active = reduce(Tensor.logical_or, flags)
    return active if among is None else active & among


def without_left_out(gradient: Any, active: Tensor | None) -> Any:
    """A per-set gradient, with zeros for whatever is not finite in the rows of inactive sets.

    Finite entries stay. They are zero too, but their derivative in `grad_outputs` is not.
    """
    if gradient is None or active is None or gradient.layout != torch.strided:
        return gradient
    column = active.to(gradient.device).reshape(-1, *[1] * (gradient.ndim - 1))
    return gradient.where(column | gradient.isfinite(), 0)


def partial_derivatives(
    results: Gradients,
    inputs: Sequence[Tensor],
    grad_outputs: Gradients,
    create_graph: bool,
    retain_graph: bool = True,
) -> list[Any]:
    """A backward pass that stops at each input, even one that was computed from another.

    The inputs' hooks do not run, since the caller's own backward will reach them. For the same
    reason the graph should be retained, unless all inputs are leaves.
    """
    pairs = [
        (result, gradient)
        for result, gradient in zip(results, grad_outputs, strict=True)
        if result is not None and result.requires_grad and gradient is not None
    ]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not (pairs and wanted):
        return [None] * len(inputs)
    with ExitStack() as stack, _torch.hooks_suspended(wanted):
        for tensor in wanted:
            if (node := tensor.grad_fn) is not None:
                stack.enter_context(node.register_prehook(partial(_stop, tensor.output_nr)))
            if tensor.retains_grad:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        outputs, given = zip(*pairs, strict=True)
        found = iter(_torch.run_backward(outputs, given, wanted, retain_graph, create_graph))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _stop(position: int, grad_outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return *grad_outputs[:position], None, *grad_outputs[position + 1 :]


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
    return _torch.apply_untransformed(_Inner)(graph, *inputs)


class _Inner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: InnerGraph, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.graph, ctx.inputs = graph, inputs
        # The backward pass of a gradient crosses the forward's graph too, so neither may free it.
        ctx.retains = graph.is_derivative or not all(t.is_leaf for t in graph.inputs)
        ctx.set_materialize_grads(False)
        results = [None if result is None else result.detach() for result in graph.results]
        pairs = zip(results, graph.results, strict=True)
        ctx.mark_non_differentiable(*(a for a, b in pairs if b is not None and not b.requires_grad))
        return tuple(results)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        graph, inputs, create_graph = ctx.graph, ctx.inputs, torch.is_grad_enabled()
        if all(gradient is None for gradient in grad_outputs):
            return (None,) * len(ctx.needs_input_grad)
        if graph is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after it has been freed. "
                "Pass retain_graph=True to the first `backward` or `autograd.grad`."
            )
        if not _torch.keeps_graph():
            ctx.graph = ctx.inputs = None
        ctx.retains |= create_graph
        needs = [_torch.will_execute(node) for node, _ in ctx.next_functions]
        retains = ctx.retains or _torch.keeps_graph()
        return None, *_backward(graph, inputs, needs, grad_outputs, create_graph, retains)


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


def is_readable(tensor: Tensor) -> bool:
    has_values = _torch.is_ordinary(_torch.physical(tensor)) and not tensor.is_meta
    return has_values and not (_torch.is_batched(tensor) or policy.is_capturing(tensor.device))
