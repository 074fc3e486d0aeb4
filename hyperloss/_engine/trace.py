"""A record of the torch operations that one set runs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._engine.sandbox.draws import Request
from hyperloss._torch.autocast import autocast_dtype


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    # Gradients are off inside `no_grad`, and inside a custom `autograd.Function`.
    recording: bool
    autocast: torch.dtype | None


class Trace:
    """Holds the first `most` calls, and so keeps their activations alive."""

    def __init__(self, device: torch.device, most: float = math.inf) -> None:
        self.inputs: list[tuple[str, Tensor]] = []  # What the code was given, by label.
        self.calls: list[Call] = []
        self.result: Any = None
        self.draws: list[Request | None] = []
        self.complete = True  # Whether no call was left out.
        self._device, self._most = device, most

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.complete = len(self.calls) < self._most
        if self.complete:
            state = torch.is_grad_enabled(), autocast_dtype(self._device)
            self.calls.append(Call(op, args, kwargs, result, *state))
