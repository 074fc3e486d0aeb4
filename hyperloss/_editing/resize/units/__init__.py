"""Which entries of a module's tensors make up each of its units, found from what it computes.

A *unit* is the least that can be removed: a neuron with its row, its bias and the columns that read
it; a channel through all the layers of a residual sum; or a whole attention head. Units are
numbered, and 0 stands for none.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.units import mixing
from hyperloss._editing.resize.units.following import Follower, Shared
from hyperloss._editing.resize.units.labels import Slot, Ties, by_index, varying
from hyperloss._editing.resize.units.recording import record
from hyperloss._editing.resize.units.rules import follow
from hyperloss._engine import Value

INPUT = "<input>"  # The name in the slot of the input's features.


class Units:
    """The units of `module`, which must be a copy, as for `Example.run`.

    Args:
        query_heads: Whether heads of queries that share their keys are units of their own.

    Attributes:
        count: One more than the highest unit's number.
        slots: For each axis of each tensor, the unit at each index. A norm also has a slot named
            after its `layers.SIZES`, since it may have no tensors.
        writers: The slots that make units, such as a Linear's rows, each with its results.
        readers: The slots that sum over units, such as a Linear's columns, likewise.
        fixed: Units that cannot go without changing the outputs, with the reason.
        mixers: For those reasons that lie in a norm or in a mixture of experts, that module.
        experts: The mixtures whose experts are units.
        shared: The heads of keys and of values that have such heads of queries.
        refused: Units that cannot be resized at all, with the reason.
        normalized: For each GroupNorm, the units of each group.
        chunks: For each split into equal pieces, the units of each piece.
        products: The matrix products and convolutions, with the units along their `widths`.
    """

    def __init__(self, module: nn.Module, example: Example, query_heads: bool = False) -> None:
        self.recording = recording = record(module, example)
        self.inventory = Inventory(module)
        with torch.device("cpu"):
            found = Follower(recording, self.inventory, query_heads)
            if recording.features is not None:
                slot = Slot(INPUT, example.axis)
                found.labels[recording.features] = found.add_slot(slot, recording.features)
                found.fixed.append((found.slots[slot], "they are inputs of the module"))
            for node, scope in zip(recording.nodes, recording.scopes, strict=True):
                follow(found, node, scope)
            for value in found.labels.keys() & recording.outputs:
                found.fixed.append((found.labels[value], "they are outputs of the module"))
            refused = list(self._read_layers(module, found))
            experts, routing = mixing.experts(found)

        self._labels, self._unit_of = found.labels, found.ties.lowest()
        units = self._unit_of.__getitem__
        self.count = found.ties.count
        self.slots = {slot: units(labels) for slot, labels in found.slots.items()}
        self.writers, self.readers = found.writers, found.readers
        self.refused = [(units(labels).flatten(), why) for labels, why in refused]
        self.fixed = self.refused + [(units(labels).flatten(), why) for labels, why in found.fixed]
        self.mixers = mixing.norms(found, recording) | routing
        self.experts = [each._replace(units=units(each.units)) for each in experts]
        self.shared = [Shared(units(keys), units(queries), s) for keys, queries, s in found.shared]
        self._axes: dict[Value | None, dict[int, Tensor]] = {}
        self.normalized = list(map(units, found.normalized))
        self.chunks = list(map(units, found.chunks))
        self.products = [p._replace(widths=list(map(units, p.widths))) for p in found.products]

    def _read_layers(self, module: nn.Module, found: Follower) -> Iterable[tuple[Tensor, str]]:
        """Give each norm its slot, and yield the labels at each layer that cannot be resized."""
        for name, calls in self.recording.calls.items():
            layer: Any = module.get_submodule(name)
            ends = [found.labels.get(v) for call in calls for v in (call.input, call.output) if v]
            if problem := layers.why_unsupported(layer):
                own = {self.inventory.names[id(tensor)] for tensor in layer.parameters()}
                ends += [labels for slot, labels in found.slots.items() if slot.name in own]
                why = f"they reach {name!r}, {problem}"
                yield from ((labels, why) for labels in ends if labels is not None)
            elif isinstance(layer, layers.NORMS) and (size := layers.width(layer)):
                axis = -1 if isinstance(layer, nn.LayerNorm | nn.RMSNorm) else 1
                own_labels = found.ties.new(size)
                found.slots[Slot(layers.key(name, layers.SIZES), 0)] = own_labels
                along_axis = [x for x in ends if x is not None and x.shape[axis] == size]
                if all(len(varying(labels)) < 2 for labels in along_axis):
                    tables = [by_index(labels, axis, size) for labels in along_axis]
                    found.ties.join([own_labels[:, None], *tables])

    def idle(self) -> dict[str, Tensor]:
        """The weight of each weighted layer that did not run, and so belongs to no unit."""
        operands = {value for node in self.recording.nodes for value in node.operands()}
        unused = {name for value, name in self.recording.names.items() if value not in operands}
        return {
            name.rpartition(".")[0]: weight
            for name, weight in self.inventory.parameters.items()
            if name in unused and weight.ndim > 1
        }

    def flags(self, units: Iterable[Tensor]) -> Tensor:
        """A bool for each unit: whether it is among these."""
        flags = torch.zeros(self.count, dtype=torch.bool, device="cpu")
        for some in units:
            flags[some] = True
        flags[0] = False
        return flags

    def along(self, value: Value | None, axis: int) -> Tensor | None:
        """The unit at each index along an axis of a value, if one index never spans several."""
        if value not in self._labels:
            return None
        table = self._unit_of[by_index(self._labels[value], axis, value.shape[axis])]
        return table[:, 0] if (table == table[:, :1]).all() else None

    def axes(self, value: Value | None) -> dict[int, Tensor]:
        """The axes of a value that count units, with those units."""
        if value not in self._labels:
            return {}
        if value not in self._axes:
            found = {axis: self.along(value, axis) for axis in varying(self._labels[value])}
            self._axes[value] = {axis: units for axis, units in found.items() if units is not None}
        return self._axes[value]

    def why_fixed(self, flags: Tensor) -> str | None:
        return next((why for units, why in self.fixed if flags[units].any()), None)

    def tied(self, tables: Iterable[Tensor]) -> Tensor:
        """Tie the units in each row of each table. Returns each unit's lowest tied unit."""
        ties = Ties(self.count)
        for table in tables:
            ties.join([table])
        return ties.lowest()

    def families(self, flags: Tensor, merged: Tensor | None = None) -> list[Tensor]:
        """The flagged units, sorted into those that have as many indices in the same slots.

        Args:
            merged: For each unit, the one that stands for it. Only those may be flagged.
        """
        generator = torch.Generator().manual_seed(0)
        codes = torch.randint(2**40, (len(self.slots),), generator=generator, device="cpu")
        signatures = torch.zeros(self.count, dtype=torch.long, device="cpu")
        for code, units in zip(codes, self.slots.values(), strict=True):
            units = units if merged is None else merged[units]
            signatures.index_add_(0, units, code.expand(len(units)))
        chosen = flags.nonzero()[:, 0]
        kinds = signatures[chosen]
        return sorted((chosen[kinds == kind] for kind in kinds.unique()), key=lambda u: int(u[0]))
