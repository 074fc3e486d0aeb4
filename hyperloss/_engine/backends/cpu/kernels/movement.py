"""Gathers, scatters and sorting. Copies, which every family needs, are the emitter's."""

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.views import View, longest_last, merged


def indexed(out: Emitter, kernel: str, views: list[View], indexed: int, axis: int) -> None:
    """`views` are the result, the source and the index, which picks from `views[indexed]`."""
    table, shape = views[indexed], views[2].shape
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
