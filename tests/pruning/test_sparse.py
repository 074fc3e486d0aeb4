"""Candidates that train as lists of their kept entries, against masked copies in torch.optim."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.backends.cpu import instructions
from hyperloss._engine.ir import sparsity
from hyperloss._training import sparse
from tests.helpers import (
    Lambda,
    close,
    make_target,
    mlp,
    mse,
    native_target,
    needs_native,
    regression_batches,
)

pytestmark = needs_native
DENSE = {"product", "dot_products", "convolution", "weight_gradient"}
SPARSE = {"sparse_convolution", "sampled_gradient"}


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Sends every mask down the sparse path, and collects the native kernels that are used."""
    monkeypatch.setattr(sparse, "_SMALLEST", dict.fromkeys(sparse._SMALLEST, 1))
    monkeypatch.setattr(sparse, "_DENSEST", 1)
    monkeypatch.setattr(sparsity, "_DENSEST", 1)
    used, add = set(), instructions.Listing.add

    def noted(listing, kernel, *args, **kwargs):
        used.add(kernel)
        add(listing, kernel, *args, **kwargs)

    monkeypatch.setattr(instructions.Listing, "add", noted)
    return used


def random_masks(module, count=5):
    masks = {
        name: torch.rand(count, *p.shape) < 0.4
        for name, p in module.named_parameters()
        if p.ndim > 1
    }
    first = next(iter(masks.values()))
    first[0], first[1] = False, torch.rand(first.shape[1:]) < 0.8  # The lists differ in length.
    return masks


def reference(module, masks, loss_fn, batches, optimizer):
    trained = []
    for k in range(len(next(iter(masks.values())))):
        twin = copy.deepcopy(module)
        steps = optimizer(twin.parameters())
        for name, mask in masks.items():
            twin.get_parameter(name).detach().mul_(mask[k])
        for batch in batches:
            steps.zero_grad()
            loss_fn(twin, *batch).backward()
            for name, mask in masks.items():
                twin.get_parameter(name).grad.mul_(mask[k])
            steps.step()
        trained.append(twin)
    return trained


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("AdamW", {}), ("RMSprop", {})],
)
@pytest.mark.parametrize("soft", [False, True])
def test_trained_sets(name, options, soft, way, kernels):
    module, batches = mlp(), regression_batches(3)
    masks = {n: m * torch.rand(m.shape) if soft else m for n, m in random_masks(module).items()}
    optimizer, sets = getattr(hl.optim, name)(0.05, **options), hl.stack([module] * 5)
    with torch.no_grad():
        found = hl.unroll(make_target(way, module), sets, mse, batches, optimizer, masks=masks)
    expected = reference(
        module, masks, mse, batches, lambda p: getattr(torch.optim, name)(p, 0.05, **options)
    )
    close(found, hl.stack(expected))
    assert kernels & (DENSE | SPARSE) == (SPARSE if way == "auto" else set())


def penalised(model, x, y):
    return F.mse_loss(model(x), y) + model[0].weight.square().sum()


def with_slope(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean() + F.mse_loss(model(x), y)


def gated_input():
    return Lambda(lambda m, x: m.net(x * m.gain), net=mlp(), gain=nn.Parameter(torch.randn(3)))


@pytest.mark.parametrize(
    ("make", "loss_fn", "shape", "backend"),
    [
        (mlp, mse, (), "auto"),
        (mlp, mse, (2, 5), "auto"),
        (gated_input, mse, (6,), "auto"),
        (mlp, penalised, (6,), "auto"),
        (mlp, with_slope, (6,), "loop"),
    ],
)
def test_scores(make, loss_fn, shape, backend):
    module = make()
    masks = random_masks(module)
    batches = [(torch.randn(*shape, 3), torch.randn(*shape, 2)) for _ in range(3)]
    scores = hl.pruning.score_masks(
        module, masks, loss_fn, batches, hl.optim.SGD(0.1), gradients=False, backend=backend
    )
    trained = reference(module, masks, loss_fn, batches[:-1], lambda p: torch.optim.SGD(p, 0.1))
    close(scores.losses, torch.stack([loss_fn(twin, *batches[-1]) for twin in trained]))


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(2, 6, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(6, 4, (3, 2), 2), nn.Tanh(), nn.Conv2d(4, 4, 3, 2, 3, 2)),
        *(nn.Flatten(2), nn.Conv1d(4, 3, 4, 3), nn.Flatten(), nn.LazyLinear(2)),
    )


def image_problem(batch):
    module = convolutions()
    batches = [(torch.randn(batch, 2, 10, 12), torch.randn(batch, 2)) for _ in range(3)]
    module(batches[0][0])
    return module, batches


def unrolled(module, mask, batches):
    """The last loss after SGD steps, as a differentiable function of one mask."""

    def loss(weights, x, y):
        return F.mse_loss(torch.func.functional_call(module, weights, x), y)

    weights = {name: p.detach() * mask.get(name, 1) for name, p in module.named_parameters()}
    for batch in batches[:-1]:
        gradients = torch.func.grad(loss)(weights, *batch)
        gradients |= {name: gradients[name] * gate.detach() for name, gate in mask.items()}
        weights = {name: weight - 0.1 * gradients[name] for name, weight in weights.items()}
    return loss(weights, *batches[-1])


