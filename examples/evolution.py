"""Train a classifier by evolution strategies on mean reciprocal rank, which has no gradient."""

import argparse
import time
from pathlib import Path

import fashion_mnist
import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import tqdm

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--validation", action="store_true", help="judge on held-out training images")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
# A quick run counts generations, so that its result does not depend on the machine's speed.
budget, unit, pairs = (50, "generations", 32) if options.quick else (45, "seconds", 128)
batch = 256

(x, y), (x_test, y_test) = fashion_mnist.load(options.data_dir, options.device)
if options.validation:
    (x, x_test), (y, y_test) = x.split(50_000), y.split(50_000)


def accuracy(model, x, y):
    return (model(x).argmax(-1) == y).float().mean()


def reciprocal_rank(model, x, y):
    """Unlike accuracy, this rewards progress on a class that is never ranked first."""
    logits = model(x)
    return (1 / (logits >= logits.gather(1, y[:, None])).sum(1)).mean()


def full_noise(weight):
    return torch.randn(pairs, *weight.shape, device=weight.device)


def rank_one_noise(weight):
    """Each entry has variance 1 too, but a weight takes only rows + columns random numbers."""
    if weight.ndim == 1:
        return full_noise(weight)
    rows, columns = (torch.randn(pairs, size, 1, device=weight.device) for size in weight.shape)
    return hl.low_rank(torch.zeros_like(weight), rows, columns.mT)


@torch.no_grad()
def evolve(name, draw, sigma, lr):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    weights = dict(model.to(options.device).requires_grad_(False).named_parameters())
    target, optimizer = hl.Target(model), torch.optim.Adam(weights.values(), maximize=True)
    curve, spent, generations = [], 0.0, 0
    with tqdm(desc=name, disable=None, unit=" generations") as bar:
        while spent < budget:
            start, rows = time.perf_counter(), torch.randint(len(x), (batch,))
            noise = {key: draw(weight) for key, weight in weights.items()}
            # All this arithmetic keeps low-rank noise factored, and so does the sum below.
            sets = {key: weights[key] + sigma * torch.cat([e, -e]) for key, e in noise.items()}
            plus, minus = target.map(sets, reciprocal_rank, x[rows], y[rows]).chunk(2)
            for key, e in noise.items():
                weights[key].grad = ((plus - minus).view(-1, *[1] * (e.ndim - 1)) * e).sum(0)
            optimizer.param_groups[0]["lr"] = lr * (1 - spent / budget)
            optimizer.step()
            spent += 1 if options.quick else time.perf_counter() - start
            if len(curve) < 30 * spent / budget:
                curve.append((spent, 100 * accuracy(model, x_test, y_test).item()))
            generations += 1
            bar.update()
    print(f"{name}: {generations:,} generations, test accuracy {curve[-1][1]:.1f}%")
    return curve


figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
for name, *method in [
    ("rank-1 noise", rank_one_noise, 0.01, 0.002),
    ("full noise", full_noise, 0.025, 0.01),
]:
    axis.plot(*zip(*evolve(name, *method), strict=True), label=name)
axis.set(xlabel=unit, ylabel="test accuracy, %")
axis.legend()
figure.savefig(options.output_dir / "evolution.png")
print(f"Saved evolution.png in {options.output_dir}")
