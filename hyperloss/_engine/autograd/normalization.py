"""Right third derivatives for torch's layer norm and batch norm kernels.

Their double backward takes the saved mean and variance for constants. Its value is right, but its
own derivative silently is not. So a formula takes its place whenever it would be differentiated.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32
from hyperloss._engine.autograd.left_out import Gradients
from hyperloss._engine.autograd.node import by_autograd
from hyperloss._engine.autograd.walking import behind
from hyperloss._torch.normalization import running_node, saved_by, takes_statistics


def correct_third_derivatives(outputs: Iterable[Tensor], inputs: Iterable[Tensor | None]) -> None:
    """Hook the node of each norm kernel that ran between `inputs` and `outputs`."""
    if torch.is_grad_enabled():
        until = [_torch.physical(tensor).grad_fn for tensor in inputs if tensor is not None]
        for node in behind(*map(_torch.physical, outputs), until=until):
            if takes_statistics(node):
                node.register_hook(_after_backward)


# Each of these hooks may replace the gradients that its node has computed.


def _after_backward(gradients: Gradients, grad_outputs: Gradients) -> Gradients | None:
    first = next((gradient for gradient in gradients if gradient is not None), None)
    if first is None or not torch.is_grad_enabled():
        return None
    if _torch.is_ordinary(first):
        if (node := first.grad_fn) is not None and "Norm" in node.name():
            node.register_hook(_after_double_backward)
        return None
    # A batch of gradients hides its node, so the formula must take over now.
    saved = saved_by(running_node())
    inputs = grad_outputs[0], saved.input, saved.weight
    return _in_place_of(gradients, gradients_by_formula(saved.invstd, saved.rank, inputs))


def _after_double_backward(gradients: Gradients, grad_outputs: Gradients) -> Gradients | None:
    if not torch.is_grad_enabled() or all(gradient is None for gradient in gradients):
        return None
    saved = saved_by(node := running_node())
    inputs: Any = saved.grad_output, saved.input, saved.weight
    wanted = [tensor is not None and tensor.requires_grad for tensor in inputs]
    formula = partial(gradients_by_formula, saved.invstd, saved.rank)
    found = by_autograd(formula, inputs, wanted, grad_outputs)
    # Each kind of node has its inputs in an order of its own.
    edges, exact = list(node.next_functions), list(gradients)
    for tensor, gradient in compress(zip(inputs, found, strict=True), wanted):
        place = edges.index(get_gradient_edge(tensor)[:2])
        edges[place], exact[place] = None, gradient
    return _in_place_of(gradients, exact)


def _in_place_of(old: Gradients, new: Gradients) -> Gradients:
    pairs = zip(old, new, strict=True)
    return tuple(a if a is None or b is None else b.to(a.dtype) for a, b in pairs)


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
