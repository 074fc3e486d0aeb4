"""Weights that are held as a list of entries: `[K, n]` values, and their flat positions."""

import torch
from torch import Tensor


def positions_of(masks: Tensor, most: int) -> Tensor:
    """The rising positions of what each of K masks keeps, given the `most` that any of them does.

    All lists have one length, which is rounded up so that similar masks share their compiled
    programs. A list is filled up with the first entries that its mask prunes.
    """
    kept = masks.flatten(1).to(torch.bool, copy=True)
    step = 1 << max(most.bit_length() - 4, 0)
    length = min(max(-(-most // step) * step, 1), kept.shape[1])
    missing = length - torch.stack([row.count_nonzero() for row in kept])
    kept[:, :length] |= (~kept[:, :length]).cumsum(1) <= missing[:, None]
    return (kept.flatten().nonzero() % kept.shape[1]).view(len(kept), length)


def entries(weights: Tensor, positions: Tensor) -> Tensor:
    return weights.flatten(positions.ndim - 1).gather(-1, positions)


def dense(values: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
    """The native executor knows this form, and multiplies by the entries alone."""
    zeros = values.new_zeros(*values.shape[:-1], shape.numel())
    return zeros.scatter_add(-1, positions, values).unflatten(-1, shape)
