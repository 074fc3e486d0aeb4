"""Operators that are written in terms of simpler ones before autograd sees them.

Their derivatives of every order then need no entry in the table of `operators`. Each takes the
arguments of its ATen operator, and calls that operator for options that it lacks.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import is_continuous
from hyperloss._engine.autograd.convolution import convolution

aten = torch.ops.aten

_BILINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _product(x: Tensor, dim: int, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if dtype is not None or not (x.is_floating_point() and x.ndim and x.shape[dim] > 1):
        return aten.prod.dim_int(x, dim, keepdim, dtype=dtype)
    while (length := x.shape[dim]) > 1:
        first, second, odd = x.split([length // 2, length // 2, length % 2], dim)
        x = torch.cat([first * second, odd], dim) if length % 2 else first * second
    return x if keepdim else x.squeeze(dim)


def _scan(combine: Callable[..., Tensor], x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A cumulative `combine` in log(length) passes, each of which doubles the span covered."""
    x = x.to(dtype or (x.dtype if is_continuous(x) else torch.int64), copy=True)
    length, distance = x.shape[dim] if x.ndim else 1, 1
    while distance < length:
        done, rest = x.split([distance, length - distance], dim)
        x = torch.cat([done, combine(x.narrow(dim, 0, length - distance), rest)], dim)
        distance *= 2
    return x


def _cumulative_product(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The scan's partial products may overflow or underflow where torch's running one does not.

    The assertion leaves such calls to torch. Underflow is harmless if other factors hardly grow.
    """
    result = _scan(torch.mul, x, dim, dtype)
    if result.is_floating_point():
        sizes = x.detach().to(result.dtype).abs()
        logs = torch.where(sizes > 0, sizes, 1).log()
        stays_in_range = logs.abs().sum(dim) < -math.log(torch.finfo(result.dtype).tiny)
        _torch.ASSERT((stays_in_range | (logs.relu().sum(dim) < 1)).all())
    return result


def _sample_grid(op: Any, images: Tensor, grid: Tensor, *options: Any) -> Tensor:
    interpolation, padding, align_corners = options
    if interpolation not in (_BILINEAR, _NEAREST):
        return op(images, grid, *options)
    (count, channels, *sizes), points = images.shape, grid.flatten(1, -2).unbind(-1)
    # A row for each pixel, and a row of zeros for the points that fall outside.
    table = F.pad(images.flatten(2).mT, (0, 0, 0, 1))
    sides = []  # For each axis, the pixels on either side of a point, and their weights.
    for size, point in zip(sizes, reversed(points), strict=True):
        place = _in_pixels(point, size, padding, align_corners)
        low = (place.floor() if interpolation == _BILINEAR else place.round()).detach()
        both = [(low, low + 1 - place), (low + 1, place - low)]
        sides.append(both if interpolation == _BILINEAR else [(low, 1 + 0 * place)])
    terms = []
    for corner in product(*sides):
        row: Any = 0
        for size, (pixel, _) in zip(sizes, corner, strict=True):
            row = torch.where((pixel < 0) | (pixel >= size), math.inf, row * size + pixel)
        rows = row.clamp(max=math.prod(sizes)).long()[..., None]
        weight: Any = math.prod([weight for _, weight in corner])
        terms.append(table.gather(1, rows.expand(-1, -1, channels)) * weight[..., None])
    return sum(terms[1:], terms[0]).mT.reshape(count, channels, *grid.shape[1:-1])


def _in_pixels(point: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """A grid coordinate, from -1 to 1, as a position in pixels."""
    place = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
    edge, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span:
        folded = (place - edge).abs().fmod(2 * span)
        place = torch.where(folded < span, folded, 2 * span - folded) + edge
    if padding != _ZEROS:  # Unlike `clamp`, this gives a point on the border no gradient.
        place = torch.where(place <= 0, 0, torch.where(place >= size - 1, size - 1, place))
    return place


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """In three dimensions, the depth of the kernel joins the channels of a 2-D convolution."""
    if weight.ndim < 5:
        return convolution(x, weight, bias, *options)
    *lengths, transposed, output_padding, groups = options
    spatial = [[*values] * (3 // len(values)) for values in (*lengths, output_padding)]
    stride, padding, dilation, extra = (values[0] for values in spatial)
    planar = *(values[1:] for values in spatial[:3]), transposed, spatial[3][1:], groups
    count, taps = len(x), weight.shape[2]
    reach = dilation * (taps - 1)

    def by_planes(volumes: Tensor, bias: Tensor | None) -> Tensor:
        planes = volumes.transpose(1, 2).flatten(0, 1)
        result = convolution(planes, weight.flatten(1, 2), bias, *planar)
        return result.unflatten(0, (count, -1)).transpose(1, 2)

    if not transposed:
        x = F.pad(x, (0, 0, 0, 0, padding, padding))
        starts, length = range(0, reach + 1, dilation), x.shape[2] - reach
        shifted = [x[:, :, start : start + length : stride] for start in starts]
        return by_planes(torch.stack(shifted, 2).flatten(1, 2), bias)
    parts = by_planes(x, None).unflatten(1, (-1, taps)).unbind(2)
    length = (x.shape[2] - 1) * stride + 1
    zeros = x.new_zeros(*parts[0].shape[:2], length + reach + extra, *parts[0].shape[3:])
    total: Any = sum(
        zeros.slice_scatter(part, 2, i * dilation, i * dilation + length, stride)
        for i, part in enumerate(parts)
    )
    total = total[:, :, padding : total.shape[2] - padding]
    return total if bias is None else total + bias[:, None, None, None]


def _put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = value`, with one value, keeps the shape whatever the mask holds."""
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and all(i is None for i in skipped)
    if accumulate or values.ndim or not is_mask:
        return aten.index_put_.default(x, indices, values, accumulate)
    return x.masked_fill_(mask[(..., *[None] * (x.ndim - len(skipped) - mask.ndim))], values)


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.prod.dim_int: _product,
    aten.prod.default: lambda x, dtype=None: _product(x.flatten(), 0, dtype=dtype),
    aten.cumsum.default: partial(_scan, torch.add),
    aten.cumprod.default: _cumulative_product,
    aten.logcumsumexp.default: partial(_scan, torch.logaddexp),
    aten.grid_sampler_2d.default: partial(_sample_grid, aten.grid_sampler_2d.default),
    aten.grid_sampler_3d.default: partial(_sample_grid, aten.grid_sampler_3d.default),
    aten.convolution.default: _convolve,
    aten.index_put_.default: _put,
}
