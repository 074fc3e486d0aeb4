"""Derivatives that torch's own kernels get silently wrong, against finite differences."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import hyperloss as hl
from hyperloss._torch.normalization import saved_by, takes_statistics
from tests.helpers import Lambda, needs_native, needs_script

pytestmark = pytest.mark.cpu_only

# Each takes a `[3, 4, 2, 2]` image.
NORMS = {
    "layer": lambda: nn.LayerNorm([2, 2]),
    "layer without weights": lambda: nn.LayerNorm(2, 0.1, elementwise_affine=False),
    "batch": lambda: nn.BatchNorm2d(4),
    "batch of sequences": lambda: nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(4)),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "root mean square": lambda: nn.RMSNorm([2, 2]),
    "weight": lambda: weight_norm(nn.Conv2d(4, 2, 1)),
    "native layer": lambda: Lambda(
        lambda m, x: torch.native_layer_norm(x, [2, 2], m.w.view(2, 2), None, 1e-5)[0],
        w=nn.Parameter(torch.ones(4)),
    ),
    "native batch": lambda: Lambda(
        lambda m, x: torch.native_batch_norm(x, m.w, None, None, None, True, 0.1, 1e-5)[0],
        w=nn.Parameter(torch.ones(4)),
    ),
    "native group": lambda: Lambda(
        lambda m, x: torch.native_group_norm(x.contiguous(), m.w, None, 3, 4, 4, 2, 1e-5)[0],
        w=nn.Parameter(torch.ones(4)),
    ),
    "as exported": lambda: Lambda(
        lambda m, x: torch.ops.aten.layer_norm.default(x, [2, 2], m.w.view(2, 2)),
        w=nn.Parameter(torch.ones(4)),
    ),
}


def network(name):
    return nn.Sequential(nn.Conv2d(2, 4, 1), NORMS[name](), nn.Tanh())


def loss(model, x):
    return (model(x) - 0.3).square().mean()


def slope(value, t):
    return torch.autograd.grad(value, t, create_graph=True)[0]


def check_order(order, value_at, slope=slope):
    """The derivative of that order, against differences of the one before."""

    def derivative(order, at):
        t = torch.tensor(at, requires_grad=True)
        value = value_at(t)
        for _ in range(order):
            value = slope(value, t)
        return value.item()

    expected = (derivative(order - 1, 1e-6) - derivative(order - 1, -1e-6)) / 2e-6
    assert derivative(order, 0.0) == pytest.approx(expected, rel=1e-5)


def along_a_line(target, fn=loss):
    """The sum of two sets' losses, as the sets and their input move."""
    (sets, direction), (x, shift) = (
        torch.randn(2, 2, target.layout.size),
        torch.randn(2, 3, 2, 2, 2),
    )
    return lambda t: target.loss(sets + t * direction, fn, x + t * shift).sum()


@pytest.mark.parametrize("backend", ["vmap", "loop"])
@pytest.mark.parametrize("name", NORMS)
def test_third_derivative_on_the_general_path(name, backend):
    check_order(3, along_a_line(hl.Target(network(name), backend=backend)))


@pytest.mark.parametrize(
    ("backend", "runs"), [pytest.param("auto", "native", marks=needs_native), ("replay", "replay")]
)
@pytest.mark.parametrize(
    "name",
    ["layer", *(pytest.param(name, marks=pytest.mark.slow) for name in list(NORMS)[1:8])],
)
def test_third_derivative_of_a_recording(name, backend, runs):
    target = hl.Target(network(name), backend=backend)
    check_order(3, along_a_line(target))
    sets, x = torch.randn(2, target.layout.size), torch.randn(3, 2, 2, 2)
    assert f"runs:     {runs}" in target.explain(sets, loss, x)


@pytest.mark.parametrize("backend", ["auto", "vmap", "loop"])
@pytest.mark.parametrize("name", ["layer", "batch"])
@pytest.mark.parametrize("select", ["0", "2"])
def test_a_norm_that_all_sets_share(select, name, backend):
    """It comes after the selected layer, or before it."""
    module = nn.Sequential(*network(name)[:2], nn.Conv2d(4, 1, 1))
    check_order(3, along_a_line(hl.Target(module, select, backend=backend)))


