"""Wanda (Sun et al. 2023): a weight's size, times the norm of the input that it multiplies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.layers import recurrence_spelled_out
from hyperloss._core.masks import Mask
from hyperloss._training.batches import Batch
from hyperloss.pruning._learners import widened
from hyperloss.pruning._private_copy import for_each_mask, forward_on
from hyperloss.pruning._problem import Problem

_CALIBRATION_BATCHES = 128  # At an effort of 1.

_aten = torch.ops.aten
# Where the two factors are among the arguments of each matrix product.
_PRODUCTS = {
    _aten.mm.default: (0, 1),
    _aten.bmm.default: (0, 1),
    _aten.addmm.default: (1, 2),
    _aten.baddbmm.default: (1, 2),
}


def wanda(problem: Problem) -> Callable[[Mask], Mask]:
    batches = problem.stream.sample(math.ceil(problem.effort * _CALIBRATION_BATCHES))
    run = forward_on if problem.scorer.loss_fn is None else problem.scorer.loss_fn

    def score(module: nn.Module, weights: Mask) -> Mask:
        for weight in weights.values():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        squares = _input_squares(module, weights, run, batches)
        return {name: w.detach().abs() * squares.total(name).sqrt() for name, w in weights.items()}

    return for_each_mask(problem, score)


def _input_squares(
    module: nn.Module, weights: Mask, run: Callable[..., Any], batches: Sequence[Batch]
) -> "_InputSquares":
    squares = _InputSquares(weights)
    device = next(iter(weights.values())).device
    # Autocast would multiply by a copy of the weight, and so would the fused attention layers.
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.no_grad(), no_autocast, _Unfused(), recurrence_spelled_out(module), squares:
        for batch in batches:
            run(module, *batch)
    if missing := [name for name in weights if not squares.sums[name]]:
        raise ValueError(
            f"wanda saw no input for {listing(missing)}: no matrix product or convolution used it "
            "as it is, on these batches. Leave it dense with `exclude`, or use another method."
        )
    return squares


class _Unfused(torch.overrides.TorchFunctionMode):
    """Torch's attention layers take their fused path only if no such mode is active."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _InputSquares(_torch.OperatorMode):
    """Sums the squares of the inputs that each entry of some weights multiplies.

    It watches operators and not layers, so it also sees a weight that a parent module reads, and
    a slice or transpose of one.
    """

    def __init__(self, weights: Mask) -> None:
        super().__init__()
        self.weights = weights
        self.names = {w.untyped_storage().data_ptr(): name for name, w in weights.items()}
        # For each view of a weight, by its shape, strides and offset, sums that broadcast to it.
        self.sums: dict[str, dict[tuple[Any, ...], Tensor]] = {name: {} for name in weights}

    def total(self, name: str) -> Tensor:
        total = torch.zeros_like(widened(self.weights[name].detach()))
        for view, sums in self.sums[name].items():
            total.as_strided(*view).add_(sums)
        return total

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            left, right = (args[i] for i in _PRODUCTS[func])
            if self._name(right):
                self._add(right, widened(left).square().sum(-2).unsqueeze(-1))
            if self._name(left):
                self._add(left, widened(right).square().sum(-1).unsqueeze(-2))
        elif func is _aten.convolution.default and self._name(args[1]):
            output = func(*args, **(kwargs or {}))
            # The derivative of the summed output in a weight is the sum of its inputs.
            inputs, weight = widened(args[0]).square(), widened(args[1])
            tensors = torch.ones_like(widened(output)), inputs, weight
            sums = _aten.convolution_backward(*tensors, None, *args[3:], [False, True, False])[1]
            self._add(args[1], sums.relu())
            return output
        elif torch.is_inference_mode_enabled():  # There, `linear` and the like arrive whole.
            with self:
                if (output := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return output
        return func(*args, **(kwargs or {}))

    def _name(self, tensor: Tensor) -> str | None:
        return (
            self.names.get(tensor.untyped_storage().data_ptr())
            if _torch.is_strided(tensor)
            else None
        )

    def _add(self, view: Tensor, sums: Tensor) -> None:
        if view.ndim == 3 and view.stride(0) == 0:  # One weight, for a batch of products.
            view, sums = view[0], sums.sum(0)
        known = self.sums[self.names[view.untyped_storage().data_ptr()]]
        key = view.shape, view.stride(), view.storage_offset()
        known[key] = known[key] + sums if key in known else sums
