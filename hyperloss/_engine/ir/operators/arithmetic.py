"""Pointwise operators, matrix products and reductions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, Operand, pointwise
from hyperloss._engine.ir.operators.table import (
    Checked,
    Dims,
    operator,
    positions,
    squeezed,
    where,
    wrapped,
)

# Pointwise operators.

_SAME_NAME = """
    abs sign relu sqrt rsqrt exp expm1 log log1p log2 log10 tanh sigmoid silu erf erfc sin cos tan
    floor ceil trunc round asin acos atan sinh cosh asinh acosh atanh atan2 maximum minimum
    lgamma digamma tanh_backward sigmoid_backward silu_backward
"""
for _name in _SAME_NAME.split():
    operator(_name)(partial(pointwise, _name))
for _name in ("mul", "div", "fmod", "eq", "ne", "lt", "le"):
    operator(f"{_name}.Tensor {_name}.Scalar")(partial(pointwise, _name))

operator("gt.Tensor gt.Scalar")(lambda a, b: pointwise("lt", b, a))
operator("ge.Tensor ge.Scalar")(lambda a, b: pointwise("le", b, a))
operator("add.Tensor add.Scalar")(lambda a, b, alpha=1: pointwise("add", a, b * alpha))
operator("neg")(lambda x: -x)
operator("sgn")(partial(pointwise, "sign"))
operator("reciprocal")(lambda x: 1 / x)
operator("addcmul")(lambda x, a, b, value=1: x + a * value * b)
operator("addcdiv")(lambda x, a, b, value=1: x + a * value / b)
operator("where.self prims::where")(where)
operator("masked_fill.Scalar masked_fill.Tensor")(lambda x, mask, value: where(mask, value, x))
operator("softshrink_backward hardshrink_backward")(
    lambda grad, x, edge: where(pointwise("abs", x) <= edge, 0, grad)
)
operator("isnan")(lambda x: pointwise("ne", x, x))
operator("logical_not bitwise_not")(lambda x: pointwise("eq", x, 0))
operator("logical_and bitwise_and.Tensor")(lambda a, b: where(a, b, 0))
operator("logical_or bitwise_or.Tensor")(lambda a, b: where(a, 1, b))
operator("logical_xor bitwise_xor.Tensor")(lambda a, b: where(a, pointwise("eq", b, 0), b))
operator("leaky_relu")(lambda x, slope=0.01: where(x > 0, x, x * slope))
operator("leaky_relu_backward")(lambda grad, x, slope, _: where(x > 0, grad, grad * slope))
operator("pow.Tensor_Tensor pow.Scalar")(partial(pointwise, "pow"))
operator("_assert_async _assert_async.msg")(lambda condition, *_: Checked(None, condition))


@operator("sub.Tensor sub.Scalar")
def _subtract(a: Operand, b: Operand, alpha: float = 1) -> Expression:
    return pointwise("sub", a, b) if alpha == 1 else pointwise("add", a, b * -alpha)


operator("rsub.Tensor rsub.Scalar")(lambda a, b, alpha=1: _subtract(b, a, alpha))


@operator("div.Tensor_mode div.Scalar_mode")
def _divide(a: Expression, b: Operand, rounding_mode: str | None) -> Expression:
    if rounding_mode == "floor":
        raise NotImplementedError
    return pointwise("trunc", a / b) if rounding_mode else a / b


@operator("remainder.Scalar")
def _remainder(x: Expression, divisor: float) -> Expression:
    if not divisor:  # torch raises for integers.
        raise NotImplementedError
    rest = pointwise("fmod", x, divisor)
    return where(rest < 0 if divisor > 0 else rest > 0, rest + divisor, rest)


@operator("pow.Tensor_Scalar")
def _power(x: Expression, exponent: float) -> Expression:
    if exponent in (0.5, -0.5):
        return pointwise("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent in (-1, -2):
        return 1 / _power(x, -exponent)
    if exponent in range(9):
        return math.prod([x] * int(exponent), start=ex.full(x.shape, 1))
    return pointwise("pow", x, exponent)


@operator("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def clamp(x: Expression, min: Operand | None = None, max: Operand | None = None) -> Expression:
    x = x if min is None else pointwise("maximum", x, min)
    return x if max is None else pointwise("minimum", x, max)


operator("clamp_max clamp_max.Tensor")(lambda x, max: clamp(x, None, max))


@operator("polygamma")
def _polygamma(order: int, x: Expression) -> Expression:
    if order > 1:
        raise NotImplementedError
    return pointwise("trigamma" if order else "digamma", x)


@operator("logaddexp")
def _log_add_exp(a: Expression, b: Expression) -> Expression:
    gap = where(pointwise("eq", a, b), 0, pointwise("abs", a - b))  # Both may be infinite.
    return pointwise("maximum", a, b) + pointwise("log1p", pointwise("exp", -gap))


@operator("lerp.Scalar lerp.Tensor")
def _lerp(start: Expression, end: Expression, weight: Operand) -> Expression:
    """From the nearer end, as torch does, so that both ends are exact."""
    weight = weight if isinstance(weight, Expression) else ex.constant([weight])
    near = pointwise("abs", weight) < 0.5
    return where(near, start, end) + (end - start) * where(near, weight, weight - 1)


@operator("threshold_backward")
def _threshold_backward(grad: Expression, x: Expression, threshold: float) -> Expression:
    return where(x <= threshold, 0, grad) if threshold else pointwise("relu_backward", grad, x)


@operator("gelu")
def _gelu(x: Expression, approximate: str = "none") -> Expression:
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


@operator("gelu_backward")
def _gelu_backward(grad: Expression, x: Expression, approximate: str = "none") -> Expression:
    return pointwise("gelu_tanh_backward" if approximate == "tanh" else "gelu_backward", grad, x)


# Matrix products.

operator("mm bmm")(ex.product)
operator("mv")(lambda a, v: squeezed(ex.product(a, ex.axes(v, [0, None])), [1]))


@operator("addmm baddbmm")
def _add_product(
    x: Expression, a: Expression, b: Expression, beta: float = 1, alpha: float = 1
) -> Expression:
    scaled = ex.product(a, b) * alpha
    return scaled + x * beta if beta else scaled


# Reductions.


def _reduced(
    kernel: str, x: Expression, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Expression:
    if dtype is not None and not dtype.is_floating_point:
        raise NotImplementedError
    result = ex.reduce(kernel, x, wrapped(x, dim))
    return result if keepdim else squeezed(result, wrapped(x, dim))


_sum = operator("sum sum.dim_IntList")(partial(_reduced, "sum"))
_max = operator("amax max")(partial(_reduced, "max"))
operator("dot")(lambda a, b: _sum(a * b))
operator("amin min")(lambda x, *args: -_max(-x, *args))
operator("any any.dim _is_any_true")(lambda x, *args: _max(pointwise("ne", x, 0), *args))
operator("all all.dim _is_all_true")(lambda x, *args: 1 - _max(pointwise("eq", x, 0), *args))


@operator("mean mean.dim")
def mean(x: Expression, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expression:
    total = _sum(x, dim, keepdim)
    return total / (x.size // total.size)


def _spread(
    x: Expression, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Expression, Expression]:
    """A scale, and the variance of `x` over that scale.

    torch works in float64 here. To be as accurate, the values are brought near zero before their
    mean is taken, and to a size at which their squares neither overflow nor vanish.
    """
    first = x
    for axis in wrapped(x, dim):
        first = ex.narrow(first, axis, 0, 1)
    scale = clamp(_max(pointwise("abs", x - first), dim, True), _SMALLEST_SCALE)
    scaled = (x - first) * (1 / scale)
    centered = scaled - mean(scaled, dim, True)
    total = _sum(centered * centered, dim, keepdim)
    freedom = x.size // total.size - (1 if correction is None else correction)
    return ex.reshape(scale, total.shape), total / max(freedom, 0)


_SMALLEST_SCALE = 1e-37  # Its reciprocal is finite in float32.


@operator("var.correction")
def _variance(x: Expression, *args: Any, **options: Any) -> Expression:
    scale, variance = _spread(x, *args, **options)
    return variance * scale * scale


@operator("std.correction")
def _deviation(x: Expression, *args: Any, **options: Any) -> Expression:
    scale, variance = _spread(x, *args, **options)
    return pointwise("sqrt", variance) * scale


def _with_mean(
    spread: Callable[..., Expression],
    x: Expression,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Expression]:
    return [spread(x, dim, correction, keepdim), mean(x, dim, keepdim)]


operator("var_mean.correction")(partial(_with_mean, _variance))
operator("std_mean.correction")(partial(_with_mean, _deviation))


@operator("linalg_vector_norm")
def _norm(
    x: Expression, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Expression:
    if ord == 0:
        return _sum(pointwise("ne", x, 0), dim, keepdim)
    x = x if ord == 2 else pointwise("abs", x)
    if math.isinf(ord):
        return _max(x * math.copysign(1, ord), dim, keepdim) * math.copysign(1, ord)
    return _power(_sum(_power(x, ord), dim, keepdim), 1 / ord)


@operator("argmax")
def _argmax(x: Expression, dim: int | None = None, keepdim: bool = False) -> Expression:
    """The first of the largest values, of which NaN is one."""
    if dim is None or not x.shape:
        return ex.full([1] * len(x.shape) * keepdim, _argmax(ex.reshape(x, [x.size]), 0))
    is_largest = pointwise("eq", x, _max(x, dim, True)) + pointwise("ne", x, x)
    negated = where(is_largest, -positions(x.shape, dim % len(x.shape)), -math.inf)
    return 0 - _max(negated, dim, keepdim)


operator("argmin")(lambda x, *args: _argmax(-x, *args))
operator("max.dim")(lambda x, *args: [_max(x, *args), _argmax(x, *args)])
operator("min.dim")(lambda x, *args: [-_max(-x, *args), _argmax(-x, *args)])


@operator("_softmax")
def _softmax(x: Expression, dim: int, half_to_float: bool) -> Expression:
    powers = pointwise("exp", x - _max(x, dim, True))
    return powers * (1 / _sum(powers, dim, True))


@operator("_log_softmax")
def _log_softmax(x: Expression, dim: int, half_to_float: bool) -> Expression:
    shifted = x - _max(x, dim, True)
    return shifted - pointwise("log", _sum(pointwise("exp", shifted), dim, True))


@operator("_softmax_backward_data")
def _softmax_backward(grad: Expression, output: Expression, dim: int, dtype: Any) -> Expression:
    return output * (grad - _sum(grad * output, dim, True))


@operator("_log_softmax_backward_data")
def _log_softmax_backward(grad: Expression, output: Expression, dim: int, dtype: Any) -> Expression:
    return grad + pointwise("exp", output) * -_sum(grad, dim, True)
