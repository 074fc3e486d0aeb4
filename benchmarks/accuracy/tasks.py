"""The networks, their data, and the training that every mask is judged by."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models

LR, MOMENTUM, DECAY = 0.05, 0.9, 1e-4
HELD_OUT = 10_000
LOSS = hl.supervised(F.cross_entropy)


class Task(NamedTuple):
    make: Callable[[], nn.Module]
    sparsity: float
    batch: int = 256
    steps: int = 2340  # Of training: ten epochs at the default batch.


TASKS = {
    **{f"LeNet-300-100, {s:g}%": Task(models.lenet300, s / 100) for s in (95, 98, 99.5, 99.8)},
    "LeNet-5, 99%": Task(models.lenet5, 0.99),
    "ResNet-8, 99%": Task(partial(models.resnet, 1, 2, nn.BatchNorm2d), 0.99, 64, 1874),
}


class Shuffled:
    """Full batches without end, in a new order for each epoch."""

    def __init__(self, data, size):
        (self.x, self.y), self.size = data, size

    def __iter__(self):
        while True:
            for rows in torch.randperm(len(self.x)).split(self.size)[: len(self.x) // self.size]:
                rows = rows.to(self.x.device)
                yield self.x.index_select(0, rows), self.y[rows]


def initialised(task, seed, device):
    torch.manual_seed(seed)
    module = task.make()
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    return module.to(device)


def cosine(step, total):
    return (1 + math.cos(math.pi * step / total)) / 2


@torch.no_grad()
def trained(task, module, mask, data, seed):
    """The one set that `mask` reaches from the module's weights."""
    torch.manual_seed(seed)
    optimizer = hl.optim.SGD(lambda step: LR * cosine(step, task.steps), MOMENTUM, DECAY)
    run = hl.Trainer(hl.Target(module), hl.repeat(module, 1), LOSS, optimizer, masks=[mask])
    for _, batch in zip(range(task.steps), Shuffled(data, task.batch), strict=False):
        run.step(*batch)
    return run.sets


@torch.no_grad()
def accuracy(module, sets, data):
    """In percent."""
    target = hl.Target(module.eval())
    predictions = torch.cat([target(sets, x)[0].argmax(-1) for x in data[0].split(500)])
    module.train()
    return 100 * (predictions == data[1]).float().mean().item()
