"""The gradients of the steps that the engine cannot differentiate within its call."""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine import (
    Call,
    Stepped,
    Tensors,
    check_differentiable,
    differentiate,
    outputs,
    policy,
    structure,
    unreached,
    warn_of_no_gradients,
    with_hooks,
    without_extra,
)
from hyperloss._torch.autocast import autocast_to
from hyperloss._training import uneven
from hyperloss._training.state import State
from hyperloss._training.step import Step, loss_call


def under_transform(state: State, step: Step) -> tuple[Call, Stepped, Tensors]:
    """Under the user's own `torch.func` transform, where autograd is not available."""
    seen = SimpleNamespace()  # What `total` finds beside tensors, which `grad` cannot return.

    def total(trained: Tensors) -> tuple[Tensor, tuple[list[Tensor], Tensors]]:
        call, result, buffers = _losses(weights, trained, state, step)
        seen.unused = unreached(without_extra(result), trained)
        seen.reached, seen.observed = call.reached(), call.observed
        seen.leaves, seen.node = structure.flatten(result)
        tensors = [leaf for leaf in seen.leaves if isinstance(leaf, Tensor)]
        return without_extra(result).sum(), (tensors, buffers)

    weights = step.setup.weights(state)
    trained = {name: weights[name] for name in step.setup.trained}
    shared = (call := loss_call(weights, state, step)).shared_tensors()
    with_gradients = torch.func.grad(total, has_aux=True)
    gradients, (tensors, buffers) = with_hooks(with_gradients, trained, shared)
    remaining = iter(tensors)
    leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in seen.leaves]
    gradients = {name: gradient for name, gradient in gradients.items() if name not in seen.unused}
    if step.setup.first_order:
        gradients = {name: gradient.detach() for name, gradient in gradients.items()}
    stepped = Stepped(structure.unflatten(seen.node, leaves), gradients, reached=seen.reached)
    return replace(call, observed=seen.observed), stepped, buffers


def with_first_order_losses(state: State, step: Step) -> tuple[Call, Stepped, Tensors]:
    """The losses keep their graph, and the gradients have none."""
    weights = step.setup.weights(state)
    untracked = [name for name in step.setup.trained if not weights[name].requires_grad]
    leaves = {name: weights[name].detach().requires_grad_() for name in untracked}
    handles = {
        n: leaves[n] if n in leaves else weights[n].view_as(weights[n]) for n in step.setup.trained
    }
    call, result, buffers = _losses(weights, handles, state, step)
    gradients = differentiate(without_extra(result), handles, retain_graph=True)
    if len(leaves) == len(handles) and not outputs.reaches_beyond(result, leaves.values()):
        result = outputs.detached(result)
    return call, Stepped(result, gradients, reached=call.reached()), buffers


class _Attempt(NamedTuple):
    is_finite: bool  # Whether the `sums` are.
    flags: Tensor  # The members that count in those.
    sums: Sequence[Tensor | None]
    call: Call
    stepped: Stepped
    buffers: Tensors


def with_shared_gradients(state: State, step: Step) -> tuple[Call, Stepped, Tensors, Any]:
    """The members' gradients, and as a fourth result `Taken.shared`.

    A member whose loss or shared gradient is not finite skips the step, and is left out.
    """
    handles = {name: state.weights[name].detach().requires_grad_() for name in step.setup.trained}
    inputs, count = [*handles.values(), *step.shared], len(handles)

    def attempt(allowed: Tensor) -> _Attempt:
        """Each attempt runs the forward again, since backward is quicker without `retain_graph`."""
        with torch.enable_grad():
            call, result, buffers = _losses(state.weights, handles, state, step)
            check_differentiable((losses := without_extra(result)).requires_grad)
            flags = losses.isfinite() & allowed.to(losses.device)
            total = (losses if flags.all() else losses.where(flags, 0)).sum()
        with autocast_to(losses.device, None):
            found = torch.autograd.grad(total, inputs, allow_unused=True)
        own = {name: g for name, g in zip(handles, found, strict=False) if g is not None}
        stepped = Stepped(outputs.detached(result), own, reached=call.reached())
        is_finite = all(g is None or g.sum().isfinite() for g in found[count:])
        return _Attempt(is_finite, flags, found[count:], call, stepped, buffers)

    outcome = attempt(torch.tensor([k not in step.lost_rows for k in range(step.local_count)]))
    if not outcome.is_finite and (own := outcome.stepped.gradients):
        outcome = attempt(outcome.flags & uneven.are_finite(own.values()))
    if not outcome.is_finite:  # Only a backward for each member can tell whose gradient it is.
        are_finite = [attempt(alone).is_finite for alone in torch.diag(outcome.flags)]
        outcome = attempt(outcome.flags & outcome.flags.new_tensor(are_finite))
    is_finite, flags, sums, call, stepped, buffers = outcome
    if not state.steps and all(gradient is None for gradient in sums):
        warn_of_no_gradients("parameters of `shared`")
    shared = sums if is_finite else [None] * len(sums), int(flags.sum())
    return call, *skipping(flags, call, stepped, buffers), shared


def _losses(
    weights: Tensors, trained: Tensors, state: State, step: Step
) -> tuple[Call, Any, Tensors]:
    """Run the loss, noting which members use each of `trained`. Gives (call, result, buffers)."""
    call = loss_call(weights | trained, state, step)
    call.observed.unreached = {name: set() for name in trained}
    return call, *step.setup.evaluator.planner.run(call)


def skipping(
    flags: Tensor, call: Call, stepped: Stepped, buffers: Tensors
) -> tuple[Stepped, Tensors]:
    """Make the members without a flag skip this step, and keep their buffers finite."""
    if policy.reads_values_cheaply(flags.device) and not _torch.transformed() and flags.all():
        return stepped, buffers
    gradients, reached, kept = stepped.gradients or {}, stepped.reached, {}
    for name, new in buffers.items():
        old = call.stacked[name] if name in call.stacked else call.inventory.tensors[name]
        kept[name] = new.where(new.isfinite() | uneven.column(flags, new), old.detach())
    return stepped._replace(
        gradients={n: g.to_dense().where(uneven.column(flags, g), 0) for n, g in gradients.items()},
        reached={name: flags & reached[name] if name in reached else flags for name in gradients},
    ), kept
