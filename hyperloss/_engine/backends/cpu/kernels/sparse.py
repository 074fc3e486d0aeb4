"""Convolutions by a list of weights, and their gradient in those weights."""

from hyperloss._engine.backends.cpu.kernels.convolutions import (
    Line,
    grid,
    images_for,
    in_rows,
    row_parts,
)
from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.views import Level, View

_VECTORS = 8  # As in sparse.h.


def convolution(out: Emitter, x: Expression, form: Expression, views: list[View]) -> View:
    height, width = form.option
    values, entries, source = out.contiguous(views[0], 0), views[1], in_rows(out, views[2])
    result = images_for(out, x, views)
    out.fill(result, 0)
    rows = [
        (y, 0, [(k * width.kernel, at * source.strides[2]) for k, at in height.reads(y)])
        for y in range(height.result)
    ]
    columns = row_parts(out.lanes, _VECTORS, width, x.shape[0], 1)
    table = grid([(result.strides[2], 1)], rows, columns)
    runs = [
        (height.kernel, (result.strides[1], 0, entries.strides[0], source.strides[1])),
        (width.kernel, (0, 1, entries.strides[1], 0)),
    ]
    operands = [result, values, entries, source]
    out.listing.add("sparse_convolution", operands, runs, values.shape[0], table=table)
    return result


def sampled_gradient(
    out: Emitter,
    x: Expression,
    form: Expression,
    views: list[View],
    total: Expression | None = None,
    level: Level = Level.THREAD,
) -> View:
    """With a `total`, the gradient is added to that accumulator."""
    height, width = form.option
    grad, entries, source = in_rows(out, views[0]), views[1], in_rows(out, views[2])
    result = out.accumulator(x, views, [0], total)
    rows: list[Line] = [(k, 0, []) for k in range(height.kernel)]
    for y in range(height.result):
        for k, at in height.reads(y):
            rows[k][2].append((y * grad.strides[2], at * source.strides[2]))
    batch, length = grad.shape[0], grad.shape[0] * grad.shape[3]
    columns = [(tap.weight, length, [(0, tap.start * batch)]) for tap in width.packing()[1][0]]
    runs = [
        (height.kernel, (0, grad.strides[1], entries.strides[0], source.strides[1])),
        (width.kernel, (1, 0, entries.strides[1], 0)),
    ]
    operands, table = [result, grad, entries, source], grid([], rows, columns)
    out.listing.add("sampled_gradient", operands, runs, x.size, 0, level, table=table)
    return result
