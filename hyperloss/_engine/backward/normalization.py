"""Right third derivatives for torch's layer norm and batch norm kernels.

Their double backward takes the saved mean and variance for constants. Its value is right, but its
own derivative silently is not. So a formula takes its place whenever it would be differentiated.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32
from hyperloss._engine.autograd_nodes import behind
from hyperloss._engine.backward.attach import differentiable_twice
from hyperloss._torch.normalization import running_node, saved_by, takes_statistics


def correct_third_derivatives(outputs: Iterable[Tensor], inputs: Iterable[Tensor | None]) -> None:
    """For each such kernel that ran between `inputs` and `outputs`."""
    if torch.is_grad_enabled():
        until = [_torch.physical(tensor).grad_fn for tensor in inputs if tensor is not None]
        for node in behind(*map(_torch.physical, outputs), until=until):
            if takes_statistics(node):
                node.register_hook(_after_backward)


def _after_backward(gradients: Sequence[Any], grad_outputs: Sequence[Tensor]) -> Any:
    """A hook of the kernel's node, which may replace the gradients that it has computed."""
    if not torch.is_grad_enabled():
        return None
    dtypes = {i: gradient.dtype for i, gradient in enumerate(gradients) if gradient is not None}
    results: Any = [gradients[i] for i in dtypes]
    if not results:
        return None
    is_plain = not _torch.transformed() and _torch.is_ordinary(results[0])
    # The new node has saved the same tensors, and a checkpoint lets those of the old be read once.
    node = results[0].grad_fn if is_plain else running_node()
    if node is None or "Norm" not in node.name():  # They are constants, or corrected already.
        return None
    x, weight, invstd, rank = saved_by(node)

    def again(inputs: Sequence[Tensor]) -> list[Tensor]:
        exact = gradients_by_formula(invstd, rank, inputs)
        return [exact[i].to(dtype) for i, dtype in dtypes.items()]

    inputs: Any = [grad_outputs[0], x, weight]
    results = differentiable_twice(results, inputs, again) if is_plain else again(inputs)
    return tuple(map(dict(zip(dtypes, results, strict=True)).get, range(len(gradients))))


def gradients_by_formula(invstd: Tensor, rank: int | None, inputs: Sequence[Any]) -> list[Tensor]:
    """The gradients of the input, weight and bias, in a form that is differentiable to any order.

    Args:
        invstd: The inverse standard deviation that the kernel found.
        rank: How many axes a layer norm normalises. None means a batch norm.
        inputs: The gradient of the output, the input, and the weight or None.
    """
    grad, x, weight = at_least_float32(inputs[0]), at_least_float32(inputs[1]), inputs[2]
    if rank is None:
        axes, shape = [0, *range(2, x.ndim)], [x.shape[1], *[1] * (x.ndim - 2)]
    else:
        axes, shape = list(range(-rank, 0)), list(x.shape[-rank:])
    mean = x.mean(axes, keepdim=True)
    invstd = invstd.detach().reshape(mean.shape)
    normalized = (x - mean) * invstd
    # This factor's value is 1. It carries the derivatives of the variance.
    variance = normalized.square().mean(axes, keepdim=True)
    factor = (1 + (variance - variance.detach())).rsqrt()
    normalized, invstd = normalized * factor, invstd * factor
    scaled = grad if weight is None else grad * weight.reshape(shape)
    along = normalized * (scaled * normalized).mean(axes, keepdim=True)
    of_input = (scaled - scaled.mean(axes, keepdim=True) - along) * invstd
    sums = [terms.sum_to_size(shape) for terms in (grad * normalized, grad)]
    return [of_input, *(total.reshape(-1) if rank is None else total for total in sums)]
