"""Changing the shapes of parameters under a `torch.optim` optimiser.

Each parameter stays the same object, so the optimiser's groups and any scheduler need no change.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

Optimizers = Optimizer | Iterable[Optimizer] | None


class Change(NamedTuple):
    name: str
    tensor: Tensor
    value: Tensor
    # From anything of the tensor's old shape to the new, with zeros for new entries.
    carry: Callable[[Tensor], Tensor]


def read_optimizers(optimizer: Optimizers) -> list[Optimizer]:
    found: list[Any] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for one in [] if optimizer is None else found:
        if not isinstance(one, Optimizer):
            raise TypeError(
                f"optimizer must come from `torch.optim`, but got {type(one).__name__}. "
                "A scheduler need not be passed."
            )
        if isinstance(one, torch.optim.LBFGS):
            raise ValueError("LBFGS keeps all parameters in one vector. Make a new one afterwards.")
    return [] if optimizer is None else found


@torch.no_grad()
def commit(changes: Sequence[Change], optimizers: Sequence[Optimizer]) -> None:
    """Make all the changes, with gradients and optimiser state to match, or else none."""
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
            # An earlier graph may be alive, and with it a node that expects the old shape. autograd
            # makes a new one only if the dtype has changed.
            tensor.data = value.new_empty(
                0, dtype=torch.half if value.element_size() > 2 else torch.float
            )
        tensor.data = value.detach().contiguous()
        tensor.grad = gradient


def _gradient(change: Change) -> Tensor | None:
    gradient = change.tensor.grad if change.tensor.is_leaf else None
    return None if gradient is None else change.carry(gradient.to_dense()).contiguous()


def _carried(change: Change, optimizer: Optimizer, key: str, state: Any) -> Any:
    old = change.tensor
    if not isinstance(state, Tensor) or not state.ndim:
        return state
    if state.shape == old.shape:
        new = change.carry(state.to_dense()).contiguous()
        if isinstance(optimizer, torch.optim.Rprop) and key == "step_size":  # 0 would stay 0.
            new = new.masked_fill(new == 0, optimizer.defaults["lr"])
        return new
    shared = [axis for axis, size in enumerate(state.shape) if size == 1]
    fits = state.ndim == old.ndim == change.value.ndim and all(
        size in (1, whole) for size, whole in zip(state.shape, old.shape, strict=True)
    )
    if fits:  # As Adafactor's, which has one value for each row or column.
        return change.carry(state.expand_as(old)).amax(shared, keepdim=True)
    raise ValueError(
        f"{type(optimizer).__name__}'s {key!r} for {change.name!r} has shape {list(state.shape)}, "
        "which cannot be carried over. Make a new optimiser afterwards instead."
    )
