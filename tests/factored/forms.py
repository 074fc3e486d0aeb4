"""Factored weights of each form, beside the same weights written out."""

import torch

import hyperloss as hl
from hyperloss._core.factored import factors_of


def spread(gates, weight):
    for axis, size in enumerate(weight.shape, 1):
        gates = gates.repeat_interleave(size // gates.shape[axis], axis)
    return gates


def gates_for(weight, axis, count=3, blocks=None):
    shape = [count] + [1] * weight.ndim
    shape[1 + axis] = blocks or weight.shape[axis]
    return torch.randn(shape).requires_grad_()


def changed(pair, weight, count=3, rank=2):
    left = (0.5 * torch.randn(count, len(weight), rank)).requires_grad_()
    right = (0.5 * torch.randn(count, rank, weight[0].numel())).requires_grad_()
    dense = pair[1] + (left @ right).view(count, *weight.shape)
    return hl.low_rank(pair[0], left, right), dense, [*pair[2], left, right]


def gated(pair, weight, axis, count=3, halves=False):
    gates = gates_for(weight, axis, count, 2 if halves and weight.shape[axis] % 2 == 0 else None)
    return hl.scaled(pair[0], gates), pair[1] * spread(gates, weight), [*pair[2], gates]


# Each gives the factored weight, the dense one, and the leaves beside the base.
FORMS = {
    "low rank": lambda w: changed((w, w, []), w),
    "rows": lambda w: gated((w, w, []), w, 0),
    "columns": lambda w: gated((w, w, []), w, 1),
    "everything": lambda w: gated(changed(gated((w, w, []), w, 0, halves=True), w), w, 1, 3, True),
}


def is_factored(tensor):
    return factors_of(tensor) is not None


def derivatives(output, leaves):
    """The output, its gradient, and the gradient of that."""
    options = {"materialize_grads": True, "create_graph": True}
    first = torch.autograd.grad(output.sin().sum(), leaves, **options)
    total = sum(gradient.square().sum() for gradient in first)
    return output, first, torch.autograd.grad(total, leaves, **options)
