"""The shortcuts that keep images folded from layer to layer."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss import _torch
from tests.helpers import (
    Lambda,
    call,
    check_against_copies,
    close,
    dot,
    finite_difference,
    random_sets,
)


def changed_after_relu(h):
    rectified = h.relu()
    rectified.sub_(h.sin())
    return F.max_pool2d(rectified, 2)


def input_changed_after_relu(h):
    rectified = h.relu()
    h.neg_()
    return F.max_pool2d(rectified, 2) + h.mean()


def relu_without_gradient(h):
    with torch.no_grad():
        rectified = h.relu()
    return F.max_pool2d(rectified, 2) + h.mean()


def relu_in_place(h):
    h.relu_()
    return F.avg_pool2d(h, 2) + h.mean()


@pytest.mark.parametrize(
    "after",
    [
        lambda h: F.max_pool2d(h.relu(), 3, 2, padding=1),
        lambda h: F.adaptive_avg_pool2d(h.relu(), (1, 1)),
        lambda h: F.max_pool2d(h.transpose(2, 3).relu(), 2),
        input_changed_after_relu,
        relu_without_gradient,
        relu_in_place,
    ],
)
def test_against_the_loop(after):
    module = Lambda(lambda m, x: after(m.conv(x)), conv=nn.Conv2d(2, 3, 3))
    sets, x, found = random_sets(module), torch.randn(2, 2, 6, 6), []
    for backend in ("vmap", "loop"):
        outputs = hl.Target(module, backend=backend)(sets, x)
        found.append([outputs, *torch.autograd.grad(outputs.sin().sum(), list(sets.values()))])
    close(*found)


@pytest.mark.cpu_only
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("select", [None, "first"])
def test_an_accelerators_kernels_get_no_channels_last_images(channels, select, as_accelerator):
    seen = set()

    class Formats(_torch.OperatorMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            for image in filter(torch.is_tensor, args):
                if image.ndim == 4 and re.search("conv|pool|_norm", name := op.__name__):
                    is_last = image.is_contiguous(memory_format=torch.channels_last)
                    assert image.is_contiguous() or not is_last, name
                    seen.add(name)
            return op(*args, **(kwargs or {}))

    rest = nn.Sequential(
        *(nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(3, 1, padding=1)),
        *(nn.Conv2d(4, 4, 1, groups=2), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2), nn.Tanh()),
    )
    module = Lambda(lambda m, x: m.rest(m.first(x)), first=nn.Conv2d(channels, 4, 3), rest=rest)
    sets, x = random_sets(module, 3, select), torch.randn(2, channels, 8, 8)
    with Formats():
        total = hl.Target(module, select)(sets, x).sin().sum()
        (first,) = torch.autograd.grad(total, sets["first.weight"], create_graph=True)
        first.square().sum().backward()
    assert {"avg_pool2d_backward.default", "native_batch_norm_backward.default"} <= seen
    check_against_copies(hl.Target(module), call, x)


def test_a_change_between_relu_and_pooling():
    module = Lambda(lambda m, x: changed_after_relu(m.conv(x)), conv=nn.Conv2d(2, 3, 3))
    sets, x = random_sets(module), torch.randn(2, 2, 6, 6)
    close(*(hl.Target(module, backend=backend)(sets, x) for backend in ("vmap", "loop")))


def test_the_third_derivative_of_batch_norm():
    module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh())
    sets, x = random_sets(module), torch.randn(3, 2, 4, 4)
    direction = {name: torch.randn_like(value) for name, value in sets.items()}

    def derivative(sets, order):
        leaves = {name: value.detach().requires_grad_() for name, value in sets.items()}
        value = hl.Target(module)(leaves, x).sin().flatten(1).sum(1)
        for _ in range(order):
            found = torch.autograd.grad(value.sum(), list(leaves.values()), create_graph=True)
            value = dot(dict(zip(leaves, found, strict=True)), direction)
        return value

    expected = finite_difference(lambda sets: derivative(sets, 2), sets, direction)
    close(derivative(sets, 3), expected, rtol=1e-6, atol=1e-6)
