"""`snapshots` and `checkpoint`, which take steps again during backward."""

import operator
from concurrent.futures import ThreadPoolExecutor
from math import comb
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss._training.snapshots import Snapshots
from tests.helpers import close, general_target, mlp, mse, random_sets, regression_batches
from tests.training.marks import slow
from tests.training.test_implicit import ridge, ridge_solutions

pytestmark = pytest.mark.filterwarnings("ignore:Exact unrolling keeps")
recomputed = pytest.mark.parametrize("options", [{"checkpoint": True}, {"snapshots": 2}])
SGD = hl.optim.SGD(0.1, momentum=0.9)


@given(st.integers(1, 400), st.integers(1, 20), st.sampled_from([0, 0.5, 1, 2]))
def test_the_schedule_keeps_its_limit_and_the_binomial_bound(steps, limit, guess):
    snapshots, runs = Snapshots(limit, int(guess * steps)), [1] * steps

    def advance(state, stretch):
        assert state == stretch.start
        assert len(snapshots._held) <= limit
        for step in stretch:
            runs[step] += 1
        return stretch.stop

    for step in range(steps):
        snapshots.offer(step, step)
        assert len(snapshots._held) <= limit
    assert [snapshots.before(step, advance) for step in reversed(range(steps))] == [*range(steps)][
        ::-1
    ]
    repeats = next(r for r in range(steps + 1) if comb(limit + r, limit) >= steps)
    assert guess not in (0, 1) or max(runs) <= repeats + 1


@pytest.mark.parametrize("snapshots", [3, *slow(1, 50)])
def test_every_gradient_is_that_of_plain_unrolling(target_of, snapshots):
    module = mlp(nn.BatchNorm1d(4), nn.Dropout(0.2))
    target, (x, y) = target_of(module, ["0", "1"]), regression_batches(1, 20)[0]
    sets = random_sets(module, select=["0", "1"])
    log_lr, weights, mask = torch.randn(7) / 9 - 3, torch.rand(20), torch.rand(3, 4, 3)
    inputs = [t.requires_grad_() for t in (log_lr, weights, mask, x)]
    inputs += [*sets.values(), *module[4].parameters()]

    def gradients(**options):
        torch.manual_seed(1)
        strength = weights.mean().exp()  # The loss uses this, and also what it came from.

        def loss_fn(model, rows, x):
            errors = F.mse_loss(model(x), y[rows], reduction="none").sum(1)
            return (
                errors @ weights[rows]
                + strength * (model[0].bias - sets["0.bias"][0]).square().sum()
            )

        batches = ((rows, x[rows]) for rows in torch.randint(20, (7, 5)))
        optimizer = hl.optim.Adam(lambda step: log_lr[step].exp(), eps=1e-2)
        trained = hl.unroll(
            target, sets, loss_fn, batches, optimizer, masks={"0.weight": mask}, **options
        )
        total = sum(value.sin().sum() for value in trained.values())
        first = torch.autograd.grad(total, [*inputs, strength], retain_graph=True)
        return total, first, torch.autograd.grad(total, inputs)

    close(gradients(snapshots=snapshots), gradients())


@pytest.mark.parametrize("make_target", [hl.Target, *slow(general_target)])
def test_memory_does_not_grow_with_the_steps(make_target):
    module = nn.Sequential(nn.Linear(3, 60), nn.Linear(60, 60), nn.Linear(60, 2))
    target, sets = make_target(module), random_sets(module)

    def peak(steps, **options):
        batches = regression_batches(1) * steps

        def run():
            hl.unroll(target, sets, mse, batches, hl.optim.Adam(), **options)[
                "0.bias"
            ].sum().backward()

        return peak_bytes(run)

    peak(3, snapshots=3)
    longer = peak(24, snapshots=3)
    assert longer < 1.1 * peak(12, snapshots=3)
    assert peak(24, checkpoint=True) > 2 * longer


@recomputed
@pytest.mark.parametrize("way", ["auto", "loop"])
def test_a_loss_that_makes_leaves_of_its_own(target_of, options):
    def loss_fn(model, x, y):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    module, batches = mlp(), regression_batches(4)
    target, sets = target_of(module), random_sets(module)
    found = []
    for each in (options, {}):
        trained = hl.unroll(target, sets, loss_fn, batches, SGD, **each)
        found.append(torch.autograd.grad(trained["0.weight"].sum(), sets["0.bias"]))
    close(*found)


@recomputed
def test_what_the_user_changes_between_steps_is_remembered(target_of, options):
    module, batches, found = mlp(nn.Dropout()), regression_batches(4), []
    target, sets = target_of(module), random_sets(module)
    log_gain, config = torch.zeros((), requires_grad=True), SimpleNamespace()

    for each in (options, {}):
        torch.manual_seed(1)
        momentum = torch.tensor(0.9)
        run = hl.Trainer(
            target,
            sets,
            lambda model, *batch: factor * config.gain * mse(model, *batch),  # noqa: B023
            hl.optim.SGD(0.1, momentum),
            **each,
        )
        for i, batch in enumerate(batches):
            factor, config.gain = 1 / (1 + i), log_gain.exp()
            module.train(i % 2 == 0)
            run.step(*batch)
            if each:
                momentum *= 0.5
            else:
                run.optimizer = run.optimizer.replace(momentum=run.optimizer.momentum * 0.5)
        found.append(torch.autograd.grad(run.sets["0.bias"].sum(), [log_gain, *sets.values()]))
    close(*found)


