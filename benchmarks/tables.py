"""The parts of the benchmark. Each is measured in a process of its own, and gives one table."""

import platform
import re
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import jobs, measure, others, processes, rows
from benchmarks.measure import Row


class Part(NamedTuple):
    measure_row: Callable[[str, str, float], Row]
    names: Sequence[str]
    columns: Sequence[str]
    # The columns that `--against` also shows for the other checkout.
    compared: Sequence[str] = ("hyperloss ms", "over plain", "executor")
    has_native: bool = True


_TIMES = "plain ms", "hyperloss ms", "over plain"
PARTS = {
    "jobs": Part(
        rows.whole_job,
        [*jobs.JOBS],
        [*_TIMES, "peer ms", "over plain and peer", "time at 10 K"],
    ),
    "kinds": Part(rows.other, [*others.KINDS], ["what", "plain", *_TIMES, "executor"]),
    "applications": Part(
        rows.other, [*others.APPLICATIONS], ["what", "plain", *_TIMES, "executor"]
    ),
    "no-native": Part(rows.job_beside_plain, [*jobs.JOBS], [*_TIMES, "executor"], has_native=False),
    "first-calls": Part(
        rows.first_calls,
        [*jobs.JOBS],
        ["first call ms", "first 5 calls ms"],
        compared=["first call ms", "first 5 calls ms"],
    ),
    "others": Part(
        rows.other,
        [*others.OTHERS],
        ["what", "plain", *_TIMES, "plain MB", "hyperloss MB", "executor"],
    ),
}
# A second table from the rows of the part "jobs".
MEMORY_COLUMNS = ["loop MB", "vmap MB", "hyperloss MB", "plain", "peer"]


def measure_rows(
    part: Part, device: str, seconds: float, against: Path | None = None
) -> Iterator[tuple[str, Row]]:
    """Each name and its row. With `against`, the two checkouts take turns, row by row."""
    # Only the ratio over plain is wanted of the other checkout, so it skips the peers.
    measure_other = rows.job_beside_plain if "peer ms" in part.columns else part.measure_row
    with (
        processes.start(part.has_native) as ours,
        processes.start(part.has_native, against) as theirs,  # It starts only if it is used.
    ):
        for name in part.names:
            row = ours.submit(part.measure_row, name, device, seconds).result()
            check_executor(name, row["executor"], part.has_native and device == "cpu")
            if against:
                other = theirs.submit(measure_other, name, device, seconds).result()
                row |= {f"{against.name}: {column}": other[column] for column in part.compared}
            yield name, row


def check_executor(name: str, found: str, has_native: bool) -> None:
    if not has_native:
        expected = ("replay", "vmap", "set by set")
    else:
        expected = others.ALL[name].executors if name in others.ALL else ("native",)
    if found not in expected:
        raise AssertionError(f"{name} ran on the executor {found!r}, and not on one of {expected}.")


def table(found: dict[str, Row], columns: Sequence[str]) -> str:
    cells = ([name, *(row[column] for column in columns)] for name, row in found.items())
    return measure.table(["job", *columns], cells)


def blocks(results: dict[str, dict[str, Row]]) -> dict[str, str]:
    """The tables of docs/benchmarks.md. They have only the main columns of the printed ones."""
    heads = ["job", "K", "one call", "speed", "with JAX too", "without C++", "MB, vmap", "MB, ours"]
    whole = (
        [
            *(name, jobs.JOBS[name].count, jobs.JOBS[name].description),
            *(row["over plain"], row["over plain and peer"]),
            *(results["no-native"][name]["over plain"], row["vmap MB"], row["hyperloss MB"]),
        ]
        for name, row in results["jobs"].items()
    )
    compared = ["what", "plain", "over plain", "plain MB", "hyperloss MB"]
    return {
        "jobs": measure.table(heads, whole),
        "kinds": table(results["kinds"] | results["applications"], ["what", "over plain"]),
        "others": table(results["others"], compared),
    }


def describe_run(device: str, seconds: float, with_compile: bool) -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.+)", cpu_info)
    processor = model[1] if model else platform.processor() or platform.machine()
    peers = [f"JAX {version('jax')}"] if find_spec("jax") else []
    peers += ["`torch.compile`"] if with_compile else []
    return (
        f"torch {torch.__version__}, float32, device {device}. "
        f"Processor: {processor} ({torch.backends.cpu.get_cpu_capability()}). "
        f"Threads: {torch.get_num_threads()}. Peers: {' and '.join(peers) or 'none'}. "
        f"Each row was timed for at least {seconds:g} s."
    )
