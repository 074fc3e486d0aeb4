"""Compiling the C++ library at first use, into a per-user cache."""

import ctypes
import hashlib
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from hyperloss._engine.outcomes import Declined

SOURCES = Path(__file__).with_name("csrc")
# No fast-math: it would lose NaN, and change the floating-point mode of the whole process.
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-math-errno -fno-trapping-math -shared -fPIC"
_C_TYPES = {torch.float32: "float", torch.float64: "double"}


class Library(NamedTuple):
    """The functions at the end of interpreter.cpp."""

    run_sets: Callable[[int], int]
    kernels: dict[str, int]
    lanes: int
    panel: int  # How many vectors wide the block of a product is.


@cache
def switched_off() -> Declined | None:
    if os.environ.get("HYPERLOSS_FUSED") == "0":
        return Declined("HYPERLOSS_FUSED is 0")
    if sys.platform not in ("linux", "darwin"):
        return Declined("it is built on Linux and macOS only")
    return None


@cache
def library(dtype: torch.dtype) -> Library | Declined:
    """The library whose arithmetic is in `dtype`."""
    try:
        path = _built(dtype)
        return path if isinstance(path, Declined) else _loaded(path)
    except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        return Declined(f"it could not be built or loaded ({error})")


def _loaded(path: Path) -> Library:
    handle = ctypes.CDLL(str(path))
    handle.run_sets.argtypes = [ctypes.c_void_p]
    handle.kernel_name.argtypes, handle.kernel_name.restype = [ctypes.c_int64], ctypes.c_char_p
    names = itertools.takewhile(bool, map(handle.kernel_name, itertools.count()))
    kernels = {name.decode(): number for number, name in enumerate(names)}
    return Library(handle.run_sets, kernels, handle.vector_lanes(), handle.panel_vectors())


def _platform_flags() -> list[str]:
    if sys.platform == "linux":
        return ["-march=native", "-fopenmp"]
    # A second OpenMP runtime would abort the process, so the symbols come from torch's.
    return ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]


def _built(dtype: torch.dtype) -> Path | Declined:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    command = [*compiler, *_FLAGS.split(), *_platform_flags(), f"-DREAL={_C_TYPES[dtype]}"]
    sources = [source.read_bytes() for source in sorted(SOURCES.iterdir())]
    # A home folder may be shared by machines with different processors.
    processor = sorted(torch.cpu.get_capabilities().items())
    key = repr((sources, command, processor)).encode()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hyperloss"

    def name_for(content: bytes) -> Path:
        return folder / f"native-{_digest(key)}-{_digest(key + content)}.so"

    # Loading a damaged library can kill the process, so a file's name vouches for its content.
    for path in folder.glob(f"native-{_digest(key)}-*.so"):
        if path == name_for(path.read_bytes()):
            return path
    if shutil.which(compiler[0]) is None:
        return Declined(f"there is no C++ compiler ({compiler[0]} was not found; set CXX)")

    folder.mkdir(parents=True, exist_ok=True)
    # Processes that start together each build their own, and the renames are atomic.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, "native.so")
        command += [str(SOURCES / "interpreter.cpp"), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if done.returncode:
            return Declined(f"{compiler[0]} could not build it ({done.stderr.strip()[:200]})")
        return output.replace(name_for(output.read_bytes()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
