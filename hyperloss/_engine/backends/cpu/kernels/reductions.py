"""Sums and maxima."""

import math

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.backends.cpu.kernels.pointwise import pointwise
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.views import Buffer, View, dense, longest_last, merged


def reduce(out: Emitter, x: Expression, views: list[View]) -> View:
    """Reduce one view, or sum the product of two.

    One kernel takes the axes that lie together in memory. The outermost go first.
    """
    kernel, over = x.option[0], {axis for axis in x.option[1] if views[0].shape[axis] > 1}
    if not over or not all(_lie_alike(views[0], other) for other in views[1:]):
        views = [_multiplied(out, views)] if len(views) > 1 else views
    while over:
        if 1 not in views[0].strides:
            longest = views[0].shape.index(max(views[0].shape))
            views = [out.contiguous(views[0], longest)]
        view, level = views[0], max(view.level for view in views)
        order = [axis for axis in view.order(view.strides.index(1)) if view.shape[axis] > 1]
        group = [next(axis for axis in order if axis in over)]
        for axis in order[order.index(group[0]) + 1 :]:
            joins = all(v.strides[group[-1]] == v.strides[axis] * v.shape[axis] for v in views)
            if axis not in over or not joins:
                break
            group.append(axis)
        if group[1:] and group[-1] == order[-2] and out.layouts.is_ragged(view.shape[order[-1]]):
            group.pop()  # For now, that axis and the innermost make one long row.
        over -= set(group)
        shape = tuple([1 if axis in group else size for axis, size in enumerate(view.shape)])
        if over:
            result = dense(Buffer(level, math.prod(shape)), shape, order)
        else:
            result = out.result(x, views, order)
        length = math.prod(view.shape) // math.prod(shape)
        reduced = length, (0, *(view.strides[group[-1]] for view in views))
        kept = merged([result, *views], order)
        is_innermost = reduced[1][1] == 1
        runs = [*longest_last(kept), reduced] if is_innermost else [*kept[:-1], reduced, kept[-1]]
        out.listing.add("sum_of_products" if len(views) > 1 else kernel, [result, *views], runs)
        views = [result]
    return views[0]


def _lie_alike(a: View, b: View) -> bool:
    return 1 in a.strides and a.strides == b.strides


def _multiplied(out: Emitter, views: list[View]) -> View:
    product = ex.make("pointwise", [], views[0].shape, "mul")
    result = out.result(product, views, out.layouts.for_pointwise(product, views))
    pointwise(out, "mul", result, views)
    return result
