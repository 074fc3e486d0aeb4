"""Losses whose decompositions are slow, or skip a check."""

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, pointwise
from hyperloss._engine.ir.operators.arithmetic import clamp
from hyperloss._engine.ir.operators.table import Checked, operator, positions, squeezed, where

NONE, MEAN = 0, 1  # ATen's codes for a reduction. The third is the sum.


def _reduced(losses: Expression, reduction: int) -> Expression:
    if reduction == NONE:
        return losses
    return ex.reduce_all("sum", losses) / (losses.size if reduction == MEAN else 1)


@operator("mse_loss")
def _mse(x: Expression, target: Expression, reduction: int = MEAN) -> Expression:
    return _reduced((x - target) * (x - target), reduction)


@operator("mse_loss_backward")
def _mse_backward(
    grad: Expression, x: Expression, target: Expression, reduction: int
) -> Expression:
    return (x - target) * (grad * (2 / (x.size if reduction == MEAN else 1)))


def _are_probabilities(x: Expression, target: Expression) -> Expression:
    return (pointwise("minimum", x, target) >= 0) * (pointwise("maximum", x, target) <= 1)


@operator("binary_cross_entropy")
def _bce(
    x: Expression, target: Expression, weight: Expression | None = None, reduction: int = MEAN
) -> Checked:
    negative, positive = clamp(pointwise("log1p", -x), -100), clamp(pointwise("log", x), -100)
    losses = ((target - 1) * negative - target * positive) * (weight or 1)
    return Checked(_reduced(losses, reduction), _are_probabilities(x, target))


@operator("binary_cross_entropy_backward")
def _bce_backward(
    grad: Expression,
    x: Expression,
    target: Expression,
    weight: Expression | None = None,
    reduction: int = MEAN,
) -> Checked:
    scale = grad * (weight or 1) / (x.size if reduction == MEAN else 1)
    slope = (x - target) / clamp((1 - x) * x, _SMALLEST_VARIANCE)
    return Checked(slope * scale, _are_probabilities(x, target))


_SMALLEST_VARIANCE = 9.999999960041972e-13  # 1e-12 in float32, as torch has it for either dtype.


class _Classes:
    """The class indices of `nll_loss`, in the shape of its input but for the axis of classes."""

    def __init__(
        self, x: Expression, target: Expression, weight: Expression | None, ignored: int
    ) -> None:
        self.axis = min(1, len(x.shape) - 1)
        target = ex.reshape(target, ex.resized(x.shape, self.axis, 1))
        self.counted = pointwise("ne", target, ignored)
        self.index = where(self.counted, target, 0)
        self.valid = ex.is_index(self.index, x.shape[self.axis])
        self.weights = self.counted
        if weight is not None:
            picked = ex.gather(
                ex.reshape(weight, [weight.size]), ex.reshape(self.index, [target.size]), 0
            )
            self.weights = where(self.counted, ex.reshape(picked, target.shape), 0)


@operator("nll_loss_forward nll_loss2d_forward")
def _nll(
    x: Expression, target: Expression, weight: Expression | None, reduction: int, ignored: int
) -> Checked:
    classes = _Classes(x, target, weight, ignored)
    losses = where(classes.counted, ex.gather(x, classes.index, classes.axis) * -classes.weights, 0)
    total_weight = ex.reduce_all("sum", classes.weights)
    if reduction == NONE:
        return Checked([squeezed(losses, [classes.axis]), total_weight], classes.valid)
    loss = ex.reduce_all("sum", losses) / (total_weight if reduction == MEAN else 1)
    return Checked([loss, total_weight], classes.valid)


@operator("nll_loss_backward nll_loss2d_backward")
def _nll_backward(
    grad: Expression,
    x: Expression,
    target: Expression,
    weight: Expression | None,
    reduction: int,
    ignored: int,
    total_weight: Expression,
) -> Checked:
    classes = _Classes(x, target, weight, ignored)
    grad = ex.reshape(grad, classes.index.shape) if reduction == NONE else grad
    scale = classes.weights * (-grad / (total_weight if reduction == MEAN else 1))
    is_target = pointwise("eq", positions(x.shape, classes.axis), classes.index)
    return Checked(where(is_target, where(classes.counted, scale, 0), 0), classes.valid)
