"""The engine's own layouts, and its rules, cannot be observed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import hyperloss as hl
from tests.helpers import (
    Lambda,
    call,
    check_against_copies,
    close,
    copies_of,
    general_target,
    random_sets,
)


def attend(layer, x):
    h = layer(x).unflatten(-1, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(h, h, h)


def channels_last(module):
    return module.to(memory_format=torch.channels_last)


# Each is a layer, the shape of its input, and how it is called.
SOURCES = {
    "linear": (lambda: nn.Linear(3, 4), (5, 3), call),
    "sequence": (lambda: nn.Linear(3, 4), (2, 5, 3), call),
    "conv": (lambda: nn.Conv2d(3, 4, 3), (2, 3, 5, 6), call),
    "channels last": (lambda: channels_last(nn.Conv2d(3, 4, 3)), (2, 3, 5, 6), call),
    "pool": (lambda: nn.Conv2d(3, 4, 1), (2, 3, 4, 6), lambda m, x: F.max_pool2d(m(x), 2)),
    "norm": (lambda: nn.LayerNorm(4), (4, 5), lambda m, x: m(x.t())),
    "lstm": (lambda: nn.LSTM(3, 4, batch_first=True), (2, 5, 3), lambda m, x: m(x)[0]),
    "attention": (lambda: nn.Linear(3, 4), (2, 5, 3), attend),
}
RESHAPES = {
    "flatten": lambda h: h.flatten(),
    "contiguous": lambda h: h.contiguous(),
    "transposed": lambda h: h.transpose(0, -1).contiguous(),
    "rows": lambda h: h.movedim(1, -1).reshape(-1, h.shape[1]),
    "merged": lambda h: h.transpose(0, 1).flatten(0, 1),
}


@pytest.mark.parametrize("reshape", RESHAPES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_copy_is_a_copy_and_a_view_is_a_view(target_of, source, reshape):
    make, shape, run = SOURCES[source]

    def fn(model, x):
        h = run(model, x) + 1
        other = RESHAPES[reshape](h)
        other += 10
        return h.sum() + other.sin().sum()

    check_against_copies(target_of(make()), fn, torch.randn(shape))


@pytest.mark.parametrize("source", SOURCES)
def test_strides_read_the_same(target_of, source):
    make, shape, run = SOURCES[source]

    def fn(model, x):
        h = run(model, x)
        return h.stride(), h.is_contiguous(), next(model.parameters()).stride()

    module, x = make(), torch.randn(shape)
    assert target_of(module).map(random_sets(module), fn, x) == fn(module, x)


def test_sets_take_the_strides_of_the_parameter(target_of):
    module, weights = nn.Linear(3, 4, bias=False), torch.randn(5, 3, 4).mT
    found = target_of(module).map({"weight": weights}, lambda m: m.weight.view(-1))
    close(found, weights.flatten(1))


def test_exact_strides_are_used_only_where_the_code_depends_on_them():
    module, x = nn.Linear(3, 4), torch.randn(5, 3)
    target, sets = general_target(module), random_sets(module)
    assert "strides:" not in target.explain(sets, lambda m, x: m(x).flatten().relu(), x)
    assert "strides:" not in target.explain(sets, lambda m, x: m(x).reshape(5, 2, 2).relu_(), x)
    assert "strides:" in target.explain(sets, lambda m, x: m(x).t().flatten().relu_(), x)


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_a_mask_of_a_tensor_subclass(target_of, bias):
    def fn(model, x):
        h = model(x)
        return F.scaled_dot_product_attention(h[:, :, -3:], h, h, attn_mask=mask)

    mask = bias(3, 5)
    check_against_copies(target_of(nn.Linear(4, 4)), fn, torch.randn(1, 2, 5, 4))


class Centred(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (F.linear, F.layer_norm):
            plain = args[0].as_subclass(torch.Tensor)
            return func(plain - plain.mean(0), *args[1:], **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("layer", [lambda: nn.Linear(3, 2), lambda: nn.LayerNorm(3)])
def test_a_subclass_sees_the_call_before_any_rule(target_of, layer):
    module, x = layer(), torch.randn(3, 4, 3).as_subclass(Centred)
    target, sets = target_of(module), random_sets(module)
    check_against_copies(target, call, x[0])
    expected = torch.stack([twin(x[k]) for k, twin in enumerate(copies_of(module, sets))])
    close(target(sets, hl.PerSet(x)).as_subclass(torch.Tensor), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("padding", [[0, 0, 1, 1], [0, 1, 0, 1]])
def test_an_encoder_gives_what_its_fast_path_does(target_of, context, frozen, padding):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    module = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval().requires_grad_(not frozen)
    x, mask = torch.randn(2, 4, 8), torch.tensor([[0] * 4, padding]).bool()
    sets = {name: rows.detach() for name, rows in random_sets(module).items()}
    with context():
        copies = copies_of(module, sets)
        expected = torch.stack([twin(x, src_key_padding_mask=mask) for twin in copies])
        close(target_of(module)(sets, x, src_key_padding_mask=mask), expected)


def test_new_tensors_take_values_that_differ_between_sets():
    def forward(m, x):
        h = m.layer(x)
        rows, padded, total = torch.zeros(3, 2), x.clone(), torch.zeros_like(x[:, :2])
        for i in range(3):
            rows[i] = h[i] * i
        padded[:, :2] += h
        total.index_add_(0, torch.tensor([0, 0, 1, 2]), h)
        return rows.sum() + padded.sin().sum() + total.cos().sum()

    module = Lambda(forward, layer=nn.Linear(3, 2))
    check_against_copies(hl.Target(module, backend="vmap"), call, torch.randn(4, 3))


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_a_fixed_step_solver_batches(method):
    from torchdiffeq import odeint

    module = Lambda(lambda m, t, y: m.layer(y).tanh(), layer=nn.Linear(2, 2))
    start, times = torch.randn(4, 2), torch.linspace(0, 1, 4)
    target = hl.Target(module, backend="vmap")
    check_against_copies(target, lambda m: odeint(m, start, times, method=method))


def test_an_offset_counts_from_the_start_of_the_parameter(target_of):
    def window(model):
        return model.weight.as_strided((2, 2), (1, 2), 4) * model.bias.as_strided((2,), (1,), 1)

    module = nn.Linear(3, 3)
    target, sets = target_of(module), random_sets(module)
    expected = torch.stack([window(twin) for twin in copies_of(module, sets)])
    close(target.map(target.layout.flatten(sets), window), expected)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
def test_attention_has_the_strides_of_its_fast_path(target_of, context, heads):
    def write(model, x):
        h = model(x, x, value=x)[0]
        h.reshape(-1).mul_(2)
        return h

    module, x = nn.MultiheadAttention(4, heads, batch_first=True).eval(), torch.randn(2, 3, 4)
    sets = random_sets(module)
    with context():
        expected = torch.stack([write(twin, x) for twin in copies_of(module, sets)])
        close(target_of(module).map(sets, write, x), expected)
