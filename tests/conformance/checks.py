"""The contract, as checks of one case on one Target."""

import pytest
import torch

import hyperloss as hl
from tests.conformance.case import K, agree, curvature, gradient
from tests.helpers import dot, finite_difference, seed

WEIGHTS = [0.5, -2.0, 1.25]  # Unequal, so that a gradient which assumes a mean is caught.


def weighted(tensors, power=1):
    factors = torch.tensor(WEIGHTS) ** power
    return {
        name: value * factors.view(K, *[1] * (value.ndim - 1)) for name, value in tensors.items()
    }


def check_contract(trial, target):
    """Values, buffers, gradients and second derivatives, against copies and finite differences."""
    if trial.case.random:
        return check_random(trial, target)
    expected, expected_buffers = trial.expected_values
    buffers = trial.buffers()
    agree(
        target.map(trial.leaves() | buffers, trial.outputs, *trial.args),
        expected,
        trial.case.tolerance,
    )
    agree(buffers, expected_buffers, trial.case.tolerance)

    power = int(trial.case.linear)
    factors = torch.tensor(WEIGHTS) ** power
    leaves = trial.leaves()
    total = target.loss(leaves, trial.loss, *trial.args) @ factors
    trial.check_gradients(weighted(gradient(total, leaves), -power))
    total = target.loss(leaves, trial.loss, *trial.args) @ factors
    if trial.case.second:
        trial.check_curvature(weighted(curvature(total, leaves, trial.direction), -power))
    else:
        with pytest.raises(RuntimeError, match=r"derivative|differentiation"):
            curvature(total, leaves, trial.direction)


def check_random(trial, target):
    """Copies would draw other numbers, so one seed must give one smooth function."""

    def losses_at(sets):
        seed(1)
        return target.loss(sets, trial.loss, *trial.args)

    def gradients_at(sets):
        leaves = {name: value.detach().requires_grad_() for name, value in sets.items()}
        return gradient(losses_at(leaves).sum(), leaves)

    slope = finite_difference(losses_at, trial.sets, trial.direction)
    agree(dot(gradients_at(trial.sets), trial.direction), slope, 1e-5)
    leaves = trial.leaves()
    found = curvature(losses_at(leaves).sum(), leaves, trial.direction)
    agree(found, finite_difference(gradients_at, trial.sets, trial.direction), 1e-5)

    same = {name: value[:1].expand_as(value) for name, value in trial.sets.items()}
    assert len(set(losses_at(same).tolist())) > 1, "Equal sets got equal draws."


def check_inner_step(trial, target):
    """Backward through a gradient that was taken inside the call, as in MAML."""

    def slope(model, direction, *args):
        def loss(parameters):
            return trial.loss(
                lambda *a, **k: torch.func.functional_call(model, parameters, a, k), *args
            )

        first = torch.func.grad(loss)(dict(model.named_parameters()))
        return sum((first[name] * direction[name]).sum() for name in first)

    leaves = trial.leaves()
    total = target.loss(leaves, slope, hl.PerSet(trial.direction), *trial.args).sum()
    trial.check_curvature(gradient(total, leaves))
