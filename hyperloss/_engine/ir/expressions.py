"""The few kinds of operation that every ATen operator is reduced to.

An expression has a shape, but no strides and no dtype: integers and bools are held as floats.
Equal expressions are one object, so work that a graph repeats is done once.
"""

import itertools
import math
import threading
from collections.abc import Container, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from hyperloss._engine.ir.geometry import Slides, Windows

Shape = tuple[int, ...]

_SERIALS = itertools.count()


class _Existing(threading.local):
    def __init__(self) -> None:
        self.by_key: WeakValueDictionary[Any, Expression] = WeakValueDictionary()


_EXISTING = _Existing()


def start_afresh() -> None:
    """Forget earlier graphs' expressions, whose `serial` would change the order of instructions."""
    _EXISTING.by_key.clear()


class Expression:
    """One tensor of one set. Each function below makes one `kind`, and describes its `option`."""

    __slots__ = ("__weakref__", "args", "kind", "option", "per_set", "serial", "shape", "size")

    def __init__(self, kind: str, args: Sequence["Expression"], shape: Shape, option: Any) -> None:
        self.kind, self.args, self.shape, self.option = kind, tuple(args), shape, option
        self.size, self.serial = math.prod(shape), next(_SERIALS)
        self.per_set: bool = any([arg.per_set for arg in args])  # noqa: C419

    def __add__(self, other: "Operand") -> "Expression":
        return pointwise("add", self, other)

    def __sub__(self, other: "Operand") -> "Expression":
        return pointwise("sub", self, other)

    def __mul__(self, other: "Operand") -> "Expression":
        return pointwise("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Expression":
        return pointwise("div", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return pointwise("sub", other, self)

    def __rtruediv__(self, other: float) -> "Expression":
        return pointwise("div", other, self)

    def __neg__(self) -> "Expression":
        return self * -1

    def __lt__(self, other: "Operand") -> "Expression":
        return pointwise("lt", self, other)

    def __le__(self, other: "Operand") -> "Expression":
        return pointwise("le", self, other)

    def __gt__(self, other: "Operand") -> "Expression":
        return pointwise("lt", other, self)

    def __ge__(self, other: "Operand") -> "Expression":
        return pointwise("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Expression | float

# The kinds that only give another look at the same memory, where its strides allow.
VIEWS = frozenset({"axes", "reshape", "slice", "window"})


def make(
    kind: str, args: Sequence[Expression], shape: Sequence[int], option: Any = None
) -> Expression:
    key = kind, tuple(map(id, args)), tuple(shape), option
    found = _EXISTING.by_key.get(key)
    if found is None:
        found = _EXISTING.by_key[key] = Expression(kind, args, key[2], option)
    return found


def in_order(roots: Iterable[Expression], known: Container[Expression] = ()) -> list[Expression]:
    """The roots and all that they need beyond the `known` expressions, operands first."""
    found: set[Expression] = set()
    pending = list(roots)
    while pending:
        expression = pending.pop()
        if expression not in found and expression not in known:
            found.add(expression)
            pending += expression.args
    return sorted(found, key=lambda expression: expression.serial)


def argument(position: int, shape: Shape, per_set: bool) -> Expression:
    """The graph's input at `position`."""
    expression = Expression("argument", (), shape, position)
    expression.per_set = per_set
    return expression


def constant(values: Sequence[float], shape: Shape = ()) -> Expression:
    """The option holds the values as text, in which NaN equals itself and the two zeros differ."""
    return make("constant", (), shape, tuple([float(value).hex() for value in values]))


def full(shape: Sequence[int], value: Operand) -> Expression:
    """`value`, broadcast to `shape`."""
    value = value if isinstance(value, Expression) else constant([value])
    if value.shape == shape:
        return value
    return axes(value, [*[None] * (len(shape) - len(value.shape)), *range(len(value.shape))], shape)


def is_number(expression: Expression, value: float) -> bool:
    inner = expression.args[0] if expression.kind == "axes" else expression
    return inner.kind == "constant" and inner.option == (float(value).hex(),)


def axes(
    x: Expression, sources: Sequence[int | None], shape: Sequence[int] | None = None
) -> Expression:
    """Permute, squeeze, unsqueeze and expand. Each axis comes from one of `x`, or is broadcast."""
    if shape is None:
        shape = [1 if axis is None else x.shape[axis] for axis in sources]
    sources = [None if axis is None or x.shape[axis] == 1 else axis for axis in sources]
    if x.kind == "axes":
        x, sources = x.args[0], [None if axis is None else x.option[axis] for axis in sources]
    if tuple(shape) == x.shape and all(a == i or shape[i] == 1 for i, a in enumerate(sources)):
        return x
    return make("axes", [x], shape, tuple(sources))


def before_reshape(x: Expression) -> Expression:
    """The same elements in the same order, in the shape that they were computed in."""
    if x.kind == "axes" and x.size == x.args[0].size:
        sources = [axis for axis in x.option if axis is not None]
        x = x.args[0] if sources == sorted(sources) else x
    return x.args[0] if x.kind == "reshape" else x


def reshape(x: Expression, shape: Sequence[int]) -> Expression:
    x = before_reshape(x)
    if x.kind == "axes" and x.args[0].size == 1:
        return axes(x.args[0], [None] * len(shape), shape)
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in long] == [size for size in shape if size != 1]:
        remaining = iter(long)
        return axes(x, [None if size == 1 else next(remaining) for size in shape])
    return make("reshape", [x], shape)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    return *shape[:axis], *sizes, *shape[axis + 1 :]


def narrow(x: Expression, axis: int, start: int, length: int, step: int = 1) -> Expression:
    """The option is `(axis, start, step)`."""
    if length == x.shape[axis]:
        return x
    if x.kind == "cat" and x.option == axis:
        begin = start
        for part in x.args:
            if begin >= 0 and begin + (length - 1) * step < part.shape[axis]:
                return narrow(part, axis, begin, length, step)
            begin -= part.shape[axis]
    return make("slice", [x], resized(x.shape, axis, length), (axis, start, step))


def cat(parts: Sequence[Expression], axis: int) -> Expression:
    if len(parts) == 1:
        return parts[0]
    length = sum(part.shape[axis] for part in parts)
    return make("cat", parts, resized(parts[0].shape, axis, length), axis)


def broadcast(*operands: Operand) -> list[Expression]:
    shapes = [x.shape[::-1] for x in operands if isinstance(x, Expression)]
    shape = tuple(map(max, itertools.zip_longest(*shapes, fillvalue=1)))[::-1]
    return [full(shape, x) for x in operands]


def pointwise(kernel: str, *operands: Operand) -> Expression:
    """The option is the name of a kernel in pointwise.h."""
    args = broadcast(*operands)
    if kernel in _NEUTRAL:
        if is_number(args[1], _NEUTRAL[kernel]):
            return args[0]
        if kernel in ("add", "mul"):
            if is_number(args[0], _NEUTRAL[kernel]):
                return args[1]
            args.sort(key=lambda arg: arg.serial)
    if (small := _unexpanded(args))[0].shape != args[0].shape:
        return full(args[0].shape, pointwise(kernel, *small))
    return make("pointwise", args, args[0].shape, kernel)


def _unexpanded(args: list[Expression], kept: int | None = None) -> list[Expression]:
    """`args` with size 1 on each axis along which all of them are broadcast, except `kept`."""
    for x in args:
        if x.kind != "axes":
            return args
    for axis in range(len(args[0].shape)):
        if axis != kept and all(x.kind == "axes" and x.option[axis] is None for x in args):
            args = [_without_repeats(x, axis) for x in args]
    return args


def is_pointwise(x: Expression, kernel: str) -> bool:
    return x.kind == "pointwise" and x.option == kernel


_NEUTRAL = {"add": -0.0, "sub": 0, "mul": 1, "div": 1}  # Adding 0 turns -0.0 into 0.


def reduce(kernel: str, x: Expression, over: Iterable[int]) -> Expression:
    """A "sum" or "max" that keeps its axes, with size 1. The option is `(kernel, axes)`."""
    over = tuple(sorted(axis for axis in over if x.shape[axis] > 1))
    shape = tuple([1 if axis in over else size for axis, size in enumerate(x.shape)])
    if len(over) == 1 and x.shape[over[0]] == 2:
        halves = (narrow(x, over[0], start, 1) for start in (0, 1))
        return pointwise("add" if kernel == "sum" else "maximum", *halves)
    return make("reduce", [x], shape, (kernel, over)) if over else x


def reduce_all(kernel: str, x: Expression) -> Expression:
    """As `reduce`, over all axes, to a scalar."""
    return reshape(reduce(kernel, x, range(len(x.shape))), [])


def product(left: Expression, right: Expression) -> Expression:
    """`mm` or `bmm`. The option says whether a ReLU follows.

    `fusion` sets that, and may add two operands: an addend, and a gate for `relu_backward`.
    """
    shape, rank = (*left.shape[:-1], right.shape[-1]), len(left.shape)
    # Equal rows on the left, or columns on the right, give equal ones in the result.
    left, right = _without_repeats(left, rank - 2), _without_repeats(right, rank - 1)
    return full(shape, make("product", [left, right], (*left.shape[:-1], right.shape[-1]), False))


def _without_repeats(x: Expression, axis: int) -> Expression:
    if x.kind == "axes" and x.option[axis] is None:
        return axes(x.args[0], x.option, resized(x.shape, axis, 1))
    return x


def convolution(weight: Expression, source: Expression, slides: Slides) -> Expression:
    """Convolve images, whose rows are packed for the second slide. The option is `(slides, relu)`.

    The weight is `[groups, out, in, height, width]`. `fusion` adds operands as for a `product`.
    """
    channels = weight.shape[0] * weight.shape[1]
    shape = source.shape[0], channels, slides[0].result, slides[1].packed_result
    return make("convolution", [weight, source], shape, (slides, False))


def weight_gradient(
    grad: Expression, source: Expression, groups: int, slides: Slides
) -> Expression:
    """The weight's gradient in a `convolution` that is not transposed. The option is the slides."""
    channels = grad.shape[1] // groups, source.shape[1] // groups
    shape = groups, *channels, slides[0].kernel, slides[1].kernel
    return make("weight_gradient", [grad, source], shape, slides)


def sparse_convolution(
    values: Expression, entries: Expression, source: Expression, channels: int, slides: Slides
) -> Expression:
    """A `convolution` by a list of weights. The option is the slides.

    The rows of `entries` hold each weight's channel in the result and in the source, and its row
    and column in the kernel.
    """
    shape = source.shape[0], channels, slides[0].result, slides[1].packed_result
    return make("sparse_convolution", [values, entries, source], shape, slides)


def sampled_gradient(
    grad: Expression, entries: Expression, source: Expression, slides: Slides
) -> Expression:
    """A `weight_gradient` at the `entries` of a `sparse_convolution` alone."""
    return make("sampled_gradient", [grad, entries, source], entries.shape[1:], slides)


def over_windows(
    kernel: str, operands: Sequence[Expression], axis: int, windows: Windows
) -> Expression:
    """One value for each window along `axis`. The option is `(axis, kernel, windows)`."""
    shape = resized(operands[0].shape, axis, len(windows.members))
    return make("windows", operands, shape, (axis, kernel, windows))


def is_index(index: Expression, length: int) -> Expression:
    return (index >= 0) * (index < length)


def is_argmax(x: Expression) -> bool:
    """Whether it is the indices of max pooling, each of which lies in its window."""
    return x.kind == "windows" and x.option[1] == "argmax"


def gather(source: Expression, index: Expression, axis: int) -> Expression:
    """As `torch.gather`, with sizes that agree on every other axis."""
    if is_argmax(index) and index.option[0] == axis and index.args[0].shape == source.shape:
        return over_windows("gather", [source, index], axis, index.option[2])
    small = _unexpanded([source, index], axis)
    return full(index.shape, make("gather", small, small[1].shape, axis))


def scatter(
    kernel: str, into: Expression, index: Expression, source: Expression, axis: int
) -> Expression:
    """As `torch.scatter`, or with a sum or maximum, likewise. The option is `(axis, kernel)`."""
    small = _unexpanded([into, index, source], axis)
    return full(into.shape, make("scatter", small, small[0].shape, (axis, kernel)))


def ranking(kernel: str, x: Expression, axis: int, count: int, is_sorted: bool) -> Expression:
    """The positions of the first values in an order. The option is `(axis, kernel, is_sorted)`."""
    return make("ranking", [x], resized(x.shape, axis, count), (axis, kernel, is_sorted))


def work(expression: Expression) -> int:
    """Its cost, counted in the multiplications of a matrix product."""
    if expression.kind == "product":
        return expression.size * (expression.args[0].shape[-1] + 4)
    if expression.kind == "convolution":
        terms = math.prod(expression.args[0].shape[2:])
        phases = math.prod(slide.stride for slide in expression.option[0] if slide.transposed)
        return expression.size * (terms // phases + 4)
    if expression.kind == "weight_gradient":
        grad = expression.args[0]
        return expression.size * (grad.size // grad.shape[1] + 4)
    if expression.kind in ("sparse_convolution", "sampled_gradient"):
        images = expression if expression.kind == "sparse_convolution" else expression.args[0]
        return 4 * (expression.args[1].shape[1] + images.shape[1]) * images.size // images.shape[1]
    if expression.kind in VIEWS or not expression.args:
        return 0
    elements = max(expression.size, expression.args[-1].size)
    return elements * (128 if expression.kind == "ranking" else 4)
