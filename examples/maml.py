"""MAML (Finn et al. 2017): learn a start and a step size from which any sine wave is fit fast.

Each set is one task's copy of the network, with that task's own data.
"""

import argparse
import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
target, loss_fn = hl.Target(model).to(options.device), hl.supervised(F.mse_loss)


def tasks(count):
    """For each of `count` waves, 10 points to learn from and 50 to be judged on."""
    amplitude, phase = 0.1 + 4.9 * torch.rand(count, 1, 1), torch.pi * torch.rand(count, 1, 1)
    inputs = (
        10 * torch.rand(count, 10, 1) - 5,
        torch.linspace(-5, 5, 50).expand(count, 50)[..., None],
    )
    pairs = [(x, amplitude * torch.sin(x + phase)) for x in inputs]
    return [[hl.PerSet(part.to(options.device)) for part in pair] for pair in pairs]


def adapt(start, log_lr, support, steps=3):
    sets = hl.repeat(start, len(support[0].value))
    return hl.unroll(target, sets, loss_fn, [support] * steps, hl.optim.SGD(log_lr.exp()))


def meta_train(name, steps):
    start = copy.deepcopy(model)
    log_lr = torch.tensor(0.005, device=options.device).log().requires_grad_()
    parameters = [*start.parameters(), log_lr]
    optimizer = torch.optim.Adam(parameters, 3e-3)
    for _ in trange(250 if options.quick else 2000, desc=name, disable=None):
        support, query = tasks(25)
        optimizer.zero_grad()
        target.loss(adapt(start, log_lr, support, steps), loss_fn, *query).mean().backward()
        nn.utils.clip_grad_norm_(parameters, 10.0)
        optimizer.step()
    return start, log_lr


# With no inner steps, the start just fits all the tasks at once.
learned = {"MAML": meta_train("MAML", steps=3), "pretrained": meta_train("pretrained", steps=0)}

support, query = tasks(1000)
figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
for k, ax in enumerate(axes):
    ax.plot(*(part.value[k].cpu() for part in query), "k--", label="true wave")
    ax.plot(*(part.value[k].cpu() for part in support), "ko", label="10 examples")
with torch.no_grad():
    for name, (start, log_lr) in learned.items():
        sets = adapt(start, log_lr, support)
        errors = target.loss(sets, loss_fn, *query)
        print(f"{name}: mean squared error {errors.mean():.2f} after 3 steps on 1,000 new waves")
        for ax, x, fit in zip(axes, query[0].value, target(sets, query[0]), strict=False):
            ax.plot(x.cpu(), fit.cpu(), label=name)
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
options.output_dir.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output_dir / "maml.png")
print(f"Saved {options.output_dir / 'maml.png'}")
