"""Timing contenders against each other, and measuring their peak memory."""

import gc
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

Contender = Callable[[], Sequence[Tensor]]

PLAIN = ("loop", "vmap")


class Result(NamedTuple):
    ms: dict[str, float]
    mb: dict[str, float]  # Of the contenders that run on torch's allocator.

    def over_plain(self, name: str = "hyperloss") -> float:
        """Plain is the faster of the loop and vmap."""
        return min(self.ms[plain] for plain in PLAIN if plain in self.ms) / self.ms[name]

    def over_peers(self) -> float:
        """The fastest of the others, divided by hyperloss."""
        others = min(ms for name, ms in self.ms.items() if name != "hyperloss")
        return others / self.ms["hyperloss"]


def compare(
    contenders: dict[str, Contender], device: str, seconds: float, tolerance: float = 2e-3
) -> Result:
    check_equal(contenders, tolerance)
    ms = times(contenders, device, seconds)
    counted = [name for name in (*PLAIN, "hyperloss") if name in contenders]
    return Result(ms, {name: peak_bytes(contenders[name], device) / 1e6 for name in counted})


def fastest(contenders: dict[str, Contender], device: str, seconds: float, tolerance: float) -> str:
    check_equal(contenders, tolerance)
    ms = times(contenders, device, seconds)
    return min(ms, key=ms.__getitem__)


def print_results(title: str, results: dict[str, Result], **extra: dict[str, str]) -> None:
    """A table of times, and one of what follows from them, with any `extra` columns."""
    names = list(dict.fromkeys(name for result in results.values() for name in result.ms))
    print_table(
        f"{title}: milliseconds",
        ["workload", *names],
        ([row, *(result.ms.get(name, "-") for name in names)] for row, result in results.items()),
    )
    print_table(
        f"{title}: ratios and peak memory",
        [
            *("workload", "over plain", "over best peer"),
            *(name.replace("_", " ") for name in extra),
            *(f"{name} MB" for name in (*PLAIN, "hyperloss")),
        ],
        (
            [
                *(row, f"{r.over_plain():.2f}x", f"{r.over_peers():.2f}x"),
                *(column[row] for column in extra.values()),
                *(r.mb.get(name, "-") for name in (*PLAIN, "hyperloss")),
            ]
            for row, r in results.items()
        ),
    )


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


@cache
def matmul_rate(device: str, size: int = 2048) -> float:
    """FLOP/s of a large float32 product, by the faster of torch's two CPU libraries."""
    a, b = torch.randn(2, size, size, device=device)
    ways = {"blas": lambda: [a @ b]}
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed = a.to_mkldnn(), b.to_mkldnn()
        ways["onednn"] = lambda: [torch.nn.functional.linear(*packed)]
    return 2e3 * size**3 / min(times(ways, device, seconds=1).values())


def flops(run: Callable[[], object]) -> int:
    """Of the matrix products and convolutions in `run`."""
    # torch's fused attention and LSTM would go uncounted.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with counter, sdpa_kernel(SDPBackend.MATH), unfused:
        run()
    return counter.get_total_flops()


def _convolution_backward_flops(
    grad: torch.Size, input: torch.Size, weight: torch.Size, *options: Any, **_: object
) -> int:
    """torch's own formula counts a weight's gradient once for each group."""
    transposed, wanted = options[4], options[-1][:2]
    return 2 * sum(wanted) * (input if transposed else grad).numel() * weight[1:].numel()


def share(count: float, result: Result, device: str) -> str:
    """So many FLOPs in the time that hyperloss took, as a share of the matmul rate."""
    return f"{1e3 * count / result.ms['hyperloss'] / matmul_rate(device):.0%}"


def growth(run: Contender, tenfold: Contender, device: str) -> str:
    """How many times as long the job takes with ten times the sets."""
    small, large = times({"K": run, "10 K": tenfold}, device, seconds=0).values()
    return f"{large / small:.1f}x"


def check_equal(contenders: dict[str, Contender], tolerance: float = 2e-3) -> None:
    """Raise unless all contenders give the first one's results, relative to their norm."""
    (first, reference), *others = ((name, run()) for name, run in contenders.items())
    for name, results in others:
        for result, expected in zip(results, reference, strict=True):
            if not isinstance(result, Tensor):  # A JAX array, converted here to go untimed.
                result = torch.from_dlpack(result).to(expected.device)
            error = float((result - expected).norm() / expected.norm().clamp(min=1e-30))
            if result.shape != expected.shape or not error <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.1e}.")


def times(contenders: dict[str, Contender], device: str, seconds: float) -> dict[str, float]:
    """Median milliseconds a call, over interleaved rounds that last about `seconds` in all.

    Each turn starts with an untimed call, so that no contender pays for the state in which the one
    before it left the caches and the allocator. It then goes on for 0.1 s, as training would.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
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


def peak_resident_mb() -> float:
    """Of this process, since it began."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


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
    if abs(value) < 0.2:
        return f"{value:.3f}"
    return f"{value:,.0f}" if value >= 20 else f"{value:.{1 if value >= 2 else 2}f}"
