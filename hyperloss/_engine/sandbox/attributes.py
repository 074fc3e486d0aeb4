"""Telling which Python attributes the code has changed on its copy of the module."""

import array
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._engine import structure
from hyperloss._engine.sandbox.blueprint import Part

_PYTHON_ARRAYS = bytearray, array.array
_TABLES = ("__dict__", "_parameters", "_buffers", "_modules")
_DELETED, _END = object(), object()


class Place(NamedTuple):
    module: int  # The id of the user's module.
    table: str  # One of `_TABLES`.
    name: str


class Attributes:
    """What the layers of one copy held before the code ran.

    Args:
        layers: Each layer of the copy, with the part of the blueprint from which it was built.
        arrays: The module's own arrays, by the ids of the copy's.
    """

    def __init__(self, layers: Iterable[tuple[nn.Module, Part]], arrays: Mapping[int, Any]) -> None:
        self._tables: dict[tuple[int, str], tuple[dict[str, Any], dict[str, Any]]] = {}
        self._nested: dict[int, tuple[Any, Any, list[Place]]] = {}  # Mutable values, by id.
        self._derived: set[Place] = set()
        for layer, part in layers:
            key, state = id(part.original), vars(layer)
            for name in _TABLES:
                table = getattr(layer, name)
                self._tables[key, name] = table, dict(table)
            derived = _torch.derived_attributes(layer)
            self._derived.update(Place(key, "__dict__", name) for name in derived)
            for name in {*part.values, *part.tables} - _torch.BOOKKEEPING - derived:
                if id(value := state[name]) not in self._nested:
                    self._nested[id(value)] = value, _contents(value, arrays), []
                self._nested[id(value)][2].append(Place(key, "__dict__", name))
        self._views = [*(table.values() for table, _ in self._tables.values()), (_END,)]
        self._values = [*chain(*self._views)]

    def changed(self, wrote_tensors: bool) -> dict[Place, Any]:
        """The present value of each attribute that the code has set, deleted or changed inside.

        Args:
            wrote_tensors: Whether it wrote in place to any tensor that is a plain attribute.
        """
        places = []
        if not all(map(is_, chain(*self._views), self._values)):
            for (key, kind), (table, before) in self._tables.items():
                for name in table.keys() | before.keys():
                    old = before.get(name, _DELETED)
                    # The engine carries the module's registered tensors itself.
                    is_slot = kind != "__dict__" and isinstance(old, Tensor)
                    if not (is_slot or _same(table.get(name, _DELETED), old)):
                        places.append(Place(key, kind, name))
        for value, (leaves, node), holders in self._nested.values():
            now, shape = structure.flatten(value)
            is_written = wrote_tensors and any(isinstance(leaf, Tensor) for leaf in leaves)
            if is_written or shape != node or not all(map(_same, now, leaves)):
                places += holders
        places = [place for place in places if place not in self._derived]
        return {place: self._tables[place[:2]][0].get(place.name, _DELETED) for place in places}

    def assign(self, values: Mapping[Place, Any]) -> None:
        """Give the copy what `changed` found on another."""
        for place, value in values.items():
            table = self._tables.get(place[:2], ({},))[0]
            if value is _DELETED:
                table.pop(place.name, None)
            else:
                table[place.name] = value


def _contents(value: Any, arrays: Mapping[int, Any]) -> tuple[list[Any], structure.Structure]:
    leaves, node = structure.flatten(value)
    return [arrays.get(id(leaf), leaf) for leaf in leaves], node


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return (type(a) in structure.ATOMS or isinstance(a, _PYTHON_ARRAYS)) and a == b


def is_own_array(value: Any) -> bool:
    """Whether each set needs its own copy of an array. Read-only and mapped arrays are shared."""
    if isinstance(value, _PYTHON_ARRAYS):
        return True
    return (
        isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap)
    )
