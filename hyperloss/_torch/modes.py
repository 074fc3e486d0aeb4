"""Torch function modes and dispatch modes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hyperloss._torch.autograd import saving_unseen
from hyperloss._torch.functorch import below_transforms

_grad_enabled, _autocast_enabled = torch.is_grad_enabled, torch._C._is_any_autocast_enabled
_level = torch._C._functorch.maybe_current_level
_dispatch_modes = torch._C._len_torch_dispatch_stack
# Context managers such as `no_grad` call these, and torch function modes see those calls.
SETTERS = (
    torch._C._set_grad_enabled,
    torch._C._set_multithreading_enabled,
    torch._C._set_view_replay_enabled,
)


def enter(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the body of a function in `torch.nn`, past its own check for function modes."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    return _unchecked(func)(*args, **kwargs)  # For torch 2.11.


class _Globals(dict[str, Any]):
    """Has a few names of its own, and looks up the rest where a program may replace them."""

    original: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.original[name]


@cache
def _unchecked(func: FunctionType) -> FunctionType:
    """A copy of `func`, with globals in which the check finds nothing."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    overrides = SimpleNamespace(**vars(torch.overrides) | checks)
    names = _Globals(checks, __name__=func.__globals__["__name__"])
    names.original = func.__globals__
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
    return _dispatch_modes() > 0


def functions_are_watched() -> bool:
    """Whether any torch function mode is active, other than that of a default device."""
    return torch._C._len_torch_function_stack() > (default_device() is not None)


def default_device() -> torch.device | None:
    """The one that `torch.device` or `set_default_device` has set, whose mode is the lowest."""
    if not torch._C._len_torch_function_stack():
        return None
    lowest = torch._C._get_function_stack_at(0)
    return lowest.device if type(lowest) is DeviceContext else None


def ignoring_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def ambient_state() -> Hashable:
    """What decides the result of a torch call, apart from its arguments."""
    if _grad_enabled() and not (_autocast_enabled() or (_dispatch_modes() and _foreign_mode())):
        return _level()
    kinds = ("cpu", "cuda") if _autocast_enabled() else ()
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]
    # Forward-mode autograd is off inside a custom `autograd.Function`.
    return _level(), _grad_enabled(), torch._C._is_fwd_grad_enabled(), _foreign_mode(), *casts


def _foreign_mode() -> bool:
    count = _dispatch_modes()
    return count > 0 and not isinstance(torch._C._get_dispatch_stack_at(count - 1), OperatorMode)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Run operators as they are, whatever modes, hooks and transforms the caller has turned on."""
    grad_enabled = torch.is_grad_enabled()
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        below_transforms(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        torch._C._DisableAutocast(),
        torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else nullcontext(),
        saving_unseen(),
    ):
        yield


def call_below_autograd(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` with no autograd, autocast or function mode, and no tracking of views.

    These context managers are written in C++, so Ctrl-C cannot land inside them.
    """
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
    ):
        return fn(*args)


def to_fx(fn: Callable[..., Any], examples: Sequence[Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx  # It takes a second to import.

    return make_fx(lambda *inputs: fn(*inputs))(*examples)


class OperatorMode(TorchDispatchMode):
    """Base of modes that see the operators which really run, below autograd and vmap."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.
