import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hyperloss._engine.fused import route
from hyperloss._engine.native import build, product
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from tests.conformance.case import agree
from tests.helpers import Lambda, mse

BUILDS = sys.platform == "linux" and shutil.which("g++")
pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not BUILDS, reason="needs Linux and g++")]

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
def small_jobs_in_float32(float64, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(route, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(route, "_FEWEST_SAMPLES", 1)
    yield
    torch.set_num_threads(1)


def chain(widths, activations, bias=True):
    def forward(model, h):
        for layer, name in zip(model.layers, activations, strict=True):
            h = ACTIVATIONS[name](layer(h))
        return h

    pairs = pairwise(widths)
    return Lambda(forward, layers=nn.ModuleList(nn.Linear(a, b, bias) for a, b in pairs))


def evaluate(target, sets, loss_fn, *batch):
    sets = sets.detach().requires_grad_()
    losses = target.loss(sets, loss_fn, *batch)
    weights = torch.arange(1, len(sets) + 1, dtype=sets.dtype)
    return losses.detach(), torch.autograd.grad(losses @ weights, sets)[0]


def fused_and_reference(module, sets, loss_fn, *batch, select=None):
    """From the kernel, and from a float64 loop."""

    def wide(value):
        if isinstance(value, hl.PerSet):
            return hl.PerSet(wide(value.value))
        return value.double() if value.is_floating_point() else value

    target = hl.Target(module, select)
    assert "runs:     in the fused" in target.explain(sets.requires_grad_(), loss_fn, *batch)
    found = evaluate(target, sets, loss_fn, *batch)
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
    samples=st.sampled_from([1, 15, 32, 64, 65, 150]),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_against_the_general_path(widths, activations, criterion, reduction, samples, flags):
    assume(criterion != "other" or len(widths) > 2)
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
    for found, expected in zip(*fused_and_reference(module, sets, loss_fn, *batch), strict=True):
        agree(found, expected, 2e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    sizes = torch.cat([torch.logspace(-20, 3.5, 300), torch.linspace(0, 12, 300)])
    sets = torch.cat([sizes, -sizes])[:, None].mul(2**10).round().div(2**10)
    sets = torch.cat([sets, sizes[:250, None]])
    loss_fn = hl.supervised(partial(F.mse_loss, reduction="sum"))
    found, expected = fused_and_reference(
        chain([1, 1], [name], False), sets, loss_fn, torch.ones(1, 1), torch.ones(1, 1) * -2
    )
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
    weights = torch.arange(1, len(sets) + 1)[:, None]
    torch.testing.assert_close(found[1] / weights, expected[1] / weights, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_and_infinity_spread_as_in_torch(name, criterion, bad):
    module, (function, make_y) = chain([2, 6, 5], [name, "none"]), CRITERIA[criterion]
    sets = torch.randn(3, hl.Layout(module).size)
    sets[1, 0] = bad
    batch = torch.rand(20, 2) + 0.1, make_y((20, 5))
    found, expected = fused_and_reference(module, sets, hl.supervised(function), *batch)
    assert torch.equal(found[0].isfinite(), expected[0].isfinite())
    assert torch.equal(found[1].isfinite().all(1), expected[1].isfinite().all(1))
    agree(found[1][[0, 2]], expected[1][[0, 2]], 1e-5)


def test_sequential_with_reshapes_frozen_and_unused_parameters():
    net = nn.Sequential(nn.Flatten(), nn.Linear(6, 9), nn.Dropout(), nn.Tanh(), nn.Linear(9, 1))
    module = Lambda(lambda m, x: m.net(x).squeeze(-1), net=net, spare=nn.Linear(2, 2)).eval()
    net[1].requires_grad_(False)
    batch = torch.randn(20, 2, 3), torch.randn(20)
    found, expected = fused_and_reference(
        module, torch.randn(3, 16), mse, *batch, select=["net.4", "spare"]
    )
    agree(list(found), expected, 1e-5)


def test_second_derivatives_and_dict_sets():
    module, batch = chain([3, 8, 2], ["tanh", "none"]), (torch.randn(20, 3), torch.randn(20, 2))
    sets, found = hl.stack([module, chain([3, 8, 2], ["tanh", "none"])]), []
    for backend in ("auto", "loop"):
        losses = hl.Target(module, backend=backend).loss(sets, mse, *batch)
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
    for backend in ("auto", "loop"):
        losses = hl.Target(module, backend=backend).loss(sets, hl.supervised(function), *batch)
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
def test_code_before_and_after_the_chain(loss_fn, last):
    module, batch = chain([3, 8, 2], ["tanh", last]), (torch.randn(20, 3), torch.randn(20, 2))
    sets = torch.randn(3, hl.Layout(module).size)
    found, expected = fused_and_reference(module, sets, loss_fn, *batch)
    agree(list(found), expected, 1e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_outputs_and_their_jacobian(count):
    module, x = chain([3, 8, 2], ["sine", "sigmoid"]), torch.randn(4, 5, 3)
    sets = torch.randn(count, hl.Layout(module).size, requires_grad=True)
    assert "in the fused kernel" in hl.Target(module).explain(sets, x)
    found = []
    for backend in ("auto", "loop"):
        outputs = hl.Target(module, backend=backend)(sets, x)
        pull = partial(torch.autograd.grad, outputs, sets, retain_graph=True)
        rows = torch.eye(outputs.numel())[:7].view(7, *outputs.shape)
        batched = [*pull(rows, is_grads_batched=True), *torch.vmap(pull)(rows)]
        found.append([outputs, *pull(torch.ones(()).expand_as(outputs)), *batched])
    agree(*found, 1e-5)


def test_outputs_may_be_changed_in_place():
    module, x, found = chain([3, 8, 2], ["tanh", "none"]), torch.randn(20, 3), []
    sets = torch.randn(3, hl.Layout(module).size, requires_grad=True)
    for backend in ("auto", "loop"):
        outputs = hl.Target(module, backend=backend)(sets, x).mul_(2)
        found.append(torch.autograd.grad(outputs.square().sum(), sets))
    agree(*found, 1e-5)


def test_data_that_changes_before_backward_is_an_error():
    module, x = chain([3, 8, 2], ["tanh", "none"]), torch.randn(20, 3)
    outputs = hl.Target(module)(torch.randn(3, hl.Layout(module).size, requires_grad=True), x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()


@pytest.mark.parametrize("detour", [0, 200])
def test_a_hidden_layer_that_is_used_again(detour):
    """After a long detour the trace has ended, so only the run itself can find that out."""

    def forward(model, x):
        hidden = model.first(x).tanh()
        output = model.second(hidden).cos()
        for _ in range(detour):
            output = output + 0.01
        return output + hidden

    module = Lambda(forward, first=nn.Linear(3, 2), second=nn.Linear(2, 2))
    target, call = (
        hl.Target(module),
        (torch.randn(3, 14), mse, torch.randn(20, 3), torch.ones(20, 2)),
    )
    agree(evaluate(target, *call), evaluate(hl.Target(module, backend="loop"), *call), 1e-5)
    assert "values twice" in target.explain(call[0].requires_grad_(), *call[1:])


def test_outputs_that_pass_the_memory_limit_are_not_fused():
    module, batch = chain([3, 8, 2], ["tanh", "none"]), (torch.randn(20, 3), torch.randn(20, 2))
    target = hl.Target(module, memory_limit="100kB")
    assert "would not fit" in target.explain(torch.randn(500, 50), penalised, *batch)


@settings(max_examples=100)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 7, 16, 17, 48, 64, 83, 130])] * 3),
    layouts=st.tuples(*[st.sampled_from(["rows", "columns", "strided", "shared"])] * 2),
)
def test_the_batched_product(sizes, layouts):
    def matrices(height, width, layout):
        return {
            "rows": torch.randn(3, height, width),
            "columns": torch.randn(3, width, height).mT,
            "strided": torch.randn(3, height, width, 2)[..., 1],
            "shared": torch.randn(width).expand(3, height, width),
        }[layout]

    a, b = matrices(*sizes[:2], layouts[0]), matrices(*sizes[1:], layouts[1])
    agree(product.bmm(a, b), (a.double() @ b.double()).float(), 1e-6)


def test_a_change_that_the_plan_does_not_see():
    module = Lambda(
        lambda m, x: m.act(m.omega * m.fc(x)), fc=nn.Linear(2, 1), omega=1.0, act=torch.sin
    )
    target, sets, batch = (
        hl.Target(module),
        torch.randn(3, 3),
        (torch.randn(20, 2), torch.randn(20, 1)),
    )
    for module.omega, module.act in [(1.0, torch.sin), (2.5, torch.sin), (2.5, torch.cos)]:
        expected = evaluate(hl.Target(module, backend="loop"), sets, mse, *batch)
        agree(evaluate(target, sets, mse, *batch), expected, 1e-5)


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
        found.append(evaluate(hl.Target(module), sets, mse, *batch))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert torch.tensor(1e-39) * 0.5 > 0


class Surrogate(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda h: h.relu())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad)


