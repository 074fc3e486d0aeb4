"""After Ctrl-C at any moment, a Trainer holds exactly `run.steps` steps."""

import copy
import gc
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._training import window
from tests.helpers import close, make_target, mse, regression_batches
from tests.training.marks import slow

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

PACKAGE = Path(hl.__file__).parent
# Where the state changes. The engine's other files have tests of their own.
WATCHED = tuple(
    str(PACKAGE / path)
    for path in ("_training", "optim.py", "_core/in_place.py", "_engine/backends/cpu/kernel.py")
)
# One in so many of the moments is tried, and then each of those around a change of the outcome.
thoroughness = pytest.mark.parametrize("stride", [60, *slow(4)])


def interrupted(job, moment, unit="line"):
    """Run `job`, with Ctrl-C before that line or instruction. Gives how many there were."""
    events = 0

    def trace(frame, event, argument):
        nonlocal events
        frame.f_trace_opcodes = unit == "opcode"
        if event == unit and (events := events + 1) == moment:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(WATCHED) else None

    gc.disable()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            job()
    finally:
        sys.settrace(None)
        gc.enable()
    return events


def sweep(attempt, count, stride):
    """`attempt(moment)` says whether the change took place. Both answers must turn up."""
    moments = [*range(1, count, stride), count + 1]
    outcomes = [attempt(moment) for moment in moments]
    assert set(outcomes) == {False, True}
    first = moments[outcomes.index(True)]
    for moment in range(max(first - stride, 1), min(first + stride // 2, count + 1)):
        attempt(moment)


def tensors_of(run):
    saved = run.state_dict()
    return [saved[key] for key in ("sets", "state", "steps", "parameter_steps", "hyperparameters")]


def small_run(way, optimizer, **options):
    module = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2, affine=False), nn.PReLU())
    target = make_target(way, module)
    return lambda: hl.Trainer(target, hl.stack([module] * 2), mse, optimizer, **options)


@thoroughness
@pytest.mark.parametrize(
    ("way", "optimizer", "grad", "unit"),
    [
        ("auto", hl.optim.Adam(0.1), False, "line"),
        ("auto", hl.optim.SGD(0.1, 0.9), True, "line"),
        ("vmap", hl.optim.Adam(0.1), False, "line"),
        ("vmap", hl.optim.SGD(0.1, torch.tensor([0, 0.5])), False, "line"),
        pytest.param("auto", hl.optim.Adam(0.1), False, "opcode", marks=pytest.mark.slow),
    ],
)
def test_a_step_happens_whole_or_not_at_all(monkeypatch, way, optimizer, grad, unit, stride):
    monkeypatch.setattr(window, "_MOST_STEPS", 0)  # With gradients on, too, steps are in place.
    batch = regression_batches(1)[0]
    with torch.set_grad_enabled(grad):
        make = small_run(way, optimizer)
        twin, expected = make(), []
        for _ in range(3):
            count = interrupted(lambda: twin.step(*batch), None, unit)
            expected.append(tensors_of(twin))

        def attempt(moment):
            run = make()
            run.step(*batch)
            interrupted(lambda: run.step(*batch), moment, unit)
            interrupted(lambda: run.steps, moment % 50 + 1)  # Another, while it recovers.
            assert torch.is_grad_enabled() == grad
            steps = run.steps
            close(tensors_of(run), expected[steps - 1], rtol=0, atol=0)
            run.step(*batch)
            close(tensors_of(run), expected[steps], rtol=0, atol=0)
            return steps == 2

        sweep(attempt, count, stride)


