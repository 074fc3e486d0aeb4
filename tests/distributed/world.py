"""Real processes in a Gloo group on loopback, which run whatever function a test hands them."""

import multiprocessing
import os
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hyperloss as hl

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class World:
    def __init__(self, size, folder, timeout=120):
        # The server imports torch once for all the ranks of all the worlds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "tests.helpers", "torch._dynamo"])
        self.pools = [ProcessPoolExecutor(1, context) for _ in range(size)]
        store = (folder / "store").as_uri()
        joins = [p.submit(_join, store, r, size, timeout) for r, p in enumerate(self.pools)]
        for join in joins:
            join.result(120)

    def start(self, fn, *args):
        return [pool.submit(_seeded, fn, *args) for pool in self.pools]

    def run(self, fn, *args):
        """What `fn(*args)` returns on each rank."""
        return [future.result(180) for future in self.start(fn, *args)]

    def errors(self, fn, *args):
        """What it raises on each rank."""
        return [future.exception(180) for future in self.start(fn, *args)]

    def close(self):
        for pool in self.pools:
            for process in list((pool._processes or {}).values()):
                process.kill()
            pool.shutdown()


def _join(store, rank, size, timeout):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("error", hl.BatchingWarning)
    dist.init_process_group("gloo", store, timedelta(seconds=timeout), size, rank)


def _seeded(fn, *args):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return fn(*args)


def slow(*values):
    """A case that runs only with `--all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def with_ctrl_c_at_each_transfer(action, ranks):
    """Run `action` as it is, and then with a real SIGINT on `ranks` after each transfer in turn.

    It yields how each of the later runs has ended on this rank.
    """
    all_gather = dist.all_gather
    with mock.patch.object(dist, "all_gather", wraps=all_gather) as counted:
        action()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for when in range(1, counted.call_count + 1):

        def interrupting(*args, when=when, **options):
            all_gather(*args, **options)
            if dist.all_gather.call_count == when and dist.get_rank() in ranks:
                signal.raise_signal(signal.SIGINT)

        try:
            with mock.patch.object(dist, "all_gather", wraps=interrupting):
                action()
            outcome = "finished"
        except (KeyboardInterrupt, RuntimeError) as error:
            outcome = f"{type(error).__name__}: {error}"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        yield outcome
