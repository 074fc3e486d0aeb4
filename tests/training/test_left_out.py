"""The NaN of a member that is left out of the loss reaches no tensor that the members share."""

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import close, mlp, mse, regression_batches
from tests.training.test_implicit import ridge, ridge_solutions


class Learned(hl.optim.Optimizer):
    def __init__(self, lr):
        self.lr, self.net = lr, nn.Linear(1, 1)

    def update(self, parameter, gradient, state, step):
        state["mean"] = 0.5 * state.get("mean", 0) + gradient
        return parameter - self.lr * self.net(state["mean"][..., None])[..., 0].tanh()


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda lr: hl.optim.SGD(lr, 5 * lr, weight_decay=lr), {}),
        (hl.optim.AdamW, {"checkpoint": True}),
        (hl.optim.RMSprop, {"snapshots": 1}),
        (hl.optim.Adam, {"first_order": True}),
        (Learned, {}),
    ],
)
def test_through_a_trainer(target_of, optimizer, options):
    module, batches = mlp(), regression_batches(3)
    lr, clip_norm = (torch.tensor(value, requires_grad=True) for value in (0.05, 0.5))
    target, optimizer = target_of(module, "2"), optimizer(lr)
    shared = [lr, clip_norm, *module.parameters()]
    shared += optimizer.net.parameters() if isinstance(optimizer, Learned) else []

    def gradients(gains, rows):
        start = hl.repeat(target, len(gains))
        run = hl.Trainer(target, start, mse, optimizer, clip_norm=clip_norm, **options)
        for x, y in batches:
            losses = run.step(x, hl.PerSet(gains[:, None, None] * y))
        total = losses[rows].sum() + run.sets["2.weight"][rows].square().sum()
        return torch.autograd.grad(total, shared, retain_graph=True)

    gains = torch.tensor([1, torch.nan, 2])
    close(gradients(gains, [0, 2]), gradients(gains[::2], [0, 1]))


@pytest.mark.parametrize("how", ["twice", "torch.func"])
def test_through_unroll(target_of, how):
    target, batches = target_of(mlp()), regression_batches(2)
    start, gains = torch.randn(1, target.layout.size), torch.tensor([1, torch.nan, 2])

    def derivative(gains, rows):
        def total(lr, start):
            own = [(x, hl.PerSet(gains[:, None, None] * y)) for x, y in batches]
            trained = hl.unroll(target, start.expand(len(gains), -1), mse, own, hl.optim.Adam(lr))
            return target.loss(trained, mse, *batches[0])[rows].sum()

        if how == "torch.func":
            return torch.func.grad(total, (0, 1))(torch.tensor(0.1), start)
        leaves = torch.tensor(0.1, requires_grad=True), start.clone().requires_grad_()
        (slope,) = torch.autograd.grad(total(*leaves), leaves[0], create_graph=True)
        return torch.autograd.grad(slope, leaves)

    close(derivative(gains, [0, 2]), derivative(gains[::2], [0, 1]))


@pytest.mark.filterwarnings("ignore:Sets 1 ")
def test_through_a_minimum(target_of):
    x, y = torch.randn(9, 3, requires_grad=True), torch.randn(9)
    target, strength = target_of(nn.Linear(3, 1, bias=False)), torch.tensor(0.3, requires_grad=True)
    minimum = ridge_solutions(x, y, strength[None]).detach()

    def gradients(sets):
        found = hl.implicit(target, sets, ridge, x, y, strength)
        return torch.autograd.grad(found[0].square().sum(), [x, strength])

    close(gradients(torch.cat([minimum, torch.nan * minimum])), gradients(minimum))
