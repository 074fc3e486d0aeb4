"""From `expressions` to instructions: giving each value its memory, and a kernel that fills it."""

import math
from collections.abc import Callable, Sequence

from hyperloss._engine.backends.cpu.blocking import Loop, loops_for
from hyperloss._engine.backends.cpu.build import Library
from hyperloss._engine.backends.cpu.fusion import fused
from hyperloss._engine.backends.cpu.kernels import convolutions, products, sparse, windows
from hyperloss._engine.backends.cpu.kernels.emitter import Emitter
from hyperloss._engine.backends.cpu.kernels.movement import indexed, ranking
from hyperloss._engine.backends.cpu.kernels.pointwise import pointwise
from hyperloss._engine.backends.cpu.kernels.reductions import reduce
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.translation import Translation
from hyperloss._engine.ir.views import CONSTANTS, Buffer, Level, View, dense
from hyperloss._engine.trace.graph import Graph

# Those that sum over the samples also take the accumulator of a loop, and the loop's level.
_FAMILIES: dict[str, Callable[..., View]] = {
    "product": products.product,
    "convolution": convolutions.convolution,
    "weight_gradient": convolutions.weight_gradient,
    "sparse_convolution": sparse.convolution,
    "sampled_gradient": sparse.sampled_gradient,
    "windows": windows.over_windows,
}


