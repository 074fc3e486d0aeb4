"""Keeping a forked process, such as a DataLoader's worker, from hanging.

Only the thread that forks lives on in the child. So the child must never wait for one of the
parent's other threads: neither for OpenMP's workers, nor for the holder of a lock.
"""

import ctypes
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_PAUSE_SOFT = 1  # OpenMP's `omp_pause_soft`, which keeps settings such as the number of threads.

_IMPORT_SECONDS = 30  # How long a fork may wait for an import.


def fork_safe_lock() -> AbstractContextManager[Any]:
    """A lock that a fork waits for, so that the child finds it free. It is never freed itself."""
    lock = threading.RLock()
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


class cached_property(functools.cached_property[T]):
    """Without the lock that Python 3.11 shares among all instances, and that 3.12 has removed."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        vars(self)["lock"] = nullcontext()


def _wait_for_imports() -> None:
    """torch imports parts of itself, and SymPy, during a first call. Each import holds a lock."""
    deadline = time.monotonic() + _IMPORT_SECONDS
    while _another_thread_is_importing() and time.monotonic() < deadline:
        time.sleep(0.01)


def _another_thread_is_importing() -> bool:
    locks = getattr(vars(importlib).get("_bootstrap"), "_module_locks", {}).copy()
    return any(
        getattr(lock(), "owner", None) not in (None, threading.get_ident())
        for name, lock in locks.items()
        if name.partition(".")[0] in ("torch", "sympy")
    )


def _stop_openmp_workers_at_fork() -> None:
    """GNU OpenMP would wait for the parent's workers in the child's first parallel operator.

    A model that is too small for torch to start those workers does start them at K sets. Once they
    are stopped, the parent and the child each start their own when they next need them.
    """
    loaded = ctypes.CDLL(None)
    if hasattr(loaded, "omp_pause_resource_all"):
        os.register_at_fork(before=functools.partial(loaded.omp_pause_resource_all, _PAUSE_SOFT))
    elif hasattr(loaded, "GOMP_parallel"):  # Too old to stop them, so the child must do without.
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))


if sys.platform == "linux":
    os.register_at_fork(before=_wait_for_imports)  # The first to be registered runs last.
    _stop_openmp_workers_at_fork()
