"""Convolutions and their weight gradients. Images lie as `[channels, height, width, batch]`.

A row's pixels and samples are then one contiguous run, which fills the vectors for any batch size.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.geometry import Slide, Slides
from hyperloss._engine.ir.views import Buffer, Level, View, dense

ORDER = 1, 2, 3, 0
_CACHED = 6144  # Elements of the output's gradient that stay in the first cache while in use.

# As in convolutions.h: a position in the result, a width, and shifts of the two operands.
Line = tuple[int, int, list[tuple[int, int]]]


def convolution(out: Emitter, x: Expression, form: Expression, views: list[View]) -> View:
    """Each part of each row is a matrix product of the weights and the channels, for each tap."""
    (height, width), relu = form.option
    weight, source, others = views[0], in_rows(out, views[1]), views[2:]
    others = [
        view if i == 0 and _is_per_channel(view) else in_rows(out, view)
        for i, view in enumerate(others)
    ]
    result = images_for(out, x, views)

    rows = [
        (y, 0, [(k * weight.strides[3], at * source.strides[2]) for k, at in height.reads(y)])
        for y in range(height.result)
    ]
    columns = row_parts(out.lanes, out.panel, width, x.shape[0], weight.strides[4])
    groups, outputs, inputs = weight.shape[:3]

    def of_images(view: View, channels: int) -> tuple[int, int, int]:
        return channels * view.strides[1], view.strides[1], int(not _is_per_channel(view))

    strides = [
        (outputs * result.strides[1], result.strides[1], 1),
        weight.strides[:3],
        of_images(source, inputs),
        *(of_images(view, outputs) for view in others),
    ]
    steps = [(view.strides[2], int(not _is_per_channel(view))) for view in others]
    numbers = grid([(result.strides[2], 1), (0, 0), (0, 0), *steps], rows, columns)
    runs = list(zip((groups, outputs, 0), zip(*strides, strict=True), strict=True))
    operands = [result, weight, source, *others]
    out.listing.add("convolution", operands, runs, inputs, relu, table=numbers)
    return result


def weight_gradient(
    out: Emitter,
    x: Expression,
    form: Expression,
    views: list[View],
    total: Expression | None = None,
    level: Level = Level.THREAD,
) -> View:
    """With a `total`, the gradient is added to that accumulator."""
    by_outputs = x.shape[1] >= 2 * out.lanes and x.shape[2] >= 8
    order = (0, 2, 3, 4, 1) if by_outputs else range(5)
    result = out.accumulator(x, views, order, total)
    add = _add_by_outputs if by_outputs else _add_by_pixels
    add(out, result, views[0], in_rows(out, views[1]), form.option, level)
    return result


def _add_by_outputs(
    out: Emitter, result: View, grad: View, source: View, slides: Slides, level: Level
) -> None:
    """With the output channels in the vectors. It is a convolution with the source on the left."""
    (batch, _, _, width), (groups, outputs, inputs) = grad.shape, result.shape[:3]
    grad = out.arranged(grad, (2, 3, 0, 1))
    chunk = _CACHED // (min(outputs, out.panel * out.lanes) * batch * width)
    rows = _kernel_rows(
        slides[0], chunk, lambda y, at: (at * source.strides[2], y * grad.strides[2])
    )
    columns = [(tap.weight, outputs, [(tap.start * batch, 0)]) for tap in slides[1].packing()[1][0]]
    of_result = result.strides[0], result.strides[2], 1
    of_source = inputs * source.strides[1], source.strides[1], 1
    strides = zip(of_result, of_source, (outputs, grad.shape[1], 1), of_result, strict=True)
    runs = list(zip((groups, inputs, 0), strides, strict=True))
    numbers = grid([result.strides[3:], (0, 0), (0, 0), result.strides[3:]], rows, columns)
    operands = [result, source, grad, result]
    out.listing.add("convolution", operands, runs, batch * width, 0, level, table=numbers)


def _add_by_pixels(
    out: Emitter, result: View, grad: View, source: View, slides: Slides, level: Level
) -> None:
    """With a row of pixels in the vectors, for any number of channels."""
    (batch, _, _, width), (groups, outputs, inputs) = grad.shape, result.shape[:3]
    grad = in_rows(out, grad)
    chunk = _CACHED // (6 * batch * width)
    rows = _kernel_rows(
        slides[0], chunk, lambda y, at: (y * grad.strides[2], at * source.strides[2])
    )
    columns = [(tap.weight, 0, [(0, tap.start * batch)]) for tap in slides[1].packing()[1][0]]
    of_grad = outputs * grad.strides[1], grad.strides[1], 0
    of_source = inputs * source.strides[1], 0, source.strides[1]
    strides = zip(result.strides[:3], of_grad, of_source, strict=True)
    runs = list(zip((groups, outputs, inputs), strides, strict=True))
    numbers = grid([result.strides[3:]], rows, columns)
    operands = [result, grad, source]
    out.listing.add("weight_gradient", operands, runs, batch * width, 0, level, table=numbers)


def _kernel_rows(
    height: Slide, chunk: int, shifts: Callable[[int, int], tuple[int, int]]
) -> list[Line]:
    """Each row of the kernel, for one `chunk` of the gradient's rows after another."""
    lines: list[Line] = []
    for first in range(0, height.result, chunk := max(chunk, 1)):
        taps: dict[int, list[tuple[int, int]]] = {}
        for y in range(height.result)[first : first + chunk]:
            for k, at in height.reads(y):
                taps.setdefault(k, []).append(shifts(y, at))
        lines += [(k, 0, found) for k, found in taps.items()]
    return lines


def row_parts(lanes: int, most: int, width: Slide, batch: int, weight_stride: int) -> list[Line]:
    """A row in parts of at `most` so many vectors. Each has the taps that read some pixel."""
    phases, parts = width.packing()[1], list[Line]()
    length = width.packed_result // len(phases) * batch
    vectors = -(-length // lanes)
    count = -(-vectors // most)
    edges = [min(-(-vectors * i // count) * lanes, length) for i in range(count + 1)]
    for phase, taps in enumerate(phases):
        for start, end in pairwise(edges):
            shifts = [
                (tap.weight * weight_stride, tap.start * batch + start)
                for tap in taps
                if tap.inside.start * batch < end and start < tap.inside.stop * batch
            ]
            parts.append((phase * length + start, end - start, shifts))
    return parts


def grid(
    steps: Sequence[Sequence[int]], rows: Sequence[Line], columns: Sequence[Line]
) -> tuple[int, ...]:
    """As the `Grid` in convolutions.h."""

    def words(lines: Iterable[Line]) -> list[int]:
        return [n for at, width, taps in lines for n in (at, width, len(taps), *chain(*taps))]

    first, second = words(rows), words(columns)
    return *chain(*steps, *[(0, 0)] * (5 - len(steps))), len(first), len(second), *first, *second


def _is_per_channel(view: View) -> bool:
    return not (view.strides[0] or view.strides[2] or view.strides[3])


def has_rows(view: View) -> bool:
    batch, _, _, width = view.shape
    return view.is_contiguous_along(0) and (width == 1 or view.strides[3] == batch)


def images_for(out: Emitter, x: Expression, views: list[View]) -> View:
    result = out.result(x, views, ORDER)
    if not has_rows(result):
        result = dense(Buffer(result.level, x.size), x.shape, ORDER)
    return result


def in_rows(out: Emitter, view: View) -> View:
    return view if has_rows(view) else out.arranged(view, ORDER)
