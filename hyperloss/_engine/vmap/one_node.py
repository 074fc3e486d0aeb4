"""Giving the general path's graph to autograd as one node, which can leave sets out of backward."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.operations import tensors_in
from hyperloss._engine import structure
from hyperloss._engine.autograd.inner_graph import InnerGraph, Rows, behind_one_node
from hyperloss._engine.autograd.left_out import active_sets, is_readable, without_left_out
from hyperloss._engine.autograd.walking import Boundary
from hyperloss._engine.call import Call, Tensors
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.vmap.per_tile import as_leaves
from hyperloss._engine.vmap.recompute import Rerun

T = TypeVar("T")


def as_one_node(call: Call, evaluate: Callable[[Call], Outcome]) -> Outcome:
    """`evaluate(call)`, with a backward in which a set whose result is not used does no harm."""
    # A torch function mode, such as that of an outer call, must see the operations themselves.
    if call.total == 1 or not torch.is_grad_enabled() or _torch.functions_are_watched():
        return evaluate(call)
    if _torch.transformed():
        shared = call.shared_tensors()
        return with_hooks(
            lambda views: evaluate(replace(call, stacked=views)), call.stacked, shared
        )
    outer = {key: tensor for key, tensor in call.stacked.items() if tensor.requires_grad}
    inner = as_leaves(outer)
    boundary = Boundary()
    own = replace(call, stacked=call.stacked | inner, boundary=boundary)
    boundary.note(tensors_in(call.arguments.leaves))
    later, rerun = own.for_later(), Rerun[list[Tensor]](call.device, list)
    # On a GPU, another thread would number the nodes of any gradient that the code takes.
    with torch.autograd.set_multithreading_enabled(False):
        result, buffers = evaluate(own)

    leaves, node = structure.flatten(result)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not places:
        return Outcome(result, buffers)
    results = [leaves[i] for i in places]
    ends, keys = boundary.ends(results), {id(tensor): key for key, tensor in inner.items()}
    inputs = [outer[keys[id(end)]] if id(end) in keys else end for end in ends]
    if call.boundary is not None:
        call.boundary.note([*inputs, *boundary.survivors()])
    labels = [keys.get(id(end)) for end in ends]

    def run_rows(given: Sequence[Tensor], rows: slice) -> list[Tensor]:
        whole = later.stacked | {key: t for key, t in zip(labels, given, strict=True) if key}
        part = later.part(rows, {key: t[rows] for key, t in whole.items()}, later.arguments.leaves)
        found = structure.flatten(evaluate(part).result)[0]
        return [found[i] for i in places]

    again = partial(_again, run_rows, rerun, results)
    graph = InnerGraph(results, ends, [True] * len(results), [*map(bool, labels)], again)
    for i, tensor in zip(places, behind_one_node(graph, inputs), strict=True):
        leaves[i] = tensor
    return Outcome(structure.unflatten(node, leaves), buffers)


def row_by_row(fn: Callable[[Tensors], Tensors], stacked: Tensors) -> Tensors:
    """As `as_one_node`, for arithmetic that reads nothing but each set's own rows of `stacked`."""
    outer = {key: tensor for key, tensor in stacked.items() if tensor.requires_grad}
    if not (outer and torch.is_grad_enabled()) or _torch.functions_are_watched():
        return fn(stacked)
    if _torch.transformed():
        return with_hooks(fn, stacked, {})
    inner = as_leaves(outer)
    found = fn(stacked | inner)
    results, ends = [*found.values()], [*inner.values()]

    def again(given: Sequence[Tensor], _: Rows) -> list[Tensor]:
        return [*fn(stacked | dict(zip(inner, given, strict=True))).values()]

    graph = InnerGraph(results, ends, [True] * len(results), [True] * len(ends), again)
    return dict(zip(found, behind_one_node(graph, [*outer.values()]), strict=True))


def _again(
    run: Callable[[Sequence[Tensor], slice], list[Tensor]],
    rerun: Rerun[list[Tensor]],
    results: list[Tensor],
    inputs: Sequence[Tensor],
    indices: Rows,
) -> list[Tensor]:
    """Recompute the sets at `indices`, in consecutive runs so that each keeps its random draws."""
    pieces, every = [], range(len(results[0]))
    for is_wanted, stretch in groupby(every, set(indices or every).__contains__):
        members = list(stretch)
        rows = slice(members[0], members[-1] + 1)
        if is_wanted:
            rerun.remember([result[rows] for result in results])
            pieces.append(rerun.again(partial(run, inputs, rows)))
        else:
            pieces.append([torch.zeros_like(result[rows]) for result in results])
    return [torch.cat(column) for column in zip(*pieces, strict=True)]


def with_hooks(fn: Callable[[Tensors], T], stacked: Tensors, shared: Tensors) -> T:
    """Under `torch.func.grad` there can be no inner backward, so hooks mend the sets' rows.

    Args:
        shared: The other tensors that `fn` uses, by name. Their gradients cannot be mended.
    """
    flags: defaultdict[int, list[Any]] = defaultdict(list)  # Of each result, by backward pass.
    tracked = [name for name, t in shared.items() if t.requires_grad and _torch.wrapper_of(t)]

    def note(result: Tensor, gradient: Tensor) -> None:
        flags[_torch.backward_id()].append(active := active_sets([gradient]))
        if not (tracked and active is not None and is_readable(active)):
            return
        if not result[~active].isfinite().all():
            raise RuntimeError(
                "A set whose result is not finite is left out of the loss. Under a torch.func "
                f"transform, its NaN would still reach {listing(tracked)}, which all sets share. "
                "Use `backward` or `torch.autograd.grad`, or drop that set before the call."
            )

    def mend(gradient: Tensor) -> Tensor:
        noted = flags[_torch.backward_id()]
        if not noted or any(active is None for active in noted):
            return gradient
        return without_left_out(gradient, reduce(Tensor.logical_or, noted))

    views = {key: t.view_as(t) for key, t in stacked.items() if t.requires_grad}
    for view in views.values():
        view.register_hook(mend)
    leaves, node = structure.flatten(fn(stacked | views))
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            # The result itself would also get the gradient of any other that is computed from it.
            leaves[i] = leaf.view_as(leaf)
            leaves[i].register_hook(partial(note, leaf.detach()))
    return structure.unflatten(node, leaves)
