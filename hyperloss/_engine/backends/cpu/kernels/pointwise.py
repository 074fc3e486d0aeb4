"""Elementwise operations."""

from collections.abc import Sequence

from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.ir.views import Level, View, longest_last, merged


def pointwise(
    out: Emitter, kernel: str, result: View, views: Sequence[View], level: Level = Level.THREAD
) -> None:
    if 1 in result.strides:
        inner = result.strides.index(1)
        views = [out.contiguous(view, inner) if view.strides[inner] else view for view in views]
        order = result.order()
        views = [
            view
            if (axis := out.layouts.axis_to_repeat(view, order)) is None
            else out.contiguous(view, inner, axis)
            for view in views
        ]
    runs = merged([result, *views], result.order())
    runs = longest_last(runs[:-1]) + runs[-1:]
    out.listing.add(kernel, [result, *views], runs, level=level, may_overwrite=True)
