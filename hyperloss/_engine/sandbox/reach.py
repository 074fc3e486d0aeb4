"""What some Python code can reach, found by following the names in it, without running it."""

import os
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import PACKAGE_DIR
from hyperloss._engine import structure
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._engine.sandbox.named import LONGEST, names_in

_MOST_OBJECTS = 20_000
# Python, `nn.Module` and `supervised` look these up, so the user's code need not name them.
_IMPLIED = ("__call__", "__getitem__", "__iter__", "__enter__", "__exit__", "forward", "criterion")


class Reach:
    """The objects and the code behind some roots. An attribute counts if any of that code names it.

    Args:
        roots: Functions and objects, each with a name for messages.
        libraries: Whether the code of installed packages counts too. Their globals never do.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]], libraries: bool) -> None:
        self.objects: dict[int, tuple[str, Any]] = {}
        self.code: set[CodeType] = set()
        self.names = set(_IMPLIED)
        # By name: the numbers that it has found, the lengths of lists, and tensors' versions.
        self.amounts: defaultdict[str, list[Any]] = defaultdict(list)
        self._libraries = libraries
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []  # With the names followed.
        pending = deque(roots)
        while pending and len(self.objects) < _MOST_OBJECTS:
            name, value = pending.popleft()
            is_leaf = type(value) in structure.ATOMS or issubclass(type(value), Tensor)
            if (amount := _amount(value)) is not None:
                self.amounts[name].append(amount)
            if not (is_leaf or id(value) in self.objects):
                self.objects[id(value)] = name, value
                pending += self._inside(name, value)
            for namespace, followed in () if pending else self._namespaces:
                new = self.names.intersection(namespace) - followed
                followed |= new
                pending += [(name, namespace[name]) for name in sorted(new)]

    def _inside(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        cls, parts = type(value), list[Any]()
        if cls is FunctionType:
            yield from self._named_by(value)
        elif cls is MethodType:
            parts = [value.__func__, value.__self__]
        elif cls in (BuiltinMethodType, MethodWrapperType):
            parts = [value.__self__]
        elif cls in (staticmethod, classmethod, property):
            parts = [value.fget, value.fset] if cls is property else [value.__func__]
        elif cls is partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif issubclass(cls, type):
            self._namespaces += [(vars(parent), set()) for parent in value.__mro__[:-1]]
        elif cls is ModuleType:
            if not is_installed(getattr(value, "__file__", None) or PACKAGE_DIR):
                self._namespaces.append((vars(value), set()))
        else:
            if issubclass(cls, list | tuple) and len(value) <= LONGEST:
                parts = [*value]
            elif issubclass(cls, dict) and len(value) <= LONGEST:
                yield from ((k if type(k) is str else name, v) for k, v in [*dict.items(value)])
            state = getattr(value, "__dict__", {})
            self._namespaces += [(table, set()) for table in (state, state.get("_modules") or {})]
            parts.append(cls)
        yield from ((name, part) for part in parts)

    def _named_by(self, fn: FunctionType) -> Iterator[tuple[str, Any]]:
        code = fn.__code__
        is_users = not is_installed(code.co_filename)
        # A library's function may wrap one of the user's.
        cells = zip(code.co_freevars, cell_values(fn), strict=True)
        yield from ((name, value) for name, value in cells if is_users or callable(value))
        if is_users or (self._libraries and not code.co_filename.startswith(PACKAGE_DIR)):
            self.code.add(code)
            self.names |= names_in(code)[1]
        if is_users:
            yield from ((name, fn.__globals__.get(name)) for name in sorted(names_in(code)[0]))
            parameters = code.co_varnames[: code.co_argcount]
            yield from zip(parameters[::-1], (fn.__defaults__ or ())[::-1], strict=False)
            yield from (fn.__kwdefaults__ or {}).items()


def _amount(value: Any) -> Any:
    if type(value) is Tensor and not value.is_inference():
        return "version", _torch.version(value)
    if type(value) in (list, deque):
        return "length", len(value)
    return value if type(value) in (int, float) and value == value else None


@lru_cache(maxsize=1024)
def is_installed(filename: str) -> bool:
    """Whether the file is Python's, this package's, or that of another installed package."""
    is_package = f"-packages{os.sep}" in filename
    return is_package or filename.startswith((sysconfig.get_path("stdlib"), PACKAGE_DIR, "<frozen"))
