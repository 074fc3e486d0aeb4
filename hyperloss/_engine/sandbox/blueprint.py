"""A snapshot of a module's Python objects, from which private copies of it are built."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.holder import Holder
from hyperloss._core.inventory import Inventory
from hyperloss._core.settings import Setting
from hyperloss._engine import structure
from hyperloss._engine.sandbox.named import Names

_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_END = object()


class Part(NamedTuple):
    """One module, as it was when the call began."""

    original: nn.Module
    constants: dict[str, Any]
    tables: dict[str, Any]  # Copied for each copy.
    children: dict[str, nn.Module | None]
    hooks: dict[str, list[tuple[int, Any]]]
    values: dict[str, Any]  # Everything else, which is rebuilt for each copy.
    wrapped: str | None  # If it is a wrapper, the child that it runs.


class Blueprint:
    """A snapshot of a module, from which any number of copies are built.

    Because it is a snapshot, a recomputation during backward still sees the module as the forward
    did, even if the user has called `.eval()` in between.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.parts: dict[int, Part] = {}
        self.scripts: dict[int, nn.Module] = {}
        self._ids = inventory.modules.keys() | inventory.names.keys()
        self._record(inventory.root)
        # All modules' values are taken apart as one, so that what they share stays shared. That may
        # turn up more modules, which were hidden in a plain list, say.
        while True:
            count = len(self.parts)
            self._values = tuple([part.values for part in self.parts.values() if part.values])
            self.values = structure.Parts(self._values)
            for leaf in self.values.leaves:
                if isinstance(leaf, nn.Module):
                    self._record(leaf)
            if len(self.parts) == count:
                break
        tables = [table for part in self.parts.values() for table in part.hooks.values()]
        self.hooks = [hook for table in tables for _, hook in table]
        self.modes = len(self.hooks), *[(type(m), m.training) for m in inventory.modules.values()]
        # Whether any attribute is an instance of a class of the user's, such as a configuration.
        self.holds_objects = not all(map(_is_container, self.values.objects))
        self.averages_over_ranks = any(
            isinstance(m, nn.parallel.DistributedDataParallel) and m.process_group.size() > 1
            for m in inventory.modules.values()
        )
        self.idle: dict[Any, Any] = {}  # Copies that are not in use. See `module_copy.take`.
        self._watch()

    def _watch(self) -> None:
        """Note every container that the modules hold directly, and the objects in each."""
        self._modules = [part.original for part in self.parts.values()]
        self._types = list(map(type, self._modules))
        tables: list[Any] = []
        for part in self.parts.values():
            state = vars(part.original)
            tables += [
                state,
                *(state[name] for name in ("_modules", *_torch.HOOK_TABLES, *part.tables)),
            ]
        self._empty = [table for table in tables if not table]
        tables = [table for table in tables if table]
        self._views = [table.values() if isinstance(table, dict) else table for table in tables]
        self._keyed = [table for table in tables if isinstance(table, dict)]
        self._keys, self._contents = list(chain(*self._keyed)), [*chain(*self._views), _END]
        # A script's state cannot be watched, and what a Holder lists depends on `requires_grad`.
        self._opaque = bool(self.scripts) or any(isinstance(m, Holder) for m in self._modules)

    def is_current(self) -> bool:
        """Whether the module still holds the very objects that it held. This takes microseconds."""
        if self._opaque or any(self._empty) or list(map(type, self._modules)) != self._types:
            return False
        if not all(map(is_, chain(*self._views, (_END,)), self._contents)):
            return False
        if list(chain(*self._keyed)) != self._keys:
            return False
        if len(self.values.objects) > len(self._values):  # Some attribute is a container.
            leaves, node = structure.flatten(self._values)
            if node != self.values.node or not all(map(is_, leaves, self.values.leaves)):
                return False
        return not _torch.parametrizations_are_cached()

    def names(self, fn: Callable[..., Any]) -> Names:
        """What is named by `fn`, or by any class or callable that the module may run."""
        leaves = self.values.leaves
        return Names(lambda: [fn, *set(self._types), *self.hooks, *filter(callable, leaves)])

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
        part = self.parts[id(module)] = Part(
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
                if name not in _torch.BOOKKEEPING and not self._are_constants([value]):
                    self._sort_attribute(part, name, value)
        if id(module) not in self.inventory.modules:
            # It is not registered and has no slots, so its tensors are ordinary attributes.
            part.values.update(_parameters=module._parameters, _buffers=module._buffers)
        for child in part.children.values():
            if child is not None:
                self._record(child)

    def _sort_attribute(self, part: Part, name: str, value: Any) -> None:
        """Find the cheapest way to give each copy its own. Most are tuples of numbers."""
        cls = type(value)
        items = [*value, *value.values()] if cls is dict else value
        if cls in (tuple, list, dict) and value and self._are_constants(items):
            if cls is not tuple:
                part.tables[name] = value.copy()
        else:
            part.values[name] = value

    def _are_constants(self, values: Any) -> bool:
        """Whether copies can share `values`. An int that is the id of a layer or tensor cannot."""
        return structure.ATOMS.issuperset(map(type, values)) and self._ids.isdisjoint(values)


def _is_container(value: Any) -> bool:
    return type(value) in (dict, list, set, OrderedDict)


class LatestBlueprint:
    """Keeps a blueprint for as long as its module stays as it was. Copies of this start empty."""

    def __init__(self, module: nn.Module | None = None) -> None:
        self._blueprint: Blueprint | None = None
        self._first_settings = None if module is None else Inventory(module).settings

    def __reduce__(self) -> tuple[Any, ...]:
        return LatestBlueprint, ()

    def first_settings(self, module: nn.Module) -> dict[str, Setting]:
        """The module's settings when the Target was made. A later change applies to all sets."""
        self._first_settings = self._first_settings or self.of(module).inventory.settings
        return self._first_settings

    def of(self, module: nn.Module) -> Blueprint:
        known = self._blueprint
        if known is None or known.inventory.root is not module or not known.is_current():
            known = self._blueprint = Blueprint(Inventory(module))
        return known
