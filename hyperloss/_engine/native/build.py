"""Compiling the kernel at first use, into a per-user cache."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("dense.cpp")
# No fast-math: it would lose NaN, and change the floating-point mode of the whole process.
FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


class Unavailable(Exception):
    """The kernel cannot run here. The message says why."""


@cache
def library() -> ctypes.CDLL | Unavailable:
    try:
        return ctypes.CDLL(str(_built()))
    except Unavailable as reason:
        return reason
    except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        return Unavailable(f"it could not be built or loaded ({error})")


def _built() -> Path:
    if os.environ.get("HYPERLOSS_FUSED") == "0":
        raise Unavailable("HYPERLOSS_FUSED is 0")
    if sys.platform != "linux":
        # Elsewhere, a second OpenMP runtime beside torch's can abort the process.
        raise Unavailable("it is built on Linux only")
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    # A home folder may be shared by machines with different processors.
    processor = sorted(torch.cpu.get_capabilities().items())
    key = hashlib.sha256(repr((SOURCE.read_bytes(), compiler, FLAGS, processor)).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hyperloss"
    path = folder / f"dense-{key.hexdigest()[:16]}.so"
    if path.exists():
        return path
    if shutil.which(compiler[0]) is None:
        raise Unavailable(f"there is no C++ compiler ({compiler[0]} was not found; set CXX)")

    folder.mkdir(parents=True, exist_ok=True)
    # Processes that start together each build their own, and the renames are atomic.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = os.path.join(scratch, path.name)
        command = [*compiler, *FLAGS, str(SOURCE), "-o", output]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if done.returncode:
            raise Unavailable(f"{compiler[0]} could not build it ({done.stderr.strip()[:200]})")
        os.replace(output, path)
    return path
