"""5-fold cross-validation of a sweep with early stopping, and then a greedy ensemble.

The table is scikit-learn's breast-cancer data. In each fold, three fifths of the rows train, one
fifth stops the training and chooses the ensemble, and the last fifth is tested.
"""

import argparse
import itertools
import time
from pathlib import Path

import matplotlib.pyplot as plt
import tabm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits
from torch import nn
from tqdm import tqdm

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
most_rounds, interval, patience = 3 if options.quick else 200, 10, 10
torch.manual_seed(options.seed)

table = load_breast_cancer()
x = torch.tensor(table.data, dtype=torch.float32, device=options.device)
y = torch.tensor(table.target, device=options.device)
fifths = torch.randperm(len(x)).tensor_split(5)
tests, checks = fifths, fifths[1:] + fifths[:1]
trains = [torch.cat([fifths[(fold + i) % 5] for i in (2, 3, 4)]) for fold in range(5)]
scaled = torch.stack([(x - x[rows].mean(0)) / x[rows].std(0) for rows in trains])  # For each fold.
# For each round and step, 64 rows for each fold.
batches = torch.stack([t[torch.randint(len(t), (most_rounds, interval, 64))] for t in trains], 2)

settings = list(itertools.product([0.0, 0.1, 0.25, 0.5], [3e-4, 1e-3, 3e-3, 1e-2]))
members = list(itertools.product(range(5), settings))
loss_fn = hl.supervised(F.cross_entropy)


def network(dropout):
    first = nn.Linear(30, 64), nn.ReLU(), nn.Dropout(dropout)
    second = nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*first, *second, nn.Linear(64, 2)).to(options.device)


@torch.no_grad()
def with_hyperloss():
    """Each member's probabilities for all rows, as the other three functions give."""
    folds, rates = map(torch.tensor, zip(*((fold, lr) for fold, (_, lr) in members), strict=True))
    target, sets = hl.Target(network(0.0)), hl.stack(network(p) for _, (p, _) in members)
    run, waited = hl.Trainer(target, sets, loss_fn, hl.optim.AdamW(rates)), torch.zeros(len(folds))
    check = [hl.Ragged(data[f, checks[f]] for f in folds) for data in (scaled, y.expand(5, -1))]
    for steps in batches[:, :, folds]:
        target.train()
        for rows in steps:
            own = hl.PerSet(scaled[folds[:, None], rows]), hl.PerSet(y[rows])
            run.step(*own, active=waited < patience)
        losses = target.eval().loss(run.sets, loss_fn, *check)
        waited = torch.where(run.keep_best(losses).cpu(), 0, waited + 1)
        if waited.min() >= patience:
            break
    return target(run.best, hl.PerSet(scaled[folds])).softmax(-1)


def train_alone(model, lr, fold, loss_fn=loss_fn, predict=lambda logits: logits.softmax(-1)):
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    lowest, best, waited = torch.inf, None, 0
    for steps in batches[:, :, fold]:
        for rows in steps:
            optimizer.zero_grad()
            loss_fn(model.train(), scaled[fold, rows], y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            outputs = predict(model.eval()(scaled[fold, checks[fold]]))
        if (loss := F.nll_loss(outputs.log(), y[checks[fold]])) < lowest:
            lowest, best, waited = loss, {n: t.clone() for n, t in model.state_dict().items()}, 0
        elif (waited := waited + 1) >= patience:
            break
    model.load_state_dict(best)
    with torch.no_grad():
        return predict(model(scaled[fold]))


def by_hand():
    jobs = tqdm(members, desc="a loop", disable=None)
    return torch.stack([train_alone(network(p), lr, fold) for fold, (p, lr) in jobs])


def with_tabm():
    """One TabM for each fold, with the package's default model. It is an ensemble of 32 itself."""

    def loss_fn(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits.flatten(0, 1), y.repeat_interleave(logits.shape[1]))

    def fit(fold):
        model = tabm.TabM.make(n_num_features=30, d_out=2).to(options.device)
        return train_alone(model, 2e-3, fold, loss_fn, lambda logits: logits.softmax(-1).mean(1))

    return torch.stack([fit(fold) for fold in tqdm(range(5), desc="TabM", disable=None)])


@threadpool_limits.wrap(1)  # On so small a table, more threads only slow it down.
def with_boosting():
    """As many settings as the networks have, and the same rows for early stopping."""
    grid = itertools.product(range(5), [0.03, 0.1], [4, 16], [5, 20], [0.2, 1.0])
    data, labels, found = table.data, table.target, []
    for fold, rate, leaves, least, share in tqdm([*grid], desc="boosting", disable=None):
        shape = {"max_leaf_nodes": leaves, "min_samples_leaf": least, "max_features": share}
        stop = {"max_iter": 5 * most_rounds, "early_stopping": True, "n_iter_no_change": 20}
        model = HistGradientBoostingClassifier(learning_rate=rate, random_state=0, **shape, **stop)
        train, check = trains[fold], checks[fold]
        model.fit(data[train], labels[train], X_val=data[check], y_val=labels[check])
        found.append(torch.tensor(model.predict_proba(data)))
    return torch.stack(found).float().to(options.device)


def greedy_ensemble(candidates, rows, size=20):
    """Add the candidate that most lowers the loss on `rows`, again and again (Caruana et al.)."""
    total = torch.zeros_like(candidates[0])
    for _ in range(size):
        losses = -(total + candidates)[:, rows, y[rows]].log().mean(1)
        total += candidates[losses.argmin()]
    return total / size


torch.optim.SGD([torch.zeros(1)])  # The first one imports much, which is not timed.
jobs = {"hyperloss": with_hyperloss, "a loop": by_hand, "TabM": with_tabm}
results = {}
for name, job in (jobs | {"gradient boosting": with_boosting}).items():
    start = time.perf_counter()
    by_fold = job().unflatten(0, (5, -1))
    seconds = time.perf_counter() - start
    parts = zip(by_fold, checks, tests, strict=True)
    tested = torch.cat([greedy_ensemble(each, check)[test] for each, check, test in parts])
    labels = y[torch.cat(tests)]
    loss, accuracy = F.nll_loss(tested.log(), labels), (tested.argmax(1) == labels).float().mean()
    print(f"{name}: test log loss {loss:.3f}, accuracy {100 * accuracy:.1f}%, in {seconds:.1f} s")
    results[name] = loss.item(), seconds

figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained", sharey=True)
for column, (axis, label) in enumerate(zip(axes, ("test log loss", "seconds"), strict=True)):
    axis.barh(list(results), [row[column] for row in results.values()])
    axis.set(xlabel=label)
axes[0].invert_yaxis()
figure.savefig(options.output_dir / "sweep.png")
print(f"Saved sweep.png in {options.output_dir}")
