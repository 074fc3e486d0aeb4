"""How well scores for training examples predict retraining: ours, TRAK and an influence function.

python -m benchmarks.attribution

It needs Fashion-MNIST, and dattri from the `peers` extra. Each figure is the rank correlation
between a subset's summed scores and a query's margin after retraining on it, over 48 random
subsets, averaged over 16 queries and the seeds. `--tune` shows the baselines' other settings on
seed 0, whose queries are not from the test data.
"""

import argparse
import contextlib
import copy
import io
import math
import time
from collections import defaultdict
from functools import partial
from statistics import mean

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.utils.data import DataLoader, TensorDataset

import hyperloss as hl
from benchmarks import measure
from examples import fashion_mnist
from hyperloss.pruning._examples.checking import rank_correlations

KEEPS, QUERIES, MOMENTUM = (0.99, 0.9, 0.5), 16, 0.9
# In trials without test data, scores predicted badly at 0.1 for the MLP, and 0.05 for the CNN.
RATES = {"MLP": 0.05, "convnet": 0.02}


def mlp(activation):
    layers = nn.Linear(196, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def convnet(activation):
    layers = nn.Conv2d(1, 8, 3, 2, 1), activation(), nn.Conv2d(8, 16, 3, 2, 1), activation()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


NETWORKS = {
    "MLP": partial(mlp, nn.GELU),
    "convnet": partial(convnet, nn.GELU),
    "MLP, ReLU": partial(mlp, nn.ReLU),
    "convnet, ReLU": partial(convnet, nn.ReLU),
}


def losses(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def margin(model, x, y):
    """The log odds of the right class."""
    logits, is_right = model(x), y[:, None] == torch.arange(10)
    return logits.where(is_right, 0).sum(1) - logits.masked_fill(is_right, -1e9).logsumexp(1)


class Job:
    """Ten epochs of SGD with momentum and a rate that falls to zero, on images of 14 by 14."""

    def __init__(self, network, seed, images, size=5000):
        torch.manual_seed(seed)
        train, test = images
        rows = torch.randperm(len(train[0]))
        x, y = (t[rows[:size]] for t in train)
        self.data = F.avg_pool2d(x, 2), y
        x, y = (t[rows[size:]] for t in train) if seed == 0 else test
        rows = torch.randperm(len(x))[:QUERIES]
        self.queries = F.avg_pool2d(x[rows], 2), y[rows]
        self.model, self.size = NETWORKS[network](), size
        self.first_rate = RATES[network.split(",")[0]]
        self.order = torch.rand(10, size).argsort().flatten().split(100)
        self.optimizer = hl.optim.SGD(self.rate, momentum=MOMENTUM)

    def rate(self, step):
        return self.first_rate * (1 - step / len(self.order))

    def scores(self, keep, **options):
        arguments = self.model, losses, self.data, self.order, self.optimizer, margin, self.queries
        return hl.pruning.score_examples(*arguments, keep, progress=False, **options)

    @torch.no_grad()
    def checkpoints(self, count, keep):
        """Trained from the same start and in the same order, each on a random subset."""

        def loss(model, weights, x, y):
            return (weights * losses(model, x, y)).mean()

        masks, (x, y) = (torch.rand(count, self.size) < keep).float(), self.data
        batches = [(hl.PerSet(masks[:, rows]), x[rows], y[rows]) for rows in self.order]
        start = hl.repeat(self.model, count)
        sets = hl.unroll(hl.Target(self.model), start, loss, batches, self.optimizer)
        return [{name: t[k] for name, t in sets.items()} for k in range(count)]

    def by_hand(self, mask):
        """One mask's slopes in torch.func: all states kept, and the queries under one vmap."""

        def step(i, parameters, velocity, weights):
            def loss(parameters):
                model = partial(functional_call, self.model, parameters)
                return (weights * losses(model, *(t[self.order[i]] for t in self.data))).mean()

            velocity = {n: MOMENTUM * velocity[n] + g for n, g in grad(loss)(parameters).items()}
            return {n: p - self.rate(i) * velocity[n] for n, p in parameters.items()}, velocity

        parameters = {name: p.detach() for name, p in self.model.named_parameters()}
        states = [(parameters, {name: torch.zeros_like(p) for name, p in parameters.items()})]
        for i, rows in enumerate(self.order):
            states.append(step(i, *states[-1], mask[rows]))
        margins = jacrev(lambda p: margin(partial(functional_call, self.model, p), *self.queries))
        last = margins(states.pop()[0])
        gradients = last, {name: torch.zeros_like(g) for name, g in last.items()}
        scores = torch.zeros(QUERIES, self.size)
        for i, rows in reversed([*enumerate(self.order)]):
            *gradients, slopes = vmap(vjp(partial(step, i), *states.pop(), mask[rows])[1])(
                tuple(gradients)
            )
            scores.index_add_(1, rows, slopes)
        return scores


def loaders(job):
    return [DataLoader(TensorDataset(*rows), len(rows[0])) for rows in (job.data, job.queries)]


@torch.no_grad()
def trak(job, checkpoints, width, regularization):
    from dattri.algorithm.trak import TRAKAttributor
    from dattri.task import AttributionTask

    def output(parameters, row):
        return margin(partial(functional_call, job.model, parameters), *(t[None] for t in row))[0]

    attributor = TRAKAttributor(
        AttributionTask(output, copy.deepcopy(job.model), checkpoints),
        lambda parameters, row: output(parameters, row).sigmoid(),
        {"proj_dim": width, "proj_max_batch_size": job.size, "proj_type": "normal"},
        regularization=regularization,
    )
    train, queries = loaders(job)
    attributor.cache(train)
    return attributor.attribute(queries).T


@torch.no_grad()
def influence(job, checkpoints, iterations, damping):
    from dattri.algorithm.influence_function import IFAttributorCG
    from dattri.task import AttributionTask

    def mean_of(function):
        return lambda p, rows: function(partial(functional_call, job.model, p), *rows).mean()

    model = copy.deepcopy(job.model)
    task = AttributionTask(mean_of(losses), model, checkpoints, mean_of(margin))
    attributor = IFAttributorCG(task, max_iter=iterations, regularization=damping)
    train, queries = loaders(job)
    attributor.cache(train)
    return -attributor.attribute(train, queries).T


# Each baseline's function, its grid of settings, and the best of those for an MLP and a convnet.
BASELINES = {
    "TRAK": (
        trak,
        [(width, ridge) for width in (1024, 2048) for ridge in (0.03, 0.1, 0.3, 1)],
        {"MLP": (2048, 0.1), "convnet": (1024, 0.3)},
    ),
    "influence function": (
        influence,
        [(iterations, damping) for iterations in (5, 10, 30) for damping in (0.01, 0.03, 0.1)],
        {"MLP": (10, 0.03), "convnet": (10, 0.1)},
    ),
}


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):  # dattri's progress bars.
        return function(*args, **kwargs), time.perf_counter() - start


def within(seconds, method, job, keep, settings):
    """The mean over as many trained models as the time allows, rounded up. Training is free."""
    scores, each = timed(method, job, job.checkpoints(1, keep), *settings)
    if (count := math.ceil(seconds / each)) == 1:
        return scores, each
    return timed(method, job, job.checkpoints(count, keep), *settings)


def compare(job, network, keep, tune, with_baselines):
    """Yields each method's name, correlation and seconds."""
    (scores, check), seconds = timed(job.scores, keep, check=True)

    def correlation(scores):
        return rank_correlations(scores @ check.subsets.float().T, check.measured).mean().item()

    yield "score_examples, with its check", check.correlation, seconds
    scores, alone = timed(job.scores, 1.0)
    yield "one meta-gradient, keep=1", correlation(scores), alone
    for name, (method, grid, best) in BASELINES.items() if with_baselines else ():
        for settings in grid if tune else [best[network.split(",")[0]]]:
            scores, taken = within(seconds, method, job, keep, settings)
            yield f"{name} {settings}", correlation(scores), taken


def speed(job):
    masks = (torch.rand(8, job.size) < 0.5).float()
    expected, by_hand = timed(job.by_hand, masks[0])
    error = (job.scores(0.5, masks=masks[:1]) - expected).norm() / expected.norm()
    assert error < 1e-2, error
    seconds = timed(job.scores, 0.5, masks=masks)[1] / len(masks)
    return [f"{by_hand:.2f}", f"{seconds:.2f}", f"{by_hand / seconds:.1f}x"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's four files")
    options = parser.parse_args()
    images = fashion_mnist.load(options.data_dir)
    seeds, keeps = ([0], [0.9]) if options.tune else (options.seeds, KEEPS)
    for network in options.networks:
        found, times = defaultdict(lambda: defaultdict(list)), defaultdict(list)
        for seed in seeds:
            job = Job(network, seed, images)
            for keep in keeps:
                results = compare(job, network, keep, options.tune, not options.no_baselines)
                for name, correlation, seconds in results:
                    found[name][keep].append(correlation)
                    times[name].append(seconds)
        rows = [
            [
                name,
                *(f"{mean(c):.2f} ({min(c):.2f})" for c in own.values()),
                f"{mean(times[name]):.1f}",
            ]
            for name, own in found.items()
        ]
        heads = ["mean (worst seed)", *(f"{1 - keep:.0%} dropped" for keep in keeps), "seconds"]
        measure.print_table(network, heads, rows)
        if "ReLU" not in network:  # There, rounding alone changes the slopes.
            measure.print_table("Seconds a mask", ["by hand", "ours", "speed"], [speed(job)])


if __name__ == "__main__":
    main()
