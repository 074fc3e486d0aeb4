"""Batch normalisation of folded images, with a second derivative of few passes.

torch's takes dozens of passes over the images, a third of the time of a meta-gradient. With
n = (x - mean) * r and the symmetric projection P(u) = u - mean(u) - n * mean(u * n), the gradient
in x is weight * r * P(g). torch's backward kernel computes that for any g and any weight, so two
more calls of it give most of the second derivative.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd_nodes import mark_own
from hyperloss._engine.backward.attach import by_autograd

_PIXELS = (0, 2, 3)


def normalize(
    images: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each channel's mean and unbiased variance."""
    weight = images.new_ones(images.shape[1]) if weight is None else weight.contiguous()
    bias = images.new_zeros(images.shape[1]) if bias is None else bias.contiguous()
    with _torch.below_transforms():
        return _Forward.apply(images, weight, bias, eps)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        mark_own(ctx)
        # At momentum 1, the kernel leaves this batch's statistics in the tensors that it is given.
        seen = torch.zeros_like(weight), torch.zeros_like(weight)
        output, *statistics = torch.native_batch_norm(x, weight, bias, *seen, True, 1.0, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, *statistics)
        ctx.mark_non_differentiable(*seen)
        return output, *seen

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        g, (x, weight, *statistics) = grad_outputs[0], ctx.saved_tensors
        if not _torch.is_ordinary(g):
            return *_by_formula([g, x, weight], ctx.eps), None
        return *_Backward.apply(g, x, weight, *statistics, ctx.eps), None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, eps: float
    ) -> Any:
        found = _project(g, x, weight, mean, r)
        ctx.eps = eps
        ctx.save_for_backward(g, x, weight, mean, r, found[1].clone())
        return found

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        g, x, weight, mean, r, g_along_n = ctx.saved_tensors
        if torch.is_grad_enabled() or not all(map(_torch.is_ordinary, grad_outputs)):
            again = partial(_by_formula, eps=ctx.eps)
            found = by_autograd(again, [g, x, weight], ctx.needs_input_grad[:3], grad_outputs)
            return *found, None, None, None

        v, a, b = grad_outputs  # Those of the gradients in x, the weight and the bias.
        gain = weight * r * (x.shape[1] / x.numel())
        projected, v_along_n, _ = _project(v, x, torch.ones_like(weight), mean, r)
        in_weight = (projected * g).permute(0, 2, 3, 1).flatten(0, 2).sum(0)
        in_x = _project(g, x, a - gain * v_along_n, mean, r)[0]
        slope = -gain * r * in_weight
        in_x.addcmul_(projected, _wide(-gain * g_along_n))
        in_x.addcmul_(x, _wide(slope)).sub_(_wide(slope * mean))
        in_g = projected.mul_(_wide(weight)).addcmul_(x, _wide(a * r)).add_(_wide(b - a * r * mean))
        return in_g, in_x, in_weight, None, None, None


def _project(g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor) -> Any:
    """weight * r * P(g), and each channel's sums of g * n and of g."""
    g = g.contiguous(memory_format=torch.channels_last)
    backward = torch.ops.aten.native_batch_norm_backward.default
    return backward(g, x, weight, None, None, mean, r, True, 0.0, [True] * 3)


def _by_formula(inputs: Sequence[Tensor], eps: float) -> list[Tensor]:
    """As `_project`, in operations that are exact to any order."""
    g, x, weight = inputs
    centred = x - x.mean(_PIXELS, keepdim=True)
    r = (centred.square().mean(_PIXELS, keepdim=True) + eps).rsqrt()
    n = centred * r
    projected = g - g.mean(_PIXELS, keepdim=True) - n * (g * n).mean(_PIXELS, keepdim=True)
    return [_wide(weight) * r * projected, (g * n).sum(_PIXELS), g.sum(_PIXELS)]


def _wide(values: Tensor) -> Tensor:
    return values[:, None, None]
