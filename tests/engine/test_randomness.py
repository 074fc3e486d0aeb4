from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import hyperloss as hl
from hyperloss._engine.sandbox.draws import Draws
from hyperloss._engine.vmap.rules import random as random_rules
from tests.helpers import (
    Lambda,
    close,
    general_target,
    make_target,
    mlp,
    mse,
    needs_script,
    random_sets,
    seed,
)


def sampler(fn):
    return Lambda(lambda model: fn(model.w), w=nn.Parameter(torch.ones(())))


def test_same_and_different(target_of):
    module, sets = sampler(lambda w: F.dropout(w.expand(200))), torch.ones(5, 1)
    assert len(target_of(module)(sets).unique(dim=0)) == 5
    assert len(target_of(module, randomness="same")(sets).unique(dim=0)) == 1
    with pytest.raises(RuntimeError, match='randomness="error"'):
        target_of(module, randomness="error")(sets)


@pytest.mark.parametrize("size", [3, 6000, 20000])  # All, some and none of the sets share a stream.
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_depend_on_the_seed_alone(target_of, randomness, size):
    module = sampler(lambda w: torch.stack([torch.randn(size) * w, torch.randn(size)]))
    sets, target = torch.ones(7, 1), target_of(module, randomness=randomness)
    runs = []
    for each in (target, target, make_target("loop", module, randomness=randomness)):
        torch.manual_seed(5)
        runs.append(each(sets))
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[0], target(sets))
    assert not torch.equal(runs[0][:, 0], runs[0][:, 1])


def test_the_generator_moves_only_for_a_real_draw():
    module, x = mlp(nn.Dropout()), torch.ones(2, 3)
    sets, before = random_sets(module), torch.get_rng_state()
    hl.Target(module).explain(sets, x)
    hl.Target(module.eval())(sets, x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda w: torch.rand(10) * w, stats.uniform()),
        (lambda w: torch.distributions.Normal(w, 2.0).rsample((10,)), stats.norm(1, 2)),
        (lambda w: torch.distributions.Gamma(3 * w, 1.0).rsample((10,)), stats.gamma(3)),
        (lambda w: torch.distributions.Gamma(0.2 * w, 1.0).sample((10,)), stats.gamma(0.2)),
        (lambda w: torch.distributions.Beta(0.4 * w, 2.0).rsample((10,)), stats.beta(0.4, 2)),
        (lambda w: torch.distributions.Beta(w, 1.0).sample((10,)), stats.uniform()),
        (lambda w: w.new_empty(10).exponential_(2.0), stats.expon(scale=0.5)),
        (lambda w: F.rrelu(-w.expand(10), 0.2, 0.6, True), stats.uniform(-0.6, 0.4)),
    ],
)
def test_draws_follow_their_law(draw, law):
    values = hl.Target(sampler(draw))(torch.ones(400, 1))
    assert stats.kstest(values.flatten(), law.cdf).pvalue > 1e-3
    assert stats.pearsonr(values[:-1].flatten(), values[1:].flatten()).pvalue > 1e-3


@pytest.mark.parametrize("law", [torch.distributions.Beta, torch.distributions.Gamma])
def test_the_gradient_of_a_gamma_draw_follows_its_quantile(law, target_of):
    """A draw moves with its concentration so that its place in the distribution stays the same."""
    sets = (0.5 + 3 * torch.rand(4, 1)).requires_grad_()
    draws = target_of(sampler(lambda w: law(w, 1.0).rsample((5,))))(sets).view(4, 5)
    cdf = (lambda x, a: x**a) if law is torch.distributions.Beta else stats.gamma.cdf
    x, a, step = draws.detach().numpy(), sets.detach().numpy(), 1e-7
    slopes = (cdf(x, a - step) - cdf(x, a + step)) / (cdf(x * 1.000001, a) - cdf(x, a)) * x * 5
    found = torch.autograd.grad(draws.sum(), sets)[0]
    torch.testing.assert_close(found[:, 0], torch.tensor(slopes).sum(1), rtol=0.05, atol=0)


