"""Muon, `eps_root`, dicts of optimisers, schedules for any value, and rates for single factors."""

import copy

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import close, finite_difference, mlp, mse, random_sets, regression_batches
from tests.training.test_hyperparameters import Adagrad
from tests.training.test_members import through_a_file
from tests.training.test_trainer import RATES, Reference


class Both:
    """Muon for the matrices, and another of torch's optimisers for the rest."""

    def __init__(self, module, other, **options):
        matrices, rest = ([p for p in module.parameters() if p.ndim == n] for n in (2, 1))
        self.all = torch.optim.Muon(matrices, **options), other(rest, 0.01)

    def zero_grad(self):
        for optimizer in self.all:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self.all:
            optimizer.step()


MUONS = [
    {},
    {"nesterov": False, "momentum": 0.5, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"},
    {"ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5), "eps": 5.0},
]


@pytest.mark.parametrize("options", MUONS)
@pytest.mark.parametrize("grad", [False, True])
def test_muon_beside_adamw(target_of, options, grad):
    module = mlp()
    sets, muon = random_sets(module), hl.optim.Muon(torch.tensor(RATES), **options)
    target, adamw = target_of(module), hl.optim.AdamW(0.01)
    run = hl.Trainer(target, sets, mse, {"*.weight": muon, "*": adamw})
    reference = Reference(
        module, sets, lambda m, k: Both(m, torch.optim.AdamW, lr=RATES[k], **options)
    )
    for i, batch in enumerate(regression_batches(5)):
        if i == 2:
            state = through_a_file(run.state_dict())
            run = hl.Trainer(target, sets, mse, {"*.weight": hl.optim.Muon(), "*": adamw})
            run.load_state_dict(state)
        with torch.set_grad_enabled(grad):
            close(run.step(*batch), reference.step(*batch), rtol=1e-3)
    close(run.sets, reference.sets, atol=1e-3)

    twin, *optimizers = run.to_torch(2)
    assert [type(optimizer) for optimizer in optimizers] == [torch.optim.Muon, torch.optim.AdamW]
    mse(twin, *batch).backward()
    reference.step(*batch)
    for optimizer in optimizers:
        optimizer.step()
    close(twin.state_dict(), reference.members[2][0].state_dict(), atol=1e-3)


@pytest.mark.parametrize("other", [hl.optim.SGD(0.0), Adagrad(0.0)], ids=["built in", "own"])
def test_muon_in_full_precision_maps_the_singular_values(target_of, other):
    module, batch = mlp(), regression_batches(1)[0]
    target, sets = target_of(module), random_sets(module)
    optimizer = {"*.bias": other, "*": hl.optim.Muon(1.0, 0, ns_dtype=None)}
    after = hl.unroll(target, sets, mse, [batch], optimizer)
    for name, scale in (("0.weight", (4 / 3) ** 0.5), ("2.weight", 1)):
        (gradient,) = torch.autograd.grad(target.loss(sets, mse, *batch).sum(), sets[name])
        u, s, v = torch.linalg.svd(gradient, full_matrices=False)
        s = s / s.norm(dim=1, keepdim=True)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        close(sets[name] - after[name], scale * (u * s[:, None]) @ v)


def test_derivatives_through_muon_and_eps_root(target_of):
    module, batches = mlp(), regression_batches(3)
    target = target_of(module)

    def total(point):
        muon = hl.optim.Muon(point["lr"], momentum=point["beta"], ns_steps=3, ns_dtype=None)
        optimizer = {"*.weight": muon, "*": hl.optim.Adam(0.1, eps_root=point["lr"])}
        sets = {name: point[name] for name in target.layout.shapes}
        return target.loss(hl.unroll(target, sets, mse, batches, optimizer), mse, *batches[0]).sum()

    point = random_sets(module) | {"lr": torch.tensor(RATES), "beta": torch.tensor(0.8)}
    direction = {name: torch.randn_like(value.requires_grad_()) for name, value in point.items()}
    gradients = torch.autograd.grad(total(point), [*point.values()])
    slope = sum((g * d).sum() for g, d in zip(gradients, direction.values(), strict=True))
    close(slope, finite_difference(total, point, direction), rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"transform": dict}])
@torch.no_grad()
def test_muon_leaves_pruned_entries_at_zero(options):
    module, kept = nn.Linear(128, 128, bias=False), torch.rand(3, 128, 128) < 0.05
    arguments = hl.Target(module), (sets := random_sets(module)), mse, hl.optim.Muon(0.1)
    run = hl.Trainer(*arguments, masks={"weight": kept}, **options)
    for _ in range(2):
        run.step(*torch.randn(2, 8, 128))
    assert (run.sets["weight"] != 0).equal(kept)
    assert (run.sets["weight"] - 0.99**2 * sets["weight"] * kept).abs().max() > 0.01


@pytest.mark.parametrize("eps_root", [1e-3, torch.tensor([0, 1e-3, 1], dtype=torch.float64)])
@torch.no_grad()
def test_eps_root_is_inside_the_root_of_the_corrected_moment(target_of, eps_root):
    class ByHand(hl.optim.Optimizer):
        def __init__(self):
            self.eps_root = eps_root

        def update(self, parameter, gradient, state, step):
            m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * gradient
            v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * gradient**2
            root = (v / (1 - 0.999**step) + self.eps_root).sqrt()
            return parameter - 0.1 * m / (1 - 0.9**step) / (root + 1e-8)

    arguments = target_of(mlp()), random_sets(mlp()), mse, regression_batches(4)
    close(
        hl.unroll(*arguments, hl.optim.Adam(0.1, eps_root=eps_root)),
        hl.unroll(*arguments, ByHand()),
    )


