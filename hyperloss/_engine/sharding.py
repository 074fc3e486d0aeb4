"""Losses whose sets are split over ranks.

Every rank holds the whole call, computes its own rows, and ends with all K losses. The losses are
the output of one autograd node, which hides the rank's local graph. The node's backward
differentiates that graph, gathers the gradients of per-set tensors and sums those of shared
tensors. So outside the node, every rank does exactly what a single process would. The backward is
itself such a node, so derivatives of any order work.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._core.sets import FLAT
from hyperloss._distributed.digest import Digest, digest
from hyperloss._distributed.ranks import Ranks
from hyperloss._engine import outputs, structure
from hyperloss._engine.arguments import holds_ragged
from hyperloss._engine.autograd.left_out import partial_derivatives
from hyperloss._engine.autograd.node import attach
from hyperloss._engine.autograd.walking import Boundary
from hyperloss._engine.call import Call
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.planner import Attempt, Planner
from hyperloss._engine.vmap import per_tile
from hyperloss._engine.vmap.tile import run_tile


class _Link(NamedTuple):
    """A tensor that is the same on all ranks, and its counterpart in this rank's local graph."""

    whole: Tensor
    own: Tensor | None
    # If True, `own` is this rank's rows of `whole`. If False, a result's `own` is this rank's term
    # of a sum.
    per_set: bool


def evaluate(call: Call, planner: Planner, ranks: Ranks) -> Outcome:
    if ranks.size == 1:
        return planner.run(call)
    ranks.agree("Target.loss", partial(_describe, call))
    part, inputs = _detached(call, ranks.rows(call.count))
    result, buffers = planner.run(part)
    local = outputs.as_tile(result, part.count)
    tensors = list(tensors_in(local.leaves))

    inputs += [_Link(t, t, False) for t in call.inventory.tensors.values() if t.is_leaf]
    unknown = _ends_behind(part, tensors, inputs)
    given = [name for name in call.inventory.buffers if name in call.stacked]
    flags = [bool(unknown), *(name in buffers for name in given)]
    any_unknown, *written = ranks.anywhere("the losses", flags)
    if any_unknown:
        closed_over = _closed_over(call, planner, unknown, inputs)
        labels = {f"closed-over tensor {i}": tensor for i, tensor in enumerate(closed_over)}
        ranks.agree("Target.loss", partial(digest, labels))
        inputs += [_Link(tensor, tensor, False) for tensor in closed_over]

    current = part.stacked | buffers
    changed = {name: current[name] for name, flag in zip(given, written, strict=True) if flag}
    check_alike(local, ranks)
    if call.boundary is not None:
        call.boundary.note(link.whole for link in inputs)
    joined = _join(ranks, call.count, [_Link(t, t, True) for t in tensors], inputs)
    whole = outputs.with_tensors(local, joined, call.count)
    return Outcome(whole, ranks.gather(changed, call.count) if changed else {})


def check_alike(result: outputs.Tile, ranks: Ranks) -> None:
    """Only tensors travel, so the rest of a loss's extra results must be the same on all ranks."""
    if result.node is not None:
        if holds_ragged(structure.unflatten(result.node, result.leaves)):
            raise ValueError(
                "The extra results differ in shape between the sets, so ranks cannot gather them."
            )
        others = [None if isinstance(leaf, Tensor) else leaf for leaf in result.leaves]
        ranks.agree("the extra results", partial(digest, {"what is not a tensor": others}))


def _describe(call: Call) -> Digest:
    module = {
        name: t for name, t in call.inventory.tensors.items() if name not in call.layout.shapes
    }
    module |= call.bases
    values: dict[str, Any] = {"K": call.count, "randomness": call.randomness}
    values |= {
        f"the module's {name!r}": t for name, t in module.items() if name not in call.stacked
    }
    values |= {f"argument {i}": leaf for i, leaf in enumerate(call.arguments.leaves)}
    values |= {"sets" if key == FLAT else f"sets[{key!r}]": t for key, t in call.stacked.items()}
    values["train mode"] = call.inventory.root.training
    values["recording gradients"] = torch.is_grad_enabled()
    return digest(values)


def _detached(call: Call, rows: slice) -> tuple[Call, list[_Link]]:
    """The call for some rows, with new leaves for its sets and arguments."""
    stacked = per_tile.as_leaves({key: value[rows] for key, value in call.stacked.items()})
    links = [_Link(call.stacked[key], leaf, True) for key, leaf in stacked.items()]
    shared = {
        id(leaf): _Link(leaf, leaf.detach().requires_grad_(), False)
        for i, leaf in enumerate(call.arguments.leaves)
        if isinstance(leaf, Tensor) and leaf.requires_grad and i not in call.arguments.per_set
    }
    leaves = [
        shared[id(leaf)].own if id(leaf) in shared else leaf for leaf in call.arguments.leaves
    ]
    part = replace(call.part(rows, stacked, leaves), boundary=Boundary())
    return part, [*links, *shared.values()]


