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
    "search": (0.25, 0.5, 1, 2),
    "gmp": (0.5, 1, 2, 4),
    "imp": (0.5, 1),
    "movement": (0.5, 1),
    "direct GMP": (0.33, 1),
    "RigL": (1, 2),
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
    """The variants with cycles have half the descent, so that all take about as long."""
    half = {"effort": 0.5}
    variants = {
        "the search": {},
        "no preference for starting signs": {"without": "signs"},
        "no weight decay": {"weight_decay": 0},
        "`cycles=5`": half | {"cycles": 5},
        "`cycles=5`, regrowing at random": half | {"cycles": 5, "without": "proposals"},
        "`cycles=4, steps=3`": half | {"cycles": 4, "steps": 3},
        "`cycles=5, population=4`": half | {"cycles": 5, "population": 4},
    }
    runs = {}
    for task in {HARDEST} & set(tasks):
        search = SETTINGS[task]["search"]
        runs |= {(label, task): ("search", search | more) for label, more in variants.items()}
        runs["gmp without weight decay", task] = "gmp", SETTINGS[task]["gmp"] | {"weight_decay": 0}
    return runs
