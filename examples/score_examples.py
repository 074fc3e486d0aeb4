"""Which training images cause a network's mistakes on Fashion-MNIST, and does dropping some help?

First it shows the most helpful and the most harmful training images for a few test mistakes. Then
it drops the images that harm a validation set, and compares with dropping at random and by loss.
"""

import argparse
from pathlib import Path

import fashion_mnist
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--flipped", type=float, default=0, help="the share of labels to make wrong")
parser.add_argument("--seed", type=int, default=0, help="the settings were chosen on seed 1")
parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
torch.manual_seed(options.seed)
NAMES = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]
size, starts = (1500, 2) if options.quick else (5000, 8)

(images, labels), test = fashion_mnist.load(options.data_dir, options.device)
parts = torch.randperm(len(images))[: size + 4000].split([size, 2000, 2000])
(x, y), validation, held_out = ((images[rows], labels[rows]) for rows in parts)
flipped = (torch.rand(size) < options.flipped).to(y.device)
y = torch.where(flipped, (y + torch.randint_like(y, 1, 10)) % 10, y)


def network():
    layers = nn.Linear(784, 64), nn.GELU(), nn.Linear(64, 10)
    return nn.Sequential(nn.Flatten(), *layers).to(options.device)


def losses(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def margin(model, x, y):
    """The log odds of the right class, which do not saturate as the loss does."""
    logits, right = model(x), y[:, None]
    return logits.gather(1, right)[:, 0] - logits.scatter(1, right, -1e9).logsumexp(1)


shuffled = torch.rand(15, size + 2000).argsort().flatten()
optimizer = hl.optim.SGD(lambda step: 0.03 * (1 - 10 * step / size), momentum=0.9)


def order_of(rows):
    """Any choice of rows gets the same number of steps, and nearly the same order."""
    return shuffled[torch.isin(shuffled, rows.cpu())][: 10 * size].split(100)


@torch.no_grad()
def train(sets, rows):
    """The trained sets, and each image's loss, summed over the sets and ten points in training."""
    run, total = hl.Trainer(target, sets, hl.supervised(F.cross_entropy), optimizer), 0
    for step, batch in enumerate(order_of(rows), 1):
        run.step(x[batch], y[batch])
        if step % (size // 100) == 0 and rows is everything:
            total += target.map(run.sets, losses, x, y).sum(0)
    return run.sets, total


@torch.no_grad()
def accuracy(sets, images, labels):
    return (target(sets, images).argmax(-1) == labels).float().mean().item()


model, everything = network(), torch.arange(size)
target, job = hl.Target(model), (model, losses, (x, y), order_of(everything), optimizer)

# The images behind four mistakes. A positive score raises the margin of the right class.
guesses = target(train(hl.repeat(model, 1), everything)[0], test[0])[0].argmax(1)
mistakes = (guesses != test[1]).nonzero()[:4, 0]
scores, check = hl.pruning.score_examples(*job, margin, [t[mistakes] for t in test], check=True)
print(check)
figure, axes = plt.subplots(4, 9, figsize=(10, 5.6), layout="constrained")
for row, own, mistake in zip(axes, scores, mistakes, strict=True):
    title = f"{NAMES[test[1][mistake]]}, not\n{NAMES[guesses[mistake]]}"
    panels = [(test[0][mistake], title, "black")]
    for verb, colour, sign in (("helps", "green", 1), ("harms", "firebrick", -1)):
        panels += [(x[i], f"{verb}:\n{NAMES[y[i]]}", colour) for i in (sign * own).topk(4).indices]
    for axis, (image, title, colour) in zip(row, panels, strict=True):
        axis.imshow(image[0].cpu(), cmap="gray_r")
        axis.set_title(title, color=colour, fontsize=9)
        axis.axis("off")
figure.savefig(options.output_dir / "score_examples.png")

# The whole validation set is one query. A positive score now raises its loss.
whole_set = [t[None] for t in validation]
(harm,) = hl.pruning.score_examples(*job, lambda m, x, y: losses(m, x, y).mean(), whole_set)
fresh = hl.stack(network() for _ in range(starts))
trained, training_loss = train(fresh, everything)
print(f"dropping nothing: {accuracy(trained, *test):.2%} on the test set")
rankings = {"at random": torch.rand(size), "by loss": training_loss, "by score": harm}
for name, ranking in rankings.items():
    runs = {
        share: train(fresh, ranking.argsort()[: round((1 - share) * size)])[0]
        for share in (0.02, 0.05, 0.1, 0.2, 0.3)
    }
    share = max(runs, key=lambda share: accuracy(runs[share], *held_out))
    print(f"dropping {name}: {accuracy(runs[share], *test):.2%} without {share:.0%} of the images")
# The scores have seen the validation labels, which could also just be trained on.
x, y = (torch.cat(pair) for pair in zip((x, y), validation, strict=True))
more, _ = train(fresh, torch.arange(len(x)))
print(f"adding the validation set: {accuracy(more, *test):.2%}")
print(f"Saved score_examples.png in {options.output_dir}")
