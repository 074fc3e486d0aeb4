"""Pooling. It treats all channels alike, so the sets can be folded into the channels."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.convolution import fold, last_folded, unfold

# These have no batching rule. Each maps to the number of its spatial axes.
_UNSUPPORTED = {
    _torch.NN.fractional_max_pool2d: 2,
    _torch.NN.fractional_max_pool3d: 3,
    _torch.NN.max_unpool2d: 2,
    _torch.NN.max_unpool3d: 3,
}


@rule(torch.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)
def pool2d(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    images = fold(mode, input)
    if images is None:
        return op(input, *args, **kwargs)
    folded, options = last_folded(mode, input), (*args, *kwargs.values())
    relu_input = folded.unrectified if folded and folded.writes == mode.lender.writes else None
    can_reorder = relu_input is not None and relu_input.requires_grad == images.requires_grad
    if op is torch.max_pool2d and can_reorder:
        # ReLU commutes with a maximum, so its backward can run on the smaller images.
        pooled = op(relu_input, *args, **kwargs).relu()
    elif op is F.adaptive_avg_pool2d and options in ((1,), ((1, 1),), ([1, 1],)):
        pooled = F.avg_pool2d(images, images.shape[2:])  # Its gradient stays channels-last.
    else:
        pooled = op(images, *args, **kwargs)
    return unfold(mode, pooled)


@rule(torch.adaptive_avg_pool1d)
def pool1d(mode: Mode, op: Op, input: Tensor, output_size: Any) -> Tensor:
    """Over a transposed input, torch's global average restrides in place, which does not batch."""
    is_global = output_size in (1, (1,), [1]) and input.ndim in (2, 3)
    return input.mean(-1, keepdim=True) if is_global else op(input, output_size)


@rule(*_UNSUPPORTED)
def pool_by_channel(mode: Mode, op: Op, input: Tensor, *args: Any) -> Any:
    if mode.stacked(input) is None or input.ndim != _UNSUPPORTED[op] + 2:
        return op(input, *args)

    def folded(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return rearrange(mode.for_each(value), "k n c ... -> n (k c) ...").contiguous()

    result = op(*map(folded, (input, *args)))
    if isinstance(result, Tensor):
        return unfold(mode, result)
    return tuple(unfold(mode, part) for part in result)
