"""A Trainer with gradients on keeps the graph of a few steps, and then drops it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss._torch.references import is_held_in_python
from hyperloss._training import window
from tests.helpers import close, mlp, mse, random_sets, regression_batches

ADAM = hl.optim.Adam(0.05, eps=1e-3)
refused = lambda: pytest.raises(RuntimeError, match="add keep_graph=True")  # noqa: E731


@pytest.fixture
def short(monkeypatch):
    """Windows of 3 steps."""
    monkeypatch.setattr(window, "_MOST_STEPS", 3)


def stepped(run, batches):
    return [run.step(*batch) for batch in batches]


@pytest.mark.parametrize(("width", "length"), [(4, 32), (2**17, 8)])
def test_the_gradient_is_exact_for_a_whole_window_and_refused_after_it(width, length):
    target, batches = (
        hl.Target(nn.Linear(width, 2)),
        [(torch.randn(width), torch.randn(2))] * length,
    )
    lr = torch.tensor(0.1 / width, requires_grad=True)
    arguments = target, hl.repeat(target, 2), mse
    run = hl.Trainer(*arguments, hl.optim.SGD(lr))
    stepped(run, batches)
    expected = hl.unroll(*arguments, batches, hl.optim.SGD(lr))
    close(*(torch.autograd.grad(sets["bias"].sum(), lr) for sets in (run.sets, expected)))
    with refused():
        run.step(*batches[0]).sum().backward()


@pytest.mark.parametrize("option", [{"keep_graph": True}, {"checkpoint": True}, {"snapshots": 3}])
def test_an_option_keeps_every_step(short, option):
    target, batches = hl.Target(mlp()), regression_batches(6)
    lr = torch.tensor(0.1, requires_grad=True)
    arguments = target, hl.repeat(target, 2), mse
    run = copy.copy(hl.Trainer(*arguments, hl.optim.SGD(lr), **option))
    stepped(run, batches)
    expected = hl.unroll(*arguments, batches, hl.optim.SGD(lr))
    close(*(torch.autograd.grad(sets["0.bias"].sum(), lr) for sets in (run.sets, expected)))


def test_dropping_changes_no_value_and_steps_are_then_in_place(short, target_of):
    module, batches = mlp(nn.BatchNorm1d(4)), regression_batches(7)
    run, plain = (
        hl.Trainer(target_of(module), hl.stack([module] * 3), mse, ADAM) for _ in range(2)
    )
    addresses = []
    for batch in batches:
        close(run.step(*batch), torch.no_grad()(plain.step)(*batch))
        addresses.append([weight.data_ptr() for weight in run._run.state.weights.values()])
    assert addresses[-1] == addresses[-2] == addresses[-3]
    close(run.sets, plain.sets)


def keeping(run, x, y, kept):
    kept.append(run.step(x, y))


def accumulating(run, x, y, kept):
    kept[:] = [sum(kept) + run.step(x, y).mean()]


def shrinking(run, x, y, kept):
    run.step(x, y)
    run.sets = {name: 0.9 * value for name, value in run.sets.items()}


def editing(run, x, y, kept):
    run.step(x, y)
    for value in run.sets.values():
        value.mul_(0.9)


def selecting(run, x, y, kept):
    run.select(run.step(x, y).argsort())


def distilling(run, x, y, kept):
    run.step(x, y + run.sets["0.weight"].sin().mean())


def with_new_leaves(run, x, y, kept):
    kept[:] = [run.step(x.repeat(20, 1).requires_grad_(), y.repeat(20, 1))]


@pytest.mark.parametrize(
    "loop", [keeping, accumulating, shrinking, editing, selecting, distilling, with_new_leaves]
)
def test_memory_stays_flat(short, loop):
    module, batch = nn.Sequential(nn.Linear(200, 50), nn.Linear(50, 1)), torch.randn(4, 201)
    run, kept = hl.Trainer(hl.Target(module), hl.stack([module] * 2), mse, hl.optim.SGD(1e-3)), []

    def peak(steps):
        return peak_bytes(lambda: [loop(run, *batch.split(200, 1), kept) for _ in range(steps)])

    peak(5)
    assert peak(12) < peak(4) + 50_000  # The weights take 160,000 bytes, and so does a new leaf.


def test_no_gradient_is_truncated(short, target_of):
    """Each tensor also reaches the total directly, so autograd could do without the steps."""
    module, batches = mlp(), regression_batches(7)
    target, code = target_of(module, "0"), torch.randn(2, requires_grad=True)
    hidden, rate = code.exp(), torch.tensor(0.1, requires_grad=True)
    early, late, closed = (torch.tensor(1.0, requires_grad=True) for _ in range(3))
    gain, mask = closed.exp(), torch.rand(2, 4, 3, requires_grad=True)
    sets = {n: value * hidden.sum() for n, value in hl.repeat(target, 2).items()}

    def loss_fn(model, x, y, step):
        return mse(model, x, y) * {1: early, 4: late, 5: gain}.get(step, 1)

    optimizer = hl.optim.SGD(lambda step: rate.exp() / 10 if step == 4 else 0.1)
    run = hl.Trainer(target, sets, loss_fn, optimizer, masks={"0.weight": mask})
    batches[4][0].requires_grad_()
    losses = [run.step(*batch, i) for i, batch in enumerate(batches)][-1]
    used = code, hidden, rate, early, late, closed, gain, mask, batches[4][0], module[2].weight
    for tensor in used:
        for result in losses, run.sets["0.bias"]:
            with refused():
                torch.autograd.grad(result.sum() + tensor.sum(), tensor)
    x = torch.randn(3, requires_grad=True)  # No step has used it, so its gradient is exact.
    detached = {name: value.detach() for name, value in run.sets.items()}
    close(*(torch.autograd.grad(target(each, x).sum(), x) for each in (run.sets, detached)))


def test_a_learned_optimizer_is_not_truncated(short):
    class Scaled(hl.optim.Optimizer):
        net = nn.Linear(1, 1)

        def update(self, parameter, gradient, state, step):
            return (
                parameter + 0.1 * self.net(gradient[..., None])[..., 0] if step > 3 else parameter
            )

    target = hl.Target(nn.Linear(3, 2))
    run = hl.Trainer(target, torch.randn(2, 8), mse, Scaled())
    total = sum(stepped(run, regression_batches(5))).sum() + Scaled.net.bias.sum()
    with refused():
        torch.autograd.grad(total, Scaled.net.bias)


@pytest.mark.parametrize("cut", ["detach", "no_grad", "load", "assign"])
def test_a_cut_starts_a_new_window(short, cut):
    target, batches = hl.Target(mlp()), regression_batches(3)
    lr = torch.tensor(0.1, requires_grad=True)
    run = hl.Trainer(target, hl.repeat(target, 2), mse, hl.optim.SGD(lr))
    for steps in (2, 5):
        stepped(run, batches[:1] * steps)
        {
            "detach": run.detach,
            "no_grad": lambda: torch.no_grad()(run.step)(*batches[0]),
            "load": lambda: run.load_state_dict(run.state_dict()),
            "assign": lambda: setattr(run, "sets", hl.repeat(target, 2)),
        }[cut]()
        start = {name: value.detach() for name, value in run.sets.items()}
        stepped(run, batches)
        expected = hl.unroll(target, start, mse, batches, hl.optim.SGD(lr))
        close(*(torch.autograd.grad(sets["0.bias"].sum(), lr) for sets in (run.sets, expected)))


def test_new_weights_do_not_cut_the_graph_of_the_optimizers_state(short):
    target, batches = hl.Target(mlp()), regression_batches(4)
    run = hl.Trainer(target, hl.repeat(target, 2), mse, ADAM)
    stepped(run, batches)
    run.sets = hl.repeat(target, 2)
    with refused():
        stepped(run, batches[:2])[-1].sum().backward()


def test_only_what_would_have_a_graph_requires_a_gradient(short, target_of):
    def with_extras(model, x, y):
        return mse(model, x, y), {"output": model(x), "logged": model(x).detach()}

    module, batches = mlp(), regression_batches(5)
    run = hl.Trainer(target_of(module), random_sets(module), with_extras, ADAM)
    losses, extra = stepped(run, batches)[-1]
    assert losses.requires_grad and not extra["logged"].requires_grad
    with refused():
        extra["output"].sum().backward()
    run.detach()
    losses, extra = stepped(run, batches)[-1]
    assert not any(t.requires_grad for t in (losses, *extra.values(), *run.sets.values()))


def test_steps_in_which_nothing_requires_a_gradient_do_not_count(short):
    target, batches = hl.Target(mlp()), regression_batches(3)
    run = hl.Trainer(target, torch.randn(2, target.layout.size), mse, hl.optim.SGD(0.1))
    stepped(run, batches * 2)
    start, lr = run.sets, torch.tensor(0.1, requires_grad=True)
    run.optimizer = hl.optim.SGD(lr)
    stepped(run, batches)
    expected = hl.unroll(target, start, mse, batches, run.optimizer)
    close(*(torch.autograd.grad(sets["0.bias"].sum(), lr) for sets in (run.sets, expected)))


def test_first_order_steps_count_only_if_they_have_a_graph(short):
    target, batches = hl.Target(mlp()), regression_batches(5)
    sets = random_sets(target.module)
    run = hl.Trainer(target, sets, mse, ADAM, first_order=True)
    stepped(run, batches)
    run.sets["0.bias"].sum().backward()
    assert sets["0.bias"].grad.eq(1).all()
    run.optimizer = ADAM.replace(lr=torch.tensor(0.1, requires_grad=True))
    stepped(run, batches)
    with refused():
        run.sets["0.bias"].sum().backward()


def test_a_trainer_is_freed_without_the_collector(short):
    module = mlp()
    run = hl.Trainer(hl.Target(module), random_sets(module), mse, ADAM)
    gc.disable()
    try:
        stepped(run, regression_batches(7))
        run.sets["0.bias"].zero_()
        memory = weakref.ref(run.sets["0.weight"].untyped_storage())
        del run
        assert memory() is None
    finally:
        gc.enable()


def test_a_tensor_that_only_a_graph_keeps_is_told_from_one_that_python_holds():
    leaf = torch.ones(1, requires_grad=True)
    reference = weakref.ref(leaf)
    assert is_held_in_python(reference)
    result = leaf.sin()
    assert is_held_in_python(reference)
    del leaf
    assert not is_held_in_python(reference)
    assert result.grad_fn.next_functions[0][0].variable.requires_grad
