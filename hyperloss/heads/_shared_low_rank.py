"""The head that gives the low-rank changes of all layers from one small generator."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss._core.errors import check_count
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection
from hyperloss._engine import Target
from hyperloss._sharing import low_rank
from hyperloss.heads._base import Projection, SharingHead, scale_of
from hyperloss.heads._weights import low_rank_weights

_DIRECTIONS_PER_RANK = 4
# Parameters are stored divided by this, so that Adam moves them as fast as the rest.
_GAIN = 16.0


class _Layer(NamedTuple):
    kind: int
    depth: int
    rank: int


class SharedLowRank(SharingHead):
    """As `LowRank`, but one small generator serves all layers, told each one's depth and kind.

    Layers are of one kind if they have the same shape, and the same name but for the numbers in it,
    such as `h.0.mlp.c_fc` and `h.5.mlp.c_fc`. Each kind learns some directions among its rows and
    among its columns, and the generator mixes a layer's factors from those. So the head's size
    hardly grows with the target's depth or with F. See Charakorn et al. 2025 (Text-to-LoRA).

    >>> layers = nn.Sequential(*(nn.Linear(768, 768) for _ in range(12))).requires_grad_(False)
    >>> head = hl.heads.SharedLowRank(hl.Target(layers), in_features=16, rank=8)
    >>> head(torch.randn(32, 16))["11.weight"]
    FactoredTensor(shape=[32, 768, 768], rank=8)

    Args:
        target: What the sets are for.
        in_features: F, in features `[K, F]`.
        rank: The rank of each change, capped at the weight's number of rows or columns.
        directions: How many each kind learns on each side. The default is four times `rank`. Raise
            it for many unrelated tasks.
        hidden: The width of the generator.
        select: The part of the Target's parameters to give, as for `Target`. None is all of them.
    """

    scales: Tensor

    def __init__(
        self,
        target: Target,
        in_features: int,
        rank: int = 8,
        *,
        directions: int | None = None,
        hidden: int = 64,
        select: Selection = None,
    ) -> None:
        super().__init__(target, in_features, select)
        check_count("rank", rank, 1)
        directions = _DIRECTIONS_PER_RANK * rank if directions is None else directions
        check_count("directions", directions, rank)
        check_count("hidden", hidden, 1)
        self.rank, self.directions = int(rank), int(directions)
        inventory = Inventory(target.module)
        kinds: dict[tuple[str, torch.Size], list[str]] = {}
        for name in low_rank_weights(inventory, self.layout, "SharedLowRank"):
            pattern = "".join(letter for letter in name if not letter.isdigit())
            shape = inventory.parameters[name].flatten(1).shape
            kinds.setdefault((pattern, shape), []).append(name)
        self._layers = {
            name: _Layer(kind, depth, min(self.rank, *shape))
            for kind, ((_, shape), names) in enumerate(kinds.items())
            for depth, name in enumerate(names)
        }

        weight = inventory.parameters[next(iter(self._layers))]
        like = weight.new_empty(0, dtype=torch.promote_types(weight.dtype, torch.float32))
        scales = [scale_of(inventory, name) for name in self._layers]
        self.register_buffer("scales", like.new_tensor(scales))

        def learned(*shape: int, std: float = 1.0) -> nn.Parameter:
            return nn.Parameter(like.new_empty(shape).normal_(std=std / _GAIN))

        self.lefts = nn.ParameterList(learned(n, directions, std=1e-3) for _, (n, _) in kinds)
        self.rights = nn.ParameterList(learned(directions, n) for _, (_, n) in kinds)
        self.kinds = learned(len(kinds), hidden)
        self.depths = learned(max(map(len, kinds.values())), hidden)
        self.condition = Projection(in_features, hidden, like, spread=1.0)
        self.mixing = Projection(hidden, 2 * self.directions * self.rank, like, spread=1.0)

    def _changed(self, features: Tensor, own: dict[str, Tensor]) -> dict[str, Tensor]:
        kinds, depths, _ = map(list, zip(*self._layers.values(), strict=True))
        layers = _GAIN * (self.kinds[kinds] + self.depths[depths])
        hidden = F.gelu((layers[:, None] + self.condition(features)) / math.sqrt(3))
        # [layers, K, 2, directions, rank]
        mixes = self.mixing(hidden).unflatten(-1, (2, self.directions, self.rank))
        mixes, sets = mixes * (_GAIN / math.sqrt(self.directions)), {}
        for (name, layer), mix, scale in zip(self._layers.items(), mixes, self.scales, strict=True):
            rows, columns = self.lefts[layer.kind], self.rights[layer.kind]
            for_left, for_right = mix[..., : layer.rank].unbind(1)
            left = rows @ (for_left * (4 * scale / math.sqrt(layer.rank)))
            right = (for_right.mT / math.sqrt(columns.shape[1])) @ columns
            sets[name] = low_rank(own[name], left, right)
        return sets

    def extra_repr(self) -> str:
        sizes = f"{len(self._layers)} weights of {len(self.kinds)} kinds"
        return f"{super().extra_repr()}, rank={self.rank}, directions={self.directions}, {sizes}"
