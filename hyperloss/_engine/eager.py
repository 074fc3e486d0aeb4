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
from hyperloss._sets import FLAT, unflattened


class OpenGraph(Exception):
    """A tile's graph is not closed, although the plan's trial was."""


def as_leaves(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: t.detach().requires_grad_(t.requires_grad) for key, t in tensors.items()}


def is_closed(job: Job, tile: Tile, leaves: Mapping[str, Tensor]) -> bool:
    loss = tile.leaves[0]
    if not job.pure or loss.grad_fn is None or not loss.is_floating_point():
        return False
    nodes = graph(loss)
    custom = any(isinstance(node, BackwardCFunction) for node in nodes)
    return not custom and ends_at(nodes, leaves.values())


def graph(tensor: Tensor) -> set[Any]:
    """The autograd nodes behind `tensor`."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen


def ends_at(nodes: Iterable[Any], leaves: Iterable[Tensor]) -> bool:
    """Whether a backward pass through `nodes` would reach no tensor but `leaves`."""
    own = {id(leaf) for leaf in leaves}
    return all(id(node.variable) in own for node in nodes if hasattr(node, "variable"))


def sweep(
    job: Job, tiles: Iterable[range], run: Callable[[dict[str, Tensor], range], Tile]
) -> tuple[list[Tile], dict[str, Tensor]]:
    """Every tile's losses, detached, and the gradient of each loss in its own row."""
    done: list[Tile] = []
    gradients = {
        key: torch.empty_like(value, memory_format=torch.contiguous_format)
        for key, value in job.stacked.items()
        if value.requires_grad
    }
    # Flat sets are differentiated by name, straight into their part of the flat gradient.
    values, homes = (unflattened(tensors, job.layout) for tensors in (job.stacked, gradients))
    used = set()
    for sets in tiles:
        rows = slice(sets.start, sets.stop)
        leaves = as_leaves({name: value[rows] for name, value in values.items()})
        tile = run(leaves, sets)
        if not is_closed(job, tile, leaves):
            raise OpenGraph
        losses = tile.leaves[0]
        with torch.autocast(job.device.type, enabled=False):
            wanted = [leaves[name] for name in homes]
            found = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
        for (name, home), gradient in zip(homes.items(), found, strict=True):
            home[rows] = 0 if gradient is None else gradient
            if gradient is not None:
                used.add(name if name in gradients else FLAT)
        done.append(tile._replace(leaves=[losses.detach()]))
    return done, {key: gradient for key, gradient in gradients.items() if key in used}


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
        scale: Callable[[Tensor, Tensor], Tensor] = Tensor.mul
        if _internals.may_overwrite_saved(weights):
            scale = Tensor.mul_
            ctx.again = None  # It holds the sets and the batch, for as long as the losses live.
        return (
            None,
            None,
            None,
            *(scale(g, weights.reshape(-1, *[1] * (g.ndim - 1))) for g in gradients),
        )
