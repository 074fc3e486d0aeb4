"""The rest of the matrix: `map` in every way, the user's own transforms, and no gradients."""

from contextlib import nullcontext

import pytest
import torch

import hyperloss as hl
from tests.conformance import checks, executors
from tests.conformance.case import Trial, agree, takes_inner_steps, trial_of
from tests.conformance.catalogue import CASES
from tests.helpers import WAYS, dot, make_target, snapshot

pytestmark = pytest.mark.slow


def cases(condition):
    return pytest.mark.parametrize("case", [case for case in CASES if condition(case)], ids=str)


@pytest.mark.parametrize(
    ("way", "check"),
    [
        *((way, checks.check_map) for way in WAYS),
        *((way, checks.check_contract) for way in WAYS if way not in ("auto", "vmap")),
    ],
)
@cases(lambda case: True)
def test_contract(case, way, check):
    trial = trial_of(case)
    before = snapshot(trial.module), repr(trial.args)
    is_native = way == "auto" and executors.by_default(case) == "native"
    if not case.batches and way == "vmap":
        outcome = pytest.raises(hl.BatchingError, match="cannot be batched")
    elif not case.batches and way != "loop" and not is_native:
        outcome = pytest.warns(hl.BatchingWarning, match="cannot be batched")
    elif not case.recomputes and way == "recomputed":
        outcome = pytest.raises(ValueError, match="torch does not allow")
    else:
        outcome = nullcontext()
    with outcome:
        check(trial, make_target(way, trial.module))
    assert (snapshot(trial.module), repr(trial.args)) == before


@pytest.mark.parametrize("way", ["auto", "vmap"])
@cases(lambda case: case.family == "Random compositions" and takes_inner_steps(Trial(case)))
def test_backward_through_an_inner_gradient(case, way):
    trial = trial_of(case)
    checks.check_inner_step(trial, make_target(way, trial.module))


# A vmap of the user's own is beyond the engine's rules for pooling and the like.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@cases(lambda case: case.transforms and not case.random)
def test_under_the_users_transforms(case):
    trial = trial_of(case)
    target = make_target("tiled", trial.module)

    def losses(sets):
        return target.loss(sets, trial.loss, *trial.args)

    first = torch.func.grad(lambda sets: losses(sets).sum())
    trial.check_gradients(first(trial.sets))
    second = torch.func.grad(lambda sets: dot(first(sets), trial.direction).sum())
    trial.check_curvature(second(trial.sets))

    slope = torch.func.jvp(losses, (trial.sets,), (trial.direction,))[1]
    agree(slope, dot(trial.expected_gradients, trial.direction), case.tolerance)

    moved = {name: value + 0.1 * trial.direction[name] for name, value in trial.sets.items()}
    pair = {name: torch.stack([trial.sets[name], moved[name]]) for name in moved}
    expected = [trial.expected_losses, trial.losses_and_gradients_at(moved)[None]]
    agree(torch.func.vmap(losses)(pair), torch.stack(expected), case.tolerance)


with torch.inference_mode():
    GRAD_GIVES_ZEROS = not torch.func.grad(torch.sin)(torch.zeros(()))


@pytest.mark.parametrize("way", ["auto", "tiled"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@cases(lambda case: case.batches and not case.random)
def test_without_gradients(case, context, way):
    takes_grad = case.name in ("laplacian", "grad-GroupNorm")
    if takes_grad and context is torch.inference_mode and GRAD_GIVES_ZEROS:
        pytest.skip("In this torch, `torch.func.grad` itself gives zeros under inference_mode.")
    if case.name == "jvp" and context is torch.inference_mode and torch.__version__ < "2.12":
        pytest.skip("In this torch, vmap cannot batch a `jvp` under inference_mode.")
    trial = trial_of(case)
    expected, expected_buffers = trial.expected_values
    buffers = trial.buffers()
    target = make_target(way, trial.module)
    with context():
        outputs = target.map(trial.leaves() | buffers, trial.outputs, *trial.args)
    assert not any(output.requires_grad for output in outputs)
    agree(outputs, expected, case.tolerance)
    agree(buffers, expected_buffers, case.tolerance)
