"""Compiling the C++ library at first use, into a per-user cache."""

import ctypes
import hashlib
import itertools
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from hyperloss._core.errors import BatchingWarning, warn
from hyperloss._engine.outcomes import Declined

SOURCES = Path(__file__).with_name("csrc")
# No fast-math: it would lose NaN, and change the floating-point mode of the whole process.
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-math-errno -fno-trapping-math -shared -fPIC"
_C_TYPES = {torch.float32: "float", torch.float64: "double"}
_NO_LIBRARY = "its library could not be built or loaded"
_misses = itertools.count()


class Library(NamedTuple):
    """The functions at the end of interpreter.cpp."""

    run_sets: Callable[[bytes], int]
    kernels: dict[str, int]
    lanes: int
    panel: int  # How many vectors wide the block of a product is.


@cache
def switched_off() -> str | None:
    if os.environ.get("HYPERLOSS_FUSED") == "0":
        return "HYPERLOSS_FUSED is 0"
    if sys.platform not in ("linux", "darwin"):
        return "it is built on Linux and macOS only"
    return None


@cache
def library(dtype: torch.dtype) -> Library | Declined:
    """The library whose arithmetic is in `dtype`. Building it takes about nine seconds."""
    try:
        return _found_or_built(dtype)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Declined(f"{_NO_LIBRARY}: {error}")


def warn_if_missing(reason: str | None) -> None:
    """Once a process, if `reason` says that a call was declined only for want of the library."""
    if reason and reason.startswith(_NO_LIBRARY) and next(_misses) == 0:
        warn(
            f"This call runs without the native executor, because {reason}. The results are the "
            "same, but may take several times as long. Install a C++ compiler with OpenMP, such "
            "as g++, or set HYPERLOSS_FUSED=0 to go without the executor and this warning.",
            BatchingWarning,
        )


def _loaded(path: Path) -> Library:
    handle = ctypes.CDLL(str(path))
    handle.run_sets.argtypes = [ctypes.c_char_p]
    handle.kernel_name.argtypes, handle.kernel_name.restype = [ctypes.c_int64], ctypes.c_char_p
    names = itertools.takewhile(bool, map(handle.kernel_name, itertools.count()))
    kernels = {name.decode(): number for number, name in enumerate(names)}
    return Library(handle.run_sets, kernels, handle.vector_lanes(), handle.panel_vectors())


def _platform_flags() -> list[str]:
    if sys.platform == "linux":
        return ["-march=native", "-fopenmp"]
    # For macOS, and never yet run there. A second OpenMP runtime would abort the process, so the
    # symbols come from torch's.
    return ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]


def _found_or_built(dtype: torch.dtype) -> Library:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    command = [*compiler, *_FLAGS.split(), *_platform_flags(), f"-DREAL={_C_TYPES[dtype]}"]
    sources = [source.read_bytes() for source in sorted(SOURCES.iterdir())]
    # A home folder may be shared by machines with different processors.
    processor = sorted(torch.cpu.get_capabilities().items())
    key = repr((sources, command, processor)).encode()

    # Loading a damaged library can kill the process, so a file's name vouches for its content.
    def name_for(path: Path) -> str:
        return f"native-{_digest(key)}-{_digest(key + path.read_bytes())}.so"

    for folder in _cache_folders():
        for path in folder.glob(f"native-{_digest(key)}-*.so"):
            # One that does not load may be from a machine with newer libraries, and stays for it.
            with suppress(OSError):
                if _is_protected(path) and path.name == name_for(path):
                    return _loaded(path)
        if os.access(folder, os.W_OK):
            break
    else:
        raise OSError("there is no folder for it that only you can write to; set XDG_CACHE_HOME")
    if shutil.which(compiler[0]) is None:
        raise OSError(f"there is no C++ compiler ({compiler[0]} was not found; set CXX)")

    # Processes that start together each build their own, and the renames are atomic. A child that
    # is forked meanwhile would delete a `TemporaryDirectory` when it exits.
    scratch = Path(tempfile.mkdtemp(dir=folder))
    try:
        if sys.stderr and sys.stderr.isatty():
            print("hyperloss is compiling its C++ library. This happens once.", file=sys.stderr)
        output = _compile(command, scratch)
        return _loaded(output.replace(folder / name_for(output)))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _compile(command: list[str], scratch: Path) -> Path:
    output, log = scratch / "native.so", scratch / "log"
    with log.open("wb") as file:  # A child that is forked meanwhile could hold a pipe open.
        arguments = [*command, str(SOURCES / "interpreter.cpp"), "-o", str(output)]
        if subprocess.call(arguments, stdout=file, stderr=file, timeout=600):
            message = log.read_text(errors="replace").strip()[:200]
            raise OSError(f"the compiler {command[0]} could not build it ({message})")
    output.chmod(0o755)  # Whatever the umask is.
    return output


def _cache_folders() -> Iterator[Path]:
    """The user's cache, and then a temporary folder. Each is left out unless it is protected."""
    with suppress(OSError, RuntimeError):  # There may be no home folder.
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        yield from _if_protected((cache_home / "hyperloss").resolve())
    with suppress(OSError):
        yield from _if_protected(Path(tempfile.gettempdir(), f"hyperloss-{os.geteuid()}"))


def _if_protected(folder: Path) -> list[Path]:
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    return [folder] if _is_protected(folder) else []


def _is_protected(path: Path) -> bool:
    """Whether only this user and root can change it. Whoever can, can run code in this process."""
    status = path.lstat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
