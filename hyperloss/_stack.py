"""Sets from modules."""

from collections.abc import Iterable
from numbers import Integral
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core import settings
from hyperloss._core.errors import check_count
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.selection import Selection
from hyperloss._core.sets import check_current, describe
from hyperloss._engine import Stacked, Target, first_difference


@_torch.uncompiled
def stack(modules: Iterable[nn.Module], select: Selection = None) -> dict[str, Tensor]:
    """Sets from K modules of one architecture, with their buffers and their own settings.

    The tensors are copies, and new leaves: give those that require gradients to an optimiser.
    Numbers and plain tensors in which the modules differ, such as a dropout rate, are in the sets
    under their paths. Modules that differ in anything else, such as an activation, are refused.

    >>> sets = hl.stack(nn.Sequential(nn.Linear(2, 1), nn.Dropout(p)) for p in (0.0, 0.25, 0.5))
    >>> sets["0.weight"].shape
    torch.Size([3, 1, 2])
    >>> sets["1.p"].tolist()
    [0.0, 0.25, 0.5]

    Args:
        modules: The K modules.
        select: Which parameters to take, as for `Target`. None is all of them.
    """
    if isinstance(modules, nn.Module) and not isinstance(modules, nn.ModuleList):
        raise TypeError("stack takes a list of modules, but got one module. Pass `[module]`.")
    modules = list(modules)
    if not modules:
        raise ValueError("stack needs at least one module.")
    first, *others = inventories = [Inventory(module) for module in modules]
    common, differing = _settings(inventories)
    logged: set[str] = set()
    for k, other in enumerate(others, start=1):
        for name in first.tensors | other.tensors:
            a, b = (_describe(each.tensors.get(name)) for each in (first, other))
            if a != b:
                raise ValueError(f"For {name!r}, modules[0] has {a}, but modules[{k}] has {b}.")
        if difference := first_difference(first, other, differing, logged):
            path, a, b = difference
            found = f"For {path!r}, modules[0] has {a}, but modules[{k}] has {b}."
            if path.rpartition(".")[2] == "training":
                raise ValueError(f"{found} Call `.train()` or `.eval()` on all of them.")
            raise ValueError(
                f"{found} Sets can hold only the ints, floats and dense tensors that are "
                "attributes of a layer, or lie in its lists, dicts and plain objects. Give each "
                "kind of module its own Target. If the difference does not matter, use "
                "`[module.state_dict() for module in modules]` as the sets."
            )
    selected = Layout(modules[0], select).shapes
    sets = {}
    for name in (*selected, *first.buffers):
        rows = torch.stack([each.tensors[name].detach() for each in inventories])
        sets[name] = rows.requires_grad_(name in selected and first.tensors[name].requires_grad)
    sets |= {name: settings.as_rows(values, first.device) for name, values in differing.items()}
    return Stacked(modules, logged, lambda: common).note(sets)


def _settings(inventories: list[Inventory]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The settings in which the modules agree, and for those that differ, each module's value."""
    first, common, differing = inventories[0], {}, {}
    for name, (layer, keys, value) in first.settings.items():
        values = [each.settings[name].value for each in inventories if name in each.settings]
        if len(values) < len(inventories) or not all(settings.can_stack(value, v) for v in values):
            continue
        if settings.is_structure(layer, keys, values):
            continue
        if all(settings.are_equal(value, each) for each in values):
            common[name] = value
            continue
        is_mixed = len({isinstance(each, Integral) for each in values}) > 1
        if is_mixed and _asks_for_type(type(layer), keys[0]):
            raise ValueError(
                f"{name!r} is an int in some modules and a float in others, and their code may "
                "tell those apart. Sets hold one kind, so write all of them in the same way."
            )
        differing[name] = values
    return common, differing


def _asks_for_type(cls: type, name: str) -> bool:
    """Whether a method after the constructor names this attribute, and `isinstance` or `type`."""
    members = [f for parent in cls.__mro__ for key, f in vars(parent).items() if key != "__init__"]
    tables = [{*member.__code__.co_names} for member in members if isinstance(member, FunctionType)]
    return any(name in t and t & {"isinstance", "type"} and t & {"int", "float"} for t in tables)


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "nothing"
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return describe(tensor) + " with requires_grad=False" * is_frozen


@_torch.uncompiled
def repeat(module: nn.Module, k: int, select: Selection = None) -> dict[str, Tensor]:
    """K sets that all start as `module`: views of its parameters, and copies of its buffers.

    The views take no memory, and the sum of their gradients reaches the module. So this is the
    start of K tasks in meta-learning.

    >>> sets = hl.repeat(nn.Linear(2, 1), 3)
    >>> sets["weight"].shape
    torch.Size([3, 1, 2])

    Args:
        module: The module, or a `Target`, whose selection then applies.
        k: The number of sets.
        select: Which parameters to take, as for `Target`. None is all of them.
    """
    check_count("k", k, 1)
    if isinstance(module, Target):
        layout = module.layout if select is None else Layout(module.module, select)
        module = module.module
    else:
        layout = Layout(module, select)
    inventory = Inventory(module)
    check_current(layout, inventory)
    views = {name: inventory.parameters[name] for name in layout.shapes}
    copies = {name: buffer.detach() for name, buffer in inventory.buffers.items()}
    sets = {name: tensor.expand(k, *tensor.shape) for name, tensor in (views | copies).items()}
    sets |= {name: sets[name].clone(memory_format=torch.contiguous_format) for name in copies}
    return Stacked([module], set(), lambda: _settings([inventory])[0]).note(sets)
