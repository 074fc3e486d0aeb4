"""The networks that the benchmarks and some tests run."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Norm = Callable[[int], nn.Module]


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class MLP(nn.Module):
    def __init__(self, *widths: int, activation: Callable[[Tensor], Tensor] = F.relu) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths[:-1]))
        self.output = nn.Linear(*widths[-2:])
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.output(x)


class LogisticRegression(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.linear(x))


class ResidualMLP(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.input = nn.Linear(inputs, width)
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.GELU("tanh"),
                nn.Linear(width, width),
            )
            for _ in range(blocks)
        )
        self.output = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.input(x)
        for branch in self.branches:
            x = x + branch(x)
        return self.output(x)


def lenet300() -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), *mlp(784, 300, 100, 10))


def lenet5() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *mlp(400, 120, 84, 10),
    )


def cnn(batch_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for a, b in pairwise((3, 16, 32, 64)):
        norm = nn.BatchNorm2d(b, track_running_stats=False) if batch_norm else nn.GroupNorm(4, b)
        pool = nn.MaxPool2d(2) if b < 64 else nn.AdaptiveAvgPool2d(1)
        layers += [nn.Conv2d(a, b, 3, padding=1), norm, nn.ReLU(), pool]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))


def _group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(4, channels)


def _normalized(
    a: int, b: int, kernel: int = 3, stride: int = 1, norm: Norm = _group_norm
) -> nn.Sequential:
    convolution = nn.Conv2d(a, b, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, norm(b))


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


class BasicBlock(nn.Module):
    def __init__(self, a: int, b: int, norm: Norm) -> None:
        super().__init__()
        stride, layer = b // a, partial(_normalized, norm=norm)
        self.branch = nn.Sequential(layer(a, b, 3, stride), nn.ReLU(), layer(b, b))
        self.shortcut = nn.Sequential() if a == b else layer(a, b, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet(channels: int = 3, stride: int = 1, norm: Norm = _group_norm) -> nn.Sequential:
    blocks = [BasicBlock(a, b, norm) for a, b in pairwise((16, 16, 32, 64))]
    stem = _normalized(channels, 16, stride=stride, norm=norm)
    return nn.Sequential(stem, nn.ReLU(), *blocks, *_classifier(64))


class Conv4(nn.Module):
    """The usual network for few-shot learning, on images of 28 by 28."""

    def __init__(self, width: int = 32, ways: int = 5) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width, track_running_stats=False),
            )
            for channels in (1, width, width, width)
        )
        self.output = nn.Linear(width, ways)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = F.max_pool2d(F.relu(block(x)), 2)
        return self.output(x.flatten(1))


def transformer() -> nn.Sequential:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True) for _ in range(2))
    )


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 32, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])
