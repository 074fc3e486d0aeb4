"""How much do stale gradients hurt? Train on Fashion-MNIST with gradients from earlier weights."""

import argparse
import copy
from pathlib import Path

import fashion_mnist
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
steps, delays = (200, [0, 2, 32]) if options.quick else (2000, [0, 1, 2, 4, 8, 16, 32])
torch.manual_seed(0)

(x, y), (x_test, y_test) = fashion_mnist.load(options.data_dir, options.device)
start = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
loss_fn, batches = hl.supervised(F.cross_entropy), torch.randint(len(x), (steps, 128))


def accuracy_with(delay, momentum):
    model = copy.deepcopy(start).to(options.device)
    # Both settings take steps of the same length in the long run.
    optimizer = torch.optim.SGD(model.parameters(), 0.1 * (1 - momentum), momentum)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    history = hl.History(model, delay + 1)
    for rows in batches:
        history.push()
        optimizer.zero_grad()
        history.backward(loss_fn, x[rows], y[rows], delay=delay)
        optimizer.step()
        schedule.step()
    return 100 * (model(x_test).argmax(1) == y_test).float().mean().item()


figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
for momentum in (0.0, 0.9):
    accuracies = [
        accuracy_with(d, momentum) for d in tqdm(delays, desc=f"momentum {momentum}", disable=None)
    ]
    each = ", ".join(f"{a:.1f}% at {d}" for d, a in zip(delays, accuracies, strict=True))
    print(f"momentum {momentum}: {each}")
    axis.plot([str(delay) for delay in delays], accuracies, "o-", label=f"momentum {momentum}")
axis.set(xlabel="delay, in steps", ylabel="test accuracy, %")
axis.legend()
figure.savefig(options.output_dir / "staleness.png")
print(f"Saved staleness.png in {options.output_dir}")
