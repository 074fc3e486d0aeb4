"""Shared by the tests and the doctests."""

import os
import zlib
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

import hyperloss
from tests.helpers import seed

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def usual_imports(doctest_namespace):
    doctest_namespace.update(torch=torch, nn=torch.nn, F=torch.nn.functional, hl=hyperloss)


def pytest_addoption(parser):
    parser.addoption("--device", help="where tests make their modules and tensors, such as cuda")
    parser.addoption("--all", action="store_true", help="run every test that is marked `sampled`")


def pytest_collection_modifyitems(config, items):
    """Of the tests that are marked `sampled`, keep a quarter, which is the same in every run."""
    if config.getoption("all"):
        return
    kept, left = [], []
    for item in items:
        leave = item.get_closest_marker("sampled") and zlib.crc32(item.nodeid.encode()) % 4
        leave = leave or item.get_closest_marker("slow")
        (left if leave else kept).append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = kept


@pytest.fixture(autouse=True)
def seeded_on_the_device(request):
    seed(0)
    # Doctests print their tensors, and with them any device but the CPU.
    stays = request.node.get_closest_marker("cpu_only") or isinstance(
        request.node, pytest.DoctestItem
    )
    device = None if stays else request.config.getoption("device")
    with torch.device(device) if device else nullcontext():
        yield
