"""Timing contenders against each other, and measuring their peak memory."""

import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Contender = Callable[[], Sequence[Tensor]]
Row = dict[str, object]  # The cells of a table's row, by column.

WARM_UP_CALLS = 12


class Ratio(float):
    """A number that a table shows as `1.50x`."""


class Comparison(NamedTuple):
    """One piece of work, written by hand in one or more ways and through hyperloss."""

    plain: dict[str, Contender]
    ours: Contender
    explain: Callable[[], str]
    tolerance: float = 2e-3
    # Whether each call goes on from the one before, as a step of training does.
    has_state: bool = False


def compare(
    comparison: Comparison, device: str, seconds: float, peers: dict[str, Contender] | None = None
) -> dict[str, float]:
    """Check, warm up and time the contenders. Gives milliseconds by name; ours is "hyperloss".

    A plain version or peer is left out if, in the warm-up, it is far behind another of its group.
    """
    plain, ours, peers = comparison.plain, {"hyperloss": comparison.ours}, peers or {}
    contenders = plain | peers | ours
    # hyperloss may run later calls in another way than the first, so both are checked.
    for _ in range(WARM_UP_CALLS if comparison.has_state else 1):
        check_equal(contenders, comparison.tolerance)
    quickest = {name: warm_up(run, device) for name, run in contenders.items()}
    if not comparison.has_state:
        check_equal(dict([*plain.items()][:1]) | ours, comparison.tolerance)
    finalists = {
        name: run
        for group in (plain, peers, ours)
        for name, run in group.items()
        if quickest[name] <= 1.3 * min(quickest[other] for other in group)
    }
    return times(finalists, device, seconds)


def warm_up(run: Contender, device: str) -> float:
    """Make `WARM_UP_CALLS` calls, or two if each takes over 50 ms. Gives the quickest's seconds."""
    taken = [time_once(run, device) for _ in range(2)]
    while min(taken) < 0.05 and len(taken) < WARM_UP_CALLS:
        taken.append(time_once(run, device))
    return min(taken)


def executor(explanation: str) -> str:
    """The executor that the result of `Target.explain` names."""
    found = re.search(r"runs:\s*(native|replay|vmap|set by set)", explanation)
    if not found:
        raise ValueError(f"This explanation names no known executor:\n{explanation}")
    return found[1]


def working(contenders: dict[str, Contender]) -> dict[str, Contender]:
    """Those that run. The others are named on standard error."""
    found = {}
    for name, run in contenders.items():
        try:
            run()
        except Exception as error:
            print(f"{name} fails: {str(error).strip().splitlines()[0][:100]}", file=sys.stderr)
        else:
            found[name] = run
    return found


def check_equal(contenders: dict[str, Contender], tolerance: float = 2e-3) -> None:
    """Raise unless all contenders give the first one's results, relative to their norm."""
    (first, reference), *others = ((name, run()) for name, run in contenders.items())
    for name, results in others:
        for result, expected in zip(results, reference, strict=True):
            if not isinstance(result, Tensor):  # A JAX array, converted here to go untimed.
                result = torch.from_dlpack(result).to(expected.device)
            # One set has an axis of length 1 that the module's own results lack.
            result, expected = result.detach().squeeze(), expected.detach().squeeze()
            error = float((result - expected).norm() / expected.norm().clamp(min=1e-30))
            if result.shape != expected.shape or not error <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.1e}.")


def times(
    contenders: dict[str, Contender], device: str, seconds: float, least_rounds: int = 5
) -> dict[str, float]:
    """Median milliseconds a call, over interleaved rounds that last about `seconds` in all.

    Each turn starts with an untimed call, so that no contender pays for the state in which the one
    before it left the caches and the allocator. It then goes on for 0.1 s, as training would.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least_rounds or time.perf_counter() < deadline:
        rounds += 1
        for name, run in contenders.items():
            gc.collect()
            time_once(run, device)
            turn = [time_once(run, device)]
            while sum(turn) < 0.1:
                turn.append(time_once(run, device))
            samples[name] += turn
    return {name: 1e3 * statistics.median(values) for name, values in samples.items()}


def time_once(run: Contender, device: str) -> float:
    """Seconds for one call."""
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
    print(table(header, []))
    for cells in rows:
        print(table_line(cells), flush=True)


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """A Markdown table."""
    return "\n".join(map(table_line, [header, ["---"] * len(header), *rows]))


def table_line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(_cell, cells)) + " |"


def _cell(value: object) -> str:
    if isinstance(value, Ratio):
        return f"{value:.{2 if value < 10 else 1}f}x"
    if not isinstance(value, float):
        return str(value)
    if abs(value) < 0.2:
        return f"{value:.3f}"
    return f"{value:,.0f}" if value >= 20 else f"{value:.{1 if value >= 2 else 2}f}"
