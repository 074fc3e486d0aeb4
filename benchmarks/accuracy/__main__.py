"""Test accuracy of the masks that each method finds, on Fashion-MNIST.

python -m benchmarks.accuracy [--tune] [--data-dir DIR] [--quick]

Each run takes one thread. Finished runs stay in the output folder, and are not run again.
"""

import argparse
import json
import multiprocessing
from functools import partial
from pathlib import Path

import torch

from benchmarks.accuracy import plan, report, runs, tuning
from benchmarks.accuracy.tasks import TASKS


def tune(pool, options):
    jobs = [(task, method) for task in options.tasks for method in [*runs.FINDERS, *runs.DIRECT]]
    found = pool.starmap(partial(tuning.tune, options=options), jobs, chunksize=1)
    settings = {task: {} for task in options.tasks}
    for (task, method), best in zip(jobs, found, strict=True):
        settings[task][method] = best
    print(f"\nFor settings.json:\n{json.dumps(settings, indent=1)}")


def results_of(planned, pool, options):
    """For each planned run, the results of its seeds."""
    jobs = [
        runs.Run(key[1], *run, seed)
        for key, run in planned.items()
        for seed in range(options.seeds)
    ]
    done = pool.imap(partial(runs.result_of, options=options), jobs)
    return {key: [next(done) for _ in range(options.seeds)] for key in planned}


def compare(pool, options):
    comparison = results_of(plan.comparison(options.tasks), pool, options)
    curves = results_of(plan.curves(options.tasks), pool, options)
    ablation = results_of(plan.ablation(options.tasks), pool, options)
    report.table("Accuracy in percent, over seeds", comparison, report.accuracy)
    report.table("Seconds", comparison, report.seconds)
    for title, results in ("By effort", curves), ("Ablation", ablation):
        report.table(title, results, lambda r: f"{report.accuracy(r)} in {report.seconds(r)} s")
    report.plot(comparison, curves, options.output_dir / "accuracy.png")
    report.ranking(comparison, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tune", action="store_true", help="tune anew, and print the settings")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    options = parser.parse_args()
    options.seeds = 1 if options.quick else options.seeds
    (options.output_dir / "accuracy").mkdir(parents=True, exist_ok=True)

    with multiprocessing.get_context("spawn").Pool(
        options.workers, torch.set_num_threads, [1]
    ) as pool:
        (tune if options.tune else compare)(pool, options)


if __name__ == "__main__":
    main()
