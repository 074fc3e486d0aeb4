"""Taking nested values apart and putting copies of them together.

Arguments, outputs and module attributes all go through here. Unlike torch's pytrees, this needs no
registration, so that dataclasses, distributions, caches and users' own classes work as they are.
"""

import sys
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})

# Most specific first.
_CONTAINERS = (OrderedDict, defaultdict, dict, tuple, list, deque, set, frozenset)


class Node(NamedTuple):
    """The hashable structure of a value. The structure of a leaf is None."""

    cls: Any
    base: Any  # One of _CONTAINERS, or `object`.
    keys: tuple[Any, ...]  # Of a dict.
    items: tuple["Node | None", ...]
    attributes: tuple[tuple[str, "Node | None"], ...]
    extra: Any  # A defaultdict's factory or a deque's maximum length.


def flatten(value: Any) -> tuple[list[Any], Node | None]:
    """The leaves of `value`, and its structure."""
    leaves: list[Any] = []
    return leaves, _split(value, leaves, set())


def unflatten(node: Node | None, leaves: Iterable[Any]) -> Any:
    """A new value of that structure around `leaves`. No `__init__` runs."""
    return _join(node, iter(leaves))


def _split(value: Any, leaves: list[Any], above: set[int]) -> Node | None:
    cls: Any = type(value)
    base, slots = (None, ()) if cls in ATOMS or id(value) in above else _anatomy(cls)
    if base is not None:
        state = {slot: getattr(value, slot) for slot in slots if hasattr(value, slot)}
        state.update(getattr(value, "__dict__", ()))
    # An object with no attributes is a sentinel: its identity is all that it has.
    if base is None or (base is object and not state and cls is not SimpleNamespace):
        leaves.append(value)
        return None

    is_dict = issubclass(base, dict)
    items = () if base is object else base.values(value) if is_dict else base.__iter__(value)
    above.add(id(value))
    node = Node(
        cls,
        base,
        tuple(base.keys(value)) if is_dict else (),
        tuple([_split(item, leaves, above) for item in items]),
        tuple([(name, _split(part, leaves, above)) for name, part in state.items()]),
        value.default_factory if base is defaultdict else value.maxlen if base is deque else None,
    )
    above.remove(id(value))
    return node


def _join(node: Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    cls, base = node.cls, node.base
    items = [_join(item, leaves) for item in node.items]
    if hasattr(cls, "n_sequence_fields"):  # Such as the result of `torch.max`.
        return cls(items)
    if base in (tuple, frozenset):
        value = base.__new__(cls, items)
    elif base is object:
        value = cls.__new__(cls)
    else:
        value = base.__new__(cls)
        if issubclass(base, dict):
            if base is defaultdict:
                value.default_factory = node.extra
            for key, item in zip(node.keys, items, strict=True):
                base.__setitem__(value, key, item)
        else:
            base.__init__(value, items, *([node.extra] if base is deque else []))
    slots = _anatomy(cls)[1]
    for name, part in node.attributes:
        if name in slots:
            object.__setattr__(value, name, _join(part, leaves))
        else:
            value.__dict__[name] = _join(part, leaves)
    return value


@lru_cache(maxsize=1024)
def _anatomy(cls: Any) -> tuple[Any, tuple[str, ...]]:
    """The built-in base of `cls`, or None if its instances are leaves; and its slots."""
    if issubclass(cls, Tensor | nn.Module | torch.Size):
        return None, ()
    base = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
    if base is None and not _is_plain(cls):
        return None, ()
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
    return (
        str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names - {"__main__"}
        and cls.__new__ is object.__new__
        and not any(hasattr(cls, name) for name in ("__del__", "__deepcopy__"))
        and all(
            getattr(cls, name) is getattr(object, name)
            for name in ("__reduce__", "__reduce_ex__", "__getstate__")
        )
    )
