"""An encoder turns each Fashion-MNIST image into a SIREN, which draws it at any resolution."""

import argparse
import math
from pathlib import Path

import fashion_mnist
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
steps, held_out, code = (100, 500, 32) if options.quick else (6000, 10_000, 32)
torch.manual_seed(0)

(train, _), (test, _) = fashion_mnist.load(options.data_dir, options.device)
low, high = train.min(), train.max()
train, test = ((images.flatten(1) - low) / (high - low) for images in (train, test[:held_out]))


class Siren(nn.Module):
    """From a position to a brightness, initialised as by Sitzmann et al. 2020."""

    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(n, width) for n in (2, width, width))
        self.last = nn.Linear(width, 1)
        for layer in self.layers[1:]:
            nn.init.uniform_(layer.weight, -math.sqrt(6 / width) / 10, math.sqrt(6 / width) / 10)

    def forward(self, h):
        for layer in self.layers:
            h = torch.sin(10 * layer(h))
        return self.last(h).squeeze(-1)


def grid(side):
    centres = (torch.arange(side, device=options.device) + 0.5) / side * 2 - 1
    return torch.cartesian_prod(centres, centres)


target = hl.Target(Siren())
hypernetwork = nn.Sequential(
    *(nn.Linear(784, 512), nn.GELU(), nn.Linear(512, code)),
    *(nn.Linear(code, 256), nn.GELU(), nn.LayerNorm(256), hl.heads.Dense(target, 256)),
)
nn.ModuleList([hypernetwork, target]).to(options.device)
optimizer = torch.optim.Adam(hypernetwork.parameters(), 1e-3, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
for _ in trange(steps, desc="training", disable=None):
    images = train[torch.randint(len(train), (64,))]
    losses = target.loss(
        hypernetwork(images), hl.supervised(F.mse_loss), grid(28), hl.PerSet(images)
    )
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    fields = torch.cat([target(hypernetwork(images), grid(28)) for images in test.split(500)])
    enlarged = target(hypernetwork(test[:8]), grid(112))
mean = train.mean(0)
components = torch.linalg.eigh(train.T.cov()).eigenvectors[:, -code:]
linear = mean + (test - mean) @ components @ components.T
for name, drawn in {f"SIRENs from {code} numbers": fields, f"PCA with {code}": linear}.items():
    errors = (drawn.clamp(0, 1) - test).square().mean(1)
    print(f"{name}: held-out PSNR {-10 * errors.log10().mean():.1f} dB")

rows = {"held out": test, "PCA": linear, "SIREN": fields, "SIREN at 4x": enlarged}
figure, axes = plt.subplots(len(rows), 8, figsize=(10, 5), layout="constrained")
for row, (name, images) in zip(axes, rows.items(), strict=True):
    row[0].set_ylabel(name)
    for axis, image in zip(row, images, strict=False):
        axis.imshow(image.cpu().view(math.isqrt(len(image)), -1), cmap="gray", vmin=0, vmax=1)
        axis.set(xticks=[], yticks=[])
figure.savefig(options.output_dir / "neural_fields.png")
print(f"Saved neural_fields.png in {options.output_dir}")
