"""The contenders of a benchmark compute the same thing, and the results reach the page."""

from collections import defaultdict

import pytest
import torch

from benchmarks import jobs, measure, others, page, tables

COSTLY_JOBS = {"few-shot", "lenet-masks"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n in COSTLY_JOBS else []) for n in jobs.JOBS]
)
def test_every_version_of_a_job_agrees(name):
    job = jobs.JOBS[name]
    comparison = job.build(min(job.count, 2)).comparison()
    # Through `torch.func.grad`, torch's second derivative of BatchNorm is slightly off.
    exact = {
        n: run for n, run in comparison.plain.items() if name != "few-shot" or "(grad)" not in n
    }
    for _ in range(2 if comparison.has_state else 1):
        measure.check_equal(exact | {"hyperloss": comparison.ours}, 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*cannot be batched")
@pytest.mark.parametrize("name", others.ALL)
def test_both_sides_of_every_other_comparison_agree(name):
    torch.set_default_dtype(torch.float32)
    comparison = others.ALL[name].build()
    measure.check_equal(comparison.plain | {"hyperloss": comparison.ours}, comparison.tolerance)


def test_contenders_that_differ_are_refused():
    with pytest.raises(AssertionError, match="b differs from a"):
        measure.check_equal({"a": lambda: [torch.ones(2)], "b": lambda: [torch.zeros(2)]})


@pytest.mark.cpu_only
def test_a_row_on_the_wrong_executor_is_refused():
    comparison = jobs.make("policy", "cpu").comparison(backend="vmap")
    found = measure.executor(comparison.explain())
    tables.check_executor("policy", found, has_native=False)
    with pytest.raises(AssertionError, match="policy ran on the executor 'vmap'"):
        tables.check_executor("policy", found, has_native=True)
    with pytest.raises(AssertionError, match="policy ran on the executor 'native'"):
        tables.check_executor("policy", "native", has_native=False)


def test_the_writer_replaces_every_table_and_keeps_the_prose(tmp_path):
    def prose(text):
        return [line for line in text.splitlines() if line and not line.startswith(("|", "torch "))]

    path, before = tmp_path / "page.md", (page.DOCS / "benchmarks.md").read_text("utf-8")
    path.write_text(before, "utf-8")
    results = {part: {"maml": defaultdict(lambda: measure.Ratio(1.5))} for part in tables.PARTS}
    blocks = {"machine": "torch 0.0", **tables.blocks(results)}
    page.write(blocks, path)
    after = path.read_text("utf-8")
    assert after.count("| maml |") == 3 and "| policy |" not in after
    assert "torch 0.0" in after and prose(after) == prose(before)
    assert page.replace_blocks(after, blocks) == after
    with pytest.raises(ValueError, match="no markers for the block 'absent'"):
        page.replace_blocks(after, {"absent": ""})
