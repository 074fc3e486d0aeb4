"""In-place operations that vmap supports only out of place, or only on a batched tensor."""

from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op, calling_frame

_NAMES = ("addcdiv", "addcmul", "clamp", "clip", "index_copy", "lerp", "scatter", "tril", "triu")
_OUT_OF_PLACE = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _NAMES}
_ACCUMULATING = {getattr(Tensor, f"{n}_"): getattr(Tensor, n) for n in ("add", "sub", "mul", "div")}
_ACCUMULATING |= {getattr(Tensor, f"__i{n}__"): getattr(Tensor, f"__{n}__") for n in ("and", "or")}
_BLANKS = ("zeros", "ones", "empty", "full")


@rule(*(getattr(torch, name + suffix) for name in _BLANKS for suffix in ("", "_like")))
@rule(*(getattr(Tensor, f"new_{name}") for name in _BLANKS), torch.eye, torch.clone, Tensor.clone)
def make(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """A new tensor is shared by the sets, unless the code is known to fill it with their values."""
    result = op(*args, **kwargs)
    if not mode.level or mode.varies(result) or not _torch.is_strided(_torch.physical(result)):
        return result
    if not mode.is_innermost() or "out" in kwargs or kwargs.get("requires_grad"):
        return result
    frame = calling_frame()
    line = f"<made at {frame.f_code.co_filename}:{frame.f_lineno}>"
    if line in mode.lender.private:
        return mode.lender.for_each_set(result)
    mode.lender.aliases.made(result, line)
    return result


@rule(*_OUT_OF_PLACE)
def write(mode: Mode, op: Op, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not _torch.is_batched(tensor):
        return op(tensor, *args, **kwargs)
    # The clone is for backward, which may need the values that are overwritten.
    return tensor.copy_(_OUT_OF_PLACE[op](tensor.clone(), *args, **kwargs))


@rule(*_ACCUMULATING)
def accumulate(mode: Mode, op: Op, tensor: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Handles `total += f(w)`, where `total` is still shared by all sets and `f(w)` is not."""
    becomes_per_set = isinstance(other, Tensor) and mode.varies(other) and not mode.varies(tensor)
    # Under `no_grad`, an in-place write keeps the autograd history that a new tensor would lack.
    if becomes_per_set and (torch.is_grad_enabled() or not _torch.requires_grad(tensor)):
        value = _ACCUMULATING[op](tensor, other, *args, **kwargs)
        if value.shape == tensor.shape and torch.can_cast(value.dtype, tensor.dtype):
            return mode.overwrite(tensor, value.to(tensor.dtype))
    return op(tensor, other, *args, **kwargs)


@rule(Tensor.fill_diagonal_)
def fill_diagonal(
    mode: Mode, op: Op, input: Tensor, fill_value: float, wrap: bool = False
) -> Tensor:
    """torch does this with `as_strided`, which cannot be recorded."""
    if input.ndim != 2 or wrap:
        return op(input, fill_value, wrap)
    input.diagonal().fill_(fill_value)
    return input


@rule(torch.select_scatter, Tensor.select_scatter)
def select_scatter(mode: Mode, op: Op, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """vmap's rule multiplies the gradient of `src` by the length of the axis."""
    if src.shape != input.select(dim, index).shape:
        raise RuntimeError("select_scatter expects `src` to have the shape of the slice.")
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


@rule(torch.index_fill, Tensor.index_fill, Tensor.index_fill_)
def index_fill(mode: Mode, op: Op, input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """vmap's rule lets a set's negative index, or its tensor as `value`, reach another set."""
    if index.ndim > 1 or (isinstance(value, Tensor) and value.ndim):
        return op(input, dim, index, value)  # Raises.
    size = torch.atleast_1d(input).shape[dim]
    places = torch.where(index < 0, index + size, index).reshape(-1)
    chosen = index.new_zeros(size, dtype=torch.bool).scatter(0, places, True)
    chosen = chosen.view([size if i == dim % input.ndim else 1 for i in range(input.ndim)])
    if isinstance(value, Tensor):
        filled = torch.where(chosen, value.to(input), input)
    else:
        filled = input.masked_fill(chosen, value)
    return mode.overwrite(input, filled) if op is Tensor.index_fill_ else filled
