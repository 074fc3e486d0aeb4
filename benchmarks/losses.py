"""Per-set loss and its gradient, from flat sets, on a shared input, with squared error."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

import hyperloss as hl
from benchmarks import measure, models


class Workload(NamedTuple):
    make: Callable[[], nn.Module]
    count: int
    input: tuple[int, ...]
    vmap_runs: bool = True


WORKLOADS = {
    "regression": Workload(lambda: nn.Linear(2, 1), 4096, (256, 2)),
    "tiny": Workload(lambda: models.mlp(8, 32, 32, 1, activation=nn.Tanh), 1024, (64, 8)),
    "field": Workload(lambda: models.mlp(2, 64, 64, 64, 1), 64, (4096, 2)),
    "wide": Workload(lambda: models.mlp(784, 300, 100, 10), 64, (128, 784)),
    "lenet": Workload(models.lenet5, 32, (64, 1, 28, 28)),
    "cnn": Workload(models.cnn, 16, (32, 3, 32, 32)),
    "transformer": Workload(models.transformer, 32, (16, 32, 32)),
    "lstm": Workload(models.Recurrent, 64, (16, 20, 8), vmap_runs=False),
}


class Problem:
    def __init__(self, workload: Workload, device: str, scale: int = 1) -> None:
        torch.manual_seed(0)
        self.module = workload.make().to(device)
        self.shapes = {name: p.shape for name, p in self.module.named_parameters()}
        start = nn.utils.parameters_to_vector(self.module.parameters()).detach()
        noise = torch.randn(workload.count * scale, len(start), device=device)
        self.sets = (start + 0.01 * noise).requires_grad_()
        self.x = torch.randn(workload.input, device=device)
        self.y = torch.randn_like(self.module(self.x))

    def differentiate(self, losses: Tensor) -> tuple[Tensor, Tensor]:
        return losses.detach(), torch.autograd.grad(losses.mean(), self.sets)[0]

    def one_loss(self, flat: Tensor) -> Tensor:
        pieces = flat.split([shape.numel() for shape in self.shapes.values()])
        named = {n: p.view(s) for (n, s), p in zip(self.shapes.items(), pieces, strict=True)}
        return F.mse_loss(functional_call(self.module, named, (self.x,)), self.y)

    def loop(self) -> tuple[Tensor, Tensor]:
        return self.differentiate(torch.stack([self.one_loss(row) for row in self.sets.unbind()]))

    def vmap(self) -> tuple[Tensor, Tensor]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return self.differentiate(vmap(self.one_loss)(self.sets))

    def engine(self, memory_limit: str | None = None, closure: bool = False) -> measure.Contender:
        """With `closure`, the loss closes over a tensor that wants a gradient."""
        target = hl.Target(self.module, memory_limit=memory_limit)
        gain = torch.ones((), device=self.x.device, requires_grad=True)
        criterion = (lambda output, y: gain * F.mse_loss(output, y)) if closure else F.mse_loss
        loss_fn = hl.supervised(criterion)
        return lambda: self.differentiate(target.loss(self.sets, loss_fn, self.x, self.y))


def speed(names: list[str], device: str, seconds: float) -> None:
    def rows() -> Iterator[list[object]]:
        for name in names:
            problem = Problem(WORKLOADS[name], device)
            contenders = {"loop": problem.loop, "vmap": problem.vmap, "hyperloss": problem.engine()}
            if not WORKLOADS[name].vmap_runs:
                del contenders["vmap"]
            yield [name, len(problem.sets), *measure.compare(contenders, device, seconds)]

    measure.print_table("Loss and gradient", ["workload", "K", *measure.COLUMNS], rows())


def memory(names: list[str], device: str, limit: str = "64MB") -> None:
    def activations(name: str, scale: int, closure: bool) -> float:
        problem = Problem(WORKLOADS[name], device, scale)
        run = problem.engine(limit, closure)
        run()  # Makes the plan.
        return (measure.peak_bytes(run, device) - problem.sets.nbytes) / 1e6

    measure.print_table(
        f"Peak MB of loss and backward, less the sets' gradient, at memory_limit={limit!r}",
        ["workload", "K", "10 K", "K, recomputed", "10 K, recomputed"],
        (
            [name, *(activations(name, s, closure) for closure in (False, True) for s in (1, 10))]
            for name in names
        ),
    )
