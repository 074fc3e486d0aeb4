"""The steps of a `Trainer` that a gradient can pass through.

A loop that never differentiates must not keep the graph of every step, but a Trainer cannot know
ahead which kind of loop it is in. So it keeps the graph of a few steps. If more follow without a
`detach`, it drops the graph and goes on as under `no_grad`. From then on, what it gives out hangs
on a node whose backward raises. Autograd runs only the nodes that lead to the tensors it is asked
about, so that node has an edge to every tensor that the dropped steps have used.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine import Boundary, behind, leaves_of, memory, structure, without_extra
from hyperloss._torch.references import is_held_in_python

# A window has as many steps as there are copies of the weights in `_BYTES`, within these bounds.
_FEWEST_STEPS, _MOST_STEPS, _BYTES = 8, 32, 2**25
_FROM_A_STEP = "hyperloss step"  # A key in the metadata of autograd nodes.


class Window:
    """The steps that have been taken with gradients on since the graph was last cut.

    Args:
        start: The state at that time.
        size: The bytes of all members' weights.
    """

    def __init__(self, start: Iterable[Tensor], size: int) -> None:
        self.first_step: int | None = None
        self.length = min(max(_BYTES // max(size, 1), _FEWEST_STEPS), _MOST_STEPS)
        self.boundary: Boundary | None = None  # It sees what the latest dropped step has used.
        self._sources: dict[int, weakref.ref[Tensor]] = {}
        self._unlinked = False  # Whether some of those have no edge yet.
        self._start = self._joined([t for t in start if t.requires_grad])
        self._link: Tensor | None = None

    def remember(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors that a step uses. Their leaves are found when the graph is dropped."""
        for tensor in tensors:
            if not self._knows(tensor):
                self._sources[id(tensor)], self._unlinked = weakref.ref(tensor), True

    def link(self, tensors: Sequence[Tensor] = (), state: Sequence[Tensor] = ()) -> Tensor | None:
        """An empty tensor whose backward raises, or None if no step has had anything to track.

        Args:
            tensors: More that a dropped step uses.
            state: Tensors that are about to lose their graph.
        """
        if (boundary := self.boundary) is not None:
            tensors = [*tensors, *boundary.earlier(), *boundary.survivors()]
        new = [tensor for tensor in tensors if not self._knows(tensor)]
        if new or state or self._unlinked:
            self._add(new, state)
            self._relink()
        self.boundary, self._unlinked = None, False
        return self._link

    def _add(self, new: list[Tensor], state: Sequence[Tensor]) -> None:
        if self._unlinked:
            new = [*new, *self._held()]
        found = list(leaves_of(behind(*state)).values())
        for tensor in new:
            nodes = behind(tensor)
            found += leaves_of(nodes).values()
            # An edge to a tensor that is computed from a dropped step would keep a growing chain.
            if not any(hasattr(node, "window_length") for node in nodes):
                found.append(tensor)
        self._sources |= {id(tensor): weakref.ref(tensor) for tensor in found}

    def _relink(self) -> None:
        held = self._held()
        if self._start is None:
            self._start = torch.empty(0, device="cpu", requires_grad=True)
        self._link = self._joined([self._start, *held])
        self._sources = {id(tensor): weakref.ref(tensor) for tensor in held}

    def _held(self) -> list[Any]:
        """The sources that the user still holds. No gradient can be asked for in the others."""
        return [reference() for reference in self._sources.values() if is_held_in_python(reference)]

    def guarded(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same values, with a backward that raises."""
        link = self.link()
        return _Dropped.apply(self.length, tensors, link) if link is not None else tensors

    def guarded_result(self, result: Any, differentiable: Sequence[bool], step: int) -> Any:
        """A dropped step's result, with `guarded` applied to its `differentiable` tensors."""
        if step % 8 == 0:  # The losses that a loop keeps would leave holes in the heap.
            memory.release_holes(without_extra(result).device)
        if isinstance(result, Tensor):
            return self.guarded([result])[0]
        leaves, node = structure.flatten(result)
        tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        places = [i for i, flag in zip(tensors, differentiable, strict=False) if flag]
        for i, tensor in zip(places, self.guarded([leaves[i] for i in places]), strict=True):
            leaves[i] = tensor
        return structure.unflatten(node, leaves)

    def _knows(self, tensor: Tensor) -> bool:
        reference = self._sources.get(id(tensor))
        return reference is not None and reference() is tensor

    def _joined(self, sources: list[Tensor]) -> Tensor | None:
        if not sources or _torch.transformed():
            return None
        with torch.enable_grad():
            return _Dropped.apply(self.length, [torch.empty(0, device="cpu")], *sources)[0]


def mark_as_trained(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        node: Any = weight.grad_fn
        if node is not None:
            node.metadata[_FROM_A_STEP] = True


def come_from_trained(tensors: Iterable[Tensor]) -> bool:
    """Whether any is computed from a weight that `mark_as_trained` has seen."""
    return any(_FROM_A_STEP in node.metadata for node in behind(*tensors))


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, length: int, values: Sequence[Tensor], *sources: Tensor) -> Any:
        ctx.window_length = length
        ctx.set_materialize_grads(False)
        return tuple([value.detach() for value in values])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        raise RuntimeError(
            f"This gradient goes through more than {ctx.window_length} steps of a Trainer, which "
            "has dropped their graph to keep its memory flat. To differentiate through all of "
            "them, add keep_graph=True to the Trainer's arguments. If the gradient is not meant to "
            "go through the earlier ones, call the Trainer's `detach()` after those."
        )
