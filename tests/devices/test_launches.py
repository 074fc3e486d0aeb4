"""A warm call never waits for the device, and launches as many kernels for any K."""

from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models
from hyperloss._distributed.digest import digest
from hyperloss._engine.vmap.rules import recurrent
from hyperloss.pruning._patterns import Global
from hyperloss.pruning._scorer import Scorer
from tests.devices.emulation import Device, aten
from tests.helpers import Lambda, close, general_target, mlp, mse, random_sets

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("as_accelerator")]


def sampling(model, x):
    h = model.fc(x)
    classes = torch.multinomial(h.softmax(1), 2, True) + torch.multinomial(h.exp(), 2)
    noise = torch.normal(h, h.exp()) + torch.bernoulli(h.sigmoid()) + torch.randint(3, h.shape)
    return h * (noise + classes)


def convolutions(kind):
    return nn.Sequential(kind(2, 3, 3), nn.Tanh(), kind(3, 2, 3))


MODELS = {
    "mlp": (lambda: mlp(nn.BatchNorm1d(4), nn.Dropout(0.1)), (6, 3)),
    "conv1d": (lambda: convolutions(nn.Conv1d), (2, 2, 7)),
    "conv2d": (lambda: convolutions(nn.Conv2d), (2, 2, 7, 7)),
    "transposed": (lambda: convolutions(nn.ConvTranspose2d), (2, 2, 3, 3)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (2, 3, 4)),
    "lstm": (models.Recurrent, (2, 3, 8)),
    "sampling": (lambda: Lambda(sampling, fc=nn.Linear(3, 2)), (6, 3)),
}


def loss(module, sets, batch, backend):
    target = hl.Target(module, backend=backend)
    return lambda: torch.autograd.grad(target.loss(sets, mse, *batch).sum(), [*sets.values()])


def trainer_step(module, sets, batch, backend):
    with torch.no_grad():
        target = hl.Target(module, backend=backend)
        run = hl.Trainer(target, sets, mse, hl.optim.Adam(), clip_norm=1.0)
    return torch.no_grad()(lambda: run.step(*batch))


def scoring_step(module, sets, batch, backend):
    masks = {name: rows > 0 for name, rows in sets.items() if rows.ndim > 2}
    scorer = Scorer(module, masks, mse, backend, None)
    return lambda: scorer.score(masks, [batch] * 2, hl.optim.SGD(0.1))


def watched(job, name, count, backend):
    make, shape = MODELS[name]
    module, x = make(), torch.randn(shape)
    sets, batch = random_sets(module, count, spread=0.1), (x, torch.randn_like(module(x)))
    with Device(module.state_dict(), sets, batch).watching() as device:
        run = job(module, sets, batch, backend)
        run(), run()
        device.launches.clear(), device.syncs.clear()
        run()
    return device


def combinations():
    """The quick tests have every model's loss, and every job of the MLP."""
    ways = [*((name, "auto") for name in MODELS), ("mlp", "replay"), ("conv2d", "replay")]
    for (name, backend), job in product(ways, [loss, trainer_step, scoring_step]):
        is_quick = job is loss or name == "mlp"
        yield pytest.param(name, backend, job, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "backend", "job"), list(combinations()))
def test_no_sync_and_no_launch_for_each_set(name, backend, job):
    few, many = (watched(job, name, count, backend) for count in (3, 9))
    assert not many.syncs
    assert many.launches.total() > 5
    assert few.launches == many.launches


def test_the_emulation_notices_a_read():
    x = torch.ones(2)
    with Device(x).watching() as device:
        (x + 1).sum().item(), (x * 2).tolist(), x[x > 0], torch.ones(()).item()
    assert len(device.syncs) == 3


def test_a_small_draw_generates_no_more_than_it_needs():
    sizes, rand = [], torch.rand

    class Sizes(Device):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            sizes.extend(args[:1] if op is aten.rand.generator else ())
            return op(*args, **(kwargs or {}))

    target = hl.Target(nn.Linear(1, 1))
    with Sizes().watching():
        target.map(torch.ones(4, 2), lambda model: rand(1024))
    assert sizes[-1] == [4, 1024]


def test_choosing_a_mask_makes_no_sync(monkeypatch):
    scores = {name: torch.randint(9, (7, 5)).double() for name in "abc"}  # With many ties.
    scores["b"] -= 100
    with Device(scores).watching() as device:
        found = Global(scores, None, {}).choose(scores, 0.8)
    assert not device.syncs
    assert aten.kthvalue.default not in device.launches
    monkeypatch.undo()
    close(found, Global(scores, None, {}).choose(scores, 0.8))


def test_a_digest_makes_one_sync():
    tensors = {name: torch.randn(40, 30) for name in "abc"}
    tensors["transposed"] = tensors["a"].T.contiguous().T
    with Device(tensors).watching() as device:
        found = digest(tensors)
    assert len(device.syncs) == 1
    assert found["a"] == found["transposed"] != found["b"]


def test_cudnn_layers_on_request(monkeypatch):
    module, x = models.Recurrent(), torch.randn(2, 30, 8)
    sets, counts, results = random_sets(module, 2), [], []
    for setting in ("0", "1"):
        monkeypatch.setenv("HYPERLOSS_CUDNN_RNN", setting)
        with mock.patch.object(recurrent, "_kernel", wraps=recurrent._kernel) as calls:
            losses = general_target(module).loss(sets, lambda model: F.softplus(model(x)).sum())
        first = torch.autograd.grad(losses.sum(), [*sets.values()], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [*sets.values()])
        counts.append(calls.call_count), results.append([losses, first, second])
    assert counts[0] == 0 < counts[1]
    close(*results)
