"""`score_examples`, against retraining real copies with `torch.optim`."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn
from torch.utils.data import BatchSampler, TensorDataset

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss.pruning import score_examples
from hyperloss.pruning._examples import inputs, training
from hyperloss.pruning._examples.checking import rank_correlations
from tests.helpers import close, mlp, snapshot

SIZE = 14
OPTIMIZERS = {
    "SGD": (hl.optim.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    "AdamW": (hl.optim.AdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3}),
    "RMSprop": (hl.optim.RMSprop, torch.optim.RMSprop, {"lr": 0.01, "eps": 1e-3}),
}


def losses(model, x, y):
    return (model(x) - y).square().sum(-1)


class Job:
    def __init__(self, module=None, optimizer="SGD", queries=3, shape=(3,)):
        self.module, self.kind = mlp() if module is None else module, OPTIMIZERS[optimizer]
        self.data = torch.randn(SIZE, *shape), torch.randn(SIZE, 2)
        self.queries = torch.randn(queries, *shape), torch.randn(queries, 2)
        # The last batch is short, and a row may come twice in a batch.
        self.order = torch.randint(SIZE, (27,)).split(4)

    def scores(self, **changes):
        arguments = {"module": self.module, "loss_fn": losses, "data": self.data}
        arguments |= {"order": self.order, "optimizer": self.kind[0](**self.kind[2])}
        return score_examples(**arguments | {"measure": losses, "queries": self.queries} | changes)

    def retrained(self, weights):
        twin = copy.deepcopy(self.module)
        optimizer = self.kind[1](twin.parameters(), **self.kind[2])
        for rows in self.order:
            optimizer.zero_grad()
            (weights[rows] * losses(twin, *(t[rows] for t in self.data))).mean().backward()
            optimizer.step()
        return losses(twin.eval(), *self.queries).detach()

    def check(self, count=3, reset=lambda: None, **options):
        """Against finite differences in a random direction."""
        masks, direction = (torch.rand(count, SIZE) < 0.7).double(), 1e-6 * torch.randn(SIZE)
        before = snapshot(self.module)
        reset()
        scores = self.scores(masks=masks, **options)
        assert snapshot(self.module) == before and not scores.requires_grad
        slopes = [
            sign * (reset() or self.retrained(mask + sign * direction)) / 2e-6
            for mask in masks
            for sign in (1, -1)
        ]
        close(scores @ direction / 1e-6, sum(slopes) / count, rtol=1e-5, atol=1e-7)


@pytest.fixture
def tiles(monkeypatch):
    """Those that ran."""
    seen, add_slopes = [], training.Training.add_slopes

    def noting(self, scores, masks, tile, bar):
        seen.append(tile)
        add_slopes(self, scores, masks, tile, bar)

    monkeypatch.setattr(training.Training, "add_slopes", noting)
    return seen


@pytest.mark.parametrize("backend", ["auto", "vmap", "loop"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_scores_are_the_mean_slopes(optimizer, backend):
    Job(optimizer=optimizer).check(backend=backend, snapshots=8)


@pytest.mark.parametrize(("snapshots", "segment"), [(1, 1), (3, 1), (12, 3)])
def test_snapshots_bound_the_states(snapshots, segment, tiles):
    Job().check(snapshots=snapshots)
    assert [(tile.segment, tile.segment + tile.snapshots - 1) for tile in tiles] == [
        (segment, snapshots)
    ]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("busy", "copies"), [(1, 1), (6, 2), (100, 5)])
def test_queries_share_a_run_or_get_their_own(busy, copies, tiles, monkeypatch):
    monkeypatch.setattr(training, "sets_to_keep_busy", lambda *_: (1, busy))
    Job(queries=5).check()
    assert [tile.copies for tile in tiles] == [copies]


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_a_small_memory_limit_splits_candidates_and_queries(tiles):
    Job(queries=5).check(memory_limit=6000)
    assert len({tile.candidates for tile in tiles}) > 1 < len({tile.queries for tile in tiles})


@pytest.mark.cpu_only
def test_memory_does_not_grow_with_steps_or_queries():
    def peak(steps, queries):
        job = Job(
            nn.Sequential(nn.Linear(3, 2000), nn.Tanh(), nn.Linear(2000, 2)), "AdamW", queries
        )
        order = torch.randint(SIZE, (steps, 4))
        return peak_bytes(lambda: job.scores(order=order, masks=2, memory_limit="12MB"))

    assert max(peak(60, 1), peak(3, 60)) < 12e6


@pytest.mark.parametrize("backend", ["auto", "vmap"])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "momentum": 0.4}], ids=str
)
def test_the_slope_includes_batch_norms_running_statistics(options, backend):
    Job(mlp(nn.BatchNorm1d(4, **options))).check(backend=backend, snapshots=8)


def test_batch_norm_in_a_convnet_that_uses_one_layer_twice():
    norm = nn.BatchNorm2d(2)
    layers = nn.Conv2d(1, 2, 2), norm, nn.SiLU(), nn.Conv2d(2, 2, 2), norm, nn.SiLU()
    Job(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 2)), shape=(1, 4, 4)).check()


def test_batch_norm_that_only_the_loss_puts_in_train_mode():
    job = Job(mlp(nn.BatchNorm1d(4)))
    expected = job.scores(seed=0)
    job.module.eval()
    close(job.scores(seed=0, loss_fn=lambda model, *rows: losses(model.train(), *rows)), expected)
    job.check()


def test_other_buffers_that_depend_on_the_weights_are_refused():
    job = Job(mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))))
    with pytest.raises(ValueError, match=r"buffers .*_u.* eval mode"):
        job.scores(masks=1)
    job.module[1].eval()
    job.check()


def test_a_buffer_that_depends_only_on_the_data_is_no_obstacle():
    class Centring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3))

        def forward(self, x):
            if self.training:
                self.mean.lerp_(x.mean(0), 0.5)
            return x - self.mean

    Job(nn.Sequential(Centring(), mlp())).check(snapshots=4)


def test_frozen_and_unused_parameters():
    module = mlp(nn.Linear(4, 4))
    module[0].requires_grad_(False)
    module.unused = nn.Parameter(torch.ones(2))
    Job(module).check(snapshots=4)


def test_a_recurrent_network():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 2, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0][:, -1]

    Job(Recurrent(), shape=(2, 3)).check(2)


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_draws_from_python_are_the_same_when_a_step_is_repeated():
    class Noisy(nn.Module):
        def forward(self, x):
            return x * random.uniform(0.5, 1.5) if self.training else x

    Job(mlp(Noisy())).check(2, reset=lambda: random.seed(0), snapshots=2)


def test_a_step_that_comes_out_otherwise_when_it_is_repeated_is_refused(monkeypatch):
    job, measured = Job(), training.Training.measured

    def changing_the_data(*args):
        job.data[0].add_(1)
        return measured(*args)

    monkeypatch.setattr(training.Training, "measured", changing_the_data)
    with pytest.raises(RuntimeError, match="got a different result"):
        job.scores(snapshots=2)


def test_dropout_has_the_same_draws_in_every_run_and_none_in_the_measure():
    job, direction = Job(mlp(nn.Dropout(0.5))), 1e-6 * torch.randn(SIZE)
    masks = 0.5 + torch.rand(2, SIZE)
    scores = job.scores(masks=masks, seed=0)
    close(job.scores(masks=masks, seed=0, snapshots=2, backend="loop"), scores)
    close(sum(job.scores(masks=mask[None], seed=0) for mask in masks) / 2, scores)
    assert not torch.allclose(job.scores(masks=masks + direction, seed=1), scores, rtol=1e-2)
    in_eval_mode = job.scores(masks=masks, seed=0, measure=lambda m, *q: losses(m.eval(), *q))
    close(in_eval_mode, scores)


def test_a_users_own_optimiser_and_a_schedule():
    class Plain(hl.optim.Optimizer):
        def __init__(self, lr):
            self.lr = lr

        def update(self, parameter, gradient, state, step):
            state["velocity"] = 0.9 * state.get("velocity", 0) + gradient
            return parameter - self.lr * state["velocity"]

    def rate(step):
        return 0.1 / (1 + step)

    job = Job()
    expected = job.scores(optimizer={"*": hl.optim.SGD(rate, momentum=0.9)}, keep=1)
    close(job.scores(optimizer=Plain(rate), keep=1, snapshots=4), expected)


def test_keeping_all_is_one_run_and_a_seed_leaves_the_random_state(tiles):
    job = Job()
    state = torch.get_rng_state()
    with torch.no_grad():
        scores = job.scores(keep=1, seed=0)
    assert torch.get_rng_state().equal(state) and tiles[0].candidates == range(1)
    close(scores, job.scores(masks=torch.ones(1, SIZE, dtype=torch.bool)))


@pytest.mark.parametrize("keep", [0.5, 0.9, 0.03])
def test_masks_are_random_but_keep_every_row_about_equally_often(keep):
    masks = inputs.read_candidates(8, keep, 20_000, hl.optim.SGD()).float()
    assert (masks.mean(1) - keep).abs().max() < 0.015
    assert (masks.sum(0) - 8 * keep).abs().max() < 1


def test_other_forms_of_the_arguments():
    job = Job(mlp(nn.BatchNorm1d(4)))
    job.order = torch.arange(SIZE).split(4)
    (x, y), expected = job.data, job.scores(seed=0)

    def by_name(model, row):
        return losses(model, row["x"], row["y"])[:, None], "extra"

    for changes in [
        {"data": TensorDataset(x, y), "order": BatchSampler(range(SIZE), 4, False)},
        {"data": [x.cpu().numpy(), y.requires_grad_()], "order": (r.int() for r in job.order)},
        {"data": {"x": x, "y": y}, "loss_fn": by_name},
        {"measure": lambda model, x, y: F.mse_loss(model(x[None])[0], y, reduction="sum")},
    ]:
        close(job.scores(seed=0, **changes), expected)


@pytest.mark.parametrize("labels", [[1, 0], [0, 1], [0, 0]])
def test_a_measure_for_a_bare_row_is_never_taken_for_one_of_a_batch(labels):
    def bare(model, x, y):  # On a batch of one with label 0, this sums over all the classes.
        return model(x)[y].sum()

    job, queries = Job(), (torch.randn(2, 3), torch.tensor(labels))
    expected = job.scores(queries=queries, measure=lambda m, x, y: m(x).gather(1, y[None]), seed=0)
    if any(labels):
        close(job.scores(queries=queries, measure=bare, seed=0), expected)
    else:
        with pytest.raises(ValueError, match="unclear which"):
            job.scores(queries=queries, measure=bare)


def test_adams_scores_stay_small_where_only_dropped_examples_reach_a_parameter():
    job = Job(nn.Embedding(SIZE, 2))
    job.data, job.queries = ((torch.arange(n), torch.randn(n, 2)) for n in (SIZE, 3))
    job.order, optimizer = torch.arange(SIZE).repeat(3).split(4), hl.optim.Adam(0.01)
    assert job.scores(optimizer=optimizer).abs().max() < 1
    assert job.scores(optimizer=optimizer, masks=torch.zeros(1, SIZE)).abs().max() > 1000


def test_the_check_retrains_on_its_subsets():
    job = Job(mlp(nn.BatchNorm1d(4)))
    scores, check = job.scores(keep=0.8, seed=0, check=9)
    close(scores, job.scores(keep=0.8, seed=0))
    assert check.subsets.sum(1).tolist() == [11] * 9
    subsets = check.subsets.to(scores)
    close(check.measured, torch.stack([job.retrained(subset) for subset in subsets], 1))
    close(check.predicted, scores @ subsets.T)
    pairs = zip(check.predicted.cpu(), check.measured.cpu(), strict=True)
    assert check.correlation == pytest.approx(np.mean([spearmanr(*p)[0] for p in pairs]), abs=1e-6)


def test_rank_correlations_with_ties():
    a, b = torch.randint(4, (2, 30)).double()
    assert rank_correlations(a, b).item() == pytest.approx(spearmanr(a.cpu(), b.cpu())[0], abs=1e-6)
    assert rank_correlations(a, torch.ones(30)) == 0


def test_the_check_tells_smooth_training_from_rough():
    def check_of(activation, dropout, optimizer):
        module = nn.Sequential(nn.Linear(3, 32), activation, nn.Dropout(dropout), nn.Linear(32, 2))
        data, order = (torch.randn(200, 3), torch.randn(200, 2)), torch.randint(200, (200, 8))
        return Job(module).scores(data=data, order=order, optimizer=optimizer, check=True)[1]

    smooth = check_of(nn.GELU(), 0, hl.optim.SGD(0.003))
    assert smooth.correlation > 0.9 and smooth.smoothness > 0.95 and not smooth.advice
    rough = check_of(nn.ReLU(), 0.2, hl.optim.Adam(0.1))
    assert rough.smoothness < 0.7
    assert all(word in repr(rough) for word in ("'relu'", "eps_root", "dropout", "than 8 rows"))
    (advice,) = check_of(nn.Tanh(), 0, hl.optim.SGD(0.1, momentum=0.9)).advice
    assert "lower learning rate" in advice


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"loss_fn": hl.supervised(F.mse_loss)},
            r"each of the batch's 4 rows, but gave shape \[\]",
        ),
        ({"measure": lambda model, x, y: model(x)}, r"one number, but gave shape \[1, 2\]"),
        ({"measure": lambda model, x, y: model(x).argmax().double()}, "an accuracy is not"),
        ({"measure": lambda model, x, y: model(x).argmax()}, "an accuracy is not"),
        ({"measure": F.mse_loss}, "is a criterion"),
        ({"data": (torch.ones(5, 3), torch.ones(4, 2))}, "same number of rows"),
        ({"data": [("text", 1)]}, "tuple of whole tensors"),
        ({"queries": (torch.ones(0, 3), torch.ones(0, 2))}, "at least one"),
        (
            {"queries": (torch.full((1, 3), torch.nan).double(), torch.ones(1, 2).double())},
            "query 0 is not finite",
        ),
        ({"order": torch.arange(SIZE)}, "step 0 has torch.int64 of shape"),
        ({"order": [torch.ones(SIZE, dtype=torch.bool)]}, "row indices"),
        ({"order": [[0, 1], [SIZE]]}, f"Step 1 of order has row {SIZE}"),
        ({"order": []}, "from 1 to"),
        ({"order": [torch.arange(8).split(4)] * 2}, "one flat list"),
        ({"order": 10}, "row indices"),
        ({"keep": 0}, "keep must be"),
        ({"keep": 50}, "keep must be"),
        ({"masks": 0}, "masks"),
        ({"masks": 10**9}, "at most"),
        ({"masks": torch.ones(SIZE)}, rf"\[K, {SIZE}\]"),
        ({"check": 1}, "check"),
        ({"optimizer": hl.optim.SGD(torch.ones(8))}, "share one optimizer"),
        ({"optimizer": hl.optim.SGD(1e100)}, "lower the learning rate"),
        ({"module": nn.Linear(3, 2).requires_grad_(False)}, "nothing to train"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Job().scores(**changes)
