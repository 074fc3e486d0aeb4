"""Choosing which axis of each result runs along the vectors, by an estimate of the cycles.

A batch of activations may lie with its features together, or its samples. Wide layers do best with
the first, and a layer with two outputs would then fill two lanes of sixteen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hyperloss._engine.ir.expressions import Expression, Shape
from hyperloss._engine.ir.views import Level, View, dense, merged

ROWS, COLUMNS, DEPTH = -2, -1, 0  # The axis of a product that runs along the vectors.

_ON_IMAGES = ("convolution", "weight_gradient", "sparse_convolution", "sampled_gradient")

_ROW_CYCLES = 1.5  # To start a row of an elementwise kernel.
_TOTAL_CYCLES = 4  # To add up the lanes of a vector.
_HOISTED = 0.05  # The share of a copy's cost that counts if an outer loop makes it.


@dataclass
class Layouts:
    lanes: int
    # For some expressions, the axis that their users would have contiguous.
    wanted: dict[Expression, int] = field(default_factory=dict)
    # The contiguous copies that were made so far, by `View.canonical`.
    copies: dict[View, View] = field(default_factory=dict)

    def look_ahead(self, forms: dict[Expression, Expression]) -> None:
        """Fill in `wanted`, going from each expression back to its operands."""
        wanted = self.wanted
        for expression, form in reversed(forms.items()):
            axis, rank = wanted.get(expression), len(form.shape)
            wishes: list[tuple[Expression, int | None]] = []
            if form.kind == "product":
                rows, columns = form.shape[-2:]
                depth = form.args[0].shape[-1]
                costs = {
                    way: self._multiplying(way, rows, columns, depth)
                    for way in (COLUMNS, ROWS, DEPTH)
                }
                if axis is not None:
                    unwanted = ROWS if axis == rank - 1 else COLUMNS
                    costs[unwanted] += self._transposing((rows, columns), 1, 0)
                way = min(costs, key=costs.__getitem__)
                # A thin product can afford either layout.
                if way != DEPTH and 2 * min(rows, columns) > self.lanes:
                    wishes = [(form.args[way == COLUMNS], rank + way)]
                wishes += [(arg, axis) for arg in form.args[2:]]
            elif form.kind in _ON_IMAGES:
                images = [arg for arg in form.args if len(arg.shape) == 4]
                wishes = [(arg, 0 if arg.shape[0] > 1 else 3) for arg in images]
            elif axis is None:
                continue
            elif form.kind in ("pointwise", "cat", "slice", "windows"):
                wishes = [(arg, axis) for arg in form.args]
            elif form.kind == "axes":
                wishes = [(form.args[0], form.option[axis])]
            elif form.kind == "reshape" and axis == rank - 1:
                wishes = [(form.args[0], len(form.args[0].shape) - 1)]
            elif form.kind == "reshape" and axis == 0 and form.shape[0] == form.args[0].shape[0]:
                wishes = [(form.args[0], 0)]
            for arg, wish in wishes:
                if wish is not None and arg.shape[wish] > 1:
                    wanted.setdefault(arg, wish)

    def for_product(
        self, expression: Expression, form: Expression, views: Sequence[View], into: View | None
    ) -> int:
        """ROWS, COLUMNS or DEPTH. `into` is a result whose layout is fixed."""
        left, right, *others = views
        (rows, depth), columns, rank = left.shape[-2:], right.shape[-1], len(left.shape)
        level, stack = max(view.level for view in views), math.prod(left.shape[:-2])
        costs: dict[int, float] = {}
        for way, operand in ((COLUMNS, right), (ROWS, left)):
            if into is None or into.is_contiguous_along(way):
                copied = [operand, *[view for view in others if view.strides[way]]]
                costs[way] = sum(self._copying(view, rank + way, level) for view in copied)
                costs[way] += self._copying_later(expression, rank + way)
        if len(others) < 2 and not form.option:
            costs[DEPTH] = self._copying(left, rank - 1, level)
            costs[DEPTH] += self._copying(right, rank - 2, level)
        return min(
            costs, key=lambda way: costs[way] + stack * self._multiplying(way, rows, columns, depth)
        )

    def for_pointwise(self, expression: Expression, views: Sequence[View]) -> list[int]:
        """The order of the result's axes in memory."""
        shape = expression.shape
        leader = max(views, key=lambda view: (_span(view), view.level))
        order = leader.order()
        long = [axis for axis in reversed(order) if shape[axis] > 1]
        if len(long) < 2:
            return leader.order(*long)
        if all(view.strides[long[0]] in (0, 1) for view in views) and shape[long[0]] >= self.lanes:
            return leader.order(long[0])
        level = max(view.level for view in views)

        def cycles(inner: int) -> float:
            order = leader.order(inner)
            result = dense(leader.buffer, shape, order)
            kept = [view for view in views if view.strides[inner] in (0, 1)]
            as_is = [view for view in kept if self.axis_to_repeat(view, order) is None]
            columns = merged([result, *as_is], order)[-1][0]
            copying = sum(self._copying(view, inner, level) for view in views if view not in kept)
            computing = expression.size / columns * (self._vectors(columns) + _ROW_CYCLES)
            return copying + computing + self._copying_later(expression, inner) / 2

        return leader.order(min(long, key=cycles))

    def is_ragged(self, length: int) -> bool:
        """Whether rows of this length leave many lanes empty."""
        return length % self.lanes != 0 and length < 2 * self.lanes

    def axis_to_repeat(self, view: View, order: Sequence[int]) -> int | None:
        """If the innermost axis is ragged, and `view` is broadcast along the next, that next one.

        With a small copy of `view` that repeats its values, the two axes make one long row.
        """
        long = [axis for axis in order if view.shape[axis] > 1]
        if len(long) < 3 or not self.is_ragged(view.shape[long[-1]]):
            return None
        is_small = 4 * _span(view) * view.shape[long[-2]] <= math.prod(view.shape)
        is_broadcast = view.strides[long[-1]] and not view.strides[long[-2]]
        return long[-2] if is_small and is_broadcast else None

    def _vectors(self, length: int) -> int:
        return -(-length // self.lanes)

    def _multiplying(self, way: int, rows: int, columns: int, depth: int) -> float:
        if way == DEPTH:
            return rows * columns * (self._vectors(depth) + _TOTAL_CYCLES)
        if way == ROWS:
            rows, columns = columns, rows
        vectors = self._vectors(columns)
        # Two multiplications a cycle, given eight sums that do not wait for each other.
        return max(rows * vectors, 8) * (depth / 2 + 1) * (1.25 if vectors == 1 else 1)

    def _transposing(self, shape: Shape, inner: int, other: int) -> float:
        blocks = self._vectors(shape[inner]) * self._vectors(shape[other])
        matrices = math.prod(shape) / (shape[inner] * shape[other])
        return min(matrices * blocks * 3.5 * self.lanes, math.prod(shape))

    def _copying(self, view: View, inner: int, level: Level) -> float:
        """The cycles to make `view` contiguous along `inner`, for an instruction at `level`."""
        if view.is_contiguous_along(inner):
            return 0
        key = view.canonical(inner)[0]
        if key in self.copies:
            return 0
        transposes = key.strides[-2:-1] == (1,)
        cycles = self._transposing(key.shape, -1, -2) if transposes else math.prod(key.shape)
        return cycles * (_HOISTED if view.level < level else 1)

    def _copying_later(self, expression: Expression, inner: int) -> float:
        """The cycles that its users spend on a copy, if it is contiguous along `inner`."""
        wanted = self.wanted.get(expression, inner)
        return 0 if wanted == inner else self._transposing(expression.shape, wanted, inner)


def _span(view: View) -> int:
    """How many different elements it has."""
    return math.prod(
        [size for size, stride in zip(view.shape, view.strides, strict=True) if stride]
    )
