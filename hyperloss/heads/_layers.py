"""Recognising the parameters of linear and convolutional layers."""

import sys
from typing import NamedTuple

from torch import nn

from hyperloss._inventory import Inventory

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Fans(NamedTuple):
    inputs: int
    outputs: int
    biased: bool


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's Conv1D: a linear layer whose weight is `[in, out]`."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and isinstance(module, utilities.Conv1D)


def fans(inventory: Inventory, name: str) -> Fans | None:
    """Of the layer whose weight or bias this is. None for any other parameter."""
    owner, parameter = inventory.owners[name], inventory.parameters[name]
    if isinstance(owner, nn.MultiheadAttention):
        prefix = "in_proj_"
    elif isinstance(owner, (nn.Linear, *CONVOLUTIONS, *_TRANSPOSED)) or is_conv1d(owner):
        prefix = ""
    else:
        return None
    weight, bias = (owner._parameters.get(prefix + part) for part in ("weight", "bias"))
    if weight is None or not weight.numel() or not (parameter is weight or parameter is bias):
        return None
    sides = weight[0].numel(), weight[:, 0].numel() // getattr(owner, "groups", 1)
    turned = isinstance(owner, _TRANSPOSED) or is_conv1d(owner)
    return Fans(sides[turned], sides[not turned], bias is not None)


def takes_low_rank(inventory: Inventory, name: str) -> bool:
    """Whether this weight is only ever multiplied by, so that a change to it can stay factored."""
    owner = inventory.owners[name]
    if fans(inventory, name) is None or inventory.parameters[name].ndim < 2:
        return False
    if isinstance(owner, _TRANSPOSED) or getattr(owner, "groups", 1) != 1:
        return False
    weight = inventory.parameters[name]
    tables = (m for m in inventory.modules.values() if isinstance(m, nn.Embedding))
    return not any(table.weight is weight for table in tables)
