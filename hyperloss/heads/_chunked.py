"""The head that reuses one small network for every chunk of a set."""

import math

import torch
from torch import Tensor, nn

from hyperloss._core.errors import check_count
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection
from hyperloss._engine import Target
from hyperloss.heads._base import Head, Projection, anchor_of

# The default ratio of the head's parameter count to P.
_SHARE = 1 / 6
_NARROWEST, _WIDEST = 4, 256
_GAIN = 16.0


class Chunked(Head):
    """Gives a set in chunks, each from the features and a learned embedding of the chunk.

    It has about `hidden * (chunk_size + P / chunk_size + 2 F)` parameters, and holds the target's
    own P values as a buffer. The initial sets are close to those. See von Oswald et al. 2020.

    >>> target = hl.Target(nn.Linear(784, 300))
    >>> head = hl.heads.Chunked(target, in_features=8)
    >>> target.layout.size // sum(parameter.numel() for parameter in head.parameters())
    6

    Args:
        target: What the sets are for.
        in_features: F.
        chunk_size: How many values a chunk has. The default is near the square root of P, which
            makes the head smallest, and a whole number of rows of the largest weight.
        hidden: The width of the network. The default gives the head a sixth of P parameters, within
            widths of 4 to 256.
        select: The part of the Target's parameters to give, as for `Target`. None is all of them.
    """

    def __init__(
        self,
        target: Target,
        in_features: int,
        chunk_size: int | None = None,
        *,
        hidden: int | None = None,
        select: Selection = None,
    ) -> None:
        super().__init__(target, in_features, select)
        size = self.layout.size
        if chunk_size is None:
            row = max(max(self.layout.shapes.values(), key=torch.Size.numel)[1:].numel(), 1)
            chunk_size = row * math.ceil(math.sqrt(size) / row)
        check_count("chunk_size", chunk_size, 1)
        self.chunk_size = min(int(chunk_size), size)
        chunks = math.ceil(size / self.chunk_size)
        if hidden is None:
            per_unit = self.chunk_size + chunks + 2 * in_features + 2
            fitting = int(_SHARE * size - self.chunk_size) // per_unit
            hidden = min(max(fitting, _NARROWEST), _WIDEST)
        check_count("hidden", hidden, 1)

        self.anchor = anchor_of(Inventory(target.module), self.layout)
        like = self.anchor.start
        # The embeddings are stored divided by _GAIN, so that Adam moves them as fast as the rest.
        self.embeddings = nn.Parameter(like.new_empty(chunks, hidden).normal_(std=1 / _GAIN))
        self.condition = Projection(in_features, 2 * hidden, like, spread=1.0)
        self.projection = Projection(hidden, self.chunk_size, like)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """From `[K, F]` to name -> `[K, *shape]`."""
        gain, shift = self.condition(self._checked(features))[:, None].chunk(2, -1)
        hidden = (_GAIN * self.embeddings + shift).tanh() * gain
        return self._as_sets(self.anchor(self.projection(hidden).flatten(1)))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {len(self.embeddings)} chunks of {self.chunk_size}"
