"""Float32 inputs that are very large, very small or far from zero, where torch stays accurate."""

import copy

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, needs_native

BACKENDS = pytest.mark.parametrize(
    ("backend", "runs"),
    [pytest.param("auto", "native", marks=needs_native), ("replay", "replay"), ("vmap", "vmap")],
)
NORMS = {
    "layer": lambda: nn.LayerNorm(5),
    "batch": lambda: nn.BatchNorm2d(4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
}
SPREADS = {
    "std": lambda x: x.std((0, 2)),
    "std_mean": lambda x: torch.std_mean(x, 0, correction=0, keepdim=True)[0],
    "var": lambda x: x.var(1),
    "var_mean": lambda x: torch.var_mean(x)[0],
}


@pytest.fixture(autouse=True)
def float32(float64):
    torch.set_default_dtype(torch.float32)


def value_and_gradient(fn, x):
    x = x.clone().requires_grad_()
    y = fn(x)
    weights = torch.arange(1.0, y.numel() + 1).cos().view_as(y)
    return y.detach(), torch.autograd.grad(y, x, weights.to(y))[0]


def check(module, backend, runs, inputs, tolerance=2e-6):
    target, sets = hl.Target(module, backend=backend), hl.stack([module] * 2)
    for x in inputs:
        found = value_and_gradient(lambda x: target(sets, hl.PerSet(torch.stack([x, x])))[1], x)
        single = value_and_gradient(copy.deepcopy(module), x)
        exact = value_and_gradient(copy.deepcopy(module).double(), x.double())
        for ours, theirs, truth in zip(found, single, exact, strict=True):
            error, allowed = ((y - truth).abs().max() / truth.abs().max() for y in (ours, theirs))
            assert error < 4 * allowed + tolerance < 0.5
    assert f"runs:     {runs}" in target.explain(sets, hl.PerSet(torch.stack([x, x])))


@BACKENDS
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, backend, runs):
    x = torch.randn(3, 4, 2, 5)
    check(NORMS[name](), backend, runs, [x * 1e-25, x * 1e15, x * 1e18, x + 1e3])


@pytest.mark.parametrize("position", [4, 16])
def test_group_norm_of_images_with_one_bright_pixel(position):
    x = torch.randn(2, 4, 32, 32)
    x[:, :, position, position] = 1e4
    check(NORMS["group"](), "vmap", "vmap", [x], 2e-5)


@BACKENDS
def test_dividing_before_a_sum_keeps_it_finite(backend, runs):
    module = Lambda(lambda m, x: (x * m.w / 1000).sum(), w=nn.Parameter(torch.ones(())))
    check(module, backend, runs, [torch.rand(100) * 1e38])


@BACKENDS
@pytest.mark.parametrize("name", SPREADS)
def test_variances(name, backend, runs):
    module = Lambda(lambda m, x: SPREADS[name](x) * m.w, w=nn.Parameter(torch.ones(())))
    x = torch.randn(30, 40, 2)
    small, large = (1e-30, 1e30) if "std" in name else (1e-18, 5e18)
    check(module, backend, runs, [x * small, x * large, x + 1e4])


@pytest.mark.parametrize("backend", ["auto", "vmap", "loop"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.BatchNorm1d(4), (0, 4)),
        (lambda: nn.BatchNorm1d(4, momentum=None), (2, 4, 0)),
        (lambda: nn.BatchNorm2d(4), (0, 4, 2, 2)),
        (lambda: nn.BatchNorm2d(4).eval(), (0, 4, 2, 2)),
        (lambda: nn.InstanceNorm1d(4, affine=True), (2, 4, 0)),
        (lambda: nn.GroupNorm(2, 4), (0, 4, 3)),
        (lambda: nn.LayerNorm(4), (0, 4)),
    ],
)
def test_norms_of_an_empty_input(make, shape, backend):
    def run(model, x):
        return model(x), [buffer + 0 for buffer in model.buffers()]

    module, x = make(), torch.zeros(shape)
    target = hl.Target(module, backend=backend)
    sets = torch.ones(2, target.layout.size, requires_grad=True)
    output, buffers = target.map(sets, run, hl.PerSet(torch.stack([x, x])))
    expected = run(make(), x)
    torch.testing.assert_close((output[1], [buffer[1] for buffer in buffers]), expected)
    assert not torch.autograd.grad(output.sum(), sets)[0].any()


@BACKENDS
@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda h: h.cumprod(0), [1e-25, 1e-25, 1e18, 1e18]),
        (lambda h: h.cumprod(0), [1e18, 1e-25, 1e-25, 1e18]),
        (lambda h: h.cumprod(0), [0, 1e30, 1e30, torch.nan]),
        (lambda h: 1 / (h + 0), [-0.0, 0.0, 1, -1]),
        (lambda h: torch.atan2(torch.zeros(4) + h, -torch.ones(4)), [-0.0, 0.0, 1, -1]),
    ],
)
def test_a_warm_plan_gives_torchs_values_at_the_ends_of_the_range(fn, values, backend, runs):
    module = Lambda(lambda m, x: fn(m.scale.weight * x), scale=nn.LayerNorm(4))
    target, sets = hl.Target(module, backend=backend), hl.stack([module] * 2)
    assert f"runs:     {runs}" in target.explain(sets, torch.ones(4))
    for x in [*torch.ones(4, 4), torch.tensor(values)]:
        torch.testing.assert_close(target(sets, x)[1], module(x), rtol=1e-5, atol=0, equal_nan=True)
