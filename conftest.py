"""Shared by the tests and the doctests."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

import hyperloss
from hyperloss._engine.backends.cpu import build
from tests.helpers import seed

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Imports and traces make many small objects that last, and collecting after every 700 is wasted.
gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def usual_imports(doctest_namespace):
    doctest_namespace.update(torch=torch, nn=torch.nn, F=torch.nn.functional, hl=hyperloss)


def pytest_addoption(parser):
    parser.addoption("--device", help="where tests make their modules and tensors, such as cuda")
    parser.addoption("--all", action="store_true", help="also run the tests that are marked `slow`")


def pytest_ignore_collect(collection_path, config):
    """A file in which every test is slow is not imported, since that alone can take seconds."""
    if config.getoption("all") or not collection_path.match("test_*.py"):
        return None
    source = collection_path.read_text("utf-8")
    return bool(re.search(r"^pytestmark = .*\bmark\.slow\b", source, re.MULTILINE)) or None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Builds the two native libraries side by side. Otherwise each worker would build both."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(build.library, [torch.float32, torch.float64]))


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
