"""Finding the members whose weights make the loss raise an error.

Some operations check their input, such as `binary_cross_entropy`, distributions and `cholesky`. So
one member that has diverged would stop the step for all.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from hyperloss._engine import Seed
from hyperloss._training.state import State
from hyperloss._training.step import Lost, Step, loss_call

ERRORS = (RuntimeError, ValueError)


def losses_of(state: State, step: Step, start: int, count: int) -> Any:
    """What the loss gives for some of this rank's members, with no step and no effect."""
    alone = state.map(lambda tensor: tensor.detach()[start : start + count])
    first = start + (step.rows.start if step.rows else 0)
    own = step._replace(rows=slice(first, first + count), seed=Seed(0))
    with torch.enable_grad():
        # An error from `check_later_steps` would have nothing to do with the weights.
        call = replace(loss_call(alone.weights, alone, own), check_later_steps=None)
        return step.setup.evaluator.planner.run(call).result


def lost_members(state: State, step: Step, are_all: bool) -> Lost | None:
    """The members whose loss raises. None if the loss does not raise, or if it does for all.

    Args:
        are_all: Whether the run has no members beside those of `state`.
    """
    state = state.map(torch.Tensor.detach)

    def raises(k: int, count: int = 1) -> bool:
        with suppress(*ERRORS):
            losses_of(state, step, k, count)
            return False
        return True

    sizes = sum(w.abs().reshape(len(w), -1).sum(1) for w in state.weights.values())
    assert isinstance(sizes, torch.Tensor)
    smallest, rows = int(sizes.nan_to_num(torch.inf).argmin()), range(len(sizes))
    if not raises(0, len(rows)):
        return None
    if not raises(smallest):
        return Lost(frozenset(filter(raises, rows)), smallest)
    # Even the smallest weights fail, so the mistake is likely in the code or the batch. But an
    # inactive member, or one on another rank, may be well.
    return None if are_all else Lost(frozenset(filter(raises, rows)), None)
