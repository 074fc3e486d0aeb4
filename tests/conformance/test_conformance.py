"""Each case, once on each path that users get by default."""

import inspect
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.conformance import checks, executors
from tests.conformance.case import Trial, agree, takes_inner_steps, trial_of
from tests.conformance.catalogue import CASES
from tests.conformance.layers import NOT_LAYERS
from tests.helpers import CAN_SCRIPT, WAYS, general_target, make_target, needs_native, snapshot


def marks(case, executor):
    if executor == "replay" and str(case) in executors.LACK_A_BATCHING_RULE:
        return [
            pytest.mark.cpu_only,
            pytest.mark.filterwarnings("ignore:There is a performance drop"),
        ]
    return {"native": needs_native, "replay": [pytest.mark.cpu_only]}.get(executor, [])


def paths(case):
    """The default on a CPU, the default without a C++ compiler, and the general path."""
    first = executors.by_default(case)
    found = [first, "replay"] if first == "native" else [first]
    return dict.fromkeys([*found, "vmap" if case.batches else "set by set"])


def target_on(executor, case, module, request):
    if executor == executors.by_default(case):
        return hl.Target(module)
    if executor == "replay":
        request.getfixturevalue("without_native")
        return hl.Target(module)
    if executor == "set by set":
        return general_target(module)
    return hl.Target(module, backend="vmap")


@pytest.mark.parametrize(
    ("case", "executor"),
    [
        pytest.param(case, executor, marks=marks(case, executor))
        for case in CASES
        for executor in paths(case)
    ],
    ids=str,
)
def test_contract(case, executor, request):
    trial = trial_of(case)
    before = snapshot(trial.module), repr(trial.args)
    target = target_on(executor, case, trial.module, request)
    warns = pytest.warns(hl.BatchingWarning, match="cannot be batched")
    with warns if executor == "set by set" else nullcontext():
        checks.check_contract(trial, target, executor)
    if executor != "replay" and case.family == "Normalisation" and takes_inner_steps(trial):
        checks.check_inner_step(trial, target, executor)
    assert (snapshot(trial.module), repr(trial.args)) == before


@pytest.mark.parametrize("case", [case for case in CASES if not case.batches], ids=str)
def test_the_vmap_backend_refuses_what_cannot_be_batched(case):
    trial = Trial(case)
    with pytest.raises(hl.BatchingError, match="cannot be batched"):
        checks.check_contract(trial, hl.Target(trial.module, backend="vmap"))


@pytest.mark.parametrize("case", [c for c in CASES if c.random and c.batches], ids=str)
def test_every_way_draws_alike(case):
    trial, found = Trial(case), []
    for way in WAYS:
        torch.manual_seed(1)
        found.append(make_target(way, trial.module).loss(trial.sets, trial.loss, *trial.args))
    agree(found, [found[0]] * len(WAYS), 1e-10)


def test_each_case_has_a_name_of_its_own_and_each_listed_name_has_a_case():
    names = {str(case) for case in CASES}
    assert len(names) == len(CASES)
    listed = {*executors.DECLINED, *executors.READ_A_BUFFER, *executors.LACK_A_BATCHING_RULE}
    assert {name for name in listed if CAN_SCRIPT or not name.startswith("scripted")} <= names


def test_every_layer_class_is_covered():
    classes = {
        name
        for name, value in vars(nn).items()
        if inspect.isclass(value) and issubclass(value, nn.Module)
    }
    cases = [case for case in CASES if case.family != "Hugging Face models"]
    covered = {type(m).__name__ for case in cases for m in Trial(case).module.modules()}
    # A lazy layer changes its class on its first call.
    covered |= {case.name for case in CASES if case.name.startswith("Lazy")}
    assert classes - covered == set(NOT_LAYERS)
