"""Train a deep ensemble on Fashion-MNIST as one model, each member on batches of its own."""

import argparse
import math
import time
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
steps, members = 200 if options.quick else 10_000, 8
torch.manual_seed(0)

(x, y), (x_test, y_test) = fashion_mnist.load(options.data_dir, options.device)
loss_fn = hl.supervised(F.cross_entropy)


def network():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(nn.Flatten(), *layers).to(options.device)


def cosine(step):
    return 1e-3 * (1 + math.cos(math.pi * step / steps)) / 2


def train(name, step, shape):
    start = time.perf_counter()
    for _ in trange(steps, desc=name, disable=None):
        rows = torch.randint(len(x), shape)
        step(x[rows], y[rows])
    return time.perf_counter() - start


def judge(probabilities):
    accuracy = 100 * (probabilities.argmax(-1) == y_test).float().mean()
    return accuracy.item(), F.nll_loss(probabilities.log(), y_test).item()


single = network()
optimizer = torch.optim.Adam(single.parameters(), 1e-3, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
target = hl.Target(single)
run = hl.Trainer(
    target, hl.stack(network() for _ in range(members)), loss_fn, hl.optim.Adam(cosine)
)


def single_step(x, y):
    optimizer.zero_grad()
    loss_fn(single, x, y).backward()
    optimizer.step()
    schedule.step()


@torch.no_grad()  # In place, and not differentiable.
def ensemble_step(x, y):
    run.step(hl.PerSet(x), hl.PerSet(y))


seconds = {
    "single model": train("single", single_step, (128,)),
    f"ensemble of {members}": train("ensemble", ensemble_step, (members, 128)),
}

with torch.no_grad():
    alone, each = judge(single(x_test).softmax(-1)), target(run.sets, x_test).softmax(-1)
growing = [judge(each[: count + 1].mean(0)) for count in range(members)]
for (name, took), (accuracy, loss) in zip(seconds.items(), (alone, growing[-1]), strict=True):
    print(f"{name}: test accuracy {accuracy:.1f}%, log loss {loss:.3f}, trained in {took:.0f} s")

figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for column, (axis, label) in enumerate(
    zip(axes, ("test accuracy, %", "test log loss"), strict=True)
):
    axis.plot(range(1, members + 1), [row[column] for row in growing], "o-", label="ensemble")
    axis.axhline(alone[column], color="grey", label="single model")
    axis.set(xlabel="members", ylabel=label)
axes[0].legend()
figure.savefig(options.output_dir / "ensemble.png")
print(f"Saved ensemble.png in {options.output_dir}")
