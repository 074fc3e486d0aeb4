"""Rewriting the products and convolutions of a sparse weight, so that they cost what it keeps.

Such a weight is a short list that is scattered into zeros, and its gradient is a gather from the
dense one. Any other use of the weight builds it whole. A linear layer is taken as a convolution of
images with one pixel. The zeros are left out of the sums, so they pass on no NaN or infinity.
"""

import math
from typing import Any

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, pointwise
from hyperloss._engine.ir.geometry import Slide
from hyperloss._engine.ir.views import Buffer, Level, View, dense

_DENSEST = 0.25  # Beyond this share, the dense kernels are faster.
_LARGEST = 2**23  # Up to here, dividing positions in float32 is exact.
_ONE_PIXEL = (Slide(1, 1, 1, 1, 0, 1, False),) * 2
_ANYWHERE = Buffer(Level.SET, 0)  # Only the strides of the views here matter.


def by_entries(x: Expression, _: Any) -> Expression | None:
    if x.kind == "convolution" and (found := _scattered(x.args[0])):
        values, positions, weight = found
        entries = _entries(positions, weight)
        return ex.sparse_convolution(values, entries, x.args[1], x.shape[1], x.option[0])
    if x.kind == "product" and len(x.shape) == 2:
        left, right = x.args
        by_right = _linear(left, _transposed(right))
        return by_right or ((y := _linear(_transposed(right), left)) and _transposed(y))
    if x.kind == "gather" and _is_short_list(x.args[1], x.args[0]):
        return _sampled(x.args[0], dense(_ANYWHERE, x.args[0].shape), x.args[1])
    return None


def _is_short_list(positions: Expression, whole: Expression) -> bool:
    return len(whole.shape) == 1 and positions.size <= _DENSEST * whole.size <= _DENSEST * _LARGEST


def _transposed(x: Expression) -> Expression:
    return ex.axes(x, [1, 0])


def _as_pixels(x: Expression) -> Expression:
    return ex.axes(x, [0, 1, None, None])


def _as_kernel(matrix: View) -> View:
    return matrix.permuted([None, 0, 1, None, None], [1, *matrix.shape, 1, 1])


def _linear(input: Expression, weight: Expression) -> Expression | None:
    if (found := _scattered(weight)) is None:
        return None
    values, positions, matrix = found
    entries, source = _entries(positions, _as_kernel(matrix)), _as_pixels(input)
    pixels = ex.sparse_convolution(values, entries, source, weight.shape[0], _ONE_PIXEL)
    return ex.axes(pixels, [0, 1])


def _scattered(x: Expression) -> tuple[Expression, Expression, View] | None:
    """If `x` is a list scattered into flat zeros: its values, its positions, and `x` as a view."""
    if x.kind == "scatter":
        into, positions, values = x.args
        adds = x.option[1] == "scatter_add" and ex.is_number(into, 0)
        is_list = adds and _is_short_list(positions, x)
        return (values, positions, dense(_ANYWHERE, x.shape)) if is_list else None
    if x.kind not in ("axes", "reshape") or x.size != x.args[0].size:
        return None
    if (found := _scattered(x.args[0])) is None:
        return None
    values, positions, inner = found
    view = inner.permuted(x.option, x.shape) if x.kind == "axes" else inner.reshaped(x.shape)
    return view and (values, positions, view)


def _sampled(x: Expression, view: View, positions: Expression) -> Expression | None:
    """The values of `x` at flat positions, if that saves a product. `x` lies as `view` does."""
    if x.kind == "weight_gradient":
        return ex.sampled_gradient(x.args[0], _entries(positions, view), x.args[1], x.option)
    if x.kind == "product" and len(x.shape) == 2:
        grad, source = _as_pixels(_transposed(x.args[0])), _as_pixels(x.args[1])
        return ex.sampled_gradient(grad, _entries(positions, _as_kernel(view)), source, _ONE_PIXEL)
    if ex.is_pointwise(x, "add"):
        parts = [_sampled(arg, view, positions) for arg in x.args]
        if not any(parts):
            return None
        first, second = (
            part or ex.gather(ex.reshape(ex.axes(arg, view.order()), [arg.size]), positions, 0)
            for part, arg in zip(parts, x.args, strict=True)
        )
        return first + second
    inner = view.of_operand(x) if x.kind in ("axes", "reshape") else None
    return inner and _sampled(x.args[0], inner, positions)


def _entries(positions: Expression, weight: View) -> Expression:
    """For `ex.sparse_convolution`, from flat positions in `[groups, out, in, height, width]`."""
    # The run is stopped for a position out of range, but only after the kernels.
    positions = pointwise("where", ex.is_index(positions, math.prod(weight.shape)), positions, 0)

    def along(axis: int) -> Expression:
        size, stride = weight.shape[axis], weight.strides[axis]
        if size == 1:
            return ex.full(positions.shape, 0)
        laps = pointwise("floor", positions / (stride * size))
        return pointwise("floor", positions / stride) - laps * size

    group, result, source, *kernel = map(along, range(5))
    rows = [group * weight.shape[1] + result, group * weight.shape[2] + source, *kernel]
    return ex.cat([ex.axes(row, [None, 0]) for row in rows], 0)
