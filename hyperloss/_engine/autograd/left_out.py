"""Keeping a set that is left out of the loss out of the gradients.

With separate copies, backward never enters the graph of a copy whose result is not used. Here all
sets share one graph. An unused set gets a gradient of zeros, and zero times its NaN is NaN. So a
set whose `grad_outputs` are all zero counts as left out, and the NaN that it causes is removed.

In a per-set gradient, that NaN has a row of its own. In the gradient of a shared tensor it has been
added up already, so the other sets are run again without it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.devices import policy

Gradients = Sequence[Tensor | None]


def active_sets(grad_outputs: Gradients, among: Tensor | None = None) -> Tensor | None:
    """`[K]` flags for the sets that have a gradient. None means that all are known to have one.

    Args:
        grad_outputs: Each leads with K.
        among: Flags from an earlier backward, which is now being differentiated.
    """
    given = []
    for gradient in grad_outputs:
        if gradient is not None and gradient.numel():
            given.append(gradient if gradient.layout == torch.strided else gradient.to_dense())
            if policy.reads_values_cheaply(gradient.device) and is_readable(firsts := given[-1]):
                while firsts.ndim > 1:
                    firsts = firsts.select(1, 0)
                if firsts.all():  # The usual case, which needs only one entry of each row.
                    return among
    if not given:
        return among
    flags = [(rows != 0).reshape(len(rows), -1).any(1) for rows in given]
    active = reduce(Tensor.logical_or, flags)
    return active if among is None else active & among


def without_left_out(gradient: Any, active: Tensor | None) -> Any:
    """A per-set gradient, with zeros for whatever is not finite in the rows of inactive sets.

    Finite entries stay. They are zero too, but their derivative in `grad_outputs` is not.
    """
    if gradient is None or active is None or gradient.layout != torch.strided:
        return gradient
    column = active.to(gradient.device).reshape(-1, *[1] * (gradient.ndim - 1))
    return gradient.where(column | gradient.isfinite(), 0)


def partial_derivatives(
    results: Gradients,
    inputs: Sequence[Tensor],
    grad_outputs: Gradients,
    create_graph: bool,
    retain_graph: bool = True,
) -> list[Any]:
    """A backward pass that stops at each input, even one that was computed from another.

    The inputs' hooks do not run, since the caller's own backward will reach them. For the same
    reason the graph should be retained, unless all inputs are leaves.
    """
    pairs = [
        (result, gradient)
        for result, gradient in zip(results, grad_outputs, strict=True)
        if result is not None and result.requires_grad and gradient is not None
    ]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not (pairs and wanted):
        return [None] * len(inputs)
    with ExitStack() as stack, _torch.hooks_suspended(wanted):
        for tensor in wanted:
            if (node := tensor.grad_fn) is not None:
                stack.enter_context(node.register_prehook(partial(_stop, tensor.output_nr)))
            if tensor.retains_grad:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        outputs, given = zip(*pairs, strict=True)
        found = iter(_torch.run_backward(outputs, given, wanted, retain_graph, create_graph))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _stop(position: int, grad_outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return *grad_outputs[:position], None, *grad_outputs[position + 1 :]


def is_readable(tensor: Tensor) -> bool:
    has_values = _torch.is_ordinary(_torch.physical(tensor)) and not tensor.is_meta
    return has_values and not (_torch.is_batched(tensor) or policy.is_capturing(tensor.device))
