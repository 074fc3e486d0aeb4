"""Merging an expression into its only user, where one kernel can do both."""

from collections import Counter
from collections.abc import Sequence

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression

_PRODUCTS = ("product", "convolution")
_PAIRS = {
    ("mul", "add"): "multiply_add",
    ("mul", "mul"): "multiply_twice",
    ("add", "relu"): "add_relu",
    ("multiply_add", "relu"): "multiply_add_relu",
}


def fused(order: Sequence[Expression], roots: Sequence[Expression]) -> dict[Expression, Expression]:
    """The expressions of `order` that are still to be computed, each with the form to do it in."""
    uses = Counter([*roots, *(arg for expression in order for arg in expression.args)])
    forms: dict[Expression, Expression] = {}
    for expression in order:
        forms[expression] = expression
        if expression.kind not in ("pointwise", "reduce"):
            continue
        # A product is tried first, as it gains the most.
        candidates = [
            (i, arg) for i, arg in enumerate(expression.args) if uses[arg] == 1 and arg in forms
        ]
        for i, arg in sorted(candidates, key=lambda pair: pair[1].kind not in _PRODUCTS):
            if arg.per_set == expression.per_set and (form := _merged(expression, i, forms[arg])):
                forms[expression] = form
                del forms[arg]
                break
    return forms


def _merged(user: Expression, position: int, inner: Expression) -> Expression | None:
    kernel, others = user.option, [*user.args[:position], *user.args[position + 1 :]]
    if user.kind == "reduce":
        multiplies = kernel[0] == "sum" and ex.is_pointwise(inner, "mul")
        return ex.make("reduce", inner.args, user.shape, kernel) if multiplies else None
    if inner.kind == "pointwise" and (both := _PAIRS.get((inner.option, kernel))):
        return ex.make("pointwise", [*inner.args, *others], user.shape, both)
    if inner.kind not in _PRODUCTS or _has_relu(inner) or len(inner.args) > 3:
        return None
    if kernel == "relu":
        option = inner.kind == "product" or (inner.option[0], True)
        return ex.make(inner.kind, inner.args, user.shape, option)
    if kernel == "add" and len(inner.args) == 2:
        return ex.make(inner.kind, [*inner.args, *others], user.shape, inner.option)
    if kernel == "relu_backward" and position == 0:
        addend = inner.args[2:] or [ex.full(user.shape, 0)]
        return ex.make(inner.kind, [*inner.args[:2], *addend, *others], user.shape, inner.option)
    return None


def _has_relu(product: Expression) -> bool:
    return product.option if product.kind == "product" else product.option[1]
