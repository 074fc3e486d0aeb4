"""Federated averaging (McMahan et al. 2017) over clients with unequal amounts of data.

The data are scikit-learn's digits. The network has BatchNorm, so padding the clients' data to one
size would change the result. In each round, half of the clients take part.
"""

import argparse
import copy
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
clients, rounds, local_steps = 40, 10 if options.quick else 200, 10
torch.manual_seed(0)

digits = load_digits()
order = torch.randperm(len(digits.data))
x = torch.tensor(digits.data / 16, dtype=torch.float32)[order].to(options.device)
y = torch.tensor(digits.target)[order].to(options.device)
(x_test, x), (y_test, y) = x.tensor_split([297]), y.tensor_split([297])
# Each class is dealt out in its own proportions, so clients differ in their labels and sizes.
shares = torch.distributions.Dirichlet(torch.full((clients,), 0.3)).sample([10])
owners = torch.multinomial(shares[y.cpu()], 1)[:, 0]
owners[: 2 * clients] = torch.arange(2 * clients) // 2  # BatchNorm needs two examples.
xs, ys = ([data[owners == k] for k in range(clients)] for data in (x, y))
sizes = torch.tensor([*map(len, xs)], device=options.device)
taking_part = [torch.randperm(clients) < clients // 2 for _ in range(rounds)]

layers = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
start, loss_fn = nn.Sequential(*layers).to(options.device), hl.supervised(F.cross_entropy)


def load_average(server, stacked, weights):
    shares = weights / weights.sum()
    server.load_state_dict({n: torch.tensordot(shares, t.float(), 1) for n, t in stacked.items()})


@torch.no_grad()
def with_hyperloss(server):
    optimizer = hl.optim.SGD(0.02, momentum=0.5)
    run = hl.Trainer(hl.Target(server), hl.repeat(server, clients), loss_fn, optimizer)
    for flags in taking_part:
        run.reset(flags, hl.repeat(server, 1))
        for _ in range(local_steps):
            run.step(hl.Ragged(xs), hl.Ragged(ys), active=flags)
        load_average(server, run.sets, sizes * flags.to(options.device))
        yield


def by_hand(server):
    client = copy.deepcopy(server)
    for flags in taking_part:
        states = []
        for k in flags.nonzero()[:, 0].tolist():
            client.load_state_dict(server.state_dict())
            optimizer = torch.optim.SGD(client.parameters(), 0.02, momentum=0.5)
            for _ in range(local_steps):
                optimizer.zero_grad()
                loss_fn(client, xs[k], ys[k]).backward()
                optimizer.step()
            states.append({name: t.clone() for name, t in client.state_dict().items()})
        stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
        load_average(server, stacked, sizes[flags])
        yield


print(f"{clients} clients, with {sizes.min()} to {sizes.max()} examples each")
torch.optim.SGD(start.parameters())  # The first one imports much, which is not timed.
figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
for name, job in {"hyperloss": with_hyperloss, "a loop": by_hand}.items():
    server, begun, curve = copy.deepcopy(start), time.perf_counter(), []
    for _ in tqdm(job(server), desc=name, total=rounds, disable=None):
        with torch.no_grad():
            hits = server.eval()(x_test).argmax(1) == y_test
        server.train()
        curve.append((time.perf_counter() - begun, 100 * hits.float().mean().item()))
    print(f"{name}: test accuracy {curve[-1][1]:.1f}%, in {curve[-1][0]:.1f} s")
    axis.plot(*zip(*curve, strict=True), label=name)
axis.set(xlabel="seconds", ylabel="test accuracy, %")
axis.legend()
figure.savefig(options.output_dir / "federated.png")
print(f"Saved federated.png in {options.output_dir}")
