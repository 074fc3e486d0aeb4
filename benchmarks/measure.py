"""Timing contenders against each other, and measuring their peak memory."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Contender = Callable[[], Sequence[Tensor]]

_NAMES = ("loop", "vmap", "hyperloss")
COLUMNS = [*(f"{name} ms" for name in _NAMES), "over plain", *(f"{name} MB" for name in _NAMES)]


def compare(
    contenders: dict[str, Contender], device: str, seconds: float, tolerance: float = 2e-3
) -> list[object]:
    """The cells under `COLUMNS`. Plain is the faster of the loop and vmap."""
    check_equal(contenders, tolerance)
    ms = times(contenders, device, seconds)
    mb = {name: peak_bytes(run, device) / 1e6 for name, run in contenders.items()}
    plain = min(value for name, value in ms.items() if name != "hyperloss")
    ratio = f"{plain / ms['hyperloss']:.2f}x"
    return [*(ms.get(name, "fails") for name in _NAMES), ratio, *(mb.get(n, "") for n in _NAMES)]


def check_equal(contenders: dict[str, Contender], tolerance: float = 2e-3) -> None:
    """Raise unless all contenders give the first one's results, relative to their norm."""
    (first, reference), *others = ((name, run()) for name, run in contenders.items())
    for name, results in others:
        for result, expected in zip(results, reference, strict=True):
            error = float((result - expected).norm() / expected.norm())
            if result.shape != expected.shape or not error <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.1e}.")


def times(contenders: dict[str, Contender], device: str, seconds: float) -> dict[str, float]:
    """Median milliseconds a call, over interleaved rounds that last about `seconds` in all.

    Each turn starts with an untimed call, so that no contender pays for the state in which the one
    before it left the caches and the allocator.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, run in contenders.items():
            gc.collect()
            _time(run, device)
            samples[name].append(_time(run, device))
    return {name: 1e3 * statistics.median(values) for name, values in samples.items()}


def _time(run: Contender, device: str) -> float:
    start = time.perf_counter()
    run()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def peak_bytes(run: Callable[[], object], device: str = "cpu") -> int:
    """The most memory that torch's allocator held for tensors made during `run()`."""
    gc.collect()
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        run()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for cells in rows:
        print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}"
