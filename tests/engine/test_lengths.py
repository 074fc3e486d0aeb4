"""Batches of ever new lengths, and long loops, against separate copies."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.backends import cpu
from tests.helpers import (
    close,
    copies_of,
    gradients_of,
    mlp,
    mse,
    native_target,
    needs_native,
    random_sets,
)

pytestmark = needs_native

LENGTHS = [20, 9, 33, 12, 10, 31, 16, 64, 70, 200, 5, 7, 129]


def check(target, fn, length, is_loss=True):
    sets, x, y = random_sets(target.module), torch.randn(length, 3), torch.randn(3, length, 2)
    copies = copies_of(target.module, sets)
    expected = torch.stack([fn(twin, x, own) for twin, own in zip(copies, y, strict=True)])
    found = (target.loss if is_loss else target.map)(sets, fn, x, hl.PerSet(y))
    close(found, expected)
    expected.sin().sum().backward(), found.sin().sum().backward()
    close({name: rows.grad for name, rows in sets.items()}, gradients_of(copies, sets))


@pytest.mark.parametrize(
    "fn",
    [
        mse,
        lambda m, x, y: F.cross_entropy(m(x), y.argmax(1), label_smoothing=0.1),
        lambda m, x, y: (m(x) * y).var(0).sum() + m(x).view(len(x) * 2).sum() / len(x),
        lambda m, x, y: (m(torch.cat([x, x[1:]])).softmax(0)[: len(y)] * y).mean(),
    ],
)
def test_one_recording_serves_any_length(fn, recordings):
    target = native_target(mlp(nn.LayerNorm(4)))
    for length in LENGTHS:
        check(target, fn, length)
    assert len(recordings) <= 5  # Three for the line, one below it, and one past `ignore_index`.


@pytest.mark.parametrize("widths", [(8, 32, 4), (8, 64, 4), (16, 32, 4), (8, 32, 10)])
def test_a_layout_that_changes_with_the_length_is_no_obstacle(widths, recordings):
    module = nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:])).float()
    target, sets = native_target(module), hl.stack([module] * 3)
    for length in (14, 198, 111, 70, 134, 128, 39, 81, 153):
        x, y = torch.randn(length, widths[0]).float(), torch.randint(4, (length,))
        losses = target.loss(sets, hl.supervised(F.cross_entropy), x, y)
        torch.testing.assert_close(losses, F.cross_entropy(module(x), y).expand(3))
    assert len(recordings) == 3


def test_outputs_and_second_derivatives_at_a_new_length(recordings):
    target, loop = native_target(module := mlp()), hl.Target(module, backend="loop")
    for length in LENGTHS[:6]:
        check(target, lambda m, x, y: m(x) * y, length, is_loss=False)
        sets, x, found = random_sets(module), torch.randn(length, 3), []
        for each in (target, loop):
            first = torch.autograd.grad(
                each(sets, x).sin().sum(), sets["0.weight"], create_graph=True
            )
            found.append(torch.autograd.grad(first[0].square().sum(), [*sets.values()]))
        close(*found)
    assert len(recordings) == 6


@pytest.mark.parametrize(
    "bend",
    [
        lambda h: h[:50],
        lambda h: h[-40:],
        lambda h: h[::64],
        lambda h: h.split(48)[0],
        lambda h: h.chunk(2)[1],
        lambda h: h * 2 if len(h) > 40 else h,
        lambda h: h * 2 if len(h) == 16 else h,
        lambda h: h * (len(h) // 50 + 1),
        lambda h: h * len(h) ** -0.5,
        lambda h: h @ h.T,
        lambda h: (h @ torch.ones(2, 60)).diagonal(),
        lambda h: h.flip(0).cumsum(0),
        lambda h: F.avg_pool1d(h.T, 2),
        lambda h: F.batch_norm(h, None, None, training=True),
    ],
)
def test_shapes_that_do_not_follow_a_line(bend):
    target = hl.Target(mlp())
    for length in LENGTHS:
        check(target, lambda m, x, y: bend(m(x)).sin().mean(), length)


def test_draws_at_a_new_length_are_those_of_vmap():
    def noisy(model, x):
        return model(x) + torch.randint(len(x), (2,))

    module = mlp(nn.Dropout(0.3))
    sets, targets = random_sets(module), [hl.Target(module, backend=b) for b in ("auto", "vmap")]
    for length in LENGTHS:
        x = torch.randn(length, 3)
        for fn in (noisy, lambda m, x: m(x)):
            close(*[torch.manual_seed(0) and target.map(sets, fn, x) for target in targets])


@torch.no_grad()
def test_a_trainer_takes_growing_batches(recordings):
    modules = [mlp() for _ in range(3)]
    run = hl.Trainer(native_target(mlp()), hl.stack(modules), mse, hl.optim.Adam(0.01))
    optimizer = torch.optim.Adam(nn.ModuleList(modules).parameters(), 0.01)
    for length in range(10, 110, 7):
        batch = torch.randn(length, 3), torch.randn(length, 2)
        with torch.enable_grad():
            (expected := torch.stack([mse(twin, *batch) for twin in modules])).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        close(run.step(*batch), expected)
    assert len(recordings) <= 4


def test_recording_stops_where_it_does_not_pay(recordings):
    target = hl.Target(mlp())
    sets = random_sets(target.module)

    def run(length):
        target.map(sets, lambda m, x: m(x).flip(0), torch.randn(length, 3))

    for length in range(2, 50):
        run(length)
    assert len(recordings) == 6
    for _ in range(32):
        run(49)
    assert len(recordings) == 7


def test_long_code_is_recorded_once_it_has_been_called_often(monkeypatch):
    def rollout(model, x, y):
        for _ in range(10):
            x = x + F.pad(model(x), (0, 1))
        return x.square().mean()

    monkeypatch.setattr(cpu, "LIMITS", cpu.LIMITS._replace(operators=30))
    launches, launch = [], cpu.Kernel.__call__
    monkeypatch.setattr(cpu.Kernel, "__call__", lambda *args: launches.append(1) or launch(*args))
    target = hl.Target(mlp())
    for count in range(10):
        check(target, rollout, 4)
        assert len(launches) == max(count - 7, 0)
