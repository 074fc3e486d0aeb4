"""Jobs from published uses of ensembles, hypernetworks and meta-learning, at a small size."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Dirichlet, MixtureSameFamily, Normal, kl_divergence

import hyperloss as hl
from benchmarks import jobs, steps
from benchmarks.kinds import stacked
from benchmarks.measure import Comparison
from benchmarks.models import MLP


def _embedding(*widths: int) -> nn.Module:
    """For a loss that ignores a shift of the outputs, and so gives a last bias no gradient."""
    module = MLP(*widths)
    module.output.bias = None
    return module


def _evidential_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    alpha, labels = F.softplus(model(x)) + 1, F.one_hot(y, 10)
    risk = (labels * (alpha.sum(1, keepdim=True).digamma() - alpha.digamma())).sum(1)
    wrong = Dirichlet(labels + (1 - labels) * alpha, validate_args=False)
    return (risk + 0.1 * kl_divergence(wrong, Dirichlet(torch.ones_like(y[0] + alpha[0])))).mean()


def evidential() -> Comparison:
    [batch] = jobs.labelled_batches(1, 128, 16, 10)
    return stacked(partial(MLP, 16, 64, 10), 32, _evidential_loss, *batch)


def _rendering_loss(field: nn.Module, points: Tensor, pixels: Tensor) -> Tensor:
    angles = (points[..., None] * 2.0 ** torch.arange(4)).flatten(-2)
    values = field(torch.cat([angles.sin(), angles.cos()], -1))
    opacity = 1 - torch.exp(-0.1 * F.softplus(values[..., 3]))
    passed = torch.cumprod(F.pad(1 - opacity[:, :-1], (1, 0), value=1.0), 1)
    return F.mse_loss(((opacity * passed)[..., None] * values[..., :3].sigmoid()).sum(1), pixels)


def radiance_fields() -> Comparison:
    batch = hl.PerSet(torch.randn(16, 64, 32, 3)), hl.PerSet(torch.rand(16, 64, 3))
    return stacked(partial(MLP, 24, 64, 64, 4), 16, _rendering_loss, *batch)


def _quantile_loss(critic: nn.Module, x: Tensor, returns: Tensor) -> Tensor:
    errors = returns[:, None] - critic(x).sort(1).values[..., None]
    levels = (torch.arange(25) + 0.5) / 25
    huber = torch.where(errors.abs() > 1, errors.abs() - 0.5, 0.5 * errors**2)
    return ((levels[:, None] - (errors < 0).float()).abs() * huber).mean()


def quantile_critics() -> Comparison:
    batch = torch.randn(256, 23), torch.randn(256, 16)
    return stacked(partial(MLP, 23, 128, 128, 25), 10, _quantile_loss, *batch)


class TopKAutoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x: Tensor) -> Tensor:
        values, places = (codes := self.encoder(x)).topk(8)
        return self.decoder(torch.zeros_like(codes).scatter(1, places, values))


def sparse_autoencoders() -> Comparison:
    return stacked(TopKAutoencoder, 16, jobs.squared_error, *[torch.randn(256, 32)] * 2)


def _mixture_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits, means, spreads = model(x).chunk(3, 1)
    parts = Categorical(logits=logits, validate_args=False), Normal(means, spreads.exp(), False)
    return -MixtureSameFamily(*parts, validate_args=False).log_prob(y).mean()


def mixture_densities() -> Comparison:
    batch = torch.randn(256, 8), torch.randn(256)
    return stacked(partial(MLP, 8, 64, 15), 32, _mixture_loss, *batch)


def _cox_loss(model: nn.Module, x: Tensor, times: Tensor, died: Tensor) -> Tensor:
    order = times.argsort(descending=True)
    risks = model(x)[order, 0]
    return (risks.logcumsumexp(0) - risks)[died[order]].mean()


def survival() -> Comparison:
    batch = torch.randn(512, 20), torch.rand(512), torch.rand(512) < 0.6
    return stacked(partial(_embedding, 20, 32, 32, 1), 32, _cox_loss, *batch)


def _voxel_network() -> nn.Module:
    layers = nn.Conv3d(1, 16, 3, 2), nn.LeakyReLU(), nn.Conv3d(16, 16, 3), nn.LeakyReLU()
    return nn.Sequential(*layers, nn.MaxPool3d(2), nn.Flatten(), nn.Linear(128, 10))


def voxels() -> Comparison:
    batch = torch.randn(16, 1, 16, 16, 16), torch.randint(10, (16,))
    return stacked(_voxel_network, 8, jobs.cross_entropy, *batch)


def _prototype_loss(model: nn.Module, points: Tensor) -> Tensor:
    """Of `[ways, shots + queries, features]` points, with five shots."""
    embedded = model(points)
    distances = torch.cdist(embedded[:, 5:].flatten(0, 1), embedded[:, :5].mean(1))
    return F.cross_entropy(-distances, torch.arange(5).repeat_interleave(points.shape[1] - 5))


def prototypes() -> Comparison:
    support, query = torch.randn(2, 16, 5, 15, 32)
    return steps.MetaLearning(
        _embedding(32, 64, 32), _prototype_loss, 3, [support], [query]
    ).comparison()


def _marginal_likelihood(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    features = model(x)
    kernel = (features[:, None] - features).square().sum(-1).neg().exp() + 0.1 * torch.eye(len(x))
    root = torch.linalg.cholesky(kernel)
    whitened = torch.linalg.solve_triangular(root, y, upper=False)
    return whitened.square().sum() / 2 + root.diagonal().log().sum()


def deep_kernels() -> Comparison:
    batch = hl.PerSet(torch.randn(32, 20, 4)), hl.PerSet(torch.randn(32, 20, 1))
    return stacked(partial(_embedding, 4, 40, 40, 8), 32, _marginal_likelihood, *batch)


class FourierOperator(nn.Module):
    def __init__(self, width: int = 16, modes: int = 12) -> None:
        super().__init__()
        self.lift, self.mix, self.drop = nn.Linear(1, width), nn.Linear(width, width), MLP(width, 1)
        self.modes = nn.Parameter(torch.randn(modes, width, width, 2) / width)

    def forward(self, x: Tensor) -> Tensor:
        low = torch.fft.rfft(hidden := self.lift(x), dim=1)[:, : len(self.modes)]
        mixed = torch.einsum("bmi,mio->bmo", low, torch.view_as_complex(self.modes))
        return self.drop(F.gelu(torch.fft.irfft(mixed, x.shape[1], dim=1) + self.mix(hidden)))


def fourier_operators() -> Comparison:
    return stacked(FourierOperator, 8, jobs.squared_error, *torch.randn(2, 16, 128, 1))
