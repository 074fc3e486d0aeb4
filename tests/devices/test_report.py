import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

BLOCKED = ["hypothesis", "matplotlib", "psutil", "scipy", "sklearn", "transformers"]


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
    report = (tmp_path / "out").read_text()
    assert "| cudagraphs | 1 | 0 | 0 | 0 |" in report
    assert "| policy | 128 |" in report
    assert "error" not in report and "crashed" not in report
