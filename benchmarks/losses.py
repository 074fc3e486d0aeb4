"""Per-set loss and its gradient, from flat sets, on a shared input, with squared error."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

import hyperloss as hl
from benchmarks import measure, models
from hyperloss._engine.executors.native import build
from hyperloss._engine.outcomes import Declined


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
    "resnet": Workload(models.resnet, 8, (24, 3, 32, 32)),
    "separable": Workload(models.separable, 16, (32, 3, 32, 32)),
    "unet": Workload(models.unet, 16, (1, 2, 64, 64)),
    "transformer": Workload(models.transformer, 32, (16, 32, 32)),
    "lstm": Workload(models.Recurrent, 64, (16, 20, 8), vmap_runs=False),
}
BACKENDS = ("auto", "vmap", "loop")
# These are beyond the native executor, and show what the general path costs.
LONG = {
    "transformer, 4,096 tokens": Workload(models.transformer, 4, (1, 4096, 32)),
    "lstm, 3,000 steps": Workload(models.Recurrent, 4, (4, 3000, 8)),
}


class Problem:
    def __init__(self, workload: Workload, device: str, scale: int = 1) -> None:
        torch.manual_seed(0)
        self.module = workload.make().to(device)
        self.vmap_runs = workload.vmap_runs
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

    def direct(self) -> tuple[Tensor, ...]:
        loss = F.mse_loss(self.module(self.x), self.y)
        return torch.autograd.grad(loss, list(self.module.parameters()))

    def loop(self) -> tuple[Tensor, Tensor]:
        return self.differentiate(torch.stack([self.one_loss(row) for row in self.sets.unbind()]))

    def vmap(self) -> tuple[Tensor, Tensor]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return self.differentiate(vmap(self.one_loss)(self.sets))

    def compiled_vmap(self) -> measure.Contender:
        compiled = torch.compile(vmap(self.one_loss), dynamic=False)
        return lambda: self.differentiate(compiled(self.sets))

    def engine(self, closure: bool = False, **options: str) -> measure.Contender:
        """With `closure`, the loss closes over a tensor that wants a gradient."""
        target = hl.Target(self.module, **options)
        gain = torch.ones((), device=self.x.device, requires_grad=True)
        criterion = (lambda output, y: gain * F.mse_loss(output, y)) if closure else F.mse_loss
        loss_fn = hl.supervised(criterion)
        return lambda: self.differentiate(target.loss(self.sets, loss_fn, self.x, self.y))

    def plain(self) -> dict[str, measure.Contender]:
        return {"loop": self.loop} | ({"vmap": self.vmap} if self.vmap_runs else {})


def speed(names: list[str], device: str, seconds: float, peers: bool) -> dict[str, measure.Result]:
    results, shares = {}, {}
    for name in names:
        problem = Problem(WORKLOADS[name], device)
        contenders = problem.plain()
        if peers:
            torch.compiler.reset()
            others = {"compiled vmap": problem.compiled_vmap()}
            if find_spec("jax"):
                from benchmarks import in_jax

                others |= in_jax.contenders(problem.module, problem.sets, problem.x, problem.y)
            contenders |= measure.working(others)
        contenders["hyperloss"] = problem.engine()
        results[name] = measure.compare(contenders, device, seconds)
        flops = measure.flops(problem.direct) * len(problem.sets)
        shares[name] = measure.share(flops, results[name], device)
    measure.print_results("Loss and gradient", results, share_of_matmul_rate=shares)
    return results


def scaling(names: list[str], device: str) -> dict[str, dict[int, measure.Result]]:
    """At K of 1, a quarter of the table's, the table's, and ten times that."""
    results: dict[str, dict[int, measure.Result]] = {name: {} for name in names}
    for name, row in results.items():
        workload = WORKLOADS[name]
        for count in (1, workload.count // 4, workload.count, 10 * workload.count):
            problem = Problem(workload._replace(count=count), device)
            contenders = problem.plain() | {"hyperloss": problem.engine()}
            if count > 2000:  # The loop is ten times behind vmap or more, and would take minutes.
                del contenders["loop"]
            row[count] = measure.Result(measure.times(contenders, device, seconds=0), {})
    measure.print_table(
        "Microseconds a set, and in brackets the ratio over plain",
        ["workload", "K = 1", "K / 4", "K", "10 K"],
        (
            [
                name,
                *(
                    f"{1e3 * r.ms['hyperloss'] / k:,.1f} ({r.over_plain():.2f}x)"
                    for k, r in row.items()
                ),
            ]
            for name, row in results.items()
        ),
    )
    return results


def overhead(names: list[str], device: str, seconds: float) -> None:
    def rows() -> Iterator[list[object]]:
        for name, workload in _with_long(names).items():
            problem = Problem(workload._replace(count=1), device)
            ways = {"direct": problem.direct, "ours": problem.engine()}
            direct, ours = measure.times(ways, device, seconds / 5).values()
            megabytes = [measure.peak_bytes(run, device) / 1e6 for run in ways.values()]
            yield [name, direct, ours, f"{direct / ours:.2f}x", *megabytes]

    header = ["workload", "module ms", "hyperloss ms", "speed", "module MB", "hyperloss MB"]
    measure.print_table("Loss and gradient of one set, beside the module itself", header, rows())


def backends(names: list[str], device: str, seconds: float) -> None:
    def rows() -> Iterator[list[object]]:
        for name, workload in _with_long(names).items():
            problem = Problem(workload, device)
            ways = {backend: problem.engine(backend=backend) for backend in BACKENDS}
            measure.check_equal(ways)
            auto, *others = measure.times(ways, device, seconds / 3).values()
            yield [name, auto, *others, f"{min(others) / auto:.2f}x"]

    header = ["workload", *BACKENDS, "auto over the better"]
    measure.print_table("Milliseconds under each backend", header, rows())


def _with_long(names: list[str]) -> dict[str, Workload]:
    return {name: WORKLOADS[name] for name in names} | LONG


def without_compiler(names: list[str], device: str, seconds: float) -> None:
    def rows() -> Iterator[list[object]]:
        for name in names:
            problem = Problem(WORKLOADS[name], device)
            contenders = problem.plain() | {"hyperloss": _without_native(problem.engine())}
            yield [name, f"{measure.compare(contenders, device, seconds).over_plain():.2f}x"]

    measure.print_table("Without the native executor", ["workload", "over plain"], rows())


def _without_native(run: measure.Contender) -> measure.Contender:
    def without() -> Sequence[Tensor]:
        with mock.patch.object(build, "switched_off", lambda: Declined("it is turned off")):
            return run()

    return without


def memory(names: list[str], device: str, limit: str = "64MB") -> None:
    def activations(name: str, scale: int, closure: bool) -> float:
        problem = Problem(WORKLOADS[name], device, scale)
        run = problem.engine(closure, memory_limit=limit)
        run = _without_native(run) if closure else run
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
