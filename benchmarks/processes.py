"""The processes that measure. This module must not import hyperloss before `_prepare` has run."""

import gc
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def start(has_native: bool = True, checkout: Path | None = None) -> ProcessPoolExecutor:
    """A new process, with nothing in its caches. It uses the package in `checkout`, if given."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _prepare, (has_native, checkout))


def _prepare(has_native: bool, checkout: Path | None) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    warnings.filterwarnings("ignore", "There is a performance drop")  # From hand-written vmap.
    warnings.filterwarnings("ignore", ".*cannot be batched")  # The row names the executor.
    if not has_native:
        os.environ["HYPERLOSS_FUSED"] = "0"
    if checkout:
        sys.path.insert(0, str(checkout))

    import hyperloss

    if checkout and Path(hyperloss.__file__).parents[1] != checkout:
        raise ImportError(f"hyperloss came from {hyperloss.__file__}, and not from {checkout}.")
    gc.freeze()  # The collection before each turn would otherwise walk all of torch.