class Lowering:
    """The instructions for one graph.

    A run's tensors are the arenas, the `constants`, the outputs that are not None, and then the
    inputs at the positions in `used`.
    """

    def __init__(
        self, graph: Graph, translation: Translation, library: Library, in_blocks: bool
    ) -> None:
        self.out = Emitter(library)
        self.used: list[int] = []
        self._padded: set[Expression] = set()
        self._graph, self._dtype = graph, translation.dtype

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
        if in_blocks:
            for loop in loops_for(roots):
                self._loop(loop)
        self._compute(roots)
        for x in conditions:
            self.out.listing.add("assertion", [self.out.views[x]], [])
        for (x, dtype), tensor in zip(outputs, tensors, strict=True):
            if dtype == self._dtype:
                self.out.copy(tensor, self.out.views[x])
            else:
                row = self.out.copied(self.out.views[x], range(len(x.shape)))
                self.out.listing.add(f"write {dtype}", [tensor, row], [(x.size, (1, 1))])

    def _direct(self, x: Expression, destination: View) -> None:
        """Ask for `x` to be computed at `destination`, through any views and concatenations."""
        if self.out.destinations.setdefault(x, destination) is not destination:
            return
        if 1 in destination.strides:
            self.out.layouts.wanted.setdefault(x, destination.strides.index(1))
        if x.kind == "cat":
            for part, place in zip(x.args, _parts(x, destination), strict=True):
                self._direct(part, place)
        elif x.kind in ("axes", "reshape") and (inner := destination.of_operand(x)):
            self._direct(x.args[0], inner)

    def _compute(self, roots: Sequence[Expression], sums: Sequence[Expression] = ()) -> None:
        """Give each root a view. Of the products in `sums`, only the operands are computed."""
        order = ex.in_order([*roots, *sums], self.out.views)
        forms = fused(order, [*roots, *sums])
        self.out.layouts.look_ahead(forms)
        self._padded |= {x.args[-1] for x in order if x.kind.endswith("convolution")}
        for x, form in forms.items():
            if len(form.args) == 4:  # Fusion may have made up a product's addend.
                self._compute(form.args)
            if x not in sums:
                operands = [self.out.views[arg] for arg in form.args]
                self.out.views[x] = self._evaluate(x, form, operands)

    def _evaluate(self, x: Expression, form: Expression, views: list[View]) -> View:
        option, shape = form.option, form.shape
        match form.kind:
            case "argument":
                return self._argument(x)
            case "constant":
                return self.out.constant(list(map(float.fromhex, option)), shape)
            case "axes":
                return views[0].permuted(option, shape)
            case "slice":
                return views[0].narrowed(option[0], option[1], shape[option[0]], option[2])
            case "window":
                return views[0].window(option, shape[option])
            case "reshape":
                return views[0].reshaped(shape) or self._reshaped_copy(x, views[0])
            case "pointwise":
                result = self.out.result(x, views, self.out.layouts.for_pointwise(x, views))
                pointwise(self.out, option, result, views)
                return result
            case "reduce":
                return reduce(self.out, x, views)
            case kind if kind in _FAMILIES:
                return _FAMILIES[kind](self.out, x, form, views)
            case "cat":
                result = self.out.result(x, views, self._cat_order(x, views))
                for view, place in zip(views, _parts(x, result), strict=True):
                    self.out.copy(place, view)
                if x in self._padded:  # Backward reads the images there, so the originals can go.
                    for part, place in zip(x.args, _parts(x, result), strict=True):
                        is_relu = ex.is_pointwise(part, "relu")
                        if is_relu and place.level == self.out.views[part].level:
                            self.out.views[part] = place
                return result
            case "gather":
                # Rows of a few features would leave the lanes of later kernels empty.
                is_thin = 4 * shape[-1] <= self.out.lanes < shape[option]
                order = sorted(range(len(shape)), key=lambda axis: is_thin and axis == option)
                result = self.out.result(x, views, order)
                indexed(self.out, "gather", [result, *views], 1, option)
                return result
            case "ranking":
                result = self.out.result(x, views, views[0].order())
                ranking(self.out, result, views[0], *option)
                return result
            case _:  # A scatter.
                result = self.out.result(x, views, range(len(shape)))
                self.out.copy(result, views[0])
                indexed(self.out, option[1], [result, views[2], views[1]], 0, option[0])
                return result

    def _argument(self, x: Expression) -> View:
        level, dtype = Level.SET if x.per_set else Level.THREAD, self._graph.inputs[x.option].dtype
        view = dense(Buffer(level, x.size, self._first_input + len(self.used)), x.shape)
        self.used.append(x.option)
        if dtype == self._dtype:
            return view
        converted = dense(Buffer(level, x.size), x.shape)
        self.out.listing.add(f"read {dtype}", [converted, view], [(x.size, (1, 1))])
        return converted

    def _reshaped_copy(self, x: Expression, view: View) -> View:
        """The first axis stays the innermost if it is so now, as the samples of images are."""
        keeps_first = view.strides[0] == 1 and x.shape[0] == view.shape[0]
        order = [*range(keeps_first, len(x.shape)), *range(keeps_first)]
        result = dense(Buffer(view.level, x.size), x.shape, order)
        place = result.reshaped(view.shape)
        assert place is not None
        self.out.copy(place, view)
        return result

    def _cat_order(self, x: Expression, views: list[View]) -> Sequence[int]:
        if destination := self.out.destinations.get(x):  # Its parts may be there already.
            return destination.order()
        order = max(views, key=lambda view: (view.level, math.prod(view.shape))).order()
        return sorted(order, key=lambda axis: axis == self.out.layouts.wanted.get(x))

    def _loop(self, loop: Loop) -> None:
        out, layouts = self.out, self.out.layouts
        self._compute(loop.operands)
        with out.listing.repeated(loop.rounds):
            self._block(loop, loop.body, Level.BLOCK)
        # What belongs to one block is gone after the loop.
        out.views = {x: view for x, view in out.views.items() if view.level < Level.BLOCK}
        out.destinations = {x: view for x, view in out.destinations.items() if not view.step}
        layouts.copies = {x: view for x, view in layouts.copies.items() if view.level < Level.BLOCK}
        if loop.tail:
            self._block(loop, loop.tail, Level.SET)

    def _block(self, loop: Loop, parts: list[Expression], level: Level) -> None:
        """Compute one block's part of each target, and put it with the others."""
        places = {}
        for (total, samples), part in zip(loop.targets.items(), parts, strict=True):
            if samples is not None:
                unsplit = self.out.whole(total, range(len(total.shape)))
                whole, axis = unsplit.reshaped(samples.split(total.shape)), samples.axis + 1
                assert whole is not None  # Splitting an axis needs no copy.
                length = part.shape[axis]
                last = whole.narrowed(axis, whole.shape[axis] - length, length)
                places[total] = whole.window(axis, length) if level == Level.BLOCK else last
                self._direct(part, places[total])
            elif total in self.out.layouts.wanted:
                self.out.layouts.wanted[part] = self.out.layouts.wanted[total]
        pairs = list(zip(loop.targets, parts, strict=True))
        products = [part for total, part in pairs if total not in places and part.kind in _FAMILIES]
        self._compute([part for part in parts if part not in products], products)
        for total, part in pairs:
            if total in places:
                self.out.copy(places[total], self.out.views[part])
            elif part in products:
                operands = [self.out.views[arg] for arg in part.args]
                _FAMILIES[part.kind](self.out, part, part, operands, total, level)
            else:
                kernel, start = ("add", 0) if part.option[0] == "sum" else ("maximum", -math.inf)
                view = self.out.views[part]
                so_far = self.out.whole(total, view.order(), start)
                pointwise(self.out, kernel, so_far, [so_far, view], level)


def _parts(x: Expression, whole: View) -> list[View]:
    """Where each operand of a concatenation lies in it."""
    parts, start = [], 0
    for part in x.args:
        parts.append(whole.narrowed(x.option, start, part.shape[x.option]))
        start += part.shape[x.option]
    return parts
