"""A hypernetwork's training step, with which the tests check that nothing piles up over time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models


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
