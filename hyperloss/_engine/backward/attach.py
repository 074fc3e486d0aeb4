"""Joining results that were computed outside autograd to the tensors that they came from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.devices import policy

Gradients = Sequence[Tensor | None]
Again = Callable[[list[Tensor]], Sequence[Tensor]]


def attach(
    losses: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor], again: Again
) -> Tensor:
    """K `losses`, as a differentiable function of per-set `inputs` whose `gradients` are known.

    For a higher derivative, `again(inputs)` must compute the losses with ordinary operations.
    """
    return _Attach.apply((losses, gradients, again), *inputs)


def scale_rows(gradients: Gradients, grad_output: Tensor) -> list[Any]:
    """The backward of K losses whose gradients are known, each in its own row."""
    in_place = _torch.may_overwrite_saved(grad_output)
    summed = grad_output.stride() == (0,) and policy.reads_values_cheaply(grad_output.device)
    if in_place and summed and grad_output[0].item() == 1:
        return list(gradients)
    scale: Any = Tensor.mul_ if in_place else Tensor.mul
    columns = {
        g.ndim: grad_output.reshape(-1, *[1] * (g.ndim - 1)) for g in gradients if g is not None
    }
    return [None if g is None else scale(g, columns[g.ndim]) for g in gradients]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: Any, *inputs: Tensor) -> Tensor:
        losses, gradients, ctx.again = known
        ctx.save_for_backward(*inputs, *gradients)
        return losses.detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, gradients = saved[: len(wanted)], saved[len(wanted) :]
        if torch.is_grad_enabled():
            return None, *by_autograd(ctx.again, inputs, wanted, grad_outputs)
        if _torch.may_overwrite_saved(grad_outputs[0]):
            ctx.again = None  # It would hold the sets and the batch for as long as the losses live.
        return None, *scale_rows(gradients, grad_outputs[0])


def by_autograd(
    again: Again, inputs: Sequence[Tensor], wanted: Sequence[bool], grad_outputs: Sequence[Tensor]
) -> Gradients:
    """A backward that computes the results again with a graph, and differentiates that."""
    with torch.enable_grad(), _torch.below_transforms():
        # Views keep these derivatives partial, where one input was computed from another.
        views = [t.view_as(t) if wants else t for t, wants in zip(inputs, wanted, strict=True)]
        results = again(views)
    pairs = [pair for pair in zip(results, grad_outputs, strict=True) if pair[0].requires_grad]
    results, grad_outputs = zip(*pairs, strict=True)
    sources = [view for view, wants in zip(views, wanted, strict=True) if wants]
    create_graph = torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad(
            results, sources, grad_outputs, create_graph=create_graph, allow_unused=True
        )
    )
    return [next(found) if wants else None for wants in wanted]
