"""Members that use different parameters, and momenta that pass through 0, against `torch.optim`."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import (
    close,
    finite_difference,
    mlp,
    mse,
    native_target,
    needs_native,
    random_sets,
    regression_batches,
)
from tests.training.test_hyperparameters import Adagrad
from tests.training.test_trainer import RATES, Reference

pytestmark = pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")

# For each step, the head that each member uses. With 2, it uses both.
TASKS = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 0, 1], [2, 2, 2], [1, 1, 0], [2, 2, 2]])


def two_heads():
    return nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2), nn.Linear(3, 3)])


def routed(model, x, y, task):
    heads = [head for i, head in enumerate(model[:2]) if task in (i, 2)]
    return sum(mse(head, model[2](x), y) for head in heads)


def routed_batches():
    pairs = zip(regression_batches(len(TASKS)), TASKS, strict=True)
    return [(*batch, hl.PerSet(tasks)) for batch, tasks in pairs]


def by_count(gradients):
    return {name: gradient / len(gradients) for name, gradient in gradients.items()}


OPTIMIZERS = {
    "AdamW": {"lr": 0.1, "amsgrad": True},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1},
}


@pytest.mark.parametrize(
    ("name", "grad", "options"),
    [
        *[(name, False, {}) for name in OPTIMIZERS],
        ("AdamW", True, {"clip_norm": 0.3}),
        ("AdamW", True, {"first_order": True}),
        ("SGD", True, {"snapshots": 2}),
        ("SGD", False, {"transform": by_count}),
        ("AdamW", True, {"transform": by_count, "clip_norm": 0.3}),
    ],
)
def test_a_parameter_stays_still_for_the_members_that_do_not_use_it(name, grad, options):
    module, settings = two_heads(), OPTIMIZERS[name]
    sets, kept = random_sets(module), torch.rand(3, 2, 3) < 0.7
    sets["1.weight"] = sets["1.weight"] * kept
    optimizer = getattr(hl.optim, name, Adagrad)(**settings)
    arguments = hl.Target(module), sets, routed, optimizer
    run = hl.Trainer(*arguments, masks={"1.weight": kept}, **options)
    reference = Reference(
        module, sets, lambda twin, k: getattr(torch.optim, name)(twin.parameters(), **settings)
    )

    def before_update(twin, k):
        gradients = [p.grad for p in twin.parameters() if p.grad is not None]
        if twin[1].weight.grad is not None:
            twin[1].weight.grad *= kept[k]
        if "clip_norm" in options:
            nn.utils.clip_grad_norm_(twin.parameters(), options["clip_norm"])
        if "transform" in options:
            torch._foreach_div_(gradients, len(gradients))

    for i, batch in enumerate(routed_batches()):
        if i == 2:
            run.select([1, 0, 0])
            reference.select([1, 0, 0])
            kept, saved, run = kept[[1, 0, 0]], run.state_dict(), hl.Trainer(*arguments, **options)
            run.load_state_dict(saved)
        with torch.set_grad_enabled(grad):
            losses = run.step(*batch)
        close(losses, reference.step(*batch, loss_fn=routed, before_update=before_update))
    close(run.sets, reference.sets)


@torch.no_grad()
def test_steps_in_place_go_on_from_each_members_own_count(target_of):
    module, batches = two_heads(), routed_batches()
    sets = random_sets(module)
    run = hl.Trainer(target_of(module), sets, routed, hl.optim.Adam(torch.tensor(RATES)))
    reference = Reference(
        module, sets, lambda twin, k: torch.optim.Adam(twin.parameters(), RATES[k])
    )
    for batch in [*batches[:3], *[(*batch[:2], 2) for batch in batches[3:]]]:
        close(run.step(*batch), reference.step(*batch, loss_fn=routed))
    close(run.sets, reference.sets)


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"transform": dict}])
def test_the_gradient_through_skipped_steps(options):
    target, batches = hl.Target(two_heads()), routed_batches()
    sets, lr = random_sets(target.module), torch.tensor(RATES, requires_grad=True)

    def after(point):
        optimizer = hl.optim.AdamW(point["lr"])
        trained = hl.unroll(target, sets, routed, batches[:4], optimizer, **options)
        return target.loss(trained, routed, *batches[0][:2], 2)

    after({"lr": lr}).sum().backward()
    with torch.no_grad():
        close(lr.grad, finite_difference(after, {"lr": lr}, {"lr": 1}), rtol=1e-5)


@pytest.mark.parametrize("transform", [None, dict])
def test_an_unused_parameter_under_torch_func(transform):
    target, batches = hl.Target(two_heads()), routed_batches()
    x, y, _ = batches[0]

    def loss_fn(model, x, y, task):  # The third layer is used by none.
        return mse(model[int(model[0].bias[0] > 0)], x, y) if task else mse(model[0], x, y)

    def total(sets):
        steps = [(x, y, 0), (x, y, 1), (x, y, 0)]
        trained = hl.unroll(target, sets, loss_fn, steps, hl.optim.AdamW(0.1), transform=transform)
        return sum(value.square().sum() for value in trained.values())

    sets = random_sets(target.module)
    sets["0.bias"].data[:, 0] = torch.tensor([5, -5, 5])
    gradients, value = torch.func.grad_and_value(total)(sets)
    close(value, total(sets))
    close(tuple(gradients.values()), torch.autograd.grad(total(sets), [*sets.values()]))


def saved_run():
    """The run in trainer-v2.pt, which was saved after its first three batches."""
    torch.manual_seed(0)
    module = two_heads()
    sets = {name: value.detach() for name, value in random_sets(module).items()}
    sets["2.weight"] = hl.low_rank(module[2].weight, torch.randn(3, 3, 1), torch.randn(3, 1, 3))
    optimizer = hl.optim.SGD(0.01, torch.tensor([0, 0.5, 0.9]), dampening=0.2)
    return hl.Trainer(hl.Target(module), sets, routed, optimizer), routed_batches()


@pytest.mark.cpu_only
def test_format_version_2_resumes():
    run, batches = saved_run()
    resumed = copy.deepcopy(run)
    resumed.load_state_dict(
        torch.load(Path(__file__).with_name("trainer-v2.pt"), weights_only=True)
    )
    for batch in batches[:3]:
        run.step(*batch)
    for batch in batches[3:]:
        close(resumed.step(*batch), run.step(*batch))


# For each step, each member's momentum.
MOMENTA = (
    torch.tensor([[0, 0, 9], [0, 3, 0], [0, 0, 0], [6, 6, 6], [0, 9, 3], [5, 5, 5]]).double() / 10
)


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"dampening": 0.3}), ("SGD", {"nesterov": True}), ("RMSprop", {})]
)
@pytest.mark.parametrize("way", ["auto", "tiled"])
@torch.no_grad()
def test_a_momentum_that_passes_through_zero(target_of, name, options, transform):
    module, settings = nn.Linear(3, 2), {"lr": 0.1, "momentum": 0.5, **options}
    sets = random_sets(module)
    optimizer = getattr(hl.optim, name)(**settings)
    run = hl.Trainer(target_of(module), sets, mse, optimizer, transform=transform)
    reference = Reference(
        module, sets, lambda twin, k: getattr(torch.optim, name)(twin.parameters(), **settings)
    )
    for _, plain in reference.members if name == "RMSprop" else ():
        for p in plain.param_groups[0]["params"]:  # torch makes its buffer only at the first step.
            plain.state[p] = {key: torch.zeros_like(p) for key in ("square_avg", "momentum_buffer")}
            plain.state[p]["step"] = torch.tensor(0.0)
    for momenta, batch in zip(MOMENTA, regression_batches(6), strict=True):
        is_number = len(momenta.unique()) == 1
        run.optimizer = optimizer.replace(momentum=momenta[0].item() if is_number else momenta)
        for (_, plain), momentum in zip(reference.members, momenta.tolist(), strict=True):
            plain.param_groups[0]["momentum"] = momentum
        close(run.step(*batch), reference.step(*batch))
        file = io.BytesIO()
        torch.save(run.state_dict(), file)
        run.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    close(run.sets, reference.sets)


@pytest.mark.parametrize("density", [1, 0.05])
@torch.no_grad()
def test_a_momentum_for_each_element_that_passes_through_zero(density):
    module, scale = nn.Linear(128, 64, bias=False), torch.randn(64, 128)
    masks = {"weight": torch.rand(3, 64, 128) < density}
    target, sets = hl.Target(module), hl.repeat(module, 3)

    def loss_fn(model):  # Each element is a problem of its own.
        return (model.weight * scale - 1).square().sum()

    def trained(spread):
        run = hl.Trainer(target, sets, loss_fn, hl.optim.SGD(0.01, dampening=0.3), masks=masks)
        for momenta in MOMENTA:
            run.optimizer = run.optimizer.replace(momentum=spread(momenta))
            run.step()
            run.select([0, 1, 2])
        return run.sets["weight"]

    rows = torch.arange(64) % 3
    by_element = trained(lambda momenta: momenta[rows].view(1, 64, 1))
    for k in range(3):
        by_number = trained(lambda momenta, k=k: momenta[k].item())
        close(by_element[:, rows == k], by_number[:, rows == k])


@pytest.mark.parametrize("transform", [None, dict])
def test_a_momentum_can_be_learned_from_zero(transform):
    target, batches = hl.Target(mlp()), regression_batches(4)
    sets = random_sets(target.module)

    def after(momentum):
        optimizer = hl.optim.SGD(0.1, momentum)
        trained = hl.unroll(target, sets, mse, batches[1:], optimizer, transform=transform)
        return target.loss(trained, mse, *batches[0])

    momentum = torch.tensor([0, 0, 0.5], requires_grad=True)
    assert torch.autograd.gradcheck(after, momentum, fast_mode=True)


class TestNative:
    pytestmark = needs_native

    @pytest.mark.parametrize("transform", [None, dict])
    @torch.no_grad()
    def test_a_sweep_that_includes_no_momentum_runs_natively(self, transform, recordings):
        module, optimizer = mlp(), hl.optim.SGD(0.1, torch.tensor([0, 0.5, 0.9]))
        target, batches = native_target(module), regression_batches(8)
        hl.unroll(target, random_sets(module), mse, batches, optimizer, transform=transform)
        assert len(recordings) <= 4
