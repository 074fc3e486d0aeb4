"""The networks that the benchmarks run."""

from itertools import pairwise

from torch import Tensor, nn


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
