"""The torch operations that compute with `Factors`, and so build no `[K, ...]` weight.

Each gets the operation's arguments, with `Factors` in place of every factored tensor. It returns
None if the result has no factored form.
"""

import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._core.factors import Factors, as_part, concatenated


class Operation(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    computes: bool  # Whether the result has new values, and does not just pick sets.
    is_view: bool  # Whether torch's own result would share the input's memory.

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:  # Another overload or option, which is left to torch.
            return None
        if not (self.computes or isinstance(args[0], Factors)):
            return None
        return self.function(*args, **kwargs)


TABLE: dict[Callable[..., Any], Operation] = {}


def _operation(names: str, computes: bool = True, is_view: bool = False) -> Callable[..., Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        entry = Operation(function, inspect.signature(function), computes, is_view)
        for name in names.split():
            found = (getattr(owner, name, None) for owner in (torch, Tensor))
            TABLE.update({operation: entry for operation in found if inspect.isroutine(operation)})
        return function

    return register


@_operation("to_dense")
def _to_dense(input: Factors, /) -> Tensor:
    dense = input.dense()
    return dense if input.parts() else dense.clone(memory_format=torch.contiguous_format)


@_operation("detach", computes=False, is_view=True)
def _detach(input: Factors, /) -> Factors:
    base = input.base.detach() if input.base.requires_grad else input.base
    return input.map(Tensor.detach)._replace(base=base)


@_operation("clone", computes=False)
def _clone(input: Factors, /) -> Factors:
    return input.map(Tensor.clone)


# Picking sets.


@_operation("__getitem__", computes=False, is_view=True)
def _index(input: Factors, index: Any, /) -> Factors | Tensor | None:
    if isinstance(index, Tensor):
        picks_sets = index.ndim == 1 or (index.ndim == 0 and index.dtype != torch.bool)
    else:
        is_list = type(index) is list and set(map(type, index)) in ({int}, {bool})
        picks_sets = is_list or type(index) in (int, slice)
    if not picks_sets:
        return None
    picked = input.map(lambda part: part[index])
    return picked if picked.left.ndim == 3 else picked.dense()


def _is_set_axis(input: Factors, dim: Any) -> bool:
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return type(dim) is int and dim in (0, -len(input.shape))


@_operation("index_select")
def _index_select(input: Factors, /, dim: int, index: Tensor) -> Factors | None:
    return input.map(lambda t: t.index_select(0, index)) if _is_set_axis(input, dim) else None


@_operation("repeat_interleave")
def _repeat_interleave(input: Factors, /, repeats: Any, dim: int) -> Factors | None:
    fits = _is_set_axis(input, dim)
    return input.map(lambda t: t.repeat_interleave(repeats, 0)) if fits else None


def _pieces(input: Factors, dim: int, pieces: Callable[[Tensor], Any]) -> list[Factors] | None:
    if not _is_set_axis(input, dim):
        return None
    places = torch.arange(len(input.left), device=input.left.device)
    return [input.map(lambda part, rows=rows: part[rows]) for rows in pieces(places)]  # type: ignore[misc]


@_operation("split", computes=False, is_view=True)
def _split(input: Factors, sizes: Any, /, dim: int = 0) -> list[Factors] | None:
    return _pieces(input, dim, lambda places: places.split(sizes))


@_operation("chunk", computes=False, is_view=True)
def _chunk(input: Factors, /, chunks: int, dim: int = 0) -> list[Factors] | None:
    return _pieces(input, dim, lambda places: places.chunk(chunks))


@_operation("cat concat concatenate")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Factors | None:
    like = next(each for each in tensors if isinstance(each, Factors))
    forms = [_as_factors(each, like) for each in tensors if len(each.shape) == len(like.shape)]
    found = [form for form in forms if form is not None]
    return concatenated(found) if _is_set_axis(like, dim) and len(found) == len(tensors) else None


# Arithmetic.


def _keeps_dtype(like: Factors, other: Any) -> bool:
    if not isinstance(other, Tensor):
        return isinstance(other, Real) and like.base.is_floating_point()
    same_dtype = torch.result_type(like.base[None], other) == like.base.dtype
    return same_dtype and other.layout == torch.strided and other.device == like.base.device


def _as_factors(value: Any, like: Factors) -> Factors | None:
    """A value whose sets have the shape of those of `like`, if they are factored or all equal."""
    base = like.base
    if isinstance(value, Factors):
        kinds = [(b.shape, b.dtype, b.device) for b in (value.base, base)]
        return value if kinds[0] == kinds[1] else None
    if not _keeps_dtype(like, value):
        return None
    value, count = torch.as_tensor(value, dtype=base.dtype, device=base.device), 1
    if value.ndim > base.ndim:
        count = len(value)
        if count != 1 and (not count or value.stride(0) or value.requires_grad):
            return None
        value = value[0]
    if not _broadcasts(value.shape, base.shape):
        return None
    return Factors.of(value if value.shape == base.shape else value.expand_as(base), [count])


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, whole) for size, whole in pairs)


