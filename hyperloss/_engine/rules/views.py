"""Reshaping a tensor that the linear and convolution rules have laid out for speed.

A reshape that is a view in a single model may need a copy here. `view` would then raise, and the
other operations would silently stop aliasing their input, so `Aliases` tracks the copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.sandbox.mode import Mode, rule

_MAY_COPY: dict[Any, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}


@rule(*_MAY_COPY, *_MAY_COPY.values(), Tensor.flatten, Tensor.ravel, Tensor.contiguous)
@rule(torch.reshape, torch.flatten, torch.ravel)
def reshape(
    mode: Mode, op: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    reinterprets = "dtype" in kwargs or (args and isinstance(args[0], torch.dtype))
    if reinterprets or input.layout != torch.strided or not mode.varies(input):
        return op(input, *args, **kwargs)
    if "size" in kwargs:
        args = (kwargs.pop("size"),)
    result = _MAY_COPY.get(op, op)(input, *args, **kwargs)
    mode.guard.aliases.copied(input, result)
    return result
