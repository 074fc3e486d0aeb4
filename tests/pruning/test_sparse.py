"""Candidates that train as lists of their kept entries, against masked copies in torch.optim."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.rules import compact
from hyperloss._training import unrolling
from tests.helpers import Lambda, close, make_target, mlp, mse, regression_batches

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Sends every mask down the sparse path, and lists the sparse products that run."""
    monkeypatch.setattr(unrolling, "_SMALLEST_SPARSE", 1)
    monkeypatch.setattr(unrolling, "_DENSEST_SPARSE", 1)
    calls, sparse = [], compact._sparse
    monkeypatch.setattr(compact, "_sparse", lambda *args: calls.append(1) or sparse(*args))
    return calls


def random_masks(module, count=5):
    masks = {
        name: torch.rand(count, *p.shape) < 0.4
        for name, p in module.named_parameters()
        if p.ndim > 1
    }
    first = next(iter(masks.values()))
    first[0], first[1] = False, True  # So the sets keep very different numbers of entries.
    return masks


def reference(module, masks, loss_fn, batches, optimizer):
    trained = []
    for k in range(len(next(iter(masks.values())))):
        twin = copy.deepcopy(module)
        steps = optimizer(twin.parameters())
        for name, mask in masks.items():
            twin.get_parameter(name).detach().mul_(mask[k])
        for batch in batches:
            steps.zero_grad()
            loss_fn(twin, *batch).backward()
            for name, mask in masks.items():
                twin.get_parameter(name).grad.mul_(mask[k])
            steps.step()
        trained.append(twin)
    return trained


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("AdamW", {}), ("RMSprop", {})],
)
@pytest.mark.parametrize("soft", [False, True])
def test_trained_sets(name, options, soft, way, products):
    module, batches = mlp(), regression_batches(3)
    masks = {n: m * torch.rand(m.shape) if soft else m for n, m in random_masks(module).items()}
    optimizer, sets = getattr(hl.optim, name)(0.05, **options), hl.stack([module] * 5)
    with torch.no_grad():
        found = hl.unroll(make_target(way, module), sets, mse, batches, optimizer, masks=masks)
    expected = reference(
        module, masks, mse, batches, lambda p: getattr(torch.optim, name)(p, 0.05, **options)
    )
    close(found, hl.stack(expected))
    assert products


def penalised(model, x, y):
    return F.mse_loss(model(x), y) + model[0].weight.square().sum()


def with_slope(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean() + F.mse_loss(model(x), y)


def gated_input():
    return Lambda(lambda m, x: m.net(x * m.gain), net=mlp(), gain=nn.Parameter(torch.randn(3)))


@pytest.mark.parametrize(
    ("make", "loss_fn", "shape", "backend"),
    [
        (mlp, mse, (), "auto"),
        (mlp, mse, (2, 5), "auto"),
        (gated_input, mse, (6,), "auto"),
        (mlp, penalised, (6,), "auto"),
        (mlp, with_slope, (6,), "loop"),
    ],
)
def test_scores(make, loss_fn, shape, backend):
    module = make()
    masks = random_masks(module)
    batches = [(torch.randn(*shape, 3), torch.randn(*shape, 2)) for _ in range(3)]
    scores = hl.pruning.score_masks(
        module, masks, loss_fn, batches, hl.optim.SGD(0.1), gradients=False, backend=backend
    )
    trained = reference(module, masks, loss_fn, batches[:-1], lambda p: torch.optim.SGD(p, 0.1))
    close(scores.losses, torch.stack([loss_fn(twin, *batches[-1]) for twin in trained]))
