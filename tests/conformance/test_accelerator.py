"""The catalogue with the choices that the engine makes for an accelerator, run on the CPU."""

import warnings

import pytest

import hyperloss as hl
from tests.conformance import checks, executors
from tests.conformance.case import Trial
from tests.conformance.catalogue import CASES
from tests.devices.emulation import CudaGraph, emulate_cuda_graphs
from tests.helpers import general_target

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("as_accelerator")]

NOT_CAPTURED = {*executors.SET_BY_SET, *executors.NOT_RECORDED, "CTCLoss"}
OWN_RULES = ("Convolutions", "Recurrent layers")


@pytest.mark.parametrize("case", [c for c in CASES if c.family in OWN_RULES and c.batches], ids=str)
def test_rules(case, monkeypatch):
    monkeypatch.setenv("HYPERLOSS_CUDNN_RNN", "1")
    trial = Trial(case)
    checks.check_contract(trial, general_target(trial.module), "vmap")


# Unpooling, fractional pooling and the derivative of Mish have no batching rule.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_cuda_graphs(case, monkeypatch):
    trial = Trial(case)
    emulate_cuda_graphs(monkeypatch)
    target = hl.Target(trial.module, backend="cudagraphs")
    with warnings.catch_warnings(action="ignore", category=hl.BatchingWarning):
        checks.check_contract(trial, target)
    assert bool(CudaGraph.replays) == (str(case) not in NOT_CAPTURED)
