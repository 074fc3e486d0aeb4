"""The methods of `find_mask` that train, against loops over one copy with `torch.optim`."""

import copy
import itertools

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._training.run import Run
from hyperloss.pruning import _search, summarize
from hyperloss.pruning._learners import Learners
from tests.helpers import close, finite_difference, mse
from tests.pruning.test_finding import WEIGHTS, data, find_all, network, top


class Loop:
    """One copy, with the finders' default optimiser and their warm-up."""

    def __init__(self, module, batches, mask=None, make=None):
        self.model, self.batches, self.steps = copy.deepcopy(module), batches, 0
        make = make or (
            lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=2e-3)
        )
        self.optimizer = make(self.model.parameters())
        self.weights = {name: self.model.get_parameter(name) for name in WEIGHTS}
        self.prune(
            mask or {n: torch.ones_like(w, dtype=torch.bool) for n, w in self.weights.items()}
        )

    def train(self, steps, observe=lambda: None):
        for batch in itertools.islice(self.batches, steps):
            self.steps += 1
            lr = self.optimizer.defaults["lr"] * min(self.steps / 100, 1)
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.zero_grad()
            mse(self.model, *batch).backward()
            observe()
            for name, weight in self.weights.items():
                weight.grad *= self.mask[name]
            self.optimizer.step()

    def prune(self, mask):
        self.mask = mask
        for name, weight in self.weights.items():
            for tensor in (weight.data, *self.optimizer.state[weight].values()):
                if tensor.ndim:
                    tensor *= mask[name]

    def largest(self, count):
        return top({n: w.detach().abs() for n, w in self.weights.items()}, count)


def counts(size, density, rounds):
    return [round(size * density ** (1 - (1 - k / rounds) ** 2)) for k in range(1, rounds + 1)]


@pytest.mark.parametrize("adam", [False, True])
def test_gmp(adam):
    module, batches = network(nn.BatchNorm1d(4)), data(7)
    loop = Loop(module, itertools.cycle(batches), make=torch.optim.AdamW if adam else None)
    for count in counts(144, 0.25, 4):
        loop.train(40)
        loop.prune(loop.largest(count))
    optimizer = hl.optim.AdamW() if adam else None
    close(find_all(module, mse, batches, 0.75, "gmp", rounds=4, optimizer=optimizer), loop.mask)


@pytest.mark.cpu_only
def test_gmp_on_lists_of_entries(monkeypatch):
    module = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 4))
    nn.init.normal_(module[2].weight, std=0.15)
    batches, lengths, step = data(7), [], Run.step

    def watched(self, *args, **options):
        lengths.append(self.state.weights["0.weight"].numel())
        return step(self, *args, **options)

    monkeypatch.setattr(Run, "step", watched)
    loop = Loop(module, itertools.cycle(batches))
    for count in counts(12_288, 0.02, 20):
        loop.train(4)
        loop.prune(loop.largest(count))
    close(find_all(module, mse, batches, 0.98, "gmp", rounds=20, effort=0.1), loop.mask)
    # The lists were used, and they were made anew for only a few of the rounds.
    assert lengths[-1] < 820 and len(set(lengths)) <= 4


def test_imp():
    module, batches, mask = network(), data(7), None
    stream = itertools.cycle(batches)
    for count in counts(144, 0.25, 3):
        loop = Loop(module, stream, mask)
        loop.train(60)
        mask = loop.largest(count)
    close(find_all(module, mse, batches, 0.75, "imp", rounds=3, effort=0.15), mask)


def test_movement():
    module, batches = network(), data(7)
    loop = Loop(module, itertools.cycle(batches))
    latent = {name: weight.detach().clone() for name, weight in loop.weights.items()}
    scores = {name: torch.zeros_like(weight) for name, weight in latent.items()}
    learner = torch.optim.RMSprop(scores.values(), 1.0)

    def observe():
        for name, weight in loop.weights.items():
            scores[name].grad = weight.grad * weight.detach().where(loop.mask[name], latent[name])
        learner.step()

    returned = 0
    for count in counts(144, 0.25, 8):
        loop.train(10, observe)
        mask = top(scores, count)
        for name, weight in loop.weights.items():
            latent[name] = weight.detach().where(loop.mask[name], latent[name])
            weight.data.copy_(latent[name])
            returned += int((mask[name] & ~loop.mask[name]).sum())
        loop.prune(mask)
    assert returned
    close(find_all(module, mse, batches, 0.75, "movement", rounds=8), loop.mask)


@pytest.fixture
def searches(monkeypatch):
    """The `Search` objects that `find_mask` has finished with."""
    finished, result = [], _search.Search.result
    monkeypatch.setattr(
        _search.Search, "result", lambda self: finished.append(self) or result(self)
    )
    return finished


