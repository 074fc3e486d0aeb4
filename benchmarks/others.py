"""Comparisons with code by hand alone: kinds of job, published uses and options."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import hyperloss as hl
from benchmarks import applications, heads, jobs, kinds, measure, steps
from benchmarks.measure import Comparison
from benchmarks.models import MLP


def _mean_times(comparison: Comparison, device: str, _: float) -> dict[str, float]:
    """Mean milliseconds over 64 calls. A median would hide a cost that only some calls pay."""
    contenders = comparison.plain | {"hyperloss": comparison.ours}
    for _ in range(measure.WARM_UP_CALLS):
        measure.check_equal(contenders)
    ms = dict.fromkeys(contenders, 0.0)
    for _ in range(64):
        for name, run in contenders.items():
            ms[name] += 1e3 * measure.time_once(run, device) / 64
    return ms


def _memory_limit() -> Comparison:
    batch = torch.randn(2048, 2), torch.randn(2048, 1)
    step = steps.LossAndGradient(MLP(2, 64, 64, 64, 1), 64, jobs.squared_error, batch)
    return step.comparison(backend="vmap", memory_limit="32MB")


def _snapshots() -> Comparison:
    batches = jobs.labelled_batches(100, 64, 256, 10)
    target = hl.Target(MLP(256, 128, 10, activation=torch.tanh))
    sets, rates = hl.repeat(target, 4), torch.full((4,), 1e-3, requires_grad=True)

    def meta_gradient(**options: int) -> list[Tensor]:
        optimizer = hl.optim.Adam(rates)
        trained = hl.unroll(target, sets, jobs.cross_entropy, batches, optimizer, **options)
        losses = target.loss(trained, jobs.cross_entropy, *batches[0])
        return [losses, *torch.autograd.grad(losses.sum(), rates)]

    explain = partial(target.explain, sets, jobs.cross_entropy, *batches[0])
    plain = {"hyperloss without snapshots": meta_gradient}
    return Comparison(plain, partial(meta_gradient, snapshots=8), explain)


def _low_rank() -> Comparison:
    layer, x = nn.Linear(768, 3072).requires_grad_(False), torch.randn(16, 32, 768)
    factors = [torch.randn(16, *shape, requires_grad=True) for shape in ((3072, 8), (8, 768))]
    target, incoming = hl.Target(layer, "weight"), torch.randn(16, 32, 3072)
    sets = {"weight": hl.low_rank(layer.weight, *factors)}

    def built() -> tuple[Tensor, ...]:
        outputs = torch.baddbmm(layer.bias, x, torch.baddbmm(layer.weight, *factors).mT)
        return torch.autograd.grad(outputs, factors, incoming)

    return Comparison(
        {"building each weight": built},
        lambda: torch.autograd.grad(target(sets, hl.PerSet(x)), factors, incoming),
        partial(target.explain, sets, hl.PerSet(x)),
    )


def _sparse_masks() -> Comparison:
    step = jobs.lenet_masks(16, density=0.02)
    dense = step.comparison(tolerance=5e-2)

    def kept(run: measure.Contender) -> list[Tensor]:
        losses, *gradients = run()
        return [losses, *map(Tensor.mul_, gradients, step.masks.values())]

    plain = {name: partial(kept, run) for name, run in dense.plain.items()}
    return dense._replace(plain=plain, ours=partial(dense.ours, gradients="kept"))


def _network(job: jobs.Job) -> Comparison:
    return job.build(job.count).comparison(job.tolerance)


class Other(NamedTuple):
    build: Callable[[], Comparison]
    description: str
    executors: tuple[str, ...] = ("native",)  # Those that it may run on, on the CPU.
    compare: Callable[[Comparison, str, float], dict[str, float]] = measure.compare


KINDS = {
    "hash-grid": Other(kinds.hash_grid, "fields on a hash grid of 4 levels; 1,024 points, K 16"),
    "planes": Other(kinds.feature_planes, "fields on 3 feature planes; 1,024 points, K 16"),
    "rollout": Other(kinds.rollout, "400 steps of a pendulum inside the loss; MLP 2-32-1, K 32"),
    "graph": Other(
        partial(kinds.graph_network, False), "`scatter_reduce` and a bool mask; 1,000 nodes, K 16"
    ),
    "sparse-graph": Other(partial(kinds.graph_network, True), "the same with `torch.sparse.mm`"),
    "lengths": Other(
        kinds.changing_lengths,
        "a new batch length in every call; MLP 8-32-32-1, K 64",
        compare=_mean_times,
    ),
    "2-critics": Other(
        partial(kinds.critics, 2, 256), "the loss outside the call; MLP 23-256-256-1, 256 samples"
    ),
    "5-critics": Other(partial(kinds.critics, 5, 128), "the same with 5 critics of width 128"),
    "adapters": Other(kinds.small_adapters, "rank-4 sets; MLP 32-64-64-10, K 64"),
    "dropout": Other(
        kinds.dropout_sweep, "a dropout rate and label smoothing a set; MLP 16-64-64-10, K 32"
    ),
    "ode": Other(kinds.adaptive_ode, "an adaptive solver; MLP 2-32-2, K 8", ("set by set",)),
    "wide-trainer": Other(
        kinds.wide_trainer, "`Trainer.step` with Adam; MLP 784-2048-2048-10, K 4"
    ),
}
APPLICATIONS = {
    "evidential": Other(applications.evidential, "a Dirichlet loss (Sensoy et al. 2018); K 32"),
    "radiance": Other(
        applications.radiance_fields, "volume rendering (Mildenhall et al. 2020); K 16"
    ),
    "quantiles": Other(
        applications.quantile_critics, "critics with sorted quantiles (Kuznetsov et al. 2020); K 10"
    ),
    "top-k": Other(
        applications.sparse_autoencoders, "k-sparse autoencoders (Makhzani and Frey 2014); K 16"
    ),
    "mixtures": Other(applications.mixture_densities, "mixture densities (Bishop 1994); K 32"),
    "survival": Other(applications.survival, "Cox's likelihood (Katzman et al. 2018); K 32"),
    "voxels": Other(applications.voxels, "3-D convolutions (Maturana and Scherer 2015); K 8"),
    "prototypes": Other(
        applications.prototypes, "MAML on distances to prototypes (Snell et al. 2017); 16 tasks"
    ),
    "deep-kernels": Other(
        applications.deep_kernels,
        "a Gaussian process for each task (Patacchiola et al. 2020); K 32",
        ("replay",),
    ),
    "fourier": Other(
        applications.fourier_operators,
        "Fourier neural operators (Li et al. 2021); K 8",
        ("replay",),
    ),
}
OTHERS = {
    "memory-limit": Other(
        _memory_limit,
        '`backend="vmap", memory_limit="32MB"`; MLP 2-64-64-64-1, K 64, 2,048 points',
        ("vmap",),
    ),
    "snapshots": Other(
        _snapshots, "the gradient through 100 Adam steps with `snapshots=8`; MLP 256-128-10, K 4"
    ),
    "low-rank": Other(
        _low_rank, "forward and backward of rank-8 sets; a 768x3072 layer, K 16", ("replay", "vmap")
    ),
    "sparse-masks": Other(_sparse_masks, 'lenet-masks at 98% sparsity with `gradients="kept"`'),
    **{
        f"{kind.lower()}-head": Other(
            partial(heads.comparison, kind),
            f"a hypernetwork's whole step with `{kind}`; MLP 8-64-64-1, K 256",
        )
        for kind in heads.BY_HAND
    },
    **{
        name: Other(partial(_network, job), f"loss and gradient; {job.description}, K {job.count}")
        for name, job in jobs.NETWORKS.items()
    },
}
ALL = KINDS | APPLICATIONS | OTHERS
