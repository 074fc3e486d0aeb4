"""Joining results that were computed outside autograd to the tensors that they came from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch

Gradients = Sequence[Tensor | None]
# (what was kept, the gradient in each result) -> the gradient in each input.
Pullback = Callable[[Sequence[Tensor], Sequence[Tensor]], Gradients]
Again = Callable[[list[Tensor]], Sequence[Tensor]]


def attach(
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    pullback: Pullback,
    again: Again,
    kept: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """`results`, as a differentiable function of `inputs`.

    A first derivative comes from `pullback`. For a higher one, `again(inputs)` must compute the
    results with ordinary operations. Inputs that want no gradient are still checked for changes.
    """
    return _Attach.apply((results, pullback, again, kept), *inputs)


def scaled(gradients: Sequence[Tensor], incoming: Sequence[Tensor]) -> Gradients:
    """The pullback of K losses whose gradients are known, each in its own row."""
    (weights,) = incoming
    scale: Any = Tensor.mul_ if _torch.may_overwrite_saved(weights) else Tensor.mul
    return [scale(g, weights.reshape(-1, *[1] * (g.ndim - 1))) for g in gradients]


def mark_own(ctx: Any) -> None:
    """Say that an `autograd.Function` is the engine's: linear in its gradient, and stateless."""
    ctx.is_hyperloss = True


def is_own(node: Any) -> bool:
    return hasattr(node, "is_hyperloss")


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, ctx.pullback, ctx.again, kept = route
        ctx.save_for_backward(*inputs, *kept)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, kept = saved[: len(wanted)], saved[len(wanted) :]
        batched = ctx.pullback is not scaled and not all(map(_torch.is_ordinary, incoming))
        if torch.is_grad_enabled() or batched:
            return None, *by_autograd(ctx.again, inputs, wanted, incoming)
        found = ctx.pullback(kept, incoming)
        if _torch.may_overwrite_saved(incoming[0]):
            # They hold the sets and the batch, for as long as the results live.
            ctx.pullback = ctx.again = None
        return None, *found, *[None] * (len(wanted) - len(found))


def by_autograd(
    again: Again, inputs: Sequence[Tensor], wanted: Sequence[bool], incoming: Sequence[Tensor]
) -> Gradients:
    """A backward that computes the results again with a graph, and differentiates that."""
    with torch.enable_grad(), _torch.below_transforms():
        # Views keep these derivatives partial, where one input was computed from another.
        views = [t.view_as(t) if wants else t for t, wants in zip(inputs, wanted, strict=True)]
        results = again(views)
    pairs = [pair for pair in zip(results, incoming, strict=True) if pair[0].requires_grad]
    results, incoming = zip(*pairs, strict=True)
    sources = [view for view, wants in zip(views, wanted, strict=True) if wants]
    graph = torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad(results, sources, incoming, create_graph=graph, allow_unused=True)
    )
    return [next(found) if wants else None for wants in wanted]
