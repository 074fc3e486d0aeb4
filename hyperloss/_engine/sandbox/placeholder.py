"""Placeholders for tensors that the engine avoids materialising."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.factors import Factors
from hyperloss._core.operations import METADATA


class Placeholder(Tensor):
    """A tensor with no data. Any operation that needs its values raises `signal()`.

    The call then restarts with the real tensor. So an optimisation only has to handle the
    operations that it supports, and cannot be silently wrong about the others.
    """

    signal: Callable[[], BaseException]
    held: Factors  # Of one set. A rule may compute with these instead.

    @staticmethod
    def __new__(cls: Any, held: Factors, signal: Callable[[], BaseException]) -> "Placeholder":
        self = _torch.hollow(cls, held.base.shape, held.base)
        self.signal, self.held = signal, held
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in METADATA:
            _signal([args, *(kwargs or {}).values()])
        with _torch.ignoring_subclasses():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _signal([args, *(kwargs or {}).values()])


def _signal(values: list[Any]) -> NoReturn:
    while not isinstance(value := values.pop(), Placeholder):
        values += value if isinstance(value, list | tuple) else ()
    raise value.signal()
