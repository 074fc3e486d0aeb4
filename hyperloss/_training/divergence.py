"""Finding the members whose weights make the loss raise an error.

Some operations check their input, such as `binary_cross_entropy`, distributions and `cholesky`. So
one member that has diverged would stop the step for all.
"""

from contextlib import suppress

import torch

from hyperloss._engine.sandbox.draws import Seed
from hyperloss._training.stepping import State, Step, Stepper

ERRORS = (RuntimeError, ValueError)


def lost_members(stepper: Stepper, state: State, step: Step) -> dict[int, int]:
    """For each member whose loss raises, one whose loss does not. Empty if there is no such one."""
    state, first = state.map(torch.Tensor.detach), step.rows.start if step.rows else 0

    def raises(k: int, count: int = 1) -> bool:
        alone = state.map(lambda tensor: tensor[k : k + count])
        own = step._replace(rows=slice(first + k, first + k + count), seed=Seed(0))
        with suppress(*ERRORS), torch.enable_grad():
            stepper.evaluator.planner.run(stepper.call(alone.weights, alone, own))
            return False
        return True

    # If even the member with the smallest weights fails, the mistake is in the code or the batch.
    sizes = sum(w.abs().reshape(len(w), -1).sum(1) for w in state.weights.values())
    assert isinstance(sizes, torch.Tensor)
    smallest = int(sizes.nan_to_num(torch.inf).argmin())
    if raises(smallest) or not raises(0, len(sizes)):
        return {}
    return {k: smallest for k in range(len(sizes)) if k != smallest and raises(k)}
