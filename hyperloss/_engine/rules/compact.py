"""Layers whose weight is low-rank, computed from its parts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._core.compact import Factors
from hyperloss._engine.rules import convolution
from hyperloss._engine.rules.linear import linear as dense_linear
from hyperloss._engine.sandbox.mode import Mode, compact_rule

Op = Callable[..., Tensor]


@compact_rule(F.linear)
def linear(mode: Mode, op: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    compact = getattr(weight, "held", None)
    if isinstance(compact, Factors) and weight.ndim == 2:
        return _low_rank(mode, input, compact, bias)
    return op(input, weight, bias)


@compact_rule(torch.addmm)
def addmm(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """Handles Hugging Face's Conv1D, which calls `addmm` with an `[in, out]` weight."""
    compact = getattr(args[-1], "held", None)
    if kwargs or not isinstance(compact, Factors) or args[0].shape != compact.base.shape[1:]:
        return op(*args, **kwargs)
    return _low_rank(
        mode, args[1], Factors(compact.base.T, compact.right.T, compact.left.T), args[0]
    )


def _low_rank(mode: Mode, input: Tensor, factors: Factors, bias: Tensor | None) -> Tensor:
    per_set_bias = mode.varies(bias)
    shared = dense_linear(mode, F.linear, input, factors.base, None if per_set_bias else bias)
    hidden = F.linear(input, factors.right)
    results, lefts = mode.stacked(shared), mode.stacked(factors.left)
    if results is None or lefts is None or not results.dtype == lefts.dtype == hidden.dtype:
        output = shared + F.linear(hidden, factors.left)
    else:  # One pass over the outputs instead of two.
        rows = mode.for_each(hidden, len(lefts)).reshape(len(lefts), -1, hidden.shape[-1])
        add: Op = Tensor.baddbmm if torch.is_grad_enabled() else Tensor.baddbmm_
        summed = add(results.reshape(len(lefts), -1, shared.shape[-1]), rows, lefts.mT)
        output = mode.unstacked(summed.view(results.shape))
    return output + bias.to(output.dtype) if per_set_bias and bias is not None else output


@compact_rule(torch.conv1d, torch.conv2d, torch.conv3d)
def convolve(
    mode: Mode,
    op: Op,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The low-rank update is a convolution to `rank` channels, then a pointwise convolution."""
    compact, options = getattr(weight, "held", None), (stride, padding, dilation)
    if not isinstance(compact, Factors) or groups != 1:
        return op(input, weight, bias, *options, groups)

    def run(*args: Any) -> Tensor:
        return convolution.conv2d(mode, op, *args) if op is torch.conv2d else op(*args)

    hidden = run(input, compact.right.unflatten(1, weight.shape[1:]), None, *options)
    delta = run(hidden, compact.left.reshape(*compact.left.shape, *[1] * (weight.ndim - 2)), bias)
    return delta + run(input, compact.base, None, *options)
