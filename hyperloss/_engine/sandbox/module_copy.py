"""Private stand-ins for the user's module.

`functional_call` swaps tensors into the module that it is given, and a forward may set any
attribute on `self`. So each tile runs on a shell: a copy of the module's Python objects that
shares its tensors. The user's module is only ever read, which leaves nothing to restore after an
error or Ctrl-C, and nothing for threads to race on.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._engine import structure
from hyperloss._engine.sandbox.closures import cell_values, with_cells

_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")


class _Part(NamedTuple):
    """One module, as it was when the call began."""

    original: nn.Module
    constants: dict[str, Any]
    tables: dict[str, Any]  # Copied for each shell.
    children: dict[str, nn.Module | None]
    hooks: dict[str, list[tuple[int, Any]]]
    values: dict[str, Any]  # Everything else, which is rebuilt for each shell.
    wrapped: str | None  # If it is a wrapper, the child that it runs.


class Blueprint:
    """A snapshot of a module, from which any number of shells are built.

    Because it is a snapshot, a recomputation during backward still sees the module as the forward
    did, even if the user has called `.eval()` in between.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.parts: dict[int, _Part] = {}
        self.scripts: dict[int, nn.Module] = {}
        self._record(inventory.root)
        # All modules' values are taken apart as one, so that what they share stays shared. That may
        # turn up more modules, which were hidden in a plain list, say.
        while True:
            count = len(self.parts)
            values = {key: part.values for key, part in self.parts.items() if part.values}
            self.leaves, self.node = structure.flatten(values)
            for leaf in self.leaves:
                if isinstance(leaf, nn.Module):
                    self._record(leaf)
            if len(self.parts) == count:
                break

    def _record(self, module: nn.Module) -> None:
        if id(module) in self.parts:
            return
        if isinstance(module, torch.jit.ScriptModule):
            self.scripts[id(module)] = module
            return
        if "parametrizations" in module._modules and _torch.parametrizations_are_cached():
            raise RuntimeError(
                "`parametrize.cached()` is active around this call, which would give every set "
                "the first set's weights. Move it inside the forward or the loss function."
            )
        state = vars(module)
        part = self.parts[id(module)] = _Part(
            module,
            dict(state),
            {name: state[name].copy() for name in _TABLES},
            dict(module._modules),
            {name: list(state[name].items()) for name in _torch.HOOK_TABLES if state[name]},
            {},
            _torch.wrapped_child(module),
        )
        part.constants.pop(_torch.COMPILED_CALL, None)
        if part.wrapped is None:
            for name, value in part.constants.items():
                if name not in _torch.BOOKKEEPING and type(value) not in structure.ATOMS:
                    _sort_attribute(part, name, value)
        if id(module) not in self.inventory.modules:
            # It is not registered and has no slots, so its tensors are ordinary attributes.
            part.values.update(_parameters=module._parameters, _buffers=module._buffers)
        for child in part.children.values():
            if child is not None:
                self._record(child)


def _sort_attribute(part: _Part, name: str, value: Any) -> None:
    """Find the cheapest way to give each shell its own. Most are tuples of numbers."""
    cls = type(value)
    items = value.values() if cls is dict else value
    if cls in (tuple, list, dict) and value and structure.ATOMS.issuperset(map(type, items)):
        if cls is not tuple:
            part.tables[name] = value.copy()
    else:
        part.values[name] = value


class Shell(nn.Module):
    """A private copy of the module that holds one set, or under vmap a tile of them.

    Args:
        blueprint: The module.
        tensors: The value to use for each of its parameters and buffers, by name.
        admit: Gives the value to use for any other tensor among its attributes.
    """

    def __init__(
        self, blueprint: Blueprint, tensors: Mapping[str, Tensor], admit: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        inventory = blueprint.inventory
        self.slots = inventory.slots
        self.tensors = tensors
        # What stands for each of the user's modules and tensors, by id.
        twins: dict[int, Any] = {key: tensors[name] for key, name in inventory.names.items()}
        twins |= {key: copy.deepcopy(script) for key, script in blueprint.scripts.items()}
        twins |= {key: object.__new__(type(p.original)) for key, p in blueprint.parts.items()}

        def attribute(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in twins:
                twins[id(leaf)] = admit(leaf)
            return _rebind(leaf, twins)

        values = structure.unflatten(blueprint.node, map(attribute, blueprint.leaves))
        for key, part in blueprint.parts.items():
            _fill(vars(twins[key]), part, twins, values.get(key, {}))
        self.copies = [twins[key] for key in blueprint.parts]
        self.model = twins[id(inventory.root)]

    def forward(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fn(self.model, *args, **kwargs)

    def evaluate(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Tensor]]:
        """`fn(model, *args, **kwargs)`, and any tensors that it assigned to the model's slots."""
        # One key for each slot, so ties are already spelt out.
        state = {f"model.{path}": self.tensors[name] for path, name in self.slots}
        result = torch.func.functional_call(self, state, (fn, args, kwargs), tie_weights=False)

        # functional_call has put the user's tensors back. But code that runs during backward, such
        # as an adjoint solver or hand-written checkpointing, must still find the set in the model.
        assigned = {}
        for (_, name), (path, tensor) in zip(self.slots, state.items(), strict=True):
            *parents, leaf = path.split(".")
            owner: Any = self
            for parent in parents:
                owner = owner._modules[parent]
            (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = tensor
            if tensor is not self.tensors[name]:
                assigned[name] = tensor
        return result, assigned


def _fill(
    state: dict[str, Any], part: _Part, twins: dict[int, Any], values: dict[str, Any]
) -> None:
    state.update(part.constants)
    for name in _torch.HOOK_TABLES:
        state[name] = OrderedDict()
    for name, hooks in part.hooks.items():
        state[name].update((key, _rebind(hook, twins)) for key, hook in hooks)
    for name, table in part.tables.items():
        state[name] = table.copy()
    state.update(values)
    state["_modules"] = {name: twins.get(id(child)) for name, child in part.children.items()}
    if part.wrapped:
        # The wrapper's own forward is bound to the user's module.
        state["forward"] = state["_modules"][part.wrapped].__call__


def _rebind(value: Any, twins: dict[int, Any], depth: int = 3) -> Any:
    """`value`, with its references to the user's modules and tensors turned to the shell's."""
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
