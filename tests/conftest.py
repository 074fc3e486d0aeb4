import gc

import pytest
import torch

from hyperloss._engine.backends import aten
from hyperloss._engine.backends.cpu import build
from hyperloss._engine.devices import policy
from hyperloss._engine.trace import cache
from tests.helpers import WAYS, make_target


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Full collections would otherwise walk every imported library, for a tenth of the time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=WAYS)
def way(request):
    """Each way in which the engine can run."""
    return request.param


@pytest.fixture
def target_of(way):
    return lambda *args, **kwargs: make_target(way, *args, **kwargs)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The graphs for `torch.compile`, which here run as they are. Compiling one takes seconds."""
    found = []
    monkeypatch.setattr(aten, "compile_graph", lambda graph, _: found.append(graph) or graph)
    return found


@pytest.fixture
def as_accelerator(monkeypatch):
    """The engine chooses for the CPU as it would for an accelerator."""
    monkeypatch.setattr(policy, "is_accelerator", lambda device: True)


@pytest.fixture
def without_native(monkeypatch):
    """The native executor is turned off, so the default is that of a machine with no compiler."""
    monkeypatch.setenv("HYPERLOSS_FUSED", "0")
    build.switched_off.cache_clear()
    yield
    build.switched_off.cache_clear()


@pytest.fixture
def recordings(monkeypatch):
    """One item for each time that a call is recorded."""
    made, record = [], cache.record
    monkeypatch.setattr(cache, "record", lambda *args: made.append(1) or record(*args))
    return made
