"""Leaving torch as it was, after any error or Ctrl-C.

Ctrl-C can arrive between any two Python instructions, also inside the `__enter__` or `__exit__` of
one of torch's context managers. So no `with` statement can be relied on to undo its setting. Each
entry point notes the thread's settings instead, and puts them back after any exception.
"""

import sys
import traceback
from collections.abc import Callable
from functools import partial, wraps
from operator import call
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from hyperloss._torch import bypass
from hyperloss._torch.dynamo import uncompiled

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_ENTERED: list[Any] = []  # Freeing one of these would undo `_set_keys`.


def entry_point(fn: F) -> F:
    """As `uncompiled`, for a function that runs the engine. It restores torch if `fn` raises."""

    @uncompiled
    @wraps(fn)
    def entered(*args: Any, **kwargs: Any) -> Any:
        before = [*map(call, _SETTINGS)]
        try:
            return fn(*args, **kwargs)
        except BaseException as error:
            _finish_context_managers(error)
            for (read, write), value in zip(_SETTINGS.items(), before, strict=True):
                if write is _set_dispatch_modes or read() != value:
                    write(value)
            raise_hidden_interrupt(error)
            raise

    return entered  # type: ignore[return-value]


def raise_hidden_interrupt(error: BaseException) -> None:
    """Raise the Ctrl-C behind `error`, if there is one. Call this where `error` is caught.

    A context manager that was interrupted half-way can make the next one fail, with another error.
    """
    # Code further out may be handling an earlier interrupt, which is none of our business.
    outer = {frame for frame, _ in traceback.walk_stack(sys._getframe(1).f_back)}
    for earlier in _chain(error)[1:]:
        is_interrupt = isinstance(earlier, KeyboardInterrupt | SystemExit)
        if is_interrupt and earlier.__traceback__ and earlier.__traceback__.tb_frame not in outer:
            raise earlier from None


def _chain(error: BaseException | None) -> list[BaseException]:
    """`error`, the exception during which it was raised, and so on."""
    return [] if error is None else [error, *_chain(error.__context__)]


def _finish_context_managers(error: BaseException) -> None:
    """Free those that were interrupted. Kept by the traceback, they would undo a setting later."""
    for raised in _chain(error):
        for frame, _ in reversed([*traceback.walk_tb(raised.__traceback__)]):
            if frame.f_code.co_name in ("__enter__", "__exit__"):
                try:
                    frame.clear()
                except RuntimeError:  # It is still running, further out.
                    break


def _stack(length: Callable[[], int], item: Callable[[int], Any]) -> list[Any]:
    return [*map(item, range(length()))] if length() else []


def _set_function_modes(modes: list[Any]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def _set_dispatch_modes(modes: list[Any]) -> None:
    while _C._len_torch_dispatch_stack():
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)
    if not modes:  # torch also keeps flags in Python, which tell `torch.compile` to stay out.
        state = vars(_python_dispatch)
        state.update({name: False for name in state if name.startswith("_is_in_")})
        state["set_is_in_mode_without_ignore_compile_internals"](False)


def _keys() -> tuple[Any, Any]:
    """The dispatch keys that autocast, inference mode and `torch.func` turn on and off."""
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


def _set_keys(keys: tuple[Any, Any]) -> None:
    """torch sets them all only through a context manager, so that is entered and never left."""
    _ENTERED.append(_C._ForceDispatchKeyGuard(*keys))
    _ENTERED[-1].__enter__()


def _set_saved_tensors_hooks(hooks: Any) -> None:
    while _C._autograd._top_saved_tensors_default_hooks(True) not in (hooks, None):
        _C._autograd._pop_saved_tensors_default_hooks()


def _allow_saved_tensors_hooks(refusal: str | None) -> None:
    if refusal is None:
        _C._autograd._saved_tensors_hooks_enable()
    else:
        _C._autograd._saved_tensors_hooks_disable(refusal)


def _set_transform_depth(depth: int) -> None:
    """torch has a function for this, but in 2.11 that pops each transform twice."""
    while _C._functorch.get_dynamic_layer_stack_depth() > depth:
        kind = _C._functorch.peek_interpreter_stack().key().name.lower()
        getattr(_C._functorch, f"_{kind.replace('functionalize', 'func')}_decrement_nesting")()


def _set_dual_level(level: int) -> None:
    while forward_ad._current_level > level:
        forward_ad.exit_dual_level()


# How to read each setting, and how to write it. Modes come first, since they see other writes.
_SETTINGS: dict[Callable[[], Any], Callable[[Any], Any]] = {
    partial(_stack, _C._len_torch_function_stack, _C._get_function_stack_at): _set_function_modes,
    partial(_stack, _C._len_torch_dispatch_stack, _C._get_dispatch_stack_at): _set_dispatch_modes,
    _C._get_torch_function_state: _C._set_torch_function_state,
    _C._functorch.get_dynamic_layer_stack_depth: _set_transform_depth,
    partial(getattr, forward_ad, "_current_level"): _set_dual_level,
    _keys: _set_keys,
    _C.is_grad_enabled: _C._set_grad_enabled,
    _C._is_fwd_grad_enabled: _C._set_fwd_grad_enabled,
    _C._is_multithreading_enabled: _C._set_multithreading_enabled,
    _C._is_view_replay_enabled: _C._set_view_replay_enabled,
    _C.is_autocast_cache_enabled: _C.set_autocast_cache_enabled,
    _C._get_graph_executor_optimize: _C._set_graph_executor_optimize,
    partial(_C._autograd._top_saved_tensors_default_hooks, True): _set_saved_tensors_hooks,
    _C._autograd._saved_tensors_hooks_get_disabled_error_message: _allow_saved_tensors_hooks,
    partial(getattr, bypass.thread, "bypass"): partial(setattr, bypass.thread, "bypass"),
}