@recomputed
@pytest.mark.parametrize("change", ["batch", "shared", "numpy in the loss", "numpy in the update"])
@pytest.mark.filterwarnings("ignore:The model or loss cannot be batched")
def test_a_step_that_would_come_out_differently_raises(target_of, options, change):
    def noise(kind):
        return np.random.rand() if change == f"numpy in the {kind}" else 1

    module, batches = mlp(), regression_batches(4)
    target = target_of(module, "0")
    trained = hl.unroll(
        target,
        hl.repeat(target, 2),
        lambda model, *batch: noise("loss") * mse(model, *batch),
        batches,
        SGD,
        transform=lambda gradients: {n: noise("update") * g for n, g in gradients.items()},
        **options,
    )
    if change in ("batch", "shared"):
        (batches[-1][0] if change == "batch" else module[2].weight).data.neg_()
    with pytest.raises(RuntimeError, match="different result"):
        trained["0.bias"].sum().backward()


@recomputed
def test_a_hook_on_a_shared_parameter_runs_once(target_of, options):
    module, seen = mlp(), []
    target = target_of(module, "0")
    module[2].weight.register_hook(seen.append)
    hl.unroll(target, hl.repeat(target, 2), mse, regression_batches(3), SGD, **options)[
        "0.bias"
    ].sum().backward()
    close(seen, [module[2].weight.grad])


@recomputed
def test_batched_gradients(target_of, options):
    target, batches = target_of(mlp()), regression_batches(3)

    def jacobian(**each):
        def train(flat):
            return hl.unroll(target, flat, mse, batches, SGD, **each)["2.bias"]

        start = torch.linspace(-1, 1, 2 * target.layout.size).view(2, -1)
        return torch.autograd.functional.jacobian(train, start, vectorize=bool(each))

    close(jacobian(**options), jacobian())


def test_scores_are_the_same():
    module, batches = mlp(nn.Dropout(0.2)), regression_batches(7)
    masks, found = {"0.weight": torch.rand(3, 4, 3) < 0.5}, []
    for snapshots in (None, 2):
        torch.manual_seed(1)
        scores = hl.pruning.score_masks(module, masks, mse, batches, SGD, snapshots=snapshots)
        found.append([scores.losses, scores.gradients])
    close(*found)


def test_limits():
    module = mlp()
    target, sets = hl.Target(module), random_sets(module)

    def total(sets):
        return hl.unroll(target, sets, mse, batches, SGD, snapshots=2)["0.bias"].sum()

    batches = regression_batches(3)
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        torch.autograd.grad(total(sets), sets["0.bias"], create_graph=True)
    with pytest.warns(hl.BatchingWarning, match="in spite of `snapshots`"):
        found = torch.func.grad(total)(sets)
    close(tuple(found.values()), torch.autograd.grad(total(sets), [*sets.values()]))


def on_a_new_thread(fn, *args):
    """It numbers its autograd nodes from 0."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


@recomputed
@pytest.mark.parametrize("way", ["auto", "vmap", *slow("recomputed")])
@pytest.mark.parametrize("nodes_before", [0, 3, 1000])
def test_the_steps_and_backward_may_each_run_on_another_thread(target_of, options, nodes_before):
    module, batches = mlp(), regression_batches(3)
    target, log_gain = target_of(module, "0"), torch.full((3,), -1.0, requires_grad=True)

    def computed():
        for _ in range(nodes_before):
            log_gain.sin()
        return log_gain.exp().mean(), log_gain.exp(), [x * log_gain.sum() for x, _ in batches]

    def gradients(call, **each):
        gain, lr, inputs = call(computed)

        def loss_fn(model, x, y):
            return (gain + log_gain[0].square()) * mse(model, x, y)

        run = hl.Trainer(target, hl.repeat(target, 3), loss_fn, hl.optim.SGD(lr), **each)
        for x, (_, y) in zip(inputs, batches, strict=True):
            call(run.step, x, y)
        wanted = [log_gain, gain, lr, *inputs, *module.parameters()]
        return call(torch.autograd.grad, run.sets["0.bias"].square().sum(), wanted)

    expected = gradients(operator.call)
    close(gradients(on_a_new_thread, **options), expected)


@pytest.mark.parametrize("way", ["auto", "recomputed"])
def test_implicit_gradients_and_tiles_that_run_again_on_other_threads(target_of):
    x, y = torch.randn(9, 3), torch.randn(9)
    target, logs = target_of(nn.Linear(3, 1, bias=False)), torch.randn(3, requires_grad=True)
    minima = ridge_solutions(x, y, logs.exp()).detach()

    def total(strengths):
        found = hl.implicit(target, minima, ridge, x, y, hl.PerSet(strengths))
        return target.loss(found, ridge, x.flip(0), y, strengths.sum()).sum()

    expected = torch.autograd.grad(total(logs.exp()), logs)
    found = on_a_new_thread(total, on_a_new_thread(logs.exp))
    close(on_a_new_thread(torch.autograd.grad, found, logs), expected)
