"""Test accuracy of the masks that each method finds, on Fashion-MNIST.

python -m benchmarks.accuracy [--data-dir DIR] [--quick]
"""

import argparse
import json
import math
import statistics
import time
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

import hyperloss as hl
from benchmarks import measure, models
from examples import fashion_mnist

METHODS = [
    "search",
    "synflow",
    "force",
    "iterative_snip",
    "prospr",
    "snip",
    "grasp",
    "magnitude",
    "random",
]
SHUFFLED = "search, shuffled"  # Each layer keeps as many weights, at random places.
NETWORKS = {
    "LeNet-300-100": (models.lenet300, [0.95, 0.98, 0.995]),
    "LeNet-5": (models.lenet5, [0.99]),
}
# For FORCE and iterative SNIP: the best of the settings that were tried on validation data.
BASELINE_BATCH = {"LeNet-300-100": 2048, "LeNet-5": 256}
BASELINE_ROUNDS = {"LeNet-300-100": 20, "LeNet-5": 200}
RANKING_STEPS = [0, 3, 10, 30, 100]
BATCH, LR, MOMENTUM, DECAY = 256, 0.05, 0.9, 1e-4
LOSS = hl.supervised(F.cross_entropy)


class Shuffled:
    """Full batches, in a new order each time that it is read."""

    def __init__(self, data, epochs=1, size=BATCH):
        self.x, self.y = data
        self.epochs, self.size = epochs, min(size, len(self.x))

    def __len__(self):
        return self.epochs * (len(self.x) // self.size)

    def __iter__(self):
        for _ in range(self.epochs):
            for rows in torch.randperm(len(self.x)).split(self.size)[: len(self.x) // self.size]:
                yield self.x[rows], self.y[rows]


def initialised(make, seed, device):
    torch.manual_seed(seed)
    module = make()
    for parameter in module.parameters():
        (nn.init.kaiming_normal_ if parameter.ndim > 1 else nn.init.zeros_)(parameter)
    return module.to(device)


@torch.no_grad()
def train_together(module, masks, train, test, epochs, seed):
    """The accuracy, in percent, that each mask reaches from the module's weights."""
    target, batches = hl.Target(module), Shuffled(train, epochs)
    sets = {name: p.expand(len(masks), *p.shape) for name, p in module.named_parameters()}

    def cosine(step):
        return LR * (1 + math.cos(math.pi * step / len(batches))) / 2

    torch.manual_seed(seed)
    sets = hl.unroll(
        target, sets, LOSS, batches, hl.optim.SGD(cosine, MOMENTUM, DECAY), masks=masks
    )
    return (100 * (target(sets, test[0]).argmax(-1) == test[1]).float().mean(1)).tolist()


def rank_correlations(module, masks, accuracies, train):
    """Spearman's rho between a low loss after M steps and a high final accuracy, for each M."""
    found = []
    for steps in RANKING_STEPS:
        batches = [
            batch for batch, _ in zip(Shuffled(train, steps + 1), range(steps), strict=False)
        ]
        batches.append((train[0][: 8 * BATCH], train[1][: 8 * BATCH]))
        scores = hl.pruning.score_masks(
            module,
            masks,
            LOSS,
            batches,
            hl.optim.SGD(LR, MOMENTUM),
            gradients=False,
            progress=False,
        )
        found.append(float(spearmanr(-scores.losses.cpu(), accuracies).statistic))
    return found


def run_one(name, module, sparsity, train, test, seed, options):
    masks, seconds = {}, {}
    for method in METHODS:
        iterative = method in ("force", "iterative_snip")
        effort = {"rounds": BASELINE_ROUNDS[name]} if iterative else {}
        if options.quick:
            effort = {"rounds": 2, "trial_steps": 2, "population": 2}
        loader = Shuffled(train, size=BASELINE_BATCH[name] if iterative else BATCH)
        start = time.perf_counter()
        masks[method] = hl.pruning.find_mask(
            module, LOSS, loader, sparsity, method, seed=seed, progress=False, **effort
        )
        seconds[method] = time.perf_counter() - start
    torch.manual_seed(seed)
    masks[SHUFFLED] = {
        name: kept.flatten()[torch.randperm(kept.numel())].view(kept.shape)
        for name, kept in masks["search"].items()
    }
    accuracies = train_together(module, list(masks.values()), train, test, options.epochs, seed)
    return {
        "accuracy": dict(zip(masks, accuracies, strict=True)),
        "seconds": seconds,
        "rho": rank_correlations(module, list(masks.values()), accuracies, train),
    }


def run_all(train, test, options):
    """network -> sparsity -> one result for each seed. A sparsity of "0" is the dense network."""
    results = defaultdict(lambda: defaultdict(list))
    for name in options.networks:
        make, sparsities = NETWORKS[name]
        for seed in range(options.seeds):
            module = initialised(make, seed, options.device)
            dense = hl.pruning.find_mask(module, None, None, 0, "magnitude")
            results[name]["0"] += train_together(module, [dense], train, test, options.epochs, seed)
            for sparsity in sparsities[-1:] if options.quick else sparsities:
                result = run_one(name, module, sparsity, train, test, seed, options)
                results[name][str(sparsity)].append(result)
                rounded = {method: round(a, 1) for method, a in result["accuracy"].items()}
                print(f"{name}, seed {seed}, {sparsity:.1%}: {rounded}", flush=True)
    return results


def spread(values):
    return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else 0.0


def report(results, path):
    columns = {
        f"{name}, {100 * float(sparsity):g}%": (runs, by_sparsity["0"])
        for name, by_sparsity in results.items()
        for sparsity, runs in by_sparsity.items()
        if sparsity != "0"
    }
    table = {
        method: [spread([run["accuracy"][method] for run in runs]) for runs, _ in columns.values()]
        for method in [*METHODS, SHUFFLED]
    }
    dense = [spread(values) for _, values in columns.values()]
    measure.print_table(
        "Accuracy in percent: mean and standard deviation over seeds",
        ["method", *columns],
        (
            [m, *(f"{a:.1f} ± {b:.1f}" for a, b in row)]
            for m, row in ({"dense": dense} | table).items()
        ),
    )
    measure.print_table(
        f"Mean seconds to find a mask, on {torch.get_num_threads()} thread(s)",
        ["method", *columns],
        (
            [
                m,
                *(
                    f"{statistics.mean(r['seconds'][m] for r in runs):.2f}"
                    for runs, _ in columns.values()
                ),
            ]
            for m in METHODS
        ),
    )
    measure.print_table(
        "Mean Spearman correlation of the loss after M steps with final accuracy, over those masks",
        ["M", *columns],
        (
            [
                m,
                *(
                    f"{statistics.mean(r['rho'][i] for r in runs):.2f}"
                    for runs, _ in columns.values()
                ),
            ]
            for i, m in enumerate(RANKING_STEPS)
        ),
    )

    size = (1.2 + 2.6 * len(columns), 3.6)
    figure, axes = plt.subplots(
        1, len(columns), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for i, (ax, title) in enumerate(zip(axes[0], columns, strict=True)):
        means, deviations = zip(*(row[i] for row in table.values()), strict=True)
        colours = ["tab:orange" if method == "search" else "tab:blue" for method in table]
        ax.barh(list(table), means, xerr=deviations, color=colours)
        for row, mean in enumerate(means):
            ax.text(112, row, f"{mean:.1f}", ha="right", va="center", fontsize=9)
        ax.axvline(dense[i][0], color="grey", linestyle="--")
        ax.set(title=title, xlim=(0, 114), xticks=range(0, 101, 20))
    axes[0, 0].invert_yaxis()
    figure.supxlabel(
        "Fashion-MNIST accuracy (%); the dashed line is the dense network", fontsize=10
    )
    figure.savefig(path, dpi=110)
    print(f"\nSaved {path}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--validation",
        action="store_true",
        help="for tuning: hold out the last 5,000 training images, and leave the test set alone",
    )
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    options = parser.parse_args(arguments)

    train, test = (
        [t.to(options.device) for t in part] for part in fashion_mnist.load(options.data_dir)
    )
    if options.validation:
        train, test = [t[:-5000] for t in train], [t[-5000:] for t in train]
    if options.quick:
        options.seeds = options.epochs = 1
        train, test = [t[:1024] for t in train], [t[:1024] for t in test]
    options.output_dir.mkdir(parents=True, exist_ok=True)
    results = run_all(train, test, options)
    (options.output_dir / "accuracy.json").write_text(json.dumps(results, indent=1))
    report(results, options.output_dir / "accuracy.png")


if __name__ == "__main__":
    main()
