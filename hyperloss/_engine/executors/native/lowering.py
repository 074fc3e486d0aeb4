"""From `expressions` to instructions: giving each value its memory, and a kernel that fills it."""

import math
from collections.abc import Sequence

from hyperloss._engine.executors.native import expressions as ex
from hyperloss._engine.executors.native.blocking import Loop, loops_for
from hyperloss._engine.executors.native.expressions import Expression
from hyperloss._engine.executors.native.fusion import fused
from hyperloss._engine.executors.native.instructions import Listing
from hyperloss._engine.executors.native.layouts import COLUMNS, DEPTH, ROWS, Layouts
from hyperloss._engine.executors.native.translation import Translation
from hyperloss._engine.executors.native.views import (
    CONSTANTS,
    Buffer,
    Level,
    Run,
    View,
    dense,
    merged,
)
from hyperloss._engine.graph.graph import Graph


class Lowering:
    """The instructions for one graph.

    A run's tensors are the arenas, the `constants`, the outputs that are not None, and then the
    inputs at the positions in `used`.
    """

    def __init__(self, graph: Graph, translation: Translation, lanes: int) -> None:
        self.listing = Listing()
        self.constants: list[float] = []
        self.used: list[int] = []
        self._graph, self._dtype, self._layouts = graph, translation.dtype, Layouts(lanes)
        self._views: dict[Expression, View] = {}
        self._destinations: dict[Expression, View] = {}  # Where a value would save a copy.

        pairs = zip(translation.outputs, graph.outputs, strict=True)
        outputs = [(x, value.dtype) for x, value in pairs if x is not None and value is not None]
        tensors = [
            dense(Buffer(Level.SET, x.size, CONSTANTS + 1 + i), x.shape)
            for i, (x, _) in enumerate(outputs)
        ]
        self._first_input = CONSTANTS + 1 + len(outputs)
        for (x, dtype), tensor in zip(outputs, tensors, strict=True):
            if dtype == self._dtype:
                self._direct(x, tensor)
        conditions = [ex.pointwise("eq", x, 0) for x in dict.fromkeys(translation.failures)]
        roots = [*conditions, *(x for x, _ in outputs)]
        self.loops = loops_for(roots)
        for loop in self.loops:
            self._loop(loop)
        self._compute(roots)
        for x in conditions:
            self.listing.add("assertion", [self._views[x]], [])
        for (x, dtype), tensor in zip(outputs, tensors, strict=True):
            if dtype == self._dtype:
                self._copy(tensor, self._views[x])
            else:
                row = self._copied(self._views[x], range(len(x.shape)))
                self.listing.add(f"write {dtype}", [tensor, row], [(x.size, (1, 1))])

    def _direct(self, x: Expression, destination: View) -> None:
        """Ask for `x` to be computed at `destination`, through any views and concatenations."""
        if self._destinations.setdefault(x, destination) is not destination:
            return
        if 1 in destination.strides:
            self._layouts.wanted.setdefault(x, destination.strides.index(1))
        if x.kind == "cat":
            for part, place in zip(x.args, _parts(x, destination), strict=True):
                self._direct(part, place)
        elif x.kind == "axes" and x.size == x.args[0].size:
            shape = x.args[0].shape
            sources = [
                x.option.index(axis) if axis in x.option else None for axis in range(len(shape))
            ]
            self._direct(x.args[0], destination.permuted(sources, shape))
        elif x.kind == "reshape" and (inner := destination.reshaped(x.args[0].shape)):
            self._direct(x.args[0], inner)

    def _compute(self, roots: Sequence[Expression], sums: Sequence[Expression] = ()) -> None:
        """Give each root a view. Of the products in `sums`, only the operands are computed."""
        forms = fused(ex.in_order([*roots, *sums], self._views), [*roots, *sums])
        self._layouts.look_ahead(forms)
        for x, form in forms.items():
            if len(form.args) == 4:  # Fusion may have made up a product's addend.
                self._compute(form.args)
            if x not in sums:
                self._views[x] = self._evaluate(x, form, [self._views[arg] for arg in form.args])

    def _evaluate(self, x: Expression, form: Expression, views: list[View]) -> View:
        option, shape = form.option, form.shape
        match form.kind:
            case "argument":
                return self._argument(x)
            case "constant":
                self.constants += map(float.fromhex, option)
                return dense(
                    Buffer(Level.THREAD, x.size, CONSTANTS, len(self.constants) - x.size), shape
                )
            case "axes":
                return views[0].permuted(option, shape)
            case "slice":
                return views[0].narrowed(option[0], option[1], shape[option[0]], option[2])
            case "window":
                return views[0].window(option, shape[option])
            case "reshape":
                return views[0].reshaped(shape) or dense(
                    self._copied(views[0], range(len(views[0].shape))).buffer, shape
                )
            case "pointwise":
                result = self._result(x, views, self._layouts.for_pointwise(x, views))
                self._pointwise(option, result, views)
                return result
            case "reduce":
                return self._reduce(x, views[0])
            case "product":
                return self._product(x, form, views)
            case "cat":
                result = self._result(x, views, self._cat_order(x, views))
                for view, place in zip(views, _parts(x, result), strict=True):
                    self._copy(place, view)
                return result
            case "gather":
                result = self._result(x, views, range(len(shape)))
                self._indexed("gather", [result, *views], 1, option)
                return result
            case _:
                result = self._result(x, views, range(len(shape)))
                self._copy(result, views[0])
                self._indexed(option[1], [result, views[2], views[1]], 0, option[0])
                return result

    def _argument(self, x: Expression) -> View:
        level, dtype = Level.SET if x.per_set else Level.THREAD, self._graph.inputs[x.option].dtype
        view = dense(Buffer(level, x.size, self._first_input + len(self.used)), x.shape)
        self.used.append(x.option)
        if dtype == self._dtype:
            return view
        converted = dense(Buffer(level, x.size), x.shape)
        self.listing.add(f"read {dtype}", [converted, view], [(x.size, (1, 1))])
        return converted

    def _result(self, x: Expression, operands: Sequence[View], order: Sequence[int]) -> View:
        """Memory for `x`, contiguous along the last axis of `order`."""
        level, destination = max([view.level for view in operands]), self._destinations.get(x)
        if destination and level == destination.level:
            long = [axis for axis in order if x.shape[axis] > 1]
            if not long or destination.strides[long[-1]] == 1:
                return destination
        return dense(Buffer(level, x.size), x.shape, order)

    def _cat_order(self, x: Expression, views: list[View]) -> Sequence[int]:
        if destination := self._destinations.get(x):  # Its parts may be there already.
            return destination.order()
        order = max(views, key=lambda view: (view.level, math.prod(view.shape))).order()
        return sorted(order, key=lambda axis: axis == self._layouts.wanted.get(x))

    def _copy(self, result: View, source: View) -> None:
        if result == source:
            return
        runs = merged([result, source], result.order())
        if not runs or runs[-1][1] in ((1, 1), (1, 0)):
            self.listing.add("copy", [result, source], _longest_last(runs[:-1]) + runs[-1:])
            return
        across = [run for run in runs[:-1] if run[1][1] == 1]
        if across and runs[-1][1][0] == 1 and min(across[0][0], runs[-1][0]) > 2:
            runs.remove(across[0])
            self.listing.add("transposed_copy", [result, source], [*runs[:-1], across[0], runs[-1]])
        else:
            self.listing.add("strided_copy", [result, source], _longest_last(runs))

    def _copied(self, view: View, order: Sequence[int]) -> View:
        result = dense(Buffer(view.level, math.prod(view.shape)), view.shape, order)
        self._copy(result, view)
        return result

    def _contiguous(self, view: View, axis: int) -> View:
        """The same values with stride 1 along `axis`. Other axes that are broadcast stay so."""
        axis %= len(view.shape)
        if view.is_contiguous_along(axis):
            return view
        key, sources = view.canonical(axis)
        if key not in self._layouts.copies:
            self._layouts.copies[key] = self._copied(key, range(len(key.shape)))
        return self._layouts.copies[key].permuted(sources, view.shape)

    def _pointwise(
        self, kernel: str, result: View, views: Sequence[View], level: Level = Level.THREAD
    ) -> None:
        if 1 in result.strides:
            inner = result.strides.index(1)
            views = [
                self._contiguous(view, inner) if view.strides[inner] else view for view in views
            ]
        runs = merged([result, *views], result.order())
        runs = _longest_last(runs[:-1]) + runs[-1:]
        self.listing.add(kernel, [result, *views], runs, level=level, may_overwrite=True)

    def _reduce(self, x: Expression, view: View) -> View:
        """One kernel takes the axes that lie together in memory. The outermost go first."""
        kernel, over = x.option[0], {axis for axis in x.option[1] if view.shape[axis] > 1}
        while over:
            if 1 not in view.strides:
                view = self._contiguous(
                    view, max(range(len(view.shape)), key=view.shape.__getitem__)
                )
            order = [axis for axis in view.order(view.strides.index(1)) if view.shape[axis] > 1]
            group = [next(axis for axis in order if axis in over)]
            for axis in order[order.index(group[0]) + 1 :]:
                if (
                    axis not in over
                    or view.strides[group[-1]] != view.strides[axis] * view.shape[axis]
                ):
                    break
                group.append(axis)
            over -= set(group)
            shape = tuple([1 if axis in group else size for axis, size in enumerate(view.shape)])
            result = (
                dense(Buffer(view.level, math.prod(shape)), shape, order)
                if over
                else self._result(x, [view], order)
            )
            reduced = math.prod(view.shape) // math.prod(shape), (0, view.strides[group[-1]])
            kept = merged([result, view], order)
            if reduced[1][1] == 1:
                runs = [*_longest_last(kept), reduced]
            else:
                runs = [*kept[:-1], reduced, kept[-1]]
            self.listing.add(kernel, [result, view], runs)
            view = result
        return view

    def _product(
        self,
        x: Expression,
        form: Expression,
        views: list[View],
        total: Expression | None = None,
        level: Level = Level.THREAD,
    ) -> View:
        """With a `total`, the product is added to that accumulator."""
        way = self._layouts.for_product(x, form, views, self._views.get(total) if total else None)
        stack = list(range(len(x.shape) - 2))
        by_rows = way == ROWS or (way == DEPTH and self._layouts.wanted.get(x) == len(stack))
        order = [
            *stack,
            *((len(stack) + 1, len(stack)) if by_rows else (len(stack), len(stack) + 1)),
        ]
        result = self._accumulator(total, order, 0) if total else self._result(x, views, order)
        operands = [result, *views, *([result] if total else [])]
        # The kernels have their vectors along the columns, and dot products go down the rows.
        if way == ROWS or (way == DEPTH and x.shape[-2] < x.shape[-1]):
            operands = [
                view.transposed() for view in (operands[0], operands[2], operands[1], *operands[3:])
            ]
        if way == DEPTH:
            operands[1:3] = (
                self._contiguous(operands[1], COLUMNS),
                self._contiguous(operands[2], ROWS),
            )
        else:
            for i in range(2, len(operands)):
                if i != 3 or operands[i].strides[COLUMNS]:
                    operands[i] = self._contiguous(operands[i], COLUMNS)
        matrix = [
            (operands[0].shape[axis], tuple([view.strides[axis] for view in operands]))
            for axis in (ROWS, COLUMNS)
        ]
        kernel, depth = "dot_products" if way == DEPTH else "product", views[0].shape[-1]
        self.listing.add(
            kernel, operands, merged(operands, stack) + matrix, depth, form.option, level
        )
        return result

    def _indexed(self, kernel: str, views: list[View], indexed: int, axis: int) -> None:
        """`views` are the result, the source and the index, which picks from `views[indexed]`."""
        table, shape = views[indexed], views[2].shape
        views[indexed] = table.with_axes(shape, ex.resized(table.strides, axis, 0))
        runs = merged(views, range(len(shape)))
        # Writes to one place keep their order, since they differ along the indexed axis alone.
        runs = _longest_last(runs[:-1]) + runs[-1:]
        self.listing.add(kernel, views, runs, table.shape[axis], table.strides[axis])

    def _accumulator(self, total: Expression, order: Sequence[int], start: float) -> View:
        if total not in self._views:
            self._compute([filling := ex.full(total.shape, start)])
            self._views[total] = self._result(total, [_PER_SET], order)
            self._copy(self._views[total], self._views[filling])
        return self._views[total]

    def _loop(self, loop: Loop) -> None:
        self._compute(loop.operands)
        with self.listing.repeated(loop.rounds):
            self._block(loop, loop.body, Level.BLOCK)
        self._views = {x: view for x, view in self._views.items() if view.level < Level.BLOCK}
        self._destinations = {x: view for x, view in self._destinations.items() if not view.step}
        copies = self._layouts.copies
        self._layouts.copies = {
            key: view for key, view in copies.items() if view.level < Level.BLOCK
        }
        if loop.tail:
            self._block(loop, loop.tail, Level.SET)

    def _block(self, loop: Loop, parts: list[Expression], level: Level) -> None:
        """Compute one block's part of each target, and put it with the others."""
        places = {}
        for (total, samples), part in zip(loop.targets.items(), parts, strict=True):
            if samples is not None:
                if total not in self._views:
                    self._views[total] = self._result(total, [_PER_SET], range(len(total.shape)))
                whole, axis = (
                    self._views[total].reshaped(samples.split(total.shape)),
                    samples.axis + 1,
                )
                assert whole is not None  # Splitting an axis needs no copy.
                length = part.shape[axis]
                last = whole.narrowed(axis, whole.shape[axis] - length, length)
                places[total] = whole.window(axis, length) if level == Level.BLOCK else last
                self._direct(part, places[total])
            elif total in self._layouts.wanted:
                self._layouts.wanted[part] = self._layouts.wanted[total]
        pairs = list(zip(loop.targets, parts, strict=True))
        products = [part for total, part in pairs if total not in places and part.kind == "product"]
        self._compute([part for part in parts if part not in products], products)
        for total, part in pairs:
            if total in places:
                self._copy(places[total], self._views[part])
            elif part in products:
                self._product(part, part, [self._views[arg] for arg in part.args], total, level)
            else:
                kernel, start = ("add", 0) if part.option[0] == "sum" else ("maximum", -math.inf)
                view = self._views[part]
                so_far = self._accumulator(total, view.order(), start)
                self._pointwise(kernel, so_far, [so_far, view], level)


_PER_SET = dense(Buffer(Level.SET, 1), ())


def _parts(x: Expression, whole: View) -> list[View]:
    """Where each operand of a concatenation lies in it."""
    parts, start = [], 0
    for part in x.args:
        parts.append(whole.narrowed(x.option, start, part.shape[x.option]))
        start += part.shape[x.option]
    return parts


def _longest_last(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run[0])
