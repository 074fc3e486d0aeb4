"""The package's own exceptions, and the helpers that word its messages."""

import difflib
import os
import sys
import warnings
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from types import FrameType

import torch

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH_DIR = os.path.dirname(torch.__file__) + os.sep


class BatchingError(RuntimeError):
    """`backend="vmap"` was asked to run code that only runs one set at a time."""


class BatchingWarning(UserWarning):
    """The results are right, but they cost more time or memory than was asked for."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the caller's line, however deep in the package the cause was found."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith((PACKAGE_DIR, TORCH_DIR)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(names: Iterable[object], most: int = 6) -> str:
    """The first few of `names`, quoted."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(name: object, known: Collection[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them if none is near."""
    near = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Expected one of {listing(known, 16)}."


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{argument} must be one of {listing(choices, len(choices))}, but got {value!r}."
        )


def check_count(argument: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be an int, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, but got {value}.")


def check_positive(argument: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, but got {value!r}.")
    if not 0 < float(value) < float("inf"):
        raise ValueError(f"{argument} must be finite and above 0, but got {value}.")
