"""Taking each tile's gradient right after its forward, while its activations are still in cache.

Set k's loss depends on set k alone, so its gradient can be computed before backward says how much
that loss counts, and be scaled then. Nothing but the gradients is kept, and nothing is recomputed.

That needs a closed graph: one that ends at per-set tensors only, and is linear in its
`grad_output`. A shared tensor that requires a gradient, a hook or a custom `autograd.Function`
opens it.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hyperloss import _torch
from hyperloss._core.errors import warn
from hyperloss._core.operations import tensors_in
from hyperloss._core.sets import FLAT, unflattened
from hyperloss._engine.autograd.walking import behind, ends_at, has_custom_backward, leaves_of
from hyperloss._engine.call import Call
from hyperloss._engine.devices import memory
from hyperloss._engine.outcomes import Replan
from hyperloss._engine.outputs import Tile
from hyperloss._torch.autocast import autocast_to


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def as_leaves(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: as_leaf(t) for key, t in tensors.items()}


def is_closed(call: Call, tile: Tile, leaves: Mapping[str, Tensor]) -> bool:
    loss = tile.leaves[0]
    if not call.observed.pure or loss.grad_fn is None or not loss.is_floating_point():
        return False
    nodes = behind(*tensors_in(tile.leaves))
    return not has_custom_backward(nodes) and ends_at(nodes, leaves.values())


def sweep(
    call: Call, tiles: Iterable[range], run_tile: Callable[[dict[str, Tensor], range], Tile]
) -> tuple[list[Tile], dict[str, Tensor | None]]:
    """Every tile's results, without their graph, and the gradient of each loss in its own row.

    A tensor that only the extra results depend on has the gradient None.
    """
    whole = {
        key: torch.empty_like(value, memory_format=torch.contiguous_format)
        for key, value in call.stacked.items()
        if value.requires_grad
    }
    for gradient in filter(_torch.is_ordinary, whole.values()):
        memory.prefer_huge_pages(gradient)
    # Flat sets are differentiated by name, straight into their part of the flat gradient.
    buffers, values = unflattened(whole, call.layout), unflattened(call.stacked, call.layout)
    done: list[Tile] = []
    used: set[str] = set()
    reached: set[str] = set()
    for sets in tiles:
        rows = slice(sets.start, sets.stop)
        leaves = as_leaves({name: value[rows] for name, value in values.items()})
        tile = run_tile(leaves, sets)
        if not is_closed(call, tile, leaves):
            raise Replan(per_tile=False)
        ends = leaves_of(behind(*tensors_in(tile.leaves[1:])))
        reached |= {name for name, leaf in leaves.items() if id(leaf) in ends}
        found = differentiate(tile.leaves[0], {n: t for n, t in leaves.items() if t.requires_grad})
        for name in used | found.keys():
            if name not in used:
                buffers[name][: sets.start] = 0
            buffers[name][rows] = found.get(name, 0)
        used |= found.keys()
        cut = [as_leaf(leaf) if isinstance(leaf, Tensor) else leaf for leaf in tile.leaves]
        done.append(tile._replace(leaves=cut))
        del tile, found  # Before the next tile allocates its own.

    keys = {name if name in whole else FLAT for name in used}
    for name in buffers.keys() - used - whole.keys() if FLAT in keys else ():
        buffers[name].zero_()
    gradients: dict[str, Tensor | None] = {n if n in whole else FLAT: None for n in sorted(reached)}
    return done, gradients | {key: gradient for key, gradient in whole.items() if key in keys}


def differentiate(
    losses: Tensor,
    inputs: Mapping[str, Tensor],
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> dict[str, Tensor]:
    """Each set's gradient. Like `torch.optim`, this skips inputs that the loss does not use."""
    if not inputs:
        return {}
    check_differentiable(losses.requires_grad)
    with autocast_to(losses.device, None):
        found = torch.autograd.grad(
            losses.sum(), list(inputs.values()), None, retain_graph, create_graph, allow_unused=True
        )
    return {name: g for name, g in zip(inputs, found, strict=True) if g is not None}


def unreached(losses: Tensor, inputs: Mapping[str, Tensor]) -> list[str]:
    """The names of the `inputs` to which a backward pass from `losses` would give no gradient."""
    edges = {name: get_gradient_edge(tensor)[:2] for name, tensor in inputs.items()}
    nodes = behind(losses, until={node for node, _ in edges.values()})
    found = {edge for node in nodes for edge in node.next_functions}
    return [name for name, edge in edges.items() if edge not in found]


def warn_of_no_gradients(what: str) -> None:
    warn(
        f"The loss depends on none of the {what}. Does loss_fn call your own module, instead of "
        "the `model` that it is given?",
        RuntimeWarning,
    )


def check_differentiable(requires_grad: bool) -> None:
    if not requires_grad:
        raise ValueError(
            "The loss does not depend on the parameters. loss_fn must use the `model` that it is "
            "given, without `detach`, `no_grad` or `torch.tensor(...)`."
        )
