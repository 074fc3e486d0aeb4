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
        _InputGradient.apply(grad, weight, input.detach(), options) if wanted[0] else None,
        _WeightGradient.apply(grad, input, weight.detach(), options) if wanted[1] else None,
        grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None,
    ]


def _one_gradient(which: int, grad: Tensor, input: Tensor, weight: Tensor, options: Any) -> Tensor:
    mask = [i == which for i in range(3)]
    return aten.convolution_backward.default(grad, input, weight, None, *options, mask)[which]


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


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, weight: Tensor, like: Tensor, options: Any) -> Tensor:
        ctx.save_for_backward(grad, weight)
        mark_own(ctx)
        ctx.options = options
        return _one_gradient(0, grad, like, weight, options)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad, weight), options, needs = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        of_grad = _Convolution.apply(grads[0], weight, None, options) if needs[0] else None
        of_weight = (
            _WeightGradient.apply(grad, grads[0], weight.detach(), options) if needs[1] else None
        )
        return of_grad, of_weight, None, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, input: Tensor, like: Tensor, options: Any) -> Tensor:
        ctx.save_for_backward(grad, input)
        mark_own(ctx)
        ctx.options = options
        return _one_gradient(1, grad, input, like, options)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad, input), options, needs = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        of_grad = _Convolution.apply(input, grads[0], None, options) if needs[0] else None
        of_input = (
            _InputGradient.apply(grad, grads[0], input.detach(), options) if needs[1] else None
        )
        return of_grad, of_input, None, None


# What a traced graph runs under autograd, in place of torch's operators.
FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: convolution,
    aten.convolution_backward.default: _convolution_backward,
}