@pytest.mark.parametrize("lookahead", [0, 2])
def test_the_gradient_that_proposes_regrowth(lookahead, searches):
    module, batch = network(), data(1)
    find_all(module, mse, batch, 0.75, optimizer=hl.optim.SGD(0.1), rounds=1, trial_steps=0)
    learners = searches[0].learners
    weights = learners.state.weights

    def loss(sets):
        twin = copy.deepcopy(module)
        twin.load_state_dict({name: value[0] for name, value in sets.items()})
        optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        for _ in range(lookahead):
            optimizer.zero_grad()
            mse(twin, *batch[0]).backward()
            for name in WEIGHTS:
                twin.get_parameter(name).grad *= learners.masks[name][0]
            optimizer.step()
        return mse(twin, *batch[0]).detach()

    direction = {name: torch.randn_like(w) * (name in WEIGHTS) for name, w in weights.items()}
    slope = sum((g * direction[name]).sum() for name, g in learners.gradients(lookahead).items())
    close(slope, finite_difference(loss, weights, direction), rtol=1e-5, atol=1e-7)


def test_the_search_prefers_weights_that_keep_their_sign():
    module = nn.Linear(2, 1, bias=False)
    module.weight.data = torch.tensor([[-0.1, 0.1]])
    batches = [(x, x @ torch.tensor([[1.0], [0.5]])) for x in torch.randn(4, 64, 2)]
    masks = [find_all(module, mse, batches, 0.5, m, rounds=1, effort=3) for m in ("gmp", "search")]
    assert [mask["weight"].tolist() for mask in masks] == [[[True, False]], [[False, True]]]


def linear_problem():
    x = torch.randn(8, 64, 40)
    return nn.Linear(40, 1, bias=False), list(zip(x, x[..., 3:4] - x[..., 17:18], strict=True))


@pytest.mark.parametrize("population", [1, 3])
def test_a_cycle_brings_back_what_the_descent_has_lost(population, monkeypatch):
    module, batches = linear_problem()
    with torch.no_grad():
        module.weight[0, [3, 17]] = torch.tensor([0.1, -0.1])
    scores = _search.Search._scores

    def blind_at_first(self):
        found = scores(self)
        found["weight"][..., 17] *= bool(self.extra["best"])
        return found

    monkeypatch.setattr(_search.Search, "_scores", blind_at_first)
    options = {"rounds": 2, "population": population, "trial_steps": 10}
    for cycles, expected in (0, False), (1, True):
        mask = find_all(module, mse, batches, 0.95, cycles=cycles, **options)["weight"][0]
        assert mask[3] and mask[17] == expected


def test_more_cycles_never_raise_the_judged_loss(searches):
    module, batches = network(), data(5)
    for cycles in 1, 2, 3, 4:
        find_all(module, mse, batches, 0.9, rounds=2, cycles=cycles, trial_steps=5, seed=0)
    losses = [float(search.extra["best"]["losses"]) for search in searches]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


def test_a_candidate_that_diverges_loses():
    module, batches = linear_problem()
    optimizer = hl.optim.SGD(torch.tensor([0.05, 1e9]))  # So the population is 2.
    options = {"rounds": 2, "cycles": 2, "trial_steps": 5, "seed": 0}
    expected = find_all(module, mse, batches, 0.9, optimizer=hl.optim.SGD(0.05), **options)
    close(find_all(module, mse, batches, 0.9, optimizer=optimizer, **options), expected)


def test_a_cycle_that_diverges_is_undone(searches):
    module, batches = linear_problem()
    optimizer = hl.optim.SGD(lambda step: 1e30 if 170 < step < 200 else 0.05, 0.5)
    mask = find_all(
        module, mse, batches, 0.95, optimizer=optimizer, rounds=2, cycles=2, trial_steps=5
    )
    assert mask["weight"][0].nonzero()[:, 0].tolist() == [3, 17]
    assert searches[0].learners.weights["weight"].isfinite().all()


def test_frozen_weights_are_pruned_and_keep_their_values(searches):
    module = network()
    module[0].requires_grad_(False)
    mask = find_all(module, mse, data(), 0.75, rounds=2, cycles=2, trial_steps=2)
    assert summarize(mask).sparsity == 0.75
    learners: Learners = searches[0].learners
    close(learners.weights["0.weight"], module[0].weight * learners.masks["0.weight"])


def test_an_optimizer_of_ones_own():
    class Plain(hl.optim.Optimizer):
        def __init__(self):
            self.lr = 0.05

        def update(self, parameter, gradient, state, step):
            state["steps"] = state.get("steps", parameter.new_zeros(())) + 1
            return parameter - self.lr * gradient

    module, batches = network(), data()
    options = {"rounds": 1, "cycles": 2, "population": 2, "trial_steps": 2, "seed": 0}
    expected = find_all(module, mse, batches, 0.75, optimizer=hl.optim.SGD(0.05), **options)
    close(find_all(module, mse, batches, 0.75, optimizer=Plain(), **options), expected)
