"""How an attempt at a call can end, other than with an error of the user's."""

from typing import Any, NamedTuple

from torch import Tensor

from hyperloss import _torch


class Outcome(NamedTuple):
    result: Any
    buffers: dict[str, Tensor]  # The new `[K, ...]` values of those that the call writes.


class Declined(NamedTuple):
    """Why a call cannot be recorded or built. The reason completes "because ..."."""

    reason: str
    is_too_long: bool = False  # Whether it is only that recording would take a long time.


class Unsupported(BaseException):
    """Stops a recording, a lowering or the making of guards. Its text completes "because ...".

    It may pass through the user's code, whose `except Exception` must not catch it.

    Args:
        text: The cause, and perhaps a second sentence with the remedy.
        subject: The operator or dtype that it is about.
    """

    def __init__(self, text: str | None, subject: Any = None) -> None:
        super().__init__(text)
        self.subject = subject

    def at(self, line: str | None) -> str:
        """The text, with the user's line after the cause."""
        cause, stop, remedy = str(self).partition(". ")
        return f"{cause}, at {line}{stop}{remedy}" if line else str(self)


def no_kernel(op: Any, condition: str = "") -> Unsupported:
    remedy = "Write that with other operators, or apply it to the result of the call"
    return Unsupported(f"it has no kernel for {op}{condition}. {remedy}", op)


def unsupported(error: Exception) -> Unsupported:
    """Decline after an error in a build. If the error is the user's, the general path raises it."""
    _torch.raise_hidden_interrupt(error)
    return Unsupported(f"torch could not trace or build it ({' '.join(str(error).split())[:200]})")


class CannotSplit(ValueError):
    """The sets must run in turn, but the call has only some of them."""


class KernelFailed(BaseException):
    """A kernel met values that it cannot handle. The general path will run the call instead."""


class Replan(BaseException):
    """Running a call showed that its tile plan was wrong. The planner revises it, and starts again.

    Args:
        changes: New values for fields of the tile plan.
    """

    def __init__(self, **changes: Any) -> None:
        self.changes = changes
