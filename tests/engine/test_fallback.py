import warnings

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import (
    Lambda,
    close,
    copies_of,
    dot,
    finite_difference,
    general_target,
    mlp,
    random_sets,
)


def branching(model, x):
    h = model.net(x)
    if h.sum() > 0:
        return h
    return -h


LINE = rf"test_fallback.py:{branching.__code__.co_firstlineno + 2} \(`if h.sum\(\) > 0:`\)"


def test_one_warning_names_the_line_and_the_fix():
    module = Lambda(branching, net=mlp())
    target, sets = hl.Target(module), random_sets(module)
    with pytest.warns(hl.BatchingWarning, match=rf"{LINE}.*torch\.where") as caught:
        for size in (4, 4, 5):
            target(sets, torch.randn(size, 3))
    assert [warning.filename for warning in caught] == [__file__]


def test_explain_says_so_and_vmap_raises():
    module, x = Lambda(branching, net=mlp()), torch.randn(4, 3)
    sets = random_sets(module)
    text = hl.Target(module).explain(sets, x)
    assert "set by set" in text
    assert "if h.sum() > 0:" in text
    with pytest.raises(hl.BatchingError, match=LINE):
        hl.Target(module, backend="vmap")(sets, x)


def test_side_effects_happen_once():
    module, x = Lambda(branching, net=mlp(nn.BatchNorm1d(4))), torch.randn(5, 3)
    sets = hl.stack([module] * 3)
    with pytest.warns(hl.BatchingWarning):
        hl.Target(module)(sets, x)
    module(x)
    close(sets["net.1.running_var"][2], module.net[1].running_var)
    assert sets["net.1.num_batches_tracked"].tolist() == [1, 1, 1]


def test_a_real_error_surfaces_as_itself(target_of):
    module = mlp()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        target_of(module)(random_sets(module), torch.ones(4, 7))
    assert not isinstance(caught.value, hl.BatchingError)


@pytest.mark.parametrize("bad", [5, -1])
@pytest.mark.parametrize("position", [1, 2])
def test_ids_out_of_range_never_read_a_neighbours_table(target_of, bad, position):
    module, ids = nn.Embedding(5, 2), torch.zeros(4, 3, dtype=torch.long)
    target, sets = target_of(module), random_sets(module, 4)
    good = target.explain(sets, hl.PerSet(ids))
    ids[position, 0] = bad
    with pytest.raises(IndexError):
        target(sets, hl.PerSet(ids))
    # The user's mistake does not leave the Target running set by set.
    assert target.explain(sets, hl.PerSet(ids * 0)) == good


def test_an_obstacle_that_the_plan_did_not_see():
    module = Lambda(lambda m, x: branching(m, x) if m.phase == "late" else x, net=mlp(), phase="")
    target, sets, x = hl.Target(module), random_sets(module), torch.randn(4, 3)
    target(sets, x)
    module.phase = "late"
    with pytest.warns(hl.BatchingWarning, match=LINE):
        close(target(sets, x), torch.stack([c(x) for c in copies_of(module, sets)]))


def test_backward_inside_the_loss_is_refused(target_of):
    module = mlp()
    with pytest.raises(RuntimeError, match=r"calls `backward\(\)`"):
        target_of(module).map(random_sets(module), lambda m: m(torch.ones(3)).sum().backward())


def test_requires_grad_reads_as_in_a_copy(target_of):
    module = mlp()
    found = target_of(module).map(random_sets(module), lambda m: m[0].weight.exp().requires_grad)
    assert found is True


def test_physics_informed_loss_batches_with_torch_func():
    def batched(model, x):
        u, pullback = torch.func.vjp(model, x)
        return pullback(torch.ones_like(u))[0].square().mean()

    def classic(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    module, x = mlp(nn.LayerNorm(4)), torch.randn(5, 3)
    sets = random_sets(module)
    with pytest.warns(hl.BatchingWarning, match=r"torch\.func\.grad"):
        expected = general_target(module).loss(sets, classic, x)
    with warnings.catch_warnings(action="error"):
        found = hl.Target(module, backend="vmap").loss(sets, batched, x)
    close(found, expected)
    close(*(torch.autograd.grad(losses.sum(), sets["0.weight"]) for losses in (found, expected)))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d, lambda n: nn.GroupNorm(1, n)])
def test_second_order_residual_by_autograd_is_exact_through_norms(norm):
    """Its gradient is a third derivative, which torch gets wrong for a plain module."""

    def residual(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0].square().mean()

    module, x = mlp(norm(4)), torch.randn(5, 3)
    target, sets = hl.Target(module, backend="loop"), random_sets(module)
    direction = {name: torch.randn_like(value) for name, value in sets.items()}
    expected = finite_difference(lambda sets: target.loss(sets, residual, x), sets, direction)
    target.loss(sets, residual, x).sum().backward()
    close(dot({name: value.grad for name, value in sets.items()}, direction), expected, rtol=1e-5)
