"""Prune 99% of LeNet-300-100 before training it on Fashion-MNIST, by search and by SNIP."""

import argparse
import copy
from pathlib import Path

import fashion_mnist
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
epochs, effort = (1, {"rounds": 2}) if options.quick else (5, {})
torch.manual_seed(0)

train, (x_test, y_test) = fashion_mnist.load(options.data_dir, options.device)
loader = DataLoader(TensorDataset(*train), batch_size=256, shuffle=True)
loss_fn = hl.supervised(F.cross_entropy)
start = nn.Sequential(
    *(nn.Flatten(), nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU()),
    nn.Linear(100, 10),
).to(options.device)
for layer in start[1::2]:
    nn.init.kaiming_normal_(layer.weight)

for method in ("snip", "search"):
    weights = start.parameters()  # The output layer too, which by default stays dense.
    mask = hl.pruning.find_mask(
        start, loss_fn, loader, 0.99, method, select=weights, seed=0, **effort
    )
    model = hl.pruning.apply_mask(copy.deepcopy(start), mask)

    # From here on it is ordinary PyTorch.
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in trange(epochs, desc=f"training the {method} mask", disable=None):
        for batch in loader:
            optimizer.zero_grad()
            loss_fn(model, *batch).backward()
            optimizer.step()
            schedule.step()
    hl.pruning.make_permanent(model)
    accuracy = (model(x_test).argmax(1) == y_test).float().mean()
    print(f"\n{hl.pruning.summarize(mask)}\n{method}: test accuracy {accuracy:.1%}\n")

hl.pruning.save_mask(mask, options.output_dir / "mask.safetensors")
hl.pruning.summarize(mask).plot().figure.savefig(options.output_dir / "find_mask.png")
print(f"Saved mask.safetensors and find_mask.png in {options.output_dir}")
