"""Activation checkpointing inside the model.

Checkpointing would rerun part of the model during backward, outside the vmap that its tensors
belong to and without the set's random stream. It changes no value, so it is bypassed. Use
`memory_limit` to trade time for memory instead: it recomputes whole tiles.
"""

from contextlib import AbstractContextManager

from hyperloss import _torch


def bypassed() -> AbstractContextManager[None]:
    return _torch.checkpoints_bypassed()
