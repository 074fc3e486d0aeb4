"""The head that gives a low-rank change to each weight."""

import math

from torch import Tensor

from hyperloss._core.errors import check_count
from hyperloss._core.factored import as_tensor
from hyperloss._core.factors import Factors
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection
from hyperloss._engine import Target
from hyperloss.heads._base import Anchor, Projection, SharingHead, scale_of
from hyperloss.heads._weights import low_rank_weights


class LowRank(SharingHead):
    """Gives each Linear and Conv weight as the module's own plus a product of two thin matrices.

    The sets act as ordinary `[K, *shape]` tensors, but the engine computes with their factors, and
    multiplies by the module's weight once for all sets. All other parameters are the module's own.
    Both kinds are read live and get gradients as usual, so freeze the module to keep it as it is.
    The initial sets are close to the module. See Hu et al. 2021.

    It changes `nn.Linear`, ungrouped `nn.Conv1d` to `Conv3d`, `MultiheadAttention` and Hugging
    Face's `Conv1D`, unless the weight is tied to an embedding, pruned or parametrized.

    >>> target = hl.Target(nn.Linear(768, 3072).requires_grad_(False))
    >>> hl.heads.LowRank(target, in_features=16, rank=8)(torch.randn(32, 16))["weight"]
    FactoredTensor(shape=[32, 3072, 768], rank=8)

    Args:
        target: What the sets are for.
        in_features: F, in features `[K, F]`.
        rank: The rank of each change, capped at the weight's number of rows or columns.
        select: The part of the Target's parameters to give, as for `Target`. None is all of them.
    """

    def __init__(
        self, target: Target, in_features: int, rank: int = 8, *, select: Selection = None
    ) -> None:
        super().__init__(target, in_features, select)
        check_count("rank", rank, 1)
        self.rank = int(rank)
        inventory = Inventory(target.module)
        self._ranks: dict[str, int] = {}
        starts, scales = [], []
        for name in low_rank_weights(inventory, self.layout, "LowRank"):
            matrix = inventory.parameters[name].flatten(1)
            rows, columns = matrix.shape
            layer_rank = self._ranks[name] = min(self.rank, rows, columns)
            right = matrix.new_empty(layer_rank, columns).normal_(std=columns**-0.5)
            starts += [matrix.new_zeros(rows, layer_rank), right]
            # A low-rank change acts on its few directions far more strongly than a dense change of
            # the same size.
            scale = scale_of(inventory, name) * min(math.sqrt(columns), 4) / math.sqrt(layer_rank)
            scales += [scale, columns**-0.5]
        self.anchor = Anchor(starts, scales)
        self.projection = Projection(in_features, len(self.anchor.start), self.anchor.start)

    def _changed(self, features: Tensor, own: dict[str, Tensor]) -> dict[str, Tensor]:
        pieces = iter(self.projection(features, self.anchor))
        sets: dict[str, Tensor] = {}
        for name, base in own.items():
            parts = {}
            if rank := self._ranks.get(name):
                parts["left"] = next(pieces).unflatten(1, (-1, rank)).to(base.dtype)
                parts["right"] = next(pieces).unflatten(1, (rank, -1)).to(base.dtype)
            sets[name] = as_tensor(Factors.of(base, [len(features)], parts))
        return sets

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.rank}, {len(self._ranks)} weights"
