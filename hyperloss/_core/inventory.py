"""A snapshot of a module's submodules, parameters and buffers, under user-facing names."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.forking import cached_property
from hyperloss._core.holder import Holder
from hyperloss._core.settings import Setting, assign, settings_of


class Slot(NamedTuple):
    """One (module, attribute) place that holds a parameter or buffer."""

    path: str  # The attribute path from the root, through any wrappers.
    name: str  # The tensor's name. Tied slots have the same one.


class PrivateChildren(dict[str, nn.Module | None]):
    """The `_modules` of the engine's private copy of a module, by which that can be told."""


class Inventory:
    """One walk over a module.

    A tensor's name is its first in `named_parameters()` or `named_buffers()`, less the prefixes
    that compiled and data-parallel wrappers add. Every other spelling is an alias of that name.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, but got {type(module).__name__}.")
        if isinstance(module, Holder):
            raise TypeError("Expected the module itself, but got a Target. Pass `target.module`.")
        self.root = module
        self.modules: dict[int, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        self.names: dict[int, str] = {}  # By the tensor's id.
        self.owners: dict[str, nn.Module] = {}  # The first module that holds each tensor.
        self._places: dict[tuple[int, str], Slot] = {}
        self._visit(module, "", "", (), set())
        self.slots = list(self._places.values())
        self.tensors = self.parameters | self.buffers

    @property
    def device(self) -> torch.device:
        """That of the first parameter."""
        return next(iter(self.parameters.values())).device

    @cached_property
    def settings(self) -> dict[str, Setting]:
        found = settings_of(self.root, self.tensors.values())
        return {name: setting for name, setting in found.items() if name not in self.aliases}

    def _visit(
        self,
        module: nn.Module,
        path: str,
        prefix: str,
        ancestors: tuple[int, ...],
        withheld: set[int],
    ) -> None:
        self.modules[id(module)] = module
        if isinstance(module, Holder):
            withheld = withheld | module._withheld()
        for registered, by_name in (
            (module._parameters, self.parameters),
            (module._buffers, self.buffers),
        ):
            for attribute, tensor in registered.items():
                if tensor is None or id(tensor) in withheld:
                    continue
                name = self.names.get(id(tensor))
                if name is None:
                    name = self.names[id(tensor)] = prefix + attribute
                    if nn.parameter.is_lazy(tensor):
                        raise ValueError(
                            f"{name!r} belongs to a lazy module and has no shape yet. "
                            "Call the module once on an example input, then try again."
                        )
                    by_name[name], self.owners[name] = tensor, module
                self.aliases[prefix + attribute] = self.aliases[path + attribute] = name
                self._places.setdefault((id(module), attribute), Slot(path + attribute, name))

        ancestors = (*ancestors, id(module))
        wrapped = _torch.wrapped_child(module)
        for attribute, child in module._modules.items():
            if child is not None and id(child) not in ancestors:
                step = "" if attribute == wrapped else f"{attribute}."
                self._visit(child, f"{path}{attribute}.", prefix + step, ancestors, withheld)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any compiled and data-parallel wrappers."""
    while wrapped := _torch.wrapped_child(module):
        module = getattr(module, wrapped)
    return module


def copy_module(module: nn.Module, made: Mapping[int, Any] | None = None) -> nn.Module:
    """A deep copy that also handles the non-leaf weights that hooks cache, unlike `deepcopy`.

    Args:
        made: By id, the objects that have their copies already.
    """
    cached = [t for m in module.modules() for t in vars(m).values() if isinstance(t, Tensor)]
    copies = {id(t): t.detach().clone() for t in cached if not t.is_leaf}
    return copy.deepcopy(module, copies | dict(made or {}))


def copy_with(module: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A deep copy without wrappers, with these values for some parameters, buffers and settings."""
    inventory, copies = Inventory(copy_module(unwrapped(module))), dict[int, nn.Module]()
    with torch.no_grad():
        for name, value in tensors.items():
            if name in inventory.tensors:
                inventory.tensors[name].copy_(value)
            else:
                layer, keys, old = inventory.settings[name]
                new = value.clone() if isinstance(old, Tensor) else value.item()
                assign(vars(layer), keys, new, copies)
    return inventory.root
