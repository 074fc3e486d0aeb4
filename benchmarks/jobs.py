"""The whole jobs: each is a module, a loss function and data, written as a user would."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import hessian, vmap

import hyperloss as hl
from benchmarks import models, steps
from benchmarks.models import MLP


def squared_error(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x), y)


def binary_cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.binary_cross_entropy(model(x), y)


def cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def gaussian_likelihood(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    mean, log_std = model(x).unbind(-1)
    return (0.5 * ((y - mean) / log_std.exp()).square() + log_std).mean()


def negative_log_posterior(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    log_likelihood = -0.5 * (((model(x).squeeze(-1) - y) / 0.1) ** 2).sum()
    log_prior = -0.5 * sum((p**2).sum() for p in model.parameters())
    return -(log_likelihood + log_prior)


def poisson(model: nn.Module, points: Tensor, source: Tensor) -> Tensor:
    laplacian = vmap(lambda point: hessian(model)(point)[0].trace())(points)
    return (laplacian - source).square().mean()


def labelled_batches(
    count: int, size: int, inputs: int, classes: int
) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(size, inputs), torch.randint(classes, (size,))) for _ in range(count)]


def _small_call(count: int) -> steps.Step:
    batch = torch.randn(100, 2), torch.rand(100, 1).round()
    return steps.LossAndGradient(models.LogisticRegression(2), count, binary_cross_entropy, batch)


def _policy(count: int) -> steps.Step:
    module = MLP(8, 32, 32, 2, activation=torch.tanh)
    return steps.Inference(module, count, None, [hl.PerSet(torch.randn(count, 8))])


def _sampler(count: int) -> steps.Step:
    module, batch = MLP(1, 16, 16, 1, activation=torch.tanh), (torch.randn(50, 1), torch.randn(50))
    return steps.LossAndGradient(module, count, negative_log_posterior, batch)


def _sweep(count: int) -> steps.Step:
    # Under ReLU, the moments of dead units would decay into denormals, and the times would drift.
    module = MLP(16, 32, 32, 1, activation=torch.tanh)
    x, y = torch.randn(32, 16), torch.randn(10, 32, 1)  # No member can fit all of these targets.
    return steps.Sweep(module, count, squared_error, [(x.clone(), targets) for targets in y])


def _likelihood(count: int) -> steps.Step:
    batch = torch.randn(100, 10), torch.randn(100)
    return steps.LossAndGradient(MLP(10, 64, 2), count, gaussian_likelihood, batch)


def _residual(count: int) -> steps.Step:
    module = models.ResidualMLP(8, 64, 1, blocks=2)
    batch = hl.PerSet(torch.randn(count, 512, 8)), hl.PerSet(torch.randn(count, 512, 1))
    return steps.LargeLossAndGradient(module, count, squared_error, batch)


def _physics(count: int) -> steps.Step:
    batch = torch.rand(256, 2), hl.PerSet(torch.linspace(-1, 1, count))
    return steps.Poisson(MLP(2, 32, 32, 1, activation=torch.tanh), count, poisson, batch)


def _maml(count: int) -> steps.Step:
    x = 10 * torch.rand(2, count, 10, 1) - 5
    y = (0.1 + 4.9 * torch.rand(count, 1, 1)) * torch.sin(x + torch.pi * torch.rand(count, 1, 1))
    return steps.MetaLearning(MLP(1, 48, 48, 1), squared_error, 5, *zip(x, y, strict=True))


def _meta_field(count: int) -> steps.Step:
    x = 2 * torch.rand(2, count, 512, 2) - 1
    y = torch.sin(x @ (3 * torch.randn(count, 2, 1)))
    module = MLP(2, 64, 64, 64, 1, activation=torch.tanh)
    return steps.MetaLearning(module, squared_error, 3, *zip(x, y, strict=True))


def _few_shot(count: int) -> steps.Step:
    batches = [(torch.randn(count, n, 1, 28, 28), torch.randint(5, (count, n))) for n in (5, 25)]
    return steps.MetaLearning(models.Conv4(), cross_entropy, 3, *batches)


def _masks(count: int) -> steps.Step:
    batches = labelled_batches(4, 32, 64, 10)
    return steps.MaskScoring(MLP(64, 32, 32, 10), count, cross_entropy, batches)


def lenet_masks(count: int, density: float = 0.5) -> steps.MaskScoring:
    batches = labelled_batches(4, 128, 784, 10)
    return steps.MaskScoring(MLP(784, 300, 100, 10), count, cross_entropy, batches, density)


def _ensemble(count: int) -> steps.Step:
    batches = labelled_batches(20, 64, 16, 4)
    return steps.EnsembleTraining(MLP(16, 64, 64, 4), count, cross_entropy, batches)


def _one_set(widths: tuple[int, ...], samples: int, has_gradient: bool, count: int) -> steps.Step:
    module = MLP(*widths, activation=torch.tanh)
    x, y = torch.randn(samples, widths[0]), torch.randn(samples, widths[-1])
    if has_gradient:
        return steps.OneSetLossAndGradient(module, count, squared_error, (x, y))
    return steps.OneSetInference(module, count, None, [x])


def _network(
    make_module: Callable[[], nn.Module], shape: tuple[int, ...], count: int
) -> steps.Step:
    module, x = make_module(), torch.randn(shape)
    is_recurrent = isinstance(module, models.Recurrent)
    kind = steps.RecurrentLossAndGradient if is_recurrent else steps.LargeLossAndGradient
    return kind(module, count, squared_error, (x, torch.randn_like(module(x))))


class Job(NamedTuple):
    build: Callable[[int], steps.Step]
    count: int
    description: str
    # It is wider where a ReLU that rounds the other way in one step changes all the later ones.
    tolerance: float = 2e-3


JOBS = {
    "small-call": Job(_small_call, 32, "loss and gradient; logistic regression 2-1, 100 samples"),
    "policy": Job(_policy, 128, "a forward under `no_grad`; tanh MLP 8-32-32-2, one sample a set"),
    "sampler": Job(
        _sampler,
        4,
        "the gradient of a hand-written likelihood and prior; tanh MLP 1-16-16-1, 50 samples",
    ),
    "sweep": Job(
        _sweep,
        8,
        "10 Adam steps of a `Trainer`, with a rate per member; tanh MLP 16-32-32-1, batches of 32",
    ),
    "likelihood": Job(
        _likelihood,
        128,
        "the gradient of a hand-written Gaussian likelihood; MLP 10-64-2, 100 samples",
    ),
    "residual": Job(
        _residual,
        32,
        "loss and gradient; two blocks of width 64 with LayerNorm and GELU, 512 samples a set",
    ),
    "physics": Job(
        _physics, 32, "the gradient of a loss with a Laplacian; tanh MLP 2-32-32-1, 256 points"
    ),
    "maml": Job(
        _maml, 32, "5 exact steps and the meta-gradient; MLP 1-48-48-1, 10 samples a task", 1e-2
    ),
    "meta-field": Job(
        _meta_field,
        16,
        "3 exact steps and the meta-gradient; tanh MLP 2-64-64-64-1, 512 points a task",
    ),
    "few-shot": Job(
        _few_shot,
        8,
        "3 exact steps and the meta-gradient; 4 convolutions with BatchNorm, 30 images a task",
        5e-2,
    ),
    "masks": Job(
        _masks, 256, "`score_masks` by 3 exact steps; MLP 64-32-32-10, batches of 32", 1e-2
    ),
    "lenet-masks": Job(
        lenet_masks, 16, "`score_masks` by 3 exact steps; LeNet-300-100, batches of 128", 5e-2
    ),
    "ensemble": Job(
        _ensemble,
        64,
        "`unroll` of 20 Adam steps under `no_grad`; MLP 16-64-64-4, batches of 64",
        1e-2,
    ),
    "one-tiny-forward": Job(
        partial(_one_set, (8, 32, 32, 1), 64, False),
        1,
        "a forward under `no_grad`; tanh MLP 8-32-32-1, 64 samples",
    ),
    "one-tiny-gradient": Job(
        partial(_one_set, (8, 32, 32, 1), 64, True),
        1,
        "loss and gradient; tanh MLP 8-32-32-1, 64 samples",
    ),
    "one-regression-forward": Job(
        partial(_one_set, (2, 1), 256, False),
        1,
        "a forward under `no_grad`; linear regression 2-1, 256 samples",
    ),
    "one-regression-gradient": Job(
        partial(_one_set, (2, 1), 256, True),
        1,
        "loss and gradient; linear regression 2-1, 256 samples",
    ),
}
# Loss and gradient of larger networks. These are timed beside the hand-written versions only.
NETWORKS = {
    "cnn": Job(
        partial(_network, models.cnn, (32, 3, 32, 32)),
        16,
        "three convolutions with GroupNorm",
        1e-2,
    ),
    "resnet": Job(
        partial(_network, models.resnet, (24, 3, 32, 32)), 8, "a ResNet of three blocks", 1e-2
    ),
    "transformer": Job(
        partial(_network, models.transformer, (16, 32, 32)),
        32,
        "a transformer of two layers and width 32",
        1e-2,
    ),
    "lstm": Job(
        partial(_network, models.Recurrent, (16, 20, 8)),
        64,
        "an LSTM of width 32 over 20 steps",
        1e-2,
    ),
}
ALL = JOBS | NETWORKS


def make(name: str, device: str, scale: int = 1) -> steps.Step:
    """The job at `scale` times its K."""
    torch.manual_seed(0)
    with torch.device(device):
        return ALL[name].build(scale * ALL[name].count)
