"""Seeded random stacks of layers, to catch what goes wrong only where two rules meet."""

import random
from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.conformance.case import Case
from tests.helpers import Lambda

WIDTH = 4


def residual(block):
    return Lambda(lambda m, x: x + m.block(x), block=block)


def first_output(layer):
    return Lambda(lambda m, x: m.layer(x)[0], layer=layer)


ANYWHERE = [nn.Tanh, nn.GELU, nn.SiLU, nn.Softplus, partial(nn.PReLU, 1), partial(nn.Softmax, 1)]
ON_IMAGES = [
    partial(nn.Conv2d, WIDTH, WIDTH, 3, padding=1),
    partial(nn.Conv2d, WIDTH, WIDTH, 1, groups=2, bias=False),
    partial(nn.ConvTranspose2d, WIDTH, WIDTH, 3, padding=1),
    partial(nn.BatchNorm2d, WIDTH),
    partial(nn.GroupNorm, 2, WIDTH),
    partial(nn.InstanceNorm2d, WIDTH, affine=True, track_running_stats=True),
    partial(nn.AvgPool2d, 3, 1, 1),
    partial(nn.ChannelShuffle, 2),
    lambda: residual(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, padding_mode="circular")),
]
ON_SEQUENCES = [
    partial(nn.Linear, WIDTH, WIDTH),
    partial(nn.LayerNorm, WIDTH),
    partial(nn.RMSNorm, WIDTH),
    partial(nn.TransformerEncoderLayer, WIDTH, 2, 5, 0.0, "gelu", batch_first=True),
    lambda: first_output(nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)),
    lambda: residual(first_output(nn.GRU(WIDTH, WIDTH, batch_first=True))),
]
ON_VECTORS = [
    partial(nn.Linear, WIDTH, WIDTH),
    partial(nn.BatchNorm1d, WIDTH, momentum=None),
    partial(nn.LayerNorm, WIDTH),
    partial(nn.GRUCell, WIDTH, WIDTH),
    lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: residual(nn.Linear(WIDTH, WIDTH, bias=False)),
]


def compose(seed):
    choose = random.Random(seed)

    def some(pool):
        return [choose.choice(pool if choose.random() < 0.7 else ANYWHERE)() for _ in range(3)]

    return nn.Sequential(
        *some(ON_IMAGES),
        # Each row of pixels becomes one step of a sequence.
        Lambda(lambda m, x: x.view(len(x), WIDTH, 3, 2).sum(3).transpose(1, 2)),
        *some(ON_SEQUENCES),
        Lambda(lambda m, x: x[:, -1] + x.mean(1)),
        *some(ON_VECTORS),
    )


CASES = [
    Case(
        "Random compositions",
        f"composition-{seed}",
        partial(compose, seed),
        lambda: (torch.randn(5, WIDTH, 3, 2),),
        train=seed % 3 > 0,
        twice=False,
    )
    for seed in range(16)
]
