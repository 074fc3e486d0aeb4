"""`Target.loss` over several ranks. Each function without `test_` runs on every rank."""

import copy
import os
import pickle
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import hyperloss as hl
from tests.distributed.world import World, slow, with_ctrl_c_at_each_transfer
from tests.helpers import WAYS, Lambda, close, make_target, mlp, mse, random_sets

pytestmark = pytest.mark.cpu_only


def every_gradient(count, way):
    """To the third order, in a hypernetwork, shared weights, inputs and closed-over tensors."""
    module, first, critic = mlp(), nn.Linear(2, 16), nn.Linear(2, 2)
    z, y = torch.randn(count, 2), torch.randn(count, 6, 2, requires_grad=True)
    x, log_gain = torch.randn(6, 3, requires_grad=True), torch.zeros((), requires_grad=True)
    inputs = [*first.parameters(), *module[2].parameters(), *critic.parameters(), x, y, log_gain]
    target, found = make_target(way, module, "0", distributed=True), []
    for sharded in (True, False):
        gain = log_gain.exp()
        sets = target.layout.unflatten(first(z) * gain)

        def loss_fn(model, x, y, gain=gain):
            return gain * F.mse_loss(critic(model(x)).sin(), y)

        if sharded:
            losses = target.loss(sets, loss_fn, x * gain, hl.PerSet(y))
        else:
            each = [{name: value[k] for name, value in sets.items()} for k in range(count)]
            models = [lambda x, own=own: functional_call(module, own, x) for own in each]
            losses = torch.stack([loss_fn(m, x * gain, y[k]) for k, m in enumerate(models)])
        results = [losses]
        total = (losses.square() * torch.arange(1, count + 1)).sum() + sets["0.bias"].sum() ** 2
        for order in range(3):
            gradients = torch.autograd.grad(total, inputs, create_graph=order < 2)
            results.append(gradients)
            total = sum(gradient.square().sum() for gradient in gradients)
        found.append(results)
    close(*found)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_gradients_are_counted_once(world, count):
    world.run(every_gradient, count, "auto")


@pytest.mark.parametrize("way", WAYS[1:])
def test_every_way_of_running(two, way):
    two.run(every_gradient, 7, way)


def left_out(count, way, bad):
    """To the second order, in the sets, a hypernetwork, shared weights and a closed-over tensor."""
    module, first, log_gain = mlp(), nn.Linear(2, 10), torch.zeros((), requires_grad=True)
    x, y = torch.randn(6, 3, requires_grad=True), torch.randn(6, 2)
    z, poison = torch.randn(count, 2), torch.zeros(count, 1)
    poison[bad] = torch.nan
    inputs = [*first.parameters(), *module[0].parameters(), x, log_gain]
    kept, found = [k for k in range(count) if k != bad], []
    target = make_target(way, module, "2", distributed=True)
    for sharded in (True, False):
        gain, sets = log_gain.exp(), target.layout.unflatten(first(z) + poison)

        def loss_fn(model, x, y, gain=gain):
            return gain * F.mse_loss(model(x), y)

        if sharded:
            losses = target.loss(sets, loss_fn, x, y)[kept]
        else:
            each = [{name: value[k] for name, value in sets.items()} for k in kept]
            models = [lambda x, own=own: functional_call(module, own, x) for own in each]
            losses = torch.stack([loss_fn(model, x, y) for model in models])
        total = losses.square().sum()
        plain = torch.autograd.grad(total, inputs, retain_graph=True)
        gradients = torch.autograd.grad(total, inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs)
        found.append([plain, gradients, second])
    close(*found)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("count", "bad"), [(2, 0), (3, 1), (3, 2)])
def test_a_set_that_is_left_out_spreads_no_nan(two, way, count, bad):
    """With two sets, or as the last of three, it is the only one on its rank."""
    two.run(left_out, count, way, bad)


def same_as_alone(run, **tolerances):
    found = []
    for distributed in (True, False):
        torch.manual_seed(1)
        found.append((run(distributed), torch.rand(())))
    close(*found, **tolerances)


