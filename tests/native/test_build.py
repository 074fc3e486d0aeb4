"""Building and caching the library. Most tests have a "compiler" that copies a ready one."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._engine.backends.cpu import build
from tests.helpers import mse, needs_native

pytestmark = needs_native

CALL = torch.ones(2048, 9).float(), mse, torch.ones(64, 8).float(), torch.zeros(64, 1).float()


def new_target(**options):
    return hl.Target(nn.Linear(8, 1).float(), **options)


def explanation():
    """Of a call whose values are right, as the first call of a new process."""
    target = new_target()
    assert (target.loss(*CALL) == 81).all()
    return target.explain(*CALL)


@pytest.fixture(scope="module")
def ready():
    """The path of the real library."""
    loaded = []
    build.library(torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_loaded", loaded.append)
        build.library.__wrapped__(torch.float32)
    return loaded[0]


class Machine:
    def __init__(self, root, library):
        self.cache = root / "hyperloss"
        self.temporary = root / "tmp" / f"hyperloss-{os.geteuid()}"
        self.product, self._log = Path(shutil.copy(library, root / "product")), root / "log"
        self.compiler = root / "c++"
        copy = f'for last; do :; done; cp "{self.product}" "$last"; chmod 777 "$last"'
        self.compiler.write_text(f'#!/bin/sh\n{copy}; printf . >> "{self._log}"\n')
        self.compiler.chmod(0o755)
        self.temporary.parent.mkdir()
        self._log.touch()

    def builds_for_a_native_call(self):
        self._log.write_text("")
        assert "runs:     native" in explanation()
        return len(self._log.read_text())


@pytest.fixture
def machine(ready, tmp_path, monkeypatch):
    machine = Machine(tmp_path, ready)
    monkeypatch.setenv("CXX", str(machine.compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(machine.temporary.parent))
    for name in ("library", "switched_off"):
        monkeypatch.setattr(build, name, getattr(build, name).__wrapped__)
    monkeypatch.setattr(build, "_misses", itertools.count())
    return machine


def test_it_is_built_once_and_then_needs_no_compiler(machine):
    assert machine.builds_for_a_native_call() == 1
    machine.compiler.unlink()
    assert machine.builds_for_a_native_call() == 0


def test_a_damaged_library_is_built_again(machine):
    machine.builds_for_a_native_call()
    (library,) = machine.cache.iterdir()
    whole = library.read_bytes()
    library.unlink()  # This process has mapped it.
    library.write_bytes(whole[: len(whole) // 2])  # Loading this would be a bus error.
    assert machine.builds_for_a_native_call() == 1
    assert library.read_bytes() == whole


def test_a_library_that_does_not_load_is_built_again_and_stays_for_its_own_machine(machine, ready):
    machine.product.write_text("What another machine's compiler made.")
    assert "could not be built or loaded" in explanation()
    shutil.copy(ready, machine.product)
    assert [machine.builds_for_a_native_call() for _ in range(2)] == [1, 0]
    assert len(list(machine.cache.iterdir())) == 2


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(machine, mode):
    machine.builds_for_a_native_call()
    machine.cache.chmod(mode)
    assert [machine.builds_for_a_native_call() for _ in range(2)] == [1, 0]
    assert len(list(machine.temporary.iterdir())) == 1
    machine.temporary.chmod(mode)
    assert "that only you can write to" in explanation()


def test_a_file_that_others_can_write_to_is_replaced(machine):
    machine.builds_for_a_native_call()
    next(machine.cache.iterdir()).chmod(0o666)
    assert [machine.builds_for_a_native_call() for _ in range(2)] == [1, 0]


def test_another_users_folder_is_not_used(machine, monkeypatch):
    machine.builds_for_a_native_call()
    if os.geteuid() == 0:  # What root owns is trusted by everyone.
        os.chown(machine.cache, 1, 1)
        assert machine.builds_for_a_native_call() == 1
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert "that only you can write to" in explanation()


def test_without_a_cache_it_is_built_in_the_temporary_folder(machine, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert [machine.builds_for_a_native_call() for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-compiler", r"there is no C\+\+ compiler"), ("false", "false could not build it")],
)
def test_a_missing_library_is_reported_once_and_only_where_it_costs_speed(
    machine, compiler, reason, monkeypatch
):
    monkeypatch.setenv("CXX", compiler)
    with warnings.catch_warnings(action="error"):
        assert "could not be built" in new_target().explain(*CALL)
        new_target(backend="vmap").loss(*CALL)
        new_target().map(CALL[0], lambda model: model(CALL[2]).cummax(0).values)
    with pytest.warns(hl.BatchingWarning, match=reason) as caught:
        explanation(), explanation()
    assert [warning.filename for warning in caught] == [__file__]


def test_it_can_be_switched_off_without_a_warning(machine, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HYPERLOSS_FUSED", "0")
    with warnings.catch_warnings(action="error"):
        assert "HYPERLOSS_FUSED is 0" in explanation()


@pytest.mark.slow
def test_processes_may_start_together(tmp_path):
    command = [sys.executable, "-c", f"import {__name__} as t; print(t.explanation())"]
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "g++"}, "text": True}
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    for process in processes:
        assert "runs:     native" in process.communicate()[0]
    assert len(list((tmp_path / "hyperloss").iterdir())) == 1
