"""Score 32 pruning masks in one call, then train the best and the worst, on 8x8 digits."""

import argparse
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import timing
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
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
torch.manual_seed(0)

split = train_test_split(*load_digits(return_X_y=True), test_size=0.3, random_state=0)
x, x_test, y, y_test = (torch.tensor(part, device=options.device) for part in split)
x, x_test = ((part.float() - 5) / 6 for part in (x, x_test))


def batches(count):
    return [(x[rows], y[rows]) for rows in torch.randint(len(x), (count, 128))]


model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(options.device)
loss_fn = hl.supervised(F.cross_entropy)
optimizer = hl.optim.SGD(0.2, momentum=0.9)

# Each candidate keeps 8% of the weights, picked at random, in the output layer too.
candidates = [
    hl.pruning.find_mask(model, None, None, 0.92, "random", select=model.parameters())
    for _ in range(32)
]
scoring_batches = batches(41)
scores = hl.pruning.score_masks(model, candidates, loss_fn, scoring_batches, optimizer)
picked = {"best": scores.best, "worst": int(scores.ranking[-1])}

# The two are trained together, as two sets.
target = hl.Target(model)
sets = hl.stack([model, model])
masks = [candidates[index] for index in picked.values()]
history = []
with torch.no_grad():
    for _ in trange(10 if options.quick else 60, desc="training", disable=None):
        sets = hl.unroll(target, sets, loss_fn, batches(50), optimizer, masks=masks)
        history.append((target(sets, x_test).argmax(-1) == y_test).float().mean(1))
history = torch.stack(history).T.cpu()

print(f"\n{'':7}candidate  loss after 40 steps  held-out accuracy")
for (name, index), accuracy in zip(picked.items(), history[:, -1], strict=True):
    print(f"{name:7}{index:9}{scores.losses[index]:21.3f}{accuracy:19.1%}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
left.plot(scores.losses[scores.ranking].cpu(), "o")
left.set(xlabel="candidate, by rank", ylabel="loss after 40 steps", title="Scores")
middle.plot(range(50, 50 * history.shape[1] + 1, 50), 100 * history.T, label=list(picked))
middle.set(xlabel="step", ylabel="held-out accuracy (%)", title="Training")
middle.legend()
figure.colorbar(right.imshow(scores.saliency["0.weight"].mean((0, 1)).view(8, 8).cpu()))
right.set(title="Mean |meta-gradient| of each pixel", xticks=[], yticks=[])
options.output_dir.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output_dir / "score_masks.png")
print(f"Saved {options.output_dir / 'score_masks.png'}")

# The speed of the scoring call, beside the same job in plain torch.func.
stacked = {name: torch.stack([mask[name] for mask in candidates]) for name in candidates[0]}


@partial(vmap, in_dims=(0, None, None))
def plain_losses(weights, x, y):
    return F.cross_entropy(functional_call(model, weights, x), y)


def plain_scores():
    gates = {name: mask.float().requires_grad_() for name, mask in stacked.items()}
    weights = {name: p.expand(32, *p.shape) for name, p in model.named_parameters()}
    weights |= {name: weights[name].detach() * gate for name, gate in gates.items()}
    velocity = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for batch in scoring_batches[:-1]:
        total = plain_losses(weights, *batch).sum()
        gradients = torch.autograd.grad(total, [*weights.values()], create_graph=True)
        for name, gradient in zip(weights, gradients, strict=True):
            gradient = gradient * gates[name].detach() if name in gates else gradient
            velocity[name] = gradient.add(velocity[name], alpha=0.9)
            weights[name] = weights[name].add(velocity[name], alpha=-0.2)
    losses = plain_losses(weights, *scoring_batches[-1])
    return losses, torch.autograd.grad(losses.sum(), [*gates.values()])


def our_scores():
    scores = hl.pruning.score_masks(model, stacked, loss_fn, scoring_batches, optimizer)
    return scores.losses, [scores.gradients[name] for name in stacked]


timing.compare(
    "Scoring 32 masks by 40 steps, with the exact meta-gradient",
    ours=our_scores,
    plain=plain_scores,
    explanation=target.explain(hl.stack([model] * 32), loss_fn, *scoring_batches[0]),
    rounds=1 if options.quick else 5,
    rtol=1e-3,
    atol=2e-4,  # A ReLU that rounds the other way in one step changes all the later ones.
)
