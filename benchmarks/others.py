"""Single comparisons that show what an option is worth, or where hyperloss is slow."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import hyperloss as hl
from benchmarks import heads, jobs, measure, steps
from benchmarks.measure import Comparison
from benchmarks.models import MLP


def _changing_batch_size() -> Comparison:
    """Each contender's nth call has the same batch size, which none of its other calls has."""
    x, y = torch.randn(192, 8), torch.randn(192, 1)
    step = steps.LossAndGradient(MLP(8, 32, 32, 1), 64, jobs.squared_error, (x, y))
    fixed, sizes = step.comparison(), random.Random(0).sample(range(64, 192), 128)

    def changing(run: measure.Contender) -> measure.Contender:
        remaining = iter(sizes)

        def call() -> list[Tensor]:
            size = next(remaining)
            step.batch = step.tensors = x[:size], y[:size]
            return run()

        return call

    plain = {"vmap": changing(fixed.plain["vmap, backward"])}
    return fixed._replace(plain=plain, ours=changing(fixed.ours))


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


def _wide_trainer() -> Comparison:
    copies = [MLP(784, 2048, 2048, 10) for _ in range(4)]
    target, sets, [batch] = (
        hl.Target(copies[0]),
        hl.stack(copies),
        jobs.labelled_batches(1, 64, 784, 10),
    )
    # With a larger rate, the batch would soon be learnt, and the gradients would be denormal.
    trainer = hl.Trainer(target, sets, jobs.cross_entropy, hl.optim.Adam(1e-6))
    optimizers = [torch.optim.Adam(model.parameters(), 1e-6, fused=True) for model in copies]

    def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        optimizer.zero_grad()
        (loss := jobs.cross_entropy(model, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return Comparison(
        {"loop, fused Adam": lambda: [torch.stack([*map(train, copies, optimizers)])]},
        torch.no_grad()(lambda: [trainer.step(*batch)]),
        partial(target.explain, sets, jobs.cross_entropy, *batch),
        has_state=True,
    )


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


OTHERS = {
    "batch-size": Other(
        _changing_batch_size,
        "loss and gradient at a new batch size in every call; MLP 8-32-32-1, K 64",
        ("native", "replay", "vmap"),
        _mean_times,
    ),
    "wide-trainer": Other(
        _wide_trainer,
        "`Trainer.step` with Adam; MLP 784-2048-2048-10, K 4",
        ("replay", "vmap", "set by set"),
    ),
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
