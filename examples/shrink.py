"""Halve the FLOPs of a trained ResNet on Fashion-MNIST, without training it again."""

import argparse
import copy
from pathlib import Path

import fashion_mnist
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import update_bn
from tqdm import tqdm

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)


def convolution(inputs, outputs, stride=1):
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(*convolution(width, width), nn.ReLU(), *convolution(width, width))

    def forward(self, x):
        return (x + super().forward(x)).relu()


stages = [[*convolution(a, b, 2), nn.ReLU(), Block(b)] for a, b in ((1, 16), (16, 32))]
head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10)
model = nn.Sequential(*stages[0], *stages[1], *head).to(options.device)
(x, y), (x_test, y_test) = fashion_mnist.load(options.data_dir, options.device)
loader = [
    (x[rows], y[rows]) for rows in torch.randperm(6400 if options.quick else 60_000).split(128)
]
loss_fn = hl.supervised(F.cross_entropy)

optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 2 * len(loader))
for batch in tqdm(loader * 2, desc="training", disable=None):
    optimizer.zero_grad()
    loss_fn(model, *batch).backward()
    optimizer.step()
    schedule.step()


@torch.no_grad()
def accuracy(model):
    return (model.eval()(x_test[:2000]).argmax(1) == y_test[:2000]).float().mean()


print(f"dense: {accuracy(model):.1%}")
mask = hl.pruning.find_mask(model, None, loader, 0.5, "magnitude", pattern="groups")
hl.resize(small := copy.deepcopy(model), x[:1], mask=mask)
update_bn(loader[:32], small)
print(f"half the FLOPs, by magnitude: {accuracy(small):.1%}")

groups = hl.pruning.shrink(model, loader, 0.5, effort=0.1 if options.quick else 1)
print(f"half the FLOPs, by shrink: {accuracy(model):.1%}")
print(groups)
groups.plot().figure.savefig(options.output_dir / "shrink.png")
print(f"Saved shrink.png in {options.output_dir}")