def _ends_behind(part: Call, results: list[Tensor], known: Sequence[_Link]) -> dict[int, Tensor]:
    """The tensors from outside the call that `results` use, apart from the `known` ones, by id."""
    assert part.boundary is not None
    found = {id(end): end for end in part.boundary.ends(results)}
    for link in known:
        found.pop(id(link.own), None)
    return found


def _closed_over(
    call: Call, planner: Planner, unknown: dict[int, Tensor], known: Sequence[_Link]
) -> list[Tensor]:
    """The tensors that the code closes over, in an order on which all ranks agree.

    The order is the one in which they are found when the first set runs alone. That set runs twice,
    to exclude leaves that the code creates on every run, as a physics-informed loss does.
    """
    first, links = _detached(call, slice(0, 1))

    def trial(attempt: Attempt) -> dict[int, Tensor]:
        own, precautions = attempt.call, attempt.tile_plan().precautions
        tile = run_tile(own, own.stacked, range(1), precautions, batched=False, trial=True)
        return _ends_behind(first, [*tensors_in(tile.leaves)], [*known, *links])

    first_run, second_run = (planner.try_first(first, trial)[0] for _ in range(2))
    if first_run.keys() == second_run.keys() and unknown.keys() - first_run.keys():
        raise ValueError(
            "loss_fn closes over a tensor that wants a gradient, and uses it for some sets only, "
            "so the ranks cannot add that gradient up. Pass the tensor as an argument."
        )
    return [tensor for key, tensor in first_run.items() if key in second_run]


def _join(
    ranks: Ranks, count: int, results: Sequence[_Link], inputs: Sequence[_Link]
) -> Sequence[Tensor | None]:
    """Combine all ranks' results, differentiably with respect to `inputs`.

    A result's `whole` is used only as a template, for its shape, dtype and device.
    """
    if not ranks.share(count):
        results = [link._replace(own=None) for link in results]
    local = [link.own for link in results]
    flags = [t is not None for t in local] + [t is not None and t.requires_grad for t in local]
    flags = ranks.anywhere("joining results", flags)
    present, differentiable = flags[: len(local)], flags[len(local) :]

    rows = ranks.rows(count)
    parts: dict[bool, dict[str, Tensor]] = {True: {}, False: {}}
    for i, (like, value, per_set) in enumerate(results):
        if present[i]:
            shape = (rows.stop - rows.start, *like.shape[1:]) if per_set else like.shape
            parts[per_set][str(i)] = like.new_zeros(shape) if value is None else value.to_dense()
    joined = ranks.gather(parts[True], count) | ranks.add(parts[False])
    values = [joined.get(str(i)) for i in range(len(results))]
    inputs = [link for link in inputs if link.whole.requires_grad]
    if not (inputs and any(differentiable)):
        return values
    layout = [link.per_set for link in results], [link.per_set for link in inputs]
    wholes = [link.whole for link in inputs]
    return attach(
        [None if value is None else value.detach() for value in values],
        wholes,
        partial(_backward, ranks, count, *layout),
        # Saving the results keeps the local graph alive until autograd frees this node's tensors.
        saved=[*wholes, *(link.own for link in (*inputs, *results))],
        differentiable=differentiable,
        always=True,
    )


@_torch.entry_point
def _backward(ranks: Ranks, *args: Any) -> Sequence[Tensor | None]:
    with ranks.together():
        return _joined_gradients(ranks, *args)


def _joined_gradients(
    ranks: Ranks,
    count: int,
    results_per_set: Sequence[bool],
    inputs_per_set: Sequence[bool],
    _: Any,
    saved: Sequence[Tensor],
    grad_outputs: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    size = len(inputs_per_set)
    inputs = list(map(_Link, saved[:size], saved[size : 2 * size], inputs_per_set))
    if not all(g is None or _torch.is_ordinary(g) for g in grad_outputs):
        raise ValueError("A distributed loss takes no batched gradients. Go without `vectorize`.")
    labels = {f"the gradient in result {i}": gradient for i, gradient in enumerate(grad_outputs)}
    ranks.agree("backward", partial(digest, labels))

    create_graph = torch.is_grad_enabled()
    given: list[Tensor | None] = []
    grad_output_links = []
    for gradient, per_set in zip(grad_outputs, results_per_set, strict=True):
        local = None
        if gradient is not None:
            local = gradient[ranks.rows(count)] if per_set else gradient
            local = local.detach().requires_grad_(create_graph and gradient.requires_grad)
            grad_output_links.append(_Link(gradient, local, per_set))
        given.append(local)

    # The inputs' hooks run later, on the total gradient.
    own, results = saved[size : 2 * size], saved[2 * size :]
    grad_inputs = partial_derivatives(results, own, given, create_graph)
    gradients = [link._replace(own=g) for link, g in zip(inputs, grad_inputs, strict=True)]
    return _join(ranks, count, gradients, [*inputs, *grad_output_links])
