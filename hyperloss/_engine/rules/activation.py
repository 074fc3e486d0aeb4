"""Activations that lack a second derivative or a batching rule."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from hyperloss._engine.mode import Mode, rule


@rule(F.hardsigmoid, always=True)
def hardsigmoid(
    mode: Mode, op: Callable[..., Tensor], input: Tensor, inplace: bool = False
) -> Tensor:
    output = F.relu6(input + 3) / 6
    if inplace:
        mode.guard.before_write(input)
        return input.copy_(output)
    return output
