"""The head that gives a distribution over sets."""

import math

import torch
from torch import Tensor
from torch.distributions import Independent, Normal

from hyperloss._core.errors import check_positive
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection
from hyperloss._engine import Target
from hyperloss.heads._base import Head, Projection, anchor_of


class Gaussian(Head):
    """Gives a diagonal Gaussian over flat sets, as a `torch.distributions` object.

    Without features it is one distribution, of which `rsample((K,))` gives K sets. With features
    `[K, F]` it has batch shape `[K]`, and `rsample()` gives a set for each row. For a module in
    half precision the samples are float32, so cast them.

    >>> head = hl.heads.Gaussian(hl.Target(nn.Linear(3, 2)))
    >>> posterior = head()
    >>> posterior.rsample((5,)).shape
    torch.Size([5, 8])
    >>> torch.distributions.kl_divergence(posterior, head.prior(1.0)).shape
    torch.Size([])

    Args:
        target: What the sets are for.
        in_features: F, or 0 for no features.
        select: The part of the Target's parameters to give, as for `Target`. To join a sample with
            the sets of another head, pass it to `head.layout.unflatten`.
        spread: The initial standard deviation, relative to each parameter's typical size. The
            initial mean is the target's own parameters.
    """

    def __init__(
        self,
        target: Target,
        in_features: int = 0,
        *,
        select: Selection = None,
        spread: float = 0.02,
    ) -> None:
        super().__init__(target, in_features, select, least=0)
        check_positive("spread", spread)
        self.spread = spread
        self.anchor = anchor_of(Inventory(target.module), self.layout)
        self.projection = Projection(in_features, 2 * self.layout.size, self.anchor.start)

    def forward(self, features: Tensor | None = None) -> Independent:
        """From nothing or `[K, F]` to a distribution with event shape `[P]`."""
        unconditional = features is None and not self.in_features
        features = self.anchor.start.new_empty(0) if unconditional else self._checked(features)
        shift, log_spread = self.projection(features).chunk(2, -1)
        scales = self.anchor.spread()
        # softplus is close to exp for a small spread, and unlike exp it cannot overflow.
        offset = self.spread + math.log(-math.expm1(-self.spread))
        spread = torch.nn.functional.softplus(log_spread.to(scales.dtype) + offset)
        deviation = (scales * spread).clamp(min=torch.finfo(scales.dtype).tiny)
        return Independent(Normal(self.anchor.start + scales * shift, deviation), 1)

    def prior(self, std: float = 1.0, *, around_start: bool = False) -> Independent:
        """A Gaussian with standard deviation `std`, around zero or the head's initial mean."""
        check_positive("std", std)
        start = self.anchor.start
        return Independent(Normal(start if around_start else torch.zeros_like(start), std), 1)
