"""Operations whose result depends on strides, which vmap and the rules choose for speed.

`view` would raise where it works in a single model, so it may copy here. `Aliases` tracks each
reshape, in case the code goes on to write to one side of it.
"""

from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.values import called_by_library

_MAY_COPY: dict[Any, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_MAKE_CONTIGUOUS = (Tensor.contiguous, Tensor.ravel, torch.ravel)


@rule(*_MAY_COPY, *_MAY_COPY.values(), *_MAKE_CONTIGUOUS, Tensor.flatten)
@rule(torch.reshape, torch.flatten)
def reshape(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    reinterprets = "dtype" in kwargs or (args and isinstance(args[0], torch.dtype))
    if reinterprets or input.layout != torch.strided or not mode.varies(input):
        return op(input, *args, **kwargs)
    if "size" in kwargs:
        args = (kwargs.pop("size"),)
    result = _MAY_COPY.get(op, op)(input, *args, **kwargs)
    if mode.lender.precautions.exact_strides and mode.is_innermost():
        return result
    only_splits = {1, *accumulate(result.shape, mul)}.issuperset(accumulate(input.shape, mul))
    always_a_view = op in _MAY_COPY or (only_splits and op not in _MAKE_CONTIGUOUS)
    mode.lender.aliases.reshaped(input, result, always_a_view)
    return result


@rule(Tensor.stride, Tensor.is_contiguous, Tensor.dim_order, Tensor.storage_offset)
def read_strides(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Libraries ask only to choose between ways that give one result."""
    if mode.varies(input) and not called_by_library():
        mode.lender.require_exact_strides()
    return op(input, *args, **kwargs)


@rule(Tensor.as_strided, torch.as_strided, always=True)
def as_strided(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An offset counts from the start of the memory, so a set's parameter needs its own."""
    if mode.varies(input):
        mode.lender.require_exact_strides()
    has_offset = [*args[2:], kwargs.get("storage_offset")][0] is not None
    parameters = (_torch.memory_key(tensor) for tensor, _ in mode.stand_ins.pairs)
    if has_offset and _torch.memory_key(input) in parameters:
        mode.lender.require_own_memory(_torch.memory_key(input))
    return op(input, *args, **kwargs)
