"""Changing the shapes of parameters that a `torch.optim` optimiser holds.

Each parameter stays the same object, so the optimiser's groups and any scheduler need no change.
"""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import compress
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hyperloss import _torch
from hyperloss._core.inventory import Inventory, PrivateChildren

Optimizers = Optimizer | Iterable[Optimizer] | None
_Edit = TypeVar("_Edit", bound=Callable[..., Any])


class Change(NamedTuple):
    name: str
    tensor: Tensor
    value: Tensor
    # Maps a gradient or optimiser state from the old shape to the new, with zeros for new entries.
    carry: Callable[[Tensor], Tensor]


def in_the_modules_mode(edit: _Edit) -> _Edit:
    """Run an edit under `inference_mode` only if its module was made there.

    Tensors that are made in that mode cannot be trained, and cannot be changed outside it.
    """

    @_torch.entry_point
    @wraps(edit)
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        is_inference = any(p.is_inference() for p in Inventory(module).parameters.values())
        with torch.inference_mode(is_inference):
            return edit(module, *args, **kwargs)

    return cast(_Edit, run)


def read_optimizers(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for item in optimizers:
        if not isinstance(item, Optimizer):
            kind = type(item)
            raise TypeError(
                "optimizer must come from `torch.optim`, but got "
                f"{kind.__module__}.{kind.__name__}. A scheduler need not be passed."
            )
        if isinstance(item, torch.optim.LBFGS):
            raise ValueError("LBFGS keeps all parameters in one vector. Make a new one afterwards.")
    return optimizers


def holders_outside(inventory: Inventory, names: Iterable[str]) -> list[nn.Module]:
    """The modules that share any of these parameters, but are no part of `inventory`.

    A parameter does not know its holders, so this goes through all of Python's objects.
    """
    wanted = {id(inventory.tensors[name]) for name in names}

    def scan() -> list[nn.Module]:
        modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
        seen = {id(module._parameters) for module in inventory.modules.values()}
        return [
            module
            for module in modules
            if isinstance(table := vars(module).get("_parameters"), dict)
            and id(table) not in seen
            and not wanted.isdisjoint(map(id, table.values()))
            and type(module._modules) is not PrivateChildren
        ]

    if not (wanted and scan()):
        return []
    gc.collect()  # They may be garbage.
    return scan()


@torch.no_grad()
def commit(changes: Sequence[Change], optimizers: Sequence[Optimizer]) -> None:
    """Apply all the changes, to gradients and optimiser state too. On an error, apply none."""
    states = [
        (state, {key: _carried(change, optimizer, key, value) for key, value in state.items()})
        for optimizer in optimizers
        for change in changes
        if (state := optimizer.state.get(change.tensor))
    ]
    gradients = [_gradient(change) for change in changes]

    for state, new in states:
        state.update(new)
    for (_, tensor, value, _), gradient in zip(changes, gradients, strict=True):
        tensor.grad = None
        if tensor.requires_grad:
            # An earlier graph may keep alive an AccumulateGrad node that expects the old shape.
            # autograd replaces that node only when the dtype changes.
            other_dtype = torch.half if value.element_size() > 2 else torch.float
            tensor.data = value.new_empty(0, dtype=other_dtype)
        tensor.data = value.detach().contiguous()
        tensor.grad = gradient


def forget(parameters: set[Tensor], optimizers: Sequence[Optimizer]) -> None:
    """Take the parameters of layers that are gone out of the optimisers."""
    for optimizer in optimizers if parameters else ():
        for group in optimizer.param_groups:
            staying = [parameter not in parameters for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = list(compress(group[key], staying))
        for parameter in parameters:
            optimizer.state.pop(parameter, None)


def _gradient(change: Change) -> Tensor | None:
    gradient = change.tensor.grad if change.tensor.is_leaf else None
    return None if gradient is None else change.carry(gradient.to_dense()).contiguous()


def _carried(change: Change, optimizer: Optimizer, key: str, state: Any) -> Any:
    old = change.tensor
    if not isinstance(state, Tensor) or not state.ndim:
        return state
    if state.shape == old.shape:
        new = change.carry(state.to_dense()).contiguous()
        # A step of 0 never grows.
        if isinstance(optimizer, torch.optim.Rprop) and key == "step_size":
            new = new.masked_fill(new == 0, optimizer.defaults["lr"])
        return new
    reduced_axes = [axis for axis, size in enumerate(state.shape) if size == 1]
    fits = state.ndim == old.ndim == change.value.ndim and all(
        size in (1, whole) for size, whole in zip(state.shape, old.shape, strict=True)
    )
    if fits:  # Factored state, as in Adafactor: one value for each row or column.
        return change.carry(state.expand_as(old)).amax(reduced_axes, keepdim=True)
    raise ValueError(
        f"{type(optimizer).__name__}'s {key!r} for {change.name!r} has shape {list(state.shape)}, "
        "which cannot be carried over. Make a new optimiser afterwards instead."
    )
