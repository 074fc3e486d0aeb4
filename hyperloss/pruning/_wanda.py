"""Wanda (Sun et al. 2023): a weight's size, times the norm of the input that it multiplies.

The paper prunes one block after another. Here all inputs are measured at once, in each round.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.masks import Mask
from hyperloss._core.numerics import at_least_float32
from hyperloss._training.batches import Batch
from hyperloss.pruning._calls import forward_on
from hyperloss.pruning._criteria import Score, for_each_mask
from hyperloss.pruning._problem import Problem
from hyperloss.pruning._products import ProductWatcher
from hyperloss.pruning._refit.outputs import is_encoder_decoder

_CALIBRATION_BATCHES = 128  # At an effort of 1.


def wanda(problem: Problem) -> Score:
    batches = problem.stream.sample(math.ceil(problem.effort * _CALIBRATION_BATCHES))
    run = forward_on if problem.scorer.loss_fn is None else problem.scorer.loss_fn

    def score(module: nn.Module, weights: Mask) -> Mask:
        squares = _InputSquares(weights)
        with squares.watching(module):
            for batch in batches:
                squares.padding = _padding(module, batch)
                run(module, *batch)
        if missing := [name for name in weights if not squares.sums[name]]:
            raise ValueError(
                f"wanda saw no input for {listing(missing)}: no matrix product or convolution used "
                "it as it is, on these batches. Leave it dense with `exclude`, or use another "
                "method."
            )
        return {name: w.detach().abs() * squares.total(name).sqrt() for name, w in weights.items()}

    return for_each_mask(problem, score)


def _padding(module: nn.Module, batch: Batch) -> Tensor | None:
    """True for each token that a dict in the batch marks as padding, in one column."""
    masks = [item.get("attention_mask") for item in batch if isinstance(item, Mapping)]
    if len(masks) != 1 or not isinstance(masks[0], Tensor) or masks[0].ndim != 2:
        return None
    if is_encoder_decoder(module):
        return None  # Its decoder's tokens could not be told from those that the mask is for.
    return None if (masks[0] < 0).any() else masks[0].reshape(-1, 1) == 0


class _InputSquares(ProductWatcher):
    """Sums the squares of the inputs that each entry of some weights multiplies."""

    def __init__(self, weights: Mask) -> None:
        super().__init__(weights)
        self.padding: Tensor | None = None
        # For each view of a weight, by its shape, strides and offset, sums that broadcast to it.
        self.sums: dict[str, dict[tuple[Any, ...], Tensor]] = {name: {} for name in weights}

    def total(self, name: str) -> Tensor:
        total = torch.zeros_like(at_least_float32(self.weights[name].detach()))
        for view, sums in self.sums[name].items():
            total.as_strided(*view).add_(sums)
        return total

    def product(self, name: str, view: Tensor, summed: int, other: Tensor) -> None:
        squares, padding = at_least_float32(other).square(), self.padding
        if padding is not None and summed == -2 and other.shape[:-1].numel() == len(padding):
            squares.masked_fill_(padding.to(other.device).view(*other.shape[:-1], 1), 0)
        self._add(name, view, squares.sum(summed).unsqueeze(-3 - summed))

    def convolution(self, name: str, args: Any, output: Tensor) -> None:
        # The derivative of the summed output in a weight is the sum of its inputs.
        tensors = (
            torch.ones_like(at_least_float32(output)),
            at_least_float32(args[0]).square(),
            at_least_float32(args[1]),
        )
        wanted = [False, True, False]
        sums = torch.ops.aten.convolution_backward(*tensors, None, *args[3:], wanted)[1]
        self._add(name, args[1], sums.relu())

    def _add(self, name: str, view: Tensor, sums: Tensor) -> None:
        if view.ndim == 3 and view.stride(0) == 0:  # One weight, for a batch of products.
            view, sums = view[0], sums.sum(0)
        known, key = self.sums[name], (view.shape, view.stride(), view.storage_offset())
        known[key] = known[key] + sums if key in known else sums
