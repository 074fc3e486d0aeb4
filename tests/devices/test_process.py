"""Forks, threads, and the settings and quirks of the process that the package finds itself in."""

import mmap
import multiprocessing
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hyperloss as hl
from hyperloss import _torch
from hyperloss._core.forking import cached_property, fork_safe_lock
from tests.helpers import close, copies_of, mse, native_target, needs_native, random_sets

pytestmark = pytest.mark.cpu_only
forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def passes_in_a_child(fn):
    child = multiprocessing.get_context("fork").Process(target=fn)
    child.start()
    child.join(60)
    passed = child.exitcode == 0
    child.kill()
    child.join()
    return passed


def job(backend):
    """Small enough for torch to keep each copy on one thread, but not all the sets."""
    module = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    sets, batch = random_sets(module, 64), (torch.randn(64, 4), torch.randn(64, 1))
    expected = torch.stack([mse(twin, *batch) for twin in copies_of(module, sets)])
    target = hl.Target(module, backend=backend)

    def run():
        losses = target.loss(sets, mse, *batch)
        losses.sum().backward()
        close(losses, expected)

    return run


@forks
@pytest.mark.parametrize("backend", ["auto", "vmap", "replay"])
def test_a_forked_child_runs_on_threads_of_its_own(backend, two_threads):
    run = job(backend)

    def child():
        assert torch.get_num_threads() == 2
        assert torch.ones(2**20).sum() == 2**20
        run()

    for _ in range(2):
        run()
        assert passes_in_a_child(child)


@forks
def test_the_workers_of_a_data_loader(two_threads):
    run = job("auto")
    run()
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(range(4), collate_fn=lambda rows: run() or rows, **options)
    assert list(loader) == [[0], [1], [2], [3]]


@forks
def test_a_child_that_is_forked_while_another_thread_is_in_a_call():
    module, x = nn.Linear(2, 2), torch.randn(2)
    target, sets = hl.Target(module), random_sets(module)
    expected, inside, go_on = target(sets, x), threading.Event(), threading.Event()

    def waiting(model):
        inside.set()
        go_on.wait()
        return model(x)

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(target.map, sets, waiting)
        inside.wait()
        passed = passes_in_a_child(lambda: close(target.map(sets, lambda m: m(x)), expected))
        go_on.set()
    assert passed
    close(call.result(), expected)


@forks
def test_a_child_finds_no_lock_held():
    lock, inside, go_on = fork_safe_lock(), threading.Event(), threading.Event()

    class Lazy:
        waits = False

        @cached_property
        def value(self):
            if self.waits:
                with lock:
                    inside.set()
                    go_on.wait(0.1)  # The fork waits for this.
                go_on.wait()
            return 1

    def child():
        with lock:
            assert Lazy().value == 1

    held = Lazy()
    held.waits = True
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: held.value)
        inside.wait()
        passed = passes_in_a_child(child)
        go_on.set()
    assert passed


@forks
def test_a_fork_waits_for_a_lazy_import_of_torchs(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("import time; started = True; time.sleep(0.2); ended = True")
    monkeypatch.setattr(torch.utils, "__path__", [*torch.utils.__path__, str(tmp_path)])
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(import_module, "torch.utils.late")
        while not (importing.done() or hasattr(sys.modules.get("torch.utils.late"), "started")):
            time.sleep(0.001)
        assert passes_in_a_child(lambda: import_module("torch.utils.late").ended)
    del sys.modules["torch.utils.late"], torch.utils.late


def test_the_package_has_no_other_locks():
    """A CUDA graph's is the exception, since a forked child cannot use CUDA."""
    found = [
        path.name
        for path in Path(hl.__file__).parent.rglob("*.py")
        if re.search(r"Lock\(|functools.*cached_property", path.read_text())
    ]
    assert sorted(found) == ["cuda_graph.py", "forking.py"]


@needs_native[1]
def test_every_thread_follows_set_flush_denormal(two_threads):
    module = nn.Linear(64, 64, bias=False).float()
    sets = torch.full((512, 64 * 64), 1e-20, dtype=torch.float32)
    x = torch.full((16, 64), 1e-21, dtype=torch.float32)  # Products and sums are denormal.
    target = native_target(module)
    assert (target(sets, x) > 0).all()  # This starts the threads, which do not flush.
    if not torch.set_flush_denormal(True):
        pytest.skip("This processor cannot flush denormal numbers.")
    try:
        flushed = target(sets, x)
    finally:
        torch.set_flush_denormal(False)
    assert (flushed == 0).all()
    assert (sets * 1e-21 > 0).all()  # torch's workers are as they were.


def test_a_large_result_on_a_python_without_huge_pages(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    module = nn.Linear(1, 64, bias=False)
    outputs = hl.Target(module)(torch.ones(256, 64), torch.ones(256, 1))
    assert outputs.nbytes == 2**25 and (outputs == 1).all()


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes.",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 64 bytes.",
        "MPS backend out of memory (MPS allocated: 1.00 GB, max allowed: 1.20 GB).",
        "Invalid buffer size: 20.00 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_running_out_of_memory_makes_the_tiles_smaller(message):
    module, x, sizes = nn.Linear(2, 1), torch.randn(2), []

    def limited(model):
        output = model(x)
        sizes.append(_torch.physical(output).numel())
        if sizes[-1] > 4:
            raise RuntimeError(message)
        return output

    sets = random_sets(module, 16)
    expected = torch.stack([twin(x) for twin in copies_of(module, sets)])
    close(hl.Target(module, backend="vmap").map(sets, limited), expected)
    assert max(sizes) == 16 and sizes[-4:] == [4] * 4


@pytest.fixture
def fp32_precision():
    """With convolutions apart from recurrent layers, torch's older TF32 settings raise."""
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield
    settings = torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.enabled
    torch.backends.cudnn.conv.fp32_precision = before
    assert settings == ("ieee", True) and torch.backends.mkldnn.enabled


def test_pruning_a_recurrent_layer_with_fp32_precision_set(fp32_precision):
    module, x = nn.LSTM(4, 6), torch.randn(5, 2, 4)
    mask = hl.pruning.find_mask(module, None, [(x,)], 0.5, "wanda", select="weight*")
    assert mask["weight_hh_l0"].sum() == 24 * 3


def test_second_derivatives_of_cudnn_layers_with_fp32_precision_set(
    fp32_precision, as_accelerator, monkeypatch
):
    module, x, found = nn.LSTM(2, 3), torch.randn(4, 2, 2), []
    sets = random_sets(module, 2)
    for setting in ("0", "1"):
        monkeypatch.setenv("HYPERLOSS_CUDNN_RNN", setting)
        total = hl.Target(module)(sets, x)[0].sin().sum()
        (first,) = torch.autograd.grad(total, sets["weight_hh_l0"], create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), [*sets.values()]))
    close(*found)
