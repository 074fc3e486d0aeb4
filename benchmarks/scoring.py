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
from torch import Tensor, nn
from torch.func import functional_call, grad, grad_and_value, vmap

import hyperloss as hl
from benchmarks import measure, models
from benchmarks.losses import Workload

LR = 0.1
LOSS = hl.supervised(F.cross_entropy)
WORKLOADS = {
    "MLP 64-32-32-10": Workload(lambda: models.mlp(64, 32, 32, 10), 256, (32, 64)),
    "LeNet-300-100": Workload(models.lenet300, 16, (128, 784)),
    "LeNet-5": Workload(models.lenet5, 8, (64, 1, 28, 28)),
    "3 convs, BatchNorm": Workload(lambda: models.cnn(batch_norm=True), 8, (32, 3, 32, 32)),
}


class Problem:
    """Random masks, and SGD steps with every gradient masked."""

    def __init__(self, workload: Workload, steps: int, device: str, density: float = 0.5) -> None:
        torch.manual_seed(0)
        self.module: nn.Module = workload.make().to(device)
        self.weights = {name: p.detach() for name, p in self.module.named_parameters()}
        self.masks = {
            name: torch.empty(workload.count, *w.shape, dtype=torch.bool, device=device).bernoulli_(
                density
            )
            for name, w in self.weights.items()
            if w.ndim > 1
        }
        x = torch.randn(steps + 1, *workload.input, device=device)
        self.batches = list(zip(x, torch.randint(10, x.shape[:2], device=device), strict=True))

    def loss(self, weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(self.module, weights, (x,)), y)

    def autograd(self, weights: dict[str, Tensor], x: Tensor, y: Tensor) -> dict[str, Tensor]:
        inputs = {
            n: w if w.requires_grad else w.clone().requires_grad_() for n, w in weights.items()
        }
        found = torch.autograd.grad(self.loss(inputs, x, y), [*inputs.values()], create_graph=True)
        weights.update(inputs)
        return dict(zip(inputs, found, strict=True))

    def unrolled(self, mask: dict[str, Tensor], differentiate=None) -> Tensor:
        weights = self.weights | {name: self.weights[name] * c for name, c in mask.items()}
        for batch in self.batches[:-1]:
            gradients = (differentiate or grad(self.loss))(weights, *batch)
            gradients |= {name: gradients[name] * c.detach() for name, c in mask.items()}
            weights = {name: w.add(gradients[name], alpha=-LR) for name, w in weights.items()}
        return self.loss(weights, *self.batches[-1])

    def loop(self) -> list[Tensor]:
        return self.each(lambda mask: self.unrolled(mask, self.autograd))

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
            with higher.innerloop_ctx(self.module, optimizer) as (model, steps):
                model.update_params(gated(list(model.parameters()), constant=False))
                for batch in self.batches[:-1]:
                    steps.step(LOSS(model, *batch), grad_callback=gated)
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

    def train_in_vmap(self) -> list[Tensor]:
        return [vmap(self.unrolled)({name: mask.float() for name, mask in self.masks.items()})]

    def each(self, unrolled: Callable[[dict[str, Tensor]], Tensor]) -> list[Tensor]:
        rows = []
        for row in zip(*self.masks.values(), strict=True):
            mask = {n: m.float().requires_grad_() for n, m in zip(self.masks, row, strict=True)}
            loss = unrolled(mask)
            rows.append((loss.detach(), *torch.autograd.grad(loss, [*mask.values()])))
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    def vmap(self) -> list[Tensor]:
        masks = {name: mask.float() for name, mask in self.masks.items()}
        gradients, losses = vmap(grad_and_value(self.unrolled))(masks)
        return [losses, *gradients.values()]

    def engine(self, **options: int) -> list[Tensor]:
        scores = hl.pruning.score_masks(
            self.module, self.masks, LOSS, self.batches, hl.optim.SGD(LR), progress=False, **options
        )
        return [scores.losses, *(scores.gradients or {}).values()]


def speed(device: str, seconds: float, peers: bool) -> dict[str, measure.Result]:
    results = {}
    for name, workload in WORKLOADS.items():
        problem = Problem(workload, 3, device)
        contenders = {"loop": problem.loop, "vmap": problem.vmap}
        if peers and find_spec("higher"):
            contenders |= measure.working({"higher": problem.higher})
        contenders["hyperloss"] = problem.engine
        # A ReLU or max that rounds the other way in one step changes all the later ones.
        results[name] = measure.compare(contenders, device, seconds, tolerance=5e-2)

    problem = Problem(WORKLOADS["LeNet-300-100"], 30, device, density=0.02)
    contenders = {"loop": problem.train_in_loop, "vmap": problem.train_in_vmap}
    contenders["hyperloss"] = partial(problem.engine, gradients=False)
    results["LeNet-300-100, sparse"] = measure.compare(contenders, device, seconds)
    measure.print_results("Scoring masks", results)
    return results


def long_unroll(device: str, steps: int = 100) -> None:
    problem = Problem(WORKLOADS["LeNet-5"]._replace(count=1), steps, device)
    contenders = {
        "loop by hand": problem.loop,
        "hyperloss": problem.engine,
        "hyperloss, checkpoint=True": lambda: problem.engine(checkpoint=True),
        "hyperloss, snapshots=10": lambda: problem.engine(snapshots=10),
    }
    measure.check_equal(contenders)
    ms = measure.times(contenders, device, seconds=0)
    measure.print_table(
        f"The exact meta-gradient through {steps} steps of LeNet-5, for one mask, batch 64",
        ["way", "ms", "peak MB"],
        (
            [name, ms[name], measure.peak_bytes(run, device) / 1e6]
            for name, run in contenders.items()
        ),
    )


def _rank(device: str, count: int, steps: int) -> tuple[float, float]:
    problem = Problem(WORKLOADS["LeNet-300-100"]._replace(count=count), steps, device)
    start = time.perf_counter()
    problem.engine(gradients=False)
    return time.perf_counter() - start, measure.peak_resident_mb()


def many_candidates(device: str, count: int = 1000, steps: int = 10) -> None:
    # A fork server's child starts with a small peak of its own; a spawned one inherits ours.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        measure.print_table(
            f"Ranking {count:,} bool masks of LeNet-300-100 by {steps} steps, in a new process",
            ["seconds", "peak resident MB, with Python, torch and the masks"],
            [pool.submit(_rank, device, count, steps).result()],
        )
