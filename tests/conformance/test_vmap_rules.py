"""Operations to which vmap alone would give another dtype, value or gradient than a copy gets.

The operator database in `test_op_db` found most of them.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl

pytestmark = pytest.mark.parametrize("backend", ["auto", "vmap", "replay"])

WITH_A_SCALAR = {
    "comparisons": lambda x, s: [x == s, x.ne(s), torch.lt(x, other=s), x <= s, s > x, x >= s],
    "where": lambda x, s: [torch.where(x > 1, x, s), x.where(s > 0, s)],
    "clamp": lambda x, s: [x.clamp(max=s), torch.clip(x, s)],
    "addcmul": lambda x, s: [x.addcmul(x, s)],
    "division": lambda x, s: [x / s, s / x, x.div(s, rounding_mode="floor"), x.atan2(s)],
}


def check(backend, fn, *inputs):
    """Each input has a row for each of two sets."""
    target = hl.Target(nn.Linear(1, 1), backend=backend)
    found = target.map(torch.ones(2, 2), lambda _, *args: fn(*args), *map(hl.PerSet, inputs))
    rows = [fn(*one_set) for one_set in zip(*inputs, strict=True)]
    expected = [torch.stack(column) for column in zip(*rows, strict=True)]
    torch.testing.assert_close(found, expected)
    if sources := [x for x in inputs if x.requires_grad]:
        totals = (sum(y.sin().sum() for y in outputs) for outputs in (found, expected))
        torch.testing.assert_close(*(torch.autograd.grad(total, sources) for total in totals))


@pytest.mark.parametrize("name", WITH_A_SCALAR)
def test_a_sets_scalar_does_not_widen_a_tensor(name, backend):
    floats = torch.tensor([[0.1, 0.7, 3.3]] * 2, dtype=torch.float32)
    check(backend, WITH_A_SCALAR[name], floats, torch.tensor([0.1, 0.7], dtype=torch.float64))
    pixels = torch.tensor([[1, 3, 200]] * 2, dtype=torch.uint8)
    check(backend, WITH_A_SCALAR[name], pixels, torch.tensor([259, 100]))


def test_integer_products_truncate_their_scales(backend):
    def products(a, v):
        scales = {"alpha": 2.6, "beta": 1.5}
        stack = torch.stack([a, a.T])
        return [v.addmv(a, v, **scales), v.baddbmm(stack, stack, **scales), v.addbmm(stack, stack)]

    check(backend, products, torch.randint(9, (2, 3, 3)).int(), torch.randint(9, (2, 3)).int())


def test_clamping_a_shared_tensor_between_a_sets_bounds(backend):
    x, fixed = torch.randn(3, 4, requires_grad=True), torch.zeros(4)

    def clamped(bound):
        return [x.clamp(fixed, bound), torch.clamp(x, min=-bound, max=fixed)]

    check(backend, clamped, torch.rand(2, 4, requires_grad=True))


def test_select_scatter(backend):
    x, row = (torch.randn(2, *shape, requires_grad=True) for shape in [(3, 4), (4,)])
    check(backend, lambda x, row: [x.select_scatter(row, 0, -1)], x, row)


def test_index_fill_with_a_sets_value(backend):
    shared, index = torch.randn(5), torch.tensor([[0, 4], [2, 2]])

    def filled(x, index, value):
        in_place = x.clone().index_fill_(0, index, value)
        return [
            shared[:1].index_fill(0, index[:1] * 0, value),
            shared.index_fill(0, index, value),
            x.index_fill(-1, index - 5, 3),
            in_place,
        ]

    x, value = (torch.randn(2, *shape, requires_grad=True) for shape in [(5,), ()])
    check(backend, filled, x, index, value)


def test_margin_losses_of_odd_inputs(backend):
    def losses(x, label, a, b):
        ranking = F.margin_ranking_loss(a, b, a, margin=1.0, reduction="none")
        return [F.multilabel_margin_loss(x, label), ranking]

    pixels = torch.randint(9, (2, 2, 5), dtype=torch.uint8)
    check(backend, losses, torch.randn(2), torch.zeros(2, dtype=torch.long), *pixels)
