"""Batch normalisation of folded images, with a fast double backward.

torch's double backward makes dozens of passes over the images, which takes a third of the time of a
meta-gradient. With n = (x - mean) * invstd and the symmetric projection
P(u) = u - mean(u) - n * mean(u * n), the gradient of x is weight * invstd * P(grad_output). torch's
backward kernel computes that for any grad_output and any weight, so two more calls of it give most
of the second derivative.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.node import attach, by_autograd
from hyperloss._engine.autograd.normalization import gradients_by_formula
from hyperloss._engine.devices import policy


def normalize(
    images: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each channel's mean and unbiased variance."""
    weight = images.new_ones(images.shape[1]) if weight is None else weight.contiguous()
    bias = images.new_zeros(images.shape[1]) if bias is None else bias.contiguous()
    with _torch.below_transforms():
        with torch.no_grad():
            # With momentum 1, the kernel writes this batch's statistics into the running buffers.
            running = torch.zeros_like(weight), torch.zeros_like(weight)
            output, *saved = torch.native_batch_norm(images, weight, bias, *running, True, 1.0, eps)
        inputs = images, weight, bias
        (output,) = attach([output], inputs, _backward, [images, weight, *saved], is_pure=True)
    return output, *running


def _backward(node: Any, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Any:
    (grad_output,), (x, weight, mean, invstd) = grad_outputs, saved
    if not _torch.is_ordinary(grad_output):
        return gradients_by_formula(invstd, None, [grad_output, x, weight])
    return _Backward.apply(grad_output, x, weight, mean, invstd)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad_output: Tensor, x: Tensor, weight: Tensor, mean: Tensor, invstd: Tensor
    ) -> Any:
        gradients = _project(grad_output, x, weight, mean, invstd)
        ctx.save_for_backward(grad_output, x, weight, mean, invstd, gradients[1].clone())
        return gradients

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        grad_output, x, weight, mean, invstd, grad_dot_n = ctx.saved_tensors
        if torch.is_grad_enabled() or not all(map(_torch.is_ordinary, grad_outputs)):
            first_backward = partial(gradients_by_formula, invstd, None)
            gradients = by_autograd(
                first_backward, [grad_output, x, weight], ctx.needs_input_grad[:3], grad_outputs
            )
            return *gradients, None, None

        # As in torch, `gg_x` is the gradient with respect to the first backward's gradient of x.
        gg_x, gg_weight, gg_bias = grad_outputs
        gain = weight * invstd * (x.shape[1] / x.numel())
        projected, gg_x_dot_n, _ = _project(gg_x, x, torch.ones_like(weight), mean, invstd)
        grad_weight = (projected * grad_output).permute(0, 2, 3, 1).flatten(0, 2).sum(0)
        grad_x = _project(grad_output, x, gg_weight - gain * gg_x_dot_n, mean, invstd)[0]
        slope = -gain * invstd * grad_weight
        grad_x.addcmul_(projected, _per_channel(-gain * grad_dot_n))
        grad_x.addcmul_(x, _per_channel(slope)).sub_(_per_channel(slope * mean))
        grad_grad_output = projected.mul_(_per_channel(weight))
        grad_grad_output.addcmul_(x, _per_channel(gg_weight * invstd))
        grad_grad_output.add_(_per_channel(gg_bias - gg_weight * invstd * mean))
        return grad_grad_output, grad_x, grad_weight, None, None


def _project(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, invstd: Tensor) -> Any:
    """weight * invstd * P(grad), and each channel's sums of grad * n and of grad."""
    grad = grad.contiguous(memory_format=policy.image_format(x.device))
    backward = torch.ops.aten.native_batch_norm_backward.default
    return backward(grad, x, weight, None, None, mean, invstd, True, 0.0, [True] * 3)


def _per_channel(values: Tensor) -> Tensor:
    return values[:, None, None]