def dropout_and_buffers(count, randomness):
    def run(distributed):
        modules = [mlp(nn.BatchNorm1d(4), nn.Dropout(0.5)) for _ in range(count)]
        target = hl.Target(modules[0], randomness=randomness, distributed=distributed)
        sets = hl.stack(modules)
        losses = target.loss(sets, mse, torch.randn(6, 3), torch.randn(6, 2))
        losses.sum().backward()
        assert sets["1.num_batches_tracked"].tolist() == [1] * count
        return losses, sets, {name: sets[name].grad for name in target.layout.shapes}

    same_as_alone(run)


@pytest.mark.parametrize(("count", "randomness"), [(5, "different"), (2, "different"), (5, "same")])
def test_draws_and_buffers_are_those_of_one_process(world, count, randomness):
    world.run(dropout_and_buffers, count, randomness)


def seeded_by_rank():
    module, batch = mlp(nn.Dropout(0.5)), (torch.randn(6, 3), torch.randn(6, 2))
    sets = random_sets(module, 4)
    torch.manual_seed(0)
    expected = hl.Target(module).loss(sets, mse, *batch)
    state = torch.manual_seed(dist.get_rank()).get_state()
    close(hl.Target(module, distributed=True).loss(sets, mse, *batch), expected)
    return torch.equal(state, torch.get_rng_state())


def test_draws_are_rank_zeros_and_other_generators_are_left_alone(three):
    assert three.run(seeded_by_rank) == [False, True, True]


def with_a_generator(kind):
    own, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
    draw = {
        "torch": lambda: torch.rand((), generator=own),
        "numpy": lambda: rng.random(),
        "made anew": lambda: torch.rand((), generator=torch.Generator().manual_seed(0)),
    }[kind]

    def run(distributed):
        target = hl.Target(mlp(), backend="loop", distributed=distributed)
        return target.loss(torch.randn(4, 26), lambda model: model(torch.ones(3)).sum() * draw())

    same_as_alone(run)


def test_a_generator_that_the_sets_would_use_in_turn_is_refused(two):
    for kind in ("torch", "numpy"):
        errors = two.errors(with_a_generator, kind)
        assert all("cannot be split over ranks" in str(error) for error in errors)
    two.run(with_a_generator, "made anew")


