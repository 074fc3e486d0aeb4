"""Labels say which unit each entry of a tensor belongs to.

A tensor's labels are integers with as many axes as the tensor, of size 1 wherever they do not vary.
0 means no unit. An operator that only moves entries can be run on the labels themselves, so no
reshape, split or shuffle needs a rule of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    """An axis of a parameter or buffer. Each index along it has its own label."""

    name: str
    axis: int

    @property
    def layer(self) -> str:
        """The name of the layer that holds the tensor, or the tensor's own if the root does."""
        return self.name.rpartition(".")[0] or self.name


def compact(labels: Tensor) -> Tensor | None:
    """The labels with size 1 on every axis along which they are constant. None if all are 0."""
    if not labels.numel():
        return None
    for axis in sorted(range(labels.ndim), key=labels.stride().__getitem__):
        first = labels.narrow(axis, 0, 1)
        if not labels.stride(axis) or labels.equal(first.expand_as(labels)):
            labels = first
    return labels.clone() if labels.any() else None


def varying(labels: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def unit_axis(found: Sequence[Tensor]) -> int | None:
    """The first axis along which any of these vary. If there are heads, it counts them."""
    return min((axis for labels in found for axis in varying(labels)), default=None)


def along(labels: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector of labels, as those of a tensor with `ndim` axes."""
    return labels.view([-1 if i == axis % ndim else 1 for i in range(ndim)])


def by_index(labels: Tensor, axis: int, size: int) -> Tensor:
    """A table with a row of labels for each index along `axis`."""
    rows = labels.movedim(axis, 0)
    return rows.reshape(len(rows), -1).expand(size, -1)


class Ties:
    """Hands out labels, and notes which of them stand for the same unit."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._pairs = [torch.zeros(2, 1, dtype=torch.long, device="cpu")]

    def new(self, size: int) -> Tensor:
        self.count += size
        return torch.arange(self.count - size, self.count, dtype=torch.int32, device="cpu")

    def join(self, tables: Sequence[Tensor]) -> Tensor:
        """Tie all the labels in row i of any table together. Returns one label for each row."""
        table = torch.cat(list(tables), 1)
        one = table.amax(1, keepdim=True)
        others = (table > 0) & (table != one)
        self._pairs.append(torch.stack([one.expand_as(table)[others], table[others]]).long())
        return one[:, 0]

    def lowest(self) -> Tensor:
        """For each label, the lowest one that it is tied to, however indirectly."""
        pairs, lowest = torch.cat(self._pairs, 1), torch.arange(self.count, device="cpu")
        while not (roots := lowest[pairs])[0].equal(roots[1]):
            lowest = lowest.scatter_reduce(0, roots.amax(0), roots.amin(0), "amin")
            while not lowest.equal(higher := lowest[lowest]):
                lowest = higher
        return lowest
