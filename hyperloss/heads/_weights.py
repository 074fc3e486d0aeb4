"""Recognising the parameters of linear and convolutional layers."""

from typing import NamedTuple

from torch import nn

from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED, is_conv1d, output_axis


class Fans(NamedTuple):
    inputs: int
    outputs: int
    biased: bool


def fans(inventory: Inventory, name: str) -> Fans | None:
    """The fan-in and fan-out of the layer that has this weight or bias. None for others."""
    owner, parameter = inventory.owners[name], inventory.parameters[name]
    if isinstance(owner, nn.MultiheadAttention):
        prefix = "in_proj_"
    elif isinstance(owner, (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)) or is_conv1d(owner):
        prefix = ""
    else:
        return None
    weight, bias = (owner._parameters.get(prefix + part) for part in ("weight", "bias"))
    if weight is None or not weight.numel() or not (parameter is weight or parameter is bias):
        return None
    sides = weight[0].numel(), weight[:, 0].numel() // getattr(owner, "groups", 1)
    axis = output_axis(owner)
    return Fans(sides[axis], sides[1 - axis], bias is not None)


def takes_low_rank(inventory: Inventory, name: str) -> bool:
    """Whether this weight is used only in products, so that a change to it can stay factored."""
    owner = inventory.owners[name]
    if fans(inventory, name) is None or inventory.parameters[name].ndim < 2:
        return False
    if isinstance(owner, TRANSPOSED) or getattr(owner, "groups", 1) != 1:
        return False
    weight = inventory.parameters[name]
    tables = (m for m in inventory.modules.values() if isinstance(m, nn.Embedding))
    return not any(table.weight is weight for table in tables)
