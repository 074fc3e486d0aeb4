"""Folding away the constant outputs of units whose weights are all zero.

Such a unit outputs its bias, after any batch norm and activation. That constant is folded into the
next layer's bias. If that layer has no bias, or its zero padding makes a constant count less at the
borders, one empty unit is kept to carry all the constants.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.layers import TRANSPOSED
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.units import Units


class Constants:
    """Args:
        empty: Flags the units whose weights are all zero.

    Attributes:
        varying: Flags those of them that cannot be folded away.
        carriers: Flags those that must stay to carry the others' constants.
    """

    def __init__(self, units: Units, example: Example, empty: Tensor) -> None:
        inventory, self._empty = units.inventory, empty
        paths = {layer: path for path, layer in inventory.root.named_modules()}
        varying, readers = [], {}
        for slot, members in units.slots.items():
            if slot not in units.readers or not empty[members].any():
                continue
            layer = inventory.owners[slot.name]
            calls = units.recording.calls.get(paths[layer], [])
            # Every product with the weight must be a call of its layer, for the bias to be added.
            if layers.is_weighted(layer) and len(calls) == len(units.readers[slot]):
                readers[paths[layer]] = _Reader(layer, slot.axis, members)
            else:
                varying.append(members)
        # One example may be too small to show that a unit varies.
        for run in (example, example.shifted()) if readers else ():
            hooks = {path: partial(_Reader.observe, reader) for path, reader in readers.items()}
            run.watch(inventory.root, hooks, with_kwargs=True)
        self._readers = list(readers.values())
        self.varying = empty & units.flags([*varying, *(r.varying() for r in self._readers)])
        carriers = [reader.choose_carrier(empty & ~self.varying) for reader in self._readers]
        self.carriers = units.flags(carriers)

    def fold(self, going: Tensor) -> None:
        for reader in self._readers:
            reader.take_over(going & self._empty)


class _Reader:
    """A layer that takes some units as input. `members` has the unit of each of its columns."""

    def __init__(self, layer: Any, axis: int, members: Tensor) -> None:
        self.layer, self.axis, self.members = layer, axis, members
        self.inputs: list[Tensor] = []
        self.carrier: int | None = None

    def observe(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        input = (*args, *kwargs.values())[0].movedim(layers.channel_axis(layer), 0)
        self.inputs.append(input.reshape(len(input), -1).clone())

    @property
    def constants(self) -> Tensor:
        return self.inputs[0][:, 0]

    def varying(self) -> Tensor:
        steady = torch.cat(self.inputs, 1).isclose(self.constants[:, None]).all(1)
        return self.members[~steady.cpu()]

    def choose_carrier(self, going: Tensor) -> Tensor:
        """The unit that must stay to carry the constants, if the bias cannot; or no unit."""
        layer, sizes = self.layer, self.constants.abs().cpu() * going[self.members]
        padding = layer.padding if getattr(layer, "padding_mode", "") == "zeros" else "valid"
        padded = isinstance(layer, TRANSPOSED) or (padding != "valid" and any(padding))
        if not sizes.any() or (layer.bias is not None and not padded):
            return self.members[:0]
        self.carrier = int(sizes.argmax())
        return self.members[self.carrier]

    def take_over(self, going: Tensor) -> None:
        columns = going[self.members].nonzero()[:, 0].tolist()
        weight = self.layer.weight.transpose(1, self.axis)
        total = weight[:, columns].movedim(1, -1) @ self.constants[columns]
        if self.carrier is not None:
            weight[:, self.carrier] += total / self.constants[self.carrier]
        elif self.layer.bias is not None:
            self.layer.bias += total.reshape(len(total), -1).sum(1)
        weight[:, columns] = 0