@pytest.mark.parametrize(
    ("batch", "options"),
    [(1, {}), (5, {"snapshots": 1}), (5, {"backend": "vmap"}), (75, {})],
    ids=str,
)
def test_the_meta_gradient_of_kept_entries(batch, options, kernels):
    module, batches = image_problem(batch)
    masks = {n: m * (0.5 + torch.rand(m.shape)) for n, m in random_masks(module, 3).items()}
    scores = hl.pruning.score_masks(
        module, masks, mse, batches, hl.optim.SGD(0.1), gradients="kept", **options
    )
    for k in range(3):
        mask = {name: rows[k].clone().requires_grad_() for name, rows in masks.items()}
        (loss := unrolled(module, mask, batches)).backward()
        close(scores.losses[k], loss.detach())
        for name, gate in mask.items():
            close(scores.gradients[name][k], gate.grad * (gate != 0))
    assert kernels & (DENSE | SPARSE) == (set() if "backend" in options else SPARSE)


def test_the_whole_meta_gradient_takes_the_dense_kernels(kernels):
    module, batches = mlp(), regression_batches(2)
    masks = random_masks(module)
    scores = hl.pruning.score_masks(module, masks, mse, batches, hl.optim.SGD(0.1))
    assert scores.gradients["2.weight"][~masks["2.weight"]].any()
    assert not kernels & SPARSE


def test_an_unknown_kind_of_gradient():
    with pytest.raises(ValueError, match='True, False or "kept"'):
        hl.pruning.score_masks(
            m := mlp(), random_masks(m), mse, regression_batches(1), hl.optim.SGD(1), gradients="no"
        )


class Halving(hl.optim.Optimizer):
    def update(self, parameter, gradient, state, step):
        assert parameter.shape in [(4, 3), (4,), (2, 4), (2,)]
        return parameter - gradient / 2


@pytest.mark.parametrize("first_order", [False, True])
def test_a_trainer_acts_as_with_dense_weights(first_order, kernels, monkeypatch):
    module, (batch,) = mlp(), regression_batches(1)
    masks, start, rates = random_masks(module), hl.stack([module] * 5), torch.rand(1, 4, 3) / 10
    leaves = [start["0.weight"].requires_grad_(), rates.requires_grad_()]

    def story():
        optimizer = hl.optim.Adam({"0.weight": rates, "*": 0.05}, eps=1e-3)
        options = {"masks": masks, "first_order": first_order, "clip_norm": 1.0}
        run = hl.Trainer(hl.Target(module), start, mse, optimizer, **options)
        seen = [run.step(*batch), run.sets]
        run.select([4, 1, 1, 0])
        seen.append(run.step(*batch))
        run.sets = {name: value + 0.1 for name, value in run.sets.items()}
        seen.append(run.step(*batch))
        seen.append(torch.autograd.grad(run.sets["0.weight"].sin().sum(), leaves))
        with torch.no_grad():
            for edited in (False, True):
                saved = run.state_dict()
                for moment in saved["state"]["2.weight"].values():
                    moment += 0.1 * edited  # At pruned entries too.
                run.load_state_dict(saved)
                seen += [run.step(*batch), run.step(*batch), saved["state"], saved["masks"]]
            for optimizer in (hl.optim.SGD(0.1), Halving()):
                run.optimizer = optimizer
                seen += [run.step(*batch), run.sets]
        return seen

    found = story()
    assert kernels & (DENSE | SPARSE) >= SPARSE
    monkeypatch.setattr(sparse, "_DENSEST", -1)
    close(found, story())


def test_a_forward_that_writes_to_its_weight(way):
    def forward(m, x):
        with torch.no_grad():
            m.net[0].weight.clamp_(-0.2, 0.2)
        return m.net(x)

    module, batches = Lambda(forward, net=mlp()), regression_batches(3)
    masks, sets = random_masks(module), hl.stack([module] * 5)
    with torch.no_grad():
        found = hl.unroll(
            make_target(way, module), sets, mse, batches, hl.optim.SGD(1), masks=masks
        )
    expected = reference(module, masks, mse, batches, lambda p: torch.optim.SGD(p, 1))
    close(found, hl.stack(expected))


def test_a_member_that_diverges_does_not_stop_the_others():
    def loss_fn(model, x, y):
        return F.binary_cross_entropy(model(x).sigmoid(), y.sigmoid())

    module, batches = mlp(), regression_batches(2)
    masks, sets = random_masks(module), hl.stack([module] * 5)
    sets["2.bias"].detach()[4] = torch.nan
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="diverged"):
        found = hl.unroll(hl.Target(module), sets, loss_fn, batches, hl.optim.SGD(1), masks=masks)
    expected = hl.stack(reference(module, masks, loss_fn, batches, lambda p: torch.optim.SGD(p, 1)))
    close(*({name: rows[:4] for name, rows in sets.items()} for sets in (found, expected)))


def test_a_list_of_the_users_own_with_repeats(kernels):
    def forward(m, x, positions):
        return x @ m.values.new_zeros(40).scatter_add(0, positions, m.values).view(8, 5)

    module = Lambda(forward, values=nn.Parameter(torch.randn(4)))
    sets, x = torch.randn(3, 4, requires_grad=True), torch.randn(6, 8)
    found = []
    for target in (native_target(module), hl.Target(module, backend="loop")):
        outputs = target(sets, x, torch.tensor([39, 7, 0, 7]))
        found.append([outputs, *torch.autograd.grad(outputs.sin().sum(), sets)])
    close(*found)
    assert kernels & (DENSE | SPARSE) == SPARSE
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        hl.Target(module)(sets, x, torch.tensor([40, 7, 0, 7]))
