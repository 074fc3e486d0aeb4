"""Matrix products."""

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.backends.cpu.layouts import COLUMNS, DEPTH, ROWS
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.views import Level, View, merged


def product(
    out: Emitter,
    x: Expression,
    form: Expression,
    views: list[View],
    total: Expression | None = None,
    level: Level = Level.THREAD,
) -> View:
    """With a `total`, the product is added to that accumulator."""
    way = out.layouts.for_product(x, form, views, out.views.get(total) if total else None)
    stack = list(range(len(x.shape) - 2))
    by_rows = way == ROWS or (way == DEPTH and out.layouts.wanted.get(x) == len(stack))
    order = [*stack, *((len(stack) + 1, len(stack)) if by_rows else (len(stack), len(stack) + 1))]
    result = out.whole(total, order, 0) if total else out.result(x, views, order)
    operands = [result, *views, *([result] if total else [])]
    # The kernels have their vectors along the columns, and dot products go down the rows.
    if way == ROWS or (way == DEPTH and x.shape[-2] < x.shape[-1]):
        operands = [view.transposed() for view in operands]
        operands[1], operands[2] = operands[2], operands[1]
    if way == DEPTH:
        operands[1:3] = out.contiguous(operands[1], COLUMNS), out.contiguous(operands[2], ROWS)
    else:
        for i in range(2, len(operands)):
            if i != 3 or operands[i].strides[COLUMNS]:
                operands[i] = out.contiguous(operands[i], COLUMNS)
    matrix = [
        (operands[0].shape[axis], tuple([view.strides[axis] for view in operands]))
        for axis in (ROWS, COLUMNS)
    ]
    kernel, depth = "dot_products" if way == DEPTH else "product", views[0].shape[-1]
    out.listing.add(kernel, operands, merged(operands, stack) + matrix, depth, form.option, level)
    return result
