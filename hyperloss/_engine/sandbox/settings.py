"""Finding how two modules differ, apart from their parameters and buffers."""

import re
import textwrap
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._engine.sandbox.influence import influential, stored
from hyperloss._engine.sandbox.reach import Reach
from hyperloss._engine.structure import ATOMS

_DEEPEST = 40
_NOT_CARRIED = "hyperloss_not_carried"  # An attribute of tensors.
# Notes of Hugging Face and Lightning on where a model has come from, and on how it has been used.
_PROVENANCE = frozenset(
    "name_or_path _name_or_path base_model_name_or_path _commit_hash transformers_version "  # noqa: SIM905
    "_original_object_hash _output_capturing_hooks_installed _trainer _fabric".split()
)


def first_difference(a: Inventory, b: Inventory, logged: set[str]) -> tuple[str, str, str] | None:
    """The path of a layer or an attribute that differs, and its value in each module.

    Attributes that the forward stores and no method reads do not count. Those go into `logged`.
    """
    layers_a, layers_b = _layers(a), _layers(b)
    comparison = _Comparison(
        a.names | {id(layer): path for path, layer in layers_a.items()},
        b.names | {id(layer): path for path, layer in layers_b.items()},
    )
    for path in layers_a | layers_b:
        settings = [
            _settings(layers[path]) if path in layers else {} for layers in (layers_a, layers_b)
        ]
        for name in settings[0] | settings[1]:
            x, y = (each.get(name) for each in settings)
            if name in logged or comparison.same(x, y):
                continue
            if not _is_only_stored(name, layers_a):
                # The outermost values whose descriptions are short enough to show the difference.
                texts = [tuple(map(_short, pair)) for pair in reversed(comparison.differing)]
                shown = next((pair for pair in texts if pair[0] != pair[1]), texts[0])
                return f"{path}.{name}".lstrip("."), shown[0], shown[1]
            logged.add(name)
            comparison.differing.clear()
    return None


def mark_not_carried(tensors: Iterable[Tensor], names: set[str]) -> None:
    """Note on stacked tensors that their modules differed in these attributes."""
    for tensor in tensors if names else ():
        setattr(tensor, _NOT_CARRIED, sorted(names))


def check_not_read(tensors: Iterable[Tensor], fn: Callable[..., Any]) -> None:
    """`stack` could not know the call's function, which may read what the modules did not."""
    names = {name for tensor in tensors for name in vars(tensor).get(_NOT_CARRIED, ())}
    if names and (read := names & influential(Reach([("fn", fn)], libraries=False).code)):
        raise ValueError(
            f"The function reads {listing(sorted(read))}, in which the stacked modules differed, "
            "and which sets cannot hold. If it reads only what its own forward has just stored, "
            "use `[module.state_dict() for module in modules]` as the sets."
        )


def _short(value: object) -> str:
    return textwrap.shorten(re.sub(" at 0x[0-9a-f]+", "", repr(value)), 60, placeholder=" ...")


def _layers(inventory: Inventory) -> dict[str, nn.Module]:
    """Each layer by its path, as if there were no compiled or data-parallel wrappers."""
    found, seen, pending = {}, set(), [("", inventory.root)]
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


def _settings(layer: nn.Module) -> dict[str, Any]:
    if isinstance(layer, torch.jit.ScriptModule):
        return {"code": getattr(layer, "code", None), "training": layer.training}
    state = vars(layer)
    ignored = {*_torch.BOOKKEEPING, *_torch.derived_attributes(layer), _torch.COMPILED_CALL}
    found = {"__class__": type_before_parametrizations(layer), "training": layer.training}
    for name in _torch.HOOK_TABLES:
        # Transformers adds hooks that only collect outputs, once it has been asked for them.
        if hooks := [
            h
            for h in state[name].values()
            if "output_capturing" not in str(getattr(h, "__module__", ""))
        ]:
            found[name] = hooks
    return found | {name: state[name] for name in state.keys() - ignored - _PROVENANCE}


def _is_only_stored(name: str, layers: dict[str, nn.Module]) -> bool:
    """Whether the forward writes this attribute, as for logging, and no method reads it."""
    hooks = [
        _settings(layer).get(table) for layer in layers.values() for table in _torch.HOOK_TABLES
    ]
    roots = [("", root) for root in (*layers.values(), *hooks)]
    classes = {parent for layer in layers.values() for parent in type(layer).__mro__}
    methods = [item for cls in classes for item in vars(cls).items() if item[0] != "__init__"]
    is_written = name in stored(Reach(roots, libraries=True).code)
    return is_written and name not in influential(Reach(roots + methods, libraries=True).code)


class _Comparison:
    """Compares values deeply. A module's own layers and tensors are compared by their names."""

    def __init__(self, names_a: dict[int, str], names_b: dict[int, str]) -> None:
        self._names_a, self._names_b = names_a, names_b
        self._entered: dict[tuple[int, int], Any] = {}  # The pairs that are being compared.
        self.differing: list[tuple[Any, Any]] = []  # The last difference, from the inside out.

    def same(self, a: Any, b: Any) -> bool:
        if not (is_same := self._same(a, b)):
            self.differing.append((a, b))
        return is_same

    def _same(self, a: Any, b: Any) -> bool:
        key = id(a), id(b)
        if a is b or key in self._entered:
            return True
        if type(a) in ATOMS or type(b) in ATOMS:
            return type(a) in ATOMS and type(b) in ATOMS and (a == b or (a != a and b != b))
        if key[0] in self._names_a or key[1] in self._names_b:
            return self._names_a.get(key[0]) == self._names_b.get(key[1])
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return (a.dtype, a.device) == (b.dtype, b.device) and a.to_dense().equal(b.to_dense())
        if len(self._entered) > _DEEPEST:
            return False
        self._entered[key] = a, b
        parts_a, parts_b = _parts(a), _parts(b)
        same = len(parts_a) == len(parts_b) and all(map(self.same, parts_a, parts_b))
        del self._entered[key]
        return same


def _parts(value: Any) -> list[Any]:
    """What decides how `value` behaves."""
    cls = type(value)
    if cls is FunctionType:  # Each module may have made its own, with a closure of its own.
        return [
            value.__code__,
            value.__module__,
            value.__defaults__,
            value.__kwdefaults__,
            *cell_values(value),
        ]
    if cls is CodeType:
        return [value.co_code, value.co_consts, value.co_names]
    if cls is MethodType:
        return [value.__func__, value.__self__]
    if cls in (staticmethod, classmethod, property):
        return [value.fget if cls is property else value.__func__]
    if cls is weakref.ref:
        return [value()]
    if isinstance(value, type):  # A function that builds a module may define its class anew.
        members = {name: member for name, member in vars(value).items() if name != "__slotnames__"}
        return [value.__module__, value.__qualname__, value.__bases__, members]
    if isinstance(value, nn.Module):
        return [_settings(value), value._parameters, value._buffers, value._modules]
    if isinstance(value, BasePruningMethod):  # Its mask is a buffer.
        return [_torch.pruned_attribute(value)]
    if cls in (list, tuple):
        return [*value]
    if cls is dict:
        return [part for item in value.items() if item[0] not in _PROVENANCE for part in item]
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:  # It has no state that could be saved, as a lock has none.
        return [cls]
    return (
        [recipe]
        if isinstance(recipe, str)
        else [*recipe[:3], *([*(items or ())] for items in recipe[3:5])]
    )