def for_sets(input: Factors, count: int) -> Factors:
    """One set stands for all, as in broadcasting."""
    return input if len(input.left) == count else input.map(lambda t: t.expand(count, *t.shape[1:]))


def _sum(a: Any, b: Any, alpha: Any) -> Factors | None:
    like = a if isinstance(a, Factors) else b
    first, second = _as_factors(a, like), _as_factors(b, like)
    if first is None or second is None or not isinstance(alpha, Real):
        return None
    counts = {len(first.left), len(second.left)} - {1}
    if len(counts) > 1:
        return None
    count = counts.pop() if counts else 1
    return for_sets(first, count).plus(for_sets(second, count).times(float(alpha)))


@_operation("add __add__ __radd__")
def _add(input: Any, other: Any, /, *, alpha: Any = 1) -> Factors | None:
    return _sum(input, other, alpha)


@_operation("sub subtract __sub__")
def _subtract(input: Any, other: Any, /, *, alpha: Any = 1) -> Factors | None:
    return _sum(input, other, -alpha)


@_operation("__rsub__")
def _subtract_from(input: Factors, other: Any, /) -> Factors | None:
    return _sum(other, input, -1)


@_operation("neg negative __neg__")
def _negate(input: Factors, /) -> Factors | None:
    return _multiply(input, -1)


@_operation("mul multiply __mul__ __rmul__")
def _multiply(input: Any, other: Any, /) -> Factors | None:
    input, other = (input, other) if isinstance(input, Factors) else (other, input)
    if not _keeps_dtype(input, other):
        return None
    if not isinstance(other, Tensor):
        return input.times(float(other))
    if other.ndim > len(input.shape):
        return None
    other = other[(None,) * (len(input.shape) - other.ndim)]
    count = len(other) if len(input.left) == 1 else len(input.left)
    if not _broadcasts(other.shape, (count, *input.base.shape)):
        return None
    return for_sets(input, count).gated(other.expand(count, *other.shape[1:]))


@_operation("div divide true_divide __truediv__")
def _divide(input: Any, other: Any, /) -> Factors | None:
    if not (isinstance(input, Factors) and _keeps_dtype(input, other)):
        return None
    if isinstance(other, Tensor):
        return _multiply(input, 1 / other.to(input.base.dtype))
    return _multiply(input, 1 / other) if other else None


@_operation("sum")
def _total(input: Factors, /, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not _is_set_axis(input, dim):
        return None
    return input.total()[None] if keepdim else input.total()


@_operation("mean")
def _mean(input: Factors, /, dim: Any, keepdim: bool = False) -> Tensor | None:
    total = _total(input, dim, keepdim)
    return None if total is None else total / len(input.left)


def _conversion(method: Callable[..., Tensor]) -> Callable[..., Factors | None]:
    def convert(input: Any, /, *args: Any, **kwargs: Any) -> Factors | None:
        if not isinstance(input, Factors) or "memory_format" in kwargs:
            return None
        args = tuple(value.base if isinstance(value, Factors) else value for value in args)
        base = method(input.base, *args, **kwargs)
        if not base.is_floating_point():
            return None
        if base is input.base:
            return input
        return input.map(lambda part: as_part(part, base))._replace(base=base)

    return convert


for _name in ("to", "float", "double", "half", "bfloat16", "cpu", "cuda"):
    _operation(_name)(_conversion(getattr(Tensor, _name)))
