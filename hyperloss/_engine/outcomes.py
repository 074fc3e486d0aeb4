"""How an attempt at a call can end, other than with an error of the user's."""

from typing import Any, NamedTuple

from torch import Tensor

# A call's result, and the new `[K, ...]` values of the buffers that it writes.
Outcome = tuple[Any, dict[str, Tensor]]


class Declined(NamedTuple):
    """An executor's answer when it cannot run a call. The reason completes "because ..."."""

    reason: str


class Unsupported(BaseException):
    """Stops a recording or a lowering half-way. It becomes a `Declined` with the same reason.

    It may pass through the user's code, whose `except Exception` must not catch it.
    """


class Replan(BaseException):
    """Running a call showed that its plan was wrong. The planner revises it, and starts again.

    Args:
        changes: New values for fields of the tile plan. With none, the recorded graph is at fault.
    """

    def __init__(self, **changes: Any) -> None:
        self.changes = changes
