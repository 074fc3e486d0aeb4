"""Check and time hyperloss on this machine's GPU, and write one Markdown file.

It needs torch, the package's dependencies and pytest, and no network. Each part runs in a process
of its own, so a crash loses only one case or job. What does not fit in the time is listed.
"""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import hyperloss as hl
from benchmarks.gpu_report import conformance, parts

ROOT = Path(__file__).parents[2]
CHECKING = 0.55  # The share of the time for the conformance cases and for compiling.
NO_GRAPHS = 'This device has no CUDA graphs, so "cudagraphs" is the plain replay.'


def run(part, names, options, deadline, threads=None):
    """The results by name, and the last words of each process that crashed, by the name it was at.

    After a crash, a new process goes on with the next name.
    """
    results, crashes = {}, {}
    while names and time.monotonic() < deadline:
        found, crash = run_process(part, names, options, deadline, threads)
        results |= found
        if crash is None:
            break
        done = min(len(found), len(names) - 1)  # It may also crash on its way out.
        crashes[names[done]], names = crash, names[done + 1 :]
    return results, crashes


def run_process(part, names, options, deadline, threads):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results")
        path.touch()
        command = [sys.executable, "-m", parts.__name__, part, options.device, str(options.scale)]
        try:
            done = subprocess.run(
                [*command, path, *names],
                cwd=ROOT,
                env=os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {}),
                capture_output=True,
                text=True,
                timeout=deadline - time.monotonic(),
            )
            crash = f"{part}, exit code {done.returncode}: {done.stderr[-600:]}"
            crash = crash if done.returncode else None
        except subprocess.TimeoutExpired:
            crash = None
        return dict(map(json.loads, path.read_text().splitlines())), crash


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(str(cell).replace("|", "/").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def conformance_section(names, results, crashed):
    results = results | {name: {"its process": "failed: it crashed; see below"} for name in crashed}
    ways = list(dict.fromkeys(way for result in results.values() for way in result))
    counts = Counter((w, o.partition(":")[0]) for r in results.values() for w, o in r.items())
    rows = [[way, *(counts[way, outcome] for outcome in conformance.OUTCOMES)] for way in ways]
    failures = [
        [name, way, outcome]
        for name, result in results.items()
        for way, outcome in result.items()
        if outcome.startswith("failed")
    ]
    yield "## Conformance"
    yield (
        f"{len(results)} of {len(names)} cases ran, against separate copies of each module. "
        '"Declined" gave the right result in another way. "Skipped" has no reference: the '
        "plain module does not run that way, or it draws random numbers."
    )
    yield table(["way", *conformance.OUTCOMES], rows)
    if missing := [name for name in names if name not in results]:
        yield f"Not run, for lack of time (raise `--minutes`): {', '.join(missing)}."
    if failures:
        yield table(["case", "way", "error"], failures)


def speed_section(names, results):
    rows, errors = [], []
    for name in names:
        result = results.get(name, {"ms": {}, "errors": {}, "syncs": {}})
        ms = result["ms"]
        ratios = [
            f"{ms['vmap'] / ms[b]:.2f}x" if {b, "vmap"} <= ms.keys() else "-"
            for b in parts.BACKENDS
        ]
        times = [f"{ms[c]:.2f}" if c in ms else "-" for c in parts.CONTENDERS]
        syncs = "/".join(str(count) for count in result["syncs"].values()) or "-"
        rows.append([name, result.get("K", "not run"), *times, *ratios, syncs])
        errors += [[name, *item] for item in result["errors"].items()]
    yield "## Speed"
    yield (
        "Median milliseconds in float32, with TF32 off. vmap is the fastest hand-written version, "
        "or a loop where vmap fails. Compiled vmap is missing with `--no-compile`, or where it did "
        "not compile in time. A ratio above 1 is in favour of hyperloss. "
        "The syncs are those of a warm call on CUDA, for each backend."
    )
    over = [f"{backend} over vmap" for backend in parts.BACKENDS]
    yield table(["job", "K", *parts.CONTENDERS, *over, "syncs"], rows)
    if errors:
        yield table(["job", "contender", "error"], errors)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--device", help="by default, this machine's accelerator")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9, help="the most that it may take")
    parser.add_argument("--scale", type=int, help="multiplies K; 4 on a GPU, and 1 on the CPU")
    parser.add_argument("--cases", nargs="*", help="conformance cases, by name; by default all")
    parser.add_argument("--jobs", nargs="*", choices=parts.JOBS, default=parts.JOBS)
    parser.add_argument("--no-compile", action="store_true", help="leave compiled vmap out")
    options = parser.parse_args()
    start = time.monotonic()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if options.device is None and accelerator is None:
        parser.error("torch finds no GPU. To check the report itself, pass --device cpu.")
    options.device = options.device or accelerator.type
    device = torch.empty(0, device=options.device).device
    options.scale = options.scale or (1 if device.type == "cpu" else 4)
    cases = list(conformance.CASES) if options.cases is None else options.cases
    if unknown := sorted(set(cases) - conformance.CASES.keys()):
        parser.error(f"there is no conformance case {unknown[0]!r}")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    # Compiling fills Inductor's cache on disk, so that it can go on beside the checks.
    workers = min(os.cpu_count() or 1, 8)
    shards = [("check", cases[i::workers]) for i in range(workers)]
    compiles = [] if options.no_compile else [("compile", [job]) for job in options.jobs]
    deadline = start + 60 * options.minutes * CHECKING
    print(f"Checking {len(cases)} cases on {device}...", flush=True)
    with ThreadPoolExecutor(workers) as pool:
        done = list(pool.map(lambda task: run(*task, options, deadline, 1), shards + compiles))
    checked = {name: result for found, _ in done[:workers] for name, result in found.items()}
    crashed = [name for _, crashes in done[:workers] for name in crashes]
    compiled = {name: ok for found, _ in done[workers:] for name, ok in found.items()}
    print(f"Timing {len(options.jobs)} jobs...", flush=True)
    deadline = start + 60 * options.minutes
    done.append(run("time", options.jobs, options, deadline))
    timed = done[-1][0]
    # These come last, since even a cached compile can use up the time.
    done.append(
        run("time compiled", [job for job in timed if compiled.get(job)], options, deadline)
    )
    for job, result in done[-1][0].items():
        for key in ("ms", "errors"):
            timed[job][key] = result[key] | timed[job][key]

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    sections = [
        f"# hyperloss {hl.__version__} on {card} ({device})",
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()}, "
        f"{os.cpu_count()} CPU cores. It took {(time.monotonic() - start) / 60:.1f} minutes.",
        f"Options: `{shlex.join(sys.argv[1:]) or 'none'}`.",
        *([] if device.type == "cuda" else [NO_GRAPHS]),
        *conformance_section(cases, checked, crashed),
        *speed_section(options.jobs, timed),
        *(
            f"## A process crashed at {name}\n\n```\n{crash}\n```"
            for _, crashes in done
            for name, crash in crashes.items()
        ),
    ]
    options.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
