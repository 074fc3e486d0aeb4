"""Operators one by one, against torch on each set: values and gradients, at awkward values too."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, native_target, needs_native

pytestmark = needs_native

UNARY = "abs neg sign relu sqrt rsqrt exp expm1 log log1p tanh sigmoid erf erfc sin cos tan floor "
UNARY += "ceil trunc round asin acos atan sinh cosh asinh acosh atanh reciprocal square log2 log10"
ACTIVATIONS = "silu leaky_relu elu softplus hardtanh hardshrink softshrink logsigmoid mish"
POINTWISE = {name: getattr(torch, name) for name in UNARY.split()}
POINTWISE |= {name: getattr(F, name) for name in ACTIVATIONS.split()}
POINTWISE |= {f"power {p}": partial(torch.pow, exponent=p) for p in (0, 3, 0.5, -0.5, -2, 1.7)}
POINTWISE |= {"gelu": F.gelu, "gelu by tanh": partial(F.gelu, approximate="tanh")}

ROWS = torch.tensor([2, 0, 2, 4])
COLUMNS = torch.tensor([[1, 0, 6], [3, 3, 2], [0, 5, 5], [6, 1, 4], [2, 2, 2]])
CLASSES = torch.tensor([1, 6, 0, 3, 3])


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


# Of two [5, 7] tensors.
PAIRS = {
    "arithmetic": lambda a, b: [a.sub(b, alpha=3), 2 - a, a / b, a.addcdiv(a, b, value=2)],
    "lerp": lambda a, b: [a.lerp(b, 0.2), a.lerp(b, 0.9), a.lerp(b, b.sigmoid())],
    "remainder": lambda a, b: [a % 0.3, b % -0.7, (a.argmax(0) - 2) % 3 + 0.0],
    "NumPy's numbers": lambda a, b: [a * np.float32(0.5), b + np.int64(2)],
    "two operands": lambda a, b: [a.atan2(b), a.abs() ** b, a.fmod(b), a.maximum(b), a.minimum(b)],
    "clamp": lambda a, b: [a.clamp(-0.5, 0.5), a.clamp(max=b), a.clamp_min(0.1), a.clamp_max(0.2)],
    "logic": lambda a, b: [(a > b) & (a < 1), (a >= 0) | ~(b <= 0), (a != b) ^ (a > 0), a.isnan()],
    "integers": lambda a, b: [(a > 0).sum(0), (9 * a).long() * 2 - 1, (a * b).int().to(a)],
    "choice": lambda a, b: [a.where(b > 0, b), a.masked_fill(b > 0, -torch.inf).softmax(0)],
    "products": lambda a, b: [a @ b.T, a @ b[0], a[0] @ b[1], a.addmm(a @ b.T, b, beta=2, alpha=3)],
    "stacked products": lambda a, b: [a[:, :, None] @ b[:, None], torch.einsum("ij,kj->ki", a, b)],
    "repeated rows": lambda a, b: [a[:1].expand(5, 7) @ b.T, a @ b[:1].expand(3, 7).T],
    "sums": lambda a, b: [a.sum(), a.mean(0), a[:2].sum(0), b.expand(3, 5, 7).sum((0, 2))],
    "spread": lambda a, b: [a.var(1), a.std(), *torch.var_mean(b, 0, correction=0)],
    "norms": lambda a, b: [a.norm(), a.norm(1, 0), b.norm(torch.inf, 1), F.normalize(b, 3)],
    "extremes": lambda a, b: [a.amax(0), a.min(), *a.max(1), *b.min(0), b.argmax(), b.argmin(1)],
    "any and all": lambda a, b: [(a > 1).any(), (a > 1).any(0), (b > -1).all(1)],
    "softmax": lambda a, b: [a.softmax(1), a.log_softmax(0), (50 * b).logsumexp(1)],
    "views": lambda a, b: [a.T.reshape(5, 7), a[1:, ::3], a[-1], *b.split([3, 4], 1), *b.chunk(2)],
    "joins": lambda a, b: [torch.cat([a, b[:2]]), torch.stack([a, b], -1), F.pad(a, (1, -2))],
    "diagonals": lambda a, b: [
        a.diagonal(1),
        a.diagonal(-2),
        a[:, :5].trace(),
        b[0].diag(),
        b.tril(),
    ],
    "rearranging": lambda a, b: [a.flip(1), a.repeat(2, 1), a.roll(2, 1)],
    "gathers": lambda a, b: [a.gather(1, COLUMNS), a[ROWS], a[:, -ROWS], b[ROWS, ROWS + 1]],
    "one-hot": lambda a, b: [F.one_hot(a.argmax(1), 7) * b, a.clone().fill_diagonal_(2.0)],
    "embedding": lambda a, b: [F.embedding(ROWS.view(2, 2), a, padding_idx=2)],
    "scatters": lambda a, b: [
        a.scatter_add(1, COLUMNS, b[:, :3]),
        a.index_add(0, ROWS, b[:4], alpha=2),
    ],
    "scatters that reduce": lambda a, b: [
        a.scatter_reduce(1, COLUMNS, b[:, :3], kind, include_self=own)
        for kind in ("sum", "mean", "amax", "amin")
        for own in (True, False)
    ],
    "products of elements": lambda a, b: [a.prod(0), b.relu().prod(1, True), a[:2, :2].prod()],
    "scans": lambda a, b: [a.cumsum(1), b.relu().cumprod(0), a.logcumsumexp(1), (a > 0).cumsum(0)],
    "sorting": lambda a, b: [*a.sort(), *b.relu().sort(dim=0, descending=True), b.argsort(0)],
    "the largest": lambda a, b: [*a.topk(3), *b.topk(2, 0, False), *b.round().topk(4)],
    "the largest of many": lambda a, b: a.round().repeat(1, 20).topk(2),
    "assignment": lambda a, b: [
        assigned(a, i, b[i]) for i in (1, slice(1, 5, 2), ROWS[1:], (..., 3))
    ],
    "cross-entropy": lambda a, b: [
        F.cross_entropy(a, CLASSES, b[0].detach().exp(), ignore_index=3),
        F.cross_entropy(a, CLASSES, reduction="none", label_smoothing=0.1),
        F.cross_entropy(a, b.softmax(1), reduction="sum"),
    ],
    "other losses": lambda a, b: [
        F.binary_cross_entropy(a.sigmoid(), b.sigmoid().detach(), b.detach().abs()),
        F.binary_cross_entropy_with_logits(a, b.sigmoid()),
        F.mse_loss(a, b, reduction="none"),
        F.smooth_l1_loss(a, b),
        torch.distributions.Normal(a, b.exp()).log_prob(b),
    ],
}


def with_gradients(outputs, inputs):
    tracked = [output for output in outputs if output.requires_grad]
    phases = [torch.arange(1, output.numel() + 1).view(output.shape).cos() for output in tracked]
    return [
        *outputs,
        *(torch.autograd.grad(tracked, inputs, phases, materialize_grads=True) if tracked else ()),
    ]


def compare(fn, inputs, **tolerances):
    """The reference is in float64."""
    module = nn.ParameterList(tensor[0].clone() for tensor in inputs)
    sets = {str(i): tensor.requires_grad_() for i, tensor in enumerate(inputs)}
    found = with_gradients(native_target(module).map(sets, lambda model: fn(*model)), inputs)
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    rows = [fn(*one_set) for one_set in zip(*wide, strict=True)]
    expected = with_gradients([torch.stack(column) for column in zip(*rows, strict=True)], wide)
    expected = [e.to(inputs[0].dtype) if e.is_floating_point() else e for e in expected]
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def tolerance(request, float64):
    torch.set_default_dtype(request.param)
    return 20 * torch.finfo(request.param).eps


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_over_the_whole_range(name, tolerance):
    sizes = torch.cat([torch.logspace(-6, 1.5, 200), torch.linspace(0, 12, 193)])
    inputs = torch.stack([sizes, -sizes])
    # A derivative that is worked out from the value loses digits near the value's limits.
    compare(lambda x: [POINTWISE[name](x)], [inputs], rtol=20 * tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [name for name in POINTWISE if "gelu" not in name])
def test_pointwise_at_nan_and_infinity(name, tolerance):
    with torch.no_grad():
        inputs = torch.tensor([[torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e30, -1e30, 1e-30]])
        module = nn.ParameterList([inputs[0].clone()])
        found = native_target(module).map({"0": inputs}, lambda model: POINTWISE[name](*model))
    torch.testing.assert_close(
        found, POINTWISE[name](inputs), equal_nan=True, rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("name", PAIRS)
def test_operators(name, tolerance):
    compare(PAIRS[name], list(torch.randn(2, 3, 5, 7)), rtol=20 * tolerance, atol=20 * tolerance)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(rank, mode, padding):
    images, grids = torch.randn(3, 2, 3, *[4, 1, 5][-rank:]), torch.randn(3, 2, *[3] * rank, rank)
    compare(
        lambda x, grid: [F.grid_sample(x, 2 * grid, mode, padding, c) for c in (True, False)],
        [images, grids],
    )


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_gamma_functions(function, tolerance):
    inputs = torch.stack(
        [torch.logspace(-4, 4, 90), -0.1 - 0.8 * torch.rand(90) - torch.arange(90) % 4]
    )
    tolerance = max(20 * tolerance, 1e-8)  # torch's own trigamma is no better.
    compare(lambda x: [function(x)], [inputs], rtol=tolerance, atol=tolerance)


def test_sorting_puts_nan_last():
    x = torch.tensor([[[1.0, torch.nan, -torch.inf, 1.0, torch.nan, 0.0]]])
    compare(lambda x: [*x.sort(), *x.sort(descending=True), x.topk(3).values], [x])


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize(
    ("fn", "bad", "message"),
    [
        (lambda w, i: F.embedding(i, w), 5, "out of range"),
        (lambda w, i: F.embedding(i, w), -1, "out of range"),
        (lambda w, i: F.one_hot(i, 7) * w, 7, "smaller than num_classes"),
        (lambda w, i: F.one_hot(i, 7) * w, -1, "non-negative"),
        (lambda w, i: w[i, i], 5, "out of bounds"),
        (lambda w, i: w.gather(0, i[None]), 2**40, "out of bounds"),
        (lambda w, i: F.cross_entropy(w[:1], i), 7, "out of bounds"),
        (lambda w, i: F.binary_cross_entropy(w[0, :1] * i, w[0, :1]), 3, "between 0 and 1"),
        (lambda w, i: torch.distributions.Normal(w, w * i, True).mean, -1, "constraint"),
    ],
)
def test_a_bad_value_in_a_later_set_raises_torchs_error(fn, bad, message):
    module = Lambda(lambda m, i: fn(m.w, i), w=nn.Parameter(torch.ones(5, 7)))
    target, sets, values = hl.Target(module), torch.ones(3, 35), torch.ones(3, 1, dtype=torch.long)
    expected = target(sets, hl.PerSet(values))
    with pytest.raises((IndexError, RuntimeError, ValueError), match=message):
        target(sets, hl.PerSet(values.index_fill(0, torch.tensor(2), bad)))
    assert "runs:     native" in target.explain(sets, hl.PerSet(values))
    torch.testing.assert_close(target(sets, hl.PerSet(values)), expected)


def test_integers_that_a_float_cannot_hold_are_still_exact():
    module = Lambda(lambda m, i: i * (m.w > 0) * 4097 + 1, w=nn.Parameter(torch.ones(1).float()))
    target = hl.Target(module)
    for value in (3, 4097, 2**40 + 1):
        found = target(torch.ones(2, 1).float(), hl.PerSet(torch.tensor([[1], [value]])))
        assert found.tolist() == [[4098], [value * 4097 + 1]]
