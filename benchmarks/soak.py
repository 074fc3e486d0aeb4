"""Memory over long runs: at one batch size, and at a size that keeps changing."""

import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import measure, models


def _convolutional() -> nn.Module:
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(nn.Unflatten(1, (4, 8)), *layers, nn.Flatten(), nn.Linear(48, 10))


TARGETS = {"MLP": lambda: models.mlp(32, 32, 10), "CNN": _convolutional}


def trainer(name: str, device: str) -> Callable[[int], None]:
    """A function that trains a hypernetwork for one step, on a batch of the given size."""
    target = hl.Target(TARGETS[name]())
    hypernetwork = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), hl.heads.Dense(target, 16))
    nn.ModuleList([target, hypernetwork]).to(device)
    optimizer = torch.optim.Adam(hypernetwork.parameters())

    def step(size: int) -> None:
        x, y = torch.randn(size, 32, device=device), torch.randint(10, (size,), device=device)
        sets = hypernetwork(torch.randn(16, 4, device=device))
        optimizer.zero_grad()
        # A new function at every step, as in most users' code.
        target.loss(sets, lambda model: F.cross_entropy(model(x), y)).mean().backward()
        optimizer.step()

    return step


def _soak(name: str, changing: bool, device: str, steps: int) -> list[object]:
    step, readings = trainer(name, device), []
    for done in range(1, steps + 1):
        step(2 + done * 389 % 1500 if changing else 128)
        if done % (steps // 4) == 0:
            gc.collect()
            held = 0 if device == "cpu" else torch.accelerator.memory_allocated()
            megabytes = (psutil.Process().memory_info().rss + held) / 1e6
            readings.append(f"{megabytes:,.0f} ({len(gc.get_objects()):,})")
    return [name, "1,500 sizes in turn" if changing else "128", *readings]


def memory(device: str, steps: int = 10_000) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        measure.print_table(
            "Resident MB, and in brackets Python objects, after so many training steps",
            ["target", "batch", *(f"{steps * quarter // 4:,}" for quarter in range(1, 5))],
            (
                pool.submit(_soak, name, changing, device, steps).result()
                for name in TARGETS
                for changing in (False, True)
            ),
        )
