"""Random programs of views, copies and writes, in every executor, against separate copies."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from hyperloss._core import sparse
from tests.conformance.case import agree
from tests.helpers import copies_of, make_target, needs_native, only

pytestmark = needs_native

K = 3


def fitted(b, a):
    """Part of `b` that broadcasts to the shape of `a`."""
    pairs = zip(a.shape, b.shape, strict=True)
    return b[tuple(slice(wanted if size >= wanted else 1) for wanted, size in pairs)]


def multiplied(a, b):
    depth = min(a.shape[1], b.shape[0])
    return a[:, :depth].clone() @ b[:depth].clone() / depth


def joined(a, b):
    width = min(a.shape[1], b.shape[1])
    return torch.cat([a[:, :width], b[:, :width]])


def convolved(convolve, a, b, **options):
    kernel = b[:3, :2].clone()[None, None]
    return convolve(a.clone()[None], kernel, **options)[0] / kernel.numel()


def by_a_sparse_matrix(a, b):
    values = b.flatten()[: a.shape[1] * 2].clone()
    positions = torch.arange(len(values)) * 5 % (a.shape[1] * 9)
    return a.clone() @ sparse.dense(values, positions, torch.Size([a.shape[1], 9]))


def write_row(a, b):
    a[-1] = fitted(b, a)[0].clone()
    return a


def write_number(a, b):
    a[:, ::2] = 0.5
    return a


# Each takes two matrices, and gives one. Whatever backward saves is a copy, so any write is legal.
VIEWS = {
    "transpose": lambda a, b: a.T,
    "slice": lambda a, b: a[len(a) // 3 :, ::2],
    "select": lambda a, b: a[:, -1][None],
    "reshape": lambda a, b: a.reshape(a.shape[::-1]),
    "contiguous": lambda a, b: a.contiguous(),
    "diagonal": lambda a, b: a.diagonal()[:, None],
}
COPIES = {
    "clone": lambda a, b: a.clone(),
    "add": lambda a, b: a + fitted(b, a),
    "multiply": lambda a, b: a.clone() * fitted(b, a).clone(),
    "sine": lambda a, b: a.clone().sin(),
    "relu": lambda a, b: (a - 0.123).relu().clone(),
    "softmax": lambda a, b: a.softmax(0).clone(),
    "sum": lambda a, b: a.sum(0, keepdim=True),
    "mean": lambda a, b: a.mean(1, keepdim=True),
    "expand": lambda a, b: a[:1].expand(3, -1) * 2,
    "detach": lambda a, b: a + a.detach(),
    "index": lambda a, b: a[[0, -1, 0]],
    "product": multiplied,
    "join": joined,
    "sparse product": by_a_sparse_matrix,
    "average pool": lambda a, b: F.avg_pool2d(a.clone()[None], 3, 2, 1)[0],
    "max pool": lambda a, b: F.max_pool2d(a.clone()[None], 2, ceil_mode=True)[0].clone(),
    "upsample": lambda a, b: F.interpolate(a[None, None], (5, 18), mode="bilinear")[0, 0],
}
CONVOLUTIONS = {
    "convolve": partial(convolved, F.conv2d, stride=(1, 2), padding=(2, 1), dilation=(2, 1)),
    "transposed convolve": lambda a, b: convolved(F.conv_transpose2d, a[:9, :9], b, stride=2),
}
WRITES = {
    "add in place": lambda a, b: a.add_(fitted(b, a).clone(), alpha=0.5),
    "scale in place": lambda a, b: a.mul_(-0.7),
    "write a row": write_row,
    "write a number": write_number,
}
OPERATIONS = VIEWS | COPIES | CONVOLUTIONS | WRITES

sizes = st.sampled_from([1, 2, 3, 7, 16, 17, 35])
layouts = st.sampled_from(["contiguous", "transposed", "strided", "offset"])
matrices = st.tuples(sizes, sizes, layouts)
steps = st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(1, 5), st.integers(1, 9))


def matrix(*stack, rows, columns, layout):
    return {
        "contiguous": lambda: torch.randn(*stack, rows, columns),
        "transposed": lambda: torch.randn(*stack, columns, rows).mT,
        "strided": lambda: torch.randn(*stack, rows, columns, 2)[..., 1],
        "offset": lambda: torch.randn(*stack, rows + 1, columns + 2)[..., 1:, 2:],
    }[layout]()


def run(program, model, shared, own):
    """All the values at the end, so that a write shows in each view that it should reach."""
    values = [
        shared + 1,
        own * 2,
        model[0].clone(),
        multiplied(own, model[1]),
        model[1] + fitted(shared, model[1]),
    ]
    values = [value.contiguous() for value in values]
    for name, first, second in program:
        values.append(OPERATIONS[name](values[-first], values[-second % len(values)]))
    return values


def loss(program, *args):
    return sum(value.clone().cos().mean() for value in run(program, *args))


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("count", [15, pytest.param(120, marks=pytest.mark.slow)])
def test_every_executor(count, compiled_graphs):
    cases = given(st.lists(steps, min_size=3, max_size=12), st.tuples(*[matrices] * 4))
    settings(max_examples=count)(cases(check_every_executor))()


def check_every_executor(program, inputs):
    torch.manual_seed(0)
    options = [dict(zip(("rows", "columns", "layout"), given, strict=True)) for given in inputs]
    shared = matrix(**options[0]).requires_grad_()
    own, *weights = (matrix(K, **given).requires_grad_() for given in options[1:])
    module = nn.ParameterList(weight[0].detach().contiguous() for weight in weights)
    sets, leaves = {str(i): weight for i, weight in enumerate(weights)}, [shared, own, *weights]

    copies = copies_of(module, sets)
    rows = [run(program, copy, shared, own[k]) for k, copy in enumerate(copies)]
    losses = torch.stack([loss(program, copy, shared, own[k]) for k, copy in enumerate(copies)])
    gradients = torch.autograd.grad(
        losses.square().sum(),
        [shared, own, *(p for copy in copies for p in copy)],
        materialize_grads=True,
    )
    expected = [*map(torch.stack, zip(*rows, strict=True)), losses, *gradients[:2]]
    expected += [torch.stack(gradients[2 + i :: 2]) for i in range(2)]

    targets = [only("native", module), *(make_target(way, module) for way in ("tiled", "loop"))]
    if not any(name in CONVOLUTIONS for name, *_ in program):  # It leaves those to vmap.
        targets.append(only("compile", module))
    for target in targets:
        outputs = target.map(sets, lambda *args: run(program, *args), shared, hl.PerSet(own))
        losses = target.loss(sets, lambda *args: loss(program, *args), shared, hl.PerSet(own))
        gradients = torch.autograd.grad(losses.square().sum(), leaves, materialize_grads=True)
        agree([*outputs, losses, *gradients], expected, 1e-10)
