"""The result of `score_masks`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hyperloss._core.forking import cached_property
from hyperloss._core.masks import Mask


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """What `score_masks` found for K candidates.

    Attributes:
        losses: `[K]`, each candidate's final loss, after its steps.
        gradients: name -> `[K, ...]`, the signed derivative of that loss with respect to the mask.
            None with `gradients=False`.
    """

    losses: Tensor
    gradients: Mask | None

    @cached_property
    def saliency(self) -> Mask | None:
        """The absolute value of `gradients`."""
        if self.gradients is None:
            return None
        return {name: gradient.abs() for name, gradient in self.gradients.items()}

    @cached_property
    def diverged(self) -> Tensor:
        """`[K]`, True where the loss or any of the gradients is not finite."""
        finite = self.losses.isfinite()
        for gradient in (self.gradients or {}).values():
            if not gradient.sum().isfinite():  # This is much faster than the exact test.
                finite &= gradient.isfinite().reshape(len(finite), -1).all(1).to(finite.device)
        return ~finite

    @property
    def ranking(self) -> Tensor:
        """The candidates' indices from best to worst, with those that diverged last."""
        return self.losses.masked_fill(self.diverged, torch.inf).argsort(stable=True)

    @property
    def best(self) -> int:
        """The index of the lowest loss among the candidates that did not diverge."""
        if self.diverged.all():
            raise ValueError("Every candidate diverged, so none is best. Lower the learning rate.")
        return int(self.ranking[0])

    def __repr__(self) -> str:
        count, diverged = len(self.losses), int(self.diverged.sum())
        best = "" if diverged == count else f", best={self.best} at {self.losses[self.best]:.4g}"
        return f"Scores({count} candidates{best}, {diverged} diverged)"
