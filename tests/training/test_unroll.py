import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from tests.helpers import (
    Lambda,
    close,
    copies_of,
    dot,
    finite_difference,
    general_target,
    mlp,
    mse,
    random_sets,
    regression_batches,
)
from tests.training.marks import slow
from tests.training.test_optim import train

pytestmark = pytest.mark.filterwarnings("ignore:Exact unrolling keeps")

SGD = hl.optim.SGD(0.1, momentum=0.9)
NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "batch": lambda: nn.BatchNorm1d(4),
    "group": lambda: nn.GroupNorm(1, 4),
    "instance": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1, affine=True), nn.Flatten()
    ),
}


def outer_loss(target, sets, batches, optimizer=SGD, **options):
    return target.loss(
        hl.unroll(target, sets, mse, batches[:-1], optimizer, **options), mse, *batches[-1]
    )


def gradients(losses, leaves):
    return dict(zip(leaves, torch.autograd.grad(losses.sum(), list(leaves.values())), strict=True))


@pytest.mark.parametrize("checkpoint", [False, *slow(True)])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("way", ["auto", "tiled", *slow("vmap", "loop", "recomputed")])
def test_meta_gradient_against_finite_differences_of_torch_optim(target_of, norm, checkpoint):
    module, batches = mlp(NORMS[norm]()), regression_batches(4)
    sets = random_sets(module)

    def reference(sets):
        copies = copies_of(module, sets)
        for twin in copies:
            train(twin, torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9), batches[:-1])
        return torch.stack([mse(twin, *batches[-1]) for twin in copies])

    losses = outer_loss(target_of(module), sets, batches, checkpoint=checkpoint)
    close(losses, reference(sets))
    direction = {name: torch.randn_like(value) for name, value in sets.items()}
    slope = finite_difference(reference, sets, direction)
    close(dot(gradients(losses, sets), direction), slope, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_gradients_to_shared_parameters_batches_and_closures(checkpoint):
    module, (x, y) = mlp(), regression_batches(1)[0]
    target, start = hl.Target(module, "2"), torch.randn(2, 10)

    def outer(shared, x, strength, start):
        def loss_fn(model, x, y):
            pull = (model[2].weight.flatten() - start[0, :8]).square().sum()
            return F.mse_loss(model(x), y) + strength * pull

        sets = hl.unroll(target, start, loss_fn, [(x, y)] * 2, SGD, checkpoint=checkpoint)
        return target.layout.flatten(sets)

    # gradcheck moves its inputs in place, and so the module's own weight too.
    inputs = [module[0].weight, x.requires_grad_(), torch.tensor(0.3, requires_grad=True)]
    assert torch.autograd.gradcheck(outer, [*inputs, start], fast_mode=True)
    assert torch.autograd.gradcheck(outer, [*inputs, start.requires_grad_()], fast_mode=True)
    assert torch.autograd.gradgradcheck(outer, [*inputs, start], fast_mode=True)


def test_each_set_has_its_own_task(target_of):
    module, xs, ys = mlp(), torch.randn(3, 6, 3), torch.randn(3, 6, 2)
    sets = random_sets(module)
    found = hl.unroll(target_of(module), sets, mse, [(hl.PerSet(xs), hl.PerSet(ys))] * 2, SGD)
    for k, twin in enumerate(copies_of(module, sets)):
        expected = train(twin, torch.optim.SGD(twin.parameters(), 0.1, 0.9), [(xs[k], ys[k])] * 2)
        close({name: value[k] for name, value in found.items()}, expected)


def test_first_order_is_the_gradient_at_the_end(target_of):
    module, batches = mlp(), regression_batches(3)
    target, sets = target_of(module), random_sets(module)
    lr = torch.tensor(0.1, requires_grad=True)
    optimizer = hl.optim.SGD(lr, weight_decay=0.1)
    losses = outer_loss(target, sets, batches, optimizer, first_order=True)
    end = hl.unroll(target, sets, mse, batches[:-1], optimizer)
    end = {name: value.detach().requires_grad_() for name, value in end.items()}
    found = gradients(losses, sets | {"lr": lr})
    assert found.pop("lr") != 0
    close(found, gradients(target.loss(end, mse, *batches[-1]), end))


def test_buffers_follow_the_steps_and_the_input_is_left_alone(target_of):
    module = mlp(nn.BatchNorm1d(4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    batches, sets = regression_batches(3), hl.stack([module] * 3)
    before = {name: value.clone() for name, value in sets.items()}
    found = hl.unroll(target_of(module), sets, mse, batches, SGD)
    bare = hl.unroll(
        target_of(module), {n: sets[n] for n in hl.Layout(module).shapes}, mse, batches, SGD
    )
    close(sets, before)
    train(module, torch.optim.SGD(module.parameters(), 0.1, 0.9), batches)
    close({name: value[2] for name, value in found.items()}, dict(module.state_dict()))
    close(bare, {name: found[name] for name in hl.Layout(module).shapes})


def test_checkpointing_sees_the_same_dropout(target_of):
    module, batches = mlp(nn.Dropout()), regression_batches(4)
    sets, found = random_sets(module), []
    for checkpoint in (False, True):
        torch.manual_seed(1)
        losses = outer_loss(target_of(module.train()), sets, batches, checkpoint=checkpoint)
        module.eval()
        found.append(gradients(losses, sets))
    close(*found)


def test_checkpointing_keeps_the_activations_of_one_step():
    target = general_target(mlp())
    sets = random_sets(target.module)

    def peak(steps, checkpoint):
        batches = regression_batches(1, size=2000) * (steps + 1)
        run = lambda: gradients(outer_loss(target, sets, batches, checkpoint=checkpoint), sets)  # noqa: E731
        return peak_bytes(run)

    assert peak(12, True) < 1.1 * peak(2, True)
    assert peak(12, False) > 3 * peak(2, False)


def test_no_graph_is_kept_if_nothing_wants_one():
    target, batches = hl.Target(mlp()), regression_batches(2)
    sets = random_sets(target.module)
    expected = hl.unroll(target, sets, mse, batches, SGD)
    plain = hl.unroll(target, target.layout.flatten(sets).detach(), mse, iter(batches), SGD)
    with torch.no_grad():
        quiet = hl.unroll(target, sets, mse, batches, SGD)
    close([plain, quiet], [expected, expected])
    assert not any(value.requires_grad for value in [*plain.values(), *quiet.values()])


def test_masks_keep_pruned_weights_at_zero():
    module, batches = mlp(), regression_batches(3)
    mask = {"0.weight": torch.rand(4, 3) < 0.5}
    found = hl.unroll(
        hl.Target(module), hl.stack([module]), mse, batches, hl.optim.Adam(0.1), masks=[mask]
    )
    hl.pruning.apply_mask(module, mask)
    train(module, torch.optim.Adam(module.parameters(), 0.1), batches)
    close(
        {name: value[0] for name, value in found.items()},
        dict(hl.pruning.make_permanent(module).state_dict()),
    )


def test_under_the_users_transforms():
    target, batches = hl.Target(mlp(nn.LayerNorm(4))), regression_batches(3)
    sets = random_sets(target.module)
    expected = gradients(outer_loss(target, sets, batches), sets)
    close(torch.func.grad(lambda s: outer_loss(target, s, batches).sum())(sets), expected)
    slope = torch.func.jvp(lambda s: outer_loss(target, s, batches), (sets,), (expected,))[1]
    close(slope, dot(expected, expected))


def test_code_that_cannot_be_batched_trains_too():
    module = Lambda(lambda m, x: m.net(x) * (1 + float(m.net[0].bias.detach()[0] > 9)), net=mlp())
    sets, batches = random_sets(module), regression_batches(3)
    with pytest.warns(hl.BatchingWarning):
        found = gradients(outer_loss(hl.Target(module), sets, batches, checkpoint=True), sets)
    plain = {name.removeprefix("net."): value for name, value in sets.items()}
    close(found, gradients(outer_loss(hl.Target(module.net), plain, batches), sets))


@pytest.mark.parametrize(
    ("frozen", "select", "moved"),
    [(["0"], None, [False, True]), (["0"], "*", [True, True]), (["0", "2"], None, [True, True])],
)
def test_frozen_parameters(target_of, frozen, select, moved):
    module, batches = mlp(), regression_batches(2)
    for name in frozen:
        module.get_submodule(name).requires_grad_(False)
    sets = random_sets(module)
    trained = hl.unroll(target_of(module, select), sets, mse, batches, SGD)
    assert [not trained[name].equal(sets[name]) for name in ("0.weight", "2.weight")] == moved


@pytest.mark.parametrize("first_order", [False, True])
def test_forward_mode_ignores_no_grad(first_order):
    target, batches = hl.Target(mlp()), regression_batches(3)
    start = torch.randn(2, target.layout.size), torch.tensor(0.1)
    tangents = tuple(map(torch.randn_like, start))

    def after(sets, lr):
        trained = hl.unroll(target, sets, mse, batches, hl.optim.SGD(lr), first_order=first_order)
        return target.loss(trained, mse, *batches[0]).sum()

    leaves = [tensor.clone().requires_grad_() for tensor in start]
    backward = torch.autograd.grad(after(*leaves), leaves)
    with torch.no_grad():
        forward = torch.func.jvp(after, start, tangents)[1]
    close(forward, sum((g * t).sum() for g, t in zip(backward, tangents, strict=True)))


def test_a_limit_that_exact_steps_would_pass_is_reported():
    target = general_target(mlp(), memory_limit="1MB")
    with pytest.warns(hl.BatchingWarning, match="checkpoint=True"):
        hl.unroll(target, random_sets(target.module), mse, regression_batches(9, size=200), SGD)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": nn.Linear(1, 1)}, "takes a Target"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, r"hyperloss\.optim"),
        ({"optimizer": hl.optim.SGD(torch.ones(2))}, r"lr has shape \[2\].*\[3\]"),
        ({"batches": torch.ones(2, 3)}, "iterable of batches"),
        ({"loss_fn": lambda model, x, y: x.sum()}, "does not depend on the parameters"),
        ({"masks": {"0.weight": torch.ones(2, 4, 3)}}, "2 masks, but 3 sets"),
    ],
)
def test_bad_input(change, message):
    module = mlp()
    arguments = {"target": hl.Target(module), "sets": random_sets(module), "loss_fn": mse}
    arguments |= {"batches": regression_batches(1), "optimizer": SGD}
    with pytest.raises((TypeError, ValueError), match=message):
        hl.unroll(**(arguments | change))


@pytest.mark.parametrize(
    "criterion", [nn.MSELoss(), nn.HuberLoss(delta=0.5), nn.SmoothL1Loss(beta=0.5, reduction="sum")]
)
def test_forward_mode_through_regression_losses(target_of, criterion):
    target, loss_fn = target_of(mlp()), hl.supervised(criterion)
    batch = torch.randn(8, 3), torch.randn(8, 2)
    start, direction = torch.randn(2, 3, target.layout.size)

    def after(sets):
        trained = hl.unroll(target, sets, loss_fn, [batch] * 2, hl.optim.SGD(0.1))
        return target.loss(trained, loss_fn, *batch)

    with torch.no_grad():
        losses, slope = torch.func.jvp(after, (start,), (direction,))
        close(losses, after(start))
        expected = (after(start + 1e-6 * direction) - after(start - 1e-6 * direction)) / 2e-6
    close(slope, expected, rtol=1e-5, atol=1e-6)
