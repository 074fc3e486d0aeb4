"""Linear and bilinear layers, and other products with an addend."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import is_continuous
from hyperloss._engine.autograd.matmul import product
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op, functions_and_methods
from hyperloss._torch.autocast import autocast_to, lowered


@rule(F.linear)
def linear(mode: Mode, op: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One batched product that includes the bias, which vmap would add in a second pass."""
    input, weight, bias = lowered(input), lowered(weight), lowered(bias)
    weights = mode.stacked(weight)
    usual = weight.ndim == 2 and input.ndim and (bias is None or bias.shape == weight.shape[:1])
    if not usual or input.layout != torch.strided:
        return op(input, weight, bias)
    rows = mode.stacked(input)
    if weights is None:
        if rows is None or mode.varies(bias) or not _torch.is_ordinary(weight):
            return op(input, weight, bias)
        result = product(rows.flatten(0, -2), weight.T, bias)
        return mode.unstacked(result.unflatten(0, rows.shape[:-1]))

    biases = None if bias is None else mode.for_each(bias)
    if input.ndim <= 2:
        return mode.unstacked(_by_columns(input, rows, weights, biases))
    rows = input.flatten(0, -2).expand(mode.count, -1, -1) if rows is None else rows.flatten(1, -2)
    result = product(rows, weights.mT, None if biases is None else biases[:, None])
    return mode.unstacked(result.unflatten(1, input.shape[:-1]))


def _by_columns(
    input: Tensor, rows: Tensor | None, weights: Tensor, biases: Tensor | None
) -> Tensor:
    """Compute `W x^T`, so that the output lies in memory as `[K, features, batch]`.

    The next layer reads that layout without a copy, and the weights' gradient comes out in the
    weights' layout.
    """
    if rows is None:  # All sets share the input, so one ordinary product is enough.
        shared = torch.atleast_2d(input)
        if biases is not None and shared.shape[1] < weights.shape[1]:
            # Appending a column of ones to the narrow input saves a pass over the wider output to
            # add the bias.
            weights, biases = torch.cat([weights, biases[..., None]], -1), None
            shared = F.pad(shared, (0, 1), value=1.0)
        addend = None if biases is None else biases.reshape(-1, 1)
        result = product(weights.flatten(0, 1), shared.T, addend).unflatten(0, weights.shape[:2])
    else:
        columns = rows.mT if input.ndim == 2 else rows[..., None]
        result = product(weights, columns, None if biases is None else biases[..., None])
    return result.mT if input.ndim == 2 else result.squeeze(-1)


@rule(torch.sparse.mm, torch.spmm)
def sparse_product(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """One product, with the sets' columns side by side. vmap would make one for each set."""
    if kwargs or len(args) != 2 or not all(isinstance(arg, Tensor) for arg in args):
        return op(*args, **kwargs)
    matrix, dense = args[0], mode.stacked(args[1])
    if dense is None or dense.ndim != 3 or dense.layout != torch.strided or mode.varies(matrix):
        return op(*args)
    count, _, columns = dense.shape
    result = op(matrix, dense.transpose(0, 1).flatten(1))
    return mode.unstacked(result.unflatten(1, (count, columns)).transpose(0, 1))


@rule(F.bilinear)
def bilinear(
    mode: Mode, op: Op, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if input1.shape[:-1] != input2.shape[:-1]:  # einsum would broadcast; let torch raise.
        return op(input1, input2, weight, bias)
    with autocast_to(input1.device, None):
        output = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return output if bias is None else output + bias


@rule(*functions_and_methods("addmm addmv addbmm baddbmm"))
@rule(Tensor.addmm_, Tensor.addmv_, Tensor.addbmm_, Tensor.baddbmm_)
def add_product(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Unlike vmap, torch ignores `input` if `beta` is 0, and truncates the factors for integers."""
    if not isinstance(input, Tensor):
        return op(input, *args, **kwargs)
    if is_continuous(input):
        if kwargs.get("beta") == 0:  # It often comes from `torch.empty`, and may hold NaN.
            input = input.zero_() if op.__name__.endswith("_") else input.nan_to_num(0, 0, 0)
        return op(input, *args, **kwargs)
    kwargs |= {name: int(kwargs[name]) for name in ("alpha", "beta") if name in kwargs}
    if op in (torch.addbmm, Tensor.addbmm) and len(args) == 2:  # vmap would also widen its sum.
        op, args = torch.addmm, (args[0].transpose(0, 1).flatten(1), args[1].flatten(0, 1))
    return op(input, *args, **kwargs)
