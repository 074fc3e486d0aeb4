"""The tables and the plot, from dicts of (row, task) -> the result of each seed."""

import statistics
from itertools import islice

import matplotlib.pyplot as plt
import torch
from scipy.stats import spearmanr

import hyperloss as hl
from benchmarks import measure
from benchmarks.accuracy import runs, tasks

RANKING_STEPS = [0, 3, 10, 30, 100]


def mean(results, key):
    return statistics.mean(result[key] for result in results)


def deviation(results):
    return statistics.stdev(r["accuracy"] for r in results) if len(results) > 1 else 0.0


def accuracy(results):
    return f"{mean(results, 'accuracy'):.1f} ± {deviation(results):.1f}"


def seconds(results):
    return f"{mean(results, 'seconds'):.1f}"


def table(title, results, cell):
    rows, columns = (dict.fromkeys(key[i] for key in results) for i in (0, 1))
    cells = (
        [
            row if isinstance(row, str | int) else "{}, `effort={}`".format(*row),
            *(cell(results[row, column]) for column in columns),
        ]
        for row in rows
    )
    measure.print_table(title, ["", *columns], cells)


def ranking(results, options):
    """Spearman's rho between a low loss after M steps and a high final accuracy."""
    train, found = runs.data(options.data_dir, options.device, False)[0], {}
    for name in options.tasks:
        task = tasks.TASKS[name]
        for seed in range(options.seeds):
            module = tasks.initialised(task, seed, options.device)
            own = [results[method, name][seed] for method in [*runs.FINDERS, *runs.CRITERIA]]
            own = [result for result in own if not result.get("diverged")]
            masks = [hl.pruning.load_mask(result["mask"], module) for result in own]
            for steps in RANKING_STEPS[:2] if options.quick else RANKING_STEPS:
                batches = [
                    *islice(tasks.Shuffled(train, task.batch), steps),
                    [t[:2048] for t in train],
                ]
                optimizer = hl.optim.SGD(tasks.LR, tasks.MOMENTUM)
                scores = hl.pruning.score_masks(
                    module, masks, tasks.LOSS, batches, optimizer, gradients=False, progress=False
                )
                losses = scores.losses.nan_to_num(torch.inf).cpu()
                rho = spearmanr(-losses, [result["accuracy"] for result in own]).statistic
                found.setdefault((steps, name), []).append({"rho": rho})
    table("Spearman correlation after M steps", found, lambda r: f"{mean(r, 'rho'):.2f}")


def plot(comparison, curves, path):
    """Accuracy against time. A method is a line where it ran at several efforts."""
    names = list(dict.fromkeys(task for _, task in comparison))
    columns = min(len(names), 3)
    shape = -(-len(names) // columns), columns
    size = 4 * columns, 3.1 * shape[0] + 0.8
    figure, axes = plt.subplots(*shape, figsize=size, squeeze=False, layout="constrained")
    for ax, name in zip(axes.flat, names, strict=False):
        best_criterion = max(runs.CRITERIA, key=lambda m: mean(comparison[m, name], "accuracy"))
        for method in [*runs.FINDERS, *runs.DIRECT]:
            points = [r for ((m, _), task), r in curves.items() if (m, task) == (method, name)]
            points = points or [
                r
                for (m, task), r in comparison.items()
                if (m.split(",")[0], task) == (method, name)
            ]
            x, y = ([mean(p, key) for p in points] for key in ("seconds", "accuracy"))
            style = "s--" if method in runs.DIRECT else "o-"
            ax.errorbar(x, y, [deviation(p) for p in points], fmt=style, ms=4, label=method)
        point = [mean(comparison[best_criterion, name], key) for key in ("seconds", "accuracy")]
        note = f"best without training: {best_criterion}, {point[1]:.1f}% in {point[0]:.1f} s"
        ax.set_title(f"{name}\n{note}", fontsize=9)
        best = max(mean(comparison[method, name], "accuracy") for method in runs.FINDERS)
        ax.set_xlim(0)
        if ax.get_ylim()[0] < best - 10:  # A method that fails would hide the others' differences.
            ax.set_ylim(best - 5, best + 1)
        ax.grid(alpha=0.3)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.supxlabel("seconds to find the mask (squares: to train the final network)", fontsize=10)
    figure.supylabel("test accuracy (%)", fontsize=10)
    figure.savefig(path, dpi=100, bbox_inches="tight")
    print(f"\nSaved {path}")
