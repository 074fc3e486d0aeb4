"""Operators that move values: views, concatenation, gathers and scatters."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, Operand, pointwise
from hyperloss._engine.ir.operators.table import (
    Checked,
    Dims,
    operator,
    overload,
    positions,
    squeezed,
    where,
    wrapped,
)

operator("alias detach clone lift_fresh_copy _to_copy prims::convert_element_type")(
    lambda x, *args, **options: x
)
operator("copy fill.Tensor")(lambda x, source, non_blocking=False: ex.full(x.shape, source))
operator("permute")(lambda x, dims: ex.axes(x, [dim % len(dims) for dim in dims]))
operator("t")(lambda x: ex.axes(x, range(len(x.shape))[::-1]))


@operator("transpose.int")
def _transpose(x: Expression, first: int, second: int) -> Expression:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return ex.axes(x, order)


@operator("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Expression, dims: Dims = None) -> Expression:
    return x if dims == [] else squeezed(x, wrapped(x, dims))


@operator("unsqueeze")
def _unsqueeze(x: Expression, dim: int) -> Expression:
    dim %= len(x.shape) + 1
    return ex.axes(x, [*range(dim), None, *range(dim, len(x.shape))])


@operator("expand")
def _expand(x: Expression, sizes: list[int], implicit: bool = False) -> Expression:
    shape = [x.shape[i - len(sizes)] if size < 0 else size for i, size in enumerate(sizes)]
    return ex.full(shape, x)


@operator("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Expression, shape: list[int], dims: list[int]) -> Expression:
    return ex.axes(x, [dims.index(i) if i in dims else None for i in range(len(shape))], shape)


@operator("reshape view _unsafe_view")
def _reshape(x: Expression, shape: list[int]) -> Expression:
    return ex.reshape(x, [x.size // -math.prod(shape) if size < 0 else size for size in shape])


@operator("slice.Tensor")
def _slice(
    x: Expression, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Expression:
    kept = range(x.shape[dim])[start:end:step]
    return ex.narrow(x, dim % len(x.shape), kept.start, len(kept), step)


@operator("select.int")
def _select(x: Expression, dim: int, index: int) -> Expression:
    return _squeeze(_slice(x, dim, index, index + 1 or None), dim)


@operator("split_with_sizes unsafe_split_with_sizes")
def _split_with_sizes(x: Expression, sizes: list[int], dim: int = 0) -> list[Expression]:
    return [
        _slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


@operator("split.Tensor unsafe_split.Tensor")
def _split(x: Expression, size: int, dim: int = 0) -> list[Expression]:
    return [_slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]


operator("unbind.int")(lambda x, dim=0: [_select(x, dim, i) for i in range(x.shape[dim])])


@operator("cat")
def _cat(parts: list[Expression], dim: int = 0) -> Expression:
    parts = [part for part in parts if part.size]
    return ex.cat(parts, dim % len(parts[0].shape))


operator("stack")(lambda parts, dim=0: _cat([_unsqueeze(part, dim) for part in parts], dim))


@operator("slice_scatter")
def _slice_scatter(
    x: Expression,
    source: Expression,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Expression:
    kept, dim = range(x.shape[dim])[start:end:step], dim % len(x.shape)
    if step == 1:
        before, after = _slice(x, dim, 0, kept.start), _slice(x, dim, kept.start + len(kept))
        return _cat([before, source, after], dim)
    return _put("scatter", x, dim, ex.constant(kept, (len(kept),)), source)


@operator("select_scatter")
def _select_scatter(x: Expression, source: Expression, dim: int, index: int) -> Expression:
    return _slice_scatter(x, _unsqueeze(source, dim), dim, index, index + 1 or None)


operator("slice_backward")(
    lambda grad, shape, *args: _slice_scatter(ex.full(shape, 0), grad, *args)
)
operator("select_backward")(
    lambda grad, shape, *args: _select_scatter(ex.full(shape, 0), grad, *args)
)


@operator("constant_pad_nd")
def _pad(x: Expression, amounts: list[int], value: float = 0) -> Expression:
    for i, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = len(x.shape) - 1 - i
        left, right = (
            ex.full(ex.resized(x.shape, axis, max(n, 0)), value) for n in (before, after)
        )
        x = _cat([left, x, right], axis)
        x = _slice(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


@operator("diagonal")
def _diagonal(x: Expression, offset: int = 0, first: int = 0, second: int = 1) -> Expression:
    pair = wrapped(x, [first, second])
    x = ex.axes(x, [i for i in range(len(x.shape)) if i not in pair] + pair)
    *others, rows, columns = x.shape
    length = min(rows + min(offset, 0), columns - max(offset, 0))
    start = offset if offset > 0 else -offset * columns
    flat = ex.reshape(x, [*others, rows * columns])
    return ex.narrow(flat, len(others), start, length, columns + 1)


@operator("diagonal_scatter")
def _diagonal_scatter(
    x: Expression, source: Expression, offset: int = 0, first: int = 0, second: int = 1
) -> Expression:
    first, second = wrapped(x, [first, second])
    before = max(-offset, 0)
    by_row = _pad(source, [before, x.shape[first] - before - source.shape[-1]])
    others = iter(range(len(x.shape)))
    order = [
        len(x.shape) - 2 if i == first else None if i == second else next(others)
        for i in range(len(x.shape))
    ]
    on_diagonal = pointwise("eq", positions(x.shape, second), positions(x.shape, first) + offset)
    return where(on_diagonal, ex.axes(by_row, order), x)


operator("diagonal_backward")(
    lambda grad, shape, *args: _diagonal_scatter(ex.full(shape, 0), grad, *args)
)
operator("trace")(lambda x: ex.reduce_all("sum", _diagonal(x)))


def _rearranged(name: str, x: Expression, *args: Any) -> Expression:
    """An operator that only moves values. Running it on their positions shows where they go."""
    numbered = torch.arange(x.size, dtype=torch.float64, device="cpu").view(x.shape)
    moved = overload(name)(numbered, *args)
    index = ex.constant(moved.flatten().tolist(), (moved.numel(),))
    return ex.reshape(ex.gather(ex.reshape(x, [x.size]), index, 0), moved.shape)


for _name in ("flip", "repeat", "unfold"):
    operator(_name)(partial(_rearranged, _name))


@operator("gather")
def _gather(x: Expression, dim: int, index: Expression, sparse_grad: bool = False) -> Expression:
    if sparse_grad or not (x.shape and index.shape):
        raise NotImplementedError
    dim %= len(x.shape)
    return ex.gather(_cropped(x, ex.resized(index.shape, dim, x.shape[dim])), index, dim)


def _scatter(
    kernel: str, x: Expression, dim: int, index: Expression, source: Operand
) -> Expression:
    if not x.shape or ex.resized(index.shape, dim % len(x.shape), x.shape[dim]) != x.shape:
        raise NotImplementedError
    if isinstance(source, Expression):
        source = _cropped(source, index.shape)
    return ex.scatter(kernel, x, index, ex.full(index.shape, source), dim % len(x.shape))


operator("scatter.src scatter.value")(partial(_scatter, "scatter"))
operator("scatter_add")(partial(_scatter, "scatter_add"))


@operator("scatter_reduce.two")
def _scatter_reduce(
    x: Expression,
    dim: int,
    index: Expression,
    source: Expression,
    reduce: str,
    include_self: bool = True,
) -> Expression:
    if reduce == "prod":
        raise NotImplementedError
    if reduce == "amin":
        return -_scatter_reduce(-x, dim, index, -source, "amax", include_self)
    kernel, nothing = ("scatter_max", -math.inf) if reduce == "amax" else ("scatter_add", 0)
    counts = _scatter("scatter_add", ex.full(x.shape, 0), dim, index, 1) + include_self
    result = _scatter(kernel, x if include_self else ex.full(x.shape, nothing), dim, index, source)
    result = result / counts if reduce == "mean" else result
    return result if include_self else where(counts, result, x)


@operator("sort sort.stable")
def _sort(
    x: Expression, dim: int = -1, descending: bool = False, stable: bool = True
) -> list[Expression]:
    return _top(x, x.shape[dim] if x.shape else 1, dim, descending, kernel="sort")


@operator("topk")
def _top(
    x: Expression,
    count: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    kernel: str = "top",
) -> list[Expression]:
    if not x.shape:
        raise NotImplementedError
    order = ex.ranking(kernel + " descending" * largest, x, dim % len(x.shape), count, sorted)
    return [_gather(x, dim, order), order]


def _cropped(x: Expression, shape: ex.Shape) -> Expression:
    for axis, size in enumerate(shape):
        x = ex.narrow(x, axis, 0, size)
    return x


def _along(x: Expression, dim: int, index: Expression) -> Expression:
    """A list of indices into one axis, repeated over the other axes of `x`."""
    if not x.shape:
        raise NotImplementedError
    dim %= len(x.shape)
    sources = [0 if i == dim else None for i in range(len(x.shape))]
    return ex.axes(ex.reshape(index, [index.size]), sources, ex.resized(x.shape, dim, index.size))


@operator("index_select")
def _take(x: Expression, dim: int, index: Expression) -> Expression:
    return _gather(x, dim, _along(x, dim, index))


def _put(
    kernel: str, x: Expression, dim: int, index: Expression, source: Expression, alpha: float = 1
) -> Expression:
    index = _along(x, dim, index)
    return _scatter(kernel, x, dim, index, ex.reshape(source, index.shape) * alpha)


operator("index_add")(partial(_put, "scatter_add"))
operator("index_copy")(partial(_put, "scatter"))


@operator("embedding")
def _embedding(
    weight: Expression,
    index: Expression,
    padding: int = -1,
    scaled: bool = False,
    sparse: bool = False,
) -> Expression:
    if scaled or sparse:
        raise NotImplementedError
    return ex.reshape(_take(weight, 0, index), [*index.shape, *weight.shape[1:]])


@operator("embedding_dense_backward")
def _embedding_backward(
    grad: Expression, index: Expression, count: int, padding: int, scaled: bool
) -> Expression:
    if scaled:
        raise NotImplementedError
    if padding >= 0:
        grad = where(_unsqueeze(pointwise("eq", index, padding), -1), 0, grad)
    return _put("scatter_add", ex.full([count, grad.shape[-1]], 0), 0, index, grad)


class _Indexing:
    """`x[indices]` as a lookup in `table`, whose axis `axis` is all the indexed ones together."""

    def __init__(self, x: Expression, indices: Sequence[Expression | None]) -> None:
        given = {i: index for i, index in enumerate(indices) if index is not None}
        others = [i for i in range(len(x.shape)) if i not in given]
        # As in NumPy, the new axes stay in place if the indexed ones are neighbours.
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.index, self.valid = ex.constant([0]), ex.constant([1])
        for i, index in given.items():
            index = where(index < 0, index + x.shape[i], index)
            self.index = self.index * x.shape[i] + index
            self.valid = self.valid * (index >= 0) * (index < x.shape[i])
        rest = [x.shape[i] for i in others]
        before, after = rest[: self.axis], rest[self.axis :]
        length = x.size // math.prod(rest)
        self.table = ex.reshape(ex.axes(x, self.order), [*before, length, *after])
        self.shape = [*before, *self.index.shape, *after]


@operator("index.Tensor _unsafe_index.Tensor")
def _index(x: Expression, indices: list[Expression | None]) -> Checked:
    found = _Indexing(x, indices)
    taken = _take(found.table, found.axis, found.index)
    return Checked(ex.reshape(taken, found.shape), found.valid)


@operator("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    x: Expression,
    indices: list[Expression | None],
    values: Expression,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Checked:
    found, kernel = _Indexing(x, indices), "scatter_add" if accumulate else "scatter"
    table = _put(kernel, found.table, found.axis, found.index, ex.full(found.shape, values))
    permuted = ex.reshape(table, [x.shape[i] for i in found.order])
    result = ex.axes(permuted, [found.order.index(i) for i in range(len(x.shape))])
    return Checked(result, found.valid)