@pytest.mark.parametrize("drop", [F.dropout, F.dropout1d, F.alpha_dropout])
def test_each_set_may_have_a_dropout_rate_of_its_own(drop, target_of):
    module, x, rates = nn.Linear(3, 4), torch.randn(6, 5, 3), torch.tensor([0.0, 0.4, 1.0])
    sets, target = random_sets(module), target_of(module)

    def dropped(rate):
        seed(0)
        return target.map(sets, lambda model, rate: drop(model(x), rate, True), rate)

    expected = [dropped(rate)[k] for k, rate in enumerate(rates.tolist())]
    close(dropped(hl.PerSet(rates))[1:], torch.stack(expected)[1:])
    close(dropped(hl.PerSet(rates))[0], F.linear(x, sets["weight"][0], sets["bias"][0]))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        dropped(hl.PerSet(rates + 0.1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Dropout(0.3),
        lambda: nn.Dropout(1.0),
        lambda: nn.Dropout1d(0.3),
        lambda: nn.AlphaDropout(0.3),
        lambda: nn.FeatureAlphaDropout(0.3),
        lambda: nn.GRU(4, 4, num_layers=3, dropout=0.3, bidirectional=True),
        lambda: Lambda(lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)),
    ],
)
def test_given_torchs_draws_dropout_is_torchs(make, monkeypatch):
    def uniform(self, sample, shape, device):  # Below the rate wherever torch would drop a unit.
        return 0.9 * torch.empty(shape).bernoulli_(0.7)

    monkeypatch.setattr(Draws, "noise", uniform)
    module, x = nn.Sequential(nn.Linear(4, 4), make()), torch.randn(5, 3, 4)
    module.register_forward_pre_hook(lambda *_: seed(1) and None)
    found, expected = general_target(module)(hl.stack([module]), x), module(x)
    found, expected = (o[0] if isinstance(o, tuple) else o for o in (found, expected))
    close(found[0], expected)


def test_the_users_own_generator_is_used_in_turn():
    generator = torch.Generator().manual_seed(3)
    with pytest.warns(hl.BatchingWarning, match="generator of its own"):
        found = hl.Target(sampler(lambda w: torch.rand(2, generator=generator)))(torch.ones(3, 1))
    close(found, torch.rand(3, 2, generator=torch.Generator().manual_seed(3)))


@needs_script
def test_dropout_in_a_scripted_module_obeys_randomness():
    module, x = torch.jit.script(mlp(nn.Dropout())), torch.randn(9, 3)
    sets = hl.stack([module] * 3)
    for randomness, distinct in [("same", 1), ("different", 3)]:
        with pytest.warns(hl.BatchingWarning):
            assert len(hl.Target(module, randomness=randomness)(sets, x).unique(dim=0)) == distinct
    with pytest.raises(RuntimeError, match='randomness="error"'):
        hl.Target(module, randomness="error")(sets, x)


def test_under_the_users_vmap_both_levels_differ():
    target, x, y = hl.Target(mlp(nn.Dropout())), torch.randn(30, 3), torch.randn(30, 2)
    sets = torch.randn(target.layout.size).expand(2, 3, -1)
    losses = torch.func.vmap(lambda s: target.loss(s, mse, x, y), randomness="different")(sets)
    assert len(losses.unique()) == 6


WEIGHTS = torch.tensor([0.0, 1.0, 3.0, 0.0, 6.0], dtype=torch.float64, device="cpu")
SAMPLERS = {
    "normal": lambda w: torch.normal(w, 1 + w),
    "normal of numbers": lambda w: torch.normal(2.0, 3.0, size=(5,)),
    "normal with one mean": lambda w: torch.normal(2.0, w),
    "bernoulli": lambda w: (w / 6).bernoulli(),
    "bernoulli of a number": lambda w: torch.bernoulli(w, 0.2),
    "randint": lambda w: torch.randint(2, 9, (5,)),
    "randint by name": lambda w: torch.randint(high=4, size=(2,)),
    "one class": lambda w: torch.multinomial(w, 1),
    "with replacement": lambda w: w.multinomial(4, replacement=True),
    "without replacement": lambda w: torch.multinomial(torch.stack([w, w.flip(0)]), 3),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_have_torchs_distributions(name):
    count, weights = 4000, WEIGHTS.to(torch.get_default_device())
    target = hl.Target(nn.Linear(4, 1), backend="vmap")
    found = target.map(
        weights.expand(count, 5),
        lambda model: SAMPLERS[name](torch.cat([model.weight[0], model.bias])),
    )
    expected = torch.stack([SAMPLERS[name](weights) for _ in range(count)])
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if not name.startswith("normal"):
        assert found.unique().tolist() == expected.unique().tolist()
    for power in (1, 2):
        ours, theirs = found.double() ** power, expected.double() ** power
        assert ((ours - theirs).mean(0).abs() <= 5 * (2 * theirs.var(0) / count).sqrt()).all()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "sample",
    [lambda w: torch.normal(w, w), lambda w: w.bernoulli(), lambda w: w.multinomial(1)],
    ids=["normal", "bernoulli", "multinomial"],
)
def test_samplers_check_each_sets_parameters(sample, target_of):
    sets = torch.full((3, 2), 0.5)
    sets[2, 0] = -1
    with pytest.raises(RuntimeError, match="expects"):
        target_of(nn.Linear(2, 1, bias=False)).map(sets, lambda model: sample(model.weight[0]))


def test_the_device_index_0_is_not_the_default_device():
    with mock.patch("hyperloss._engine.vmap.rules.random.torch") as patched:
        random_rules._device({"device": 0})
    patched.device.assert_called_once_with(0)
