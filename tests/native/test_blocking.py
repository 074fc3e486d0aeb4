"""Long batches, which run a block of samples at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import hessian, vmap

import hyperloss as hl
from hyperloss._engine.backends.cpu import lowering
from tests.conformance.case import agree, curvature, gradient
from tests.helpers import native_target, needs_native, random_sets

pytestmark = needs_native


def laplacian(model, x, y):
    return vmap(lambda point: hessian(model)(point)[0].trace())(x).square().mean()


def centered(model, x, y):
    output = model(x)
    return (output - output.mean(0)).sin().mean()


def interleaved(model, x, y):
    """The samples are the inner part of one axis."""
    return model(torch.stack([x, -x]).flatten(0, 1)).square().amax(0).sum()


# With the number of loops that each should take, where that is certain.
LOSSES = {
    "squares": (lambda model, x, y: F.mse_loss(model(x), y), 1),
    "classes": (lambda model, x, y: F.cross_entropy(model(x), y.argmax(1), ignore_index=1), None),
    "laplacian": (laplacian, 1),
    "centered": (centered, None),
    "interleaved": (interleaved, None),
    "neighbours": (lambda model, x, y: model(x).diff(dim=0).square().mean(), 2),
    "pairs": (lambda model, x, y: (model(x) @ model(y).T).sin().mean(), 0),
}


@pytest.fixture
def loops(monkeypatch):
    """How many each kernel has."""
    counts, loops_for = [], lowering.loops_for

    def counted(roots):
        counts.append(len(found := loops_for(roots)))
        return found

    monkeypatch.setattr(lowering, "loops_for", counted)
    return counts


@pytest.mark.parametrize(
    ("per_set", "samples"),
    [
        (False, 321),
        (True, 320),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(False, 320), (False, 367), (True, 321), (True, 367)]
        ),
    ],
)
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name, per_set, samples, loops):
    module = nn.Sequential(
        nn.Linear(3, 70), nn.Tanh(), nn.Linear(70, 33), nn.SiLU(), nn.Linear(33, 3)
    )
    sets, (x, y) = random_sets(module), torch.randn(2, 3, samples, 3)
    batch = [hl.PerSet(part) if per_set else part[0] for part in (x, y)]
    direction, found = {name: torch.randn_like(value) for name, value in sets.items()}, []
    loss_fn, expected_loops = LOSSES[name]
    for target in (native_target(module), hl.Target(module, backend="loop")):
        losses = target.loss(sets, loss_fn, *batch)
        second = curvature(target.loss(sets, loss_fn, *batch).sum(), sets, direction)
        found.append([losses, *gradient(losses.sum(), sets).values(), *second.values()])
    agree(*found, 1e-10)
    assert expected_loops in (None, loops[0])


@pytest.mark.parametrize("samples", [448, 449])
def test_outputs_and_the_gradient_in_the_inputs(samples, loops):
    module = nn.Sequential(
        nn.Linear(5, 80), nn.LayerNorm(80), nn.ReLU(), nn.Dropout(), nn.Linear(80, 2)
    )
    sets, x, found = random_sets(module), torch.randn(samples, 5, requires_grad=True), []
    for target in (native_target(module), hl.Target(module, backend="loop")):
        torch.manual_seed(1)
        outputs = target.map(sets, lambda model, x: [model(x), model[:3](x).T], x)
        total = sum(output.sin().sum() for output in outputs)
        found.append([*outputs, *gradient(total, sets | {"x": x}).values()])
    agree(*found, 1e-10)
    assert loops == [1, 1]
