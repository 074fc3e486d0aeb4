"""Taking nested values apart and putting copies of them together.

Arguments, outputs and module attributes all go through here. Unlike torch's pytrees, this needs no
registration, so that dataclasses, distributions, caches and users' own classes work as they are.
"""

import sys
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator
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


class Node(NamedTuple):
    """The structure of a container or an object."""

    cls: Any
    base: Any  # One of _CONTAINERS, or `object`.
    keys: tuple[Any, ...]  # Of a dict.
    items: tuple["Structure", ...]
    attributes: tuple[tuple[str, "Structure"], ...]
    extra: Any  # A defaultdict's factory or a deque's maximum length.


# Hashable. None is a leaf, and n is the n-th mutable value again, so that sharing and cycles last.
Structure = Node | int | None


def flatten(value: Any) -> tuple[list[Any], Structure]:
    """The leaves of `value`, and its structure."""
    leaves: list[Any] = []
    return leaves, _split(value, leaves, {}, 0)


def unflatten(node: Structure, leaves: Iterable[Any], built: list[Any] | None = None) -> Any:
    """A new value of that structure around `leaves`. No `__init__` runs.

    Each mutable container and object that is made is added to `built`.
    """
    return _join(node, iter(leaves), [] if built is None else built)


def _split(value: Any, leaves: list[Any], seen: dict[int, int], depth: int) -> Structure:
    cls: Any = type(value)
    base, slots = (None, ()) if cls in ATOMS or depth > _DEEPEST else _anatomy(cls)
    if base is not None:
        if id(value) in seen:
            return seen[id(value)]
        state = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
        state.update(getattr(value, "__dict__", ()))
    # An object with no attributes is a sentinel: its identity is all that it has.
    if base is None or (base is object and not state and cls is not SimpleNamespace):
        leaves.append(value)
        return None

    if base not in _IMMUTABLE:
        seen[id(value)] = len(seen)
    is_dict = issubclass(base, dict)
    items = () if base is object else base.values(value) if is_dict else base.__iter__(value)
    return Node(
        cls,
        base,
        tuple(base.keys(value)) if is_dict else (),
        tuple([_split(item, leaves, seen, depth + 1) for item in items]),
        tuple([(name, _split(part, leaves, seen, depth + 1)) for name, part in state.items()]),
        value.default_factory if base is defaultdict else value.maxlen if base is deque else None,
    )


def _join(node: Structure, leaves: Iterator[Any], built: list[Any]) -> Any:
    if node is None:
        return next(leaves)
    if isinstance(node, int):
        return built[node]
    cls, base = node.cls, node.base
    if base not in _IMMUTABLE:
        value = (cls if base is object else base).__new__(cls)
        built.append(value)
    items = [_join(item, leaves, built) for item in node.items]
    if hasattr(cls, "n_sequence_fields"):  # Such as the result of `torch.max`.
        value = cls(items)
    elif base in _IMMUTABLE:
        value = base.__new__(cls, items)
    elif issubclass(base, dict):
        if base is defaultdict:
            value.default_factory = node.extra
        for key, item in zip(node.keys, items, strict=True):
            base.__setitem__(value, key, item)
    elif base is not object:
        base.__init__(value, items, *([node.extra] if base is deque else []))
    slots = _anatomy(cls)[1]
    for name, part in node.attributes:
        if name in slots:
            object.__setattr__(value, name, _join(part, leaves, built))
        else:
            value.__dict__[name] = _join(part, leaves, built)
    return value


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
    return (
        str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names - {"__main__"}
        and cls.__new__ is object.__new__
        and not any(hasattr(cls, name) for name in ("__del__", "__deepcopy__"))
        and all(
            getattr(cls, name) is getattr(object, name)
            for name in ("__reduce__", "__reduce_ex__", "__getstate__")
        )
    )
