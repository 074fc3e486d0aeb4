"""The arguments that accompany the sets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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


class Ragged(list[Any]):
    """Marks a list of K items that may differ in shape: set k receives `items[k]`.

    An item is a tensor, any nesting of tensors, or a Python value. Sets whose items have the same
    shapes run together. Where the results of the sets differ in shape, they are a `Ragged` too.

    >>> target = hl.Target(nn.Linear(2, 1))
    >>> outputs = target(torch.ones(2, 3), hl.Ragged([torch.ones(5, 2), torch.ones(7, 2)]))
    >>> [output.shape for output in outputs]
    [torch.Size([5, 1]), torch.Size([7, 1])]
    """

    __slots__ = ()

    @_torch.uncompiled
    def __init__(self, items: Iterable[Any]) -> None:
        if isinstance(items, Mapping | str) or not isinstance(items, Iterable):
            raise TypeError(
                f"Ragged takes a list with an item for each set, but got {type(items).__name__}."
            )
        super().__init__(items)

    def __repr__(self) -> str:
        return f"Ragged({super().__repr__()})"


def holds_ragged(value: Any) -> bool:
    return Ragged in map(type, structure.Parts(value).objects)


_MARKS_AND_ATOMS = structure.ATOMS | {Ragged}


class Marks:
    """Arguments in which each `PerSet` and `Ragged` can be replaced, however deep it lies."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._values, self._keywords = [*args, *kwargs.values()], tuple(kwargs)
        self._marked: list[tuple[int, list[Any], structure.Structure]] = []
        for i, value in enumerate(self._values):
            if type(value) in (PerSet, Ragged):
                self._marked.append((i, [value], None))
            elif not isinstance(value, Tensor):
                parts = structure.Parts(value, _MARKS_AND_ATOMS)
                if any(isinstance(leaf, PerSet | Ragged) for leaf in parts.leaves):
                    self._marked.append((i, parts.leaves, parts.node))

    def replaced(self, change: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = self._values.copy()
        for i, leaves, node in self._marked:
            new = [change(leaf) if isinstance(leaf, PerSet | Ragged) else leaf for leaf in leaves]
            values[i] = new[0] if node is None else structure.unflatten(node, new)
        end = len(values) - len(self._keywords)
        return tuple(values[:end]), dict(zip(self._keywords, values[end:], strict=True))


def for_sets(
    args: tuple[Any, ...], kwargs: dict[str, Any], rows: slice | Tensor, count: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for some of `count` sets."""

    def picked(mark: PerSet | Ragged) -> PerSet | Ragged:
        if isinstance(mark, PerSet):
            return PerSet(structure.map_tensors(lambda t: _checked(t, count)[rows], mark.value))
        _check_length(mark, count)
        return Ragged(mark[rows] if isinstance(rows, slice) else [mark[k] for k in rows.tolist()])

    return Marks(args, kwargs).replaced(picked)


class Arguments:
    """The arguments of a call, taken apart so that a tile can put its own copy together."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> None:
        self.whole = args, kwargs
        self.given: tuple[tuple[Any, ...], dict[str, Any]] | None = self.whole
        self.ragged: Sequence[Ragged] = ()  # Their tensors are among the leaves that sets share.
        self.first = 0  # The item of each `Ragged` that is for the call's first set.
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
        self.ragged = [value for value in self._parts.objects if type(value) is Ragged]
        for ragged in self.ragged:
            _check_length(ragged, count)
            is_flat = {Tensor}.issuperset(map(type, ragged))
            inside = [] if is_flat else structure.Parts([*ragged], _MARKS_AND_ATOMS).leaves
            if not {PerSet, Ragged}.isdisjoint(map(type, inside)):
                raise TypeError("A Ragged holds a PerSet or another Ragged. Mark each tensor once.")
        for leaf in self._parts.leaves:
            marked = isinstance(leaf, PerSet)
            if marked and isinstance(leaf.value, Ragged):
                raise TypeError("A PerSet holds a Ragged. Mark each tensor once.")
            inner, node = structure.flatten(leaf.value) if marked else ([leaf], None)
            self.inner_nodes.append(node)
            for value in inner:
                if marked and isinstance(value, Tensor | PerSet):
                    self.per_set[len(self.leaves)] = _checked(value, count)
                self.leaves.append(value)

    def stacked(self) -> dict[str, Tensor]:
        """The `PerSet` tensors, by label."""
        return {argument_label(position): value for position, value in self.per_set.items()}

    def with_leaves(self, leaves: list[Any], first: int) -> "Arguments":
        """A copy for the sets from `first` on, with other values than were `given`."""
        other = copy(self)
        other.leaves, other.given, other.first = leaves, None, first
        if self.ragged:
            new = dict(zip(map(id, self.leaves), leaves, strict=True))
            outer, built = [new.get(id(leaf), leaf) for leaf in self._parts.leaves], list[Any]()
            args, values = structure.unflatten(self.node, outer, built)
            other.whole = args, dict(zip(self.keywords, values, strict=True))
            other.ragged = [value for value in built if type(value) is Ragged]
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


def argument_label(position: int) -> str:
    return f"<argument {position}>"


def _check_length(ragged: Ragged, count: int) -> None:
    if len(ragged) != count:
        raise ValueError(
            f"A Ragged argument has {len(ragged)} items, but there are {count} sets. Give one each."
        )


def _checked(value: Tensor | PerSet, count: int) -> Tensor:
    if isinstance(value, PerSet):
        raise TypeError("A PerSet holds another PerSet. Mark each tensor once.")
    if value.shape[:1] != (count,):
        raise ValueError(
            f"A PerSet argument has shape {list(value.shape)}, but its leading axis must be "
            f"K = {count}, the number of sets. If all sets share it, pass it without PerSet."
        )
    return value