@pytest.mark.parametrize("stride", [4, *slow(1)])
@pytest.mark.parametrize("backend", ["auto", "replay"])
@torch.no_grad()
def test_a_step_under_guards_happens_whole_or_not_at_all(backend, stride):
    batch, module = regression_batches(1)[0], nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    target = hl.Target(module, backend=backend)

    def after(steps):
        run = hl.Trainer(target, hl.stack([module] * 2), mse, hl.optim.Adam(0.1))
        for _ in range(steps):
            run.step(*batch)
        return run

    expected, twin = {steps: tensors_of(after(steps)) for steps in (6, 5, 4, 3)}, after(3)
    count = interrupted(lambda: twin.step(*batch), None)
    assert count < 300, "The step was planned anew."

    def attempt(moment):
        run = after(3)
        interrupted(lambda: run.step(*batch), moment)
        steps = run.steps
        run.step(*batch)
        close(tensors_of(run), expected[steps + 1], rtol=0, atol=0)
        return steps == 4

    sweep(attempt, count, stride)


@pytest.mark.parametrize("options", [{}, {"snapshots": 2}])
@pytest.mark.parametrize("stride", [150, *slow(3)])
def test_the_gradient_is_that_of_the_steps_that_count(options, stride):
    lr, batch = torch.tensor(0.1, requires_grad=True), regression_batches(1)[0]
    make = small_run("auto", hl.optim.SGD(lr), **options)

    def gradient(moment):
        run = make()
        run.step(*batch)
        count = interrupted(lambda: run.step(*batch), moment)
        while run.steps < 3:
            run.step(*batch)
        return count, torch.autograd.grad(run.sets["0.weight"].sum(), lr)

    gradient(None)
    count, expected = gradient(None)
    for moment in range(count, 0, -stride):
        close(gradient(moment)[1], expected)


CHANGES = {
    "select": lambda run, other: run.select([1, 1, 0]),
    "load": lambda run, other: run.load_state_dict(other),
    "sets": lambda run, other: setattr(run, "sets", {n: t[:2] for n, t in other["sets"].items()}),
    "item": lambda run, other: run.sets.update({n: t[:2] for n, t in other["sets"].items()}),
    "optimizer": lambda run, other: setattr(run, "optimizer", hl.optim.RMSprop()),
}


@pytest.mark.parametrize("stride", [15, *slow(1)])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_other_changes_happen_whole_or_not_at_all(change, stride):
    batch, start = regression_batches(1)[0], small_run("auto", hl.optim.Adam(torch.rand(2)))()
    start.step(*batch)
    other = copy.copy(start)
    other.select([0, 0, 1])
    other.step(*batch)
    saved, changed = other.state_dict(), copy.copy(start)
    count = interrupted(lambda: CHANGES[change](changed, saved), None)
    before, after = repr(tensors_of(start)), repr(tensors_of(changed))

    def attempt(moment):
        run = copy.copy(start)
        interrupted(lambda: CHANGES[change](run, saved), moment)
        assert not torch.is_grad_enabled()
        found = repr(tensors_of(run))
        assert found in (before, after)
        return found == after

    sweep(attempt, count, max(stride * count // 300, 1) if stride > 1 else 1)


@pytest.mark.parametrize("stride", [40, *slow(2)])
@torch.no_grad()
def test_a_change_of_the_active_members_happens_whole_or_not_at_all(stride):
    batch, make = regression_batches(1)[0], small_run("auto", hl.optim.Adam(0.1))
    flags = [[True, True], [True, False], [False, True], [True, True]]

    def after(count):
        run = make()
        for each in flags[:count]:
            run.step(*batch, active=each)
        return run

    def attempt(moment):
        run = after(2)
        interrupted(lambda: run.step(*batch, active=flags[2]), moment)
        has_stepped = run.steps == 3
        for each in flags[run.steps :]:
            run.step(*batch, active=each)
        close(tensors_of(run), expected)
        return has_stepped

    expected, run = [tensors_of(after(4)) for _ in range(4)][-1], after(2)
    sweep(attempt, interrupted(lambda: run.step(*batch, active=flags[2]), 0), stride)


def test_a_history_never_holds_half_a_set():
    module = nn.Linear(1, 1)
    history = hl.History(module, 1)
    module.bias.data[:] = module.weight.item()
    history.push()
    for moment in range(1, interrupted(history.push, None) + 1):
        for parameter in module.parameters():
            nn.init.constant_(parameter, moment)
        interrupted(history.push, moment)
        assert history.stack()["weight"].item() == history.stack()["bias"].item()
