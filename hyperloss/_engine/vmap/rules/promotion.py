"""Operations between tensors of different dtypes, of which one has no axes.

torch lets the tensors that have axes choose the dtype. Under vmap, a set's scalar has an axis too,
and the batching rules of these operations do not make up for that.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.numerics import is_continuous
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op, functions_and_methods

_IN_COMMON_DTYPE = functions_and_methods(
    "eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ not_equal less less_equal greater "
    "greater_equal where lerp addcmul addcdiv"
)
_IN_FLOATS = functions_and_methods("div divide true_divide __truediv__ atan2 arctan2 xlogy")


@rule(*_IN_COMMON_DTYPE, *_IN_FLOATS)
def promote(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Any:
    tensors = [
        t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and t.dtype != torch.bool
    ]
    dtypes = {tensor.dtype for tensor in tensors if tensor.ndim}
    if not dtypes or "out" in kwargs or all(t.ndim or t.dtype in dtypes for t in tensors):
        return op(*args, **kwargs)
    dtype = reduce(torch.promote_types, dtypes)
    if op in _IN_FLOATS:  # Here vmap goes wrong only where integers give a float.
        if kwargs.get("rounding_mode") or any(map(is_continuous, tensors)):
            return op(*args, **kwargs)
        dtype = torch.get_default_dtype()

    def cast(value: Any) -> Any:
        is_scalar = isinstance(value, Tensor) and not value.ndim and value.dtype != torch.bool
        return value.to(dtype) if is_scalar and torch.can_cast(value.dtype, dtype) else value

    return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


@rule(*functions_and_methods("clamp clip"))
def clamp(
    mode: Mode, op: Op, input: Tensor, min: Any = None, max: Any = None, **out: Any
) -> Tensor:
    """Between two tensors, torch's backward also raises if only they differ between sets."""
    if isinstance(min, Tensor) and isinstance(max, Tensor) and not mode.varies(input):
        for bound in filter(mode.varies, (min, max)):
            input = input + bound.new_zeros((), dtype=input.dtype)
    return promote(mode, op, input, min, max, **out)
