import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import kl_divergence

import hyperloss as hl
from benchmarks import heads, measure, models
from tests.helpers import close, mlp, mse

HEADS = {
    "Dense": hl.heads.Dense,
    "Chunked": hl.heads.Chunked,
    "LowRank": partial(hl.heads.LowRank, rank=2),
    "Gaussian": hl.heads.Gaussian,
}
EVERY = HEADS | {"SharedLowRank": partial(hl.heads.SharedLowRank, rank=2), "FiLM": hl.heads.FiLM}
each_head = pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)


def sets_from(head, features):
    found = head(features)
    return found if isinstance(found, dict) else head.layout.unflatten(found.rsample())


def deep_network(width=64, depth=20):
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers)


def activations(model, h):
    return torch.stack([(h := layer(h)).square().mean() for layer in model])


@each_head
@pytest.mark.parametrize("width", [2, 300])
def test_the_first_sets_act_like_the_target(make, width):
    module = nn.Sequential(*deep_network(depth=10), nn.LayerNorm(64), *deep_network(depth=2))
    for layer in module[:20:2]:
        nn.init.kaiming_normal_(layer.weight)
    nn.init.uniform_(module[20].weight, 2, 3)  # As if it had been trained.
    target, x = hl.Target(module), torch.randn(32, 64)
    found = target.map(sets_from(make(target, width), torch.randn(4, width)), activations, x)
    close(found, activations(module, x).expand_as(found), rtol=0.15, atol=0)
    assert len(set(found[:, -1].tolist())) == 4


@pytest.mark.parametrize("variance", [1.0, 9.0])
def test_hyperfan_in_keeps_the_size_of_activations(variance):
    target = hl.Target(deep_network(depth=16))
    head = hl.heads.Dense(target, 32, init="hyperfan_in", feature_variance=variance)
    sets = head(variance**0.5 * F.normalize(torch.randn(16, 32)) * 32**0.5)
    sizes = target.map(sets, activations, torch.randn(64, 64)).mean(0)[1::2]
    assert 0.5 < sizes.min() < sizes.max() < 2


def test_hyperfan_out_keeps_the_size_of_gradients():
    target = hl.Target(models.mlp(*[128, 64] * 6))
    sets = hl.heads.Dense(target, 32, init="hyperfan_out")(
        F.normalize(torch.randn(16, 32)) * 32**0.5
    )
    x = torch.randn(16, 64, 128, requires_grad=True)
    outputs = target(sets, hl.PerSet(x))
    (slope,) = torch.autograd.grad(outputs, x, torch.randn_like(outputs))
    assert 1 < slope.square().mean() < 4  # The last layer has no ReLU to halve it.


@pytest.mark.parametrize(
    ("layer", "fan_in", "fan_out"),
    [
        (nn.Conv2d(8, 32, 3, groups=2), 36, 144),
        (nn.ConvTranspose1d(40, 16, 3), 120, 48),
        (nn.Linear(90, 20, bias=False), 90, 20),
    ],
)
def test_hyperfan_variances(layer, fan_in, fan_out):
    module = nn.Sequential(layer, nn.LayerNorm(3)).double()
    features = F.normalize(torch.randn(50, 16)) * 4
    halves = 1 if layer.bias is None else 2
    for init, expected in ("hyperfan_in", 1 / fan_in / halves), ("hyperfan_out", 1 / fan_out):
        sets = hl.heads.Dense(hl.Target(module), 16, init=init, relu=False)(features)
        assert sets["0.weight"].detach().var() == pytest.approx(expected, rel=0.1)
        close(sets["1.weight"], torch.ones(50, 3), rtol=0, atol=0.01)


@each_head
@pytest.mark.parametrize("width", [pytest.param(4, marks=pytest.mark.slow), 256])
def test_plain_adam_trains_it(make, width):
    torch.set_default_dtype(torch.float32)
    target = hl.Target(models.mlp(1, 32, 32, 1, activation=nn.Tanh).requires_grad_(False))
    head, features = make(target, width), torch.randn(3, width)
    x = torch.linspace(-2, 2, 32)[:, None]
    y = hl.PerSet(torch.sin(2 * x + 2 * torch.arange(3)[:, None, None]))
    optimizer = torch.optim.Adam(head.parameters())
    for _ in range(250):
        loss = target.loss(sets_from(head, features), mse, x, y).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.05  # One network for all three would give 0.5.


