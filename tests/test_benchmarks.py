"""The contenders of a benchmark compute the same thing."""

import pytest
import torch

import hyperloss as hl
from benchmarks import jobs, losses, measure, models, scoring, training

COSTLY_JOBS = {"few-shot", "meta-field", "ensemble", "residual"}


def test_benchmark_contenders_agree():
    workload = losses.Workload(lambda: models.mlp(4, 5, 10), 3, (6, 4))
    first, second = losses.Problem(workload, "cpu"), scoring.Problem(workload, 2, "cpu")
    measure.check_equal({"loop": first.loop, "vmap": first.vmap, "engine": first.engine()}, 1e-9)
    measure.check_equal({"loop": second.loop, **second.vmapped(), "engine": second.engine}, 1e-5)
    trainers = {"loop": second.train_in_loop, "vmap": second.train_in_vmap}
    measure.check_equal(trainers | {"engine": lambda: second.engine(gradients=False)}, 1e-5)
    with pytest.raises(AssertionError, match="b differs from a"):
        measure.check_equal({"a": lambda: [torch.ones(2)], "b": lambda: [torch.zeros(2)]})


def test_the_training_contenders_agree():
    trainers = training.trainers(losses.Workload(lambda: models.mlp(4, 5, 10), 3, (6, 4)), "cpu")
    for _ in range(3):
        measure.check_equal(trainers, 1e-9)
    measure.check_equal(training.anil(lambda: models.mlp(4, 5, 6), 3, (4,), "cpu"), 1e-9)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n in COSTLY_JOBS else []) for n in jobs.JOBS]
)
def test_every_version_of_a_benchmark_job_agrees(name):
    step = jobs.make(name, "cpu")
    ours = {"hyperloss": lambda: step.hyperloss(hl.Target(step.module))}
    measure.check_equal(step.vmapped() | step.looped() | ours, jobs.TOLERANCES[name])
