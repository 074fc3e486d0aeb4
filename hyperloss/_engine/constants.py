"""Finding the buffers that all sets have just as the module does, as `stack` gives constant ones.

A call reads those from the module, so that the work on them is done once. If the code writes to one
after all, each set gets a copy of its own, as for any shared buffer.
"""

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.sets import Sets
from hyperloss._engine.changes import as_bits
from hyperloss._engine.devices import policy
from hyperloss._engine.sandbox.lender import is_counter

# These are equal only until the first call, which would be recorded for that call alone.
_STATISTICS = ("running_mean", "running_var")
# Elements. A run of training does not copy its buffers, so comparing more could cost it too much.
_MOST_IN_TRAINING = 2**20


def constant_buffers(sets: Sets, inventory: Inventory) -> dict[str, int]:
    """The buffers that every set has just as the module does, with their positions in the sets."""
    buffers = inventory.buffers
    if not buffers or _torch.transformed():
        return {}
    return {
        name: i
        for i, (name, rows) in enumerate(sets.tensors.items())
        if name in buffers and not (name.endswith(_STATISTICS) or is_counter(buffers[name]))
        if name in sets.buffers or rows.is_sparse or rows.numel() <= _MOST_IN_TRAINING
        if repeats(rows, buffers[name])
    }


def repeats(rows: Tensor, tensor: Tensor) -> bool:
    """Whether each row has the bits of `tensor`. False on an accelerator, to avoid a sync."""
    if rows.requires_grad or tensor.requires_grad or not policy.reads_values_cheaply(rows.device):
        return False
    if rows.dtype != tensor.dtype or rows.shape[1:] != tensor.shape:
        return False
    if rows.is_sparse and tensor.is_sparse:
        (indices, values), (places, own) = map(_torch.sparse_entries, (rows, tensor))
        sets = torch.arange(len(rows), device=rows.device).repeat_interleave(len(own))
        expected = torch.cat([sets[None], places.repeat(1, len(rows))])
        return indices.equal(expected) and repeats(values.view(len(rows), *own.shape), own)
    if not (_torch.is_ordinary(rows) and _torch.is_ordinary(tensor)) or _torch.in_forward_mode():
        return False
    bits = as_bits(rows)
    return bits.equal(as_bits(tensor).expand_as(bits))
