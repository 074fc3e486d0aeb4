import multiprocessing
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hyperloss as hl
from hyperloss.pruning._learners import Learners
from tests.helpers import close, mse

SEARCH = {"rounds": 2, "effort": 0.33, "cycles": 2, "population": 2, "trial_steps": 3}
SEARCH |= {"progress": False}
WEIGHTS = ["0.weight", "2.weight"]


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
        ({}, [5, 30, 70, 170, 230]),
        ({"seed": 4, "sparsity": [0.5, 0.8], "optimizer": hl.optim.Adam(0.01), "steps": 1}, [235]),
        ({"method": "force", "rounds": 6, "effort": 1, "cycles": None}, [4]),
        ({"method": "gmp", "rounds": 4, "effort": 0.2, "cycles": None}, [20]),
        ({"method": "imp", "rounds": 4, "effort": 0.02, "cycles": None}, [20]),
        ({"method": "movement", "rounds": 4, "effort": 1, "cycles": None}, [25]),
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
@pytest.mark.slow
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


def test_a_loader_that_does_not_repeat_itself_is_refused(tmp_path):
    generator = torch.Generator().manual_seed(0)
    with pytest.raises(Interrupted):
        find(tmp_path / "search", lambda loader: stopping(loader, 30), generator)
    with pytest.raises(ValueError, match="seed any generator"):
        find(tmp_path / "search", generator=generator)


def test_a_loader_may_draw_from_the_global_generators_of_python_and_numpy(tmp_path):
    class Noisy(list):
        def __iter__(self):
            for x, y in random.sample(self[:], len(self)):
                yield x + np.random.randn(), y

    def run(start, path, wrap=lambda loader: loader):
        random.seed(start), np.random.seed(start)
        options = {"method": "force", "rounds": 6, "effort": 1, "cycles": None}
        return find(path, lambda loader: wrap(Noisy(loader)), **options)

    with pytest.raises(Interrupted):
        run(1, tmp_path / "search", lambda loader: stopping(loader, 4))
    close(run(2, tmp_path / "search"), run(1, None))


