"""A record is never stale: whatever the code reads in Python may change between calls."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.changes import checksum_of
from tests.helpers import Lambda, close, copies_of, mlp, needs_native, only, random_sets

pytestmark = needs_native

SCALE = 1.0
# Inductor may fail to import if an operator has been defined and then removed.
LIBRARY = torch.library.Library("checked", "FRAGMENT")


@pytest.fixture(params=["native", "compile"])
def recorded(request, compiled_graphs):
    return lambda module: only(request.param, module)


def follow(target, loss_fn, changes, *batch):
    """After each change, the losses and gradients must be new, and be those of the loop."""
    sets, seen = random_sets(target.module), set()
    for change in [lambda: None, *changes]:
        change()
        for _ in range(2):
            found = []
            for way in (target, hl.Target(target.module, backend="loop")):
                torch.manual_seed(1)
                losses = way.loss(sets, loss_fn, *batch)
                gradients = torch.autograd.grad(
                    losses.sum(), [*sets.values()], materialize_grads=True
                )
                found.append([losses, *gradients])
            close(*found)
        seen.add(repr([tensor.tolist() for tensor in found[0]]))
    assert len(seen) == 1 + len(changes)


def squares(model, x):
    return model(x).square().mean()


def test_attributes_submodules_hooks_and_modes(recorded):
    module = Lambda(
        lambda m, x: m.act(m.gain * m.net(x)), net=mlp(nn.Dropout()), gain=1.0, act=torch.sin
    )
    hooks = []
    changes = [
        lambda: setattr(module, "gain", 2.5),
        lambda: setattr(module, "gain", 2),
        lambda: setattr(module, "act", torch.cos),
        lambda: setattr(module.net[1], "p", 0.2),
        module.eval,
        lambda: module.net.__setitem__(2, nn.Sigmoid()),
        lambda: hooks.append(module.net[0].register_forward_hook(lambda m, x, y: y + 1)),
        lambda: hooks.pop().remove() or setattr(module, "forward", lambda x: module.net(x)),
    ]
    follow(recorded(module), squares, changes, torch.randn(6, 3))


def test_closures_globals_arrays_and_values_read_in_python(recorded, monkeypatch):
    state = SimpleNamespace(shift=torch.zeros(2), switch=torch.ones(()), rows=6, dim=0)
    array, weights = np.ones(2), [1.0, 2.0]

    def loss_fn(model, x):
        output = model(x)[: state.rows] * torch.from_numpy(array) + state.shift.exp()
        output = output.sin() if state.switch > 0 else output * state.switch.item()
        return SCALE * (output.softmax(state.dim) @ torch.tensor(weights)).square().sum()

    changes = [
        lambda: state.shift.add_(torch.tensor([1, 2])),
        lambda: setattr(state, "shift", torch.randn(2)),
        lambda: state.shift.data.mul_(2),
        lambda: array.fill(3),
        lambda: weights.reverse(),
        lambda: state.switch.fill_(-2),
        lambda: state.switch.fill_(-3),
        lambda: setattr(state, "rows", 4),
        lambda: setattr(state, "dim", 1),
        lambda: monkeypatch.setitem(globals(), "SCALE", -1.0),
    ]
    follow(recorded(mlp()), loss_fn, changes, torch.randn(6, 3))


def test_a_change_that_leaves_the_values_alone(recorded):
    state = SimpleNamespace(context=torch.enable_grad)

    def loss_fn(model, x):
        with state.context():
            other = model(-x)
        return (model(x) * other).sum()

    follow(
        recorded(mlp()),
        loss_fn,
        [lambda: setattr(state, "context", torch.no_grad)],
        torch.randn(6, 3),
    )


def test_tensors_that_are_one_and_then_two(recorded):
    pair = [torch.randn(6, 3)] * 2

    def loss_fn(model):
        return (model(pair[0]) * model(pair[1])).sum()

    follow(recorded(mlp()), loss_fn, [lambda: pair.__setitem__(1, torch.randn(6, 3))])


def test_a_number_that_keeps_changing_becomes_an_input(recorded, recordings):
    state = SimpleNamespace(step=1)

    def loss_fn(model, x):
        return squares(model, x) / state.step + 0.9**state.step * model(x).abs().mean()

    changes = [lambda: setattr(state, "step", state.step + 1)] * 20
    follow(recorded(mlp()), loss_fn, changes, torch.randn(6, 3))
    assert len(recordings) == 2


def test_an_option_that_keeps_changing_ends_in_the_general_path(recordings):
    state, target = SimpleNamespace(slope=0.0), hl.Target(mlp())

    def loss_fn(model, x):
        return F.leaky_relu(model(x), state.slope).sum()

    x, changes = torch.randn(60, 3), [lambda: setattr(state, "slope", state.slope + 0.1)] * 20
    follow(target, loss_fn, changes, x)
    assert len(recordings) == 16
    reason = target.explain(random_sets(target.module), loss_fn, x)
    assert "recorded 16 times" in reason and "F.leaky_relu(model(x), state.slope)" in reason


def test_a_warm_call_runs_the_code_once_and_does_no_arithmetic(recorded):
    seen, module = [], mlp()
    module[0].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    target, sets, x = recorded(module), random_sets(module), torch.randn(6, 3)
    target(sets, x)
    seen.clear()
    target(sets, x)
    assert seen == [(6, 4)]


def against_copies(target, fn, *args):
    sets = random_sets(target.module)
    expected = [fn(twin, *args) for twin in copies_of(target.module, sets)]
    close(target.map(sets, fn, *args), torch.stack(expected))


CONSTRUCTORS = {
    "tensor": lambda a, b: torch.tensor([a, b]),
    "nested, with numbers": lambda a, b: torch.tensor([[a, 1], (2.5, b[None])]),
    "integers": lambda a, b: torch.as_tensor([a > 0, (9 * b).long()]),
    "options": lambda a, b: torch.tensor(data=(a > 0, b), dtype=torch.float64),
    "new_tensor": lambda a, b: a.new_tensor([a, b]),
    "asarray": lambda a, b: torch.asarray([a, b]),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", CONSTRUCTORS)
@pytest.mark.parametrize("executor", ["native", "vmap"])
def test_a_tensor_made_from_a_list_of_tensors(executor, name):
    def fn(model, x):
        return CONSTRUCTORS[name](model(x).mean(), x.max())

    target = only(executor, mlp())
    for _ in range(2):
        against_copies(target, fn, torch.randn(6, 3))


def assigned(h, i, j):
    h = h.clone()
    h[:, [i, j]] = 0.0
    return h


LISTS = {
    "index": lambda h, i, j: h[:, [i, j]],
    "index that is used twice": lambda h, i, j: h[i, (i, j)],
    "assignment": assigned,
    "new": lambda h, i, j: h.new([i, j]) * h.sum(),
    "legacy constructor": lambda h, i, j: torch.LongTensor([i, j]) * h.sum(),
    "slice": lambda h, i, j: h[i:].sum(),
}


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("per_set", [False, True])
def test_tensors_where_torch_expects_numbers(per_set, name):
    def fn(model, x):
        scores = model(x)[0] if per_set else x[0]
        return LISTS[name](model(x), scores.argmax(), scores.argmin())

    target = hl.Target(nn.Linear(3, 3))
    for row in torch.eye(3):
        against_copies(target, fn, torch.randn(6, 3) + 9 * row)


def test_an_attribute_of_a_tensor_lasts_for_one_call(recorded):
    def fn(model, x, gain):
        h = model(x)
        for tensor in (h, x, model.bias) if gain else ():
            tensor.gain = gain
        return h * sum(getattr(tensor, "gain", 1.0) for tensor in (h, x, model.bias))

    target, sets, x = recorded(nn.Linear(3, 2)), torch.randn(2, 8), torch.randn(2, 3)
    plain, doubled, again = (target.map(sets, fn, hl.PerSet(x), g) for g in (0.0, 2.0, 0.0))
    close([doubled, again], [2 * plain, plain])


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", "CPU"])
def test_a_custom_operator_may_read_any_state(key):
    state = SimpleNamespace(scale=1.0)
    LIBRARY.define(f"{key}(Tensor x) -> Tensor")
    LIBRARY.impl(key, lambda x: x * state.scale, key)
    operator = getattr(torch.ops.checked, key)

    def loss_fn(model, x):  # On a shared tensor, a step would hoist it.
        return model(operator(x)).sum() + (0 if key == "CPU" else operator(model(x)).sum())

    module, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(6, 3)
    target = hl.Target(module, "1")
    with torch.no_grad():
        run = hl.Trainer(target, hl.repeat(target, 2), loss_fn, hl.optim.SGD(0.0))
        for state.scale in (1.0, 2.0, 3.0):
            expected = loss_fn(module, x).expand(2)
            close([run.step(x), target.loss(run.sets, loss_fn, x)], [expected] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("width", [13, 130, 1024])
def test_a_checksum_notices_any_two_rows_being_swapped(dtype, width):
    x = torch.eye(width).repeat(2 + 9000 // width**2, 1).to(dtype)
    before = checksum_of(x)
    assert checksum_of(x.clone()).equal(before)
    for rows in ([1, 2], [1, width + 2], [0, len(x) - 1], [len(x) - 2, len(x) - 1]):
        changed = x.clone()
        changed[rows] = x[rows[::-1]]
        assert not checksum_of(changed).equal(before)


def test_a_default_dtype_that_the_code_sets():
    def fn(model, x, dtype):
        torch.set_default_dtype(dtype)
        try:
            return ((model(x) > 0).long() * 0.1).double()
        finally:
            torch.set_default_dtype(torch.float64)

    target = hl.Target(mlp())
    for dtype in (torch.float64, torch.float32):
        against_copies(target, fn, torch.randn(6, 3), dtype)
