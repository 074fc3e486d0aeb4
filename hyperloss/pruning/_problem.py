"""What every method of finding a mask works on, and the pruning loop that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hyperloss._batches import Stream
from hyperloss._errors import warn
from hyperloss._masks import Mask
from hyperloss.optim import Optimizer
from hyperloss.pruning._patterns import Pattern
from hyperloss.pruning._scoring import Scorer


@dataclass(frozen=True)
class Problem:
    scorer: Scorer
    stream: Stream
    pattern: Pattern
    allowed: Mask  # For each weight to prune, the entries that are not pruned already.
    optimizer: Optimizer
    steps: int  # Of each meta-gradient.
    rounds: int
    bar: Any

    def prune(
        self,
        sparsities: Sequence[float],
        score: Callable[[Mask], Mask],
        regrow: bool,
        after_round: Callable[[int, Mask], Mask] = lambda _, masks: masks,
    ) -> Mask:
        """Take K masks from dense to their sparsities, along density ** (round / rounds).

        Args:
            sparsities: K of them.
            score: Gives the weights' `[K, ...]` scores under the current masks.
            regrow: Whether a pruned weight may return.
            after_round: May replace the masks, given the number of rounds done.
        """
        masks = {n: kept.expand(len(sparsities), *kept.shape) for n, kept in self.allowed.items()}
        for done in range(1, self.rounds + 1):
            scores = score(masks)
            _check_finite(scores)
            if done == self.rounds:
                _check_signal(scores)
            eligible = self.allowed if regrow else masks
            scores = {name: scores[name].masked_fill(~eligible[name], -torch.inf) for name in masks}
            chosen = [
                self.pattern.choose(
                    {name: score[k] for name, score in scores.items()},
                    final if done == self.rounds else 1 - (1 - final) ** (done / self.rounds),
                )
                for k, final in enumerate(sparsities)
            ]
            masks = {n: torch.stack([mask[n] for mask in chosen]) & self.allowed[n] for n in masks}
            masks = after_round(done, masks)
            self.bar.update()
        return masks


def _check_finite(scores: Mask) -> None:
    for name, score in scores.items():
        if not score.sum().isfinite() and not score.isfinite().all():
            raise ValueError(
                f"The scores of {name!r} are not finite. Check the loss and the data for NaN; "
                "if the method takes steps, pass an `optimizer` with a lower learning rate."
            )


def _check_signal(scores: Mask) -> None:
    alive = torch.stack([score.flatten(1).any(1).cpu() for score in scores.values()]).any(0)
    if not alive.all():
        warn(
            "Every weight scored zero in the last round, so the mask is arbitrary. No signal gets "
            "through the network: pruning has cut it, or the loss does not depend on the weights. "
            "Try a lower sparsity, larger batches or another method.",
            RuntimeWarning,
        )
