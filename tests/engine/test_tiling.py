import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss._engine import planner
from tests.helpers import (
    Lambda,
    close,
    general_target,
    make_target,
    mlp,
    mse,
    random_sets,
    regression_batches,
)

LIMIT = 4_000_000
MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(2, 32), nn.Dropout(), nn.Linear(32, 1)), (256, 2)),
    "cnn": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Conv2d(4, 1, 3)
        ),
        (8, 1, 16, 16),
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), (2, 32, 4)),
}


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(
    ("make", "backend"), [(hl.Target, "auto"), (general_target, "auto"), (hl.Target, "vmap")]
)
@pytest.mark.parametrize("name", MODELS)
def test_memory_stays_under_the_limit_as_k_grows(name, make, backend, closure):
    module, x = MODELS[name][0](), torch.randn(MODELS[name][1])
    gain = torch.ones((), requires_grad=closure)

    def peak(count, limit):
        target = make(module, backend=backend, memory_limit=limit)
        sets = torch.randn(count, target.layout.size, requires_grad=True)
        losses = lambda: target.loss(sets, lambda model: gain * model(x).square().mean())  # noqa: E731
        return peak_bytes(lambda: losses().sum().backward()) - 2 * sets.nbytes

    assert peak(120, LIMIT) < LIMIT
    if backend == "vmap":
        assert peak(120, None) > 2 * LIMIT


def test_a_limit_below_one_set_warns_and_runs():
    module, (batch,) = mlp(), regression_batches(1)
    sets = random_sets(module)
    with pytest.warns(hl.BatchingWarning, match="One set needs"):
        losses = hl.Target(module, memory_limit=1).loss(sets, mse, *batch)
    close(losses, hl.Target(module).loss(sets, mse, *batch))


@pytest.mark.parametrize("way", ["tiled", "recomputed"])
def test_backward_sees_the_call_as_it_was(way):
    """The loop's variable moves on, and the module goes to eval, before anything is recomputed."""
    module, batches = mlp(nn.Dropout()), regression_batches(3)
    sets = random_sets(module, 5)

    def curvature(target):
        torch.manual_seed(0)
        module.train()
        total = 0
        for x, y in batches:
            total = total + target.loss(sets, lambda model: F.mse_loss(model(x), y)).logsumexp(0)  # noqa: B023
        module.eval()
        first = torch.autograd.grad(total, list(sets.values()), create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), list(sets.values()))

    close(curvature(make_target(way, module)), curvature(make_target("vmap", module)))


def test_a_recomputation_that_differs_is_refused():
    scale = [1.0]
    module, x = Lambda(lambda m, x: m.net(x * scale[0]), net=mlp()), torch.randn(4, 3)
    outputs = make_target("recomputed", module)(random_sets(module), x)
    scale[0] = 2.0
    with pytest.raises(RuntimeError, match="different result"):
        outputs.sum().backward()


def test_backward_twice_with_retain_graph(target_of):
    module, (batch,) = mlp(), regression_batches(1)
    sets = random_sets(module, 5)
    total = 3 * target_of(module).loss(sets, mse, *batch).sum()
    total.backward(retain_graph=True)
    once = sets["0.weight"].grad.clone()
    total.backward()
    close(sets["0.weight"].grad, 2 * once)


def test_a_closure_that_only_a_later_set_uses():
    bonus = torch.tensor(2.0, requires_grad=True)

    def loss_fn(model):
        return model.bias.sum() * (bonus if model.bias > 2 else 1)

    sets = torch.tensor([[0.0, 1], [0, 2], [0, 3]], requires_grad=True)
    with pytest.warns(hl.BatchingWarning):
        hl.Target(nn.Linear(1, 1)).loss(sets, loss_fn).sum().backward()
    assert (bonus.grad, sets.grad[:, 1].tolist()) == (3, [1, 1, 2])


@pytest.fixture
def plans_made(monkeypatch):
    made, make_plan = [], planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: made.append(1) or make_plan(*args))
    return made


def test_a_plan_is_made_once_for_each_shape(plans_made):
    target = general_target(mlp())
    for count, size in [(2, 4), (9, 4), (3, 4), (3, 5), (3, 4)]:
        x = torch.randn(size, 3)
        target.loss(torch.randn(count, target.layout.size), lambda model: model(x).sum())  # noqa: B023
    assert len(plans_made) == 2


def test_plans_are_bounded_and_keep_no_data_alive():
    target = general_target(nn.Linear(1, 1), memory_limit="1GB")  # Each length then has a plan.
    for size in range(1, 270):
        x = torch.ones(size, 1)
        target.loss(torch.ones(2, 2), lambda model, x=x: model(x).sum())
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    assert len(target._planner.tile_plans) == 256


def test_shared_work_is_not_repeated_for_each_set():
    """A large frozen body before a small selected head."""
    calls, module = [], nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 1))
    module[0].register_forward_hook(lambda *_: calls.append(1))
    target, x = hl.Target(module, "2"), torch.randn(2048, 8)
    target(torch.randn(64, 2049), x)
    calls.clear()
    target(torch.randn(64, 2049), x)
    assert len(calls) == 1


def test_explain():
    module, x = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64)), torch.randn(512, 2)
    target = general_target(module, memory_limit="8 MiB")
    sets = torch.randn(100, target.layout.size, requires_grad=True)
    text = target.explain(sets, x)
    for part in ("K = 100", "tiles of", "sized to memory_limit", "runs again", "'1.running_mean'"):
        assert part in text
    assert "taken at once" in target.explain(sets, mse, x, torch.randn(512, 64))
    assert "runs again" in target.explain(sets, lambda model: [model(x)])
    assert "set by set" in hl.Target(module, backend="loop").explain(sets, x)
    with torch.no_grad():
        assert "gradients are off" in target.explain(sets[:2], x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_checkpoint_around_a_call(target_of, reentrant):
    module, (batch,) = mlp(nn.Dropout()), regression_batches(1)
    target, found = target_of(module), []
    flat = torch.randn(5, target.layout.size, requires_grad=True)
    for wrap in (partial(checkpoint, use_reentrant=reentrant), lambda fn, sets: fn(sets)):
        torch.manual_seed(1)
        wrap(lambda sets: target.loss(sets, mse, *batch).sin(), flat).sum().backward()
        found.append(flat.grad)
        flat.grad = None
    close(*found)