def other_routes():
    def fused(distributed):
        target = hl.Target(mlp().float(), distributed=distributed)
        sets = torch.randn(2001, target.layout.size).float().requires_grad_()
        losses = target.loss(sets, mse, torch.randn(256, 3).float(), torch.randn(256, 2).float())
        return losses, torch.autograd.grad(losses.sum(), sets)

    def low_rank(distributed):
        target = hl.Target(mlp(), distributed=distributed)
        head = hl.heads.LowRank(target, 3, rank=2)
        losses = target.loss(head(torch.randn(5, 3)), mse, torch.randn(6, 3), torch.randn(6, 2))
        parameters = [*head.parameters(), *target.module.parameters()]
        return losses, torch.autograd.grad(losses.sum(), parameters)

    def physics(distributed):
        def loss_fn(model, x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

        target = hl.Target(mlp(), "0", backend="loop", distributed=distributed)
        sets = torch.randn(3, 16, requires_grad=True)
        losses = target.loss(sets, loss_fn, torch.randn(6, 3))
        return losses, torch.autograd.grad(losses.sum(), [sets, target.module[2].weight])

    def transformed(distributed):
        target = hl.Target(mlp(), distributed=distributed)
        sets, x, y = torch.randn(3, 26), torch.randn(6, 3), torch.randn(6, 2)
        return torch.func.grad(lambda sets: target.loss(sets, mse, x, y).sum())(sets)

    for run in (fused, low_rank, physics, transformed):
        same_as_alone(run)


def test_the_kernel_low_rank_sets_inner_derivatives_and_transforms(two):
    two.run(other_routes)


def autograd_habits():
    def forward(m, x):
        return m.fc(x) + (m.rare(x) if m.fc.bias[0] > 0 else 0)

    def run(distributed):
        layers = {name: nn.Linear(3, 2) for name in ("fc", "rare", "unused")}
        module, seen = Lambda(forward, **layers), []
        module.rare.bias.register_hook(lambda g: seen.append(g) or g.clamp(-0.1, 0.1))
        target = hl.Target(module, "fc", backend="loop", distributed=distributed)
        sets = torch.randn(3, 8)
        sets[:, 6] = torch.tensor([-1.0, -1.0, 1.0])  # Only the last rank uses `rare`.
        batch = torch.randn(6, 3), torch.randn(6, 2)
        total = target.loss(sets, mse, *batch).sum()
        total.backward(retain_graph=True)
        total.backward()
        with pytest.raises(RuntimeError, match="second time"):
            total.backward()
        assert module.unused.weight.grad is None
        with torch.no_grad():
            assert not target.loss(sets, mse, *batch).requires_grad
        return seen, [parameter.grad for parameter in module.rare.parameters()]

    same_as_alone(run)


def test_hooks_unused_parameters_and_retained_graphs(world):
    world.run(autograd_habits)


def closed_over(way):
    def run(distributed):
        log_gain, seen = torch.randn((), requires_grad=True), []
        gain = log_gain.exp()
        gain.register_hook(lambda g: seen.append(g) or g.clamp(-0.5, 0.5))
        target = make_target(way, mlp(), distributed=distributed)

        def loss_fn(model, x, y):
            return gain * mse(model, x, y) + log_gain.square()

        losses = target.loss(torch.randn(3, 26), loss_fn, torch.randn(6, 3), torch.randn(6, 2))
        return torch.autograd.grad(losses.sum() + gain, [gain, log_gain]), seen

    same_as_alone(run)


@pytest.mark.parametrize("way", WAYS)
def test_a_closed_over_intermediate_gets_its_whole_gradient(two, way):
    two.run(closed_over, way)


def in_context(name):
    def run(distributed):
        target = hl.Target(mlp(nn.Dropout()).float(), "0", distributed=distributed)
        sets = torch.randn(5, 16).float().requires_grad_()
        batch = torch.randn(6, 3).float(), torch.randn(6, 2).float()
        with torch.inference_mode() if name == "inference" else torch.autocast("cpu"):
            losses = target.loss(sets, mse, *batch)
        return losses, losses.requires_grad and torch.autograd.grad(losses.sum(), sets)

    same_as_alone(run, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("name", ["inference", "autocast"])
def test_under_inference_mode_and_autocast(two, name):
    two.run(in_context, name)


def sets_seen():
    seen = set()
    module = Lambda(lambda m, x: seen.add(m.fc.bias.item()) or m.fc(x), fc=nn.Linear(1, 1))
    target = hl.Target(module, "fc.bias", backend="loop", distributed=True)
    with torch.no_grad():
        target.loss(torch.arange(7.0)[:, None], mse, torch.ones(1), torch.ones(1))
    return sorted(seen)


def test_each_rank_runs_its_share_only(three):
    assert three.run(sets_seen) == [[0, 1, 2], [3, 4], [5, 6]]


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank():
        target = copy.deepcopy(hl.Target(mlp(), distributed=group))
        sets, batch = torch.randn(3, 26), (torch.randn(6, 3), torch.randn(6, 2))
        close(target.loss(sets, mse, *batch), hl.Target(target.module).loss(sets, mse, *batch))
    else:
        with pytest.raises(TypeError, match="that this rank belongs to"):
            hl.Target(mlp(), distributed=group)


def test_a_subgroup(three):
    three.run(in_a_subgroup)


def test_without_a_group_it_is_one_process():
    target = pickle.loads(pickle.dumps(hl.Target(mlp(), distributed=True)))
    sets, batch = torch.randn(3, 26), (torch.randn(6, 3), torch.randn(6, 2))
    close(target.loss(sets, mse, *batch), hl.Target(target.module).loss(sets, mse, *batch))


def go_wrong(fault):
    """Rank 1 has the fault."""
    odd = fault if dist.get_rank() == 1 else None
    target = hl.Target(mlp(), "0", backend="loop", distributed=True)
    sets = torch.randn(4 + (odd == "K"), 16 + (odd == "width"), requires_grad=True)
    x, y = torch.randn(6, 3), torch.randn(6, 2)
    gain = torch.ones((), requires_grad=True)

    def fail(gradient):
        raise ZeroDivisionError("on purpose")

    def loss_fn(model, x, y):
        output = model(x)
        if odd == "forward":
            fail(None)
        if odd == "backward":
            output.register_hook(fail)
        if fault == "closure" and model[0].weight[0, 0] == sets[-1, 0]:
            output = output * gain
        return F.mse_loss(output, y)

    if odd == "batch":
        x, y = x[:5], y[:5]
    if odd == "order":
        y = y.flip(0)
    if odd == "shared":
        nn.init.zeros_(target.module[2].bias)
    if odd == "call":
        hl.pruning.find_mask(mlp(), None, None, 0.5, "magnitude", distributed=True)
    losses = target.loss(sets + 0.01 * (odd == "values"), loss_fn, x, y)
    (losses * (1 + (odd == "weights"))).sum().backward()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("K", "K is 4 on rank 0, but 5 on rank 1"),
        ("batch", "argument 0 is [6, 3] of torch.float64 on rank 0, but [5, 3]"),
        ("order", "argument 1 has other values on rank 1"),
        ("values", "sets has other values on rank 1"),
        ("shared", "'2.bias' has other values on rank 1"),
        ("weights", "disagree in backward"),
        ("call", "rank 0 is at Target.loss, but rank 1 is at find_mask"),
        ("width", "expected width P = 16"),
        ("forward", "on purpose"),
        ("backward", "on purpose"),
        ("closure", "Pass the tensor as an argument"),
    ],
)
def test_a_fault_on_one_rank_is_an_error_on_all(world, fault, message):
    assert all(message in str(error) for error in world.errors(go_wrong, fault))
    world.run(go_wrong, None)  # The group is still in step.