@pytest.mark.parametrize("backend", ["vmap", "loop"])
@pytest.mark.parametrize("name", ["layer", "batch", "instance"])
def test_fourth_derivative_and_batched_gradients(name, backend):
    def batched(value, t):
        weights = torch.tensor([0.25, 0.75])
        return torch.autograd.grad(value, t, weights, None, True, is_grads_batched=True)[0].sum()

    value_at = along_a_line(hl.Target(network(name), backend=backend))
    check_order(4, value_at)
    check_order(3, value_at, batched)


def test_second_derivative_of_a_loss_that_takes_the_first():
    def penalty(model, x):
        return slope(model(x).sum(), x).square().sum()

    check_order(2, along_a_line(hl.Target(network("layer"), backend="loop"), penalty))


@pytest.mark.parametrize("backend", ["vmap", "loop"])
def test_third_derivative_inside_a_checkpoint(backend):
    value_at = along_a_line(hl.Target(network("layer"), backend=backend))
    check_order(3, partial(checkpoint, value_at, use_reentrant=False))


@needs_script
@pytest.mark.parametrize("name", ["layer", "instance"])
def test_third_derivative_through_torchscript(name):
    module = nn.Sequential(torch.jit.script(network(name)))
    check_order(3, along_a_line(hl.Target(module, backend="loop")))


@pytest.mark.parametrize("backend", ["vmap", "loop"])
def test_first_and_second_derivatives_keep_torchs_kernels(backend):
    t = torch.tensor(0.0, requires_grad=True)
    value = along_a_line(hl.Target(network("layer"), backend=backend))(t)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(slope(value, t), t)
    names = {event.name for event in profile.events()}
    assert {"aten::native_layer_norm_backward", "NativeLayerNormBackwardBackward0"} <= names
    assert "aten::rsqrt" not in names


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_third_derivative_under_autocast(name):
    torch.set_default_dtype(torch.float32)
    value_at, found = along_a_line(hl.Target(network(name), backend="loop")), []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.float16, enabled):
            value = value_at(t := torch.tensor(0.0, requires_grad=True))
        found.append(slope(slope(slope(value, t), t), t).item())
    assert found[1] == pytest.approx(found[0], rel=0.05)


@pytest.mark.parametrize("kernel", ["NativeLayer", "NativeBatch", "CudnnBatch", "MiopenBatch"])
def test_torchs_nodes_save_what_the_correction_reads(kernel):
    """A class stands for each node, since some of these kernels need a GPU."""
    for suffix in ("NormBackward0", "NormBackwardBackward0"):
        names = dir(getattr(torch._C._functions, kernel + suffix))
        node = type("Node", (), {name: [1] for name in names if name.startswith("_saved")})()
        node.name = partial(str, kernel + suffix)
        saved, is_second = saved_by(node), "BackwardBackward" in suffix
        assert all([saved.input, saved.weight, saved.invstd])
        assert bool(saved.rank) == ("Layer" in kernel)
        assert bool(saved.grad_output) == is_second
        assert bool(takes_statistics(node)) != is_second


def test_the_correction_keeps_no_activation_after_backward():
    module, inputs = network("layer"), []
    module[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    target = hl.Target(module, backend="loop")
    outputs = target(
        torch.randn(2, target.layout.size, requires_grad=True), torch.randn(3, 2, 2, 2)
    )
    gc.collect()
    assert inputs[-1]() is not None
    outputs.sum().backward()
    assert all(seen() is None for seen in inputs)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")
@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_second_derivative_of_cross_entropy_in_chunks():
    options, classes = nn.LinearCrossEntropyOptions(allow_retain_graph=True), torch.arange(3)

    def chunked(model, x):
        given = x.flatten(1), model.weight, classes
        return F.linear_cross_entropy(*given, linear_bias=model.bias, options=options)

    check_order(2, along_a_line(hl.Target(nn.Linear(8, 4)), chunked))
