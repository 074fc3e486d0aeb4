"""Which runs make up each table and plot. Each is a dict of (row, task) -> (method, settings)."""

import json
from pathlib import Path

from benchmarks.accuracy.runs import CRITERIA, DIRECT, FINDERS

# For each task and method, what `tuning.tune` found.
SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())
# The best of 20, 60 and 200 rounds, at batches of 256 and 2,048, on validation data.
FORCE = {"LeNet-300-100": {"rounds": 20, "batch": 2048}, "LeNet-5": {"rounds": 200}}
HARDEST = "LeNet-300-100, 99.8%"
EFFORTS = {
    "search": (0.2, 1, 2, 4),
    "gmp": (0.5, 1, 2, 4),
    "imp": (0.5, 1, 2),
    "movement": (1, 2),
    "direct GMP": (0.33, 1, 2),
    "RigL": (0.33, 1, 2),
}


def comparison(tasks):
    runs = {}
    for task in tasks:
        runs["dense", task] = "dense", {}
        runs |= {(method, task): (method, SETTINGS[task][method]) for method in [*FINDERS, *DIRECT]}
        runs["gmp, `effort=2`", task] = "gmp", SETTINGS[task]["gmp"] | {"effort": 2}
        runs |= {(method, task): (method, {}) for method in CRITERIA}
        runs["force", task] = "force", FORCE.get(task.split(",")[0], {})
    return runs


def curves(tasks):
    return {
        ((method, effort), task): (method, SETTINGS[task][method] | {"effort": effort})
        for task in {HARDEST} & set(tasks)
        for method, efforts in EFFORTS.items()
        for effort in efforts
    }


def ablation(tasks):
    """The variants that cost more for each cycle have fewer cycles, to take about as long."""
    variants = {
        "the search": {"effort": 2},
        "random regrowth": {"effort": 2, "without": "proposals"},
        "`steps=3`": {"effort": 1.4, "steps": 3},
        "`population=4`": {"effort": 1.2, "population": 4},
        "no preference for starting signs": {"effort": 2, "without": "signs"},
        "pruning by size alone": {"effort": 2, "without": "saliency"},
    }
    runs = {}
    for task in {HARDEST} & set(tasks):
        search = SETTINGS[task]["search"]
        runs |= {(label, task): ("search", search | more) for label, more in variants.items()}
        runs["no weight decay", task] = "search", search | {"effort": 2, "weight_decay": 0}
        runs["gmp without weight decay", task] = "gmp", SETTINGS[task]["gmp"] | {"weight_decay": 0}
    return runs
