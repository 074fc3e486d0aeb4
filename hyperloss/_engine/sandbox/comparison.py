"""Finding how two modules differ, apart from what sets can hold."""

import re
import textwrap
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._core.settings import PROVENANCE, assign, attributes_of, layers_of
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._engine.sandbox.influence import influential, stored
from hyperloss._engine.sandbox.reach import Reach
from hyperloss._engine.structure import ATOMS

_DEEPEST = 40


def first_difference(
    a: Inventory, b: Inventory, carried: Collection[str], logged: set[str], state: bool = True
) -> tuple[str, str, str] | None:
    """The path of a layer or an attribute that differs, and its value in each module.

    The `carried` settings do not count. Nor do attributes that the forward stores and no method
    reads, which go into `logged`. If `state` is False, nothing that the forward stores counts.
    """
    layers_a, layers_b = layers_of(a.root), layers_of(b.root)
    tables = {id(layer): _settings(layer) for layer in (*layers_a.values(), *layers_b.values())}
    for layer, keys, _ in (inventory.settings[name] for inventory in (a, b) for name in carried):
        assign(tables[id(layer)], keys, None, {})
    comparison = _Comparison(
        a.names | {id(layer): path for path, layer in layers_a.items()},
        b.names | {id(layer): path for path, layer in layers_b.items()},
    )
    for path in layers_a | layers_b:
        settings = [
            tables[id(layers[path])] if path in layers else {} for layers in (layers_a, layers_b)
        ]
        for name in settings[0] | settings[1]:
            x, y = (each.get(name) for each in settings)
            if name in logged or comparison.same(x, y):
                continue
            if not _is_only_stored(name, a, may_be_read=not state):
                # The outermost values whose descriptions are short enough to show the difference.
                texts = [tuple(map(_short, pair)) for pair in reversed(comparison.differing)]
                shown = next((pair for pair in texts if pair[0] != pair[1]), texts[0])
                return f"{path}.{name}".lstrip("."), shown[0], shown[1]
            logged.add(name)
            comparison.differing.clear()
    return None


def check_not_read(names: set[str], fn: Callable[..., Any]) -> None:
    """Refuse `fn` if it reads any of the attributes that `stack` ignored as only logged."""
    if names and (read := names & influential(Reach([("fn", fn)], libraries=False).code)):
        raise ValueError(
            f"The function reads {listing(sorted(read))}, in which the stacked modules differed, "
            "and which sets cannot hold. If it reads only what its own forward has just stored, "
            "use `[module.state_dict() for module in modules]` as the sets."
        )


def _short(value: object) -> str:
    return textwrap.shorten(re.sub(" at 0x[0-9a-f]+", "", repr(value)), 60, placeholder=" ...")


def _settings(layer: nn.Module) -> dict[str, Any]:
    if isinstance(layer, torch.jit.ScriptModule):
        return {"code": getattr(layer, "code", None), "training": layer.training}
    state = vars(layer)
    found = {"__class__": type_before_parametrizations(layer), "training": layer.training}
    for name in _torch.HOOK_TABLES:
        # Transformers adds hooks that only collect outputs, once it has been asked for them.
        sources = [(hook, str(getattr(hook, "__module__", ""))) for hook in state[name].values()]
        if hooks := [hook for hook, source in sources if "output_capturing" not in source]:
            found[name] = hooks
    return found | attributes_of(layer)


def _is_only_stored(name: str, inventory: Inventory, may_be_read: bool) -> bool:
    """Whether the forward writes this attribute, as for logging, and no method reads it."""
    layers = layers_of(inventory.root)
    hooks = [
        _settings(layer).get(table) for layer in layers.values() for table in _torch.HOOK_TABLES
    ]
    roots = [("", root) for root in (*layers.values(), *hooks)]
    classes = {parent for layer in layers.values() for parent in type(layer).__mro__}
    methods = [item for cls in classes for item in vars(cls).items() if item[0] != "__init__"]
    is_written = name in stored(Reach(roots, libraries=True).code)
    if may_be_read or not is_written:
        return is_written
    return name not in influential(Reach(roots + methods, libraries=True).code)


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
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, value.__module__, *defaults, *cell_values(value)]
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
        return [part for item in value.items() if item[0] not in PROVENANCE for part in item]
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:  # It has no state that could be saved, as a lock has none.
        return [cls]
    if isinstance(recipe, str):
        return [recipe]
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
