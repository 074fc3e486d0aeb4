"""Finding the operators that a program has replaced, as in `F.softmax = my_softmax`."""

import gc
from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

_C: Any = torch._C

# A number that changes whenever an item of the dict is added, removed or replaced.
dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version


def class_dict(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which is only a view."""
    return gc.get_referents(vars(cls))[0]


_NAMESPACES = {
    "F": (vars(F), [name for name in vars(F) if name[0] != "_"]),
    "torch": (vars(torch), dir(_C._VariableFunctions)),
    "Tensor": (class_dict(torch.Tensor), dir(_C.TensorBase)),
}
_DICTS = [namespace for namespace, _ in _NAMESPACES.values()]


def _is_foreign(value: Any) -> bool:
    """Whether it is Python code from outside torch. `functools.wraps` would copy `__module__`."""
    module = value.__globals__.get("__name__", "") if type(value) is FunctionType else "torch"
    return module.partition(".")[0] != "torch"


_AT_IMPORT = {
    (owner, name): None if _is_foreign(namespace.get(name)) else namespace.get(name)
    for owner, (namespace, names) in _NAMESPACES.items()
    for name in names
    if owner == "Tensor" or (callable(namespace.get(name)) and not name.startswith("__"))
}


def namespace_versions() -> tuple[int, ...]:
    """Numbers that change whenever an operator is replaced."""
    return (*map(dict_version, _DICTS),)


def replaced_operators() -> dict[str, Any]:
    """The program's replacements for torch's operators, by names such as "F.softmax"."""
    return _replaced(namespace_versions())


@lru_cache(maxsize=1)
def _replaced(versions: tuple[int, ...]) -> dict[str, Any]:
    now = {(owner, name): _NAMESPACES[owner][0].get(name) for owner, name in _AT_IMPORT}
    return {".".join(key): value for key, value in now.items() if value is not _AT_IMPORT[key]}


def unreplaced(func: Any) -> Any:
    """The function that has handed itself to a torch function mode as `func`.

    One in `F` looks itself up by name to do so. It would find a wrapper around it, which has run
    already, and which the mode would then run a second time.
    """
    for name, value in replaced_operators().items():
        if value is func and name.startswith("F.") and _is_foreign(func):
            return _AT_IMPORT["F", name[2:]] or _defined_in_functional(name[2:]) or func
    return func


@cache
def _defined_in_functional(name: str) -> Any:
    """Finds the original of a function that was replaced before this module was imported."""
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    return next((f for f in functions if f.__globals__ is vars(F) and f.__name__ == name), None)
