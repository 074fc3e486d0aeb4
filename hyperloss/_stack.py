"""Sets from modules."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import check_count
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.selection import Selection
from hyperloss._core.sets import check_current, describe
from hyperloss._engine import Target, first_difference, mark_not_carried


@_torch.uncompiled
def stack(modules: Iterable[nn.Module], select: Selection = None) -> dict[str, Tensor]:
    """Sets from K modules of one architecture, buffers included.

    The tensors are copies, and new leaves: give those that require gradients to an optimiser.
    Modules that differ in anything else, such as a dropout rate or an activation, are refused.

    >>> sets = hl.stack(nn.Linear(2, 1) for _ in range(3))
    >>> sets["weight"].shape
    torch.Size([3, 1, 2])

    Args:
        modules: The K modules.
        select: Which parameters to take, as for `Target`. None is all of them.
    """
    if isinstance(modules, nn.Module) and not isinstance(modules, nn.ModuleList):
        raise TypeError("stack takes a list of modules, but got one module. Pass `[module]`.")
    modules = list(modules)
    if not modules:
        raise ValueError("stack needs at least one module.")
    first, *others = (Inventory(module) for module in modules)
    logged: set[str] = set()
    for k, other in enumerate(others, start=1):
        for name in first.tensors | other.tensors:
            a, b = (_describe(each.tensors.get(name)) for each in (first, other))
            if a != b:
                raise ValueError(f"For {name!r}, modules[0] has {a}, but modules[{k}] has {b}.")
        if other.root is not first.root and (difference := first_difference(first, other, logged)):
            path, a, b = difference
            raise ValueError(
                f"For {path!r}, modules[0] has {a}, but modules[{k}] has {b}. Sets hold only "
                "parameters and buffers, so all would run with the value in the Target's module. "
                "Make it a buffer, or give each kind of module its own Target. If the difference "
                "does not matter, use `[module.state_dict() for module in modules]` as the sets."
            )
    selected = Layout(modules[0], select).shapes
    sets = {}
    for name in (*selected, *first.buffers):
        rows = torch.stack([each.tensors[name].detach() for each in (first, *others)])
        sets[name] = rows.requires_grad_(name in selected and first.tensors[name].requires_grad)
    mark_not_carried(sets.values(), logged)
    return sets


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
    return sets | {name: sets[name].clone(memory_format=torch.contiguous_format) for name in copies}