@each_head
def test_gradients_against_finite_differences(make):
    target, x = hl.Target(mlp()), torch.randn(4, 3)
    head = make(target, 2)
    names, values = zip(*head.named_parameters(), strict=True)

    def outputs(features, *values):
        torch.manual_seed(0)
        found = torch.func.functional_call(head, dict(zip(names, values, strict=True)), features)
        return target(found if isinstance(found, dict) else found.rsample(), x)

    inputs = [torch.randn(2, 2), *map(torch.randn_like, values)]
    assert torch.autograd.gradcheck(outputs, [t.requires_grad_() for t in inputs], fast_mode=True)


@each_head
def test_it_is_an_ordinary_module(make):
    target = hl.Target(mlp())
    head, features = make(target, 5), torch.randn(3, 5)
    assert not set(head.parameters()) & set(target.module.parameters())
    loaded = make(target, 5)
    loaded.load_state_dict(head.state_dict())
    found = []
    for twin in (head, loaded, copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        torch.manual_seed(0)
        found.append(target.layout.flatten(sets_from(twin, features)))
    close(found, [found[0]] * 4)

    target.module.float()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = target(sets_from(head.float(), features.float()), torch.ones(3).float())
    outputs.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


@pytest.mark.parametrize("name", HEADS)
def test_state_dicts_of_the_first_release_give_the_same_sets(name):
    saved = safetensors.torch.load_file(Path(__file__).with_name("heads-v1.safetensors"))

    def part(prefix):
        return {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}

    module = mlp()
    module.load_state_dict(part("module."))
    head = HEADS[name](hl.Target(module), 3)
    head.load_state_dict(part(f"{name}.state."))
    found = head(saved["features"])
    close(
        found if isinstance(found, dict) else {"mean": found.mean, "stddev": found.stddev},
        part(f"{name}.sets."),
    )


@pytest.mark.parametrize("name", [name for name in EVERY if name != "Gaussian"])
def test_a_half_precision_target_gets_a_float32_head(name):
    target = hl.Target(mlp().bfloat16())
    head, ones = EVERY[name](target, 3), torch.ones(2, 3, dtype=torch.bfloat16)
    target(head(ones), ones).sum().backward()
    assert {parameter.grad.dtype for parameter in head.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", [name for name in EVERY if name != "Gaussian"])
def test_each_parameter_gets_its_own_dtype(name):
    module = mlp().float()
    module.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
    target, ones = hl.Target(module), torch.ones(2, 3).float()
    sets = EVERY[name](target, 3)(ones)
    assert all(value.dtype == module.get_parameter(key).dtype for key, value in sets.items())
    assert target(sets, ones).dtype == torch.float32


def test_heads_for_different_parts():
    module = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    target, features, ids = hl.Target(module), torch.randn(3, 4), torch.arange(5)
    heads = nn.ModuleList(
        [
            hl.heads.LowRank(target, 4, rank=2),
            hl.heads.Dense(target, 4, select=nn.LayerNorm),
            hl.heads.Chunked(target, 4, chunk_size=5, select="3"),
        ]
    )
    sets = heads[0](features) | heads[1](features) | heads[2](features)
    close(target(sets, ids), torch.stack([hl.to_module(target, sets, k)(ids) for k in range(3)]))
    target(sets, ids).sum().backward()
    assert all(parameter.grad.any() for parameter in heads.parameters())


@pytest.mark.parametrize("chunk_size", [None, 100, 1000, 4096])
def test_a_chunked_head_is_far_smaller_than_its_target(chunk_size):
    target = hl.Target(models.lenet300())
    head = hl.heads.Chunked(target, 16, chunk_size)
    assert 5 * sum(parameter.numel() for parameter in head.parameters()) < target.layout.size


def test_the_gaussian_against_formulas():
    target = hl.Target(mlp())
    head = hl.heads.Gaussian(target, spread=0.5)
    posterior, prior = head(), head.prior(2.0)
    close(posterior.mean, nn.utils.parameters_to_vector(target.module.parameters()))
    close(head.prior(around_start=True).mean, posterior.mean)
    sets = posterior.rsample((20_000,))
    close(sets.std(0), posterior.stddev, rtol=0.03, atol=0)
    estimate = (posterior.log_prob(sets) - prior.log_prob(sets)).mean()
    close(kl_divergence(posterior, prior), estimate, rtol=0.01, atol=0)


def test_the_encoding_has_one_norm_and_tells_inputs_apart():
    encoded = hl.heads.MagnitudeInvariant(-1, 3)(torch.linspace(-1, 3, 9))
    close(encoded.norm(dim=1), torch.ones(9))
    close(encoded[[0, -1]], torch.eye(2))
    assert (encoded[:, 1].diff() > 0).all()


@pytest.mark.parametrize("name", ["Dense", "LowRank"])
def test_the_output_penalty_against_a_loop(name):
    head, tasks = HEADS[name](hl.Target(mlp()), 3), torch.randn(4, 3)
    stored = head(tasks)
    assert hl.heads.output_penalty(head(tasks), stored) == 0
    assert hl.heads.output_penalty(head(tasks[:0]), head(tasks[:0])) == 0
    moved = (tasks + 100 * torch.randn(4, 3)).requires_grad_()
    found = hl.heads.output_penalty(head(moved), stored)
    before, flatten = head.layout.flatten(stored).detach(), head.layout.flatten
    expected = sum((flatten(head(moved[[t]])) - before[t]).square().sum() for t in range(4)) / 4
    close(
        *(
            [value, *torch.autograd.grad(value, [moved, *head.parameters()])]
            for value in (found, expected)
        )
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: hl.heads.Dense(t.module, 4), r"Pass `hyperloss.Target\(module\)`"),
        (lambda t: hl.heads.Dense(t, 0), "in_features must be at least 1"),
        (lambda t: hl.heads.Dense(t, 4, init="kaiming"), "init must be one of"),
        (lambda t: hl.heads.Dense(t, 4)(torch.ones(4)), "K axis is missing"),
        (lambda t: hl.heads.Chunked(t, 4)(torch.ones(2, 5)), r"expected \[K, 4\]"),
        (lambda t: hl.heads.Chunked(t, 4, chunk_size=0), "chunk_size must be at least 1"),
        (lambda t: hl.heads.LowRank(t, 4, rank=1.5), "rank must be an int"),
        (lambda t: hl.heads.LowRank(t, 4, select="*.bias"), "Use `Dense`"),
        (lambda t: hl.heads.Dense(hl.Target(t.module, "0"), 4, select="2"), "none of the Target's"),
        (lambda t: hl.heads.Gaussian(t, 4)(), "features must be a tensor"),
        (lambda t: hl.heads.Gaussian(t, spread=0), "above 0"),
        (lambda t: hl.heads.MagnitudeInvariant(1, 1), "low below high"),
        (lambda t: hl.heads.output_penalty(torch.ones(2, 3), torch.ones(1, 3)), "same tasks"),
        (lambda t: hl.heads.output_penalty({"a": torch.ones(1)}, {}), "missing 'a'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(hl.Target(mlp()))


@pytest.mark.parametrize("kind", ["Dense", "Chunked"])
def test_large_sets_follow_the_formula_to_second_order(kind):
    torch.set_default_dtype(torch.float32)
    head = HEADS[kind](hl.Target(nn.Linear(300, 200)), 24)
    _, flat = heads.BY_HAND[kind](head)
    features, direction = torch.randn(16, 24, requires_grad=True), torch.randn(head.layout.size)

    def story(sets):
        (slope,) = torch.autograd.grad((sets * direction).sin().sum(), features, create_graph=True)
        return sets.detach(), slope.detach(), *torch.autograd.grad(slope.square().sum(), features)

    found = story(head.layout.flatten(head(features)))
    measure.check_equal({"head": lambda: found, "plain": lambda: story(flat(features))})


def test_a_dense_head_makes_one_tensor_of_all_sets_and_its_backward_none():
    head, features = hl.heads.Dense(hl.Target(nn.Linear(300, 200)), 2), torch.randn(64, 2)
    given = {name: torch.randn_like(rows) for name, rows in head(features).items()}
    peak = measure.peak_bytes(
        lambda: torch.autograd.backward([*head(features).values()], [*given.values()])
    )
    assert peak < 1.3 * given["weight"].nbytes


def test_large_sets_keep_their_start_under_autocast():
    torch.set_default_dtype(torch.float32)
    head, features = hl.heads.Dense(hl.Target(nn.Linear(300, 200)), 4), torch.randn(16, 4)
    with torch.autocast(features.device.type, torch.bfloat16):
        found = head(features)
    close(found, head(features), atol=1e-5)
