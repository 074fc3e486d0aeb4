"""Recognising the parameters of linear and convolutional layers."""

import re
from typing import NamedTuple

from torch import Tensor, nn

from hyperloss._core.errors import listing, warn
from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED, is_conv1d, output_axis
from hyperloss._core.layout import Layout


class Fans(NamedTuple):
    inputs: int
    outputs: int
    biased: bool


def weight_and_bias(layer: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    prefix = "in_proj_" if isinstance(layer, nn.MultiheadAttention) else ""
    return layer._parameters.get(prefix + "weight"), layer._parameters.get(prefix + "bias")


def _has_matrix(layer: nn.Module) -> bool:
    layers = (nn.Linear, nn.MultiheadAttention, *CONVOLUTIONS, *TRANSPOSED)
    return isinstance(layer, layers) or is_conv1d(layer)


def warn_of_computed_weights(inventory: Inventory, layout: Layout, head: str) -> None:
    """Pruning and parametrizations leave a layer no `weight` parameter for a head to change."""
    computed = []
    for name in layout.shapes:
        if re.search(r"(^|\.)weight(_orig|_v|\.original\d*)$", name):
            layer = name.partition("parametrizations.")[0].rpartition(".")[0]
            if _has_matrix(inventory.root.get_submodule(layer)):
                computed.append(name)
    if computed:
        warn(
            f"{head} leaves {listing(computed)} unchanged, because their layers compute the weight "
            "from them. Make the pruning or parametrization permanent first, as with "
            "`torch.nn.utils.prune.remove`, or leave them out with `select`.",
            UserWarning,
        )


def fans(inventory: Inventory, name: str) -> Fans | None:
    """The fan-in and fan-out of the layer that has this weight or bias. None for others."""
    owner, parameter = inventory.owners[name], inventory.parameters[name]
    if not _has_matrix(owner):
        return None
    weight, bias = weight_and_bias(owner)
    if weight is None or not weight.numel() or not (parameter is weight or parameter is bias):
        return None
    sides = weight[0].numel(), weight[:, 0].numel() // getattr(owner, "groups", 1)
    axis = output_axis(owner)
    return Fans(sides[axis], sides[1 - axis], bias is not None)


def low_rank_weights(inventory: Inventory, layout: Layout, head: str) -> list[str]:
    """The weights that a head gives a low-rank change, which are those that PEFT can adapt too."""
    names = [name for name in layout.shapes if _takes_low_rank(inventory, name)]
    if not names:
        raise ValueError(
            f"{head} changes the weights of Linear and ungrouped Conv layers, but there is "
            f"none among {listing(layout.shapes)}. Use `Dense` for other parameters."
        )
    return names


def _takes_low_rank(inventory: Inventory, name: str) -> bool:
    owner = inventory.owners[name]
    if fans(inventory, name) is None or inventory.parameters[name].ndim < 2:
        return False
    is_plain = not isinstance(owner, TRANSPOSED) and getattr(owner, "groups", 1) == 1
    return is_plain and not is_tied_to_a_table(inventory, name)


def is_tied_to_a_table(inventory: Inventory, name: str) -> bool:
    tables = (m for m in inventory.modules.values() if isinstance(m, nn.Embedding))
    return any(table.weight is inventory.parameters[name] for table in tables)
