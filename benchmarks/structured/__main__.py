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

import torch
from torch.optim.swa_utils import update_bn

import hyperloss as hl
from benchmarks import measure
from benchmarks.structured import torch_pruning_masks
from benchmarks.structured.tasks import TASKS


def shrink(task, model, options, **arguments):
    loader = getattr(task.loader, "inputs", task.loader)
    loss_fn = task.loss_fn if task.shrink_takes_loss else None
    arguments |= {"effort": 0.02} if options.quick else {}
    hl.pruning.shrink(model, loader, 1 - task.share, loss_fn, task.select, **arguments)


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
    "dense": lambda task, model, options: None,
    "shrink": shrink,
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
    METHODS[method](task, model, options)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return {"quality": task.quality(model), "seconds": seconds}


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
            rows.append([method, f"{result['quality']:.1f}", f"{result['seconds']:.0f}"])
        title = f"{name}, with {task.share:.0%} of its FLOPs"
        measure.print_table(title, ["method", "quality", "seconds"], rows)


if __name__ == "__main__":
    main()
