"""Convolutions, pooling and resampling, against torch on each set, to the second derivative."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from tests.conformance.case import agree, curvature, gradient
from tests.helpers import native_target, needs_native, random_sets

pytestmark = needs_native


def derivatives(losses, inputs):
    """The losses, their gradient, and the gradient of a function of that."""
    first = torch.autograd.grad(losses.sum(), inputs, create_graph=True)
    total = sum(part.sin().sum() for part in first)
    return [losses, *first, *torch.autograd.grad(total, inputs, materialize_grads=True)]


def compare(fn, *shapes, dtype=torch.float64, tolerance=1e-10):
    """The reference runs each set by itself, in float64."""

    def loss(*tensors):
        output = fn(*tensors)
        phases = torch.arange(output.numel(), dtype=output.dtype).view(output.shape)
        return (output + phases).sin().mean()

    inputs = [torch.randn(2, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
    module = nn.ParameterList(tensor[0].detach().clone() for tensor in inputs)
    sets = {str(i): tensor for i, tensor in enumerate(inputs)}
    found = derivatives(native_target(module).loss(sets, lambda model: loss(*model)), inputs)
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = derivatives(torch.stack([loss(*row) for row in zip(*wide, strict=True)]), wide)
    agree([tensor.double() for tensor in found], expected, tolerance)


def pairs(*values):
    return st.tuples(*[st.sampled_from(values)] * 2)


@settings(max_examples=60)
@given(
    batch=st.sampled_from([1, 2, 5, 16, 19]),
    channels=pairs(1, 2, 3, 9, 9, 17, 35),
    groups=st.sampled_from([1, 1, 3]),
    size=pairs(1, 2, 5, 8, 11),
    kernel=pairs(1, 2, 3, 4),
    stride=pairs(1, 1, 2, 3),
    padding=pairs(0, 1, 3),
    dilation=pairs(1, 1, 2),
    rank=st.sampled_from([1, 2, 2]),
    transposed=st.booleans(),
    single=st.booleans(),
)
def test_convolutions(
    batch, channels, groups, size, kernel, stride, padding, dilation, rank, transposed, single
):
    options = {"stride": stride[:rank], "padding": padding[:rank], "dilation": dilation[:rank]}
    if transposed:
        options["output_padding"] = [(step - 1) * (batch % 2) for step in stride[:rank]]
    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    convolve = partial(getattr(F, name), groups=groups, **options)
    inputs, outputs = channels
    pair = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (batch, groups * inputs, *size[:rank]), (*pair, *kernel[:rank]), (groups * outputs,)
    try:
        assume(convolve(*map(torch.zeros, shapes)).numel())
    except RuntimeError:  # The kernel does not fit.
        assume(False)
    scale = math.prod(shapes[1][1:]) ** -0.5
    dtype, tolerance = (torch.float32, 2e-4) if single else (torch.float64, 1e-10)
    compare(lambda x, w, b: convolve(x, w * scale, b), *shapes, dtype=dtype, tolerance=tolerance)


def with_indices(x):
    values, indices = F.max_pool2d(x, 3, 2, return_indices=True)
    return values + indices


IMAGES = {
    "max": lambda x: F.max_pool2d(x, 2),
    "max of relu": lambda x: F.max_pool2d(x.relu(), 3, 2),
    "relu used twice": lambda x: F.max_pool2d(y := x.relu(), 3, 1, 1) * y,
    "max, overlapping": lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2), ceil_mode=True),
    "max, rounded up": lambda x: F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
    "max of ties": lambda x: F.max_pool2d(x - x.detach() + x.detach().round(), 3, 1),
    "max with indices": with_indices,
    "max in 1-D": lambda x: F.max_pool1d(x[:, :, 0], 3, 2),
    "max in 3-D": lambda x: F.max_pool3d(x[:, None], 2, 1),
    "max of one image": lambda x: F.max_pool2d(x[0], 2),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "average with a divisor": lambda x: F.avg_pool2d(x, (2, 3), divisor_override=5),
    "average in 1-D": lambda x: F.avg_pool1d(x[:, :, 0], 3, 1, 1),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "adaptive average in 3-D": lambda x: F.adaptive_avg_pool3d(x[:, None], (2, 3, 4)),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest, exact": lambda x: F.interpolate(x, (9, 5), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (9, 5), mode="bicubic", align_corners=True),
    "linear": lambda x: F.interpolate(x[:, :, 0], 13, mode="linear"),
    "reflection": lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    "replication": lambda x: F.pad(x, (2, -1, 1, 1), "replicate"),
}


@pytest.mark.parametrize("batch", [1, 17])
@pytest.mark.parametrize("name", IMAGES)
def test_pooling_and_resampling(name, batch):
    """Between convolutions, whose layout it then meets."""

    def fn(x, w):
        middle = IMAGES[name](F.conv2d(x, w))
        return F.conv2d(middle, w.transpose(0, 1)) if middle.shape[1:-2] == (5,) else middle

    compare(fn, (batch, 2, 7, 10), (5, 2, 1, 1))


def test_max_pooling_treats_nan_and_infinity_as_torch_does():
    x = torch.randn(3, 4, 2, 6, 6)
    x[x > 1], x[x < -0.3] = torch.nan, -torch.inf
    pool = partial(F.max_pool2d, kernel_size=2, return_indices=True)
    found = native_target(nn.ParameterList([x[0]])).map({"0": x}, lambda model: pool(*model))
    expected = [part.unflatten(0, (3, 4)) for part in pool(x.flatten(0, 1))]
    torch.testing.assert_close(list(found), expected, equal_nan=True)


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2))
        self.middle = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.up = nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)
        self.out = nn.Sequential(nn.Conv2d(6, 3, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(75, 4))

    def forward(self, x):
        hidden = self.down(x)
        hidden = self.up((hidden + self.middle(hidden)).relu())
        return self.out(torch.cat([hidden, x], 1))


@pytest.mark.parametrize("batch", [pytest.param(3, marks=pytest.mark.slow), 37])
@pytest.mark.parametrize(
    "norm", [nn.Identity(), nn.GroupNorm(2, 8), nn.BatchNorm2d(8), nn.InstanceNorm2d(8)], ids=str
)
def test_a_network_and_its_meta_gradient(norm, batch):
    module, found = Network(norm).double(), []
    sets, x, y = random_sets(module), torch.randn(batch, 2, 12, 12), torch.randint(4, (batch,))
    direction = {name: torch.randn_like(value) for name, value in sets.items()}
    loss_fn = hl.supervised(F.cross_entropy)
    for target in (native_target(module), hl.Target(module, backend="loop")):
        trained = hl.unroll(target, sets, loss_fn, [(x, y)] * 2, hl.optim.SGD(0.01))
        losses = target.loss(trained, loss_fn, x, y)
        second = curvature(target.loss(sets, loss_fn, x, y).sum(), sets, direction)
        found.append([losses, *gradient(losses.sum(), sets).values(), *second.values()])
    agree(*found, 1e-9)


def test_a_penalty_on_the_gradient_in_the_images():
    def penalty(x, w):
        x = x.sin()
        output = F.avg_pool2d(F.conv2d(x, w, stride=2, padding=1, groups=2).tanh(), 2).sum()
        return torch.autograd.grad(output, x, create_graph=True)[0]

    compare(penalty, (3, 4, 8, 8), (6, 2, 3, 3))
