import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss import _torch
from hyperloss._core.errors import PACKAGE_DIR
from hyperloss._engine.backends.cpu import build
from hyperloss._engine.outcomes import Declined
from tests.helpers import (
    Lambda,
    call,
    check_against_copies,
    close,
    copies_of,
    mlp,
    mse,
    only,
    random_sets,
)


def test_tiles_and_any_number_of_sets():
    module, x = mlp(nn.Dropout(0.5)), torch.randn(100, 3)
    target, loop = only("replay", module, memory_limit=60_000), hl.Target(module, backend="loop")
    for count in (7, 1, 12):
        sets, found = random_sets(module, count), []
        for way in (target, loop):
            torch.manual_seed(1)
            outputs = way(sets, x)
            found.append([outputs, torch.autograd.grad(outputs.sin().sum(), [*sets.values()])])
        close(*found)
    assert "in 1 tile" not in target.explain(sets, x)


def test_results_have_memory_of_their_own():
    module = nn.Linear(2, 2)
    sets = {name: rows.detach() for name, rows in random_sets(module).items()}
    before = sets["bias"].clone()
    a, b = only("replay", module).map(sets, lambda model: (model.bias, model.bias.view(2)))
    a.zero_()
    close([b, sets["bias"]], [before, before])


def test_the_python_that_runs_does_not_grow_with_the_steps_operators():
    def calls_in_backward(depth):
        module = nn.Sequential(nn.Linear(3, 3), *[nn.Tanh()] * depth)
        target, sets, seen = only("replay", module), random_sets(module), []
        total = target(sets, torch.ones(3)).sum()
        total.backward(retain_graph=True)
        sys.setprofile(lambda frame, event, _: seen.append((event, frame.f_code.co_filename)))
        total.backward()
        sys.setprofile(None)
        return sum(event == "call" and file.startswith(PACKAGE_DIR) for event, file in seen)

    assert 0 < calls_in_backward(1) == calls_in_backward(20)


@pytest.mark.cpu_only
def test_errors_on_values_come_from_the_users_line():
    module = nn.Linear(3, 4)
    target, sets = hl.Target(module, backend="replay"), random_sets(module)

    def loss(model, scale, y):
        normal = torch.distributions.Normal(model(torch.ones(2, 3)), scale, validate_args=True)
        return F.cross_entropy(normal.log_prob(torch.zeros(())), y)

    good = torch.ones(()), torch.tensor([0, 1])
    expected = target.loss(sets, loss, *good)
    with pytest.raises(ValueError, match="scale"):
        target.loss(sets, loss, -good[0], good[1])
    with pytest.raises(IndexError, match="out of bounds"):
        target.loss(sets, loss, good[0], good[1] + 9)
    assert "runs:     replay" in target.explain(sets, loss, *good)
    close(target.loss(sets, loss, *good), expected)


def test_code_that_cannot_be_recorded_warns():
    module = Lambda(lambda m, x: m.fc(x) * (torch.poisson(x.exp()) >= 0), fc=nn.Linear(3, 3))
    with pytest.warns(hl.BatchingWarning, match="without the replay, because .*`poisson`"):
        check_against_copies(hl.Target(module, backend="replay"), call, torch.randn(3))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("batch", "runs"), [(8, "replay"), (40_000, "vmap")])
def test_without_a_compiler_small_models_are_replayed(batch, runs, monkeypatch):
    monkeypatch.setattr(build, "library", lambda dtype: Declined("there is no C++ compiler"))
    target, x, y = hl.Target(mlp()), torch.randn(batch, 3), torch.randn(batch, 2)
    assert f"runs:     {runs}" in target.explain(random_sets(target.module), mse, x, y)
    check_against_copies(target, mse, x, y)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("batch", "runs"), [(8, "replay"), (4000, "vmap")])
def test_an_accelerator_replays_small_calls(batch, runs, as_accelerator):
    target, x, y = hl.Target(mlp()), torch.randn(batch, 3), torch.randn(batch, 2)
    assert f"runs:     {runs}" in target.explain(random_sets(target.module), mse, x, y)


def test_an_input_that_is_changed_before_backward(as_accelerator):
    module, x = mlp(), torch.randn(6000, 3)
    sets = random_sets(module)
    expected = torch.autograd.grad(hl.Target(module)(sets, x).sum(), [*sets.values()])
    total = only("replay", module)(sets, x).sum()
    x.data.zero_(), sets["2.weight"].data.zero_()
    close(torch.autograd.grad(total, [*sets.values()]), expected)


def test_derivatives_of_complex_outputs():
    module, x = nn.Linear(2, 2, dtype=torch.cdouble), torch.randn(3, 2, dtype=torch.cdouble)
    target = only("replay", module)
    sets = torch.randn(2, target.layout.size, dtype=torch.cdouble, requires_grad=True)

    def outputs(sets):
        return target.map(sets, lambda model, x: model(x).sin(), x)

    assert torch.autograd.gradcheck(outputs, sets, fast_mode=True)
    assert torch.autograd.gradgradcheck(outputs, sets, fast_mode=True)


def against_copies(loss, backend, *batch):
    """The losses, and the gradient of a function of their gradient."""
    module = mlp()
    sets, found = random_sets(module), []
    copies = copies_of(module, sets)
    for losses, weights in (
        (hl.Target(module, backend=backend).loss(sets, loss, *batch), [*sets.values()]),
        (
            torch.stack([loss(c, *batch) for c in copies]),
            [p for c in copies for p in c.parameters()],
        ),
    ):
        first = torch.autograd.grad(
            losses.sum(), weights, create_graph=True, materialize_grads=True
        )
        total = sum((g * g + w).sum() for g, w in zip(first, weights, strict=True))
        found.append([losses, sum(g.square().sum() for g in torch.autograd.grad(total, weights))])
    close(*found)


@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_a_second_derivative_that_autograd_knows_to_be_zero(backend):
    against_copies(lambda m: m[0].weight.abs().sum() + m[0].bias.sin().sum(), backend)


@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_a_derivative_that_cannot_be_traced_runs_set_by_set(backend, monkeypatch):
    monkeypatch.setattr(_torch, "is_zero_tensor", lambda tensor: False)
    against_copies(lambda m: m[0].weight.abs().sum() + m[0].bias.sin().sum(), backend)


@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_one_label_that_is_expanded(backend):
    x, labels = torch.randn(5, 3), torch.tensor(1).expand(5)
    against_copies(hl.supervised(nn.CrossEntropyLoss()), backend, x, labels)


@pytest.mark.parametrize("backend", ["auto", "replay", "vmap"])
def test_an_addend_is_ignored_if_beta_is_zero(backend):
    def loss(model, addend):
        weight = model[0].weight
        return torch.addmm(addend, weight, weight.T, beta=0).sin().sum()

    against_copies(loss, backend, torch.full((4, 4), torch.nan))
