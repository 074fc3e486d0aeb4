"""The arguments that accompany the sets."""

from collections.abc import Callable
from copy import copy
from typing import Any

from torch import Tensor

from hyperloss import _torch
from hyperloss._engine import structure, tensordicts


class PerSet:
    """Marks an argument that has its own leading K axis: set k receives `value[k]`.

    `value` is a tensor, or any nesting of tensors that all lead with K. A `PerSet` may stand
    anywhere in the positional or keyword arguments.

    >>> target = hl.Target(nn.Linear(2, 1))
    >>> target(torch.ones(3, 3), hl.PerSet(torch.ones(3, 5, 2))).shape
    torch.Size([3, 5, 1])
    """

    __slots__ = ("value",)

    @_torch.uncompiled
    def __init__(self, value: Any) -> None:
        leaves = [value] if isinstance(value, Tensor) else structure.flatten(value)[0]
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(
                f"PerSet needs a tensor with a leading K axis, but got {type(value).__name__}. "
                "Convert it with `torch.as_tensor`."
            )
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # This also makes a PerSet a leaf for `structure`.
        return PerSet, (self.value,)

    def __repr__(self) -> str:
        return f"PerSet({self.value!r})"


class Arguments:
    """The arguments of a call, taken apart so that a tile can put its own copy together."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> None:
        self.given: tuple[tuple[Any, ...], dict[str, Any]] | None = args, kwargs
        self.leaves: list[Any] = []
        self.per_set: dict[int, Tensor] = {}  # By position in `leaves`.
        self.node: structure.Structure = None  # Stays None for the usual case of tensors alone.
        self.keywords: tuple[str, ...] = ()
        values = [arg.value if type(arg) is PerSet else arg for arg in args]
        if not kwargs and all([isinstance(value, Tensor) for value in values]):  # noqa: C419
            self.leaves = values
            self.per_set = {
                i: _checked(values[i], count) for i, arg in enumerate(args) if arg is not values[i]
            }
            return
        self._parts = structure.Parts((args, tuple(kwargs.values())))
        self.node, self.keywords, self.inner_nodes = self._parts.node, tuple(kwargs), []
        for leaf in self._parts.leaves:
            marked = isinstance(leaf, PerSet)
            inner, node = structure.flatten(leaf.value) if marked else ([leaf], None)
            self.inner_nodes.append(node)
            for value in inner:
                if marked and isinstance(value, Tensor | PerSet):
                    self.per_set[len(self.leaves)] = _checked(value, count)
                self.leaves.append(value)

    def with_leaves(self, leaves: list[Any]) -> "Arguments":
        """A copy that stands for other values than were `given`."""
        other = copy(self)
        other.leaves, other.given = leaves, None
        return other

    def rebuild(
        self, leaves: list[Any], counterparts: Callable[[structure.Parts], dict[int, Any]]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One set's arguments. `counterparts` gives the objects that are not to be new copies."""
        if self.node is None:
            return tuple(leaves), {}
        remaining = iter(leaves)
        outer = []
        for node in self.inner_nodes:
            built: list[Any] = []
            outer.append(structure.unflatten(node, remaining, built))
            if built:
                tensordicts.remove_axis(built)
        args, values = structure.unflatten(self.node, outer, instead=counterparts(self._parts))
        return args, dict(zip(self.keywords, values, strict=True))


def _checked(value: Tensor | PerSet, count: int) -> Tensor:
    if isinstance(value, PerSet):
        raise TypeError("A PerSet holds another PerSet. Mark each tensor once.")
    if value.shape[:1] != (count,):
        raise ValueError(
            f"A PerSet argument has shape {list(value.shape)}, but its leading axis must be "
            f"K = {count}, the number of sets. If all sets share it, pass it without PerSet."
        )
    return value
