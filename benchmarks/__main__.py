"""Speed and peak memory of hyperloss, beside a Python loop and plain vmap."""

import argparse
import os

import torch

from benchmarks import losses, scoring

PARTS = ["losses", "memory", "scoring", "unroll", "ranking"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--workloads", nargs="+", choices=losses.WORKLOADS, default=[*losses.WORKLOADS]
    )
    parser.add_argument("--seconds", type=float, default=15, help="of timing for each workload")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

    print(
        f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads, float32"
    )
    runs = {
        "losses": lambda: losses.speed(options.workloads, options.device, options.seconds),
        "memory": lambda: losses.memory(options.workloads, options.device),
        "scoring": lambda: scoring.speed(options.device, options.seconds),
        "unroll": lambda: scoring.long_unroll(options.device),
        "ranking": lambda: scoring.many_candidates(options.device),
    }
    for part in options.parts:
        runs[part]()


if __name__ == "__main__":
    main()
