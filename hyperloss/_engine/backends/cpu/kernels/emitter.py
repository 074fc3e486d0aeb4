"""What every family of kernels needs: memory for a result, and operands in a given layout."""

import math
from collections.abc import Sequence

from hyperloss._engine.backends.cpu.build import Library
from hyperloss._engine.backends.cpu.instructions import Listing
from hyperloss._engine.backends.cpu.layouts import Layouts
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.views import CONSTANTS, Buffer, Level, View, dense, longest_last, merged

_PER_SET = dense(Buffer(Level.SET, 1), ())


class Emitter:
    def __init__(self, library: Library) -> None:
        self.lanes, self.panel = library.lanes, library.panel
        self.listing, self.layouts = Listing(), Layouts(library.lanes)
        self.constants: list[float] = []
        self.views: dict[Expression, View] = {}  # Of what has been computed.
        self.destinations: dict[Expression, View] = {}  # Where a value would save a copy.

    def constant(self, values: Sequence[float], shape: tuple[int, ...]) -> View:
        buffer = Buffer(Level.THREAD, len(values), CONSTANTS, len(self.constants))
        self.constants += values
        return dense(buffer, shape)

    def fill(self, result: View, value: float) -> None:
        filling = self.constant([value], ()).permuted([None] * len(result.shape), result.shape)
        self.copy(result, filling)

    def whole(self, total: Expression, order: Sequence[int], start: float | None = None) -> View:
        """The memory in which a loop puts `total` together. An accumulator has a `start`."""
        if total not in self.views:
            self.views[total] = self.result(total, [_PER_SET], order)
            if start is not None:
                self.fill(self.views[total], start)
        return self.views[total]

    def accumulator(
        self,
        x: Expression,
        operands: Sequence[View],
        order: Sequence[int],
        total: Expression | None,
    ) -> View:
        """For a kernel that adds to its result: zeros for `x`, or the `total` of a loop."""
        if total is not None:
            return self.whole(total, order, 0)
        self.fill(result := self.result(x, operands, order), 0)
        return result

    def result(self, x: Expression, operands: Sequence[View], order: Sequence[int]) -> View:
        """Memory for `x`, contiguous along the last axis of `order`."""
        level, destination = max([view.level for view in operands]), self.destinations.get(x)
        if destination and level == destination.level:
            long = [axis for axis in order if x.shape[axis] > 1]
            if not long or destination.strides[long[-1]] == 1:
                return destination
        return dense(Buffer(level, x.size), x.shape, order)

    def copy(self, result: View, source: View) -> None:
        if result == source:
            return
        runs = merged([result, source], result.order())
        if not runs or runs[-1][1] in ((1, 1), (1, 0)):
            self.listing.add("copy", [result, source], longest_last(runs[:-1]) + runs[-1:])
            return
        across = [run for run in runs[:-1] if run[1][1] == 1]
        if across and runs[-1][1][0] == 1 and min(across[0][0], runs[-1][0]) > 2:
            runs.remove(across[0])
            self.listing.add("transposed_copy", [result, source], [*runs[:-1], across[0], runs[-1]])
        else:
            self.listing.add("strided_copy", [result, source], longest_last(runs))

    def copied(self, view: View, order: Sequence[int]) -> View:
        result = dense(Buffer(view.level, math.prod(view.shape)), view.shape, order)
        self.copy(result, view)
        return result

    def contiguous(self, view: View, axis: int, repeated: int | None = None) -> View:
        """The same values with stride 1 along `axis`.

        Other axes that are broadcast stay so, but for one that is `repeated` in memory.
        """
        axis %= len(view.shape)
        if view.is_contiguous_along(axis) and repeated is None:
            return view
        key, sources = view.canonical(axis, repeated)
        return self.arranged(key, range(len(key.shape))).permuted(sources, view.shape)

    def arranged(self, view: View, order: Sequence[int]) -> View:
        """A copy whose axes lie in memory in this `order`. It is made once, for all its users."""
        key = view.permuted(order, [view.shape[axis] for axis in order])
        if key not in self.layouts.copies:
            self.layouts.copies[key] = self.copied(key, range(len(key.shape)))
        sources = [order.index(axis) for axis in range(len(order))]
        return self.layouts.copies[key].permuted(sources, view.shape)
