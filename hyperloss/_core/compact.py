"""Weights that are held in less memory than their shape would take.

Each form is a tuple of tensors. All sets share its `base`. Its other parts lead with K, or inside
the engine are one set's. The engine's rules compute with the parts, and fall back on `dense()`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperloss._torch.autocast import autocast_to


class Factors(NamedTuple):
    """`base + left @ right`, with `base` read as a matrix of its first axis by the others."""

    base: Tensor  # [rows, ...]
    left: Tensor  # [*, rows, rank]
    right: Tensor  # [*, rank, columns]

    @property
    def rank(self) -> int:
        """At 0, every set holds `base` itself, which may then have any shape."""
        return self.left.shape[-1]

    def parts(self) -> dict[str, Tensor]:
        return {"left": self.left, "right": self.right} if self.rank else {}

    def dense(self) -> Tensor:
        if not self.rank:
            return self.base.expand(*self.left.shape[:-2], *self.base.shape)
        with autocast_to(self.base.device, None):
            return self.base + (self.left @ self.right).unflatten(-1, self.base.shape[1:])


class Sparse(NamedTuple):
    """A matrix that is zero but for n entries, which are listed row by row.

    A set that keeps fewer is padded with zeros in its last row.
    """

    base: Tensor  # [rows, columns], for its shape only.
    values: Tensor  # [*, n]
    columns: Tensor  # [*, n], of each entry.
    starts: Tensor  # [*, rows], where each row's entries begin.
    # The same column by column, as the gradient in a layer's input needs them.
    order: Tensor  # [*, n], which entry comes next.
    rows: Tensor  # [*, n], and its row.
    column_starts: Tensor  # [*, columns]

    def parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._fields[1:]}

    def dense(self) -> Tensor:
        places = self.rows * self.base.shape[1] + self.columns.gather(-1, self.order)
        blank = self.values.new_zeros(*places.shape[:-1], self.base.numel())
        filled = blank.scatter_add(-1, places, self.values.gather(-1, self.order))
        return filled.unflatten(-1, self.base.shape)


Compact = Factors | Sparse


def sparsify(weights: Tensor, masks: Tensor) -> tuple[Sparse, Tensor]:
    """`weights * masks`, both `[K, rows, columns]`, and the masks' values at the same entries."""
    count, height, width = masks.shape
    sets, places = masks.flatten(1).nonzero(as_tuple=True)
    kept = torch.bincount(sets, minlength=count)
    real = torch.arange(max(int(kept.max()), 1), device=masks.device) < kept[:, None]
    places = places.new_full(real.shape, height * width - 1).masked_scatter(real, places)
    gates = masks.flatten(1).gather(1, places).to(weights.dtype) * real
    rows, columns = places // width, places % width
    by_column, order = columns.sort(stable=True)

    def starts(indices: Tensor, size: int) -> Tensor:
        return torch.searchsorted(indices, torch.arange(size, device=masks.device).repeat(count, 1))

    values = weights.flatten(1).gather(1, places) * gates
    indices = (columns, starts(rows, height), order, rows.gather(1, order))
    return Sparse(weights[0], values, *indices, starts(by_column, width)), gates
