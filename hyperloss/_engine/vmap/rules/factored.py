"""Layers with a factored weight: one product with the base, and gates on the activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._core.factors import Factors
from hyperloss._engine.sandbox.mode import Mode, factored_rule
from hyperloss._engine.sandbox.placeholder import Placeholder
from hyperloss._engine.vmap.rules import convolution, embedding
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.linear import linear as dense_linear
from hyperloss._torch.autocast import autocast_to


def _held(weight: Any, ndim: int | None = None) -> Factors | None:
    fits = type(weight) is Placeholder and ndim in (None, weight.ndim)
    return weight.held if fits else None


def _gated(activations: Tensor, gates: Tensor | None, behind: int = 0, groups: int = 1) -> Tensor:
    """`behind` axes follow the gated one. Every one of `groups` has the same gates."""
    if gates is None:
        return activations
    gates = gates if groups == 1 else gates.repeat(groups)
    if activations.shape[-1 - behind] != len(gates):  # The layer will raise; a product might not.
        return activations
    return activations * gates.to(activations.dtype).view(-1, *[1] * behind)


@factored_rule(F.linear)
def linear(mode: Mode, op: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    factors = _held(weight, 2)
    return op(input, weight, bias) if factors is None else _linear(mode, input, factors, bias)


@factored_rule(torch.addmm)
def addmm(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """Handles Hugging Face's Conv1D, which calls `addmm` with an `[in, out]` weight."""
    factors = None if kwargs else _held(args[-1], 2)
    if factors is None or args[0].shape != factors.base.shape[1:] or args[1].ndim != 2:
        return op(*args, **kwargs)
    return _linear(mode, args[1], factors.transposed(), args[0])


@factored_rule(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def matmul(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    factors = None if kwargs else _held(args[-1], 2)
    if factors is None:
        return op(*args, **kwargs)
    return _linear(mode, args[0], factors.transposed(), None)


def _linear(mode: Mode, input: Tensor, factors: Factors, bias: Tensor | None) -> Tensor:
    adds_later = bias is not None and (mode.varies(bias) or factors.rows is not None)
    gated = _gated(input, factors.gates(1))
    output = dense_linear(mode, F.linear, gated, factors.base, None if adds_later else bias)
    output = _gated(output, factors.gates(0))
    if factors.rank:
        output = _plus_product(mode, output, F.linear(input, factors.right), factors.left)
    return output + bias.to(output.dtype) if adds_later and bias is not None else output


def _plus_product(mode: Mode, output: Tensor, hidden: Tensor, left: Tensor) -> Tensor:
    """`output + hidden @ left.T`, in one pass. Nothing else holds `output`."""
    results, lefts = mode.stacked(output), mode.stacked(left)
    if results is None or lefts is None or not results.dtype == lefts.dtype == hidden.dtype:
        return output + F.linear(hidden, left)
    rows = mode.for_each(hidden).reshape(mode.count, -1, hidden.shape[-1])
    add: Op = Tensor.baddbmm if torch.is_grad_enabled() else Tensor.baddbmm_
    summed = add(results.reshape(mode.count, -1, output.shape[-1]), rows, lefts.mT)
    return mode.unstacked(summed.view(results.shape))


@factored_rule(torch.conv1d, torch.conv2d, torch.conv3d)
def convolve(
    mode: Mode,
    op: Op,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The low-rank change is a convolution to `rank` channels a group, then a pointwise one."""
    factors, options = _held(weight), (stride, padding, dilation, groups)
    if factors is None:
        return op(input, weight, bias, *options)

    def run(input: Tensor, weight: Tensor, *options: Any) -> Tensor:
        args = input, weight, None, *options
        return convolution.conv2d(mode, op, *args) if op is torch.conv2d else op(*args)

    spatial = weight.ndim - 2
    output = run(_gated(input, factors.gates(1), spatial, groups), factors.base, *options)
    output = _gated(output, factors.gates(0), spatial)
    if factors.rank:
        pointwise, filters = _as_filters(factors, groups)
        output = run(run(input, filters, *options), pointwise, 1, 0, 1, groups) + output
    return _with_bias(output, bias, spatial)


@factored_rule(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def convolve_transposed(
    mode: Mode,
    op: Op,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """The same steps as in `convolve`, in reverse."""
    factors, options = _held(weight), (stride, padding, output_padding, groups, dilation)
    if factors is None:
        return op(input, weight, bias, *options)
    spatial = weight.ndim - 2
    output = op(_gated(input, factors.gates(0), spatial), factors.base, None, *options)
    output = _gated(output, factors.gates(1), spatial, groups)
    if factors.rank:
        pointwise, filters = _as_filters(factors, groups)
        output = op(op(input, pointwise, groups=groups), filters, None, *options) + output
    return _with_bias(output, bias, spatial)


def _as_filters(factors: Factors, groups: int) -> tuple[Tensor, Tensor]:
    ones = [1] * (factors.base.ndim - 2)
    filters = factors.right.unflatten(1, factors.base.shape[1:]).repeat(groups, 1, *ones)
    return factors.left.reshape(*factors.left.shape, *ones), filters


def _with_bias(output: Tensor, bias: Tensor | None, spatial: int) -> Tensor:
    return output if bias is None else output + bias.to(output.dtype).view(-1, *[1] * spatial)


@factored_rule(torch.embedding)
def look_up(
    mode: Mode,
    op: Op,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    factors = _held(weight, 2)
    if factors is None or scale_grad_by_freq:
        return op(weight, indices, padding_idx, scale_grad_by_freq, sparse)

    def rows_of(table: Tensor) -> Tensor:
        return embedding.embedding(mode, op, table, indices)

    output = _gated(rows_of(factors.base), factors.gates(1))
    if (gates := factors.gates(0)) is not None:
        output = output * rows_of(gates[:, None])
    if factors.rank:
        with autocast_to(output.device, None):
            output = output + rows_of(factors.left) @ factors.right
    if padding_idx >= 0:
        output = torch.where((indices == padding_idx)[..., None], output.detach(), output)
    return output


# These views of a factored weight are factored too.


@factored_rule(Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t)  # type: ignore[attr-defined]
def transpose(mode: Mode, op: Op, input: Placeholder) -> Tensor:
    factors = _held(input, 2)
    return op(input) if factors is None else Placeholder(factors.transposed(), input.signal)


@factored_rule(Tensor.split, Tensor.chunk)
def split(mode: Mode, op: Op, input: Placeholder, *args: Any, **kwargs: Any) -> Any:
    """`MultiheadAttention` splits its packed weight, unless queries, keys and values are one."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if dim != 0:
        return op(input, *args, **kwargs)
    pieces, start = [], 0
    for rows in op(torch.empty(len(input), 0), *args, **kwargs):
        pieces.append(Placeholder(input.held.narrowed(start, len(rows)), input.signal))
        start += len(rows)
    return tuple(pieces)
