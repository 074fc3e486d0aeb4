"""A record of the torch operations that one set runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Anything longer is of no use to the one reader, and would keep its activations alive.
_MOST_CALLS = 128


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Trace:
    def __init__(self) -> None:
        self.inputs: list[tuple[str, Tensor]] = []  # What the code was given, by label.
        self.calls: list[Call] = []
        self.result: Any = None
        self.complete = True  # Whether the calls tell the whole story.
        self._recording = torch.is_grad_enabled()

    def record(self, *call: Any) -> None:
        # Gradients are off inside `no_grad` and inside a custom `autograd.Function`.
        self.complete &= (
            len(self.calls) < _MOST_CALLS and torch.is_grad_enabled() == self._recording
        )
        if self.complete:
            self.calls.append(Call(*call))
