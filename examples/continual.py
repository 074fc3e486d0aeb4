"""Learn five two-class tasks of Fashion-MNIST in turn, without forgetting and without old data."""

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
parser.add_argument("--validation", action="store_true", help="judge on held-out training images")
parser.add_argument("--beta", type=float, default=0.1, help="the weight of the regulariser")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
steps, tasks = 80 if options.quick else 1000, torch.arange(5, device=options.device)
torch.manual_seed(options.seed)

train, test = fashion_mnist.load(options.data_dir, options.device)
if options.validation:
    train, test = [part[:50_000] for part in train], [part[50_000:] for part in train]
train, test = ([(x[y // 2 == t], y[y // 2 == t] % 2) for t in tasks] for x, y in (train, test))
loss_fn = hl.supervised(F.cross_entropy)
network = nn.Sequential(
    *(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()),
    nn.Linear(100, 2),
).to(options.device)


def learn(task, model, loss_of, name):
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 1e-3), train[task]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=f"{name}, task {task + 1}", disable=None):
        rows = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        loss_of(x[rows], y[rows]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracies(models):
    pairs = zip(models, test, strict=True)
    return torch.stack([100 * (m(x).argmax(1) == y).float().mean() for m, (x, y) in pairs])


target = hl.Target(network)
hypernetwork = nn.Sequential(nn.Embedding(len(tasks), 16), hl.heads.Chunked(target, 16))
hypernetwork, tuned = hypernetwork.to(options.device), copy.deepcopy(network)
history = {"hypernetwork": [], "fine-tuning": []}
for task in range(len(tasks)):
    with torch.no_grad():
        stored = hypernetwork(tasks[:task])

    def regularised(x, y, task=task, stored=stored):
        penalty = hl.heads.output_penalty(hypernetwork(tasks[:task]), stored)
        return target.loss(hypernetwork(tasks[[task]]), loss_fn, x, y)[0] + options.beta * penalty

    learn(task, hypernetwork, regularised, "hypernetwork")
    sets = hypernetwork(tasks)
    history["hypernetwork"].append(accuracies(hl.to_module(target, sets, t) for t in tasks))
    learn(task, tuned, lambda x, y: loss_fn(tuned, x, y), "fine-tuning")
    history["fine-tuning"].append(accuracies([tuned] * len(tasks)))

size = sum(parameter.numel() for parameter in hypernetwork.parameters())
print(f"The hypernetwork trains {size:,} parameters; the network has {target.layout.size:,}.")
figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
for axis, (name, rows) in zip(axes, history.items(), strict=True):
    table = torch.stack(rows).cpu()  # [tasks learned, task tested]
    forgotten = (table.diagonal() - table[-1])[:-1].mean()
    print(f"{name}: mean accuracy {table[-1].mean():.2f}%, {forgotten:.2f} points forgotten")
    for task in range(len(tasks)):
        axis.plot(
            range(task + 1, len(tasks) + 1), table[task:, task], "o-", label=f"task {task + 1}"
        )
    axis.set(title=name, xlabel="tasks learned", xticks=range(1, len(tasks) + 1))
axes[0].set_ylabel("held-out accuracy, %")
axes[0].legend()
figure.savefig(options.output_dir / "continual.png")
print(f"Saved continual.png in {options.output_dir}")
