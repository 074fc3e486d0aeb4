"""Private copies of the user's module.

`functional_call` swaps tensors into the module that it is given, and a forward may set any
attribute on `self`. So the user's code runs on a copy of the module's Python objects, which shares
its tensors. The user's module is only ever read, which leaves nothing to restore after an error or
Ctrl-C, and nothing for threads to race on.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._engine import structure
from hyperloss._engine.sandbox.blueprint import Blueprint, Part
from hyperloss._engine.sandbox.closures import cell_values, with_cells
from hyperloss._engine.sandbox.guard import Guard

_MOST_IDLE = 8


class ModuleCopy:
    """A private copy of the module that holds one set, or under vmap a tile of them.

    Args:
        blueprint: The module.
        tensors: The value to use for each of its parameters and buffers, by name.
        guard: Lends it any other tensor among its attributes.
    """

    def __init__(self, blueprint: Blueprint, tensors: dict[str, Tensor], guard: Guard) -> None:
        inventory = blueprint.inventory
        self.slots, self.tensors = inventory.slots, tensors
        # The names of the module's tensors that the copy does not hold, by their ids.
        self.replaced = {
            id(t): name for name, t in inventory.tensors.items() if tensors[name] is not t
        }
        # What stands for each of the user's modules and tensors, by id.
        twins: dict[int, Any] = {key: tensors[name] for key, name in inventory.names.items()}
        twins |= {key: copy.deepcopy(script) for key, script in blueprint.scripts.items()}
        twins |= {key: object.__new__(type(p.original)) for key, p in blueprint.parts.items()}
        labels = (f"<attribute {i}>" for i in count())
        # A closure's variables may change unseen, and so leave a rebound copy of it out of date.
        self._has_closures = False

        def rebind(value: Any) -> Any:
            new = _rebind(value, twins)
            is_plain_method = type(new) is MethodType and new.__func__ is value.__func__
            self._has_closures |= not (new is value or id(value) in twins or is_plain_method)
            return new

        def attribute(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in twins:
                twins[id(leaf)] = guard.lend(next(labels), leaf)
            return rebind(leaf)

        values = structure.unflatten(blueprint.node, map(attribute, blueprint.leaves))
        for key, part in blueprint.parts.items():
            _fill(vars(twins[key]), part, twins, rebind, values.get(key, {}))
        self.copies = [twins[key] for key in blueprint.parts]
        self.model = twins[id(inventory.root)]
        self.lent = list(guard.lent)
        self.reused = False
        self.as_built: Blueprint | None = None

    def evaluate(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Tensor]]:
        """`fn(model, *args, **kwargs)`, and any tensors that it assigned to the model's slots."""
        # One key for each slot, so ties are already spelt out.
        state = {f"model.{path}": self.tensors[name] for path, name in self.slots}
        caller = _Caller(self.model)
        result = torch.func.functional_call(caller, state, (fn, args, kwargs), tie_weights=False)
        # functional_call has put the user's tensors back. But code that runs during backward, such
        # as an adjoint solver or hand-written checkpointing, must still find the set in the model.
        for (table, key), tensor in zip(self._places(), state.values(), strict=True):
            table[key] = tensor
        return result, self.assigned()

    def installed(self) -> "ModuleCopy":
        """This copy with its tensors in place, for code that calls `model` itself."""
        for (table, key), (_, name) in zip(self._places(), self.slots, strict=True):
            table[key] = self.tensors[name]
        return self

    def assigned(self) -> dict[str, Tensor]:
        """What the code has put in the place of the tensors that it was given."""
        found: dict[str, Any] = {}
        for (table, key), (_, name) in zip(self._places(), self.slots, strict=True):
            value = table[key] if key in table else None  # noqa: SIM401  A script's has no `get`.
            if value is not self.tensors[name]:
                found[name] = value
        return found

    def _places(self) -> list[tuple[dict[str, Any], str]]:
        """For each slot, the table that holds its tensor, and its key there."""
        if not hasattr(self, "_tables"):
            self._tables = []
            for path, _ in self.slots:
                *parents, key = path.split(".")
                owner: Any = self.model
                for parent in parents:
                    owner = owner._modules[parent]
                self._tables.append(
                    (owner._parameters if key in owner._parameters else owner._buffers, key)
                )
        return self._tables


class _Caller(nn.Module):
    """Lets `functional_call` run any function of the model, and not only its forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fn(self.model, *args, **kwargs)


def take(
    blueprint: Blueprint, key: Hashable, lend: Callable[[Guard], dict[str, Tensor]], guard: Guard
) -> ModuleCopy:
    """An installed copy. One that was put back under the same `key` is used again."""
    found = blueprint.idle.pop(key, None)
    if found is not None and found.as_built.is_current():
        guard.lent += found.lent
        found.reused = True
        return found
    made = ModuleCopy(blueprint, lend(guard), guard).installed()
    if found is None and not made._has_closures:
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
    state["_modules"] = {name: twins.get(id(child)) for name, child in part.children.items()}
    if part.wrapped:
        # The wrapper's own forward is bound to the user's module.
        state["forward"] = state["_modules"][part.wrapped].__call__


def _rebind(value: Any, twins: dict[int, Any], depth: int = 3) -> Any:
    """`value`, with its references to the user's modules and tensors turned to the copy's."""
    if id(value) in twins:
        return twins[id(value)]
    if depth == 0:
        return value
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
