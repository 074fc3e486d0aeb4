"""Looking at the autograd nodes behind a tensor."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hyperloss import _torch

_STRETCH = 2000  # How deep a chain of nodes may be freed by recursion.
_CLOCK = count()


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


class Boundary:
    """Finds the tensors at which the graph that is made from now on joins the earlier graph.

    Each thread numbers its own autograd nodes. So a node is an earlier one unless this thread has
    given out its number since, and also if any Boundary has been shown it before this one began.
    A node from another thread may pass both tests by chance. Its tensor then counts as one that was
    not shown, but it is among the `survivors` once the new graph is gone.
    """

    def __init__(self) -> None:
        self._first, self._began = _torch.next_sequence_number(), next(_CLOCK)
        self._earlier: dict[tuple[Any, int], Tensor] = {}  # By their edges in the graph.
        self._others: list[weakref.ref[Tensor]] = []

    def note(self, tensors: Iterable[Tensor]) -> None:
        """Collect tensors that the code reads, since a node does not tell which tensor it made."""
        for tensor in tensors:
            if (node := tensor.grad_fn) is not None and self._is_earlier(node):
                self._earlier.setdefault((node, tensor.output_nr), tensor)
            elif tensor.requires_grad:
                self._others.append(weakref.ref(tensor))

    def _is_earlier(self, node: Any) -> bool:
        if node.metadata.setdefault("hyperloss first shown", next(_CLOCK)) < self._began:
            return True
        return not self._first <= _torch.sequence_number(node) < _torch.next_sequence_number()

    def earlier(self) -> list[Tensor]:
        """The tensors that are known to be from before. None of them is a leaf."""
        return list(self._earlier.values())

    def survivors(self) -> list[Tensor]:
        """The other tensors that were shown, require a gradient, and still exist."""
        return [tensor for reference in self._others if (tensor := reference()) is not None]

    def ends(self, results: Collection[Tensor]) -> list[Tensor]:
        """The earlier tensors that `results` use. For one that was not shown, its leaves."""
        pending = [(t.grad_fn, t.output_nr) for t in results if t.grad_fn is not None]
        found: dict[int, Tensor] = {id(t): t for t in results if t.requires_grad and t.is_leaf}
        seen: set[Any] = {None}
        while pending:
            edge: Any = pending.pop()
            end = self._earlier.get(edge, getattr(edge[0], "variable", None))
            if end is not None:
                found[id(end)] = end
            elif edge[0] not in seen:
                seen.add(edge[0])
                pending += edge[0].next_functions
        if len(seen) > _STRETCH:
            _free_in_stretches(seen - {None})
        return list(found.values())
