"""Several steps in one launch, and a Trainer's steps under guards, against `torch.optim`."""

import copy
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine import plan, planner
from tests.helpers import (
    close,
    copies_of,
    mlp,
    mse,
    needs_native,
    python_calls,
    random_sets,
    regression_batches,
)

pytestmark = needs_native

RATES = torch.tensor([0.01, 0.05, 0.1], dtype=torch.float64)
OPTIMIZERS = {
    "SGD": (hl.optim.SGD(0.1), lambda p, k: torch.optim.SGD(p, 0.1)),
    "rates": (hl.optim.SGD(RATES), lambda p, k: torch.optim.SGD(p, RATES[k].item())),
    "momentum": (hl.optim.SGD(0.1, 0.9), lambda p, k: torch.optim.SGD(p, 0.1, 0.9)),
    "Adam": (hl.optim.Adam(RATES), lambda p, k: torch.optim.Adam(p, RATES[k].item())),
    "RMSprop": (hl.optim.RMSprop(momentum=0.5), lambda p, k: torch.optim.RMSprop(p, momentum=0.5)),
    "dampened": (
        hl.optim.SGD(0.1, 0.9, dampening=0.5),
        lambda p, k: torch.optim.SGD(p, 0.1, 0.9, dampening=0.5),
    ),
    "momenta": (
        hl.optim.SGD(0.1, 5 * RATES - 0.05),
        lambda p, k: torch.optim.SGD(p, 0.1, 5 * RATES[k].item() - 0.05),
    ),
}


@pytest.fixture
def launches(monkeypatch):
    """For each launch of a plan, how many batches it took."""
    found, run = [], plan.Plan.run
    monkeypatch.setattr(plan.Plan, "run", lambda p, *args: found.append(p.batches) or run(p, *args))
    return found


@pytest.fixture
def hot(monkeypatch):
    monkeypatch.setattr(planner, "_STEPS_UNTIL_HOT", 0)


def trained_copies(module, sets, batches, make, before_step=lambda step, optimizer: None):
    copies = copies_of(module, sets)
    for k, twin in enumerate(copies):
        optimizer = make(twin.parameters(), k)
        for step, batch in enumerate(batches):
            before_step(step, optimizer)
            optimizer.zero_grad()
            mse(twin, *batch).backward()
            optimizer.step()
    return {name: torch.stack([twin.state_dict()[name] for twin in copies]) for name in sets}


@pytest.mark.parametrize("backend", ["auto", "replay"])
@pytest.mark.parametrize("steps", [5, 23])
@pytest.mark.parametrize("name", OPTIMIZERS)
@torch.no_grad()
def test_plain_loops(name, steps, backend, launches):
    module, batches, (ours, make) = mlp(), regression_batches(steps), OPTIMIZERS[name]
    sets = random_sets(module)
    found = hl.unroll(hl.Target(module, backend=backend), sets, mse, batches, ours)
    with torch.enable_grad():
        close(found, trained_copies(module, sets, batches, make))
    assert sum(launches) == steps
    assert max(launches) > 1 or name == "momenta"


@torch.no_grad()
def test_a_loop_carries_buffers(launches, hot):
    module, batches = mlp(nn.BatchNorm1d(4)), regression_batches(4)
    sets = hl.stack(copies_of(module, random_sets(module)))
    found = hl.unroll(hl.Target(module), sets, mse, batches, hl.optim.SGD(0.1))
    with torch.enable_grad():
        close(found, trained_copies(module, sets, batches, OPTIMIZERS["SGD"][1]))
    assert launches == [4]


def test_a_schedule_may_set_what_the_loss_reads(hot):
    module, batches, scale = mlp(), regression_batches(4), torch.ones(())
    target, sets = hl.Target(module), random_sets(module)

    def schedule(step):
        scale.fill_(1 / (1 + step))
        return 0.1

    def same_rate(step, optimizer):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)

    expected = trained_copies(module, sets, batches, OPTIMIZERS["SGD"][1], same_rate)
    for _ in range(3):
        optimizer = hl.optim.SGD(schedule)
        close(hl.unroll(target, sets, lambda *a: scale * mse(*a), batches, optimizer), expected)


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_a_loop_is_one_node_with_the_derivatives_of_its_steps(backend, first_order, launches, hot):
    module, lr = mlp(nn.Dropout(0.2)), torch.tensor(0.1, requires_grad=True)
    sets, batches = random_sets(module), regression_batches(3)
    for x, _ in batches:
        x.requires_grad_()
    inputs, found = [*sets.values(), *([] if first_order else [lr, batches[1][0]])], []
    for way in (backend, "loop"):
        torch.manual_seed(1)
        target, optimizer = hl.Target(module, backend=way), hl.optim.SGD(lr, 0.5)
        trained = hl.unroll(target, sets, mse, batches, optimizer, first_order=first_order)
        total = sum(rows.sin().sum() for rows in trained.values())
        first = torch.autograd.grad(total, inputs, create_graph=True)
        found.append([trained, first, torch.autograd.grad(first[0].square().sum(), inputs[0])])
    close(*found)
    assert launches == [3]


@pytest.mark.parametrize("gradients", [True, False])
def test_scoring_is_one_launch(gradients, launches):
    module, batches = mlp(), regression_batches(4)
    masks = {"0.weight": torch.rand(5, 4, 3) < 0.6}
    found, expected = (
        hl.pruning.score_masks(module, masks, mse, batches, hl.optim.Adam(0.1), **options)
        for options in ({"gradients": gradients}, {"gradients": gradients, "backend": "loop"})
    )
    close([found.losses, found.gradients], [expected.losses, expected.gradients])
    assert launches == [4]


