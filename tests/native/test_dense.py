"""Dense networks in float32, against a loop in float64."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from tests.conformance.case import agree
from tests.helpers import Lambda, mse, native_target, needs_native

pytestmark = needs_native

ACTIVATIONS = {
    "none": lambda h: h,
    "relu": torch.relu,
    "relu in place": nn.ReLU(inplace=True),
    "leaky": nn.LeakyReLU(0.2),
    "tanh": lambda h: h.tanh(),
    "sigmoid": nn.Sigmoid(),
    "gelu": nn.GELU(),
    "silu": F.silu,
    "sine": lambda h: torch.sin(3 * h),
}
CRITERIA = {
    "mse": (F.mse_loss, torch.randn),
    "bce": (F.binary_cross_entropy_with_logits, torch.rand),
    "other": (F.huber_loss, torch.randn),
    "ce": (partial(F.cross_entropy, ignore_index=1), lambda s: torch.randint(s[-1], s[:-1])),
}


@pytest.fixture(autouse=True)
def float32(float64):
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_num_threads(1)


def chain(widths, activations, bias=True):
    def forward(model, h):
        for layer, name in zip(model.layers, activations, strict=True):
            h = ACTIVATIONS[name](layer(h))
        return h

    pairs = pairwise(widths)
    return Lambda(forward, layers=nn.ModuleList(nn.Linear(a, b, bias) for a, b in pairs))


def both(module):
    return native_target(module), hl.Target(module, backend="loop")


def evaluate(target, sets, loss_fn, *batch):
    sets = sets.detach().requires_grad_()
    losses = target.loss(sets, loss_fn, *batch)
    weights = torch.arange(1, len(sets) + 1, dtype=sets.dtype)
    return losses.detach(), torch.autograd.grad(losses @ weights, sets)[0]


def native_and_reference(module, sets, loss_fn, *batch, select=None):
    """From the native executor, and from a float64 loop."""

    def wide(value):
        if isinstance(value, hl.PerSet):
            return hl.PerSet(wide(value.value))
        return value.double() if value.is_floating_point() else value

    found = evaluate(native_target(module, select), sets, loss_fn, *batch)
    loop = hl.Target(module.double(), select, backend="loop")
    expected = evaluate(loop, wide(sets), loss_fn, *map(wide, batch))
    module.float()
    return found, [value.float() for value in expected]


@settings(max_examples=150)
@given(
    widths=st.lists(
        st.sampled_from([1, 2, 3, 5, 16, 17, 33, 70, 128, 203]), min_size=2, max_size=4
    ),
    activations=st.lists(st.sampled_from(list(ACTIVATIONS)), min_size=3, max_size=3),
    criterion=st.sampled_from(list(CRITERIA)),
    reduction=st.sampled_from(["mean", "sum"]),
    samples=st.sampled_from([1, 15, 32, 64, 65, 150, 257]),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_against_the_general_path(widths, activations, criterion, reduction, samples, flags):
    torch.manual_seed(0)
    bias, own_x, own_y, strided = flags
    module, count = chain(widths, activations[: len(widths) - 1], bias), 3
    function, make_y = CRITERIA[criterion]
    x, y = torch.randn(count, samples, widths[0]), make_y((count, samples, widths[-1]))
    if criterion == "ce":
        y[:, 0] = 0  # Not every class is ignored.
    start = nn.utils.parameters_to_vector(module.parameters()).detach()
    sets = start + 0.05 * torch.randn(count, len(start))
    if strided:
        sets, x, y = (torch.stack([t, t], -1)[..., 0] for t in (sets, x, y))
    batch = [hl.PerSet(t) if own else t[0] for t, own in ((x, own_x), (y, own_y))]
    loss_fn = hl.supervised(partial(function, reduction=reduction))
    for found, expected in zip(*native_and_reference(module, sets, loss_fn, *batch), strict=True):
        agree(found, expected, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("samples", [128, 333])
@pytest.mark.parametrize("widths", [(250, 333, 250, 3), (1024, 128, 1025, 600, 64)], ids=str)
def test_products_so_large_that_their_panels_are_packed(widths, samples, dtype):
    """Small integers keep the activations exact, so that no ReLU rounds the other way."""
    module = chain(widths, ["relu"] * (len(widths) - 2) + ["none"]).to(dtype)
    size = sum(p.numel() for p in module.parameters())
    sets = torch.randint(-1, 2, (2, size), dtype=dtype)
    x, y = (torch.randint(-1, 2, (samples, widths[i]), dtype=dtype) for i in (0, -1))
    found, expected = (evaluate(t, sets, hl.supervised(F.mse_loss), x, y) for t in both(module))
    for a, b in zip(found, expected, strict=True):
        agree(a, b, 2e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    sizes = torch.cat([torch.logspace(-20, 3.5, 300), torch.linspace(0, 12, 300)])
    sets = torch.cat([sizes, -sizes])[:, None].mul(2**10).round().div(2**10)
    sets = torch.cat([sets, sizes[:250, None]])
    loss_fn = hl.supervised(partial(F.mse_loss, reduction="sum"))
    target = native_target(chain([1, 1], [name], False))
    found = evaluate(target, sets, loss_fn, torch.ones(1, 1), torch.ones(1, 1) * -2)
    wide = sets.double().requires_grad_()
    losses = (ACTIVATIONS[name](wide.clone()) + 2).square()[:, 0]
    expected = losses.float(), torch.autograd.grad(losses.sum(), wide)[0].float()
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
    weights = torch.arange(1, len(sets) + 1)[:, None]
    torch.testing.assert_close(found[1] / weights, expected[1], rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_and_infinity_spread_as_in_torch(name, criterion, bad):
    module, (function, make_y) = chain([2, 6, 5], [name, "none"]), CRITERIA[criterion]
    sets = torch.randn(3, hl.Layout(module).size)
    sets[1, 0] = bad
    batch = torch.rand(20, 2) + 0.1, make_y((20, 5))
    found, expected = native_and_reference(module, sets, hl.supervised(function), *batch)
    assert torch.equal(found[0].isfinite(), expected[0].isfinite())
    assert torch.equal(found[1].isfinite().all(1), expected[1].isfinite().all(1))
    agree(found[1][[0, 2]], expected[1][[0, 2]], 1e-5)


def test_sequential_with_reshapes_frozen_and_unused_parameters():
    net = nn.Sequential(nn.Flatten(), nn.Linear(6, 9), nn.Dropout(), nn.Tanh(), nn.Linear(9, 1))
    module = Lambda(lambda m, x: m.net(x).squeeze(-1), net=net, spare=nn.Linear(2, 2)).eval()
    net[1].requires_grad_(False)
    batch = torch.randn(20, 2, 3), torch.randn(20)
    found, expected = native_and_reference(
        module, torch.randn(3, 16), mse, *batch, select=["net.4", "spare"]
    )
    agree(list(found), expected, 1e-5)


def test_second_derivatives_and_dict_sets():
    module, batch = chain([3, 8, 2], ["tanh", "none"]), (torch.randn(20, 3), torch.randn(20, 2))
    sets, found = hl.stack([module, chain([3, 8, 2], ["tanh", "none"])]), []
    for target in both(module):
        losses = target.loss(sets, mse, *batch)
        plain = torch.autograd.grad(losses.sum(), list(sets.values()), retain_graph=True)
        first = torch.autograd.grad(losses.sum(), list(sets.values()), create_graph=True)
        found.append([*plain, *torch.autograd.grad(first[0].square().sum(), list(sets.values()))])
    agree(*found, 1e-5)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_second_derivatives_of_every_kind(name, criterion):
    module, (function, make_y) = chain([3, 8, 4], [name, "none"]), CRITERIA[criterion]
    batch, found = (torch.randn(20, 3), make_y((20, 4))), []
    sets = (0.5 * torch.randn(3, hl.Layout(module).size)).requires_grad_()
    for target in both(module):
        losses = target.loss(sets, hl.supervised(function), *batch)
        (first,) = torch.autograd.grad(losses.square().sum(), sets, create_graph=True)
        found.append([first, *torch.autograd.grad(first.square().sum(), sets)])
    agree(*found, 1e-4)


def penalised(model, x, y):
    return F.mse_loss(model(x), y) + model.layers[0].weight.square().sum()


def overwritten(model, x, y):
    output = model(x)
    output[0] = 0
    return output.add_(y).square().mean()


def encoded(model, x, y):
    return F.mse_loss(model(torch.sin(3 * x) + 1), y.tanh())


def twice(model, x, y):
    return (model(x) - model(-x)).square().mean()


@pytest.mark.parametrize(
    ("loss_fn", "last"),
    [(overwritten, "none"), *((fn, "relu in place") for fn in (penalised, encoded, twice))],
)
def test_code_around_the_layers(loss_fn, last):
    module, batch = chain([3, 8, 2], ["tanh", last]), (torch.randn(20, 3), torch.randn(20, 2))
    sets = torch.randn(3, hl.Layout(module).size)
    found, expected = native_and_reference(module, sets, loss_fn, *batch)
    agree(list(found), expected, 1e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_outputs_and_their_jacobian(count):
    module, x = chain([3, 8, 2], ["sine", "sigmoid"]), torch.randn(4, 5, 3)
    sets = torch.randn(count, hl.Layout(module).size, requires_grad=True)
    found = []
    for target in both(module):
        outputs = target(sets, x)
        pull = partial(torch.autograd.grad, outputs, sets, retain_graph=True)
        rows = torch.eye(outputs.numel())[:7].view(7, *outputs.shape)
        batched = [*pull(rows, is_grads_batched=True), *torch.vmap(pull)(rows)]
        found.append([outputs, *pull(torch.ones(()).expand_as(outputs)), *batched])
    agree(*found, 1e-5)


def test_outputs_may_be_changed_in_place():
    module, x, found = chain([3, 8, 2], ["tanh", "none"]), torch.randn(20, 3), []
    sets = torch.randn(3, hl.Layout(module).size, requires_grad=True)
    for target in both(module):
        outputs = target(sets, x).mul_(2)
        found.append(torch.autograd.grad(outputs.square().sum(), sets))
    agree(*found, 1e-5)


@pytest.mark.parametrize(
    "write", [torch.Tensor.zero_, lambda x: x.data.add_(1), lambda x: x.data.copy_(x.roll(1, 0))]
)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("is_loss", [False, True])
@pytest.mark.parametrize("samples", [20, 6000])
def test_data_that_changes_before_backward(samples, is_loss, create_graph, write):
    """The gradient is that of the data as it was, or backward raises."""
    target, x = native_target(chain([3, 8, 2], ["tanh", "none"])), torch.randn(samples, 3)
    sets = torch.randn(3, target.layout.size, requires_grad=True)
    total = (target.loss if is_loss else target.map)(
        sets, lambda model: model(x).sin().mean()
    ).sum()
    backward = partial(
        torch.autograd.grad, total, sets, create_graph=create_graph, retain_graph=True
    )
    expected = backward()
    write(x)
    if samples == 20 or (is_loss and not create_graph):
        agree(backward(), expected, 0)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            backward()


def test_per_set_data_whose_reshape_is_a_copy():
    module = Lambda(lambda m, x: m.fc(x.flatten(1) / 255), fc=nn.Linear(48, 4))
    x = (255 * torch.rand(5, 30, 4, 4, 3)).permute(0, 1, 4, 2, 3)
    tokens = torch.randint(4, (5, 3, 11), dtype=torch.int32)[..., 1:]

    def loss_fn(model, x, tokens):
        return F.cross_entropy(model(x), tokens.reshape(-1).long())

    found, expected = native_and_reference(
        module, torch.randn(5, 196), loss_fn, hl.PerSet(x), hl.PerSet(tokens)
    )
    agree(list(found), expected, 1e-5)


def test_a_class_out_of_range_raises_torchs_error():
    classes = torch.zeros(3, 20, dtype=torch.long)
    classes[2, 5] = 2
    with pytest.raises(IndexError, match="out of bounds"):
        hl.Target(nn.Linear(1, 2)).loss(
            torch.ones(3, 4), hl.supervised(F.cross_entropy), torch.ones(20, 1), hl.PerSet(classes)
        )


def test_the_result_does_not_depend_on_threads_and_denormals_survive():
    module, batch = chain([3, 40, 2], ["gelu", "none"]), (torch.randn(99, 3), torch.randn(99, 2))
    sets, found = torch.randn(7, hl.Layout(module).size), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found.append(evaluate(native_target(module), sets, mse, *batch))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert torch.tensor(1e-39) * 0.5 > 0
