"""The head with a weight from every feature to every parameter."""

import math
from typing import Literal

import torch
from torch import Tensor

from hyperloss._core.errors import check_choice, check_positive
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection
from hyperloss._engine import Target
from hyperloss.heads._base import Head, Projection, anchor_of
from hyperloss.heads._weights import fans


class Dense(Head):
    """A linear map from features `[K, F]` to K sets. It has (F + 1) P parameters.

    >>> head = hl.heads.Dense(hl.Target(nn.Linear(3, 2)), in_features=8)
    >>> head(torch.randn(5, 8))["weight"].shape
    torch.Size([5, 2, 3])

    Args:
        target: What the sets are for.
        in_features: F.
        select: The part of the Target's parameters to give, as for `Target`. None is all of them.
        init: With "bias", the initial sets are close to the target's own parameters. With
            "hyperfan_in" or "hyperfan_out" (Chang et al. 2020), each is a fresh random network that
            keeps the variance of its activations or its gradients. That is for Linear and Conv
            layers; other parameters, such as norm scales, start as with "bias".
        feature_variance: For hyperfan, the mean square of the features.
        relu: For hyperfan, whether the target's activations are ReLUs, which halve the variance.
    """

    def __init__(
        self,
        target: Target,
        in_features: int,
        *,
        select: Selection = None,
        init: Literal["bias", "hyperfan_in", "hyperfan_out"] = "bias",
        feature_variance: float = 1.0,
        relu: bool = True,
    ) -> None:
        super().__init__(target, in_features, select)
        check_choice("init", init, ("bias", "hyperfan_in", "hyperfan_out"))
        check_positive("feature_variance", feature_variance)
        inventory = Inventory(target.module)
        self.anchor = anchor_of(inventory, self.layout)
        self.projection = Projection(in_features, self.layout.size, self.anchor.start)
        if init != "bias":
            gain = (2 if relu else 1) / (in_features * feature_variance)
            self._hyperfan(inventory, gain, init == "hyperfan_in")

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """From `[K, F]` to name -> `[K, *shape]`."""
        return self._as_sets(self.projection(self._checked(features), self.anchor))

    @torch.no_grad()
    def _hyperfan(self, inventory: Inventory, gain: float, fan_in: bool) -> None:
        anchor, names = self.anchor, self.layout.shapes
        pieces = anchor.start.split(anchor.sizes), self.projection.weight.split(anchor.sizes)
        for name, scale, start, rows in zip(names, anchor.scales, *pieces, strict=True):
            if (layer := fans(inventory, name)) is None:
                continue
            if inventory.parameters[name].ndim > 1:
                variance = 1 / (layer.inputs * (1 + layer.biased) if fan_in else layer.outputs)
            else:
                variance = 1 / 2 if fan_in else max(1 - layer.inputs / layer.outputs, 0)
            start.zero_()
            rows.normal_(std=math.sqrt(gain * variance) / float(scale) / self.projection.gain)
