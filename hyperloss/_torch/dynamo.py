"""Keeping `torch.compile` out of the package's own Python."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(fn: F) -> F:
    """As `torch.compiler.disable`, which would import the compiler for every user.

    A compiled function breaks its graph at a call of `fn`, and nothing below that call is compiled.
    Otherwise Dynamo would compile the engine's helpers, and again for each new argument.
    """
    set_code_exec_strategy(fn.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    vars(fn)["_torchdynamo_disable"] = True
    return fn
