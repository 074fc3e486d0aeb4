"""Quality against FLOPs, for trained models that lose whole heads, units and channels.

python -m benchmarks.structured --data-dir DIR [--tasks ...] [--validation]

The folder holds sst2/train.tsv and sst2/dev.tsv, with a sentence, a tab and a label on each line
(Socher et al. 2013, as in github.com/clairett/pytorch-sentiment-classification), and wikitext-2/,
as for `benchmarks.wanda`. Finished runs stay in the output folder, and are not run again.
"""

import argparse
import copy
import json
import statistics
import time
from functools import cache, partial
from itertools import islice
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.optim.swa_utils import update_bn

import hyperloss as hl
from benchmarks import measure
from benchmarks.structured import torch_pruning_masks
from benchmarks.structured.tasks import TASKS

SHARES = {"DistilBERT": (0.5, 0.25), "distilgpt2": (0.7, 0.5), "ResNet-8": (0.85, 0.7, 0.5, 0.35)}
OURS = {
    "search": {},
    "search, `population=1`": {"population": 1},
    "Fisher, 32 rounds": {"method": "fisher", "rounds": 32},
    "Fisher, once": {"method": "fisher"},
    "magnitude": {"method": "magnitude"},
}
# At twice the effort, Fisher scores take as long as the search. These run at one share a task.
LONGER = {
    "Fisher, 32 rounds, `effort=2`": {"method": "fisher", "rounds": 32, "effort": 2},
    "search, `effort=2`": {"effort": 2},
}
LONGER_AT = {"DistilBERT": 0.25, "distilgpt2": 0.7, "ResNet-8": 0.5}
THEIRS = {
    f"Torch-Pruning, {criterion}, {scope}": (criterion, scope)
    for criterion in ("taylor", "magnitude")
    for scope in ("global", "local")
}


class Runs:
    def __init__(self, name, seed, options):
        self.options, self.seed = argparse.Namespace(**vars(options), seed=seed), seed
        self.path = options.output_dir / f"structured-{name}-{seed}-{options.validation}.json"
        self.done = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.task = TASKS[name](self.options)
        self.scores = cache(partial(torch_pruning_masks.Scores, self.task))

    def result(self, method, share):
        if (key := f"{method} at {share}") not in self.done:
            self.done[key] = self.run(method, share)
            self.path.write_text(json.dumps(self.done, indent=1))
            print(f"{self.path.stem}, {key}: {self.done[key]}", flush=True)
        return self.done[key]

    def run(self, method, share):
        task, model, result = self.task, copy.deepcopy(self.task.model), {}
        if method != "dense":
            start = time.perf_counter()
            mask = self.mask(method, share)
            hl.resize(model, task.example, mask=mask)
            result["seconds"] = time.perf_counter() - start
        with torch.no_grad():
            result["quality"] = task.quality(model)
            if method == "search":
                result["speed"] = self.speed(model)
            if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
                update_bn(islice(task.loader, 1 if self.options.quick else 32), model)
                result["with new statistics"] = task.quality(model)
        return result

    def mask(self, method, share):
        task = self.task
        torch.manual_seed(self.seed)
        if method in THEIRS:
            criterion, scope = THEIRS[method]
            return self.scores(criterion).mask(share, scope)
        options = (OURS | LONGER)[method] | {
            "pattern": "groups",
            "select": task.select,
            "progress": False,
        }
        options |= {"effort": 0.01, "rounds": 2} if self.options.quick else {}
        return hl.pruning.find_mask(task.model, task.loss_fn, task.loader, 1 - share, **options)

    def speed(self, model):
        """How many times as fast as the dense model it runs the example."""
        x = self.task.example
        contenders = {
            name: (lambda m=m: [m(**x)[0] if isinstance(x, dict) else m(x)])
            for name, m in {"dense": self.task.model, "resized": model}.items()
        }
        times = measure.times(contenders, self.options.device, 0.1 if self.options.quick else 4)
        return times["dense"] / times["resized"]


def cell(values):
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"


def as_used(method, result):
    """The quality that a user gets: new BatchNorm statistics help every method but the search."""
    renewed = "with new statistics" in result and not method.startswith("search")
    return result["with new statistics" if renewed else "quality"]


def report(name, ax, options):
    seeds = range(3 if name == "ResNet-8" and not options.quick else 1)
    runs, shares = [Runs(name, seed, options) for seed in seeds], options.shares or SHARES[name]
    methods = [*OURS, *(THEIRS if name != "DistilBERT" and not options.quick else ())]
    found = {m: [[run.result(m, share) for run in runs] for share in shares] for m in methods}
    dense, task = runs[0].result("dense", 1)["quality"], runs[0].task
    if task.lower_is_better:  # A language model that has not seen the text gains from its gates.
        tuned = runs[0].result("search, `population=1`", 1)["quality"]
        print(f"\n{name} with trained gates and no pruning: {tuned:.1f}")
    header = ["FLOPs kept", *(f"{share:.0%}" for share in shares)]
    for key in found["search"][0][0]:
        have = [m for m in methods if key in found[m][0][0]]
        rows = [[m, *(cell([r[key] for r in results]) for results in found[m])] for m in have]
        measure.print_table(f"{name} (dense {dense:.1f}): {key}", header, rows)

    if (share := LONGER_AT[name]) in shares and not options.quick:
        longer = list(LONGER)[: 1 if name == "distilgpt2" else None]
        rows = [[m, cell([as_used(m, run.result(m, share)) for run in runs])] for m in longer]
        measure.print_table(f"{name}, with more effort", ["FLOPs kept", f"{share:.0%}"], rows)

    for number, method in enumerate([*OURS, *THEIRS]):
        if method in found:
            means = [statistics.mean(as_used(method, r) for r in rs) for rs in found[method]]
            style = {"color": f"C{number}", "label": method.replace("`", ""), "ms": 4}
            x = [100, *(100 * share for share in shares)]
            ax.plot(x, [dense, *means], "o-" if method in OURS else "s:", **style)
    ax.set(title=name, xlabel="FLOPs kept (%)", ylabel=task.label)
    ax.set_yscale("log" if task.lower_is_better else "linear")
    ax.grid(alpha=0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--shares", nargs="+", type=float, help="of the FLOPs to keep")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--validation", action="store_true", help="judge on held-out training data")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    options = parser.parse_args()
    if options.data_dir is None and options.tasks != ["ResNet-8"]:
        parser.error("the language models need --data-dir")
    options.output_dir = options.output_dir / "quick" if options.quick else options.output_dir
    options.output_dir.mkdir(parents=True, exist_ok=True)

    count = len(options.tasks)
    figure, axes = plt.subplots(
        1, count, figsize=(4 * count, 4.2), squeeze=False, layout="constrained"
    )
    for name, ax in zip(options.tasks, axes.flat, strict=True):
        report(name, ax, options)
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=count + 1, fontsize=9
    )
    figure.savefig(options.output_dir / "structured.png", dpi=100)


if __name__ == "__main__":
    main()
