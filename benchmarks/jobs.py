"""Whole jobs, beside the fastest of several hand-written versions."""

import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import hessian, vmap

import hyperloss as hl
from benchmarks import measure, models, steps


def gaussian_likelihood(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    mean, log_std = model(x).unbind(-1)
    return (0.5 * ((y - mean) / log_std.exp()).square() + log_std).mean()


def poisson(model: nn.Module, points: Tensor, source: Tensor) -> Tensor:
    laplacian = vmap(lambda point: hessian(model)(point)[0].trace())(points)
    return (laplacian - source).square().mean()


def _small_call(count: int) -> steps.Step:
    module = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
    batch = torch.randn(100, 2), torch.rand(100, 1).round()
    return steps.LossAndGradient(module, count, hl.supervised(F.binary_cross_entropy), batch)


def _policy(count: int) -> steps.Step:
    module = models.mlp(8, 32, 32, 2, activation=nn.Tanh)
    return steps.Inference(module, count, None, [hl.PerSet(torch.randn(count, 8))])


def _likelihood(count: int) -> steps.Step:
    batch = torch.randn(100, 10), torch.randn(100)
    return steps.LossAndGradient(models.mlp(10, 64, 2), count, gaussian_likelihood, batch)


def _residual(count: int) -> steps.Step:
    module = models.residual_mlp(8, 64, 1, blocks=2)
    batch = hl.PerSet(torch.randn(count, 512, 8)), hl.PerSet(torch.randn(count, 512, 1))
    return steps.LargeLossAndGradient(module, count, hl.supervised(F.mse_loss), batch)


def _physics(count: int) -> steps.Step:
    batch = torch.rand(256, 2), hl.PerSet(torch.linspace(-1, 1, count))
    return steps.Poisson(models.mlp(2, 32, 32, 1, activation=nn.Tanh), count, poisson, batch)


def _maml(count: int) -> steps.Step:
    x = 10 * torch.rand(2, count, 10, 1) - 5
    y = (0.1 + 4.9 * torch.rand(count, 1, 1)) * torch.sin(x + torch.pi * torch.rand(count, 1, 1))
    return steps.MetaLearning(models.mlp(1, 48, 48, 1), 5, *zip(x, y, strict=True))


def _meta_field(count: int) -> steps.Step:
    x = 2 * torch.rand(2, count, 512, 2) - 1
    y = torch.sin(x @ (3 * torch.randn(count, 2, 1)))
    module = models.mlp(2, 64, 64, 64, 1, activation=nn.Tanh)
    return steps.MetaLearning(module, 3, *zip(x, y, strict=True))


def _few_shot(count: int) -> steps.Step:
    batches = [(torch.randn(count, n, 1, 28, 28), torch.randint(5, (count, n))) for n in (5, 25)]
    return steps.MetaLearning(models.conv4(), 3, *batches, criterion=F.cross_entropy)


def _masks(count: int) -> steps.Step:
    batches = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(4)]
    return steps.MaskScoring(models.mlp(64, 32, 32, 10), count, batches)


def _ensemble(count: int) -> steps.Step:
    batches = [(torch.randn(64, 16), torch.randint(4, (64,))) for _ in range(20)]
    return steps.EnsembleTraining(models.mlp(16, 64, 64, 4), count, batches)


# With each job, its K.
JOBS: dict[str, tuple[Callable[[int], steps.Step], int]] = {
    "small-call": (_small_call, 32),
    "policy": (_policy, 128),
    "likelihood": (_likelihood, 128),
    "residual": (_residual, 32),
    "physics": (_physics, 32),
    "maml": (_maml, 32),
    "meta-field": (_meta_field, 16),
    "few-shot": (_few_shot, 8),
    "masks": (_masks, 256),
    "ensemble": (_ensemble, 64),
}
# A ReLU that rounds the other way in one step changes all the later ones.
TOLERANCES = dict.fromkeys(JOBS, 2e-3) | {"maml": 1e-2, "masks": 1e-2, "ensemble": 1e-2}
TOLERANCES["few-shot"] = 5e-2


def make(name: str, device: str, scale: int = 1) -> steps.Step:
    torch.manual_seed(0)
    with torch.device(device):
        build, count = JOBS[name]
        return build(scale * count)


def speed(names: list[str], device: str, seconds: float, peers: bool) -> dict[str, measure.Result]:
    results, executors, versions, shares, growths = {}, {}, {}, {}, {}
    for name in names:
        step = make(name, device)
        vmapped = step.vmapped()
        versions[name] = measure.fastest(vmapped, device, seconds / 5, TOLERANCES[name])
        contenders = step.looped() | {"vmap": vmapped[versions[name]]}
        if peers:
            torch.compiler.reset()
            contenders |= measure.working({"compiled vmap": step.compiled()})
        if peers and find_spec("jax"):
            from benchmarks import jobs_in_jax

            contenders |= measure.working(jobs_in_jax.contenders(name, step))
        target = hl.Target(step.module)
        contenders["hyperloss"] = partial(step.hyperloss, target)
        results[name] = measure.compare(contenders, device, seconds, TOLERANCES[name])
        executors[name] = _executor(step.explain(target))
        shares[name] = measure.share(measure.flops(contenders["vmap"]), results[name], device)
        tenfold = make(name, device, 10)
        growths[name] = measure.growth(
            contenders["hyperloss"], partial(tenfold.hyperloss, hl.Target(tenfold.module)), device
        )
    columns = {"share_of_matmul_rate": shares, "time_at_10_K": growths}
    measure.print_results(
        "Whole jobs", results, **columns, executor=executors, fastest_vmap=versions
    )
    return results


def replay(names: list[str], device: str, seconds: float) -> None:
    def row(name: str) -> list[object]:
        step = make(name, device)
        by_hand = step.vmapped()
        contenders = {"plain": by_hand[measure.fastest(by_hand, device, 0, TOLERANCES[name])]}
        for backend in ("vmap", "replay"):
            contenders[backend] = partial(step.hyperloss, hl.Target(step.module, backend=backend))
        measure.check_equal(contenders, TOLERANCES[name])
        ms = measure.times(contenders, device, seconds)
        return [name, *(f"{ms[other] / ms['replay']:.2f}x" for other in ("plain", "vmap"))]

    header = ["job", "over plain", 'over `backend="vmap"`']
    measure.print_table("The replay", header, map(row, names))


def _executor(explanation: str) -> str:
    """The first few words of the `runs:` line."""
    found = re.search(r"runs:\s*([^,;:(\n]+)", explanation)
    return " ".join(found[1].split()[:7]) if found else "-"
