"""`Embedding` and `EmbeddingBag`.

vmap looks up per-set ids in the concatenation of all the sets' tables. That applies `padding_idx`
to the first set only, and lets an out-of-range id read a row of a neighbouring set.
"""

import torch
from torch import Tensor, nn

from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op

_SUM, _MEAN, _MAX = range(3)


@rule(torch.embedding, always=True)
def embedding(
    mode: Mode,
    op: Op,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    # Only the module's own table can take a sparse gradient: a set's is a slice of a dense tensor.
    sparse = sparse and isinstance(weight, nn.Parameter) and id(weight) not in mode.stand_ins.flags
    if not mode.general() or indices.is_floating_point():
        return op(weight, indices, padding_idx, scale_grad_by_freq, sparse)

    # Invalid ids become an index that is out of range for any table, so the lookup raises. Checking
    # them here would synchronise with the device.
    valid = (indices >= 0) & (indices < len(weight))
    if scale_grad_by_freq:  # A table per set makes torch count ids per set.
        weight, sparse = weight + indices.new_zeros(()), False
    ids = torch.where(valid, indices, torch.iinfo(indices.dtype).min)
    rows = op(weight, ids, -1, scale_grad_by_freq, sparse)
    if padding_idx >= 0:
        rows = torch.where((indices == padding_idx)[..., None], rows.detach(), rows)
    return rows


@rule(torch.embedding_renorm_)
def renormalize(
    mode: Mode, op: Op, input: Tensor, indices: Tensor, max_norm: float, norm_type: float
) -> Tensor:
    norms = torch.linalg.vector_norm(input, norm_type, dim=1)
    shrunk = (_occurrences(indices, len(input)) > 0) & (norms > max_norm)
    return input.mul_(torch.where(shrunk, max_norm / (norms + 1e-7), 1)[:, None])


@rule(torch.embedding_bag, always=True)
def embedding_bag(
    mode: Mode,
    op: Op,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    reduction: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor | None, ...]:
    """torch's kernel has neither a batching rule nor a second derivative."""
    if scale_grad_by_freq:
        if mode.level:
            raise Unbatchable("EmbeddingBag scales gradients by frequency", "Turn that option off.")
        options = (False, per_sample_weights, include_last_offset, padding_idx)
        return op(weight, indices, offsets, True, reduction, *options)

    rows = embedding(mode, torch.embedding, weight, indices, sparse=sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    count = len(offsets) - include_last_offset
    positions = torch.arange(len(indices), dtype=offsets.dtype, device=offsets.device)
    bags = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    if padding_idx is not None:  # Padding goes to an extra bag, which is dropped.
        bags = torch.where(indices == padding_idx % len(weight), count, bags)

    zeros = rows.new_zeros(count + 1, rows.shape[1])
    index = bags[:, None].expand_as(rows)
    if reduction == _MAX:
        pooled = zeros.scatter_reduce(0, index, rows, "amax", include_self=False)
    else:
        pooled = zeros.scatter_add(0, index, rows)
    if reduction == _MEAN:
        pooled = pooled / _occurrences(bags, count + 1).clamp(min=1)[:, None]
    return pooled[:count], None, None, None


def _occurrences(indices: Tensor, size: int) -> Tensor:
    flat = indices.reshape(-1).long()
    return flat.new_zeros(size).scatter_add(0, flat, torch.ones_like(flat))
