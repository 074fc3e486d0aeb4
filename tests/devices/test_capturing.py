"""CUDA graphs: those of `backend="cudagraphs"`, and one that the user captures around a call."""

import warnings

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._engine.devices import cuda_graph, policy
from tests.devices.emulation import CudaGraph, emulate_cuda_graphs
from tests.helpers import close, make_target, mlp, mse, random_sets, regression_batches, seed

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("as_accelerator")]


@pytest.fixture(autouse=True)
def cuda_graphs(monkeypatch):
    emulate_cuda_graphs(monkeypatch)


def test_steps_of_one_graph_keep_their_own_results():
    module, batches, found = mlp(nn.Dropout(0.3)), regression_batches(4), []
    sets, lr = random_sets(module), torch.tensor(0.1, requires_grad=True)
    for backend in ("loop", "cudagraphs"):
        seed(1)
        target = hl.Target(module, backend=backend)
        run = hl.Trainer(target, sets, mse, hl.optim.Adam(lambda step: lr / (step + 1)))
        losses = torch.stack([run.step(*batch) for batch in batches])
        found.append([losses, run.sets, torch.autograd.grad(losses.sum(), [lr, *sets.values()])])
    close(*found)
    assert CudaGraph.replays == 8  # One for each step, forward and backward.
    assert "a CUDA graph of" in target.explain(sets, mse, *batches[0])


def test_code_that_waits_for_the_device_is_not_captured():
    def waits(x):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return [x + 1]

    with warnings.catch_warnings(action="ignore"):
        assert cuda_graph.captured(waits, [torch.ones(2)]) is None
    assert cuda_graph.captured(torch.add, [torch.ones(2), torch.ones((), device="meta")]) is None


@pytest.fixture
def capturing(monkeypatch):
    monkeypatch.setattr(policy, "is_capturing", lambda device: True)


@pytest.mark.parametrize("way", ["auto", "tiled"])
def test_the_users_graph_draws_anew_at_each_replay(way, capturing):
    module = nn.Sequential(nn.Linear(3, 50), nn.Dropout(0.5))
    target, sets, x = make_target(way, module), random_sets(module), torch.randn(3)
    target(sets, x)
    with CudaGraph() as graph:
        outputs = target(sets, x)
    before = outputs.clone()
    graph.replay()
    assert not torch.equal(outputs == 0, before == 0)
    assert not torch.equal(outputs[0] == 0, outputs[2] == 0)


def test_recomputation_in_the_users_graph_sees_the_same_draws(capturing):
    module = nn.Sequential(nn.Linear(3, 50), nn.Dropout(0.5), nn.Tanh())
    sets = random_sets(module)
    outputs = make_target("recomputed", module)(sets, torch.randn(3))
    outputs.sum().backward()
    assert torch.equal(sets["0.bias"].grad == 0, outputs == 0)


def test_what_the_users_graph_would_repeat_is_refused(capturing):
    target, sets = hl.Target(mlp()), random_sets(mlp())
    with pytest.raises(RuntimeError, match="repeat at every replay"):
        target.map(sets, lambda model: torch.poisson(model(torch.ones(3)).exp()))
    with pytest.raises(RuntimeError, match="would repeat this one step"):
        hl.Trainer(target, sets, mse, hl.optim.Adam()).step(*regression_batches(1)[0])
