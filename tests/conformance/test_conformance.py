import inspect
from contextlib import nullcontext
from functools import lru_cache

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.conformance import checks
from tests.conformance.case import Trial, agree, takes_inner_steps, why_declined
from tests.conformance.catalogue import CASES
from tests.conformance.layers import NOT_LAYERS
from tests.helpers import WAYS, dot, make_target, snapshot

trial_of = lru_cache(maxsize=1)(Trial)


def cases(condition):
    return pytest.mark.parametrize("case", [case for case in CASES if condition(case)], ids=str)


@pytest.mark.parametrize(
    "way",
    [pytest.param(w, marks=[] if w in ("auto", "tiled") else pytest.mark.sampled) for w in WAYS],
)
@cases(lambda case: True)
def test_contract(case, way):
    trial = trial_of(case)
    before = snapshot(trial.module), repr(trial.args)
    if not case.batches and way == "vmap":
        outcome = pytest.raises(hl.BatchingError, match="cannot be batched")
    elif not case.batches and way != "loop" and (way != "auto" or why_declined(trial)):
        outcome = pytest.warns(hl.BatchingWarning, match="cannot be batched")
    elif not case.recomputes and way == "recomputed":
        outcome = pytest.raises(ValueError, match="torch does not allow")
    else:
        outcome = nullcontext()
    with outcome:
        checks.check_contract(trial, make_target(way, trial.module))
    assert (snapshot(trial.module), repr(trial.args)) == before


@cases(lambda case: case.random and case.batches)
def test_every_way_draws_alike(case):
    trial, found = trial_of(case), []
    for way in WAYS:
        torch.manual_seed(1)
        found.append(make_target(way, trial.module).loss(trial.sets, trial.loss, *trial.args))
    agree(found, [found[0]] * len(WAYS), 1e-10)


@cases(takes_inner_steps)
def test_backward_through_an_inner_gradient(case):
    trial = trial_of(case)
    checks.check_inner_step(trial, make_target("vmap", trial.module))


# A vmap of the user's own is beyond the engine's rules for pooling and the like.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.sampled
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

    pair = {
        name: torch.stack([v, v + 0.1 * trial.direction[name]]) for name, v in trial.sets.items()
    }
    expected = [trial.losses_at({name: v[i] for name, v in pair.items()}) for i in range(2)]
    agree(torch.func.vmap(losses)(pair), torch.stack(expected), case.tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@cases(lambda case: case.batches and not case.random)
def test_without_gradients(case, context):
    with context():
        inner = case.family == "Derivatives inside the model"
        if inner and not torch.func.grad(torch.sin)(torch.zeros(())):
            pytest.skip("In this torch, `torch.func.grad` itself gives zeros under inference_mode.")
    trial = trial_of(case)
    expected, expected_buffers = trial.expected_values
    buffers = trial.buffers()
    target = make_target("tiled", trial.module)
    with context():
        outputs = target.map(trial.leaves() | buffers, trial.outputs, *trial.args)
    assert not any(output.requires_grad for output in outputs)
    agree(outputs, expected, case.tolerance)
    agree(buffers, expected_buffers, case.tolerance)


def test_every_layer_class_is_covered():
    classes = {
        name
        for name, value in vars(nn).items()
        if inspect.isclass(value) and issubclass(value, nn.Module)
    }
    covered = {type(m).__name__ for case in CASES for m in Trial(case).module.modules()}
    # A lazy layer changes its class on its first call.
    covered |= {case.name for case in CASES if case.name.startswith("Lazy")}
    assert classes - covered == set(NOT_LAYERS)
