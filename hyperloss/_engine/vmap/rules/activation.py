"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.convolution import last_folded, unfold


@rule(torch.relu, Tensor.relu, torch.relu_, Tensor.relu_)
def relu(mode: Mode, op: Op, input: Tensor) -> Tensor:
    """Keeps images folded (see `convolution`).

    An in-place ReLU on the unfolded view would also cost a copy in backward.
    """
    folded = last_folded(mode, input)
    if folded is None:
        return op(input)
    images = op(folded.images)
    if images is folded.images:
        return input
    return unfold(mode, images, unrectified=folded.images)


@rule(F.hardsigmoid, always=True)
def hardsigmoid(mode: Mode, op: Op, input: Tensor, inplace: bool = False) -> Tensor:
    """torch's kernel has no second derivative."""
    output = F.relu6(input + 3) / 6
    if inplace:
        mode.lender.before_write(input)
        return input.copy_(output)
    return output
