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
    compact = getattr(weight, "held", None)
    if isinstance(compact, Factors) and weight.ndim == 2:
        return _low_rank(mode, input, compact, bias)
    fits = input.shape[-1:] == weight.shape[1:] and input.dtype == weight.dtype
    plain = fits and input.numel() and input.layout == torch.strided
    if isinstance(compact, Sparse) and plain and not mode.differentiates:
        return _sparse(mode, input, compact, bias)
    return op(input, weight, bias)


@compact_rule(torch.addmm)
def addmm(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """Handles Hugging Face's Conv1D, which calls `addmm` with an `[in, out]` weight."""
    compact = getattr(args[-1], "held", None)
    if kwargs or not isinstance(compact, Factors) or args[0].shape != compact.base.shape[1:]:
        return op(*args, **kwargs)
    return _low_rank(
        mode, args[1], Factors(compact.base.T, compact.right.T, compact.left.T), args[0]
    )


def _low_rank(mode: Mode, input: Tensor, factors: Factors, bias: Tensor | None) -> Tensor:
    per_set_bias = mode.varies(bias)
    shared = dense_linear(mode, F.linear, input, factors.base, None if per_set_bias else bias)
    hidden = F.linear(input, factors.right)
    results, lefts = mode.stacked(shared), mode.stacked(factors.left)
    if results is None or lefts is None or not results.dtype == lefts.dtype == hidden.dtype:
        output = shared + F.linear(hidden, factors.left)
    else:  # One pass over the outputs instead of two.
        rows = mode.for_each(hidden, len(lefts)).reshape(len(lefts), -1, hidden.shape[-1])
        add: Op = Tensor.baddbmm if torch.is_grad_enabled() else Tensor.baddbmm_
        summed = add(results.reshape(len(lefts), -1, shared.shape[-1]), rows, lefts.mT)
        output = mode.unstacked(summed.view(results.shape))
    return output + bias.to(output.dtype) if per_set_bias and bias is not None else output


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
    """The low-rank update is a convolution to `rank` channels, then a pointwise convolution."""
    compact, options = getattr(weight, "held", None), (stride, padding, dilation)
    if not isinstance(compact, Factors) or groups != 1:
        return op(input, weight, bias, *options, groups)

    def run(*args: Any) -> Tensor:
        return convolution.conv2d(mode, op, *args) if op is torch.conv2d else op(*args)

    hidden = run(input, compact.right.unflatten(1, weight.shape[1:]), None, *options)
    delta = run(hidden, compact.left.reshape(*compact.left.shape, *[1] * (weight.ndim - 2)), bias)
    return delta + run(input, compact.base, None, *options)


def _sparse(mode: Mode, input: Tensor, sparse: Sparse, bias: Tensor | None) -> Tensor:
    """Multiply the tile's sets, as one sparse matrix, by the input as `[features, batch]`."""
    height, width = sparse.base.shape
    parts = [mode.stacked(part) if mode.level else part[None] for part in sparse[1:]]
    tile = Sparse(sparse.base, *parts)  # type: ignore[arg-type]
    stacked = mode.stacked(input)
    rows = (
        input.reshape(1, -1, width) if stacked is None else stacked.reshape(len(stacked), -1, width)
    )
    with _torch.below_transforms():
        result = _SparseProduct.apply(tile.values, rows.mT.reshape(len(rows) * width, -1), tile)
    if bias is not None:
        biases = mode.for_each(bias, len(tile.values)) if mode.level else bias
        result = result.add_(biases.reshape(-1, 1))
    result = result.view(-1, height, result.shape[1]).mT.reshape(-1, *input.shape[:-1], height)
    return mode.unstacked(result) if mode.level else result[0].contiguous()


def _flat_indices(indices: Tensor, step: int) -> Tensor:
    """Flatten `[K, n]` per-set indices, adding `k * step` to those of set k."""
    if not step:
        return indices.flatten()
    return (indices + torch.arange(0, len(indices) * step, step, device="cpu")[:, None]).flatten()


def _weighted_sums(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    # This equals a product with a CSR matrix, and is several times as fast.
    return F.embedding_bag(
        indices, table.detach(), offsets, mode="sum", per_sample_weights=weights.detach().flatten()
    )


@cache
def _silence_beta_warning() -> None:
    """Silence torch's one-time warning that CSR is in beta: the user never asked for CSR."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def _sampled_product(starts: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` at the CSR pattern that `starts` and `columns` give."""
    zeros, shape = left.new_zeros(len(columns)), (len(left), len(right))
    _silence_beta_warning()
    pattern = torch.sparse_csr_tensor(
        starts, columns, zeros, shape, device="cpu", check_invariants=False
    )
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()


class _SparseProduct(torch.autograd.Function):
    """`[K, n]` values times a shared `[columns, batch]` or per-set `[K * columns, batch]` input."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, input: Tensor, tile: Sparse) -> Tensor:
        mark_own(ctx)
        width, input = tile.base.shape[1], input.contiguous()
        ctx.tile, ctx.shared = tile, len(input) == width
        ctx.columns = _flat_indices(tile.columns, 0 if ctx.shared else width)
        ctx.starts = _flat_indices(tile.starts, values.shape[1])
        ctx.save_for_backward(values, input)
        return _weighted_sums(input, ctx.columns, ctx.starts, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (values, input), tile = ctx.saved_tensors, ctx.tile
        grad_output = grad_outputs[0].contiguous()
        grad_values = grad_input = None
        if ctx.needs_input_grad[0]:
            starts = F.pad(ctx.starts, (0, 1), value=values.numel())
            grad_values = _sampled_product(starts, ctx.columns, grad_output, input).view(
                values.shape
            )
        if ctx.needs_input_grad[1]:
            rows = _flat_indices(tile.rows, tile.base.shape[0])
            starts = _flat_indices(tile.column_starts, values.shape[1])
            grad_input = _weighted_sums(grad_output, rows, starts, values.gather(1, tile.order))
            grad_input = grad_input.view(-1, *input.shape).sum(0) if ctx.shared else grad_input
        return grad_values, grad_input, None