def hooked(layer):
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("forward", "make", "reason"),
    [
        (lambda m, x: m.fc(x) + x, lambda: nn.Linear(2, 2), "call of add"),
        (lambda m, x: m.fc(m.fc(x)), lambda: nn.Linear(2, 2), "a tensor twice"),
        (lambda m, x: m.fc(x).tanh() * 2, lambda: nn.Linear(2, 2), "after its activation"),
        (lambda m, x: F.gelu(m.fc(x), approximate="tanh"), lambda: nn.Linear(2, 2), "call of gelu"),
        (lambda m, x: Surrogate.apply(m.fc(x)), lambda: nn.Linear(2, 2), "their own gradients"),
        (lambda m, x: m.fc(x), lambda: hooked(nn.Linear(2, 2)), "hooks"),
        (lambda m, x: m.fc(x), lambda: nn.Linear(2, 2).double(), "float32"),
        (
            lambda m, x: m.fc(x),
            lambda: nn.Sequential(nn.Linear(2, 2000), nn.Linear(2000, 2)),
            "wider",
        ),
    ],
)
def test_explain_says_why_the_kernel_is_not_used(forward, make, reason):
    module = Lambda(forward, fc=make())
    x = torch.randn(20, 2, dtype=next(module.parameters()).dtype)
    text = hl.Target(module).explain(hl.stack([module] * 2), mse, x, -x)
    assert "kernel:   not used" in text
    assert reason in text


