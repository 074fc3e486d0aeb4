"""Activations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._engine.rules.convolution import last_folded, unfold
from hyperloss._engine.sandbox.mode import Mode, rule


@rule(torch.relu, Tensor.relu, torch.relu_, Tensor.relu_)
def relu(mode: Mode, op: Callable[..., Tensor], input: Tensor) -> Tensor:
    """Keeps images folded. In place on a view of them, it would also cost a copy in backward."""
    known = last_folded(mode, input)
    if known is None:
        return op(input)
    images = op(known.images)
    if images is known.images:
        return input
    return unfold(mode, images, images.shape[1] // input.shape[1], unrectified=known.images)


@rule(F.hardsigmoid, always=True)
def hardsigmoid(
    mode: Mode, op: Callable[..., Tensor], input: Tensor, inplace: bool = False
) -> Tensor:
    """torch's has no second derivative."""
    output = F.relu6(input + 3) / 6
    if inplace:
        mode.guard.before_write(input)
        return input.copy_(output)
    return output
