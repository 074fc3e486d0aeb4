"""Population-based training (Jaderberg et al. 2017) on Fashion-MNIST, against random search.

Every method trains the same 32 members, from the same hyper-parameters, on the same batches.
"""

import argparse
import math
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
parser.add_argument("--seed", type=int, default=0, help="the settings were chosen on seed 1")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
members, (rounds, interval) = 32, (6, 25) if options.quick else (30, 150)
torch.manual_seed(options.seed)

data = fashion_mnist.load(options.data_dir, options.device)
(x, y), test = ((F.avg_pool2d(images, 2).flatten(1), labels) for images, labels in data)
validation = x[55_000:], y[55_000:]
batches = torch.randint(55_000, (rounds, interval, 128))


def network():
    return nn.Sequential(nn.Linear(14 * 14, 64), nn.ReLU(), nn.Linear(64, 10)).to(options.device)


def loss_fn(model, x, y):
    logits = model(x)
    return F.cross_entropy(logits, y), 100 * (logits.argmax(1) == y).float().mean()


target, starts = hl.Target(network()), hl.stack(network() for _ in range(members))
lr = 10 ** torch.empty(members).uniform_(-2.5, -0.5).to(options.device)
decay = 10 ** torch.empty(members).uniform_(-6, -2).to(options.device)


def cosine(step):
    return lr * (1 + math.cos(math.pi * step / (rounds * interval))) / 2


def evolve(run, ranking):
    """The worst quarter become copies of the best quarter, with perturbed hyper-parameters."""
    count = members // 4
    run.select(torch.cat([ranking[:-count], ranking[:count]]))
    factors = torch.ones(2, members, device=options.device)
    factors[:, -count:] = torch.tensor([0.8, 1.25])[torch.randint(2, (2, count))]
    run.optimizer = run.optimizer.replace(
        lr=run.optimizer.lr * factors[0], weight_decay=run.optimizer.weight_decay * factors[1]
    )


@torch.no_grad()
def train(name, rate, evolving=False):
    """Returns the best validation loss after each round, and the rates during it."""
    run = hl.Trainer(target, starts, loss_fn, hl.optim.SGD(rate, momentum=0.9, weight_decay=decay))
    curve, rates = [], []
    for round_ in tqdm(batches, desc=name, disable=None):
        rates.append(rate(run.steps) if callable(rate) else run.optimizer.lr)
        for rows in round_:
            run.step(x[rows], y[rows])
        losses, _ = target.loss(run.sets, loss_fn, *validation)
        ranking = losses.argsort()  # NaN goes last.
        curve.append(losses[ranking[0]].item())
        if evolving and len(curve) < rounds:
            evolve(run, ranking)
    loss, accuracy = loss_fn(hl.to_module(target, run.sets, int(ranking[0])), *test)
    print(f"{name}: validation loss {curve[-1]:.3f}, test {loss:.3f}, accuracy {accuracy:.1f}%")
    return curve, torch.stack(rates).cpu()


results = {
    "random search": train("random search", lr),
    "random search, cosine": train("random search, cosine", cosine),
    "population": train("population", lr, evolving=True),
}

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
steps, rates = interval * torch.arange(1, rounds + 1), results["population"][1]
for name, (curve, _) in results.items():
    left.plot(steps, curve, label=name)
left.set(xlabel="steps", ylabel="best validation loss")
left.legend()
right.plot(steps, rates, ".", color="C2", alpha=0.3)
right.plot(steps, rates.median(1).values, "k", label="median")
right.set(xlabel="steps", ylabel="the population's learning rates", yscale="log")
right.legend()
figure.savefig(options.output_dir / "population.png")
print(f"Saved population.png in {options.output_dir}")
