"""Sums and maxima."""

import math

from hyperloss._engine.executors.native.expressions import Expression
from hyperloss._engine.executors.native.kernels.emitter import Emitter
from hyperloss._engine.executors.native.views import (
    Buffer,
    View,
    dense,
    longest_last,
    merged,
)


def reduce(out: Emitter, x: Expression, view: View) -> View:
    """One kernel takes the axes that lie together in memory. The outermost go first."""
    kernel, over = x.option[0], {axis for axis in x.option[1] if view.shape[axis] > 1}
    while over:
        if 1 not in view.strides:
            view = out.contiguous(view, max(range(len(view.shape)), key=view.shape.__getitem__))
        order = [axis for axis in view.order(view.strides.index(1)) if view.shape[axis] > 1]
        group = [next(axis for axis in order if axis in over)]
        for axis in order[order.index(group[0]) + 1 :]:
            if axis not in over or view.strides[group[-1]] != view.strides[axis] * view.shape[axis]:
                break
            group.append(axis)
        over -= set(group)
        shape = tuple([1 if axis in group else size for axis, size in enumerate(view.shape)])
        result = (
            dense(Buffer(view.level, math.prod(shape)), shape, order)
            if over
            else out.result(x, [view], order)
        )
        reduced = math.prod(view.shape) // math.prod(shape), (0, view.strides[group[-1]])
        kept = merged([result, view], order)
        if reduced[1][1] == 1:
            runs = [*longest_last(kept), reduced]
        else:
            runs = [*kept[:-1], reduced, kept[-1]]
        out.listing.add(kernel, [result, view], runs)
        view = result
    return view
