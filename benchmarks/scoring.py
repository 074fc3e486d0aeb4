"""Meta-gradients: scoring masks, long exact unrolling, and ranking many candidates."""

import copy
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import grad, vmap

import hyperloss as hl
from benchmarks import measure, models, steps
from benchmarks.losses import Workload

LR = steps.MaskScoring.lr
LOSS = hl.supervised(F.cross_entropy)
WORKLOADS = {
    "MLP 64-32-32-10": Workload(lambda: models.mlp(64, 32, 32, 10), 256, (32, 64)),
    "LeNet-300-100": Workload(models.lenet300, 16, (128, 784)),
    "LeNet-5": Workload(models.lenet5, 8, (64, 1, 28, 28)),
    "3 convs, BatchNorm": Workload(lambda: models.cnn(batch_norm=True), 8, (32, 3, 32, 32)),
}


# Those that are also scored at 98% sparsity, and their steps when no gradient is taken.
SPARSE = {"LeNet-300-100": 30, "LeNet-5": 10}
# A ReLU or max that rounds the other way in one step changes all the later ones.
TOLERANCE = 5e-2


class Problem(steps.MaskScoring):
    """Random masks, and SGD steps with every gradient masked."""

    def __init__(self, workload: Workload, length: int, device: str, density: float = 0.5) -> None:
        torch.manual_seed(0)
        module = workload.make().to(device)
        x = torch.randn(length + 1, *workload.input, device=device)
        batches = list(zip(x, torch.randint(10, x.shape[:2], device=device), strict=True))
        super().__init__(module, workload.count, batches, density)

    def loop(self) -> list[Tensor]:
        def unrolled(mask: dict[str, Tensor]) -> Tensor:
            weights = {n: w.detach().requires_grad_() for n, w in self.weights.items()}
            weights |= self.masked(mask)
            for batch in self.batches[:-1]:
                loss = self.loss(weights, *batch)
                found = torch.autograd.grad(loss, [*weights.values()], create_graph=True)
                weights = self.updated(weights, dict(zip(weights, found, strict=True)), mask)
            return self.loss(weights, *self.batches[-1])

        return self.each(unrolled)

    def higher(self) -> list[Tensor]:
        import higher

        def unrolled(mask: dict[str, Tensor]) -> Tensor:
            gates = [mask.get(name) for name in self.weights]

            def gated(tensors: list[Tensor], constant: bool = True) -> list[Tensor]:
                return [
                    t if c is None else t * (c.detach() if constant else c)
                    for t, c in zip(tensors, gates, strict=True)
                ]

            optimizer = torch.optim.SGD(self.module.parameters(), LR)
            with higher.innerloop_ctx(self.module, optimizer) as (model, inner):
                model.update_params(gated(list(model.parameters()), constant=False))
                for batch in self.batches[:-1]:
                    inner.step(LOSS(model, *batch), grad_callback=gated)
                return LOSS(model, *self.batches[-1])

        return self.each(unrolled)

    def train_in_loop(self) -> list[Tensor]:
        """The last losses alone, as for `gradients=False`."""
        losses = []
        for row in zip(*self.masks.values(), strict=True):
            model = copy.deepcopy(self.module)
            gates = {
                model.get_parameter(n): m.float() for n, m in zip(self.masks, row, strict=True)
            }
            optimizer = torch.optim.SGD(model.parameters(), LR)
            for weight, gate in gates.items():
                weight.detach().mul_(gate)
            for batch in self.batches[:-1]:
                optimizer.zero_grad()
                LOSS(model, *batch).backward()
                for weight, gate in gates.items():
                    weight.grad.mul_(gate)
                optimizer.step()
            losses.append(LOSS(model, *self.batches[-1]).detach())
        return [torch.stack(losses)]

    def step(self, weights: steps.Weights, masks: steps.Weights, *batch: Tensor) -> steps.Weights:
        return self.updated(weights, grad(self.loss)(weights, *batch), masks)

    def train_in_vmap(self, step: Callable[..., steps.Weights] | None = None) -> list[Tensor]:
        masks = {name: mask.float() for name, mask in self.masks.items()}
        sets = {
            n: w.repeat(self.count, *[1] * w.ndim)
            for n, w in self.weights.items()
            if n not in masks
        }
        sets |= self.masked(masks)
        for batch in self.batches[:-1]:
            sets = (step or vmap(self.step, (0, 0, None, None)))(sets, masks, *batch)
        return [vmap(self.loss, (0, None, None))(sets, *self.batches[-1])]

    def each(self, unrolled: Callable[[dict[str, Tensor]], Tensor]) -> list[Tensor]:
        rows = []
        for row in zip(*self.masks.values(), strict=True):
            mask = {n: m.float().requires_grad_() for n, m in zip(self.masks, row, strict=True)}
            loss = unrolled(mask)
            rows.append((loss.detach(), *torch.autograd.grad(loss, [*mask.values()])))
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    def engine(self, **options: object) -> list[Tensor]:
        scores = hl.pruning.score_masks(
            self.module, self.masks, LOSS, self.batches, hl.optim.SGD(LR), progress=False, **options
        )
        return [scores.losses, *(scores.gradients or {}).values()]


