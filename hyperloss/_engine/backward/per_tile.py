"""Taking each tile's gradient right after its forward, while its activations are still in cache.

Set k's loss depends on set k alone, so its gradient can be computed before backward says how much
that loss counts, and be scaled then. Nothing but the gradients is kept, and nothing is recomputed.

That needs a closed graph: one that ends at per-set tensors only, and is linear in the incoming
gradient. A shared tensor that wants a gradient, a hook or a custom `autograd.Function` opens it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hyperloss._core.layout import Layout
from hyperloss._core.sets import FLAT, unflattened
from hyperloss._engine.backward.attach import is_own
from hyperloss._engine.call import Job
from hyperloss._engine.outputs import Tile
from hyperloss._torch.autocast import autocast_to

# (a tile's rows, as leaves by name; its sets) -> its detached losses, and their gradients.
Step = Callable[[dict[str, Tensor], range], tuple[Tile, dict[str, Tensor]]]


class OpenGraph(Exception):
    """A tile's graph is not closed, although the plan's trial was."""


def as_leaves(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: t.detach().requires_grad_(t.requires_grad) for key, t in tensors.items()}


def is_closed(job: Job, tile: Tile, leaves: Mapping[str, Tensor]) -> bool:
    loss = tile.leaves[0]
    if not job.pure or loss.grad_fn is None or not loss.is_floating_point():
        return False
    nodes = graph(loss)
    return not has_custom_backward(nodes) and ends_at(nodes, leaves.values())


def has_custom_backward(nodes: Iterable[Any]) -> bool:
    """Whether a backward runs code of the user's."""
    return any(isinstance(node, BackwardCFunction) and not is_own(node) for node in nodes)


def graph(*tensors: Tensor, until: Collection[Any] = ()) -> Set[Any]:
    """The autograd nodes behind `tensors`, short of those in `until`, in a repeatable order."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in until:
            seen[node] = None
            pending += [parent for parent, _ in node.next_functions]
    return seen.keys()


def leaves_of(nodes: Iterable[Any]) -> dict[int, Tensor]:
    """The tensors that a backward pass through `nodes` would reach, by id."""
    return {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}


def ends_at(nodes: Iterable[Any], leaves: Iterable[Tensor]) -> bool:
    """Whether a backward pass through `nodes` would reach no tensor but `leaves`."""
    return leaves_of(nodes).keys() <= {id(leaf) for leaf in leaves}


def blank_gradients(
    stacked: Mapping[str, Tensor], layout: Layout
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Room for the gradient of each of `stacked` that wants one; and views of that by name.

    Flat sets are differentiated by name, straight into their part of the flat gradient.
    """
    whole = {
        key: torch.empty_like(value, memory_format=torch.contiguous_format)
        for key, value in stacked.items()
        if value.requires_grad
    }
    return whole, unflattened(whole, layout)


def keep_used(
    whole: dict[str, Tensor], homes: dict[str, Tensor], used: Collection[str]
) -> dict[str, Tensor]:
    """Those of `blank_gradients` that were written to, with the rest of a flat one zeroed."""
    keys = {name if name in whole else FLAT for name in homes if name in used}
    for name, home in homes.items():
        if FLAT in keys and name not in used and name not in whole:
            home.zero_()
    return {key: gradient for key, gradient in whole.items() if key in keys}


def sweep(job: Job, tiles: Iterable[range], step: Step) -> tuple[list[Tile], dict[str, Tensor]]:
    """Every tile's losses, detached, and the gradient of each loss in its own row."""
    done: list[Tile] = []
    whole, homes = blank_gradients(job.stacked, job.layout)
    values = unflattened(job.stacked, job.layout)
    used: set[str] = set()
    for sets in tiles:
        rows = slice(sets.start, sets.stop)
        tile, found = step(as_leaves({name: value[rows] for name, value in values.items()}), sets)
        for name in used | found.keys():
            if name not in used:
                homes[name][: sets.start] = 0
            homes[name][rows] = found.get(name, 0)
        used |= found.keys()
        done.append(tile)
    return done, keep_used(whole, homes, used)


def differentiate(
    job: Job, tile: Tile, leaves: dict[str, Tensor]
) -> tuple[Tile, dict[str, Tensor]]:
    """What a `Step` returns, given the tile that `leaves` made."""
    if not is_closed(job, tile, leaves):
        raise OpenGraph
    losses = tile.leaves[0]
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    return tile._replace(leaves=[losses.detach()]), gradients_of(losses, wanted)


def gradients_of(
    losses: Tensor, inputs: Mapping[str, Tensor], graph: bool = False
) -> dict[str, Tensor]:
    """The gradient of each set's loss in its own rows of those `inputs` that it uses."""
    with autocast_to(losses.device, None):
        found = torch.autograd.grad(
            losses.sum(), list(inputs.values()), create_graph=graph, allow_unused=True
        )
    return {name: g for name, g in zip(inputs, found, strict=True) if g is not None}
