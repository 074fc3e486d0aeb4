"""Torch function modes and dispatch modes."""

from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode


def enter(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the body of a function in `torch.nn`, past its own check for function modes."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    return _unchecked(func)(*args, **kwargs)  # For torch 2.11.


@cache
def _unchecked(func: FunctionType) -> FunctionType:
    """A copy of `func`, with globals in which the check finds nothing."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    overrides = SimpleNamespace(**vars(torch.overrides) | checks)
    names = func.__globals__ | checks
    if func.__module__ == "torch.nn.init":  # It spells the check out in full.
        names["torch"] = SimpleNamespace(**vars(torch) | {"overrides": overrides})
    # The pooling functions choose between two others, which hold the check.
    held = [cell.cell_contents for cell in func.__closure__ or ()]
    cells = tuple(CellType(_unchecked(v) if isinstance(v, FunctionType) else v) for v in held)
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, cells)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def operators_are_watched() -> bool:
    """Whether any dispatch mode is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_recording() -> bool:
    """Whether this code runs inside `record`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def record(fn: Callable[..., Any], *args: Any) -> torch.fx.GraphModule:
    """Run `fn`, and return the operators that really ran, below autograd and vmap."""
    from torch.fx.experimental.proxy_tensor import make_fx  # It takes a second to import.

    return make_fx(fn)(*args)


class OperatorMode(TorchDispatchMode):
    """Base of modes that see the operators which really run, below autograd and vmap."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.
