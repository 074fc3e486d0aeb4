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
    """One batched product that adds the bias too. vmap would add it in a second pass."""
    input, weight, bias = lowered(input), lowered(weight), lowered(bias)
    weights = mode.stacked(weight)
    usual = weight.ndim == 2 and input.ndim and (bias is None or bias.shape == weight.shape[:1])
    if weights is None or not usual or input.layout != torch.strided:
        return op(input, weight, bias)

    rows = mode.stacked(input)
    biases = None if bias is None else mode.for_each(bias, len(weights))
    if input.ndim <= 2:
        return mode.unstacked(_by_columns(input, rows, weights, biases))

    count = len(weights)
    rows = input.flatten(0, -2).expand(count, -1, -1) if rows is None else rows.flatten(1, -2)
    if biases is None:
        product = torch.bmm(rows, weights.mT)
    else:
        product = torch.baddbmm(biases[:, None], rows, weights.mT)
    return mode.unstacked(product.unflatten(1, input.shape[:-1]))


def _by_columns(
    input: Tensor, rows: Tensor | None, weights: Tensor, biases: Tensor | None
) -> Tensor:
    """`W x^T`, which leaves a batch of vectors in memory as `[K, features, batch]`.

    The next layer reads that as it is, and the weights' gradient comes out in their own layout.
    """
    if rows is None:  # All sets' weights meet the same input: one ordinary product.
        shared = torch.atleast_2d(input)
        if biases is None:
            product = weights.flatten(0, 1) @ shared.T
        elif shared.shape[1] < weights.shape[1]:
            # As one more column of a narrow input, the bias costs no pass over the wider result.
            matrix = torch.cat([weights, biases[..., None]], -1).flatten(0, 1)
            product = matrix @ F.pad(shared, (0, 1), value=1.0).T
        else:
            product = torch.addmm(biases.reshape(-1, 1), weights.flatten(0, 1), shared.T)
        product = product.unflatten(0, weights.shape[:2])
    else:
        columns = rows.mT if input.ndim == 2 else rows[..., None]
        if biases is None:
            product = torch.bmm(weights, columns)
        else:
            product = torch.baddbmm(biases[..., None], weights, columns)
    return product.mT if input.ndim == 2 else product.squeeze(-1)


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