def _with_gradients(problem: Problem, device: str, peers: bool) -> dict[str, measure.Contender]:
    vmapped = problem.vmapped()
    others = {"compiled vmap": problem.compiled()} | _in_jax("masks", problem) if peers else {}
    if peers and find_spec("higher"):
        others["higher"] = problem.higher
    best = vmapped[measure.fastest(vmapped, device, 0, TOLERANCE)]
    return {"loop": problem.loop, "vmap": best} | measure.working(others)


def _with_kept_gradients(
    problem: Problem, device: str, peers: bool
) -> dict[str, measure.Contender]:
    def kept(run: measure.Contender) -> list[Tensor]:
        losses, *gradients = map(torch.from_dlpack, run())
        return [losses, *map(Tensor.mul_, gradients, problem.masks.values())]

    return {n: partial(kept, run) for n, run in _with_gradients(problem, device, peers).items()}


def _without_gradients(problem: Problem, _: str, peers: bool) -> dict[str, measure.Contender]:
    contenders = {"loop": problem.train_in_loop, "vmap": problem.train_in_vmap}
    if not peers:
        return contenders
    step = steps.compiled_vmap(problem.step, (0, 0, None, None))
    others = {"compiled vmap": partial(problem.train_in_vmap, step)} | _in_jax("ranking", problem)
    return contenders | measure.working(others)


def _in_jax(job: str, problem: Problem) -> dict[str, measure.Contender]:
    if not find_spec("jax"):
        return {}
    from benchmarks import jobs_in_jax

    return jobs_in_jax.contenders(job, problem)


def speed(device: str, seconds: float, peers: bool) -> dict[str, measure.Result]:
    rows = {name: (workload, 3, 0.5, True) for name, workload in WORKLOADS.items()}
    for name, length in SPARSE.items():
        rows[f"{name}, sparse, kept"] = WORKLOADS[name], 3, 0.02, "kept"
        rows[f"{name}, sparse, losses"] = WORKLOADS[name], length, 0.02, False
    by_hand = {True: _with_gradients, "kept": _with_kept_gradients, False: _without_gradients}
    results, shares, growths = {}, {}, {}
    for name, (workload, length, density, gradients) in rows.items():
        torch.compiler.reset()
        problem = Problem(workload, length, device, density)
        tenfold = Problem(workload._replace(count=10 * workload.count), length, device, density)
        ours, larger = (partial(p.engine, gradients=gradients) for p in (problem, tenfold))
        contenders = by_hand[gradients](problem, device, peers) | {"hyperloss": ours}
        results[name] = measure.compare(contenders, device, seconds, TOLERANCE)
        shares[name] = measure.share(measure.flops(contenders["loop"]), results[name], device)
        growths[name] = measure.growth(ours, larger, device)
    measure.print_results(
        "Scoring masks", results, share_of_matmul_rate=shares, time_at_10_K=growths
    )
    return results


def long_unroll(device: str, length: int = 100) -> None:
    problem = Problem(WORKLOADS["LeNet-5"]._replace(count=1), length, device)
    contenders = {
        "loop by hand": problem.loop,
        "hyperloss": problem.engine,
        "hyperloss, checkpoint=True": lambda: problem.engine(checkpoint=True),
        "hyperloss, snapshots=10": lambda: problem.engine(snapshots=10),
    }
    measure.check_equal(contenders)
    ms = measure.times(contenders, device, seconds=0)
    measure.print_table(
        f"The exact meta-gradient through {length} steps of LeNet-5, for one mask, batch 64",
        ["way", "ms", "peak MB"],
        (
            [name, ms[name], measure.peak_bytes(run, device) / 1e6]
            for name, run in contenders.items()
        ),
    )


def _rank(device: str, count: int, length: int) -> tuple[float, float]:
    problem = Problem(WORKLOADS["LeNet-300-100"]._replace(count=count), length, device)
    start = time.perf_counter()
    problem.engine(gradients=False)
    return time.perf_counter() - start, measure.peak_resident_mb()


def many_candidates(device: str, count: int = 1000, length: int = 10) -> None:
    # A fork server's child starts with a small peak of its own; a spawned one inherits ours.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        measure.print_table(
            f"Ranking {count:,} bool masks of LeNet-300-100 by {length} steps, in a new process",
            ["seconds", "peak resident MB, with Python, torch and the masks"],
            [pool.submit(_rank, device, count, length).result()],
        )
