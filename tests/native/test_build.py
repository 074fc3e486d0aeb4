import os
import subprocess
import sys

import pytest
import torch

from hyperloss._engine.executors.native import build
from tests.helpers import needs_native

pytestmark = needs_native

SCRIPT = """
import torch, hyperloss as hl
target, loss_fn = hl.Target(torch.nn.Linear(8, 1)), hl.supervised(torch.nn.functional.mse_loss)
call = torch.ones(2048, 9), loss_fn, torch.ones(64, 8), torch.zeros(64, 1)
assert (target.loss(*call) == 81).all()
print(target.explain(*call))
"""


def run_together(folder, count):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder), "CXX": "g++"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True
        )
        for _ in range(count)
    ]
    for process in processes:
        assert "runs:     native" in process.communicate()[0]


def test_processes_may_start_together_and_a_damaged_library_is_rebuilt(tmp_path):
    run_together(tmp_path, 2)
    (library,) = (tmp_path / "hyperloss").iterdir()
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])  # Loading this would be a bus error.
    run_together(tmp_path, 1)
    assert library.read_bytes() == whole


def test_a_foreign_library_is_not_loaded(tmp_path, monkeypatch):
    """Here it is whole, but was built for another dtype."""
    foreign, own = (build._built(dtype) for dtype in (torch.float64, torch.float32))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build.shutil, "which", lambda name: None)
    planted = tmp_path / "hyperloss" / own.name
    planted.parent.mkdir()
    planted.write_bytes(own.read_bytes())
    assert build._built(torch.float32) == planted
    planted.write_bytes(foreign.read_bytes())
    assert "no C++ compiler" in build._built(torch.float32).reason


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CXX": "no-such-compiler"}, "there is no C++ compiler"),
        ({"CXX": "false"}, "could not build"),
        ({"HYPERLOSS_FUSED": "0"}, "HYPERLOSS_FUSED is 0"),
        ({"XDG_CACHE_HOME": os.devnull}, "could not be built or loaded"),
    ],
)
def test_without_the_library_the_general_path_runs(
    variables, reason, tmp_path, monkeypatch, capsys
):
    for name, value in ({"XDG_CACHE_HOME": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    for name in ("library", "switched_off"):
        monkeypatch.setattr(build, name, getattr(build, name).__wrapped__)
    exec(SCRIPT, {})
    assert reason in capsys.readouterr().out
