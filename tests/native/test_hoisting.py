"""When only a head trains, the body runs once for each batch. The loop is the reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.backends import hoist
from tests.helpers import Lambda, close, mse, native_target, needs_native

pytestmark = needs_native


@pytest.fixture(autouse=True)
def body_runs(monkeypatch):
    runs, run = [], hoist._run
    monkeypatch.setattr(hoist, "_WORTHWHILE", 0)
    monkeypatch.setattr(hoist, "_TILE_BYTES", 10_000)
    monkeypatch.setattr(hoist, "_run", lambda *args: runs.append(1) or run(*args))
    return runs


def dense(*more):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 4), *more, nn.ReLU(inplace=True))


def convolutional(*more):
    return nn.Sequential(nn.Conv2d(1, 4, 3), *more, nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten())


def plain(m, x):
    return m.head(m.body(x))


def written_after_it_is_read(m, x):
    features = m.body(x) + 1
    first = m.head(features.clone()) + (features * m.head.weight[0])[:, :2].detach()
    features.mul_(2)
    return first + m.head(features)


def residual_in_place(m, x):
    features = m.body(x)[:, :].clone()
    features += m.head(features.clone()).repeat(1, 2)
    return m.after(features.t().t())


CASES = {
    "dense": (dense, plain),
    "dropout": (lambda: dense(nn.Dropout(0.3), nn.Linear(4, 4)), plain),
    "convolution": (convolutional, plain),
    "batch norm": (lambda: convolutional(nn.BatchNorm2d(4)), plain),
    "batch norm in eval mode": (lambda: convolutional(nn.BatchNorm2d(4).eval()), plain),
    "written after it is read": (dense, written_after_it_is_read),
    "residual in place": (dense, residual_in_place),
    "no_grad": (convolutional, lambda m, x: m.head(torch.no_grad()(m.body)(x))),
}


def network(case):
    body, forward = CASES[case]
    return Lambda(forward, body=body(), head=nn.Linear(4, 2), after=nn.Linear(4, 2))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("per_set", [False, True])
@pytest.mark.parametrize("first_order", [False, True])
def test_the_body_runs_once_for_each_batch(case, per_set, first_order, body_runs):
    module, found = network(case), []
    x = torch.randn(2, *[3] * per_set, 5, 1, 4, 4, requires_grad=True)
    y, mark = hl.PerSet(torch.randn(3, 5, 2)), hl.PerSet if per_set else lambda x: x
    first, second = ((mark(part), y) for part in x.unbind())
    for target in (native_target(module, "head"), hl.Target(module, "head", backend="loop")):
        torch.manual_seed(1)
        batches, optimizer = [first] * 3 + [second] * 2, hl.optim.SGD(0.1, 0.9)
        sets = hl.unroll(
            target, hl.repeat(target, 3), mse, batches, optimizer, first_order=first_order
        )
        total, inputs = sets["head.weight"].sin().sum(), [x, *module.parameters()]
        found.append([sets, torch.autograd.grad(total, inputs, materialize_grads=True)])
    close(*found)
    assert len(body_runs) == 2


@pytest.mark.parametrize("change", ["weight", "data", "batch", "mode", "number"])
@torch.no_grad()
def test_a_change_between_steps_is_seen(change, body_runs):
    found = []
    for make in (native_target, lambda *args: hl.Target(*args, backend="loop")):
        torch.manual_seed(0)
        module = Lambda(
            lambda m, x: m.head(m.body(x) * m.gain),
            body=convolutional(nn.BatchNorm2d(4)),
            head=nn.Linear(4, 2),
            gain=1.5,
        ).eval()
        x, y = torch.randn(3, 5, 1, 4, 4), torch.randn(5, 2)
        target = make(module, "head")
        run = hl.Trainer(target, hl.repeat(target, 3), mse, hl.optim.Adam())
        for step in range(5):
            if step == 3:
                weight = module.body[0].weight
                {
                    "weight": weight.neg_,
                    "data": weight.data[0, 0, 0, :1].neg_,
                    "batch": x.data[1].neg_,
                    "mode": module.train,
                    "number": partial(setattr, module, "gain", 0.5),
                }[change]()
            found.append(run.step(hl.PerSet(x), y))
    close(found[:5], found[5:])
    assert len(body_runs) == 2


def test_each_truncated_window_reaches_the_body():
    module, x, y, found = network("convolution"), torch.randn(5, 1, 4, 4), torch.randn(5, 2), []
    for target in (native_target(module, "head"), hl.Target(module, "head", backend="loop")):
        run = hl.Trainer(target, hl.repeat(target, 2), mse, hl.optim.SGD(0.1))
        for _ in range(2):
            total = (run.step(x, y) + run.step(x, y)).sum()
            found.append(torch.autograd.grad(total, module.body[0].weight))
            run.detach()
    close(found[:2], found[2:])


def test_shared_work_that_cannot_be_recorded_still_runs_natively():
    module = Lambda(
        lambda m, x: m.head(m.body(x)) * x.exp().sum().item(), body=dense(), head=nn.Linear(4, 2)
    )
    batches = [(torch.randn(5, 16) - 5, torch.randn(5, 2))] * 2
    targets = native_target(module, "head"), hl.Target(module, "head", backend="loop")
    close(*(hl.unroll(t, hl.repeat(t, 2), mse, batches, hl.optim.SGD(0.1)) for t in targets))


def test_a_bad_index_in_the_body_gives_torchs_error():
    target = hl.Target(Lambda(plain, body=nn.Embedding(3, 4), head=nn.Linear(4, 2)), "head")
    run = hl.Trainer(
        target, hl.repeat(target, 2), hl.supervised(F.cross_entropy), hl.optim.SGD(0.1)
    )
    run.step(hl.PerSet(torch.tensor([[0], [2]])), torch.tensor([1]))
    with pytest.raises(IndexError):
        run.step(hl.PerSet(torch.tensor([[0], [3]])), torch.tensor([1]))
