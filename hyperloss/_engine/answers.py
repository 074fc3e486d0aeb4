"""Letting the code pass over its first operations, whose result is already known."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hyperloss._engine.sandbox.placeholder import Placeholder

# The key of that result among a job's stacked tensors.
KNOWN = "<known>"


class Astray(BaseException):
    """The code ran other operations than were expected, or used a value that was passed over."""


class Step(NamedTuple):
    op: Any
    # What it gives: the known result; a value on the way there, of this shape; or None, to run it.
    gives: Literal["known"] | torch.Size | None


Opening = Sequence[Step]


class Answers:
    """One tile's way through an opening."""

    def __init__(self, opening: Opening, known: Tensor) -> None:
        self._known = known
        self._steps = deque(opening)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def next(self, op: Any) -> Tensor | None:
        expected, gives = self._steps.popleft()
        if op != expected:
            raise Astray
        if isinstance(gives, torch.Size):
            return Placeholder(gives, self._known, Astray)
        return None if gives is None else self._known
