"""The objects that the user's code refers to by name, and not through the module or an argument.

The code gets copies of the module's attributes and of its arguments. But it may compare one with a
global object, as in `self.mode is FAST`, or look it up in a global dict. So an object that the code
can also reach by name is not copied, unless it holds tensors.
"""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from hyperloss._core.forking import cached_property
from hyperloss._engine import structure
from hyperloss._engine.sandbox.closures import cell_values

_LIBRARIES = {"hyperloss", "torch", "transformers", "numpy", *sys.stdlib_module_names}
_LIBRARIES -= {"__main__"}
_DEEPEST = 5  # Functions that name classes that name functions, and so on.
LONGEST = 256  # A longer container is data, and not a table of options.


class Names:
    """The objects that some classes and callables refer to by name, found when first needed."""

    def __init__(self, code: Callable[[], Iterable[Any]]) -> None:
        self._code = code

    @cached_property
    def _found(self) -> dict[int, Any]:
        return _reachable(self._code())

    def keeps(self, value: Any) -> bool:
        """Whether the code should get `value` itself."""
        if id(value) not in self._found:
            return False
        return not structure.holds_tensors(vars(value) if isinstance(value, nn.Module) else value)

    def kept(self, parts: structure.Parts) -> dict[int, Any]:
        """Those of `parts.objects` that are not copied, by position. A dict's keys never are."""
        keys = set(map(id, parts.keys))
        return {i: v for i, v in enumerate(parts.objects) if id(v) in keys or self.keeps(v)}


def _reachable(code: Iterable[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    level = list(code)
    for _ in range(_DEEPEST):
        named = [value for owner in level for value in _named_by(owner)]
        fresh = {id(v): v for v in named if type(v) not in structure.ATOMS and id(v) not in found}
        found |= fresh
        level = list(fresh.values())
    return found


def _named_by(owner: Any) -> Iterator[Any]:
    cls = type(owner)
    if cls is FunctionType:
        # A library's function may wrap one of the user's.
        yield from (cell_values if _is_library(owner.__module__) else _named_by_function)(owner)
    elif cls in (MethodType, staticmethod, classmethod):
        yield owner.__func__
    elif cls is property:
        yield owner.fget
    elif cls is partial:
        yield from (owner.func, *owner.args, *owner.keywords.values())
    elif issubclass(cls, type):
        for parent in owner.__mro__:
            if not _is_library(parent.__module__):
                yield from (value for name, value in vars(parent).items() if name != "__init__")
    elif cls in (dict, list, tuple, set, frozenset):
        if len(owner) <= LONGEST:
            yield from (*owner, *(owner.values() if cls is dict else ()))
    elif not issubclass(cls, Tensor | nn.Module | ModuleType):
        yield from getattr(owner, "__dict__", {}).values()
        yield cls


def _named_by_function(fn: FunctionType) -> Iterator[Any]:
    variables, attributes = names_in(fn.__code__)
    values = [fn.__globals__.get(name) for name in variables]
    values += [*cell_values(fn), *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for value in values:
        yield value
        if type(value) is ModuleType and not _is_library(value.__name__):
            yield from map(vars(value).get, attributes)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The global variables that `code` reads, and every name in it."""
    variables = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            variables |= names_in(inner)[0]
            names |= names_in(inner)[1]
    return variables, names


@lru_cache(maxsize=1024)
def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
