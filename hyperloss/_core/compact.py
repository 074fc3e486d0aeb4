"""Low-rank and sparse weights, which take less memory than their dense form.

Each form is a tuple of tensors. All sets share its `base`. Its other parts have a leading K axis,
except inside the engine, where they belong to one set. The engine's rules compute with the parts,
and fall back on `dense()`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperloss._torch.autocast import autocast_to


class Factors(NamedTuple):
    """`base + left @ right`, with `base` viewed as the matrix `base.flatten(1)`."""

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
    """A sparse matrix with n stored entries, in both CSR and CSC order.

    A set with fewer entries is padded with zeros in its last row.
    """

    base: Tensor  # [rows, columns], for its shape only.
    values: Tensor  # [*, n]
    columns: Tensor  # [*, n], each entry's column.
    starts: Tensor  # [*, rows], where each row's entries begin.
    # The CSC form, which the gradient of a layer's input needs.
    order: Tensor  # [*, n], the permutation from CSR to CSC order.
    rows: Tensor  # [*, n], each entry's row, in CSC order.
    column_starts: Tensor  # [*, columns]

    def parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._fields[1:]}

    def positions(self) -> Tensor:
        """Of each entry in the flattened matrix."""
        return self.rows.scatter(-1, self.order, self.rows) * self.base.shape[1] + self.columns

    def dense(self) -> Tensor:
        zeros = self.values.new_zeros(*self.values.shape[:-1], self.base.numel())
        return zeros.scatter_add(-1, self.positions(), self.values).unflatten(-1, self.base.shape)


Compact = Factors | Sparse


def sparsify(weights: Tensor, masks: Tensor) -> tuple[Sparse, Tensor]:
    """`weights * masks`, both `[K, rows, columns]`, and the masks' values at the same entries."""
    count, height, width = masks.shape
    sets, positions = masks.flatten(1).nonzero(as_tuple=True)
    kept = torch.bincount(sets, minlength=count)
    not_padding = torch.arange(max(int(kept.max()), 1), device=masks.device) < kept[:, None]
    positions = positions.new_full(not_padding.shape, height * width - 1).masked_scatter(
        not_padding, positions
    )
    mask_values = masks.flatten(1).gather(1, positions).to(weights.dtype) * not_padding
    rows, columns = positions // width, positions % width
    by_column, order = columns.sort(stable=True)

    def starts(indices: Tensor, size: int) -> Tensor:
        return torch.searchsorted(indices, torch.arange(size, device=masks.device).repeat(count, 1))

    values = weights.flatten(1).gather(1, positions) * mask_values
    indices = (columns, starts(rows, height), order, rows.gather(1, order))
    return Sparse(weights[0], values, *indices, starts(by_column, width)), mask_values
