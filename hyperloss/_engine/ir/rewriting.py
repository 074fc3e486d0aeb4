"""Rewriting expressions so that they make fewer passes over large tensors.

Each rule gives the same values, but for the rounding of a sum that is taken in another order.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, is_pointwise, pointwise
from hyperloss._engine.ir.sparsity import by_entries

# Whether an operand has no user but the expression at hand.
IsPrivate = Callable[[Expression], bool]

_EXACT_FACTORS = (-1, 2, -2)


def rewritten(roots: Sequence[Expression]) -> dict[Expression, Expression]:
    """The new form of each root, and of all that it needs."""
    order = ex.in_order(roots)
    uses = Counter([*roots, *(arg for x in order for arg in x.args)])
    new: dict[Expression, Expression] = {}
    new_uses: Counter[Expression] = Counter()
    early = []
    for old in order:
        args = [new[arg] for arg in old.args]
        x = old if args == list(old.args) else ex.make(old.kind, args, old.shape, old.option)
        for rule in _RULES:
            x = rule(x, lambda arg: new_uses[arg] <= 1) or x
        new[old] = x
        new_uses[x] += uses[old]
        if ex.is_argmax(x):  # Expressions run in the order they were made, and this frees an image.
            early.append(_before_relu(x, "argmax"))
    return new


def _is_broadcast(x: Expression) -> bool:
    return x.kind == "axes" and x.args[0].size < x.size


def _pairs(x: Expression, kernel: str) -> list[tuple[Expression, ...]]:
    """The operands of a commutative operation, in both orders."""
    return [x.args, x.args[::-1]] if is_pointwise(x, kernel) else []


def _without_factor(x: Expression) -> tuple[Expression, float] | None:
    found = ((a, n) for a, b in _pairs(x, "mul") for n in _EXACT_FACTORS if ex.is_number(b, n))
    return next(found, None)


def _move_factor(x: Expression, is_private: IsPrivate) -> Expression | None:
    """A sign or a factor of 2 goes to a broadcast scale, which has fewer values."""
    for scale, other in _pairs(x, "mul"):
        if _is_broadcast(scale) and (parts := _without_factor(other)):
            return parts[0] * (scale * parts[1])
    return None


def _scale_the_sum(x: Expression, is_private: IsPrivate) -> Expression | None:
    """A sign or a factor of 2 moves out of a sum. A divisor stays: it may keep the sum finite."""
    if x.kind != "reduce" or x.option[0] != "sum":
        return None

    def summed(terms: Expression) -> Expression:
        if parts := _without_factor(terms):
            return summed(parts[0]) * parts[1]
        for a, b in _pairs(terms, "mul"):
            if parts := _without_factor(b):
                return summed(a * parts[0]) * parts[1]
        return ex.reduce("sum", terms, x.option[1])

    return summed(x.args[0])


def _add_to_product(x: Expression, is_private: IsPrivate) -> Expression | None:
    """`(a * b + c * d) + e` becomes `a * b + (c * d + e)`, which is two fused multiply-adds."""
    for total, last in _pairs(x, "add"):
        fusable = [is_pointwise(arg, "mul") and is_private(arg) for arg in total.args]
        is_private_sum = is_pointwise(total, "add") and is_private(total)
        if is_private_sum and all(fusable) and _is_broadcast(last):
            return total.args[0] + (total.args[1] + last)
    return None


def _before_relu(pooled: Expression, kernel: str) -> Expression | None:
    """Given max pooling or its indices, `kernel` on the input of the ReLU before that."""
    source, (axis, _, windows) = pooled.args[0], pooled.option
    if not is_pointwise(relu := ex.before_reshape(source), "relu"):
        return None
    return ex.over_windows(kernel, [ex.reshape(relu.args[0], source.shape)], axis, windows)


def _pool_before_relu(x: Expression, is_private: IsPrivate) -> Expression | None:
    """ReLU commutes with a maximum, so it and its derivatives can run on the smaller images.

    The indices differ only where the maximum is not positive, and the gradient there is 0.
    """
    if x.kind == "windows" and x.option[1] == "max":
        return (largest := _before_relu(x, "max")) and pointwise("relu", largest)
    if is_pointwise(x, "relu_backward"):
        moved, (inner, relu) = ex.before_reshape(x.args[0]), x.args
    elif x.kind == "windows" and is_pointwise(ex.before_reshape(x.args[0]), "relu_backward"):
        moved, (inner, relu) = x, ex.before_reshape(x.args[0]).args
    else:
        return None
    if moved.kind != "windows" or moved.option[1] != ("gather" if moved is x else "scatter"):
        return None
    (axis, kernel, windows), index = moved.option, moved.args[1]
    if not (ex.is_argmax(index) and ex.before_reshape(index.args[0]) is relu):
        return None
    largest, argmax = _before_relu(index, "max"), _before_relu(index, "argmax")
    if largest is None or argmax is None:
        return None
    if kernel == "gather":
        taken = ex.over_windows(kernel, [ex.reshape(inner, x.args[0].shape), argmax], axis, windows)
        return pointwise("relu_backward", taken, largest)
    grad = pointwise("relu_backward", moved.args[0], largest)
    return ex.reshape(ex.over_windows(kernel, [grad, argmax], axis, windows), x.shape)


_RULES = (_move_factor, _scale_the_sum, _add_to_product, _pool_before_relu, by_entries)
