"""What every method of finding a mask works on, and the loop of rounds that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.masks import Mask
from hyperloss._core.numerics import at_least_float32
from hyperloss._distributed.ranks import Ranks
from hyperloss._training.batches import Stream
from hyperloss._training.hyperparameters import Optimizers, for_rows
from hyperloss.pruning._checkpoint import Checkpoint, State
from hyperloss.pruning._patterns import Pattern, check_ranked
from hyperloss.pruning._scorer import Scorer
from hyperloss.pruning._sparsities import Sparsity, on_the_way


@dataclass(frozen=True)
class Problem:
    """The arguments of `find_mask`, checked, and with the method's defaults filled in."""

    scorer: Scorer
    stream: Stream
    pattern: Pattern
    allowed: Mask  # For each weight to prune, the entries that are not pruned already.
    sparsities: Sequence[Sparsity]
    optimizer: Optimizers
    steps: int  # The number of training steps in each meta-gradient.
    rounds: int
    effort: float
    cycles: int
    population: int
    trial_steps: int
    ranks: Ranks

    def choose(self, scores: Mask, eligible: Mask, sparsities: Sequence[Sparsity]) -> Mask:
        """For each row of `scores`, the mask of the highest ones among the `eligible` entries."""
        scores = {name: torch.where(eligible[name], scores[name], -torch.inf) for name in eligible}
        chosen = [
            self.pattern.choose({name: score[k] for name, score in scores.items()}, sparsity)
            for k, sparsity in enumerate(sparsities)
        ]
        return {n: torch.stack([mask[n] for mask in chosen]) & eligible[n] for n in eligible}


class Method:
    """Takes one mask for each sparsity from dense to sparse, in rounds.

    Each rank holds its own rows of the `count` masks, and of all else that leads with their axis.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rounds = problem.rounds
        self.count = len(problem.sparsities)
        rows = len(self.goals)
        self.masks = {n: kept.expand(rows, *kept.shape) for n, kept in problem.allowed.items()}

    def advance(self, done: int) -> None:
        """Run round number `done`, from 1."""
        raise NotImplementedError

    def state(self, done: int) -> State:
        return State(done, {"masks": self.masks}, {})

    def load(self, state: State) -> int:
        """Go on from a saved state, and give the number of rounds that are done."""
        self.masks = state.candidates["masks"]
        return state.done

    def result(self) -> Mask:
        """The masks, as name -> `[len(sparsities), ...]`, on every rank."""
        return self.problem.ranks.gather(self.masks, self.count)

    @property
    def rows(self) -> slice:
        return self.problem.ranks.rows(self.count)

    @property
    def goals(self) -> list[Sparsity]:
        """The final sparsity of each of this rank's rows."""
        sparsities = self.problem.sparsities
        return [sparsities[k * len(sparsities) // self.count] for k in range(self.count)[self.rows]]

    @property
    def optimizer(self) -> Optimizers:
        """The user's optimiser, with only the hyper-parameters of this rank's rows."""
        total = len(self.problem.sparsities) * self.problem.population
        rows = [k * total // self.count for k in range(self.count)[self.rows]]
        return for_rows(self.problem.optimizer, rows, total)

    def prune(self, scores: Mask, progress: float, regrow: bool = False) -> Mask:
        """The masks of the highest `scores`, that far along the way to their goals."""
        check_finite(scores)
        eligible = self.problem.allowed if regrow else self.masks
        ranked = _with_zeros_ordered(scores, self.problem.scorer.weights, eligible)
        masks = self.problem.choose(ranked, eligible, [on_the_way(s, progress) for s in self.goals])
        self._check_signal(scores, masks)
        return masks

    def _check_signal(self, scores: Mask, masks: Mask) -> None:
        """Pruning may cut off a layer, which then rightly scores zero. It may not cut off all."""
        allowed = self.problem.allowed
        for row in range(len(self.goals)):
            own, kept = ({name: table[name][row] for name in allowed} for table in (scores, masks))
            for name, score in own.items():
                if self.masks[name][row].equal(allowed[name]):  # It has lost nothing so far.
                    check_ranked(repr(name), score, allowed[name], kept[name])
            if not any(score.any() for score in own.values()) and any(
                (self.masks[name][row] & ~kept[name]).any() for name in allowed
            ):
                raise ValueError(
                    "Every weight scored zero, so nothing says which to keep. No signal gets "
                    "through the network that pruning has left. Try a lower sparsity, more rounds, "
                    "larger batches or another method."
                )


def solve(method: Method, checkpoint: Checkpoint | None, bar: Any) -> Mask:
    done = 0
    if checkpoint and (saved := checkpoint.resume(method.problem.scorer.inventory.tensors)):
        done = method.load(saved)
    bar.update(done)
    for number in range(done + 1, method.rounds + 1):
        method.advance(number)
        if checkpoint:
            checkpoint.save(method.state(number), method.count)
        bar.update()
    return method.result()


def check_finite(scores: dict[str, Tensor]) -> None:
    for name, score in scores.items():
        if not score.sum().isfinite() and not score.isfinite().all():
            raise ValueError(
                f"The scores of {name!r} are not finite. Check the loss and the data for NaN; "
                "if the method takes steps, pass an `optimizer` with a lower learning rate."
            )


def _with_zeros_ordered(scores: Mask, weights: Mask, eligible: Mask) -> Mask:
    """Among scores of zero, such as those of a unit that saw no data, the larger weight wins."""
    ordered = {}
    for name in eligible:
        score = ordered[name] = scores[name]
        if score.is_floating_point() and (zeros := (score == 0) & eligible[name]).any():
            score = at_least_float32(score)
            size = weights[name].abs().to(score.dtype)
            ordered[name] = score.where(~zeros, size * torch.finfo(score.dtype).tiny ** 0.9)
    return ordered