def test_a_larger_loop_becomes_one_launch_once_it_is_hot(launches):
    module, batches = mlp(*[nn.Tanh()] * 8), regression_batches(6)
    target, sets = hl.Target(module), random_sets(module)
    found = [hl.unroll(target, sets, mse, batches, hl.optim.SGD(0.1)) for _ in range(22)]
    assert (launches[:6], launches[-1]) == ([1] * 6, 6)
    close(found[0], found[-1])


@pytest.mark.parametrize("difference", ["shape", "number", "side effect", "generator"])
@torch.no_grad()
def test_steps_that_differ_are_taken_one_by_one(difference, launches):
    module, log = mlp(), []
    sets, batches = random_sets(module), [(*batch, 1.0) for batch in regression_batches(3)]
    if difference == "shape":
        batches[1] = (*regression_batches(1, size=7)[0], 1.0)
    if difference == "number":
        batches[1] = (*batches[1][:2], 2.0)

    def loss(model, x, y, weight):
        if difference == "side effect":
            log.append(weight)
        return weight * F.mse_loss(model(x), y)

    def refilled(buffers=(torch.empty(6, 3), torch.empty(6, 2))):  # noqa: B008
        for x, y, weight in batches:
            yield buffers[0].copy_(x), buffers[1].copy_(y), weight

    given = refilled() if difference == "generator" else batches
    found = hl.unroll(hl.Target(module), sets, loss, given, hl.optim.SGD(0.1))
    close(
        found, hl.unroll(hl.Target(module, backend="loop"), sets, loss, batches, hl.optim.SGD(0.1))
    )
    assert launches == [1, 1, 1]


def test_a_bad_label_in_a_later_step_raises_torchs_error():
    module, x, y = mlp(), torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    loss, batches = hl.supervised(F.cross_entropy), [(x, y), (x, y), (x, y + 7)]
    with pytest.raises(IndexError, match="out of bounds"):
        hl.unroll(hl.Target(module), random_sets(module), loss, batches, hl.optim.SGD(0.1))


@pytest.mark.slow
@torch.no_grad()
def test_ctrl_c_stops_a_long_launch():
    module = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    target, x = hl.Target(module), torch.randn(512, 256)
    sets = {name: p.expand(50_000, *p.shape) for name, p in module.named_parameters()}

    def loss(model, x):  # A minute's work in all.
        return model(x).mean()

    assert "runs:     native" in target.explain(sets, loss, x)
    before, start = signal.signal(signal.SIGALRM, signal.default_int_handler), time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            target.loss(sets, loss, x)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - start < 10


def is_steady(run, batch):
    return not any(file.endswith("planner.py") for file in python_calls(lambda: run.step(*batch)))


@pytest.mark.parametrize("backend", ["auto", "replay"])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["momentum", "Adam", "dampened"])
def test_steady_steps(name, grad, backend):
    module, batches, (ours, make) = mlp(nn.BatchNorm1d(4)), regression_batches(50), OPTIMIZERS[name]
    sets = hl.stack(copies_of(module, random_sets(module)))
    with torch.set_grad_enabled(grad):
        run = hl.Trainer(hl.Target(module, backend=backend), sets, mse, ours)
        for batch in batches[:44]:
            run.step(*batch)
        assert is_steady(run, batches[44])
        assert run.steps == 45
        assert is_steady(run, batches[45])
        earlier = dict(run.sets)
        kept = {name: rows.detach().clone() for name, rows in earlier.items()}
        for batch in batches[46:]:
            run.step(*batch)
    close(earlier, kept, rtol=0, atol=0)
    close(dict(run.sets), trained_copies(module, sets, batches, make), rtol=1e-6, atol=1e-7)


CHANGES = {
    "rate in place": lambda run, module: run.optimizer.lr["0.*"].mul_(2),
    "dict of rates": lambda run, module: run.optimizer.lr.update({"*": 0.3}),
    "clip_norm in place": lambda run, module: run.clip_norm.mul_(0.1),
    "new optimizer": lambda run, module: setattr(run, "optimizer", hl.optim.Adam(0.2)),
    "frozen": lambda run, module: module[0].bias.requires_grad_(False),
    "attribute": lambda run, module: setattr(module[1], "negative_slope", 0.5),
    "write": lambda run, module: run.sets["0.bias"].zero_(),
    "select": lambda run, module: run.select([2, 0, 0]),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_between_steady_steps(change):
    first, batches, found = mlp(nn.LeakyReLU()), regression_batches(14), []
    sets = random_sets(first)
    for backend in ("auto", "loop"):
        module, optimizer = copy.deepcopy(first), hl.optim.Adam({"0.*": RATES.clone(), "*": 0.1})
        target = hl.Target(module, backend=backend)
        run = hl.Trainer(target, sets, mse, optimizer, clip_norm=torch.ones(3))
        for batch in batches[:7]:
            run.step(*batch)
        assert is_steady(run, batches[7]) == (backend == "auto")
        CHANGES[change](run, module)
        found.append([[run.step(*batch) for batch in batches[8:]], run.state_dict()["sets"]])
    close(*found)


def test_a_rate_that_starts_to_require_a_gradient_is_not_silently_dropped():
    module, lr, (batch,) = mlp(), torch.tensor(0.1), regression_batches(1)
    sets = {name: rows.detach() for name, rows in random_sets(module).items()}
    run = hl.Trainer(hl.Target(module), sets, mse, hl.optim.SGD(lr))
    for _ in range(44):
        run.step(*batch)
    assert is_steady(run, batch)
    lr.requires_grad_()
    run.step(*batch)
    assert torch.autograd.grad(run.step(*batch).sum(), lr)[0] != 0
