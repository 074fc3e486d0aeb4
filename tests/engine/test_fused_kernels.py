"""torch's fused attention and LSTM on the general path, against separate copies."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss import _torch
from hyperloss._engine.devices import memory, policy
from hyperloss._engine.vmap.rules import attention, recurrent
from tests.helpers import (
    Lambda,
    close,
    copies_of,
    general_target,
    gradients_of,
    random_sets,
)

pytestmark = pytest.mark.cpu_only
BACKENDS = ["vmap", "loop"]


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


def attend(m, x, varied, mask, **options):
    q, k, v = (x * m.gain[i] if name in varied else x + i for i, name in enumerate("qkv"))
    k, v = (t[..., :2, :, :] for t in (k, v)) if options.get("enable_gqa") else (k, v)
    mask = mask * m.gain[3] if "m" in varied else mask
    return F.scaled_dot_product_attention(q, k, v, mask, **options).mul_(m.gain[0].clone())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "varied", "mask", "options"),
    [
        ((2, 4, 5, 8), "qkv", None, {"is_causal": True}),
        ((2, 4, 5, 8), "k", (2, 1, 1, 5), {"scale": 0.3}),
        ((2, 4, 5, 8), "qv", (5, 5), {"enable_gqa": True}),
        ((2, 4, 5, 8), "m", (4, 5, 5), {}),
        ((1, 4, 5, 8), "", None, {}),
        ((4, 5, 8), "qk", (4, 5, 5), {}),
        ((5, 8), "v", None, {}),
    ],
)
def test_attention(backend, shape, varied, mask, options, monkeypatch):
    module, x = Lambda(attend, gain=nn.Parameter(torch.randn(4))), torch.randn(shape)
    monkeypatch.setattr(attention, "_SHORT", 0)
    mask = mask and (torch.randn(mask) if "m" in varied else torch.rand(mask) < 0.5)
    sets, written_out = random_sets(module), counted(monkeypatch, attention, "_written_out")
    output = hl.Target(module, backend=backend)(sets, x, varied, mask, **options)
    first = torch.autograd.grad(output.sin().sum(), sets["gain"], retain_graph=True)[0]
    assert not written_out
    (again,) = torch.autograd.grad(output.sin().sum(), sets["gain"], create_graph=True)
    second = torch.autograd.grad(again.square().sum(), sets["gain"])[0]
    for k, twin in enumerate(copies_of(module, sets)):
        with sdpa_kernel(SDPBackend.MATH):
            expected = twin(x, varied, mask, **options)
        (gradient,) = torch.autograd.grad(expected.sin().sum(), twin.gain, create_graph=True)
        (curvature,) = torch.autograd.grad(gradient.square().sum(), twin.gain)
        close([output[k], first[k], again[k], second[k]], [expected, gradient, gradient, curvature])


@pytest.mark.parametrize("mask", [None, (5, 5), (3, 1, 1, 5)])
def test_attention_in_parts(mask, monkeypatch):
    monkeypatch.setattr(attention, "_SHORT", 0)
    monkeypatch.setattr(policy, "most_in_attention_batch", lambda device: 4)
    module, x = Lambda(attend, gain=nn.Parameter(torch.randn(4))), torch.randn(3, 2, 5, 8)
    target, mask = hl.Target(module, backend="vmap"), mask and torch.randn(mask)
    sets = random_sets(module)
    output, copies = target(sets, x, "qv", mask), copies_of(module, sets)
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.stack([twin(x, "qv", mask) for twin in copies])
    (output.sin().sum() + expected.sin().sum()).backward()
    close([output, sets["gain"].grad], [expected, gradients_of(copies, sets)["gain"]])
    assert fused_batches(lambda: target(sets, x, "qv", mask))[-3:] == [4, 4, 1]


def test_attention_stays_within_the_grid_of_cuda(as_accelerator):
    module, x = Lambda(attend, gain=nn.Parameter(torch.randn(4))), torch.randn(256, 1, 5, 1)
    sets = random_sets(module, 257)
    assert fused_batches(lambda: hl.Target(module)(sets, x, "q", None))[-2:] == [65_535, 257]


def fused_batches(run):
    sizes = []

    class Sizes(_torch.OperatorMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            sizes.extend([len(args[0])] if "scaled_dot_product" in op.__name__ else [])
            return op(*args, **(kwargs or {}))

    with Sizes():
        run()
    return sizes


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("grad", [False, True])
def test_attention_takes_the_memory_of_the_module(count, grad):
    module = nn.TransformerEncoderLayer(16, 8, 16, 0.0, batch_first=True)
    x, sets = torch.randn(1, 1024, 16), random_sets(module, count)

    def run(loss):
        with torch.set_grad_enabled(grad):
            return loss().sum().backward() if grad else loss()

    memory.reuse_between_tiles()  # Its one block is never touched, but would be counted.
    plain = peak_bytes(lambda: module(x).sum().backward())
    # A new Target, so that this counts its first call's trials too.
    ours = peak_bytes(lambda: run(lambda: hl.Target(module).loss(sets, lambda m: m(x).sum())))
    assert ours < 2 * count * plain


@pytest.mark.parametrize(
    ("cls", "select"), [(nn.LSTM, None), (nn.LSTM, "first"), (nn.GRU, "first"), (nn.RNN, "last")]
)
@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent_layers(cls, select, batch_first, monkeypatch):
    def forward(m, x):
        output, state = m.rnn(m.first(x))
        return m.last(output).sum(1).sum(0) + sum(part.sum() for part in state)

    torch.set_default_dtype(torch.float32)
    rnn = cls(3, 4, 2, batch_first=batch_first, bidirectional=True)
    module = Lambda(forward, first=nn.Linear(2, 3), rnn=rnn, last=nn.Linear(8, 1))
    x, sets = torch.randn(40, 30, 2), random_sets(module, 3, select)
    scans = counted(monkeypatch, recurrent, "_scan")
    output = general_target(module, select)(sets, x)
    copies = copies_of(module, sets)
    expected = torch.stack([twin(x) for twin in copies])
    (output.sum() + expected.sum()).backward()
    found = {name: value.grad for name, value in sets.items()}
    close([output, found], [expected, gradients_of(copies, sets)], rtol=1e-4, atol=1e-3)
    assert not scans
