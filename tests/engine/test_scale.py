import subprocess
import sys

import pytest
import torch

import hyperloss as hl
from tests.helpers import close, general_target, mlp, random_sets

DEEP = """
import torch, hyperloss as hl

def loss(model):
    h = model.bias
    for _ in range(100_000):
        h = h + 1
    return h.sum()

target, sets = hl.Target(torch.nn.Linear(1, 1), backend="loop"), torch.ones(2, 2).requires_grad_()
target.loss(sets, loss).sum().backward()
assert sets.grad.tolist() == [[0, 1]] * 2
hl.unroll(target, sets[:1].detach(), loss, [()], hl.optim.SGD(0.1))
"""


@pytest.mark.slow
def test_a_very_deep_graph_does_not_overflow_the_stack():
    assert subprocess.run([sys.executable, "-c", DEEP]).returncode == 0


@pytest.mark.parametrize("make", [hl.Target, general_target])
def test_a_result_that_cannot_fit_is_refused_at_once(make):
    target = make(mlp())
    sets = torch.randn(1, target.layout.size).expand(10**12, -1)
    with pytest.raises(RuntimeError, match=r"1,000,000,000,000 sets|allocate"):
        target(sets, torch.randn(32, 3))


def test_memory_that_runs_out_for_one_set_is_an_error():
    def loss(model):
        if failing:
            raise torch.OutOfMemoryError("out of memory")
        return model[0].bias.sum()

    module, failing = mlp(), []
    target, sets = general_target(module), random_sets(module, 9)
    close(target.loss(sets, loss), sets["0.bias"].sum(1))
    failing.append(True)
    with pytest.raises(torch.OutOfMemoryError):
        target.loss(sets, loss)
