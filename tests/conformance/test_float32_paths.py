"""The catalogue in float32, which has its own native library, and faster products."""

import pytest
import torch

import hyperloss as hl
from hyperloss._engine.autograd import matmul
from tests.conformance.case import Trial, agree, curvature, gradient
from tests.conformance.catalogue import CASES
from tests.helpers import general_target

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]


@pytest.mark.parametrize("case", [c for c in CASES if c.batches], ids=str)
@pytest.mark.parametrize("make", [hl.Target, general_target])
def test_against_the_loop(case, make, monkeypatch):
    torch.set_default_dtype(torch.float32)
    for name in ("_FEWEST_PRODUCTS", "_FEWEST_COLUMNS_TO_COPY"):
        monkeypatch.setattr(matmul, name, 1)
    monkeypatch.setattr(matmul, "_mkl_is_slow", torch.backends.mkldnn.is_available)
    trial, found = Trial(case), []
    for target in (make(trial.module), hl.Target(trial.module, backend="loop")):
        leaves = trial.leaves()
        torch.manual_seed(1)
        losses = target.loss(leaves, trial.loss, *trial.args)
        found.append([losses.detach(), gradient(losses.sum(), leaves)])
        if case.second and case.twice:
            total = target.loss(leaves, trial.loss, *trial.args).sum()
            found[-1].append(curvature(total, leaves, trial.direction))
    for fast, plain in zip(*found, strict=True):
        agree(fast, plain, 2e-3)