def job():
    """The arguments of a short search. Each call makes new objects, with the same values."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(40, 50), nn.Tanh(), nn.Dropout(0.1), nn.Linear(50, 2))
    loader = [(torch.randn(16, 40), torch.randn(16, 2)) for _ in range(3)]
    options = {"sparsity": 0.5, "method": "gmp", "rounds": 1, "effort": 0.1, "progress": False}
    options["optimizer"] = hl.optim.SGD(lambda step: 0.1 / (1 + step))
    return {"module": module, "loss_fn": mse, "loader": loader} | options


def with_other_gradient(model, x, y):
    output = model(x)
    return F.mse_loss(torch.stack([output[:, 0], output[:, 1].detach()], 1), y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda j: j.update(loss_fn=hl.supervised(F.huber_loss)), "result of loss_fn"),
        (lambda j: j.update(loss_fn=with_other_gradient), "gradient of loss_fn"),
        (lambda j: j["module"].__setitem__(1, nn.ReLU()), "result of loss_fn and the module"),
        (lambda j: setattr(j["module"][2], "p", 0.2), "result of loss_fn and the module"),
        (lambda j: j["module"][0].weight.data[7, 11].add_(1e-3), "module's '0.weight'"),
        (lambda j: j["module"][3].requires_grad_(False), "trained parameters"),
        (lambda j: j["loader"][1][0][5, 7].add_(1e-2), "item 0 of the batches"),
        (lambda j: j.update(optimizer=hl.optim.SGD(lambda step: 0.1)), "schedule"),
        (lambda j: j.update(select=["0", "3"]), "the selection"),
    ],
)
def test_any_change_that_matters_is_refused(change, message, tmp_path):
    path, changed = tmp_path / "search", job()
    hl.pruning.find_mask(**job(), checkpoint_path=path)
    before = path.read_bytes()
    change(changed)
    with pytest.raises(ValueError, match=f"another search: .*{message}"):
        hl.pruning.find_mask(**changed, checkpoint_path=path)
    assert path.read_bytes() == before


def test_other_code_for_the_same_loss_resumes(tmp_path):
    expected = hl.pruning.find_mask(**job(), checkpoint_path=tmp_path / "search")
    rewritten = job() | {"loss_fn": lambda net, a, b: (b - net(a)).square().sum() / b.numel()}
    close(hl.pruning.find_mask(**rewritten, checkpoint_path=tmp_path / "search"), expected)


def test_losses_that_agree_only_at_the_start_are_told_apart(tmp_path):
    arguments = job() | {"checkpoint_path": tmp_path / "search"}
    module = arguments["module"].eval()
    arguments["loader"] = [(x, module(x).detach()) for x, _ in arguments["loader"]]
    hl.pruning.find_mask(**arguments)
    with pytest.raises(ValueError, match="result of loss_fn"):
        hl.pruning.find_mask(**arguments | {"loss_fn": hl.supervised(F.l1_loss)})


def test_a_criterion_and_an_optimizer_of_ones_own_are_known_by_their_results(tmp_path):
    def criterion(power):
        return lambda model, *_: {"0.weight": model[0].weight.abs() ** power}

    def optimizer(power):
        class Own(hl.optim.Optimizer):
            def update(self, parameter, gradient, state, step):
                return parameter - 0.1 * gradient**power

        return Own()

    for name, make in ("method", criterion), ("optimizer", optimizer):
        options = {"checkpoint_path": tmp_path / name, "effort": 1}
        first, again = (hl.pruning.find_mask(**job() | options | {name: make(1)}) for _ in "ab")
        close(first, again)
        with pytest.raises(ValueError, match=f"another search: .*{name}"):
            hl.pruning.find_mask(**job() | options | {name: make(3)})


def test_other_calibration_data_is_refused(tmp_path):
    module, path, batches = nn.Linear(4, 4), tmp_path / "search", torch.randn(2, 3, 4)
    find = partial(hl.pruning.find_mask, module, None, checkpoint_path=path)
    close(find(list(batches), 0.5, "wanda"), find(list(batches), 0.5, "wanda"))
    batches[0] *= 2
    with pytest.raises(ValueError, match="item 0 of the batches"):
        find(list(batches), 0.5, "wanda")


def test_more_cycles_go_on_from_fewer(tmp_path):
    path = tmp_path / "search"
    for cycles in 0, 1, 3:
        close(find(path, cycles=cycles), find(None, cycles=cycles))
    with pytest.raises(ValueError, match="more than 2 cycles"):
        find(path, cycles=2)


@pytest.mark.cpu_only
def test_sparse_weights_resume_to_the_same_mask(tmp_path):
    module, batches = nn.Linear(128, 64).float(), [torch.randn(2, 8, 128).float().unbind()]
    batches = [(x, y[:, :64]) for x, y in batches]

    def run(loader, path):
        return hl.pruning.find_mask(
            module, mse, loader, 0.995, checkpoint_path=path, seed=0, **SEARCH
        )

    with pytest.raises(Interrupted):
        run(stopping(batches, 230), tmp_path / "search")
    close(run(batches, tmp_path / "search"), run(batches, None))


def find_in_plain_numbers(path, wrap=lambda loader: loader, **options):
    """Weights and data that no torch release will draw differently."""
    module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    nn.utils.vector_to_parameters(torch.arange(50.0).square().sin(), module.parameters())
    x = torch.arange(120.0).square().cos().view(5, 8, 3)
    loader = wrap([(rows, rows[:, :2].sin()) for rows in x])
    options |= {"rounds": 6, "trial_steps": 3, "steps": 1, "checkpoint_path": path, "seed": 0}
    return hl.pruning.find_mask(module, mse, loader, 0.7, **options)


def fixture(name, folder):
    path = shutil.copy(Path(__file__).with_name(f"{name}.safetensors"), folder)
    return path, safetensors.torch.load(Path(path).read_bytes())


def test_a_finished_version_1_search_gives_its_mask(tmp_path):
    path, stored = fixture("search-v1-finished", tmp_path)
    winner = stored["common/winners"][0]
    close(find_in_plain_numbers(path), {n: stored[f"masks/{n}"][winner] for n in WEIGHTS})


def test_an_unfinished_version_1_search_goes_on_from_its_best_candidate(tmp_path):
    path, stored = fixture("search-v1", tmp_path)
    stopped = mock.patch.object(Learners, "train", autospec=True, side_effect=Interrupted)
    with stopped as train, pytest.raises(Interrupted):
        find_in_plain_numbers(path)
    x = torch.arange(120.0).square().cos().view(5, 8, 3)[torch.arange(16) % 5].flatten(0, 1)
    first, second = (stored[f"weights/{n}"] * stored[f"masks/{n}"] for n in WEIGHTS)
    hidden = (x @ first.mT + stored["weights/0.bias"][:, None]).tanh()
    errors = hidden @ second.mT + stored["weights/2.bias"][:, None] - x[:, :2].sin()
    best = errors.square().mean((1, 2)).argmin()
    close(list(train.call_args.args[0].weights.values()), [first[best, None], second[best, None]])
    assert hl.pruning.summarize(find_in_plain_numbers(path)).sparsity == pytest.approx(0.7)


@pytest.mark.parametrize(("name", "method"), [("force-v1", "force"), ("search-v2", "search")])
def test_earlier_files_resume_to_the_same_mask_with_its_output_layer(name, method, tmp_path):
    path, _ = fixture(name, tmp_path)
    expected = find_in_plain_numbers(None, method=method, select=WEIGHTS)
    for _ in ("resumed", "already finished"):
        close(find_in_plain_numbers(path, method=method), expected)


def test_a_version_3_file_resumes_to_the_same_mask(tmp_path):
    path, stored = fixture("force-v3", tmp_path)
    assert stored["done"] == 2
    close(find_in_plain_numbers(path, method="force"), find_in_plain_numbers(None, method="force"))
