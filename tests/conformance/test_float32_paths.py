"""The catalogue on the paths that only large float32 jobs take: the kernel and faster products."""

import pytest
import torch

import hyperloss as hl
from hyperloss._engine.devices import matmul
from hyperloss._engine.fused import route
from tests.conformance.case import Trial, agree, curvature, gradient
from tests.conformance.catalogue import CASES

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("case", [c for c in CASES if c.batches], ids=str)
def test_against_the_loop(case, monkeypatch):
    torch.set_default_dtype(torch.float32)
    for name in ("_FEWEST_PRODUCTS", "_FEWEST_SAMPLES"):
        monkeypatch.setattr(route, name, 1)
    for name in ("_FEWEST_PRODUCTS", "_FEWEST_COLUMNS_TO_COPY", "_NARROWEST"):
        monkeypatch.setattr(matmul, name, 1)
    monkeypatch.setattr(matmul, "_mkl_is_slow", torch.backends.mkldnn.is_available)
    trial, found = Trial(case), []
    for backend in ("auto", "loop"):
        target, leaves = hl.Target(trial.module, backend=backend), trial.leaves()
        torch.manual_seed(1)
        losses = target.loss(leaves, trial.loss, *trial.args)
        found.append([losses.detach(), gradient(losses.sum(), leaves)])
        if case.second and case.twice:
            total = target.loss(leaves, trial.loss, *trial.args).sum()
            found[-1].append(curvature(total, leaves, trial.direction))
    for fast, plain in zip(*found, strict=True):
        agree(fast, plain, 2e-3)
