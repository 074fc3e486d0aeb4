"""Layers whose weight is low-rank or sparse, computed from its parts."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from hyperloss import _torch
from hyperloss._core.compact import Factors, Sparse
from hyperloss._engine.autograd_nodes import mark_own
from hyperloss._engine.rules import convolution
from hyperloss._engine.rules.linear import linear as dense_linear
from hyperloss._engine.sandbox.mode import Mode, compact_rule

Op = Callable[..., Tensor]


@compact_rule(F.linear)
def linear(mode: Mode, op: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    held = getattr(weight, "held", None)
    if isinstance(held, Factors) and weight.ndim == 2:
        return _low_rank(mode, input, held, bias)
    fits = input.shape[-1:] == weight.shape[1:] and input.dtype == weight.dtype
    plain = fits and input.numel() and input.layout == torch.strided
    if isinstance(held, Sparse) and plain and not mode.differentiates:
        return _sparse(mode, input, held, bias)
    return op(input, weight, bias)


@compact_rule(torch.addmm)
def addmm(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """As in Hugging Face's Conv1D, whose weight is `[in, out]`."""
    held = getattr(args[-1], "held", None)
    if kwargs or not isinstance(held, Factors) or args[0].shape != held.base.shape[1:]:
        return op(*args, **kwargs)
    return _low_rank(mode, args[1], Factors(held.base.T, held.right.T, held.left.T), args[0])


def _low_rank(mode: Mode, input: Tensor, held: Factors, bias: Tensor | None) -> Tensor:
    own_bias = mode.varies(bias)
    shared = dense_linear(mode, F.linear, input, held.base, None if own_bias else bias)
    hidden = F.linear(input, held.right)
    results, lefts = mode.stacked(shared), mode.stacked(held.left)
    if results is None or lefts is None or not results.dtype == lefts.dtype == hidden.dtype:
        output = shared + F.linear(hidden, held.left)
    else:  # One pass over the outputs instead of two.
        rows = mode.for_each(hidden, len(lefts)).reshape(len(lefts), -1, hidden.shape[-1])
        add: Op = Tensor.baddbmm if torch.is_grad_enabled() else Tensor.baddbmm_
        summed = add(results.reshape(len(lefts), -1, shared.shape[-1]), rows, lefts.mT)
        output = mode.unstacked(summed.view(results.shape))
    return output + bias.to(output.dtype) if own_bias and bias is not None else output


@compact_rule(torch.conv1d, torch.conv2d, torch.conv3d)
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
    """The change is a convolution to `rank` channels, then a pointwise one."""
    held, options = getattr(weight, "held", None), (stride, padding, dilation)
    if not isinstance(held, Factors) or groups != 1:
        return op(input, weight, bias, *options, groups)

    def run(*args: Any) -> Tensor:
        return convolution.conv2d(mode, op, *args) if op is torch.conv2d else op(*args)

    hidden = run(input, held.right.unflatten(1, weight.shape[1:]), None, *options)
    change = run(hidden, held.left.reshape(*held.left.shape, *[1] * (weight.ndim - 2)), bias)
    return change + run(input, held.base, None, *options)


def _sparse(mode: Mode, input: Tensor, held: Sparse, bias: Tensor | None) -> Tensor:
    """All the tile's sets as one sparse matrix, times the input laid out as `[features, batch]`."""
    height, width = held.base.shape
    parts = [mode.stacked(part) if mode.level else part[None] for part in held[1:]]
    tile = Sparse(held.base, *parts)  # type: ignore[arg-type]
    own = mode.stacked(input)
    rows = input.reshape(1, -1, width) if own is None else own.reshape(len(own), -1, width)
    with _torch.below_transforms():
        result = _SparseProduct.apply(tile.values, rows.mT.reshape(len(rows) * width, -1), tile)
    if bias is not None:
        biases = mode.for_each(bias, len(tile.values)) if mode.level else bias
        result = result.add_(biases.reshape(-1, 1))
    result = result.view(-1, height, result.shape[1]).mT.reshape(-1, *input.shape[:-1], height)
    return mode.unstacked(result) if mode.level else result[0].contiguous()


def _end_to_end(indices: Tensor, step: int) -> Tensor:
    """`[K, n]` indices, each into its own set's `step` things, as indices into all of those."""
    if not step:
        return indices.flatten()
    return (indices + torch.arange(0, len(indices) * step, step, device="cpu")[:, None]).flatten()


def _weighted_sums(table: Tensor, picks: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    # Several times as fast as a product with a CSR matrix, which is the same thing.
    return F.embedding_bag(
        picks, table.detach(), starts, mode="sum", per_sample_weights=weights.detach().flatten()
    )


@cache
def _spend_beta_warning() -> None:
    """torch warns once that CSR is in beta, which would puzzle a user who never asked for it."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def _sampled(starts: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Some entries of `left @ right.T`, listed as in a CSR matrix."""
    zeros, shape = left.new_zeros(len(columns)), (len(left), len(right))
    _spend_beta_warning()
    pattern = torch.sparse_csr_tensor(
        starts, columns, zeros, shape, device="cpu", check_invariants=False
    )
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()


class _SparseProduct(torch.autograd.Function):
    """Takes `[K, n]` values, and the `[columns, batch]` input of all sets or of each in turn."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, input: Tensor, tile: Sparse) -> Tensor:
        mark_own(ctx)
        width, input = tile.base.shape[1], input.contiguous()
        ctx.tile, ctx.shared = tile, len(input) == width
        ctx.columns = _end_to_end(tile.columns, 0 if ctx.shared else width)
        ctx.starts = _end_to_end(tile.starts, values.shape[1])
        ctx.save_for_backward(values, input)
        return _weighted_sums(input, ctx.columns, ctx.starts, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (values, input), tile, gradient = ctx.saved_tensors, ctx.tile, grad_outputs[0].contiguous()
        in_values = in_input = None
        if ctx.needs_input_grad[0]:
            starts = F.pad(ctx.starts, (0, 1), value=values.numel())
            in_values = _sampled(starts, ctx.columns, gradient, input).view(values.shape)
        if ctx.needs_input_grad[1]:
            rows = _end_to_end(tile.rows, tile.base.shape[0])
            starts = _end_to_end(tile.column_starts, values.shape[1])
            in_input = _weighted_sums(gradient, rows, starts, values.gather(1, tile.order))
            in_input = in_input.view(-1, *input.shape).sum(0) if ctx.shared else in_input
        return in_values, in_input, None
