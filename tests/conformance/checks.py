"""The contract, as checks of one case on one Target."""

import pytest
import torch

import hyperloss as hl
from tests.conformance.case import K, agree, curvature, gradient, total_of
from tests.conformance.executors import READ_A_BUFFER
from tests.helpers import dot, executor_of, finite_difference, seed

WEIGHTS = [0.5, -2.0, 1.25]  # Unequal, so that a gradient which assumes a mean is caught.


def weighted(tensors, power=1):
    factors = torch.tensor(WEIGHTS) ** power
    return {
        name: value * factors.view(K, *[1] * (value.ndim - 1)) for name, value in tensors.items()
    }


def check_contract(trial, target, executor=None):
    """Values, buffers, gradients and second derivatives, against copies and finite differences.

    If `executor` is given, each call must run on it.
    """
    under_vmap = set()

    def loss_and_outputs(model, *args):
        under_vmap.add(torch._C._are_functorch_transforms_active())
        outputs = trial.outputs(model, *args)
        return total_of(outputs), outputs

    def evaluate(sets):
        under_vmap.clear()
        found = target.loss(sets, loss_and_outputs, *trial.args)
        if executor:
            has_buffers = sets.keys() != trial.sets.keys()
            expected = "vmap" if has_buffers and str(trial.case) in READ_A_BUFFER else executor
            assert executor_of(target, sets, loss_and_outputs, *trial.args) == expected
            # `explain` does not tell if a check on the values sent this call to the general path.
            assert expected not in ("native", "replay") or True not in under_vmap
        return found

    _check(trial, evaluate)


def check_map(trial, target):
    """The same, with a loss that is computed outside the call, from its outputs."""

    def evaluate(sets):
        outputs = target.map(sets, trial.outputs, *trial.args)
        return torch.stack([total_of([o[k] for o in outputs]) for k in range(K)]), outputs

    _check(trial, evaluate)


def _check(trial, evaluate):
    """`evaluate(sets)` gives the losses and the outputs."""
    if trial.case.random:
        _check_random(trial, evaluate)
    else:
        _check_against_copies(trial, evaluate)


def _check_against_copies(trial, evaluate):
    case, (expected_outputs, expected_buffers) = trial.case, trial.expected_values
    power = int(case.linear)
    factors = torch.tensor(WEIGHTS) ** power

    leaves, buffers = trial.leaves(), trial.buffers()
    losses, outputs = evaluate(leaves | buffers)
    agree(outputs, expected_outputs, case.tolerance)
    agree(buffers, expected_buffers, case.tolerance)
    trial.check_gradients(weighted(gradient(losses @ factors, leaves), -power))

    # This time the sets share the module's own buffers. If it has none, this is a warm call.
    losses, _ = evaluate(leaves)
    agree(losses, trial.expected_losses, case.tolerance)
    total = losses @ factors
    if case.second:
        trial.check_curvature(weighted(curvature(total, leaves, trial.direction), -power))
    else:
        with pytest.raises(RuntimeError, match=r"derivative|differentiation"):
            curvature(total, leaves, trial.direction)


def _check_random(trial, evaluate):
    """Copies would draw other numbers, so one seed must give one smooth function."""

    def losses_at(sets):
        leaves = {name: value.detach().clone().requires_grad_() for name, value in sets.items()}
        seed(1)
        return evaluate(leaves)[0], leaves

    def losses_and_gradients_at(sets):
        losses, leaves = losses_at(sets)
        return {None: losses} | gradient(losses.sum(), leaves)

    differences = finite_difference(losses_and_gradients_at, trial.sets, trial.direction)
    slope = dot(trial.direction, losses_and_gradients_at(trial.sets))
    agree(slope, differences.pop(None), 1e-5)
    losses, leaves = losses_at(trial.sets)
    agree(curvature(losses.sum(), leaves, trial.direction), differences, 1e-5)

    same = {name: value[:1].expand_as(value) for name, value in trial.sets.items()}
    assert len(set(losses_at(same)[0].tolist())) > 1, "Equal sets got equal draws."


def check_inner_step(trial, target, executor=None):
    """Backward through a gradient that was taken inside the call, as in MAML."""

    def slope(model, direction, *args):
        def loss(parameters):
            return trial.loss(
                lambda *a, **k: torch.func.functional_call(model, parameters, a, k), *args
            )

        first = torch.func.grad(loss)(dict(model.named_parameters()))
        return sum((first[name] * direction[name]).sum() for name in first)

    leaves = trial.leaves()
    call = leaves, slope, hl.PerSet(trial.direction), *trial.args
    trial.check_curvature(gradient(target.loss(*call).sum(), leaves))
    if executor:
        assert executor_of(target, *call) == executor
