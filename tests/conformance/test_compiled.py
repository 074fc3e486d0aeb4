"""The catalogue on recorded graphs. They run as they are, unless HYPERLOSS_TEST_INDUCTOR is set."""

import os
import warnings

import pytest

from hyperloss._engine.backends import aten
from hyperloss._engine.devices import policy
from tests.conformance import checks
from tests.conformance.case import Trial
from tests.conformance.catalogue import CASES
from tests.helpers import make_target

pytestmark = pytest.mark.slow

UNCOMPILED = {
    *("GRU-packed", "LSTM-packed", "RNN-packed"),  # They read their lengths from memory.
    # BatchNorm with momentum=None reads its counter in train mode, and that differs between sets.
    *("BatchNorm1d-None", *(f"composition-{i}" for i in (4, 8, 10, 11))),
    # A tape cannot stand for these.
    *("CTCLoss", "TripletMarginWithDistanceLoss", "caches-on-self"),
    "randint",  # Its `randperm` draws set by set.
    *("scripted-child", "Function-with-vmap-rule"),
}


# The derivatives of a few pooling operators have no batching rule.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", [case for case in CASES if case.batches], ids=str)
def test_contract(case, monkeypatch):
    if not os.environ.get("HYPERLOSS_TEST_INDUCTOR"):
        monkeypatch.setattr(aten, "compile_graph", lambda graph, *_: graph)
    monkeypatch.setattr(policy, "compiles_convolutions", lambda device: True)
    trial = Trial(case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "This call runs uncompiled")
        checks.check_contract(trial, make_target("compile", trial.module))
    assert any("uncompiled" in str(w.message) for w in caught) == (str(case) in UNCOMPILED)
