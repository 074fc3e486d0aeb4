"""Planning for an accelerator, on the meta device: it has no values, so a host sync would raise."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models
from hyperloss._engine.devices import memory
from hyperloss.pruning._scorer import Scorer
from tests.helpers import check_against_copies, general_target, random_sets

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


def test_memory_that_is_taken_later_shrinks_the_tiles(monkeypatch):
    target, sets, *batch = call()
    texts = []
    for room in (2**31, 2**29, 2**31):
        monkeypatch.setattr(memory, "room_on", lambda device, room=room: room)
        texts.append(target.explain(sets, LOSS, *batch))
    sizes = [int(text.partition(" sets")[0].split()[-1]) for text in texts]
    assert 3 * sizes[1] < sizes[0] == sizes[2]


def test_no_tensor_of_a_tile_needs_64_bit_indices():
    target, sets, *batch = call(shape=(4096, 1, 28, 28))
    text = target.explain(sets, LOSS, *batch)
    assert "32-bit" in text
    assert 2**30 < int(text.partition(" sets")[0].split()[-1]) * 4096 * 6 * 28 * 28 < 2**31


def test_the_free_memory_never_forbids_a_gradient_inside_the_call(monkeypatch):
    monkeypatch.setattr(memory, "room_on", lambda device: 20_000)
    module, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh()), torch.randn(20, 3)
    target = general_target(module)

    def slope(model, x):
        return torch.func.grad(lambda x: model(x).sum())(x)

    assert "each tile runs again" in target.explain(random_sets(module), slope, x)
    check_against_copies(target, slope, x)


def test_scoring_moves_the_batches_to_the_module(monkeypatch):
    seen = []
    monkeypatch.setattr(Scorer, "score", lambda _, masks, data, *a, **k: seen.extend(data) or 1 / 0)
    module, x = nn.Linear(2, 2, device="meta"), torch.ones(2)
    masks = {"weight": torch.ones(3, 2, 2, dtype=torch.bool)}
    with pytest.raises(ZeroDivisionError):
        hl.pruning.score_masks(module, masks, LOSS, [(x, x), (x.to("meta"), x)], hl.optim.SGD(1))
    assert [t.is_meta for batch in seen for t in batch] == [True, True, True, False]


@pytest.mark.parametrize("room", [pytest.param(None, marks=pytest.mark.slow), 2**30])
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
