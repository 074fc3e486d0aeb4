"""Speed and peak memory of hyperloss, beside what one would write by hand and its peers."""

import argparse
import os
from pathlib import Path

import torch

from benchmarks import (
    heads,
    jobs,
    layers,
    losses,
    measure,
    pretrained,
    scoring,
    sharding,
    soak,
    training,
    waiting,
)

PARTS = ["jobs", "waiting", "losses", "no-compiler", "overhead", "backends", "scaling", "memory"]
PARTS += ["scoring", "heads", "training", "meta-learning", "unroll", "snapshots", "ranking"]
PARTS += ["low-rank", "pretrained", "freezing", "shrinking", "sharding", "replay"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "soak"], default=PARTS)
    parser.add_argument(
        "--workloads", nargs="+", choices=losses.WORKLOADS, default=[*losses.WORKLOADS]
    )
    parser.add_argument("--jobs", nargs="+", choices=jobs.JOBS, default=[*jobs.JOBS])
    parser.add_argument("--seconds", type=float, default=15, help="of timing for each workload")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--no-peers", action="store_true", help="skip torch.compile and other libraries: slow"
    )
    parser.add_argument(
        "--chart", type=Path, help="where to draw jobs, losses, scoring and scaling"
    )
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

    names, device, seconds = options.workloads, options.device, options.seconds
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, float32")
    print(f"A large matrix product runs at {measure.matmul_rate(device) / 1e9:,.0f} GFLOP/s.")
    runs = {
        "jobs": lambda: jobs.speed(options.jobs, device, seconds, not options.no_peers),
        "replay": lambda: jobs.replay(options.jobs, device, seconds),
        "waiting": lambda: waiting.report(options.jobs, device),
        "losses": lambda: losses.speed(names, device, seconds, not options.no_peers),
        "no-compiler": lambda: losses.without_compiler(names, device, seconds),
        "overhead": lambda: losses.overhead(names, device, seconds),
        "backends": lambda: losses.backends(names, device, seconds),
        "scaling": lambda: losses.scaling(names, device),
        "memory": lambda: losses.memory(names, device),
        "scoring": lambda: scoring.speed(device, seconds, not options.no_peers),
        "heads": lambda: heads.speed(device, seconds),
        "unroll": lambda: scoring.long_unroll(device),
        "training": lambda: training.speed(device, seconds),
        "meta-learning": lambda: training.meta_learning(device, seconds, not options.no_peers),
        "snapshots": lambda: training.snapshots(device),
        "ranking": lambda: scoring.many_candidates(device),
        "low-rank": lambda: layers.low_rank(device, seconds),
        "pretrained": lambda: pretrained.speed(device, seconds),
        "freezing": lambda: layers.freezing(device, seconds),
        "shrinking": lambda: layers.shrinking(device, seconds),
        "sharding": lambda: sharding.speed(device, seconds),
        "soak": lambda: soak.memory(device),
    }
    results = {part: runs[part]() for part in options.parts}
    if options.chart:
        from benchmarks import chart

        masks = {f"masks: {name}": result for name, result in results.get("scoring", {}).items()}
        workloads = results.get("losses", {}) | masks
        chart.draw(results.get("jobs", {}), workloads, results.get("scaling", {}), options.chart)


if __name__ == "__main__":
    main()
