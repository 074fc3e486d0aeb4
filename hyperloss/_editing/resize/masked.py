"""Finding the units that a mask has emptied, and folding their constant outputs away.

A unit whose weights are all zero outputs a constant: its bias, after any batch norm and activation.
That constant is folded into the next layer's bias. If that layer has no bias, or its zero padding
makes a constant count less at the borders, one empty unit is kept to carry all the constants.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.layers import TRANSPOSED, output_axis
from hyperloss._editing.resize.check import channel_axis, layer_values
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.graph import INPUT, OUTPUT, Graph, Links
from hyperloss._editing.resize.layers import MIXING, Place, axes, mixes_inputs


def empty_out(module: nn.Module, example: Example) -> dict[Place, set[int]]:
    """The indices to remove at each place. `module` is changed so that it does not use them."""
    graph, values = Graph(module, example), layer_values(module, example)
    removed: dict[Place, set[int]] = {}
    for name, layer in module.named_modules():
        root = Place(name, "out")
        if not (mixes_inputs(layer) and root in graph and _zero_rows(layer)):
            continue
        links = graph.links(root)
        # Layers that are summed share their units, so skip those that an earlier one removed.
        units = _empty_units(module, links, root) - removed.get(root, set())
        readers = [
            _Reader(module.get_submodule(place.name), values[place.name], pairs)
            for place, pairs in links.items()
            if place.side == "in" and units
        ]
        if not all(reader.is_followed() for reader in readers):
            continue
        for reader in readers:
            units -= reader.varying()
        carriers = [reader.carrier(units) for reader in readers]
        units -= {carrier[1] for carrier in carriers if carrier}
        for reader, carrier in zip(readers, carriers, strict=True):
            reader.take_over(units, carrier and carrier[0])
        for place, pairs in links.items():
            removed.setdefault(place, set()).update(index for index, unit in pairs if unit in units)
    return removed


def _rows(layer: Any) -> Tensor:
    """The weight as `[outputs, inputs, ...]`."""
    return layer.weight.transpose(0, output_axis(layer))


def _zero_rows(layer: nn.Module) -> set[int]:
    return set(_rows(layer).flatten(1).any(1).logical_not().nonzero()[:, 0].tolist())


def _empty_units(module: nn.Module, links: Links, root: Place) -> set[int]:
    """The units whose value does not depend on the input. At least one unit always stays."""
    if INPUT in links or OUTPUT in links or any(isinstance(p.side, int) for p in links):
        return set()
    units = every = {unit for _, unit in links[root]}
    for place, pairs in links.items():
        layer = module.get_submodule(place.name)
        try:
            axes(module, place)
        except ValueError:
            return set()
        if isinstance(layer, (*MIXING, nn.Embedding)):
            return set()
        if place.side == "out" and mixes_inputs(layer):
            zero = _zero_rows(layer)
            units = units - {unit for index, unit in pairs if index not in zero}
    return units - {0} if units == every else units


class _Reader:
    """A layer that takes some units as input. `pairs` lists (input index, unit)."""

    def __init__(
        self, layer: Any, calls: list[tuple[Tensor, Tensor]], pairs: list[tuple[int, int]]
    ) -> None:
        self.layer, self.pairs = layer, pairs
        inputs = torch.cat([x.movedim(channel_axis(layer), 0).flatten(1) for x, _ in calls], 1)
        self.constants, self.steady = inputs[:, 0], inputs.isclose(inputs[:, :1]).all(1).tolist()

    def is_followed(self) -> bool:
        """False after GLU or PixelShuffle, which the dependency graph takes to be elementwise."""
        return all(index < len(self.steady) for index, _ in self.pairs)

    def varying(self) -> set[int]:
        return {unit for index, unit in self.pairs if not self.steady[index]}

    def carrier(self, units: set[int]) -> tuple[int, int] | None:
        """The pair that must stay to carry the constants of `units`, if the bias cannot."""
        layer, sizes = self.layer, self.constants.abs().tolist()
        padding = layer.padding if getattr(layer, "padding_mode", "") == "zeros" else "valid"
        padded = isinstance(layer, TRANSPOSED) or (padding != "valid" and any(padding))
        nonzero = [pair for pair in self.pairs if pair[1] in units and sizes[pair[0]]]
        if not nonzero or (layer.bias is not None and not padded):
            return None
        return max(nonzero, key=lambda pair: sizes[pair[0]])

    def take_over(self, units: set[int], carrier: int | None) -> None:
        columns = sorted({index for index, unit in self.pairs if unit in units})
        weight = _rows(self.layer)
        total = weight[:, columns].movedim(1, -1) @ self.constants[columns]
        if carrier is not None:
            weight[:, carrier] += total / self.constants[carrier]
        elif self.layer.bias is not None:
            self.layer.bias += total.reshape(len(total), -1).sum(1)
        weight[:, columns] = 0
