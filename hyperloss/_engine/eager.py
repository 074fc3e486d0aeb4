"""Taking each tile's gradient right after its forward, while its activations are still in cache.

Set k's loss depends on set k alone, so its gradient can be computed before backward says how much
that loss counts, and be scaled then. Nothing but the gradients is kept, and nothing is recomputed.

That needs a closed graph: one that ends at per-set tensors only, and is linear in the incoming
gradient. A shared tensor that wants a gradient, a hook or a custom `autograd.Function` opens it.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hyperloss import _internals
from hyperloss._engine.job import Job
from hyperloss._engine.outputs import Tile


class OpenGraph(Exception):
    """A tile's graph is not closed, although the plan's trial was."""


def as_leaves(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: t.detach().requires_grad_(t.requires_grad) for key, t in tensors.items()}


def is_closed(job: Job, tile: Tile, leaves: Mapping[str, Tensor]) -> bool:
    loss = tile.leaves[0]
    if not job.pure or loss.grad_fn is None or not loss.is_floating_point():
        return False
    own = {id(leaf) for leaf in leaves.values()}
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, BackwardCFunction):
            return False
        if not node.next_functions and id(getattr(node, "variable", None)) not in own:
            return False
        pending += [parent for parent, _ in node.next_functions]
    return True


def sweep(
    job: Job, tiles: Iterable[range], run: Callable[[dict[str, Tensor], range], Tile]
) -> tuple[list[Tile], dict[str, Tensor]]:
    """Every tile's losses, detached, and the gradient of each loss in its own row."""
    done: list[Tile] = []
    gradients: dict[str, Tensor] = {}
    for sets in tiles:
        rows = slice(sets.start, sets.stop)
        leaves = as_leaves({key: value[rows] for key, value in job.stacked.items()})
        tile = run(leaves, sets)
        if not is_closed(job, tile, leaves):
            raise OpenGraph
        losses = tile.leaves[0]
        wanted = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
        with torch.autocast(job.device.type, enabled=False):
            found = torch.autograd.grad(losses.sum(), list(wanted.values()), allow_unused=True)
        for key, gradient in zip(wanted, found, strict=True):
            if gradient is not None and key not in gradients:
                gradients[key] = gradient.new_empty(job.stacked[key].shape)
                gradients[key][: sets.start] = 0
            if key in gradients:
                gradients[key][rows] = 0 if gradient is None else gradient
        done.append(tile._replace(leaves=[losses.detach()]))
    return done, gradients


class Attach(torch.autograd.Function):
    """Joins losses to the tensors whose gradients are known.

    Takes the losses, a function that computes them again with a graph, the gradients, and the
    tensors.
    """

    @staticmethod
    def forward(ctx: Any, losses: Tensor, again: Any, gradients: Any, *inputs: Tensor) -> Tensor:
        ctx.again = again
        ctx.save_for_backward(*gradients, *inputs)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (weights,) = incoming
        saved = ctx.saved_tensors
        gradients, inputs = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        if torch.is_grad_enabled():
            # A higher derivative is wanted. Views keep these derivatives partial, where one input
            # was computed from another.
            views = [tensor.view_as(tensor) for tensor in inputs]
            found = torch.autograd.grad(
                ctx.again(views), views, weights, create_graph=True, allow_unused=True
            )
            return None, None, None, *found
        scale = Tensor.mul_ if _internals.may_overwrite_saved(weights) else Tensor.mul
        return (
            None,
            None,
            None,
            *(scale(g, weights.reshape(-1, *[1] * (g.ndim - 1))) for g in gradients),
        )
