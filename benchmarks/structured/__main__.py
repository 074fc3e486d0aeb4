"""The quality of trained models that lose a share of their FLOPs, and the time that it takes.

python -m benchmarks.structured --data-dir DIR [--tasks ...] [--methods ...] [--validation]

The folder holds sst2/train.tsv and sst2/dev.tsv, with a sentence, a tab and a label on each line
(Socher et al. 2013, as in github.com/clairett/pytorch-sentiment-classification), and wikitext-2/,
as for `benchmarks.wanda`. Finished runs stay in the output folder, and are not run again.
"""

import argparse
import copy
import json
import time
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from torch.optim.swa_utils import update_bn

import hyperloss as hl
from benchmarks import measure
from benchmarks.structured import torch_pruning_masks
from benchmarks.structured.scale import peak_beyond_now
from benchmarks.structured.tasks import TASKS
from hyperloss.pruning._groups import candidates, probing


def shrink(task, model, options, effort=1):
    loss_fn = task.loss_fn if task.shrink_takes_loss else None
    arguments = {"select": task.select, "effort": 0.02 if options.quick else effort}
    groups = hl.pruning.shrink(model, task.inputs, 1 - task.share, loss_fn, **arguments)
    return {"speed": groups.seconds[1] / groups.seconds[0]}


def dense(task, model, options):
    """Gates adapt a model to its data. So where the pruned ones have them, this has too."""
    if task.shrink_takes_loss:
        hl.pruning.shrink(model, task.inputs, 0, task.loss_fn, task.select)


def one_candidate(task, model, options):
    """The plain scores alone, with the time of the probes and candidates spent on more data."""

    def choices(budget, ranking, goal):
        exact = torch.tensor(budget.catalogue.is_exact)[budget.catalogue.group_of[:-1]]
        return [budget.choose(ranking.with_ties_broken(ranking.scores, exact), exact | True, goal)]

    with patch.object(candidates, "_choices", choices), patch.object(probing, "_FEWEST_ROWS", 1e9):
        return shrink(task, model, options, effort=1.3)


def no_refit(task, model, options):
    arguments = {"pattern": "groups", "select": task.select, "effort": 0.02 if options.quick else 2}
    sparsity = 1 - task.share
    mask = hl.pruning.find_mask(model, None, task.inputs, sparsity, "reconstruction", **arguments)
    hl.resize(model, task.example, mask=mask)
    update_bn(islice(task.loader, 32), model)


def search(task, model, options):
    arguments = {"effort": 0.01, "rounds": 2} if options.quick else {}
    arguments |= {"pattern": "groups", "select": task.select}
    mask = hl.pruning.find_mask(model, task.loss_fn, task.loader, 1 - task.share, **arguments)
    hl.resize(model, task.example, mask=mask)


def torch_pruning(criterion, scope, task, model, options):
    mask = torch_pruning_masks.Scores(task, criterion).mask(task.share, scope)
    hl.resize(model, task.example, mask=mask)
    update_bn(islice(task.loader, 32), model)  # New statistics help it on the ResNet.


METHODS = {
    "dense": dense,
    "shrink": shrink,
    "shrink, one candidate": one_candidate,
    "shrink, no refit": no_refit,
    "search": search,
    **{
        f"Torch-Pruning, {criterion}, {scope}": partial(torch_pruning, criterion, scope)
        for criterion in ("taylor", "magnitude")
        for scope in ("global", "local")
    },
}


def run(task, method, options):
    model = copy.deepcopy(task.model)
    torch.manual_seed(options.seed)
    start = time.perf_counter()
    weights, result = sum(p.nbytes for p in model.parameters()), {}
    peak = peak_beyond_now(lambda: result.update(METHODS[method](task, model, options) or {}))
    result["memory"] = peak / weights
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return result | {"quality": task.quality(model), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--validation", action="store_true", help="judge on held-out training data")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    options = parser.parse_args()
    if options.data_dir is None and options.tasks != ["ResNet-8"]:
        parser.error("the language models need --data-dir")
    options.output_dir = options.output_dir / "quick" if options.quick else options.output_dir
    options.output_dir.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        task, rows = TASKS[name](options), []
        for method in options.methods:
            path = options.output_dir / f"{name}-{method}-{options.seed}-{options.validation}.json"
            if not path.exists():
                path.write_text(json.dumps(run(task, method, options)))
            result = json.loads(path.read_text())
            speed = f"{result['speed']:.1f}x" if "speed" in result else ""
            cells = f"{result['quality']:.1f}", f"{result['seconds']:.0f}", speed
            rows.append([method, *cells, f"{result.get('memory', 0):.2f}"])
        title = f"{name}, with {task.share:.0%} of its FLOPs"
        measure.print_table(
            title, ["method", "quality", "seconds", "speed", "peak / weights"], rows
        )


if __name__ == "__main__":
    main()
