"""Convolutions whose derivatives of every order are the same three operations as the first.

torch writes a convolution's second derivative as convolutions with the batch and the channels
swapped, one for each group. With the sets folded into the groups, that is one for each set.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.walking import mark_own

aten = torch.ops.aten


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """It takes the arguments of `torch.convolution`."""
    return _Convolution.apply(input, weight, bias, options)


def _convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, _: Any, *args: Any
) -> list[Tensor | None]:
    options, wanted = args[:-1], args[-1]
    return [
        _Gradient.apply(grad, weight, input.detach(), options, True) if wanted[0] else None,
        _Gradient.apply(grad, input, weight.detach(), options, False) if wanted[1] else None,
        grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None,
    ]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, options: Any) -> Tensor:
        ctx.save_for_backward(input, weight)
        mark_own(ctx)
        ctx.options = options
        return aten.convolution.default(input, weight, bias, *options)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        operands = *grads, *ctx.saved_tensors
        return *_convolution_backward(*operands, None, *ctx.options, ctx.needs_input_grad), None


class _Gradient(torch.autograd.Function):
    """The gradient of a convolution's input, or else of its weight.

    It depends on the values of the `other` operand, and only on the shape of its `own`.
    """

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, other: Tensor, own: Tensor, options: Any, of_input: bool
    ) -> Tensor:
        ctx.save_for_backward(grad, other)
        mark_own(ctx)
        ctx.options, ctx.of_input = options, of_input
        input, weight = (own, other) if of_input else (other, own)
        mask = [of_input, not of_input, False]
        gradients = aten.convolution_backward.default(grad, input, weight, None, *options, mask)
        return gradients[0 if of_input else 1]

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad, other), options = ctx.saved_tensors, ctx.options
        of_grad = of_other = None
        if ctx.needs_input_grad[0]:
            input, weight = (grads[0], other) if ctx.of_input else (other, grads[0])
            of_grad = _Convolution.apply(input, weight, None, options)
        if ctx.needs_input_grad[1]:
            of_other = _Gradient.apply(grad, grads[0], other.detach(), options, not ctx.of_input)
        return of_grad, of_other, None, None, None


# What a traced graph runs under autograd, in place of torch's operators.
FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: convolution,
    aten.convolution_backward.default: _convolution_backward,
}
