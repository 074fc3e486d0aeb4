"""Linear and bilinear layers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._autocast import lowered
from hyperloss._engine.mode import Mode, rule


@rule(F.linear)
def linear(
    mode: Mode, op: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return op(lowered(input), lowered(weight), lowered(bias))


@rule(F.bilinear)
def bilinear(
    mode: Mode,
    op: Callable[..., Tensor],
    input1: Tensor,
    input2: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    if input1.shape[:-1] != input2.shape[:-1]:  # einsum would broadcast; let torch object.
        return op(input1, input2, weight, bias)
    with torch.autocast(input1.device.type, enabled=False):
        output = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return output if bias is None else output + bias