def interrupted_loss(ranks):
    module, batch = mlp(nn.Dropout(0.2)), (torch.randn(6, 3), torch.randn(6, 2))
    sets = random_sets(module, 3, "0")
    targets = {flag: hl.Target(module, "0", distributed=flag) for flag in (True, False)}

    def run(distributed):
        losses = targets[distributed].loss(sets, mse, *batch)
        return losses, torch.autograd.grad(losses.sum(), [*sets.values(), module[3].weight])

    total, outcomes = targets[True].loss(sets, mse, *batch).sum(), set()
    for action in (
        lambda: targets[True].loss(sets, mse, *batch),
        lambda: total.backward(retain_graph=True),
    ):
        for outcome in with_ctrl_c_at_each_transfer(action, ranks):
            outcomes.add(outcome)
            assert torch.is_grad_enabled()
            same_as_alone(run)
    return outcomes


@pytest.mark.parametrize("ranks", [[1], slow([0, 1])])
def test_ctrl_c_leaves_the_group_usable(two, ranks):
    told = {"finished", "RuntimeError: Rank 1 failed with KeyboardInterrupt: "}
    first, second = two.run(interrupted_loss, ranks)
    assert second == {"KeyboardInterrupt: "}
    assert first == (second if 0 in ranks else told)


def stay_away():
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        try:
            target = hl.Target(mlp(), distributed=group)
            target.loss(torch.randn(4, 26), mse, torch.randn(6, 3), torch.randn(6, 2))
        finally:
            dist.barrier()
    else:
        dist.barrier()


def die():
    def loss_fn(model, x):
        if dist.get_rank() == 1:
            time.sleep(0.1)
            os._exit(1)
        return model(x).sum()

    hl.Target(mlp(), distributed=True).loss(torch.randn(4, 26), loss_fn, torch.randn(6, 3))


def test_a_rank_that_never_calls_or_dies_is_an_error(tmp_path):
    world = World(2, tmp_path)
    try:
        for fault in (stay_away, die):
            assert "lost touch with the others" in str(world.errors(fault)[0])
    finally:
        world.close()
