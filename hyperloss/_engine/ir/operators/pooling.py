"""Max pooling and its derivatives. An index is a position in the flattened image, as in torch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.geometry import Windows
from hyperloss._engine.ir.operators.table import operator

_MOST_PIXELS = 2**18  # Each is listed in a table.

Ranges = list[list[Sequence[int]]]  # For each pooled axis, the positions in each window.


def _sliding(
    rank: int,
    x: Expression,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Ranges:
    ranges: Ranges = []
    for axis, size in enumerate(x.shape[-rank:]):
        length, step, pad, gap = (
            values[axis % len(values)] for values in (kernel, stride or kernel, padding, dilation)
        )
        span = gap * (length - 1) + 1
        last = size + pad - span + (step - 1 if ceil_mode else 0)
        starts = range(-pad, min(last + 1, size) if ceil_mode else last + 1, step)
        ranges.append([[i for i in range(at, at + span, gap) if 0 <= i < size] for at in starts])
    if not all(window for windows in ranges for window in windows):
        raise NotImplementedError  # With dilation, a window may hold nothing but padding.
    return ranges


def _adaptive(rank: int, x: Expression, counts: Sequence[int]) -> Ranges:
    return [
        [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        for size, count in zip(x.shape[-rank:], counts, strict=True)
    ]


def _flattened(x: Expression, rank: int) -> Expression:
    return ex.reshape(x, [*x.shape[:-rank], math.prod(x.shape[-rank:])])


def _max_pool(ranges_of: Any, rank: int, x: Expression, *args: Any) -> list[Expression]:
    if math.prod(x.shape[-rank:]) > _MOST_PIXELS:
        raise NotImplementedError
    ranges, flat = ranges_of(rank, x, *args), _flattened(x, rank)
    windows, shape = Windows.boxes(ranges, x.shape[-rank:]), [*x.shape[:-rank], *map(len, ranges)]
    return [
        ex.reshape(ex.over_windows(kernel, [flat], len(flat.shape) - 1, windows), shape)
        for kernel in ("max", "argmax")
    ]


def _unpool(ranges: Ranges, grad: Expression, x: Expression, indices: Expression) -> Expression:
    rank = len(ranges)
    readers = Windows.boxes(ranges, x.shape[-rank:]).transposed()
    operands = [_flattened(grad, rank), _flattened(indices, rank)]
    return ex.reshape(ex.over_windows("scatter", operands, len(x.shape) - rank, readers), x.shape)


def _sliding_backward(rank: int, grad: Expression, x: Expression, *args: Any) -> Expression:
    return _unpool(_sliding(rank, x, *args[:-1]), grad, x, args[-1])


def _adaptive_backward(
    rank: int, grad: Expression, x: Expression, indices: Expression
) -> Expression:
    return _unpool(_adaptive(rank, x, grad.shape[-rank:]), grad, x, indices)


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _sliding, _rank))
    operator(f"max_pool{_rank}d_with_indices_backward")(partial(_sliding_backward, _rank))
    operator(f"adaptive_max_pool{_rank}d")(partial(_max_pool, _adaptive, _rank))
    operator(f"adaptive_max_pool{_rank}d_backward")(partial(_adaptive_backward, _rank))
