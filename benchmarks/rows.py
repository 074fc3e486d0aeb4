"""Each function measures one row of a table, in a process that `processes.start` has made."""

import gc
from collections.abc import Iterable
from functools import cache, partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F

import hyperloss as hl
from benchmarks import jobs, measure, models, others, steps
from benchmarks.measure import Ratio, Row


def whole_job(name: str, device: str, seconds: float, with_compile: bool = False) -> Row:
    """The job beside its hand-written versions and its peers, with memory and ten times K."""
    step, peers = jobs.make(name, device), {}
    comparison = step.comparison(jobs.JOBS[name].tolerance)
    if find_spec("jax"):
        from benchmarks import jobs_in_jax

        peers |= jobs_in_jax.contenders(step)
    torch.compiler.reset()
    if with_compile and (compiled := step.compiled()):
        peers |= measure.working({"compiled vmap": compiled})
    ms = measure.compare(comparison, device, seconds, peers)
    plain, peer = _fastest(comparison.plain, ms), _fastest(peers, ms)
    vmapped = _fastest(comparison.plain.keys() - {"loop"}, ms) or next(iter(comparison.plain))
    return {
        **_beside_plain(comparison, ms),
        "peer": peer or "-",
        "peer ms": ms.get(peer, "-"),
        "over plain and peer": Ratio(min(ms[plain], ms[peer]) / ms["hyperloss"]) if peer else "-",
        "time at 10 K": _growth(name, comparison.ours, device) if step.count > 1 else "-",
        "loop MB": _megabytes(comparison.plain["loop"], device) if step.looped() else "-",
        "vmap MB": _megabytes(comparison.plain[vmapped], device),
        "hyperloss MB": _megabytes(comparison.ours, device),
    }


def job_beside_plain(name: str, device: str, seconds: float) -> Row:
    comparison = jobs.make(name, device).comparison(jobs.JOBS[name].tolerance)
    return _beside_plain(comparison, measure.compare(comparison, device, seconds))


def first_calls(name: str, device: str, seconds: float) -> Row:
    """The first call's time includes making the Target."""
    _pay_one_time_costs(device)
    step = jobs.make(name, device)
    _ = step.sets  # They are drawn on first use, which must not be timed.
    gc.collect()  # Or one call would pay for the rows before it.
    target = cache(partial(hl.Target, step.module))

    def call() -> list[torch.Tensor]:
        return step.hyperloss(target())

    ms = [1e3 * measure.time_once(call, device) for _ in range(5)]
    return {
        "first call ms": ms[0],
        "first 5 calls ms": sum(ms),
        "executor": measure.executor(step.explain(target())),
    }


def other(name: str, device: str, seconds: float) -> Row:
    torch.manual_seed(0)
    with torch.device(device):
        comparison = others.ALL[name].build()
    comparison.explain()  # Long code would otherwise be recorded only after the warm-up.
    row = _beside_plain(comparison, others.ALL[name].compare(comparison, device, seconds))
    return row | {
        "what": others.ALL[name].description,
        "plain MB": _megabytes(comparison.plain[row["plain"]], device),
        "hyperloss MB": _megabytes(comparison.ours, device),
    }


def _beside_plain(comparison: measure.Comparison, ms: dict[str, float]) -> Row:
    plain = _fastest(comparison.plain, ms)
    return {
        "plain": plain,
        "plain ms": ms[plain],
        "hyperloss ms": ms["hyperloss"],
        "over plain": Ratio(ms[plain] / ms["hyperloss"]),
        "executor": measure.executor(comparison.explain()),
    }


def _fastest(names: Iterable[str], ms: dict[str, float]) -> str | None:
    return min((name for name in names if name in ms), key=ms.__getitem__, default=None)


def _megabytes(run: measure.Contender, device: str) -> float:
    return measure.peak_bytes(run, device) / 1e6


def _growth(name: str, run: measure.Contender, device: str) -> Ratio:
    """How many times as long the job takes with ten times the sets."""
    tenfold = jobs.make(name, device, 10).with_backend("auto")
    measure.warm_up(tenfold, device)
    ms = measure.times({"K": run, "10 K": tenfold}, device, seconds=0, least_rounds=3)
    return Ratio(ms["10 K"] / ms["K"])


@cache
def _pay_one_time_costs(device: str) -> None:
    """Trigger the lazy imports and the build, with a network that no measured job uses."""
    with torch.device(device):
        module = models.MLP(3, 5, 1, activation=F.softplus)
        batch = torch.randn(2, 7, 3), torch.randn(2, 7, 1)
        step = steps.MetaLearning(module, jobs.squared_error, 2, batch, batch)
        target = hl.Target(module)
        for _ in range(5):
            step.hyperloss(target)
            target.loss(step.sets, step.loss_fn, *step.batch).sum().backward()
        torch.func.hessian(module)(torch.randn(3))
