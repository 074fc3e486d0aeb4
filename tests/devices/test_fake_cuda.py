"""Where results lie, and which dtypes CUDA's autocast gives them, against a plain copy."""

import copy
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.conformance.case import K, Trial, flat_tensors
from tests.devices.cases import batched_cases
from tests.devices.fake_cuda import Generator, fake_cuda, register_device_guard
from tests.helpers import Lambda

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(not shutil.which("g++"), reason="fake CUDA tensors need a compiler"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="run with --device cuda instead"),
]


@pytest.fixture(autouse=True, scope="module")
def device_guard(tmp_path_factory):
    register_device_guard(tmp_path_factory.mktemp("guard"))


@pytest.fixture(autouse=True)
def float32(float64):
    torch.set_default_dtype(torch.float32)


def kinds(outputs, axes=0):
    return [(t.device.type, t.dtype, t.shape[axes:]) for t in flat_tensors(outputs)]


def on_cuda(value, dtype):
    if isinstance(value, hl.PerSet):
        return hl.PerSet(on_cuda(value.value, dtype))
    if not isinstance(value, torch.Tensor):
        return value
    dtype = dtype if value.is_floating_point() else value.dtype
    return torch.empty(value.shape, dtype=dtype, device="cuda")


def held(module):
    """Its parameters, buffers and tensor attributes."""
    attributes = [value for layer in module.modules() for value in vars(layer).values()]
    return [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, attributes)]


def moved(tensor, dtype):
    fake = on_cuda(tensor, dtype)
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def compare(module, fn, args, dtype):
    with fake_cuda(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = copy.deepcopy(module, {id(t): moved(t, dtype) for t in held(module)})
        args = [on_cuda(arg, dtype) for arg in args]
        with torch.autocast("cuda", cache_enabled=False):
            own = [arg.value[0] if isinstance(arg, hl.PerSet) else arg for arg in args]
            expected = kinds(fn(module, *own))
        sets = {name: p.new_empty(K, *p.shape) for name, p in module.named_parameters()}
        with torch.autocast("cuda", cache_enabled=False):
            found = hl.Target(module, backend="vmap").map(sets, fn, *args)
    assert kinds(found, 1) == expected
    assert set(Generator.devices) <= {device for device, *_ in expected}


NEED_REAL_TENSORS = r"""
    # They read values, or their shapes depend on values.
    BatchNorm1d-None | TransformerEncoder-per-set-mask.* | GaussianNLLLoss | .*-packed
    | (Normal|Uniform|Categorical|Bernoulli)\.r?sample | AdaptiveLogSoftmaxWithLoss.*
    | composition-(4|10|11)
    # torch has no fake kernel for them, or asks for the real device.
    | GRU.* | LSTM-True-False | LSTMCell-False | LSTM-False-2 | TransformerEncoder-padded-eval
    | CTCLoss | scripted-child | laplacian | grad-GroupNorm | composition-(2|3|5|8|12|15)(-eval)?
    # They make or hold tensors on the CPU.
    | MultiheadAttention-(shared|per-set)-(True|False).* | aliases | accumulators | index_add_
    | MultivariateNormal | randn | randint | log_prob | sdpa-(causal|grouped|empty-row|learned-bias)
    # CUDA's autocast refuses it.
    | BCELoss
    # It fills a new tensor, which the engine follows for real tensors only.
    | assignment
"""
if torch.version.cuda:  # With cuDNN, torch asks the driver.
    NEED_REAL_TENSORS += "| (RNN|LSTM)(-.*)? | composition-(7|9-eval)"


# In float16 every operand is narrow, as it would be after a linear layer.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", list(batched_cases(NEED_REAL_TENSORS, quick_every=60)))
def test_catalogue(case, dtype):
    trial = Trial(case)
    compare(trial.module, case.call, trial.args, dtype)


WIDENED = {
    "softmax": lambda h, w: h.softmax(-1),
    "log_softmax": lambda h, w: F.log_softmax(h, -1),
    "rms_norm": lambda h, w: F.rms_norm(h, [4]),
    "group_norm": lambda h, w: F.group_norm(h, 2),
    "layer_norm": lambda h, w: F.layer_norm(h, [4]),
    "cdist": lambda h, w: torch.cdist(h, h),
    "dot": lambda h, w: torch.dot(h[0], w[0]),
    "tensordot": lambda h, w: torch.tensordot(h, w, 1),
    "bilinear": lambda h, w: F.bilinear(h, w[:3], w.expand(2, 4, 4)),
    "addmm": lambda h, w: torch.addmm(w[0], h, w),
    "sum": lambda h, w: h.sum(),
    "exp": lambda h, w: h.exp(),
    "mse_loss": lambda h, w: F.mse_loss(h, h.flip(0)),
    "kl_div": lambda h, w: F.kl_div(h, h, reduction="sum"),
    "cross_entropy": lambda h, w: F.cross_entropy(h, h.argmax(1)),
}


@pytest.mark.parametrize("name", WIDENED)
def test_autocast_after_a_linear_layer(name):
    module = Lambda(lambda m, x: WIDENED[name](m.fc(x), m.fc.weight), fc=nn.Linear(4, 4))
    compare(module, lambda model, x: model(x), [torch.ones(3, 4)], torch.float32)
