"""Halve a network's widths between epochs on Fashion-MNIST, with one optimiser throughout."""

import argparse
import copy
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
epochs, shrinking, size = 8, (2, 3, 4), 2560 if options.quick else 60_000
torch.manual_seed(0)

(x, y), (x_test, y_test) = fashion_mnist.load(options.data_dir, options.device)
layers = [m for n in (784, 512) for m in (nn.Linear(n, 512), nn.BatchNorm1d(512), nn.ReLU())]
start = nn.Sequential(nn.Flatten(), *layers, nn.Linear(512, 10))

figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
for name in ("full size", "shrunk"):
    torch.manual_seed(1)  # Both see the same batches.
    model, curve = copy.deepcopy(start).to(options.device), []
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in trange(epochs, desc=name, disable=None):
        if name == "shrunk" and epoch in shrinking:
            # The units that the next layer leans on most.
            uses = {"1": model[4].weight.norm(dim=0), "4": model[7].weight.norm(dim=0)}
            keep = {layer: use.topk(len(use) // 2).indices for layer, use in uses.items()}
            hl.resize(model, x[:2], keep=keep, optimizer=optimizer)
        for rows in torch.randperm(size).split(256):
            optimizer.zero_grad()
            F.cross_entropy(model.train()(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
        curve.append(100 * (model.eval()(x_test).argmax(1) == y_test).float().mean().item())
    print(f"{name}: {hl.Layout(model).size:,} parameters, test accuracy {curve[-1]:.1f}%")
    axis.plot(range(1, epochs + 1), curve, "o-", label=name)

hl.load_resized(start, model.state_dict())  # A fresh instance takes the smaller checkpoint.
axis.set(xlabel="epochs", ylabel="test accuracy, %")
axis.legend()
figure.savefig(options.output_dir / "shrink.png")
print(f"Saved shrink.png in {options.output_dir}")
