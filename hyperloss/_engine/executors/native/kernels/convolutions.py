"""Convolutions and their weight gradients. Images lie as `[channels, height, width, batch]`.

A row's pixels and samples are then one contiguous run, which fills the vectors for any batch size.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from hyperloss._engine.executors.native.expressions import Expression
from hyperloss._engine.executors.native.geometry import Slide
from hyperloss._engine.executors.native.kernels.emitter import Emitter
from hyperloss._engine.executors.native.views import Buffer, Level, View, dense

_ORDER = 1, 2, 3, 0
_CHUNK = (
    1024  # Elements of each channel that a weight gradient takes at once, to stay in the cache.
)

# As in convolutions.h: a position in the result, a width, and shifts of the two operands.
Line = tuple[int, int, list[tuple[int, int]]]


def convolution(out: Emitter, x: Expression, form: Expression, views: list[View]) -> View:
    """Each part of each row is a matrix product of the weights and the channels, for each tap."""
    (height, width), relu = form.option
    weight, source, others = views[0], _in_rows(out, views[1]), views[2:]
    others = [
        view if i == 0 and _is_per_channel(view) else _in_rows(out, view)
        for i, view in enumerate(others)
    ]
    result = out.result(x, views, _ORDER)
    if not _has_rows(result):
        result = dense(Buffer(result.level, x.size), x.shape, _ORDER)

    rows = [
        (y, 0, [(k * weight.strides[3], at * source.strides[2]) for k, at in height.reads(y)])
        for y in range(height.result)
    ]
    columns = _row_parts(out, width, x.shape[0], weight.strides[4])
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
    table = _table([(result.strides[2], 1), (0, 0), (0, 0), *steps], rows, columns)
    runs = list(zip((groups, outputs, 0), zip(*strides, strict=True), strict=True))
    out.listing.add(
        "convolution", [result, weight, source, *others], runs, inputs, relu, table=table
    )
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
    height, width = form.option
    grad, source = (_in_rows(out, view) for view in views)
    if total is None:
        out.fill(result := out.result(x, views, range(5)), 0)
    else:
        result = out.whole(total, range(5), 0)

    batch, depth = grad.shape[0], grad.shape[0] * grad.shape[3]
    rows: list[Line] = []
    for first in range(0, height.result, chunk := max(_CHUNK // depth, 1)):
        taps: dict[int, list[tuple[int, int]]] = {}
        for y in range(height.result)[first : first + chunk]:
            for k, at in height.reads(y):
                taps.setdefault(k, []).append((y * grad.strides[2], at * source.strides[2]))
        rows += [(k, 0, shifts) for k, shifts in taps.items()]
    columns = [(tap.weight, 0, [(0, tap.start * batch)]) for tap in width.packing()[1][0]]
    groups, outputs, inputs = x.shape[:3]
    strides = [
        result.strides[:3],
        (outputs * grad.strides[1], grad.strides[1], 0),
        (inputs * source.strides[1], 0, source.strides[1]),
    ]
    runs = list(zip((groups, outputs, inputs), zip(*strides, strict=True), strict=True))
    table = _table([result.strides[3:]], rows, columns)
    out.listing.add("weight_gradient", [result, grad, source], runs, depth, 0, level, table=table)
    return result


def _row_parts(out: Emitter, width: Slide, batch: int, weight_stride: int) -> list[Line]:
    """A row in parts of about one panel. Each leaves out the taps that would read only padding."""
    phases, parts = width.packing()[1], list[Line]()
    length = width.packed_result // len(phases) * batch
    vectors = -(-length // out.lanes)
    count = -(-vectors // out.panel)
    edges = [min(-(-vectors * i // count) * out.lanes, length) for i in range(count + 1)]
    for phase, taps in enumerate(phases):
        for start, end in pairwise(edges):
            shifts = [
                (tap.weight * weight_stride, tap.start * batch + start)
                for tap in taps
                if tap.inside.start * batch < end and start < tap.inside.stop * batch
            ]
            parts.append((phase * length + start, end - start, shifts))
    return parts


def _table(
    steps: Sequence[Sequence[int]], rows: Sequence[Line], columns: Sequence[Line]
) -> tuple[int, ...]:
    """As the `Grid` in convolutions.h."""

    def words(lines: Iterable[Line]) -> list[int]:
        return [n for at, width, taps in lines for n in (at, width, len(taps), *chain(*taps))]

    first, second = words(rows), words(columns)
    return *chain(*steps, *[(0, 0)] * (5 - len(steps))), len(first), len(second), *first, *second


def _is_per_channel(view: View) -> bool:
    return not (view.strides[0] or view.strides[2] or view.strides[3])


def _has_rows(view: View) -> bool:
    batch, _, _, width = view.shape
    return view.is_contiguous_along(0) and (width == 1 or view.strides[3] == batch)


def _in_rows(out: Emitter, view: View) -> View:
    return view if _has_rows(view) else out.arranged(view, _ORDER)
