"""Long elementwise chains run in strips, and a step's results may overwrite its inputs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from hyperloss._engine.backends.cpu import strips
from tests.helpers import Lambda, close, native_target, needs_native, random_sets

pytestmark = needs_native

OPERATIONS = [
    lambda a, b: a * b + 0.5,
    lambda a, b: (a - b).tanh(),
    lambda a, b: a * b.mean(),
    lambda a, b: a + b[0],
    lambda a, b: a * b.roll(3),
    lambda a, b: torch.cat([a[:24].sin(), b[24:].cos()]),
    lambda a, b: (a.view(6, 8).T @ b.view(6, 8)).flatten()[:48].sin(),
    lambda a, b: torch.where(a > 0, a, b),
]


@pytest.fixture(autouse=True, scope="module")
def loops():
    made, as_loop = [], strips._as_loop
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strips, "_SHORTEST", 24)
        patch.setattr(strips, "_WIDTHS", [8])
        patch.setattr(strips, "_as_loop", lambda *args: made.append(as_loop(*args)) or made[-1])
        yield made


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 2), max_size=8))
def test_random_chains_train_as_in_the_loop(loops, program):
    def loss_fn(model):
        values = [model.a.double(), model.b.double()]
        for operation, i, j in program:
            values.append(operation(values[i % len(values)], values[j % len(values)]))
        return sum(value.sin().mean() for value in values)

    module = Lambda(None, **{name: nn.Parameter(torch.randn(48).double()) for name in "ab"})
    sets, found = random_sets(module), []
    loops.clear()
    for target in (native_target(module), hl.Target(module, backend="loop")):
        arguments = target, sets, loss_fn, [()] * 3, hl.optim.Adam(0.1, eps=1e-3)
        with torch.no_grad():
            found.append(hl.unroll(*arguments, clip_norm=0.1))
        total = hl.unroll(*arguments)["a"].square().sum()
        found.append(torch.autograd.grad(total, [*sets.values()], materialize_grads=True))
    close(found[:2], found[2:])
    assert any(instruction.kernel == "repeat" for loop in loops for instruction in loop)
