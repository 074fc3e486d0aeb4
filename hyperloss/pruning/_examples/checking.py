"""Whether scores predict what retraining really does, and whether training is smooth."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.errors import listing
from hyperloss._core.numerics import at_least_float32
from hyperloss._distributed.ranks import Ranks
from hyperloss._training.hyperparameters import Optimizers, each_of
from hyperloss.optim import Adam, RMSprop
from hyperloss.pruning._examples.training import Training

_DROPPED_NEAR_ALL = 0.01  # The share that subsets drop, for scores at all the data.
_STRIDE = 0.1  # Of the way from one subset to another, between the runs that test smoothness.
# If the scores predict badly, even slight roughness is the likely cause.
_PREDICTIVE, _SMOOTH, _VERY_SMOOTH = 0.85, 0.9, 0.99
_STEPS_AT_ONCE = 16  # Between updates of the progress bar.
_LARGER_EPS_ROOT = "Use Adam or AdamW with a larger `eps_root`. Try 1e-6, and then 1e-4."
# Functions whose derivative jumps.
_KINKS = frozenset(
    "relu relu6 leaky_relu prelu rrelu threshold hardtanh hardswish hardsigmoid selu clamp clip "  # noqa: SIM905
    "abs l1_loss max amax maximum max_pool1d max_pool2d max_pool3d adaptive_max_pool1d "
    "adaptive_max_pool2d adaptive_max_pool3d".split()
)


@dataclass(frozen=True, eq=False, repr=False)
class ExampleCheck:
    """How well the scores of `score_examples` predict retraining on S subsets that they never saw.

    Attributes:
        subsets: `[S, N]`, True for the rows that each subset keeps.
        predicted: `[Q, S]`, the sum of each query's scores over each subset.
        measured: `[Q, S]`, each query's measure after training on each subset.
        smoothness: From -1 to 1. Three runs have weights for the examples that lie on a line. This
            is how far the two differences between their parameters agree in sign.
        advice: What to change. It is empty if training is smooth and the scores predict well.
    """

    subsets: Tensor
    predicted: Tensor
    measured: Tensor
    smoothness: float
    advice: list[str]

    @property
    def correlations(self) -> Tensor:
        """`[Q]`, Spearman's rank correlation between `predicted` and `measured`."""
        return rank_correlations(self.predicted, self.measured)

    @property
    def correlation(self) -> float:
        """The mean of `correlations`, which is known as the linear datamodeling score."""
        return float(self.correlations.mean())

    def __repr__(self) -> str:
        found = (
            f"Rank correlation with retraining on {len(self.subsets)} subsets: "
            f"{self.correlation:.2f}. Smoothness: {self.smoothness:.2f}."
        )
        return "\n- ".join([found, *self.advice])


def rank_correlations(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis. Ties share their mean rank, and a constant row gives 0."""

    def centred_ranks(x: Tensor) -> Tensor:
        ordered, x = x.sort().values.contiguous(), x.contiguous()
        twice = torch.searchsorted(ordered, x) + torch.searchsorted(ordered, x, right=True)
        return (twice - x.shape[-1]).float()

    return torch.cosine_similarity(centred_ranks(a), centred_ranks(b), -1)


def random_subsets(count: int, keep: float, size: int) -> Tensor:
    """`[count, size]`. All keep the same number of rows, and drop at least one."""
    dropped = max(round((1 - keep or _DROPPED_NEAR_ALL) * size), 1)
    return torch.stack([torch.randperm(size, device="cpu") >= dropped for _ in range(count)])


@torch.no_grad()
def check_scores(
    training: Training, scores: Tensor, subsets: Tensor, ranks: Ranks, bar: Any
) -> ExampleCheck:
    """It advances `bar` by one."""
    first, second = subsets[:2].float()
    line = torch.stack([first.lerp(second, i * _STRIDE) for i in range(3)])
    local = subsets[ranks.rows(len(subsets))]
    count, steps = len(local) + len(line), len(training.order)
    measured, parameters = [], list[list[Tensor]]()
    for tile in training.tiles(range(count), range(0), None):
        own, point = tile.candidates, training.start(len(tile.candidates))
        weights = torch.stack([line[k] if k < 3 else local[k - 3].float() for k in own])
        for step in range(0, steps, _STEPS_AT_ONCE):
            some = range(steps)[step : step + _STEPS_AT_ONCE]
            point = training.train(point, weights, some)[0]
            bar.update(len(own) * len(some) / (count * steps))
        measured.append(torch.stack([training.measured(point, q) for q in range(len(scores))], 1))
        trained = point.run.state.weights.values()
        parameters += [[w[k - own.start].clone() for w in trained] for k in own if k < 3]
    values = ranks.gather({"measures": torch.cat(measured)[3:]}, len(subsets))["measures"].T
    predicted = torch.stack([scores @ subset.to(scores) for subset in subsets], 1)
    smoothness, correlation = _smoothness(*parameters), rank_correlations(predicted, values).mean()
    needed, advice = _SMOOTH if correlation >= _PREDICTIVE else _VERY_SMOOTH, list[str]()
    if not smoothness >= needed:
        advice += _ways_to_smooth(training)
    elif correlation < _PREDICTIVE:
        advice.append(
            "Training is smooth, but the measure is far from linear over these subsets. Use more "
            "`masks`, or a measure that does not saturate, such as a margin in place of a loss."
        )
        advice += [_LARGER_EPS_ROOT] * _divides_by_gradients(training.optimizer)
    return ExampleCheck(subsets, predicted, values, smoothness, advice)


def _smoothness(*runs: list[Tensor]) -> float:
    """The empirical metasmoothness of Engstrom et al. 2025, arXiv:2503.13751."""
    agreement = total = 0.0
    for tensors in zip(*runs, strict=True):
        a, b, c = (
            torch.view_as_real(t) if t.is_complex() else at_least_float32(t) for t in tensors
        )
        agreement += float(((b - a).sign() * (c - b).sign() * (c - a).abs()).sum())
        total += float((c - a).abs().sum())
    return agreement / total if total else 1.0


def _divides_by_gradients(optimizer: Optimizers) -> bool:
    return any(isinstance(each, Adam | RMSprop) for each in each_of(optimizer))


def _ways_to_smooth(training: Training) -> Iterator[str]:
    functions = training.trial.functions
    if kinks := sorted(functions & _KINKS):
        yield (
            f"The loss calls {listing(kinks)}, whose derivative jumps. Use a smooth activation "
            "such as GELU or SiLU, and average pooling."
        )
    if _divides_by_gradients(training.optimizer):
        yield _LARGER_EPS_ROOT
    if any("dropout" in name for name in functions):
        yield "Turn dropout off, or lower its rate."
    if torch.finfo(training.like.dtype).bits < 32 or torch.is_autocast_enabled(
        training.like.device.type
    ):
        yield "Train in float32, since rounding to 16 bits hides small changes."
    size = max(map(len, training.order))
    yield f"Use batches of more than {size} rows, or a lower learning rate that decays to zero."
