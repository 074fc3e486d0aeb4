"""Refusing sizes that no run could finish with, before they fill the memory."""

from typing import Any

import torch

from hyperloss._core.errors import check_count, check_positive
from hyperloss._core.sizes import format_bytes
from hyperloss._engine import memory

MOST = 100_000  # Of rounds, steps, candidates and the like. No default is above 240.


def check_size(argument: str, value: Any, least: int) -> None:
    check_count(argument, value, least)
    _check_most(argument, value)


def check_effort(effort: float) -> None:
    check_positive("effort", effort)
    _check_most("effort", effort)


def _check_most(argument: str, value: float) -> None:
    if value > MOST:
        raise ValueError(f"{argument} must be at most {MOST:,}, but got {value:,}.")


def check_memory(what: str, size: int, device: torch.device) -> None:
    if not memory.can_hold(device, size):
        raise ValueError(
            f"{what} would take at least {format_bytes(size)}, which is more memory than the "
            f"{device.type} device has. Ask for fewer."
        )
