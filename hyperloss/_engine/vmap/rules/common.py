"""What several families of rules need."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.mode import Mode

Op = Callable[..., Any]  # The torch operation that a rule replaces.


def functions_and_methods(names: str) -> list[Op]:
    """`torch.<name>` and `Tensor.<name>`, for each of the names that they have."""
    spaces = torch, Tensor
    return [getattr(s, name) for s in spaces for name in names.split() if hasattr(s, name)]


def calling_frame() -> FrameType:
    """The frame of the code which called the operation that a rule is handling."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hyperloss."):
        frame = frame.f_back
    return frame


def calling_module() -> str:
    return calling_frame().f_globals.get("__name__", "")


def require(mode: Mode, condition: Tensor, message: str) -> None:
    """The check that torch's operator would make. An accelerator makes it without a wait."""
    if mode.recording:
        _torch.ASSERT_WITH_MESSAGE(condition.all(), message)
        return
    with _torch.untransformed():
        _torch.ASSERT_WITH_MESSAGE(_torch.physical(condition).all(), message)
