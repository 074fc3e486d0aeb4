"""Following the labels of a module's weights through its recorded graph.

An operator without a rule is taken to treat each unit on its own, unless its `dim` runs across the
units. That may be wrong for an unusual one, which is why every edit is tested before it is made.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize.units.labels import (
    Slot,
    Ties,
    along,
    by_index,
    compact,
    unit_axis,
    varying,
)
from hyperloss._editing.resize.units.recording import Recording
from hyperloss._engine import Node, Value, values_in


class Product(NamedTuple):
    """A matrix product or convolution. Its FLOPs are in proportion to each of its `widths`."""

    flops: int
    widths: list[Tensor]  # The labels along one or two of its axes.
    weight: str | None
    scope: str
    result: Value


class Shared(NamedTuple):
    """Heads of keys or values, each of which serves several heads of queries."""

    keys: Tensor
    queries: Tensor  # With a row for each of the `keys`.
    scope: str


class Follower:
    """The labels and ties that are known so far, as the rules go through the graph in order.

    Attributes:
        labels: Those of each activation and each vector.
        weights: For a tensor with several axes, or a view of one, its name and one set of labels
            for each of its axes.
        writers: The axes along which a weight makes units, such as a Linear's rows.
        readers: The axes along which a weight sums over units, such as a Linear's columns.
        fixed: Labels whose units cannot go without changing the outputs, with the reason.
        causes: For such a reason, the operator's name, its scope and its node.
        shared: With `query_heads`, the heads that are left apart from their queries.
        normalized: Tables with a row of labels for each group of a GroupNorm.
        chunks: Tables with a row of labels for each of the equal pieces of a split.
    """

    def __init__(self, recording: Recording, inventory: Inventory, query_heads: bool) -> None:
        self.query_heads = query_heads
        self.shared: list[Shared] = []
        self.causes: dict[str, tuple[str, str, Node]] = {}
        self.ties, self.inventory, self._needed = Ties(), inventory, recording.needed()
        self.slots: dict[Slot, Tensor] = {}
        self.labels: dict[Value, Tensor] = {}
        self.weights: dict[Value, tuple[str, list[Tensor]]] = {}
        self.writers: dict[Slot, list[Value]] = {}  # These two hold the results of each use.
        self.readers: dict[Slot, list[Value]] = {}
        self.fixed: list[tuple[Tensor, str]] = []
        self.normalized: list[Tensor] = []
        self.chunks: list[Tensor] = []
        self.products: list[Product] = []
        for value, name in recording.names.items():
            if value.dtype.is_floating_point and value.shape and 0 not in value.shape:
                axes = [self.add_slot(Slot(name, a), value) for a in range(len(value.shape))]
                if len(axes) == 1:
                    self.labels[value] = axes[0]
                else:
                    self.weights[value] = name, axes

    def add_slot(self, slot: Slot, value: Value) -> Tensor:
        self.slots[slot] = self.ties.new(value.shape[slot.axis])
        return along(self.slots[slot], slot.axis, len(value.shape))

    def start(self, node: Node, scope: str) -> None:
        """Turn to the next operator."""
        self.node, self.scope, self.name = node, scope, node.op.overloadpacket.__name__
        self.results = list(values_in(node.result))

    def of(self, value: Any, axis: int | None = None) -> Tensor | None:
        """A value's labels. For a weight, those along `axis`, or else along its last long axis."""
        if value not in self.weights:
            return self.labels.get(value)
        found = {varying(one)[0]: one for one in reversed(self.weights[value][1]) if varying(one)}
        if axis is None:
            return found[max(found)] if found else None
        return found.get(axis % len(value.shape))

    def fix(self, labels: Tensor, why: str) -> None:
        if not self._needed.isdisjoint(self.results):
            place = repr(self.scope) if self.scope else "the module's forward"
            why = f"{why} `{self.name.strip('_')}` in {place}"
            self.fixed.append((labels, why))
            self.causes[why] = self.name, self.scope, self.node

    def give(self, result: Value, labels: Tensor | None) -> None:
        if labels is not None and (labels := compact(labels)) is not None:
            self.labels[result] = labels

    def join(self, labels: Sequence[Tensor | None], axis: int, size: int) -> Tensor:
        tables = [by_index(one, axis, size) for one in labels if one is not None]
        return self.ties.join([torch.zeros(size, 1, dtype=torch.int32), *tables])

    def unitwise(self, dims: Sequence[int]) -> None:
        """The default rule, for an operator that combines only along `dims` of its first input."""
        operands, shape = list(self.node.operands()), self.results[0].shape
        labelled = [v for v in operands if v in self.labels or v in self.weights]
        only = labelled[0] if len(labelled) == 1 and not dims else None
        if only in self.weights and only.shape == shape:  # As for `weight * scale`.
            self.weights[self.results[0]] = self.weights[only]
            return
        found: list[Tensor] = []
        for value in sorted(labelled, key=self.weights.__contains__):
            axis = unit_axis(found)
            if value in self.weights and axis is not None:
                from_end = axis - len(shape)
                labels = self.of(value, from_end) if -from_end <= len(value.shape) else None
            else:
                labels = self.of(value)
            if labels is not None and dims and value is operands[0] and value.shape:
                labels = self._across(labels, [dim % labels.ndim for dim in dims], len(shape))
            if labels is not None and (labels := self.fitted(labels, shape)) is not None:
                found.append(labels)
        if (labels := self.broadcast(found, shape)) is not None:
            for result in self.results:
                fits = len(result.shape) == len(shape)
                if fits and all(result.shape[axis] == shape[axis] for axis in varying(labels)):
                    self.give(result, labels)

    def _across(self, labels: Tensor, dims: list[int], ndim: int) -> Tensor | None:
        """The labels after an operator that combines the entries along `dims`."""
        others = [axis for axis in varying(labels) if axis not in dims]
        if others != varying(labels):
            if others:  # As in a norm over each head, whose units then go together.
                size = labels.shape[others[0]]
                labels = along(self.join([labels], others[0], size), others[0], labels.ndim)
            else:
                self.fix(labels, "they are combined with other units by")
                before = self.node.args[0].shape
                return labels if self.results[0].shape == before else None
        return labels.squeeze(dims) if ndim == labels.ndim - len(dims) else labels

    def fitted(self, labels: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        """The labels as those of a result of that shape, with the last axes aligned."""
        axes = [axis - labels.ndim for axis in varying(labels)]
        fits = [-axis <= len(shape) and shape[axis] == labels.shape[axis] for axis in axes]
        if all(fits):
            return (
                labels.reshape(((1,) * len(shape) + labels.shape)[labels.ndim :]) if shape else None
            )
        if fits[0]:  # As in pooling after a PixelShuffle.
            return along(self.join([labels], axes[0], shape[axes[0]]), axes[0], len(shape))
        self.fix(labels, "they are combined with other units by")
        return None

    def broadcast(self, found: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
        """The labels of a result in which entries with these labels meet."""
        if len(found) < 2:
            return found[0] if found else None
        axis = unit_axis(found)
        if axis is None:
            return self.join(found, 0, 1).view([1] * len(shape))
        shared = [labels for labels in found if labels.shape[axis] == 1]
        for labels in shared:  # As the angles of a rotary embedding are, by all heads.
            self.fix(labels, "other units share them in")
        own = [labels for labels in found if labels.shape[axis] > 1]
        if not shared and all(labels.shape == own[0].shape for labels in own):
            flat = [labels.reshape(-1, 1) for labels in own]
            return self.ties.join(flat).view(own[0].shape)
        return along(self.join(own, axis, shape[axis]), axis, len(shape))
