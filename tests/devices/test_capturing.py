"""CUDA graphs: those of `backend="cudagraphs"`, and one that the user captures around a call."""

import gc
import weakref

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._engine.devices import cuda_graph, policy
from tests.devices.emulation import CudaGraph, emulate_cuda_graphs
from tests.helpers import (
    close,
    copies_of,
    make_target,
    mlp,
    mse,
    random_sets,
    regression_batches,
    seed,
)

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
        if torch.cuda.get_sync_debug_mode() == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        return [x + 1]

    assert cuda_graph.captured(waits, [torch.ones(2)]) is None
    assert torch.cuda.get_sync_debug_mode() == 0
    assert cuda_graph.captured(torch.add, [torch.ones(2), torch.ones((), device="meta")]) is None


def test_a_failed_capture_leaves_the_stream_and_the_collector_as_they_were(monkeypatch):
    collecting = []

    def refuse(*_, **__):
        collecting.append(gc.isenabled())
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CudaGraph, "__torch_dispatch__", refuse)
    module, x, stream = mlp(), torch.randn(3), torch.cuda.current_stream()
    target, sets = hl.Target(module, backend="cudagraphs"), random_sets(module)
    close(target(sets, x), torch.stack([twin(x) for twin in copies_of(module, sets)]))
    assert "runs:     replay, as" in (text := target.explain(sets, x)) and "CUDA" not in text
    assert torch.cuda.current_stream() is stream
    assert collecting and not any(collecting) and gc.isenabled()


@pytest.fixture
def graphs(monkeypatch):
    """Weak references to the graphs that are made, while the garbage collector is off."""
    made, initialise = [], CudaGraph.__init__
    monkeypatch.setattr(
        CudaGraph, "__init__", lambda g: made.append(weakref.ref(g)) or initialise(g)
    )
    gc.disable()
    yield made
    gc.enable()


def train(target, sets, x, y):
    with torch.no_grad():
        hl.Trainer(target, sets, mse, hl.optim.Adam()).step(x, y)


def differentiate_steps(target, sets, x, y):
    trained = hl.unroll(target, sets, mse, [(x, y)] * 2, hl.optim.SGD(0.1))
    target.loss(trained, mse, x, y).sum().backward()


def differentiate_outputs(target, sets, x, y):
    target(sets, x).sum().backward()


@pytest.mark.parametrize("job", [train, differentiate_steps, differentiate_outputs])
def test_graphs_are_freed_with_their_target(job, graphs):
    target = hl.Target(mlp(nn.Dropout(0.3)), backend="cudagraphs")
    job(target, random_sets(target.module), *regression_batches(1)[0])
    assert graphs and all(graph() for graph in graphs)
    del target
    assert not any(graph() for graph in graphs)


def test_no_graph_is_freed_before_another_of_its_stream(graphs, monkeypatch):
    emulate_cuda_graphs(monkeypatch, streams=2)
    replays = {name: cuda_graph.captured(lambda x: [x + 1], [torch.ones(2)]) for name in "ab"}
    del replays["b"]
    for name in "cd":  # c takes the stream that b has left, and d has to share it.
        replays[name] = cuda_graph.captured(lambda x: [x + 1], [torch.ones(2)])
    del replays["a"], replays["c"]
    assert [graph() is not None for graph in graphs] == [False, False, True, True]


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
