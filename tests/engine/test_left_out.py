"""A set whose result is not used gives no gradient, whatever it holds, as with separate copies."""

import pytest
import torch
from torch import nn
from torch.func import functional_call

import hyperloss as hl
from hyperloss._engine.backends import hoist
from tests.helpers import WAYS, Lambda, close, make_target, mlp, native_target, random_sets

KEPT = [0, 2, 3]


@pytest.fixture(params=[*WAYS, "replay"])
def target_of(request):
    if request.param == "replay":
        return lambda *args: hl.Target(*args, backend="replay")
    return lambda *args: make_target(request.param, *args)


def spoilt(module, select=None, value=torch.nan):
    sets = random_sets(module, 4, select)
    for rows in sets.values():
        rows.data[1] = value
    return sets


def one_by_one(module, sets, fn, *args):
    """`fn` for the kept sets, in graphs of their own."""

    def model(k):
        return lambda x: functional_call(module, {n: rows[k] for n, rows in sets.items()}, x)

    return torch.stack([fn(model(k), *args) for k in KEPT])


def squares(model, x):
    return model(x).square().mean()


def root(model, x):
    """For a last layer of zeros this is finite, but its gradient is not."""
    return model(x).square().sum().sqrt()


@pytest.mark.parametrize("select", [None, "2"])
@pytest.mark.parametrize(("fn", "value"), [(squares, torch.nan), (squares, torch.inf), (root, 0)])
@pytest.mark.parametrize("method", ["loss", "map"])
def test_first_and_second_derivatives(target_of, method, fn, value, select):
    module, x = mlp(), torch.randn(5, 3, requires_grad=select is not None)
    sets = spoilt(module, select, value)
    inputs = [*sets.values(), *([module[0].weight, x] if select else [])]

    def derivatives(results):
        total = results.square().sum()
        plain = torch.autograd.grad(total, inputs, retain_graph=True)
        first = torch.autograd.grad(total, inputs, create_graph=True)
        return plain, first, torch.autograd.grad(total + sum(g.sum() for g in first), inputs)

    results = getattr(target_of(module, select), method)(sets, fn, x)
    close(derivatives(results[KEPT]), derivatives(one_by_one(module, sets, fn, x)))


@pytest.mark.parametrize("select", [None, "2"])
def test_a_set_that_is_used_keeps_its_nan(target_of, select):
    module = mlp()
    sets = spoilt(module, select)
    target_of(module, select).loss(sets, squares, torch.randn(5, 3))[:2].sum().backward()
    assert sets["2.weight"].grad[1].isnan().all()
    assert select is None or module[0].weight.grad.isnan().all()


@pytest.mark.parametrize("select", [None, "2"])
def test_a_set_that_is_left_out_only_of_the_outer_loss(target_of, select):
    module, x = mlp(), torch.randn(5, 3)
    sets, target = spoilt(module, select), target_of(module, select)

    def meta_gradient(losses_of, rows):
        gradients = torch.autograd.grad(losses_of(sets).sum(), [*sets.values()], create_graph=True)
        adapted = {name: sets[name] - 0.1 * g for name, g in zip(sets, gradients, strict=True)}
        inputs = [*sets.values(), *([module[0].weight] if select else [])]
        return torch.autograd.grad(losses_of(adapted)[rows].sum(), inputs)

    close(
        meta_gradient(lambda sets: target.loss(sets, squares, x), KEPT),
        meta_gradient(lambda sets: one_by_one(module, sets, squares, x), slice(None)),
    )


def test_a_tensor_that_the_loss_closes_over_and_its_source(target_of):
    module, x, source = mlp(nn.Dropout(0.5)), torch.randn(5, 3), torch.randn(2, requires_grad=True)
    target, found = target_of(module), []
    sets = spoilt(module)
    for healthy in (False, True):
        scale = source.exp()
        scale.retain_grad()
        given = {name: rows.nan_to_num() if healthy else rows for name, rows in sets.items()}
        torch.manual_seed(1)
        losses = target.loss(given, lambda m, scale=scale: (m(x) * scale + source).square().sum())
        source.grad = None
        losses[KEPT].sum().backward()
        found.append([scale.grad, source.grad])
    close(*found)
    assert not torch.allclose(found[0][0] * scale, found[0][1])  # Both routes count.


