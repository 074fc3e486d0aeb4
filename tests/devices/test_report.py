import json
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_report import __main__ as report
from benchmarks.gpu_report import parts
from hyperloss._engine.vmap.rules import attention

pytestmark = pytest.mark.cpu_only

BLOCKED = ["hypothesis", "matplotlib", "psutil", "scipy", "sklearn", "transformers"]


@pytest.mark.slow
def test_the_report_needs_only_the_package_and_pytest(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({BLOCKED})"
    )
    options = f"--device cpu --cases ReLU --jobs policy --no-compile --output {tmp_path / 'out'}"
    subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_report", *options.split()],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
    )
    text = (tmp_path / "out").read_text()
    assert "| cudagraphs, float32 | 1 | 0 | 0 | 0 |" in text
    assert "| policy | 128 |" in text
    assert "error" not in text and "crashed" not in text


def test_a_kernel_that_is_wrong_only_below_float64_fails(as_accelerator, monkeypatch):
    assert set(parts.check("fused attention", "cpu", 1).values()) == {"passed"}
    right = attention._in_parts

    def wrong(op, inputs):
        return right(op, inputs) * (1 if inputs[0].dtype == torch.float64 else -1)

    monkeypatch.setattr(attention, "_in_parts", wrong)
    found = parts.check("fused attention", "cpu", 1)
    failed = [way for way, outcome in found.items() if outcome.startswith("failed")]
    assert failed == ["vmap, float32", "autocast to float16", "autocast to bfloat16"]


def test_a_fatal_error_fails_its_case_and_skips_no_other(monkeypatch, tmp_path):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def run_process(part, names, *_):
        """In this process, whose device breaks for good at the first sigmoid."""
        crash, path = None, tmp_path / "results"
        with monkeypatch.context() as patch, path.open("w") as file:
            patch.setattr(torch, "sigmoid", lambda x: patch.setattr(torch, "ones", fail) or fail())
            try:
                parts.work_through(part, "cpu", 1, file, names)
            except SystemExit as stopped:
                crash = str(stopped)
        return dict(map(json.loads, path.read_text().splitlines())), crash

    monkeypatch.setattr(report, "run_process", run_process)
    names = ["ReLU", "Sigmoid", "Tanh"]
    results, crashes = report.run("check", names, None, math.inf)
    assert [*results] == ["ReLU", "Tanh"] and "illegal memory access" in crashes["Sigmoid"]
    text = "\n".join(report.conformance_section(names, results, crashes))
    assert (
        "| auto, float32 | 2 | 0 | 0 | 0 |" in text and "| Sigmoid | its process | failed" in text
    )


def test_waits_are_counted_wherever_torch_reports_them(monkeypatch):
    def run():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        os.write(2, b"[W] Warning: called a synchronizing CUDA operation\n")

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    assert parts.count_syncs(run) == 2
