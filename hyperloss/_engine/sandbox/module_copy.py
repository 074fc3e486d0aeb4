"""Private copies of the user's module.

A set's tensors must take the place of the module's own, and a forward may set any
attribute on `self`. So the user's code runs on a copy of the module's Python objects, which shares
its tensors. The user's module is only ever read, which leaves nothing to restore after an error or
Ctrl-C, and nothing for threads to race on.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.forking import cached_property
from hyperloss._core.inventory import Inventory, PrivateChildren
from hyperloss._core.settings import assign
from hyperloss._engine import structure
from hyperloss._engine.sandbox.attributes import Attributes, is_own_array
from hyperloss._engine.sandbox.blueprint import Blueprint, Part
from hyperloss._engine.sandbox.closures import cell_values, with_cells
from hyperloss._engine.sandbox.lender import Lender
from hyperloss._engine.sandbox.named import Names
from hyperloss._engine.sandbox.stand_ins import StandIns

_MOST_IDLE = 8


class ModuleCopy:
    """A private copy of the module that holds one set, or under vmap a tile of them.

    Args:
        blueprint: The module.
        tensors: The value to use for each of its parameters and buffers, and for any settings.
        lender: Lends it any other tensor among its attributes.
        fn: The function that will be given the copy.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        tensors: dict[str, Tensor],
        lender: Lender,
        fn: Callable[..., Any],
    ) -> None:
        inventory = blueprint.inventory
        self.tensors = tensors
        # The names of the module's tensors that the copy does not hold, by their ids.
        self.replaced = {
            id(t): name for name, t in inventory.tensors.items() if tensors[name] is not t
        }
        parameters = inventory.parameters.items()
        self.stand_ins = StandIns((tensors[n], p) for n, p in parameters if tensors[n] is not p)
        names = blueprint.names(fn)
        settings = [name for name in tensors if name not in inventory.tensors]
        parts = {
            key: part
            for key, part in blueprint.parts.items()
            if (settings and key in inventory.modules) or not names.keeps(part.original)
        }
        # What stands for each of the user's modules and tensors, by id.
        twins: dict[int, Any] = {key: tensors[name] for key, name in inventory.names.items()}
        twins |= {key: copy.deepcopy(script) for key, script in blueprint.scripts.items()}
        twins |= {key: part.original for key, part in blueprint.parts.items()}
        twins |= {key: object.__new__(type(part.original)) for key, part in parts.items()}
        labels = (f"<attribute {i}>" for i in count())
        # A closure's variables may change unseen, and so leave a rebound copy of it out of date.
        self.is_reusable = True
        self.arrays: list[tuple[Any, Any]] = []  # Each copy, with its original.

        def rebind(value: Any) -> Any:
            new = _rebind(value, twins)
            is_plain_method = type(new) is MethodType and new.__func__ is value.__func__
            self.is_reusable &= new is value or id(value) in twins or is_plain_method
            return new

        def attribute(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in twins:
                twins[id(leaf)] = lender.lend(next(labels), leaf)
            elif is_own_array(leaf) and id(leaf) not in twins and not names.keeps(leaf):
                twins[id(leaf)] = copy.copy(leaf)
                self.arrays.append((twins[id(leaf)], leaf))
            return rebind(leaf)

        held, built = blueprint.values, list[Any]()
        leaves, rekey = map(attribute, held.leaves), partial(_rekey, twins)
        self.kept = names.kept(held)
        structure.unflatten(held.node, leaves, built, self.kept, rekey)
        self._objects = dict(zip(map(id, held.objects), built, strict=True))
        for key, part in parts.items():
            kept = {n: part.constants[n] for n in part.tables if names.keeps(part.constants[n])}
            values = self._objects.get(id(part.values), {}) | kept
            _fill(vars(twins[key]), part, twins, rebind, values)
        self.copies = [twins[key] for key in (*parts, *blueprint.scripts)]
        self.model = twins[id(inventory.root)]
        self._places = [(*_place(self.model, path), name) for path, name in inventory.slots]
        for table, slot, name in self._places:
            table[slot] = tensors[name]
        copied: dict[int, Any] = {}
        for name in settings:
            layer, keys, _ = inventory.settings[name]
            assign(vars(twins[id(layer)]), keys, tensors[name], copied)
        self.lent = list(lender.lent)
        self._layers = [(twins[key], part) for key, part in parts.items()]
        self.reused = False
        self.as_built: Blueprint | None = None

    @cached_property
    def attributes(self) -> Attributes:
        """A snapshot of the copy's attributes. It is first read just before the code runs."""
        return Attributes(self._layers, {id(array): own for array, own in self.arrays})

    def counterparts(self, names: Names, arguments: structure.Parts) -> dict[int, Any]:
        """By position, what the code gets for objects whose identity it may rely on."""
        objects = enumerate(map(id, arguments.objects))
        held = {position: self._objects[key] for position, key in objects if key in self._objects}
        return names.kept(arguments) | held

    def assigned(self) -> dict[str, Tensor]:
        """What the code has put in the place of the tensors that it was given."""
        found: dict[str, Any] = {}
        for table, key, name in self._places:
            value = table[key] if key in table else None  # noqa: SIM401  A script's has no `get`.
            if value is not self.tensors[name]:
                found[name] = value
        return found


def _place(model: Any, path: str) -> tuple[dict[str, Any], str]:
    """The table that holds the parameter or buffer at `path`, and its key there."""
    *parents, key = path.split(".")
    for parent in parents:
        model = model._modules[parent]
    return model._parameters if key in model._parameters else model._buffers, key


def take(
    blueprint: Blueprint,
    key: Hashable,
    lend: Callable[[Lender], dict[str, Tensor]],
    lender: Lender,
    fn: Callable[..., Any],
) -> ModuleCopy:
    """A copy of the module: one that `put_back` has kept under `key`, or else a new one."""
    found = blueprint.idle.pop(key, None)
    if found is not None and blueprint.holds_objects:  # A global may now name another of them.
        same = blueprint.names(fn).kept(blueprint.values).keys() == found.kept.keys()
        found = found if same else None
    if found is not None and found.as_built.is_current():
        lender.lent += found.lent
        found.stand_ins.reset()
        for array, original in found.arrays:
            array[... if isinstance(array, np.ndarray) else slice(None)] = original
        found.reused = True
        return found
    made = ModuleCopy(blueprint, lend(lender), lender, fn)
    if found is None and made.is_reusable:
        made.as_built = Blueprint(Inventory(made.model))
    elif found is not None:  # The code changes its model, so there is no point in watching it.
        made.as_built = found.as_built
    return made


def put_back(blueprint: Blueprint, key: Hashable, used: ModuleCopy) -> None:
    if len(blueprint.idle) >= _MOST_IDLE:
        blueprint.idle.clear()
    if used.as_built is not None:
        blueprint.idle[key] = used


def _fill(
    state: dict[str, Any],
    part: Part,
    twins: dict[int, Any],
    rebind: Callable[[Any], Any],
    values: dict[str, Any],
) -> None:
    state.update(part.constants)
    for name in _torch.HOOK_TABLES:
        state[name] = OrderedDict()
    for name, hooks in part.hooks.items():
        state[name].update((key, rebind(hook)) for key, hook in hooks)
    for name, table in part.tables.items():
        state[name] = table.copy()
    state.update(values)
    children = {name: twins.get(id(child)) for name, child in part.children.items()}
    state["_modules"] = PrivateChildren(children)
    if part.wrapped:
        # The wrapper's own forward is bound to the user's module.
        state["forward"] = state["_modules"][part.wrapped].__call__


def _rekey(twins: dict[int, Any], key: Any) -> Any:
    if type(key) is tuple:
        return tuple(_rekey(twins, part) for part in key)
    return _rebind(key, twins, 0)


def _rebind(value: Any, twins: dict[int, Any], depth: int = 3) -> Any:
    """`value`, with its references to the user's modules and tensors turned to the copy's."""
    if id(value) in twins:
        return twins[id(value)]
    if type(value) is int and value in twins:
        return id(twins[value])
    if type(value) is weakref.ref and isinstance(value(), nn.Module) and id(value()) in twins:
        return weakref.ref(twins[id(value())])
    if depth == 0:
        return value
    if type(value) is weakref.WeakKeyDictionary:
        return type(value)({_rekey(twins, key): item for key, item in value.items()})
    parts: list[Any]
    if isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        parts = cell_values(value)
    else:
        return value
    new = [_rebind(part, twins, depth - 1) for part in parts]
    if all(a is b for a, b in zip(new, parts, strict=True)):
        return value
    if isinstance(value, MethodType):
        return MethodType(*new)
    if isinstance(value, partial):
        end = 1 + len(value.args)
        return partial(new[0], *new[1:end], **dict(zip(value.keywords, new[end:], strict=True)))
    # Other cells stay shared, so a hook's `nonlocal count` still reaches the user's variable.
    cells = zip(value.__closure__ or (), new, parts, strict=True)
    return with_cells(value, [cell if a is b else CellType(a) for cell, a, b in cells])
