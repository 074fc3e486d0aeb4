"""Find flipped labels in Fashion-MNIST by a gradient through a whole training run.

Each training example has a weight of 1. If more weight would raise the trained models' loss on a
small clean set, its label is suspect. The baseline ranks by training loss, and needs no clean set.
"""

import argparse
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
size, epochs = (2000, 12) if options.quick else (10_000, 12)
members, wrong = 8, size // 5
torch.manual_seed(options.seed)

(images, labels), _ = fashion_mnist.load(options.data_dir, options.device)
chosen, held_out = torch.randperm(len(images))[: size + 1000].split([size, 1000])
x, y, clean = images[chosen], labels[chosen], (images[held_out], labels[held_out])
flipped = torch.randperm(size) < wrong
y[flipped] = (y[flipped] + torch.randint(1, 10, (wrong,)).to(y)) % 10


def network():
    layers = nn.Linear(784, 64), nn.GELU(), nn.Linear(64, 10)
    return nn.Sequential(nn.Flatten(), *layers).to(options.device)


def weighted_loss(model, rows):
    return (weights[rows] * F.cross_entropy(model(x[rows]), y[rows], reduction="none")).mean()


def sgd(lr):
    return hl.optim.SGD(lambda step: lr * (1 - step / len(batches)))


target, starts = hl.Target(network()), hl.stack(network() for _ in range(members))
weights = torch.ones(size, device=options.device, requires_grad=True)
# Backward needs every batch again, so they hold only indices.
orders = torch.rand(epochs, size).argsort().to(options.device)
batches = orders.flatten().split(100)

# A low rate keeps training smooth. At the baseline's rate, the gradient ranks far worse.
progress = tqdm(batches, desc="meta-gradient", disable=None)
trained = hl.unroll(target, starts, weighted_loss, progress, sgd(0.006), snapshots=32)
target.loss(trained, hl.supervised(F.cross_entropy), *clean).mean().backward()

# The baseline does best at a high rate, with the loss averaged over members and epochs.
run, history = hl.Trainer(target, starts, weighted_loss, sgd(0.2)), []
with torch.no_grad():
    for order in tqdm(orders, desc="training loss", disable=None):
        for rows in order.split(100):
            run.step(rows)
        log_p = target(run.sets, x).log_softmax(-1).mean(0)
        history.append(F.nll_loss(log_p, y, reduction="none"))

figure, axis = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
for name, scores in {"meta-gradient": weights.grad, "training loss": sum(history)}.items():
    ranked = flipped[scores.argsort(descending=True).cpu()]
    found = ranked.cumsum(0)
    share, area = found[wrong - 1] / wrong, (found[~ranked] / wrong).mean()
    print(f"{name}: {share:.1%} of the top 20% are flipped, area under the ROC curve {area:.3f}")
    axis.plot(range(1, size + 1), found, label=name)
axis.plot([0, wrong, size], [0, wrong, wrong], "k:", label="perfect")
axis.plot([0, size], [0, wrong], ":", color="grey", label="chance")
axis.set(xlabel="examples inspected", ylabel="flipped labels found")
axis.legend()
figure.savefig(options.output_dir / "clean_labels.png")
print(f"Saved clean_labels.png in {options.output_dir}")
