"""Joining results that were computed outside autograd to the tensors that they came from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd_nodes import mark_own
from hyperloss._engine.backward.left_out import Gradients, active_sets
from hyperloss._engine.devices import policy

Again = Callable[[list[Tensor]], Sequence[Tensor]]


def attach(
    results: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Gradients, again: Again
) -> Sequence[Tensor]:
    """`results`, as a differentiable function of per-set `inputs`.

    The first result is K losses, whose `gradients` are known. For any other derivative,
    `again(inputs)` must compute the results with ordinary operations.
    """
    return _Attach.apply((results, gradients, again), *inputs)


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
    scaled = [None if g is None else scale(g, columns[g.ndim]) for g in gradients]
    if (active := active_sets([grad_output])) is not None:
        left_out = {ndim: ~active.reshape(-1, *[1] * (ndim - 1)) for ndim in columns}
        scaled = [None if g is None else g.masked_fill_(left_out[g.ndim], 0) for g in scaled]
    return scaled


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, gradients, ctx.again = known
        ctx.save_for_backward(*inputs, *gradients)
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, gradients = saved[: len(wanted)], saved[len(wanted) :]
        given = [i for i, gradient in enumerate(grad_outputs) if gradient is not None]
        if not given:
            return (None,) * (1 + len(wanted))
        if torch.is_grad_enabled() or given != [0]:
            return None, *by_autograd(ctx.again, inputs, wanted, grad_outputs)
        if _torch.may_overwrite_saved(grad_outputs[0]):
            ctx.again = None  # It would hold the sets and the batch for as long as the losses live.
        return None, *scale_rows(gradients, grad_outputs[0])


def differentiable_twice(
    results: Sequence[Tensor], inputs: Sequence[Tensor], again: Again
) -> Sequence[Tensor]:
    """The `results` of a kernel that has only a first derivative, with higher ones too.

    For those, `again(inputs)` must compute the results with ordinary operations.
    """
    if not any(result.requires_grad for result in results):
        return results
    return _EitherBackward.apply((len(results), again), *results, *inputs)


class _EitherBackward(torch.autograd.Function):
    """Passes the gradients to the kernel's own backward, unless a second derivative may follow."""

    @staticmethod
    def forward(ctx: Any, known: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        mark_own(ctx)
        count, ctx.again = known
        ctx.save_for_backward(*tensors[count:])
        # The kernel's backward needs its results, and the caller may write to them.
        return tuple(result.clone() for result in tensors[:count])

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1 + len(grad_outputs) :]
        if not torch.is_grad_enabled() and all(map(_torch.is_ordinary, grad_outputs)):
            return None, *grad_outputs, *[None] * len(wanted)
        gradients = by_autograd(ctx.again, ctx.saved_tensors, wanted, grad_outputs)
        return None, *[None] * len(grad_outputs), *gradients


def by_autograd(
    again: Again, inputs: Sequence[Tensor], wanted: Sequence[bool], grad_outputs: Gradients
) -> Gradients:
    """A backward that computes the results again with a graph, and differentiates that."""
    with torch.enable_grad(), _torch.below_transforms():
        # Views keep these derivatives partial, where one input was computed from another.
        views = [t.view_as(t) if wants else t for t, wants in zip(inputs, wanted, strict=True)]
        results = again(views)
    pairs = zip(results, grad_outputs, strict=True)
    results, given = zip(
        *[(y, g) for y, g in pairs if y.requires_grad and g is not None], strict=True
    )
    sources = [view for view, wants in zip(views, wanted, strict=True) if wants]
    create_graph = torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad(results, sources, given, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if wants else None for wants in wanted]
