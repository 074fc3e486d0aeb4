"""The networks that the benchmarks run."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

Norm = Callable[[int], nn.Module]


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU("tanh"), nn.Linear(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def residual_mlp(inputs: int, width: int, outputs: int, blocks: int) -> nn.Sequential:
    body = [Residual(width) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(inputs, width), *body, nn.Linear(width, outputs))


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
    a: int, b: int, kernel: int = 3, stride: int = 1, groups: int = 1, norm: Norm = _group_norm
) -> nn.Sequential:
    convolution = nn.Conv2d(a, b, kernel, stride, kernel // 2, groups=groups, bias=False)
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


def separable() -> nn.Sequential:
    layers = [_normalized(3, 16), nn.ReLU()]
    for a, b in pairwise((16, 32, 64)):
        layers += [_normalized(a, a, 3, 2, a), nn.ReLU(), _normalized(a, b, 1), nn.ReLU()]
    return nn.Sequential(*layers, *_classifier(64))


class Level(nn.Module):
    """One level of a UNet, around all the coarser ones."""

    def __init__(self, inputs: int, *widths: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(inputs, widths[0], 3, padding=1), nn.ReLU())
        inner = Level(*widths) if len(widths) > 2 else nn.Conv2d(*widths, 3, padding=1)
        self.inner = nn.Sequential(nn.MaxPool2d(2), inner, nn.Upsample(scale_factor=2))
        self.up = nn.Sequential(nn.Conv2d(sum(widths[:2]), widths[0], 3, padding=1), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


def unet() -> nn.Sequential:
    return nn.Sequential(Level(2, 16, 32, 32, 32), nn.Conv2d(16, 2, 3, padding=1))


def conv4(width: int = 32, ways: int = 5) -> nn.Sequential:
    """The usual network for few-shot learning, on images of 28 by 28."""
    layers: list[nn.Module] = []
    for channels in (1, width, width, width):
        norm = nn.BatchNorm2d(width, track_running_stats=False)
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [convolution, norm, nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, ways))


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
