"""Split a hypernetwork's sets, and the candidates of a search for a mask, over processes.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Every rank runs this same script, with the same seed and data. It also runs under plain `python`.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import kl_divergence
from tqdm import trange

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--device", default="cpu", help="with cuda, each rank takes a GPU of its own")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
steps, effort = (40, {"rounds": 2, "cycles": 1}) if options.quick else (300, {})
first = int(os.environ.get("RANK", 0)) == 0
if options.device != "cpu":
    torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
torch.manual_seed(0)

x, y = (torch.tensor(part, device=options.device) for part in load_digits(return_X_y=True))
x, (train, test) = x.float() / 8 - 1, torch.randperm(len(x)).split([1280, len(x) - 1280])
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).to(options.device)
loss_fn = hl.supervised(F.cross_entropy)
start = time.perf_counter()


def report(text):
    if first:
        print(f"{text}, after {time.perf_counter() - start:.0f} s")


# Each rank evaluates its share of the 32 sets, and ends with the gradient of all of them.
target = hl.Target(model, distributed=True)
head = hl.heads.Gaussian(target)
optimizer = torch.optim.Adam(head.parameters(), 1e-2)
for _ in trange(steps, desc="posterior", disable=None if first else True):
    posterior = head()
    losses = target.loss(posterior.rsample((32,)), loss_fn, x[train], y[train])
    optimizer.zero_grad()
    (losses.mean() + 0.01 * kl_divergence(posterior, head.prior()) / len(train)).backward()
    optimizer.step()
with torch.no_grad():
    votes = target(head().sample((32,)), x[test]).softmax(-1).mean(0)
report(f"posterior: held-out accuracy {(votes.argmax(1) == y[test]).float().mean():.1%}")

# Each rank trains its share of the 8 candidates. The output layer is pruned too.
batches = [(x[rows], y[rows]) for rows in train.split(256)]
mask = hl.pruning.find_mask(
    model,
    loss_fn,
    batches,
    0.95,
    select=model.parameters(),
    population=8,
    distributed=True,
    **effort,
)
with torch.no_grad():
    sgd = hl.optim.SGD(0.1, momentum=0.9)
    sparse = hl.unroll(target, hl.stack([model]), loss_fn, batches * steps, sgd, masks=[mask])
    accuracy = (target(sparse, x[test])[0].argmax(1) == y[test]).float().mean()
report(f"95% sparse: held-out accuracy {accuracy:.1%}")

if first:
    options.output_dir.mkdir(parents=True, exist_ok=True)
    hl.pruning.summarize(mask).plot().figure.savefig(options.output_dir / "distributed.png")
    print(f"Saved distributed.png in {options.output_dir}")
