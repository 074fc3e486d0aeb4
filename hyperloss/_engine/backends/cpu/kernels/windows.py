"""Pooling and resampling: one value for each window of positions along an axis."""

import struct
from itertools import accumulate

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.ir.expressions import Expression, resized
from hyperloss._engine.ir.views import View, longest_last, merged


def over_windows(out: Emitter, x: Expression, form: Expression, views: list[View]) -> View:
    """The vectors run along another axis, so that all their lanes have the same window."""
    axis, kernel, windows = form.option
    across = resized(x.shape, axis, 1)
    order = views[0].order()
    runs = merged([views[0].with_axes(across, views[0].strides)], order)
    inner = next((i for i in order if i != axis and views[0].strides[i] == 1), None)
    if inner is None or 4 * runs[-1][0] <= out.lanes < max(across):
        # Broadcast operands have no layout of their own, so the result's users decide.
        wanted = out.layouts.wanted.get(x, axis) if 1 not in views[0].strides else axis
        inner = wanted if wanted != axis else across.index(max(across))
    if across[inner] > 1:
        views = [out.contiguous(view, inner) for view in views]
    order = max(views, key=lambda view: sum(map(bool, view.strides))).order(inner)
    result = out.result(x, views, order)

    operands = [result, *views]
    runs = merged([view.with_axes(across, view.strides) for view in operands], order)
    along = x.shape[axis], tuple([view.strides[axis] for view in operands])
    depth = runs.pop()[0] if runs else 1
    *outer, columns = longest_last(runs) or [(1, (0,) * len(operands))]
    table = [0, *accumulate(map(len, windows.members))]
    for window in windows.members:
        for at, weight in window:
            table += at, *struct.unpack("q", struct.pack("d", weight))
    out.listing.add(
        f"window_{kernel}", operands, [*outer, along, columns], depth, table=tuple(table)
    )
    return result
