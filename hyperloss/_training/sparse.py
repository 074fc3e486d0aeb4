"""Training a very sparse weight as the list of the entries that its mask keeps.

In a `State`, the weight, its mask and its optimiser state are then `[K, n]`, and one more slot
holds their positions. The state that users see is always dense.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core import sparse
from hyperloss._core.inventory import Inventory
from hyperloss._engine import policy
from hyperloss._torch.autocast import autocast_dtype
from hyperloss._training import hyperparameters
from hyperloss._training.state import GATE, POSITIONS, State
from hyperloss.optim import Optimizer

_DENSEST = 0.1  # A weight stays dense if any mask keeps a larger share of it.
# For each kind of layer, the smallest weight that trains faster as a list.
_SMALLEST: dict[Any, int] = {
    nn.Linear: 2**13,
    (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d): 2**6,
}


def positions_for(inventory: Inventory, name: str, masks: Tensor) -> Tensor | None:
    """The entries to hold of the weight `name`, or None if it had better stay dense."""
    weight, owner = inventory.parameters[name], inventory.owners[name]
    if not (
        any(isinstance(owner, kind) and weight.numel() >= n for kind, n in _SMALLEST.items())
        and weight.ndim > 1
        and masks.shape[1:] == weight.shape
        and policy.trains_sparse_weights(weight.device)
        and masks.device == weight.device
        and weight.dtype in (torch.float32, torch.float64)
        and autocast_dtype(weight.device) is None
        and not _torch.transformed()
    ):
        return None
    most = 0
    for mask in masks.detach():
        if (most := max(most, int(mask.count_nonzero()))) > _DENSEST * weight.numel():
            return None
    return sparse.positions_of(masks.detach(), most)


def compressed(state: State, inventory: Inventory) -> State:
    """A dense state, with a list for each weight that is sparse enough."""
    for name in state.weights:
        gate = state.slots.get((name, GATE))
        if gate is None or gate.requires_grad:
            continue
        if (positions := positions_for(inventory, name, gate)) is None:
            continue
        # A loaded state may have been edited, and have values at entries that its mask prunes.
        shorter = listed(state, {name: positions})
        kept, own = _of_weight(shorter, name), _of_weight(state, name)
        if all(kept[key].count_nonzero() == own[key].count_nonzero() for key in own):
            state = shorter
    return state


def listed(state: State, positions: dict[str, Tensor]) -> State:
    """A dense state, with these weights as lists. They must be zero at all other positions."""
    for name, where in positions.items():
        own = _of_weight(state, name)
        state = state.replaced({key: sparse.entries(t, where) for key, t in own.items()})
        state = state._replace(slots=state.slots | {(name, POSITIONS): where})
    return state


def expanded(state: State, inventory: Inventory) -> State:
    """The state with dense tensors alone."""
    for name, positions in state.positions().items():
        slots = {key: t for key, t in state.slots.items() if key != (name, POSITIONS)}
        state, shape = state._replace(slots=slots), inventory.parameters[name].shape
        own = _of_weight(state, name)
        state = state.replaced({key: sparse.dense(t, positions, shape) for key, t in own.items()})
    return state


def _of_weight(state: State, name: str) -> dict[Any, Tensor]:
    """The weight `name`, and those of its slots that have a value for each element."""
    return {
        key: tensor
        for key, tensor in state.flat().items()
        if tensor.ndim > 1 and (key.name[0] if key.table == "slots" else key.name) == name
    }


def at_entries(optimizer: Optimizer, positions: Tensor, shape: torch.Size) -> Optimizer:
    """With each hyper-parameter that has a value for every element cut down to `positions`."""

    def kept(value: Any) -> Any:
        if getattr(value, "ndim", 0) < 2:
            return value
        return sparse.entries(value.to(positions.device).expand(len(positions), *shape), positions)

    values = hyperparameters.values_of(optimizer)
    if all(getattr(value, "ndim", 0) < 2 for value in hyperparameters.leaves(values)):
        return optimizer
    return hyperparameters.with_values(optimizer, hyperparameters.mapped(values, kept))
