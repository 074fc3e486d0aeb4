import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hyperloss as hl
from tests.helpers import close, mse

SEARCH = {"rounds": 6, "trial_steps": 3, "steps": 1, "progress": False}


class Interrupted(Exception):
    pass


def problem(generator=None):
    """Both the loader and the module draw from torch's generator."""
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2)
    x = torch.randn(40, 3, device="cpu")
    data = TensorDataset(x, x[:, :2].sin())
    return nn.Sequential(*layers), DataLoader(data, 8, shuffle=True, generator=generator)


def interrupt():
    raise Interrupted("stopped on purpose")


class stopping:
    """A loader that calls `stop` when asked for more than `most` batches."""

    def __init__(self, loader, most, stop=interrupt):
        self.loader, self.left, self.stop = loader, most, stop

    def __iter__(self):
        for batch in self.loader:
            self.left -= 1
            if self.left < 0:
                self.stop()
            yield batch


def find(path, wrap=lambda loader: loader, generator=None, sparsity=0.7, **options):
    torch.manual_seed(0)
    module, loader = problem(generator)
    return hl.pruning.find_mask(
        module, mse, wrap(loader), sparsity, checkpoint_path=path, **(SEARCH | options)
    )


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({}, [5, 30, 70, 100]),
        ({"seed": 4, "sparsity": [0.5, 0.8]}, [65]),
        ({"method": "force"}, [4]),
    ],
)
def test_it_goes_on_to_the_same_mask(options, stops, tmp_path):
    expected, after = find(None, **options), torch.rand(())
    for stop in stops:
        with pytest.raises(Interrupted):
            find(tmp_path / "search", lambda loader, n=stop: stopping(loader, n), **options)
    for _ in ("resumed", "already finished"):
        close((find(tmp_path / "search", **options), torch.rand(())), (expected, after))


def test_finished_rounds_are_not_run_again(tmp_path, monkeypatch):
    expected = find(tmp_path / "search")
    monkeypatch.setattr(hl.optim.SGD, "_coefficients", lambda *args: interrupt())
    close(find(tmp_path / "search"), expected)


def test_the_generator_need_not_be_where_it_was(tmp_path):
    module, _ = problem()
    first = hl.pruning.find_mask(module, None, None, 0.5, "random", checkpoint_path=tmp_path / "a")
    again = hl.pruning.find_mask(module, None, None, 0.5, "random", checkpoint_path=tmp_path / "a")
    close(first, again)


def killed_midway(path):
    torch.set_default_dtype(torch.float64)
    find(path, lambda loader: stopping(loader, 70, lambda: os.kill(os.getpid(), signal.SIGKILL)))


@pytest.mark.cpu_only
def test_after_the_process_is_killed(tmp_path):
    path = tmp_path / "search"
    process = multiprocessing.get_context("spawn").Process(target=killed_midway, args=(path,))
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL and path.exists()
    close(find(path), find(None))


def test_a_file_from_another_job_is_refused_and_kept(tmp_path):
    path = tmp_path / "search"
    find(path, rounds=1)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="rounds is 1 in the file, but 2 in this call"):
        find(path, rounds=2)
    with pytest.raises(ValueError, match="weight' has other values"):
        module, loader = problem()
        hl.pruning.find_mask(
            module, mse, loader, 0.7, checkpoint_path=path, **SEARCH | {"rounds": 1}
        )
    assert path.read_bytes() == before
    path.write_bytes(before[:-9])
    with pytest.raises(ValueError, match="truncated"):
        find(path, rounds=1)
    hl.pruning.save_mask({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not a hyperloss search file"):
        find(path, rounds=1)


def test_a_missing_folder_is_reported_before_any_work(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        find(tmp_path / "absent" / "search", lambda loader: stopping(loader, 0))


def test_a_loader_that_does_not_repeat_itself_is_noticed(tmp_path):
    generator = torch.Generator().manual_seed(0)
    with pytest.raises(Interrupted):
        find(tmp_path / "search", lambda loader: stopping(loader, 30), generator)
    with pytest.warns(RuntimeWarning, match="does not repeat"):
        find(tmp_path / "search", generator=generator)


def find_in_plain_numbers(path, wrap=lambda loader: loader):
    """Weights and data that no torch release will draw differently."""
    module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    nn.utils.vector_to_parameters(torch.arange(50.0).square().sin(), module.parameters())
    x = torch.arange(120.0).square().cos().view(5, 8, 3)
    loader = wrap([(rows, rows[:, :2].sin()) for rows in x])
    options = SEARCH | {"checkpoint_path": path, "seed": 0}
    return hl.pruning.find_mask(module, mse, loader, 0.7, **options)


def test_version_1_files_still_resume(tmp_path):
    path = shutil.copy(Path(__file__).with_name("search-v1.safetensors"), tmp_path)
    close(find_in_plain_numbers(path), find_in_plain_numbers(None))
