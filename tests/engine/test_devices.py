"""Planning for an accelerator, on the meta device: it has no values, so a host sync would raise."""

import pytest
import torch
import torch.nn.functional as F

import hyperloss as hl
from benchmarks import models
from hyperloss._engine.devices import memory

pytestmark = pytest.mark.cpu_only

LOSS = hl.supervised(F.cross_entropy)


def call(make=models.lenet5, shape=(64, 1, 28, 28)):
    with torch.device("meta"):
        target = hl.Target(make())
        sets = torch.empty(512, target.layout.size, requires_grad=True)
        return target, sets, torch.empty(shape), torch.empty(shape[0], dtype=torch.long)


def test_no_cpu_cache_size_applies():
    target, sets, *batch = call()
    assert "1 tile of 512 sets" in target.explain(sets, LOSS, *batch)


def test_tiles_fill_the_free_memory(monkeypatch):
    sizes = []
    for room in (2**30, 2**31):
        monkeypatch.setattr(memory, "room_on", lambda device, room=room: room)
        target, sets, *batch = call()
        text = target.explain(sets, LOSS, *batch)
        assert "sized to the device's free memory" in text
        sizes.append(int(text.partition(" sets")[0].split()[-1]))
    assert 1.5 < sizes[1] / sizes[0] < 2.5


@pytest.mark.parametrize("room", [None, 2**30])
@pytest.mark.parametrize(
    ("make", "shape"),
    [(models.lenet5, (64, 1, 28, 28)), (lambda: models.cnn(batch_norm=True), (8, 3, 32, 32))],
)
def test_training_reads_no_value_on_the_host(make, shape, room, monkeypatch):
    monkeypatch.setattr(memory, "room_on", lambda device: room)
    target, sets, *batch = call(make, shape)
    target.loss(sets, LOSS, *batch).sum().backward()
    trained = hl.unroll(target, sets[:4], LOSS, [batch], hl.optim.Adam())
    target.loss(trained, LOSS, *batch).sum().backward()
    assert sets.grad.shape == sets.shape
