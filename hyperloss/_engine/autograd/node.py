"""The engine's one autograd node, which joins results that are already computed to their inputs.

Its backward scales gradients that are known already, or else calls a function that computes them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.left_out import Gradients, active_sets
from hyperloss._engine.autograd.walking import mark_own
from hyperloss._engine.devices import policy

Again = Callable[[list[Tensor]], Sequence[Tensor]]  # Computes some results anew from their inputs.
Backward = Callable[[Any, Sequence[Any], Sequence[Any]], Gradients]


def attach(
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    backward: Backward,
    saved: Sequence[Tensor | None] = (),
    gradients: Gradients = (),
    differentiable: Sequence[bool] = (),
    is_pure: bool = False,
    always: bool = False,
) -> Sequence[Any]:
    """`outputs`, which have no graph yet, as a differentiable function of `inputs`.

    Args:
        backward: `backward(node, saved, grad_outputs)` gives the gradient in each input.
        saved: The tensors to save for it.
        gradients: If the first output is K losses, their gradients in each input, a row for each
            set. An ordinary backward from the losses then only scales these.
        differentiable: A flag for each output. By default all are.
        is_pure: Whether `backward` is linear in `grad_outputs`, and runs none of the user's code.
        always: Whether to call `backward` even if no output has a gradient, for other ranks' sake.
    """
    return _apply((outputs, backward, saved, gradients, differentiable, is_pure, always), *inputs)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        outputs, backward, saved, gradients, differentiable, is_pure, always = given
        ctx.given = backward, len(saved), always
        ctx.save_for_backward(*saved, *gradients)
        ctx.set_materialize_grads(False)
        if is_pure:
            mark_own(ctx)
        if not all(differentiable):
            pairs = zip(outputs, differentiable, strict=True)
            ctx.mark_non_differentiable(*[t for t, flag in pairs if not flag and t is not None])
        return tuple(outputs)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        tensors, given = ctx.saved_tensors, [g is not None for g in grad_outputs]
        backward, count, always = ctx.given
        if not (any(given) or always):
            return (None,) * len(ctx.needs_input_grad)
        if backward is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after it has been freed. "
                "Pass retain_graph=True to the first `backward` or `autograd.grad`."
            )
        if not _torch.keeps_graph():  # It would hold the sets and the batch while the results live.
            ctx.given = None, count, False
        if len(tensors) > count and not (any(given[1:]) or torch.is_grad_enabled()):
            # Autograd sums the rows for a shared input.
            return None, *_scale_rows(tensors[count:], grad_outputs[0])
        return None, *backward(ctx, tensors[:count], grad_outputs)


_apply = _torch.apply_untransformed(_Node)


def _scale_rows(gradients: Gradients, grad_output: Tensor) -> list[Any]:
    """The backward of K losses whose gradients are known, each in its own row."""
    in_place = _torch.may_overwrite_saved(grad_output)
    is_sum = in_place and grad_output.stride() == (0,)  # All are the same.
    if is_sum and policy.reads_values_cheaply(grad_output.device) and grad_output[0].item() == 1:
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


def with_gradients(
    results: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Gradients, again: Again
) -> Sequence[Tensor]:
    """`results`, of which the first is K losses with known `gradients` in per-set `inputs`."""

    def backward(node: Any, saved: Sequence[Tensor], grad_outputs: Gradients) -> Gradients:
        return by_autograd(again, saved, node.needs_input_grad[1:], grad_outputs)

    return attach([result.detach() for result in results], inputs, backward, inputs, gradients)


def differentiable_twice(
    results: Sequence[Tensor], inputs: Sequence[Tensor], again: Again
) -> Sequence[Tensor]:
    """The `results` of a kernel that has only a first derivative, with higher ones too."""
    if not any(result.requires_grad for result in results):
        return results

    def backward(node: Any, saved: Sequence[Tensor], grad_outputs: Gradients) -> Gradients:
        wanted = node.needs_input_grad[1 + len(grad_outputs) :]
        is_plain = all(g is None or _torch.is_ordinary(g) for g in grad_outputs)
        if is_plain and not torch.is_grad_enabled():  # The kernel's own backward will do.
            return *grad_outputs, *[None] * len(wanted)
        return *[None] * len(grad_outputs), *by_autograd(again, saved, wanted, grad_outputs)

    # The kernel's backward needs its results, and the caller may write to them.
    copies = [result.detach().clone() for result in results]
    return attach(copies, [*results, *inputs], backward, inputs, is_pure=True)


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
