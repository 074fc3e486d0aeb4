"""One run of one contender, and a store of the runs that are done."""

import hashlib
import json
import time
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch

import hyperloss as hl
from benchmarks.accuracy import direct, tasks
from examples import fashion_mnist
from hyperloss.pruning import _problem, _search
from hyperloss.pruning._sparsities import on_the_way

FINDERS = ["search", "gmp", "imp", "movement"]
DIRECT = {"direct GMP": direct.DirectGradual, "RigL": direct.RigL}
CRITERIA = ["synflow", "force", "prospr", "snip", "grasp", "magnitude", "random"]
DIRECT_STEPS = 3  # At an effort of 1, as a multiple of the steps that train a mask.

# Each takes one part out of the search.
WITHOUT = {
    "proposals": lambda: mock.patch.object(_search.Search, "_proposals", _random_proposals),
    "signs": lambda: mock.patch.object(_search, "_FLIPPED", 1.0),
}


class Run(NamedTuple):
    task: str
    method: str
    settings: dict  # For `find_mask`, but for "lr", "weight_decay", "batch" and "without".
    seed: int
    validation: bool = False  # Whether it is judged on held-out training images.


def result_of(run, options):
    """Its accuracy and seconds, from the output folder if it has been run before."""
    path = stem_of(run, options).with_suffix(".json")
    if not path.exists():
        result = _execute(run, options)
        path.write_text(json.dumps(run._asdict() | result))
        print(f"{run.task}, {run.method} {run.settings}, seed {run.seed}: {result}", flush=True)
    return json.loads(path.read_text()) | {"mask": path.with_suffix(".safetensors")}


def stem_of(run, options):
    settings = {n: v for n, v in run.settings.items() if (n, v) != ("effort", 1)}
    key = json.dumps(
        [*run._replace(settings=settings), options.quick, options.device], sort_keys=True
    )
    return options.output_dir / "accuracy" / hashlib.sha256(key.encode()).hexdigest()[:16]


@cache
def data(data_dir, device, validation):
    train, test = fashion_mnist.load(data_dir, device)
    if not validation:
        return train, test
    return [t[: -tasks.HELD_OUT] for t in train], [t[-tasks.HELD_OUT :] for t in train]


def _execute(run, options):
    task, settings = tasks.TASKS[run.task], dict(run.settings)
    train, test = data(options.data_dir, options.device, run.validation)
    if options.quick:
        task, test = task._replace(steps=2), [t[:500] for t in test]
        settings |= {"rounds": 1, "trial_steps": 2} | ({"effort": 0.01} if "lr" in settings else {})
    module = tasks.initialised(task, run.seed, options.device)
    loader = tasks.Shuffled(train, settings.pop("batch", task.batch))
    if "lr" in settings:
        rate, decay = settings.pop("lr"), settings.pop("weight_decay")
        settings["optimizer"] = hl.optim.SGD(rate, tasks.MOMENTUM, decay)
    # As in the papers, the output layer is pruned too.
    settings |= {"select": list(module.parameters()), "seed": run.seed, "progress": False}

    with ExitStack() as stack:
        stack.enter_context(_ranking_any_scores())
        if "without" in settings:
            stack.enter_context(WITHOUT[settings.pop("without")]())
        start, sets = time.perf_counter(), None
        try:
            if run.method == "dense":
                mask = hl.pruning.find_mask(module, None, None, 0, "magnitude", **settings)
            elif run.method in DIRECT:
                steps = settings.pop("effort", 1) * DIRECT_STEPS * task.steps
                kind = DIRECT[run.method]
                mask, sets = direct.train(kind, module, loader, task.sparsity, steps, **settings)
            else:
                arguments = module, tasks.LOSS, loader, task.sparsity, run.method
                mask = hl.pruning.find_mask(*arguments, **settings)
        except ValueError as error:
            if "not finite" not in str(error):
                raise
            return {"accuracy": 10.0, "seconds": time.perf_counter() - start, "diverged": True}
        seconds = time.perf_counter() - start
    hl.pruning.save_mask(mask, stem_of(run, options).with_suffix(".safetensors"))
    sets = sets or tasks.trained(task, module, mask, train, run.seed)
    return {"accuracy": tasks.accuracy(module, sets, test), "seconds": seconds}


def _ranking_any_scores():
    """A method that cuts the network goes on, with ties by position, so that it gets a figure."""

    def prune(method, scores, progress, regrow=False):
        _problem.check_finite(scores)
        goals = [on_the_way(goal, progress) for goal in method.goals]
        return method.problem.choose(
            scores, method.problem.allowed if regrow else method.masks, goals
        )

    return mock.patch.object(_problem.Method, "prune", prune)


def _random_proposals(search):
    return {name: torch.rand(m.shape, device=m.device) for name, m in search.masks.items()}
