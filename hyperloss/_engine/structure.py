"""Taking nested values apart and putting copies of them together.

Arguments, outputs and module attributes all go through here. Unlike torch's pytrees, this needs no
registration, so that dataclasses, distributions, caches and users' own classes work as they are.
"""

import sys
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})

# Most specific first.
_CONTAINERS = (OrderedDict, defaultdict, dict, tuple, list, deque, set, frozenset)
_IMMUTABLE = (tuple, frozenset)
# Anything nested deeper is a leaf. It is a long chain of links, and not data for a model.
_DEEPEST = 64


class Container(NamedTuple):
    """The structure of a container or an object."""

    cls: Any
    base: Any  # One of _CONTAINERS, or `object`.
    keys: tuple[Any, ...]  # Of a dict.
    items: tuple["Structure", ...]
    attributes: tuple[tuple[str, "Structure"], ...]
    extra: Any  # A defaultdict's factory or a deque's maximum length.


# Hashable. None is a leaf, and n is the n-th mutable value again, so that sharing and cycles last.
Structure = Container | int | None


class Parts:
    """A value, taken apart down to the `atoms`, and to whatever cannot be rebuilt."""

    def __init__(self, value: Any, atoms: frozenset[type] = ATOMS) -> None:
        self.atoms = atoms
        self.leaves: list[Any] = []
        self.objects: list[Any] = []  # Each mutable container and object in it.
        self.keys: list[Any] = []  # Of its dicts.
        self.node = _split(value, self, {}, 0)


def flatten(value: Any) -> tuple[list[Any], Structure]:
    """The leaves of `value`, and its structure."""
    parts = Parts(value)
    return parts.leaves, parts.node


def unflatten(
    node: Structure,
    leaves: Iterable[Any],
    built: list[Any] | None = None,
    instead: Mapping[int, Any] | None = None,
    rekey: Callable[[Any], Any] | None = None,
) -> Any:
    """A new value of that structure around `leaves`. No `__init__` runs.

    Args:
        built: Gets what stands for each of `Parts.objects`.
        instead: What to use in place of a new object, by its position among those.
        rekey: Gives the new key for each key of a dict.
    """
    return _join(node, iter(leaves), [] if built is None else built, instead or {}, rekey)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`, with `change` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    leaves, node = flatten(value)
    return unflatten(node, [change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def holds_tensors(value: Any) -> bool:
    """Whether there is any tensor or module among its leaves."""
    return any(isinstance(leaf, Tensor | nn.Module) for leaf in flatten(value)[0])


def _split(value: Any, parts: Parts, seen: dict[int, int], depth: int) -> Structure:
    cls: Any = type(value)
    base, slots = (None, ()) if cls in parts.atoms or depth > _DEEPEST else _anatomy(cls)
    if base is not None:
        if id(value) in seen:
            return seen[id(value)]
        state = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
        state.update(getattr(value, "__dict__", ()))
    # An object with no attributes is a sentinel: its identity is all that it has.
    if base is None or (base is object and not state and cls is not SimpleNamespace):
        parts.leaves.append(value)
        return None

    if base not in _IMMUTABLE:
        seen[id(value)] = len(seen)
        parts.objects.append(value)
    is_dict = issubclass(base, dict)
    items = () if base is object else base.values(value) if is_dict else base.__iter__(value)
    keys = tuple(base.keys(value)) if is_dict else ()
    parts.keys += keys
    return Container(
        cls,
        base,
        keys,
        tuple([_split(item, parts, seen, depth + 1) for item in items]),
        tuple([(name, _split(part, parts, seen, depth + 1)) for name, part in state.items()]),
        value.default_factory if base is defaultdict else value.maxlen if base is deque else None,
    )


def _join(
    node: Structure,
    leaves: Iterator[Any],
    built: list[Any],
    instead: Mapping[int, Any],
    rekey: Callable[[Any], Any] | None,
) -> Any:
    if node is None:
        return next(leaves)
    if isinstance(node, int):
        return built[node]
    cls, base, position = node.cls, node.base, len(built)
    if base not in _IMMUTABLE:
        value = (cls if base is object else base).__new__(cls)
        built.append(instead.get(position, value))
    items = [_join(item, leaves, built, instead, rekey) for item in node.items]
    if hasattr(cls, "n_sequence_fields"):  # Such as the result of `torch.max`.
        value = cls(items)
    elif base in _IMMUTABLE:
        value = base.__new__(cls, items)
    elif issubclass(base, dict):
        if base is defaultdict:
            value.default_factory = node.extra
        for key, item in zip(node.keys, items, strict=True):
            base.__setitem__(value, rekey(key) if rekey else key, item)
    elif base is not object:
        base.__init__(value, items, *([node.extra] if base is deque else []))
    slots = _anatomy(cls)[1]
    for name, part in node.attributes:
        attribute = _join(part, leaves, built, instead, rekey)
        if name in slots:
            object.__setattr__(value, name, attribute)
        else:
            value.__dict__[name] = attribute
    return value if base in _IMMUTABLE else built[position]


@lru_cache(maxsize=1024)
def _anatomy(cls: Any) -> tuple[Any, tuple[str, ...]]:
    """The built-in base of `cls`, or None if its instances are leaves; and its slots."""
    if issubclass(cls, Tensor | nn.Module | torch.Size):
        return None, ()
    base = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
    if base is None and not _is_plain(cls):
        return None, ()
    if hasattr(cls, "n_sequence_fields"):
        return tuple, ()
    slots = tuple(
        name
        for parent in cls.__mro__
        if "__slots__" in vars(parent)
        for name, member in vars(parent).items()
        if type(member).__name__ == "member_descriptor"
    )
    return base or object, slots


def _is_plain(cls: Any) -> bool:
    """Whether an instance is just its attributes. A lock, logger, optimiser or file is more."""
    if issubclass(cls, SimpleNamespace | UserDict | UserList | torch.distributions.Transform):
        return True
    if is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return cls.__new__ is object.__new__
    standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    if standard or cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
        return False
    if hasattr(cls, "__setitem__") and not hasattr(cls, "__array__"):
        return True  # A container, such as a TensorDict, however it is pickled.
    return not hasattr(cls, "__deepcopy__") and all(
        getattr(cls, name) is getattr(object, name)
        for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
