"""A masked step of every case, with the weights of Linear and Conv layers held as lists."""

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._engine.ir import sparsity
from hyperloss._training import sparse
from tests.conformance.case import Trial, agree
from tests.conformance.catalogue import CASES

# One case for each way in which such a weight is used.
QUICK = {
    *("Linear-1d-True", "Linear-3d-False", "Linear-shared-2d-True", "Conv1d", "Conv2d-2-1-2"),
    *("Conv2d-shared-groups-padding-dilation", "MultiheadAttention-shared-False", "tied-weights"),
    *("aliases", "writes-own-weights", "weight_norm-hook-0", "laplacian", "branch", "resnet"),
}
# Their next step would depend on attributes that this one sets.
KEEP_PYTHON_STATE = {"caches-on-self", "train-then-eval"}


@pytest.mark.parametrize("case", [c for c in CASES if c.name in KEEP_PYTHON_STATE], ids=str)
def test_a_step_is_refused_if_the_next_would_need_its_attributes(case):
    trial = Trial(case)
    run = hl.Trainer(hl.Target(trial.module), trial.sets, trial.loss, hl.optim.SGD(1))
    with pytest.raises(ValueError, match="uses it later"), torch.no_grad():
        run.step(*trial.args)


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if str(case) in QUICK else pytest.mark.slow)
        for case in CASES
        if not case.random and case.name not in KEEP_PYTHON_STATE
    ],
    ids=str,
)
def test_a_step_is_that_of_masked_copies(case, monkeypatch):
    monkeypatch.setattr(sparse, "_SMALLEST", dict.fromkeys(sparse._SMALLEST, 1))
    monkeypatch.setattr(sparse, "_DENSEST", 1)
    monkeypatch.setattr(sparsity, "_DENSEST", 1)
    trial = Trial(case)
    masks = {n: torch.rand_like(rows) < 0.7 for n, rows in trial.sets.items() if rows.ndim > 2}
    target, sets = hl.Target(trial.module), trial.sets | trial.buffers()
    with torch.no_grad():
        run = hl.Trainer(target, sets, trial.loss, hl.optim.SGD(1), masks=masks or None)
        run.step(*trial.args)
    assert run._run.state.positions().keys() >= _weights_of_layers(trial.module)

    start = {name: rows * masks.get(name, 1) for name, rows in trial.sets.items()}
    for k, (module, args) in enumerate(trial.copies(start)):
        trial.loss(module, *args).backward()
        for name, p in module.named_parameters():
            gradient = 0 if p.grad is None else p.grad.to_dense()
            gate = masks[name][k] if name in masks else 1
            agree(run.sets[name][k], (p - gradient * gate).detach(), case.tolerance)


def _weights_of_layers(module):
    layers = [m for m in module.modules() if type(m) in (nn.Linear, nn.Conv1d, nn.Conv2d)]
    others = [p for m in module.modules() if m not in layers for p in m.parameters(False)]
    weights = {p for layer in layers for p in layer.parameters() if p.ndim > 1} - set(others)
    return {name for name, p in module.named_parameters() if p in weights}
