"""A module's settings: the numbers and plain tensors among its attributes, which sets may hold too.

A setting is named by its path, as in "encoder.dropout.p" or "config.rates.0".
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.numerics import widest_float

_DEEPEST, _LONGEST = 3, 256  # Anything deeper or longer is data, and is not searched.
# Notes of Hugging Face and Lightning on where a model has come from, and on how it has been used.
PROVENANCE = frozenset(
    "name_or_path _name_or_path base_model_name_or_path _commit_hash transformers_version "  # noqa: SIM905
    "_original_object_hash _output_capturing_hooks_installed _trainer _fabric".split()
)


class Setting(NamedTuple):
    layer: nn.Module
    keys: tuple[Any, ...]  # The layer's attribute, and then any attributes or items within that.
    value: Any


def layers_of(root: nn.Module) -> dict[str, nn.Module]:
    """Each layer by its path, as if there were no compiled or data-parallel wrappers."""
    found, seen, pending = {}, set(), [("", root)]
    for path, layer in pending:
        if wrapped := _torch.wrapped_child(layer):
            pending.append((path, getattr(layer, wrapped)))
            continue
        found[path] = layer
        if id(layer) not in seen:
            seen.add(id(layer))
            children = layer._modules.items()
            pending += [(f"{path}.{n}".lstrip("."), c) for n, c in children if c is not None]
    return found


def attributes_of(layer: nn.Module) -> dict[str, Any]:
    """The layer's attributes, less torch's bookkeeping and those computed from its parameters."""
    ignored = {*_torch.BOOKKEEPING, *_torch.derived_attributes(layer), _torch.COMPILED_CALL}
    return {k: v for k, v in vars(layer).items() if k not in ignored and k not in PROVENANCE}


def settings_of(root: nn.Module, registered: Collection[Tensor]) -> dict[str, Setting]:
    """All settings, by path. A view of a `registered` tensor is not one: it follows that tensor."""
    found, seen, taken = {}, set(), set(map(_torch.memory_key, registered))
    for path, layer in layers_of(root).items():
        if id(layer) in seen or isinstance(layer, torch.jit.ScriptModule):
            continue
        seen.add(id(layer))
        for keys, value in _leaves(attributes_of(layer), ()):
            is_tensor = type(value) is Tensor and not (value.requires_grad or value.is_nested)
            is_tensor = is_tensor and value.layout == torch.strided
            if is_number(value) or (is_tensor and _torch.memory_key(value) not in taken):
                found[".".join([path, *map(str, keys)]).lstrip(".")] = Setting(layer, keys, value)
    return found


def _leaves(table: Mapping[Any, Any], keys: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    for key, value in table.items():
        if type(key) not in (str, int) or key in PROVENANCE:
            continue
        if (inner := _items(value)) is None:
            yield (*keys, key), value
        elif len(keys) < _DEEPEST and len(inner) <= _LONGEST:
            yield from _leaves(inner, (*keys, key))


def _items(value: Any) -> Any:
    """What a container or a plain object holds, by key. None for any other value."""
    cls = type(value)
    if cls in (list, tuple) or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return dict(enumerate(value[: _LONGEST + 1]))
    if issubclass(cls, dict):
        return value
    is_plain = not (callable(value) or issubclass(cls, Tensor | ModuleType | Real | str))
    if is_plain and is_dataclass(cls) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name, None) for field in fields(cls)}
    return getattr(value, "__dict__", None) if is_plain else None


def is_number(value: object) -> bool:
    """Whether `value` is a real number. A bool is not: like a string, it selects a structure."""
    if type(value) is float:
        return True
    is_real = issubclass(type(value), Real) and type(value).__module__ in ("builtins", "numpy")
    return is_real and type(value) is not bool and abs(value) < 2**53  # type: ignore[arg-type]


def is_structure(layer: nn.Module, keys: tuple[Any, ...], values: list[Any]) -> bool:
    """In torch's own layers, an int is a size, a stride or an axis, unless a float would do."""
    cls = type(layer)
    are_ints = all(isinstance(value, Integral) for value in values)
    if not (cls.__module__.startswith("torch.nn.") and are_ints):
        return False
    types = [getattr(vars(parent).get("__init__"), "__annotations__", {}) for parent in cls.__mro__]
    return not any("float" in str(table.get(keys[0])) for table in types)


def are_equal(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor):
        return bool(a == b or (a != a and b != b))
    return a is b or a.is_meta or a.equal(b)


def can_stack(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return is_number(a) and is_number(b)


def as_rows(values: list[Any], device: torch.device) -> Tensor:
    """A setting of K modules. Numbers go to `device`, with all the digits that it can hold."""
    if isinstance(values[0], Tensor):
        return torch.stack(values)
    if all(isinstance(value, Integral) for value in values):
        return torch.tensor([*map(int, values)], device=device)
    return torch.tensor([*map(float, values)], dtype=widest_float(device), device=device)


def assign(table: Any, keys: tuple[Any, ...], value: Any, copies: dict[int, Any]) -> None:
    """Set one of a layer's settings in `table`, which holds that layer's attributes.

    Whatever lies on the way to it is replaced by a copy, so nothing but `table` changes. `copies`
    keeps those by id, and so layers that shared an object still do.
    """
    table[keys[0]] = _replaced(table[keys[0]], keys[1:], value, copies)


def _replaced(holder: Any, keys: tuple[Any, ...], value: Any, copies: dict[int, Any]) -> Any:
    if not keys:
        return value
    if isinstance(holder, tuple):
        assign(items := [*holder], keys, value, copies)
        return getattr(holder, "_make", tuple)(items)
    if id(holder) not in copies:
        new = copy.copy(holder)
        copies[id(holder)] = copies[id(new)] = new, holder  # The original keeps its id.
    if isinstance(new := copies[id(holder)][0], list | dict):
        assign(new, keys, value, copies)
    else:
        object.__setattr__(new, keys[0], _replaced(_items(new)[keys[0]], keys[1:], value, copies))
    return new
