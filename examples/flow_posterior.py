"""A normalising flow learns the posterior over the weights of a logistic regression.

The flow emits 256 parameter sets a step, and is trained by variational inference on
scikit-learn's breast-cancer data.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import timing
import torch
import torch.nn.functional as F
import zuko
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from torch import nn
from torch.func import functional_call, vmap
from tqdm import trange

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
steps = 150 if options.quick else 1500
torch.manual_seed(0)

split = train_test_split(*load_breast_cancer(return_X_y=True), test_size=0.5, random_state=0)
x, x_test, y, y_test = (
    torch.tensor(part, dtype=torch.float32, device=options.device) for part in split
)
x, x_test = ((part - x.mean(0)) / x.std(0) for part in (x, x_test))

target = hl.Target(nn.Sequential(nn.Linear(x.shape[1], 1), nn.Flatten(0))).to(options.device)
prior = torch.distributions.Normal(0.0, 1.0)
loss_fn = hl.supervised(nn.BCEWithLogitsLoss(reduction="sum"))


def energy(sets):
    """The negative log-posterior of each set, up to a constant."""
    return target.loss(sets, loss_fn, x, y) - prior.log_prob(sets).sum(1)


def minimise(name, objective, parameters, lr):
    optimizer = torch.optim.Adam(parameters, lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    history = []
    for _ in trange(steps, desc=name, disable=None):
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        optimizer.step()
        schedule.step()
        history.append(loss.item())
    return history


# Inverted, an autoregressive flow samples in one pass.
masked = zuko.flows.MAF(target.layout.size, transforms=2, hidden_features=[64])
flow = zuko.flows.Flow(masked.transform.inv, masked.base).to(options.device)


def free_energy():
    sets, log_density = flow().rsample_and_log_prob((256,))  # [256, P] and [256]
    return (energy(sets) + log_density).mean()


history = minimise("flow", free_energy, flow.parameters(), 3e-3)
point = torch.zeros(1, target.layout.size, device=options.device, requires_grad=True)
minimise("point estimate", lambda: energy(point).sum(), [point], 3e-2)

with torch.no_grad():
    samples = flow().sample((4096,))
    print(f"\n{'':16}held-out accuracy  log-likelihood")
    for name, sets in [("flow", samples), ("point estimate", point)]:
        margins = target(sets, x_test) * (2 * y_test - 1)  # [K, examples]
        log_likelihood = F.logsigmoid(margins).logsumexp(0) - math.log(len(sets))
        accuracy = (log_likelihood > math.log(0.5)).float().mean()
        print(f"{name:16}{accuracy:17.1%}{log_likelihood.mean():16.4f}")

samples, point = samples.cpu(), point.detach().cpu()
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
left.semilogy(history)
left.set(xlabel="step", ylabel="negative ELBO", title="Training the flow")
right.errorbar(range(samples.shape[1]), samples.mean(0), samples.std(0), fmt="o", label="flow")
right.plot(point[0], "x", label="point estimate", zorder=3)
right.set(xlabel="parameter", ylabel="mean ± standard deviation", title="The posterior")
right.legend(loc="upper left")
options.output_dir.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output_dir / "flow_posterior.png")
print(f"Saved {options.output_dir / 'flow_posterior.png'}")

# The speed of one step's losses and their gradient, beside the same job in plain torch.func.
sets = flow().sample((256,)).requires_grad_()


def plain_loss(flat):
    weight, bias = flat.split([x.shape[1], 1])
    weights = {"0.weight": weight[None], "0.bias": bias}
    return loss_fn(lambda x: functional_call(target.module, weights, x), x, y)


def with_gradient(losses):
    return losses, torch.autograd.grad(losses.sum(), sets)


timing.compare(
    "The losses of 256 sets and their gradient",
    ours=lambda: with_gradient(target.loss(sets, loss_fn, x, y)),
    plain=lambda: with_gradient(vmap(plain_loss)(sets)),
    explanation=target.explain(sets, loss_fn, x, y),
    rounds=1 if options.quick else 9,
    rtol=1e-4,
    atol=1e-3,
)
