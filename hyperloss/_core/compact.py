"""Low-rank weights, which take less memory than their dense form.

A form is a tuple of tensors. All sets share its `base`. Its other parts have a leading K axis,
except inside the engine, where they belong to one set. The engine's rules compute with the parts,
and fall back on `dense()`.
"""

from typing import NamedTuple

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