@pytest.mark.parametrize(
    ("name", "schedules"),
    [
        ("SGD", {"momentum": lambda t: 0.3 * (t % 3), "weight_decay": lambda t: 0.1 * t}),
        ("AdamW", {"betas": lambda t: (0.9 - 0.1 * t, 0.99), "eps": lambda t: 0.1**t}),
        ("Adagrad", {"lr_decay": lambda t: 0.1 * t}),
    ],
)
@torch.no_grad()
def test_a_schedule_for_any_value(target_of, name, schedules):
    module, cls = mlp(), getattr(hl.optim, name, Adagrad)
    sets = random_sets(module)
    run = hl.Trainer(target_of(module), sets, mse, cls(0.1, **schedules))
    reference = Reference(
        module, sets, lambda m, k: getattr(torch.optim, name)(m.parameters(), 0.1)
    )
    for step, batch in enumerate(regression_batches(7)):
        for _, optimizer in reference.members:
            optimizer.param_groups[0].update({key: fn(step) for key, fn in schedules.items()})
        if step == 3:
            run = copy.deepcopy(run)
        close(run.step(*batch), reference.step(*batch))


def test_a_function_that_an_optimiser_calls_itself_is_no_schedule():
    class Squashed(hl.optim.Optimizer):
        def __init__(self, lr, squash=torch.tanh):
            self.lr, self.squash = lr, squash

        def update(self, parameter, gradient, state, step):
            return parameter - self.lr * self.squash(gradient)

    arguments = hl.Target(mlp()), random_sets(mlp()), mse, regression_batches(2)
    close(
        hl.unroll(*arguments, Squashed(0.1, lambda g: g)), hl.unroll(*arguments, hl.optim.SGD(0.1))
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        hl.optim.Adam({"*::left": 0.1, "*": 0.01}),
        {"weight::left": hl.optim.Adam(0.1), "*": hl.optim.Adam(0.01)},
    ],
)
@torch.no_grad()
def test_a_rate_for_each_factor(target_of, optimizer):
    layer, left, right = nn.Linear(3, 2), torch.randn(3, 2, 1), torch.randn(3, 1, 3)
    sets = {"weight": hl.low_rank(layer.weight, left, right)}
    run = hl.Trainer(target_of(layer, "weight"), sets, mse, optimizer)
    left, right = left.clone().requires_grad_(), right.clone().requires_grad_()
    adam = torch.optim.Adam([{"params": [left], "lr": 0.1}, {"params": [right], "lr": 0.01}])
    for x, y in regression_batches(4):
        adam.zero_grad()
        with torch.enable_grad():
            losses = (x @ (layer.weight + left @ right).mT + layer.bias - y).square().mean((1, 2))
            losses.sum().backward()
        adam.step()
        close(run.step(x, y), losses)


@torch.no_grad()
def test_a_new_dict_keeps_the_state_of_the_classes_that_stay():
    first = {"0": hl.optim.Adam(), "*": hl.optim.SGD(0.1, 0.9)}
    run = hl.Trainer(hl.Target(mlp()), random_sets(mlp()), mse, first)
    first.clear()
    run.step(*regression_batches(1)[0])
    with pytest.raises(TypeError):
        run.optimizer["0"] = hl.optim.Adam(0.1)
    run.optimizer = run.optimizer | {"*": hl.optim.RMSprop()}
    assert [*run.state_dict()["state"]] == ["0.weight", "0.bias"]


def test_masks_are_scored_with_a_dict_too():
    module, masks = mlp(), {"0.weight": torch.rand(3, 4, 3) < 0.7}
    arguments, sgd = (module, masks, mse, regression_batches(3)), hl.optim.SGD
    several = hl.pruning.score_masks(*arguments, optimizer={"0": sgd(0.1), "*": sgd(0.2)})
    close(
        several.losses,
        hl.pruning.score_masks(*arguments, optimizer=sgd({"0": 0.1, "*": 0.2})).losses,
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hl.optim.Muon(), "only real matrices, and not '0.bias'"),
        (lambda: hl.optim.Muon(adjust_lr_fn="rms"), "adjust_lr_fn must be one of"),
        (lambda: hl.optim.Muon(ns_coefficients=(1, 2)), "three numbers"),
        (lambda: hl.optim.Muon(ns_steps=torch.ones(3)), "ns_steps must be an int"),
        (lambda: hl.optim.Adam(eps_root=-1), "not negative"),
        (lambda: hl.optim.Adam(amsgrad=lambda step: True), "same for all sets and steps"),
        (lambda: {"0": hl.optim.SGD(0.1)}, "no value for '2.weight'"),
        (lambda: {"3": hl.optim.SGD(0.1)}, "matches no parameter"),
        (lambda: {"*": torch.optim.SGD(mlp().parameters())}, "must come from `hyperloss.optim`"),
        (lambda: {}, "needs names or globs"),
        (lambda: hl.optim.SGD({"*::left": 1, "*": 1}), "matches no factor"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hl.Trainer(hl.Target(mlp()), random_sets(mlp()), mse, make())
