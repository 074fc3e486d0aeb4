"""Teach a digit classifier five more digits: grow it, and freeze the units that it already has."""

import argparse
import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
steps = 150 if options.quick else 500
torch.manual_seed(0)

x, y = (torch.tensor(part, device=options.device) for part in load_digits(return_X_y=True))
x, held_out = x.float() / 8 - 1, torch.rand(len(x)).to(options.device) < 0.3


def logits(model, task, rows):
    """Task 0 is the digits 0 to 4, and task 1 the others. Each has five outputs of its own."""
    rows = rows & (y // 5 == task)
    return model(x[rows])[:, 5 * task : 5 * task + 5], y[rows] % 5


def train(model, optimizer, task, name):
    """Returns the held-out accuracy on each task so far, after each step."""
    curve = []
    for _ in trange(steps, desc=name, disable=None):
        optimizer.zero_grad()
        F.cross_entropy(*logits(model, task, ~held_out)).backward()
        optimizer.step()
        judged = [logits(model, known, held_out) for known in range(task + 1)]
        curve.append([100 * (z.argmax(1) == labels).float().mean().item() for z, labels in judged])
    return torch.tensor(curve)


first = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 5)).to(options.device)
first_optimizer = torch.optim.AdamW(first.parameters(), 0.01, weight_decay=0.1)
before = train(first, first_optimizer, 0, "digits 0 to 4")[-1, 0]
print(f"before: {before:.1f}% on the first digits")

figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
for axis, name in zip(axes, ("grown", "grown and frozen"), strict=True):
    model, optimizer = copy.deepcopy((first, first_optimizer))
    hl.resize(model, x[:1], grow={"0": 16, "2": 5}, optimizer=optimizer)
    if name == "grown and frozen":
        old = {"0.weight": slice(16), "0.bias": slice(16), "2.weight": slice(5), "2.bias": slice(5)}
        hl.freeze(model, old, optimizer=optimizer)
    curve = train(model, optimizer, 1, name)
    print(f"{name}: {curve[-1, 0]:.1f}% on the first digits, {curve[-1, 1]:.1f}% on the new ones")
    axis.plot(curve, label=["digits 0 to 4", "digits 5 to 9"])
    axis.set(title=name, xlabel="steps on the new digits")
axes[0].set_ylabel("held-out accuracy, %")
axes[1].legend()
figure.savefig(options.output_dir / "grow_and_freeze.png")
print(f"Saved grow_and_freeze.png in {options.output_dir}")
