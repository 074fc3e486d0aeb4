"""Activation checkpointing inside the model.

It would run part of the model again during backward, outside the vmap that its tensors belong to
and without the set's random stream. It changes no value, so it is skipped. `memory_limit` is the
way to trade time for memory here: it recomputes whole tiles.
"""

from contextlib import AbstractContextManager

from hyperloss import _torch


def bypassed() -> AbstractContextManager[None]:
    return _torch.checkpoints_bypassed()
