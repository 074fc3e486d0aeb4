"""What a user waits for: a job's first calls, and calls that each differ from the last."""

import multiprocessing
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyperloss as hl
from benchmarks import jobs, measure, models, steps

CHANGES = ("nothing", "batch size", "int step counter", "float loss weight")
EARLY_CALLS = 5


def report(names: list[str], device: str) -> None:
    # A new process, so that nothing is left in a cache by the other parts of the benchmark.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_pay_one_time_costs, device).result()
        measure.print_table(
            "Milliseconds that a new module and Target cost, beyond the time of warm calls",
            ["job", "first call", f"first {EARLY_CALLS} calls", "a warm call"],
            ([name, *pool.submit(_first_calls, name, device).result()] for name in names),
        )
        measure.print_table(
            "Milliseconds a call of loss and gradient, when something changes on every call",
            ["what changes", "vmap, mean", "hyperloss, mean", "hyperloss, slowest", "over vmap"],
            ([what, *pool.submit(_changing_calls, what, device).result()] for what in CHANGES),
        )


def _pay_one_time_costs(device: str) -> None:
    """Trigger the lazy imports and the build, with a network that no measured job uses."""
    with torch.device(device):
        module = models.mlp(3, 5, 1, activation=nn.Softplus)
        batch = torch.randn(2, 7, 3), torch.randn(2, 7, 1)
        step = steps.MetaLearning(module, 2, batch, batch)
        target = hl.Target(module)
        for _ in range(EARLY_CALLS):
            step.hyperloss(target)
            target.loss(step.sets, step.loss_fn, *step.batch).sum().backward()
        torch.func.hessian(module)(torch.randn(3))


def _first_calls(name: str, device: str) -> tuple[float, float, float]:
    step, targets = jobs.make(name, device), []

    def call() -> list[Tensor]:
        if not targets:
            targets.append(hl.Target(step.module))
        return step.hyperloss(targets[0])

    early = [1e3 * measure.time_once(call, device) for _ in range(EARLY_CALLS)]
    warm = measure.times({"warm": call}, device, seconds=0)["warm"]
    return early[0] - warm, sum(early) - EARLY_CALLS * warm, warm


def _changing_calls(what: str, device: str) -> tuple[float, float, float, str]:
    """Means, because a median would hide a cost that only some calls pay."""
    counter, weight = 1, 1.0

    def loss_fn(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        output = model(x)
        return weight * F.mse_loss(output, y) + output.square().mean() / counter

    torch.manual_seed(0)
    with torch.device(device):
        x, y = torch.randn(160, 8), torch.randn(160, 1)
        step = steps.LossAndGradient(models.mlp(8, 32, 32, 1), 64, loss_fn, (x[:128], y[:128]))
    contenders = {
        "vmap": partial(step.vmap_backward, step.loss),
        "hyperloss": partial(step.hyperloss, hl.Target(step.module)),
    }
    measure.times(contenders, device, seconds=0)  # Warms both up.

    sizes = [size for size in range(96, 161) if size != 128]
    random.Random(0).shuffle(sizes)
    ms: dict[str, list[float]] = {name: [] for name in contenders}
    for size in sizes:
        if what == "batch size":
            step.batch = step.tensors = x[:size], y[:size]
        elif what == "int step counter":
            counter += 1
        elif what == "float loss weight":
            weight *= 0.98
        # The timed calls' own results are compared, which catches a stale counter or weight.
        results: dict[str, list[Tensor]] = {name: [] for name in contenders}
        for name, run in contenders.items():
            keep = partial(_keep, run, results[name])
            ms[name].append(1e3 * measure.time_once(keep, device))
        measure.check_equal({name: result.copy for name, result in results.items()})
    plain, ours = map(statistics.mean, ms.values())
    return plain, ours, max(ms["hyperloss"]), f"{plain / ours:.2f}x"


def _keep(run: measure.Contender, results: list[Tensor]) -> list[Tensor]:
    results += run()
    return results