def test_the_derivative_in_a_gradient_of_zeros(target_of):
    """`autograd.functional.jvp` differentiates a backward pass in which every set looks unused."""
    module, x, direction = mlp(), torch.randn(5, 3), torch.randn(5, 3)
    sets, target, jvp = spoilt(module), target_of(module), torch.autograd.functional.jvp
    found = jvp(lambda x: target.map(sets, squares, x), x, direction)[1]
    close(found[KEPT], jvp(lambda x: one_by_one(module, sets, squares, x), x, direction)[1])


def test_under_torch_func_grad():
    module, x = mlp(), torch.randn(5, 3)
    sets, target = {name: t.detach() for name, t in spoilt(module).items()}, hl.Target(module)
    found = torch.func.grad(lambda sets: target.loss(sets, squares, x)[KEPT].sum())(sets)
    close(found, torch.func.grad(lambda sets: one_by_one(module, sets, squares, x).sum())(sets))
    with pytest.raises(RuntimeError, match="left out of the loss"):
        torch.func.grad(lambda x: target.loss(sets, squares, x)[KEPT].sum())(x)


@pytest.mark.parametrize("select", [None, "2"])
def test_through_training_steps(target_of, select):
    module, x = mlp(), torch.randn(5, 3, requires_grad=True)
    target, found = target_of(module, select), []
    sets = spoilt(module, select)
    for rows, kept in ((slice(None), KEPT), (KEPT, slice(None))):
        start = {name: t[rows] for name, t in sets.items()}
        trained = hl.unroll(target, start, squares, [(x,)] * 2, hl.optim.SGD(0.1))
        losses = target.loss(trained, squares, x)
        found.append(torch.autograd.grad(losses[kept].sum(), [x, *sets.values()]))
    close(*found)


@pytest.mark.cpu_only
def test_through_a_shared_body_whose_work_is_hoisted(monkeypatch):
    monkeypatch.setattr(hoist, "_WORTHWHILE", 0)
    body = Lambda(lambda m, x: m.fc(x).cumsum(1), fc=nn.Linear(3, 3))  # It has no native kernel.
    module, x, found = nn.Sequential(body, nn.Linear(3, 2)), torch.randn(4, 5, 3), []
    x[1] = torch.nan
    for rows, kept in ((slice(None), KEPT), (KEPT, slice(None))):
        start, batches = hl.repeat(module, len(x[rows]), "1"), [(hl.PerSet(x[rows]),)] * 2
        trained = hl.unroll(native_target(module, "1"), start, squares, batches, hl.optim.SGD(0.1))
        found.append(torch.autograd.grad(trained["1.weight"][kept].sum(), body.fc.weight))
    close(*found)


@pytest.mark.parametrize("select", [None, "2"])
def test_a_batch_of_gradients_can_be_differentiated(target_of, select):
    module, x, batch = mlp(), torch.randn(5, 3), torch.randn(2, len(KEPT))
    sets = random_sets(module, 4, select)
    inputs = [*sets.values(), *([module[0].weight] if select else [])]

    def derivatives(results):
        first = torch.autograd.grad(results.square().sum(), inputs[0], create_graph=True)[0]
        both = results + first[KEPT].flatten(1).sum(1)
        second = torch.autograd.grad(both, inputs, batch, create_graph=True, is_grads_batched=True)
        return second, torch.autograd.grad(sum(g.square().sum() for g in second), inputs)

    found = target_of(module, select).map(sets, squares, x)[KEPT]
    close(derivatives(found), derivatives(one_by_one(module, sets, squares, x)))
