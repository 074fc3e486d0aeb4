"""Gathers, scatters and sorting. Copies, which every family needs, are the emitter's."""

import math

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.views import View, longest_last, merged


def indexed(out: Emitter, kernel: str, views: list[View], indexed: int, axis: int) -> None:
    """`views` are the result, the source and the index, which picks from `views[indexed]`."""
    shape = views[2].shape
    by_rows = not views[2].strides[-1] and axis < len(shape) - 1 and 2 * shape[-1] >= out.lanes
    if by_rows and views[1].strides[-1] and math.prod(views[1].shape) <= 2 * math.prod(shape):
        views[1] = out.contiguous(views[1], -1)  # Whole rows then move as vectors.
    table = views[indexed]
    views[indexed] = table.with_axes(shape, ex.resized(table.strides, axis, 0))
    runs = merged(views, range(len(shape)))
    # Writes to one place keep their order, since they differ along the indexed axis alone.
    runs = longest_last(runs[:-1]) + runs[-1:]
    out.listing.add(kernel, views, runs, table.shape[axis], table.strides[axis])


def ranking(
    out: Emitter, result: View, source: View, axis: int, kernel: str, is_sorted: bool
) -> None:
    views = [result, source]
    rows = longest_last(merged(views, [i for i in range(len(result.shape)) if i != axis]))
    columns = result.shape[axis], (result.strides[axis], source.strides[axis])
    out.listing.add(kernel, views, [*rows, columns], source.shape[axis], is_sorted)