SCRIPT = """
import torch, hyperloss as hl
target, loss_fn = hl.Target(torch.nn.Linear(8, 1)), hl.supervised(torch.nn.functional.mse_loss)
call = torch.ones(2048, 9), loss_fn, torch.ones(64, 8), torch.zeros(64, 1)
assert (target.loss(*call) == 81).all()
print(target.explain(*call))
"""


def start(tmp_path, **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)} | variables
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True
    )


def test_processes_that_start_together_leave_one_library(tmp_path):
    for process in [start(tmp_path) for _ in range(3)]:
        assert "in the fused kernel" in process.communicate()[0]
    assert [path.suffix for path in (tmp_path / "hyperloss").iterdir()] == [".so"]


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CXX": "no-such-compiler"}, "there is no C++ compiler"),
        ({"CXX": "false"}, "could not build"),
        ({"HYPERLOSS_FUSED": "0"}, "HYPERLOSS_FUSED is 0"),
        ({"XDG_CACHE_HOME": os.devnull}, "could not be built or loaded"),
    ],
)
def test_without_the_kernel_the_general_path_runs(variables, reason, tmp_path, monkeypatch, capsys):
    for name, value in ({"XDG_CACHE_HOME": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    exec(SCRIPT, {})
    assert reason in capsys.readouterr().out
