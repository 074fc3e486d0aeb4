"""Looking at the autograd nodes behind a tensor."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from graphlib import TopologicalSorter
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

_STRETCH = 2000


def mark_own(ctx: Any) -> None:
    """Say that an `autograd.Function` is the engine's: linear in its gradient, and stateless."""
    ctx.is_hyperloss = True


def is_own(node: Any) -> bool:
    return hasattr(node, "is_hyperloss")


def has_custom_backward(nodes: Iterable[Any]) -> bool:
    """Whether a backward runs code of the user's."""
    custom = (node for node in nodes if isinstance(node, BackwardCFunction))
    return not all(map(is_own, custom))


def behind(*tensors: Tensor, until: Collection[Any] = ()) -> Set[Any]:
    """The autograd nodes behind `tensors`, short of those in `until`, in a repeatable order."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in until:
            seen[node] = None
            pending += [parent for parent, _ in node.next_functions]
    if len(seen) > _STRETCH:
        _free_in_stretches(seen.keys())
    return seen.keys()


def _free_in_stretches(nodes: Set[Any]) -> None:
    """Keep a deep graph from overflowing the C stack when it is freed.

    torch frees nodes in a loop, but by recursion once Python has looked at them. So the nodes at
    every so many steps of depth hold the next such nodes, which then outlast those in between.
    """
    parents = {node: [p for p, _ in node.next_functions if p in nodes] for node in nodes}
    depths: dict[Any, int] = {}
    marks: defaultdict[int, list[Any]] = defaultdict(list)
    for node in TopologicalSorter(parents).static_order():
        depth = depths[node] = 1 + max(map(depths.__getitem__, parents[node]), default=0)
        if depth % _STRETCH == 0:
            marks[depth].append(node)
            node.metadata["hyperloss"] = marks[depth - _STRETCH]


def leaves_of(nodes: Iterable[Any]) -> dict[int, Tensor]:
    """The tensors that a backward pass through `nodes` would reach, by id."""
    return {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}


def ends_at(nodes: Iterable[Any], leaves: Iterable[Tensor]) -> bool:
    """Whether a backward pass through `nodes` would reach no tensor but `leaves`."""
    return leaves_of(nodes).keys() <= {id(leaf) for leaf in leaves}
