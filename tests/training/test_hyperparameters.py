"""Hyper-parameters by name and by element, clipping, transforms and users' own optimisers."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import (
    Lambda,
    close,
    mlp,
    mse,
    native_target,
    needs_native,
    random_sets,
    regression_batches,
)
from tests.training.test_trainer import RATES, Reference

pytestmark = pytest.mark.filterwarnings("ignore:Exact unrolling keeps")
with_and_without_grad = pytest.mark.parametrize("grad", [False, True])


def check(
    target, optimizer, make_reference, grad=True, before_update=lambda twin, k: None, **options
):
    sets = random_sets(target.module)
    reference = Reference(target.module, sets, make_reference)
    run = hl.Trainer(target, sets, mse, optimizer, **options)
    for batch in regression_batches(4):
        with torch.set_grad_enabled(grad):
            close(run.step(*batch), reference.step(*batch, before_update=before_update))
    close(run.sets, reference.sets)


@with_and_without_grad
def test_by_name_and_glob_as_parameter_groups(target_of, grad):
    def groups(twin, k):
        return torch.optim.AdamW(
            [
                {"params": [twin[0].weight], "lr": RATES[k], "weight_decay": 0.1},
                {"params": [twin[0].bias], "lr": 0.2, "weight_decay": 0},
                {"params": [twin[2].weight], "lr": 0.03, "weight_decay": 0.1, "betas": (0.5, 0.9)},
                {"params": [twin[2].bias], "lr": 0.2, "weight_decay": 0, "betas": (0.5, 0.9)},
            ]
        )

    optimizer = hl.optim.AdamW(
        {"*.bias": 0.2, "0.weight": torch.tensor(RATES), "*": torch.tensor(0.03)},
        betas={"2": (0.5, 0.9), "*": (0.9, 0.999)},
        weight_decay={"*.bias": 0, "*": 0.1},
    )
    check(target_of(mlp()), optimizer, groups, grad)


@with_and_without_grad
@pytest.mark.parametrize("shape", [(1, 4, 3), (3, 4, 3), (3, 4, 1)])
def test_by_element(target_of, grad, shape):
    rates, decay = torch.rand(shape), torch.tensor(RATES)

    def scale(twin, k):
        twin[0].weight.grad.add_(twin[0].weight, alpha=RATES[k]).mul_(
            rates.expand(3, 4, 3)[k] / 0.1
        )

    optimizer = hl.optim.SGD(
        {"0.weight": rates, "*": 0.1}, weight_decay={"0.weight": decay, "*": 0}
    )
    check(
        target_of(mlp()),
        optimizer,
        lambda twin, k: torch.optim.SGD(twin.parameters(), 0.1),
        grad,
        scale,
    )


def test_a_rate_for_each_layer_step_and_element_is_differentiable(target_of):
    module, batches = mlp(), regression_batches(3)
    target = target_of(module)

    def outer(table, elements, decay, clip_norm):
        optimizer = hl.optim.AdamW(
            lambda step: {"0.weight": elements * table[step, 0], "2": table[step, 1], "*": 0.1},
            weight_decay=decay,
        )
        sets = hl.unroll(
            target, hl.repeat(module, 2), mse, batches[1:], optimizer, clip_norm=clip_norm
        )
        return target.loss(sets, mse, *batches[0])

    inputs = [torch.rand(2, 2) / 10, torch.rand(1, 4, 3), torch.rand(2), torch.tensor([0.1, 99])]
    assert torch.autograd.gradcheck(outer, [t.requires_grad_() for t in inputs], fast_mode=True)


@with_and_without_grad
@pytest.mark.parametrize("clip_norm", [0.3, torch.tensor([0.1, torch.inf, 0.5])])
@pytest.mark.parametrize("transform", [None, lambda gradients: gradients])
def test_clipping_as_clip_grad_norm(target_of, grad, clip_norm, transform):
    def clip(twin, k):
        nn.utils.clip_grad_norm_(twin.parameters(), torch.as_tensor(clip_norm).expand(3)[k])

    check(
        target_of(mlp()),
        hl.optim.SGD(0.1, 0.9),
        lambda twin, k: torch.optim.SGD(twin.parameters(), 0.1, 0.9),
        grad,
        clip,
        clip_norm=clip_norm,
        transform=transform,
    )


def test_clipping_has_no_nan_at_a_zero_gradient_or_an_infinite_norm(target_of):
    sets, limit = (
        torch.zeros(2, 3, requires_grad=True),
        torch.tensor([1, torch.inf], requires_grad=True),
    )
    batch = torch.ones(2), torch.zeros(1)
    trained = hl.unroll(
        target_of(nn.Linear(2, 1)), sets, mse, [batch], hl.optim.SGD(0.1), clip_norm=limit
    )
    trained["weight"].sum().backward()
    assert sets.grad.isfinite().all()
    assert limit.grad.isfinite().all()


def centred(gradients):
    return {n: g - g.mean(1, keepdim=True) if g.ndim > 1 else g for n, g in gradients.items()}


@with_and_without_grad
def test_a_transform_is_single_model_code(target_of, grad):
    def centre(twin, k):
        for layer in twin[::2]:
            layer.weight.grad -= layer.weight.grad.mean(1, keepdim=True)

    check(
        target_of(mlp()),
        hl.optim.AdamW(torch.tensor(RATES)),
        lambda twin, k: torch.optim.AdamW(twin.parameters(), RATES[k]),
        grad,
        centre,
        transform=centred,
    )


@dataclass
class Adagrad(hl.optim.Optimizer):
    lr: float
    lr_decay: float = 0.1

    def update(self, parameter, gradient, state, step):
        state["sum"] = state.get("sum", 0) + gradient.square()
        rate = self.lr / (1 + (step - 1) * self.lr_decay)
        return parameter - rate * gradient / (state["sum"].sqrt() + 1e-10)


class InPlaceAdagrad(hl.optim.Optimizer):
    def __init__(self, lr):
        self.lr = lr

    def update(self, parameter, gradient, state, step):
        total = state.setdefault("sum", torch.zeros_like(parameter)).addcmul_(gradient, gradient)
        return parameter.sub_(self.lr / (1 + (step - 1) * 0.1) * gradient / (total.sqrt() + 1e-10))


@with_and_without_grad
@pytest.mark.parametrize("cls", [Adagrad, InPlaceAdagrad])
def test_ones_own_optimizer(target_of, grad, cls):
    def reference(twin, k):
        groups = [{"params": twin[0].parameters(), "lr": 0.2}, {"params": twin[2].parameters()}]
        return torch.optim.Adagrad(groups, RATES[k], lr_decay=0.1)

    check(target_of(mlp()), cls({"0": 0.2, "*": lambda step: torch.tensor(RATES)}), reference, grad)


class ClampedAdam(hl.optim.Adam):
    def update(self, parameter, gradient, state, step):
        return super().update(parameter, gradient.clamp(-0.1, 0.1), state, step)


def test_a_built_in_optimizer_can_be_extended(target_of):
    check(
        target_of(mlp()),
        ClampedAdam(0.05),
        lambda twin, k: torch.optim.Adam(twin.parameters(), 0.05),
        before_update=lambda twin, k: nn.utils.clip_grad_value_(twin.parameters(), 0.1),
    )


@dataclass
class SGLD(hl.optim.Optimizer):
    lr: float

    def update(self, parameter, gradient, state, step):
        return parameter - self.lr * gradient + (2 * self.lr) ** 0.5 * torch.randn_like(parameter)


@torch.no_grad()
def test_sgld_samples_a_gaussian_and_leaves_pruned_weights_at_zero():
    def energy(model):
        return (model.weight - 1).square().sum() / (2 * 0.25)

    masks = {"weight": torch.tensor([[[True, False]]]).expand(4000, 1, 2)}
    target = hl.Target(nn.Linear(2, 1, bias=False))
    sets = hl.unroll(target, torch.zeros(4000, 2), energy, [()] * 200, SGLD(0.01), masks=masks)
    kept, pruned = sets["weight"][:, 0].T
    close([kept.mean(), kept.std()], [torch.tensor(1.0), torch.tensor(0.5)], rtol=0, atol=0.03)
    assert not pruned.any()


def test_noise_is_the_same_in_every_way_and_differs_from_that_of_the_loss(target_of):
    def loss_fn(model):
        return (model.weight * torch.randn_like(model.weight)).sum()

    found = []
    for target in (target_of(nn.Linear(3, 1, bias=False)), hl.Target(nn.Linear(3, 1, bias=False))):
        torch.manual_seed(1)
        found.append(hl.unroll(target, torch.zeros(3, 3), loss_fn, [()], SGLD(2.0))["weight"])
    close(*found)
    assert found[0].abs().min() > 1e-6  # With equal draws, the two terms would cancel.


class Learned(hl.optim.Optimizer):
    def __init__(self):
        self.cell, self.out = nn.LSTMCell(1, 3), nn.Linear(3, 1)

    def update(self, parameter, gradient, state, step):
        memory = (state["h"], state["c"]) if state else None
        state["h"], state["c"] = self.cell(gradient.reshape(-1, 1), memory)
        return parameter + 0.1 * self.out(state["h"]).view_as(parameter)


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"snapshots": 2}])
def test_a_learned_optimizer_gets_its_gradient(target_of, options):
    module, batches, optimizer = mlp(), regression_batches(4), Learned()
    target, sets = target_of(module), random_sets(module, 2)
    learned = [*optimizer.cell.parameters(), *optimizer.out.parameters()]
    trained = hl.unroll(target, sets, mse, batches[1:], optimizer, **options)
    found = torch.autograd.grad(target.loss(trained, mse, *batches[0]).sum(), learned)

    def loss(weights, batch):
        return mse(lambda x: torch.func.functional_call(module, weights, x), *batch)

    total = 0
    for k in range(2):
        weights, states = {n: value[k] for n, value in sets.items()}, {n: {} for n in sets}
        for batch in batches[1:]:
            gradients = torch.autograd.grad(
                loss(weights, batch), [*weights.values()], create_graph=True
            )
            pairs = zip(weights.items(), gradients, strict=True)
            weights = {n: optimizer.update(w, g, states[n], 0) for (n, w), g in pairs}
        total = total + loss(weights, batches[0])
    close(found, torch.autograd.grad(total, learned))


def test_scoring_takes_all_these_forms():
    module, batches = mlp(), regression_batches(3)
    masks = {"0.weight": torch.rand(3, 4, 3) < 0.7}
    optimizer = Adagrad({"*.bias": torch.tensor(RATES), "*": 0.05})
    scores = hl.pruning.score_masks(module, masks, mse, batches, optimizer, gradients=False)
    target = hl.Target(module)
    trained = hl.unroll(target, hl.repeat(module, 3), mse, batches[:-1], optimizer, masks=masks)
    close(scores.losses, target.loss(trained, mse, *batches[-1]))


def test_a_rate_for_each_element_of_a_sparse_weight():
    module = nn.Linear(100, 100)
    batches, masks = (
        [torch.randn(2, 5, 100).unbind()] * 3,
        {"weight": torch.rand(2, 100, 100) < 0.05},
    )
    optimizer = hl.optim.Adam({"weight": torch.rand(1, 100, 100), "*": 0.1})
    arguments = hl.Target(module), hl.repeat(module, 2), mse, batches, optimizer
    with torch.no_grad():
        sparse = hl.unroll(*arguments, masks=masks, clip_norm=0.01)
    close(sparse, hl.unroll(*arguments, masks=masks, clip_norm=0.01))


class TestNative:
    pytestmark = needs_native

    @pytest.mark.parametrize(
        "options",
        [
            {
                "optimizer": hl.optim.Adam({"*.bias": lambda t: 1 / (9 + t), "*": 0.1}),
                "clip_norm": 1,
            },
            {"optimizer": hl.optim.AdamW(), "transform": centred},
            {"optimizer": Adagrad(0.1)},
            {"optimizer": SGLD(0.01)},
            {"optimizer": Learned()},
        ],
    )
    def test_a_long_run_needs_few_records(self, options, recordings):
        module = mlp()
        if isinstance(options["optimizer"], Learned):
            options = {"optimizer": Learned()}  # In this test's dtype.
        with torch.no_grad():
            hl.unroll(
                native_target(module), random_sets(module), mse, regression_batches(30), **options
            )
        assert len(recordings) <= 5


def _updating(fn):
    return type("Own", (hl.optim.Optimizer,), {"update": lambda self, *args: fn(*args)})()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": hl.optim.SGD({"*.bais": 0.1, "*": 0.1})}, "'\\*.bais', which matches no"),
        ({"optimizer": hl.optim.SGD({"*.bias": 0.1})}, "no value for 'net.2.weight'"),
        ({"optimizer": hl.optim.SGD({"net.0": 0.1, "*": 0.1})}, "does not select 'net.0.weight'"),
        ({"optimizer": hl.optim.SGD({"*.weight": torch.ones(2, 4), "*": 1})}, r"value\[None\]"),
        (
            {"optimizer": hl.optim.SGD(torch.ones(1, 2, 4))},
            r"each element of 'net.2.bias' must have shape \[3 or 1, 2\]",
        ),
        (
            {"optimizer": hl.optim.SGD(lambda step: "fast")},
            "must be a number, tensor, dict or schedule",
        ),
        ({"optimizer": hl.optim.Optimizer()}, "must define `update"),
        ({"optimizer": _updating(lambda p, g, s, t: None)}, "must return a tensor for"),
        ({"optimizer": _updating(lambda p, g, s, t: p.sum())}, r"returned shape \[\]"),
        ({"optimizer": _updating(lambda p, g, s, t: s.update(n=1) or p)}, "keep tensors"),
        ({"clip_norm": -1}, "above 0"),
        ({"clip_norm": torch.ones(2)}, r"clip_norm has shape \[2\]"),
        ({"transform": 3}, "transform must be a function"),
        ({"transform": lambda gradients: list(gradients.values())}, "must return a dict"),
        ({"transform": lambda gradients: {}}, "the names that it gets"),
        ({"snapshots": 0}, "snapshots must be at least 1"),
    ],
)
def test_bad_input(options, message):
    target = hl.Target(Lambda(lambda m, x: m.net(x), net=mlp()), "net.2")
    arguments = target, hl.repeat(target, 3), mse, regression_batches(1)
    with pytest.raises((TypeError, ValueError), match=message):
        hl.unroll(*arguments, **({"optimizer": hl.optim.SGD(0.1)} | options))


def test_a_key_that_never_wins_warns():
    target = hl.Target(mlp())
    with pytest.warns(UserWarning, match="'0.weight', which has no effect"):
        hl.Trainer(target, hl.repeat(target, 1), mse, hl.optim.SGD({"*": 0.1, "0.weight": 0}))
