"""Float32 takes other kernels than float64, and autocast other paths again."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.conformance.case import Trial, agree, curvature, gradient
from tests.conformance.catalogue import CASES
from tests.helpers import make_target, mlp, mse

FAMILIES = (
    "Linear layers and containers",
    "Activations",
    "Convolutions",
    "Normalisation",
    "Recurrent layers",
    "Attention and Transformers",
    "Embeddings",
    "Random compositions",
)
RUNS_BFLOAT16_LSTM = torch.ops.mkldnn._is_mkldnn_bf16_supported()
cases = pytest.mark.parametrize("case", [c for c in CASES if c.family in FAMILIES], ids=str)


@pytest.fixture(autouse=True)
def float32(float64):
    torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@cases
def test_float32(case):
    trial = Trial(case)
    leaves = trial.leaves()
    total = make_target("tiled", trial.module).loss(leaves, trial.loss, *trial.args).sum()
    agree(gradient(total, leaves), trial.expected_gradients, 2e-3)
    found = []
    for way in ("vmap", "loop"):
        total = make_target(way, trial.module).loss(leaves, trial.loss, *trial.args).sum()
        found.append(curvature(total, leaves, trial.direction))
    agree(*found, 2e-2)


def working_lstm(module):
    """On some processors, oneDNN's LSTM fails under autocast. torch has one of its own."""
    if RUNS_BFLOAT16_LSTM or not any(isinstance(m, nn.LSTM) for m in module.modules()):
        return nullcontext()
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


# Tiles alone would not do: joining their results can promote a wrong dtype to the right one.
@pytest.mark.parametrize("way", ["auto", pytest.param("tiled", marks=pytest.mark.slow)])
@cases
def test_autocast_gives_the_dtypes_of_a_copy(case, way):
    trial = Trial(case)
    leaves = trial.leaves()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False), working_lstm(trial.module):
        found = make_target(way, trial.module).map(leaves, trial.outputs, *trial.args)
        expected, _ = trial.expected_values
    assert [output.dtype for output in found] == [output.dtype for output in expected]
    if case.family != "Random compositions":  # Those amplify bfloat16's rounding too much.
        agree(found, expected, 0.1)
    gradients = gradient(sum(output.float().sum() for output in found), leaves)
    assert all(value.isfinite().all() for value in gradients.values())


@pytest.mark.filterwarnings("ignore:Exact unrolling keeps")
def test_autocast_from_a_hypernetwork_through_inner_gradients(target_of):
    module, x, y = mlp(nn.LayerNorm(4)), torch.randn(8, 3), torch.randn(8, 2)
    target = target_of(module)
    first, z = nn.Linear(2, target.layout.size), torch.randn(5, 2)

    def gradient_with(enabled):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            sets = hl.unroll(target, first(z), mse, [(x, y)], hl.optim.SGD(0.01))
            losses = target.loss(sets, mse, x, y) + target.loss(first(z), mse, x, y)
        return torch.autograd.grad(losses.mean(), first.weight)[0]

    agree(gradient_with(True), gradient_with(False), 0.05)


def test_layer_norm_under_autocast_and_an_inner_grad():
    module, x = mlp(nn.LayerNorm(4)), torch.randn(8, 3)
    target, sets = hl.Target(module, backend="vmap"), hl.stack([module] * 2)

    def slope(model):
        return torch.func.grad(lambda x: model(x).float().sum())(x)

    with torch.autocast("cpu", torch.bfloat16):
        found = target.map(sets, slope)
    agree(found, target.map(sets, slope), 0.05)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda n: nn.GroupNorm(2, n)])
def test_norms_keep_their_digits_far_from_zero(norm):
    module, x = nn.Sequential(nn.Conv2d(3, 8, 1), norm(8)), torch.randn(16, 3, 64, 64)
    nn.init.constant_(module[0].bias, 50)
    found = hl.Target(module, backend="vmap")(hl.stack([module] * 2), x)
    agree(found[1].double(), module.double()(x.double()).detach(), 5e-5)
