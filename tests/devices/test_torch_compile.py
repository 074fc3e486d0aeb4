"""A user's `torch.compile` around a training step compiles their code once, and none of ours."""

import pytest
import torch
from torch import nn
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.utils import counters

import hyperloss as hl
from hyperloss._core.errors import PACKAGE_DIR
from tests.helpers import close, make_target, mlp, mse, regression_batches


def through_unroll(target, sets, batch, **options):
    trained = hl.unroll(target, sets, mse, [batch] * 2, hl.optim.Adam(0.01), **options)
    return target.loss(trained, mse, *batch)


def through_a_trainer(target, sets, batch):
    run = hl.Trainer(target, sets, mse, hl.optim.SGD(0.1))
    run.step(*batch)
    run.select([1, 0, 2])
    return target.loss(run.sets, mse, *batch)


JOBS = {
    "loss": lambda target, sets, batch: target.loss(sets, mse, *batch),
    "unroll": through_unroll,
    "checkpoint": lambda *args: through_unroll(*args, checkpoint=True),
    "trainer": through_a_trainer,
}


@pytest.mark.parametrize("way", ["auto", pytest.param("recomputed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("job", JOBS)
def test_a_whole_step(job, way):
    target, features = make_target(way, mlp()), torch.randn(3, 2)
    first, graphs = nn.Linear(2, target.layout.size), []

    def step(x, y):
        first.zero_grad()
        JOBS[job](target, first(features).tanh(), (x, y)).mean().backward()
        return first.weight.grad

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    frames = []
    for batch in regression_batches(4):
        close(compiled(*batch), step(*batch))
        frames.append(counters["frames"]["total"])
    assert graphs
    assert frames[1] == frames[-1]  # In the first call, the gradients were None.
    seen = [code for ref in input_codes.seen if (code := ref())]
    assert any(code.co_filename == __file__ for code in seen)
    assert not [code for code in seen if code.co_filename.startswith(PACKAGE_DIR)]
