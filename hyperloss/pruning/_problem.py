"""What every method of finding a mask works on, and the pruning loop that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.errors import warn
from hyperloss._core.masks import Mask
from hyperloss._distributed.ranks import Ranks
from hyperloss._training.batches import Stream
from hyperloss.optim import Optimizer
from hyperloss.pruning._checkpoint import Checkpoint, State
from hyperloss.pruning._patterns import Pattern
from hyperloss.pruning._scorer import Scorer


@dataclass(frozen=True)
class Problem:
    scorer: Scorer
    stream: Stream
    pattern: Pattern
    allowed: Mask  # For each weight to prune, the entries that are not pruned already.
    optimizer: Optimizer
    steps: int  # The number of training steps in each meta-gradient.
    rounds: int
    bar: Any
    ranks: Ranks
    checkpoint: Checkpoint | None

    def prune(self, sparsities: Sequence[float], method: "Method") -> Mask:
        """Take K masks from dense to their sparsities, along density ** (round / rounds).

        Each rank holds its own rows of the masks throughout, and returns those.
        """
        count = len(sparsities)
        local_sparsities = sparsities[self.ranks.rows(count)]
        masks = {
            name: kept.expand(len(local_sparsities), *kept.shape)
            for name, kept in self.allowed.items()
        }
        state = State(0, {"masks": masks, **method.candidates}, method.common)
        if self.checkpoint:
            state = self.checkpoint.resume(state, count, self.scorer.inventory.tensors)
        method.candidates, method.common = state.candidates, state.common
        masks = method.candidates.pop("masks")
        self.bar.update(state.done)

        for done in range(state.done + 1, self.rounds + 1):
            scores = method.score(masks)
            _check_finite(scores)
            if done == self.rounds:
                _check_signal(scores)
            eligible = self.allowed if method.regrow else masks
            scores = {name: scores[name].masked_fill(~eligible[name], -torch.inf) for name in masks}
            chosen = [
                self.pattern.choose(
                    {name: score[k] for name, score in scores.items()},
                    final if done == self.rounds else 1 - (1 - final) ** (done / self.rounds),
                )
                for k, final in enumerate(local_sparsities)
            ]
            masks = {n: torch.stack([mask[n] for mask in chosen]) & self.allowed[n] for n in masks}
            masks = method.after_round(done, masks)
            if self.checkpoint:
                state = State(done, {"masks": masks, **method.candidates}, method.common)
                self.checkpoint.save(state, count)
            self.bar.update()
        return masks


class Method:
    """How weights are scored in each round. `regrow` says whether a pruned one may return."""

    def __init__(self, regrow: bool) -> None:
        self.regrow = regrow
        # What a method carries from round to round, as in `State`.
        self.candidates: dict[str, Mask] = {}
        self.common: dict[str, Tensor] = {}

    def score(self, masks: Mask) -> Mask:
        """The weights' `[rows, ...]` scores under the current masks. Higher means keep."""
        raise NotImplementedError

    def after_round(self, done: int, masks: Mask) -> Mask:
        return masks


def _check_finite(scores: Mask) -> None:
    for name, score in scores.items():
        if not score.sum().isfinite() and not score.isfinite().all():
            raise ValueError(
                f"The scores of {name!r} are not finite. Check the loss and the data for NaN; "
                "if the method takes steps, pass an `optimizer` with a lower learning rate."
            )


def _check_signal(scores: Mask) -> None:
    has_signal = torch.stack([score.flatten(1).any(1).cpu() for score in scores.values()]).any(0)
    if not has_signal.all():
        warn(
            "Every weight scored zero in the last round, so the mask is arbitrary. No signal gets "
            "through the network: pruning has cut it, or the loss does not depend on the weights. "
            "Try a lower sparsity, larger batches or another method.",
            RuntimeWarning,
        )
