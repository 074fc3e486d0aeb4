"""Training over several ranks. Each function without `test_` runs on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.distributed.test_loss import same_as_alone
from tests.distributed.world import slow, with_ctrl_c_at_each_transfer
from tests.factored import test_training as factored
from tests.helpers import close, mlp, mse, random_sets, regression_batches
from tests.training.test_hyperparameters import SGLD
from tests.training.test_implicit import ridge, ridge_solutions

pytestmark = pytest.mark.cpu_only


def with_extra(model, x, y):
    output = model(x)
    return F.mse_loss(output, y), {"output": output, "best": output.argmax(), "size": len(x)}


def extras(count):
    def run(distributed):
        module = mlp()
        target, sets = (
            hl.Target(module, "0", distributed=distributed),
            random_sets(module, count, "0"),
        )
        losses, extra = target.loss(sets, with_extra, *regression_batches(1)[0])
        total = losses.sum() + extra["output"].sin().sum()
        return losses, extra, torch.autograd.grad(total, [*sets.values(), module[2].weight])

    same_as_alone(run)


@pytest.mark.parametrize("count", [1, 5])
def test_a_loss_with_extras(world, count):
    world.run(extras, count)


def population(count, own_optimizer):
    @torch.no_grad()
    def run(distributed):
        module = mlp(nn.BatchNorm1d(4), nn.Dropout(0.2))
        target, rates = hl.Target(module, distributed=distributed), torch.linspace(0.01, 0.1, count)
        optimizer = (SGLD if own_optimizer else hl.optim.Adam)(lambda step: rates / (1 + step))
        masks = {"0.weight": torch.rand(count, 4, 3) < 0.8}
        trainer = hl.Trainer(
            target, random_sets(module, count), with_extra, optimizer, masks=masks, clip_norm=rates
        )
        results = []
        for i in range(6):
            if i == 2:
                trainer.select([-1, 0, 0, -1, count // 2])
            if i == 4:
                saved = trainer.state_dict()
                trainer.select([0])
                trainer.load_state_dict(saved)
                trainer.sets = {name: value.flip(0) for name, value in trainer.sets.items()}
            x, y = torch.randn(6, 3), torch.randn(len(trainer), 6, 2)
            results.append(trainer.step(x, hl.PerSet(y)))
        return results, trainer.sets

    same_as_alone(run)


@pytest.mark.parametrize(("count", "own_optimizer"), [slow(1, False), (7, False), (4, True)])
def test_a_population_is_that_of_one_process(world, count, own_optimizer):
    world.run(population, count, own_optimizer)


def meta_gradients(count, options):
    def run(distributed):
        module, log_gain = mlp(nn.Dropout(0.2)), torch.zeros((), requires_grad=True)
        target, gain = hl.Target(module, "0"), log_gain.exp()
        lr, y = torch.rand(count, requires_grad=True), torch.randn(count, 6, 2, requires_grad=True)
        trainer = hl.Trainer(
            target,
            hl.repeat(target, count),
            lambda model, x, y: gain * mse(model, x, y),
            hl.optim.SGD(lr / 10, 0.9),
            distributed=distributed,
            **options,
        )
        total = 0
        for i in range(4):
            total = total + trainer.step(torch.randn(6, 3), hl.PerSet(y)).sin().sum()
            if i == 1:
                trainer.select(list(reversed(range(count))))
        total = total + trainer.sets["0.weight"].square().sum()
        return total, torch.autograd.grad(total, [lr, y, gain, *module.parameters()])

    same_as_alone(run)


@pytest.mark.parametrize(
    ("count", "options"),
    [(5, {}), slow(2, {"snapshots": 2}), slow(1, {}), (4, {"first_order": True})],
)
def test_meta_gradients_are_counted_once(world, count, options):
    world.run(meta_gradients, count, options)


def factors():
    def run(distributed):
        module, start, batches = factored.problem()
        leaves = [part.requires_grad_() for part in start.values()]
        target = hl.Target(module, factored.SELECT, distributed=distributed)
        sets = factored.as_sets(module, start)
        trainer = hl.Trainer(target, sets, mse, hl.optim.Adam(torch.tensor(factored.RATES)))
        for batch in batches:
            trainer.step(*batch)
            trainer.select([2, 0, 0])
        assert factored.is_factored(trainer.sets["0.weight"])
        losses = target.loss(trainer.sets, mse, *batches[0])
        return losses, factored.built(trainer.sets), torch.autograd.grad(losses.sum(), leaves)

    same_as_alone(run)


def test_factored_sets(world):
    world.run(factors)


def unroll_and_implicit():
    def run(distributed):
        module = mlp()
        sets, batches = random_sets(module), regression_batches(3)
        trained = hl.unroll(
            hl.Target(module), sets, mse, batches, hl.optim.Adam(), distributed=distributed
        )
        x, y, strengths = torch.randn(9, 3), torch.randn(9), torch.rand(3, requires_grad=True)
        target = hl.Target(nn.Linear(3, 1, bias=False), distributed=distributed)
        minima = hl.implicit(
            target, ridge_solutions(x, y, strengths), ridge, x, y, hl.PerSet(strengths)
        )
        total = minima.sum() + trained["0.bias"].square().sum()
        return trained, torch.autograd.grad(total, [strengths, *sets.values()])

    same_as_alone(run)


def test_unroll_and_implicit(world):
    world.run(unroll_and_implicit)


@torch.no_grad()
def traffic():
    module = nn.Linear(300, 300)
    trainer = hl.Trainer(
        hl.Target(module, distributed=True), hl.repeat(module, 4), mse, hl.optim.Adam()
    )
    sizes, batch = [], torch.randn(2, 4, 300)
    for act in (
        lambda: trainer.step(*batch),
        lambda: trainer.select([1, 0, 2, 2]),
        lambda: trainer.select([3, 1, 2, 3]),
    ):
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathered,
            mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as sent,
        ):
            act()
        calls = [call.args[1] for call in gathered.call_args_list]
        sizes.append(
            sum(t.nbytes for t in [*calls, *(call.args[0] for call in sent.call_args_list)])
        )
    return sizes, len(trainer._run.state.weights["weight"])


def test_only_losses_and_members_that_change_rank_travel(two):
    member = 3 * 301 * 300 * 8
    for (step, in_place, across), held in two.run(traffic):
        assert held == 2
        assert max(step, in_place) < 20_000 and member <= across < member + 20_000


@torch.no_grad()
def go_wrong(fault):
    module, loss_fn = mlp(), hl.supervised(F.cross_entropy)
    trainer = hl.Trainer(
        hl.Target(module, distributed=True), random_sets(module), loss_fn, hl.optim.Adam()
    )
    x, labels = torch.randn(6, 3), torch.randint(2, (3, 6))
    for _ in range(2):
        trainer.step(x, hl.PerSet(labels))
    before = trainer.state_dict()
    labels[2] += 5 * (fault == "labels")
    try:
        trainer.step(x + (fault == "batch") * dist.get_rank(), hl.PerSet(labels))
    finally:
        close(trainer.state_dict()["sets"], before["sets"])
        assert trainer.steps == 2


@pytest.mark.parametrize(
    ("fault", "message"), [("labels", "out of bounds"), ("batch", "argument 0 has other")]
)
def test_a_fault_on_one_rank_undoes_the_step_on_all(three, fault, message):
    assert all(message in str(error) for error in three.errors(go_wrong, fault))


def diverging():
    def likelihood(model, x, y):
        return -torch.distributions.Normal(model(x), 1, validate_args=True).log_prob(y).mean()

    @torch.no_grad()
    def run(distributed):
        module, optimizer = mlp(), hl.optim.SGD(torch.tensor([0.1, 0.2, torch.inf, torch.inf]))
        trainer = hl.Trainer(
            hl.Target(module),
            random_sets(module, 4),
            likelihood,
            optimizer,
            distributed=distributed,
        )
        losses = [trainer.step(*batch) for batch in regression_batches(4)][-1]
        assert losses[2:].isnan().all()
        return losses[:2]

    same_as_alone(run)


def test_a_rank_whose_members_all_diverge_stops_no_other(two):
    two.run(diverging)


def member_left_out(backend):
    def run(distributed):
        module, batches = mlp(), regression_batches(3)
        sets, lr = random_sets(module, 3, "2"), torch.full((3,), 0.1, requires_grad=True)
        sets["2.weight"].data[2] = torch.nan  # Its rank has no other member.
        target = hl.Target(module, "2", backend=backend, distributed=distributed)
        trained = hl.unroll(target, sets, mse, batches, hl.optim.SGD(lr), distributed=distributed)
        total = target.loss(trained, mse, *batches[0])[:2].sum()
        return torch.autograd.grad(total, [*sets.values(), module[0].weight, lr])

    same_as_alone(run)  # Which also fails on any NaN.


@pytest.mark.parametrize("backend", ["auto", "vmap"])
def test_a_member_that_is_left_out_spreads_no_nan(two, backend):
    two.run(member_left_out, backend)


@torch.no_grad()
def interrupted_steps():
    module, batch, steps = mlp(), regression_batches(1)[0], []
    sets = random_sets(module)
    split, alone = (
        hl.Trainer(hl.Target(module), sets, mse, hl.optim.Adam(), distributed=flag)
        for flag in (True, False)
    )
    for _ in with_ctrl_c_at_each_transfer(lambda: split.step(*batch), [1]):
        steps.append(split.steps)
        while alone.steps < split.steps:
            alone.step(*batch)
        close(dict(split.sets), dict(alone.sets))
    return steps


def test_after_ctrl_c_all_ranks_hold_the_same_step(two):
    first, second = two.run(interrupted_steps)
    assert first == second and first[0] == 1 and first[-1] == 2
