"""Apple's MPS has no float64, and no `take`."""

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss import _torch
from hyperloss._core import numerics
from hyperloss._distributed.digest import digest
from hyperloss.pruning._methods import METHODS
from tests.devices.emulation import Device
from tests.helpers import close, mlp, mse, regression_batches

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("as_accelerator")]


@pytest.fixture
def problem(float64, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(numerics, "has_float64", lambda device: False)
    module, batches = mlp(nn.ReLU(), nn.Linear(4, 4)), regression_batches(3)
    with Device(module.state_dict(), batches, has_float64=False).watching():
        yield module, batches


def test_the_emulation_refuses_float64(problem):
    with pytest.raises(TypeError, match="MPS"):
        (problem[0][0].weight + 1).double()
    assert problem[0][0].weight.cpu().double().dtype == torch.float64


@pytest.mark.parametrize("head", ["Dense", "Chunked", "LowRank", "SharedLowRank", "FiLM"])
def test_heads_and_training(head, problem):
    module, batches = problem
    target = hl.Target(module)
    sets = getattr(hl.heads, head)(target, 3)(batches[0][0])
    trained = hl.unroll(target, sets, mse, batches, hl.optim.Adam(), clip_norm=1.0, snapshots=1)
    losses = target.loss(trained, mse, *batches[0])
    losses.sum().backward()
    assert losses.isfinite().all()
    assert len(digest({"losses": losses})["losses"]) == 3


@pytest.mark.parametrize(
    "method", [*METHODS, lambda model, *_: {"0.weight": model[0].weight.argsort()}]
)
def test_masks(method, problem):
    options = (
        {"rounds": 2, "effort": 0.01} if method in METHODS and METHODS[method].takes_effort else {}
    )
    mask = hl.pruning.find_mask(problem[0], mse, problem[1], 0.5, method, select="0", **options)
    assert mask["0.weight"].sum() == (8 if method == "wanda" else 6)  # Wanda rounds in each row.


def test_synflow_keeps_its_mask(problem, monkeypatch):
    found = hl.pruning.find_mask(problem[0], None, problem[1], 0.7, "synflow")
    with _torch.plain_torch():
        monkeypatch.undo()
        close(found, hl.pruning.find_mask(problem[0], None, problem[1], 0.7, "synflow"))
