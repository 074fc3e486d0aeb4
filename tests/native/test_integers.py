"""Integers and bools, which the kernels hold in floats, must have torch's exact values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import needs_native

pytestmark = needs_native

BIG = 2**23 - 1
CANCELLING = [BIG] * 100 + [1] * 99 + [-BIG] * 100
SQUARE = [[BIG, 1, -BIG]] * 3


def first(x):
    return torch.zeros(len(x), dtype=torch.long)


# Each runs natively on small values. The large ones cancel or wrap around.
CASES = {
    "sum": (torch.sum, CANCELLING),
    "trace": (lambda x: x.diag().trace(), CANCELLING),
    "dot": (lambda x: x.dot(x.abs() + 2), [4097, 1, -4097, 4099, -4098]),
    "matrix product": (lambda x: x @ x.abs().T, SQUARE),
    "scaled product": (lambda x: x.addmm(x, x.abs().sign(), alpha=4097, beta=-4097), [[8191]]),
    "fractional scale": (lambda x: x.addmm(x, x, alpha=1.6, beta=2.5), [[4097]]),
    "scaled sum": (lambda x: x.add(-x, alpha=3), [BIG, 5]),
    "scatter_add": (lambda x: x.new_zeros(1).scatter_add(0, first(x), x), CANCELLING),
    "index_put": (lambda x: x.new_zeros(1).index_put([first(x)], x, True), CANCELLING),
    "product": (lambda x: x * x - (x - 1) * (x + 1), [4097, 2**27 + 1]),
    "power": (lambda x: x**9 - x**8, [7, 131]),
    "division": (lambda x: x.div(3, rounding_mode="trunc"), [2**24 + 1, -(2**53) - 3]),
    "remainder": (lambda x: x % 3, [2**24 + 1, -(2**53) - 3]),
    "large constant": (lambda x: (x == 2**24 + 1) | (x > 2**53), [2**24, 2**53 + 1]),
    "argmax": (torch.argmax, [2**53, 2**53 + 1]),
    "cast": (lambda x: x.int() + 1, [2**31 - 1, 2**32 + 5]),
    "count": (lambda x: (x > 0).sum() * 4097, [5] * 4097),
}


def check(fn, values, dtype, shared=False):
    """Gives what `explain` says. The weight sets the dtype of the kernels."""
    target, sets = hl.Target(nn.Linear(1, 1, dtype=dtype)), torch.ones(2, 2, dtype=dtype)

    def run(model, x):
        return fn(x * (model.bias[0] > 0) if shared else x), -model.weight

    given = values[1] if shared else hl.PerSet(values)
    expected = torch.stack([fn(values[1] if shared else x) for x in values])
    torch.testing.assert_close(target.map(sets, run, given)[0], expected, rtol=0, atol=0)
    return target.explain(sets, run, given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_large_values(name, dtype):
    fn, large = CASES[name][0], torch.tensor(CASES[name][1])
    small = large.sign() * (torch.arange(large.numel()).view_as(large) < 9)
    assert "runs:     native" in check(fn, torch.stack([small, 2 * small]), dtype)
    check(fn, torch.stack([small, large]), dtype)
    check(fn, torch.stack([small, large]), dtype, shared=True)


@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_float_is_compared_in_the_default_dtype(dtype, default):
    torch.set_default_dtype(default)
    values = torch.tensor([[1, 2], [2, 3]])
    assert "runs:     native" in check(lambda x: x > 1.5, values, dtype)
    check(lambda x: x > 2 - 1e-12, values, dtype)
    check(lambda x: x < torch.tensor([1 + 1e-12, 2 + 1e-12], dtype=torch.float64), values, dtype)


@pytest.mark.parametrize(
    ("fn", "dtype", "reason"),
    [
        (lambda x: x > -1, torch.uint8, "may wrap around"),
        (lambda x: x == x.sum(), torch.uint8, "no kernels for torch.uint8"),
        (lambda x: x + x, torch.uint8, "no kernels for torch.uint8"),
        (lambda x: (x > 0).to(torch.int8) * 100 * 2, torch.int64, "no kernels for torch.int8"),
        (lambda x: x == 2**32 + 3, torch.int32, "may wrap around"),
        (lambda x: x % (2**32 + 2), torch.int32, "may wrap around"),
        (lambda x: F.avg_pool1d(x[None] * 7, 3, 1), torch.int64, "no kernel for aten.avg_pool2d"),
        (lambda x: F.conv1d(x[None], x[None, None]), torch.int64, "no kernel for aten.convolution"),
    ],
)
def test_what_floats_cannot_do_is_left_to_torch(fn, dtype, reason):
    assert reason in check(fn, torch.tensor([[3, 255, 1], [1, 1, 1]], dtype=dtype), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logarithms_of_exact_powers_are_whole(dtype):
    powers = torch.arange(10).expand(2, 10)
    for fn in (
        lambda x: torch.log2(8.0 ** x.to(dtype)),
        lambda x: torch.log10(10.0 ** x.to(dtype)),
    ):
        assert "runs:     native" in check(fn, powers, dtype)


def test_an_index_into_more_elements_than_float32_can_count():
    table, rows = torch.zeros(4100, 4100, dtype=torch.bool), torch.tensor([[0], [4099]])
    table[-1, -1] = True
    assert "than float32 can count" in check(lambda i: table[i, i], rows, torch.float32)
