import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import hyperloss as hl
from hyperloss._engine.sandbox.draws import Draws
from tests.helpers import (
    Lambda,
    close,
    general_target,
    make_target,
    mlp,
    mse,
    needs_script,
    random_sets,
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
        (lambda w: w.new_empty(10).exponential_(2.0), stats.expon(scale=0.5)),
        (lambda w: F.rrelu(-w.expand(10), 0.2, 0.6, True), stats.uniform(-0.6, 0.4)),
    ],
)
def test_draws_follow_their_law(draw, law):
    values = hl.Target(sampler(draw))(torch.ones(400, 1))
    assert stats.kstest(values.flatten(), law.cdf).pvalue > 1e-3
    assert stats.pearsonr(values[:-1].flatten(), values[1:].flatten()).pvalue > 1e-3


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
    monkeypatch.setattr(Draws, "noise", lambda self, sample, shape, device: sample(shape, None))
    module, x = nn.Sequential(nn.Linear(4, 4), make()), torch.randn(5, 3, 4)
    target, sets = general_target(module), hl.stack([module])
    target(sets, x)
    torch.manual_seed(1)
    found = target(sets, x)
    torch.manual_seed(1)
    expected = module(x)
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
