"""Python's state acts as it would in K copies, or the call is refused."""

import array
import copy
import itertools
import queue
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import hyperloss as hl
from tests.helpers import Lambda, close, copies_of, mlp, mse, random_sets, regression_batches

LIBRARY = torch.library.Library("drawing", "FRAGMENT")
BACKENDS = ["auto", "replay", "loop"]
in_turn = pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")


def seeded_globally(draw):
    np.random.seed(0), random.seed(0)
    return draw


SOURCES = {
    "numpy": lambda: seeded_globally(lambda: float(np.random.beta(1, 1))),
    "numpy array": lambda: seeded_globally(lambda: torch.from_numpy(np.random.randn(1)).sum()),
    "coin": lambda: seeded_globally(lambda: 1 + (random.random() < 0.3)),
    "Generator": lambda: partial(lambda rng: rng.normal(), np.random.default_rng(0)),
    "RandomState": lambda: np.random.RandomState(0).rand,
    "Random": lambda: random.Random(0).random,
    "iterator": lambda: partial(next, iter(torch.arange(1.0, 99))),
    "count": lambda: itertools.count(1).__next__,
    "generator function": lambda: partial(next, (n // 3 + 1 for n in range(99))),
}


@in_turn
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("source", SOURCES)
def test_the_sets_take_their_draws_and_items_in_turn(source, backend):
    def loss_fn(model, x):
        return take() * model(x).square().mean()

    module, x = mlp(nn.BatchNorm1d(4)), torch.randn(5, 3)
    sets, target, take = random_sets(module), hl.Target(module, backend=backend), SOURCES[source]()
    assert "set by set" in target.explain(sets, loss_fn, x) or source == "coin"
    found = torch.cat([target.loss(sets, loss_fn, x) for _ in range(3)])
    after, take = take(), SOURCES[source]()
    close(found, torch.stack([loss_fn(twin, x) for twin in copies_of(module, sets) * 3]))
    assert after == take()


def noisy(model, x):
    return model(x).sum() * np.random.rand()


def test_the_warning_and_the_error_name_the_generator():
    module, x = mlp(), torch.randn(5, 3)
    with pytest.warns(hl.BatchingWarning, match=r"numpy\.random"):
        hl.Target(module).loss(random_sets(module), noisy, x)
    with pytest.raises(hl.BatchingError, match=r"numpy\.random"):
        hl.Target(module, backend="vmap").loss(random_sets(module), noisy, x)
    with pytest.raises(RuntimeError, match='randomness="error"'):
        hl.Target(module, randomness="error").loss(random_sets(module), noisy, x)


@in_turn
def test_the_same_draws_on_request():
    module, x = mlp(), torch.randn(5, 3)
    target = hl.Target(module, randomness="same")
    first, second = (target.loss(hl.repeat(module, 3), noisy, x) for _ in range(2))
    assert len(first.unique()) == len(second.unique()) == 1
    assert first[0] != second[0]


@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_a_draw_that_begins_later(backend):
    def loss_fn(model, x):
        noise = np.random.randn(5, 3) if options.noisy else np.zeros((5, 3))
        return model(x + torch.from_numpy(noise)).sum()

    module, x, options = mlp(), torch.randn(5, 3), SimpleNamespace(noisy=False)
    target, sets = hl.Target(module, backend=backend), hl.repeat(module, 3)
    for _ in range(2):
        assert len(target.loss(sets, loss_fn, x).unique()) == 1
    options.noisy = True
    with pytest.warns(hl.BatchingWarning):
        assert len(target.loss(sets, loss_fn, x).unique()) == 3


@in_turn
def test_members_train_on_their_own_draws():
    module, x = mlp(), torch.randn(5, 3)
    sets = random_sets(module)
    np.random.seed(0)
    with torch.no_grad():
        trained = hl.unroll(hl.Target(module), sets, noisy, [(x,)] * 3, hl.optim.SGD(0.1))
    np.random.seed(0)
    copies = copies_of(module, sets)
    for twin in copies * 3:
        twin.zero_grad()
        noisy(twin, x).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
    close(trained["0.weight"], torch.stack([twin[0].weight for twin in copies]))


@in_turn
def test_a_custom_operator_that_draws():
    LIBRARY.define("noise(Tensor x) -> Tensor")
    LIBRARY.impl("noise", lambda x: torch.rand_like(x), "CPU")

    def draws(randomness):
        target = hl.Target(nn.Linear(1, 1), randomness=randomness)
        return target.map(torch.ones(3, 2), lambda m: torch.ops.drawing.noise(torch.ones(())))

    assert len(draws("different").unique()) == 3
    assert len(draws("same").unique()) == 1


class Annealed:
    step = 0

    def __call__(self):
        self.step += 1
        return self.step


def filled_queue():
    items = queue.SimpleQueue()
    for n in range(1, 99):
        items.put(n)
    return items.get


@pytest.mark.parametrize("backend", ["auto", "replay", "vmap"])
@pytest.mark.parametrize(
    "source",
    [
        Annealed,
        filled_queue,
        lambda: [*range(99, 0, -1)].pop,
        lambda: partial(torch.ones(()).add_, 1),
    ],
)
def test_other_state_outside_the_module_is_refused(source, backend):
    module, take = mlp(), source()
    target = hl.Target(module, backend=backend)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"changes (.step|.take|something).* as it runs"):
            target.loss(random_sets(module), lambda m: m(torch.ones(3) * take()).sum())


class LazyPenalty:
    step, weight = 0, 0.0

    def __call__(self, model):
        self.step = self.step + 1
        if self.step % 16 == 0:
            self.weight = 1.0
        return model(torch.ones(3)).sum() * (1 + self.weight)


@pytest.mark.parametrize("backend", ["auto", "vmap"])
@pytest.mark.parametrize("is_object", [False, True])
def test_a_counter_outside_the_module_that_would_matter_later_is_refused(is_object, backend):
    def switching(model):
        nonlocal step
        step += 1
        return model(torch.ones(3)).sum() * (2 if step > 1000 else 1)

    module, step, loss_fn = mlp(), 0, LazyPenalty() if is_object else switching
    target = hl.Target(module, backend=backend)
    for _ in range(2):
        with pytest.raises(ValueError, match="changes 'step' as it runs"):
            target.loss(random_sets(module), loss_fn)


class Meter:
    total = count = mean = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        self.mean = self.total / self.count if self.count > 0 else 0


def test_logging_changes_nothing_and_stays_batched(tmp_path):
    def loss_fn(model, x):
        log.append(len(x))
        meter.add(len(x))
        counts["calls"] += 1
        if counts["calls"] == 1 or (counts["calls"] % 2 == 0 and len(log) < 100):
            print(counts["calls"], meter.mean, file=file)
        return model(x).sum()

    module, log, counts, meter = mlp(), [], {"calls": 0}, Meter()
    with open(tmp_path / "log", "w") as file:
        assert "set by set" not in hl.Target(module).explain(
            random_sets(module), loss_fn, torch.ones(3)
        )


@pytest.mark.parametrize(
    ("source", "forward"),
    [
        (np.random.default_rng(0), lambda m, x: m.fc(x) * m.source.normal()),
        (itertools.count(), lambda m, x: m.fc(x) * next(m.source)),
    ],
)
def test_a_generator_or_iterator_on_the_module_is_refused_and_left_alone(source, forward):
    module = Lambda(forward, fc=nn.Linear(3, 2), source=source)
    twin, x = copy.deepcopy(module), torch.ones(3)
    with pytest.raises(ValueError, match=r"`source`, an? .* on the module"):
        hl.Target(module)(random_sets(module), x)
    close(module(x), twin(x))


def test_each_set_has_its_own_numpy_arrays(target_of):
    def forward(model, x, given):
        model.seen += len(x)
        model.nested["totals"][0] += 1
        given *= 2
        return model.fc(x) * float(model.seen[0] + model.nested["totals"][0] + given[0])

    nested, given = {"totals": np.ones(1)}, np.ones(1)
    module = Lambda(forward, fc=nn.Linear(3, 2), seen=np.zeros(1), nested=nested)
    target, sets, x = target_of(module), random_sets(module), torch.randn(5, 3)
    for start in range(3):
        module.seen[0] = start
        expected = torch.stack([twin(x, given.copy()) for twin in copies_of(module, sets)])
        close(target(sets, x, given), expected)
        assert [module.seen[0], nested["totals"][0], given[0]] == [start, 1, 1]


@pytest.mark.parametrize("make", [bytearray, partial(array.array, "d")])
def test_each_set_has_its_own_python_arrays(make, target_of):
    def forward(model, x, given):
        model.seen[0] += 1
        given[0] *= 2
        return model.fc(x) * (model.seen[0] + given[0])

    module, given = Lambda(forward, fc=nn.Linear(3, 2), seen=make([0])), make([1])
    target, sets, x = target_of(module), random_sets(module), torch.randn(5, 3)
    for start in range(3):
        module.seen[0] = start
        expected = torch.stack([twin(x, make([1])) for twin in copies_of(module, sets)])
        close(target(sets, x, given), expected)
        assert [module.seen[0], given[0]] == [start, 1]


class Stateful(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.net, self.use = mlp(), use
        self.calls, self.last, self.scale, self.history, self.notes = 0, None, None, [], {"n": 0}
        self.array, self.tensor = np.zeros(1), torch.zeros(())
        self.register_buffer("previous", None)

    def forward(self, x):
        return self.use(self, x, self.net(x))


def only_stores(model, x, h):
    model.last = h.detach()
    model.calls += 1
    model.history.append(h.shape)
    model.notes["n"] = len(x)
    if model.calls % 1000 == 0:
        print(model.calls, model.last)
    return h


def scratch(model, x, h):
    model.last = h.tanh()
    return h * model.last


def cache(model, x, h):
    if model.scale is None:
        model.scale = torch.linspace(1, 2, 2)
    return h * model.scale


def warm_up(model, x, h):
    model.calls += 1
    return h * min(1, model.calls / 10)


def late_switch(model, x, h):
    model.calls += 1
    return 2 * h if model.calls > 4 else h


def gradient_only(model, x, h):
    model.calls += 1
    return h.detach() + model.calls * (h - h.detach())


def recurrent(model, x, h):
    h = h if model.last is None else h + model.last
    model.last = h.detach()
    return h


def first_batch(model, x, h):
    if model.scale is None:
        model.scale = x.std()
    return h / model.scale


def in_a_dict(model, x, h):
    model.notes["n"] += 1
    return h * model.notes["n"]


def in_an_array(model, x, h):
    model.array += 1
    return h * float(model.array[0])


def in_a_tensor(model, x, h):
    return h * model.tensor.add_(1)


def in_an_empty_buffer(model, x, h):
    h = h if model.previous is None else h + model.previous
    model.previous = h.detach()
    return h


def statistics(model, x, h):
    if model.training:
        model.tensor = 0.9 * model.tensor + 0.1 * h.detach().mean()
        return h
    return h - model.tensor


def train(module, sets, batches, backend="auto"):
    with torch.no_grad():
        return hl.unroll(hl.Target(module, backend=backend), sets, mse, batches, hl.optim.SGD(0.1))


@pytest.mark.parametrize("backend", ["auto", "vmap"])
@pytest.mark.parametrize("use", [only_stores, scratch, cache])
def test_what_is_stored_to_no_effect_trains_batched(use, backend):
    module, batches = Stateful(use), regression_batches(3)
    sets = random_sets(module)
    copies = copies_of(module, sets)
    for twin, batch in itertools.product(copies, batches):
        twin.zero_grad()
        mse(twin, *batch).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
    trained = train(module, sets, batches, backend)
    close(trained["net.0.weight"], torch.stack([twin.net[0].weight for twin in copies]))


@pytest.mark.parametrize("backend", ["auto", "vmap"])
@pytest.mark.parametrize(
    ("use", "name"),
    [
        (warm_up, "calls"),
        (late_switch, "calls"),
        (gradient_only, "calls"),
        (recurrent, "last"),
        (first_batch, "scale"),
        (in_a_dict, "notes"),
        (in_an_array, "array"),
        (in_a_tensor, "tensor"),
        (statistics, "tensor"),
        (in_an_empty_buffer, "previous"),
    ],
)
def test_training_that_depends_on_what_was_stored_is_refused(use, name, backend):
    module = Stateful(use)
    with pytest.raises(ValueError, match=f"stores '{name}' on itself"):
        train(module, random_sets(module), regression_batches(6), backend)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Stateful(only_stores),
        lambda: mlp(nn.utils.weight_norm(nn.Linear(4, 4))),
        lambda: Lambda(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(3, 2)),
    ],
)
def test_steps_that_only_store_run_the_code_once(make):
    module, runs = make(), []
    module.register_forward_hook(lambda *_: runs.append(1))
    with torch.no_grad():
        run = hl.Trainer(hl.Target(module), random_sets(module), mse, hl.optim.SGD(0.1))
        for batch in regression_batches(3):
            runs.clear()
            run.step(*batch)
    assert len(runs) == 1


def hooked(gain):
    module = mlp()
    module[0].register_forward_hook(lambda layer, args, output: gain * output)
    return module


def of_its_own_class(omega):
    class Sine(nn.Module):
        def forward(self, x):
            return (omega * x).sin()

    return mlp(Sine())


def holding(value):
    return Lambda(None, net=mlp(), value=value)


SWEEPS = {
    "1.__class__": lambda k: mlp([nn.ReLU(), nn.GELU()][k]),
    "3.__class__": lambda k: nn.Sequential(*mlp(), *[nn.Tanh()] * k),
    "1.training": lambda k: nn.Sequential(nn.Linear(3, 3), nn.Dropout().train(bool(k))),
    "0._forward_hooks": hooked,
    "class": of_its_own_class,
    "array": lambda k: holding(np.full(2, k)),
    "function": lambda k: holding([F.relu, F.gelu][k]),
    "builtin": lambda k: holding([torch.sin, torch.cos][k]),
    "closure": lambda k: holding(lambda x: k * x),
    "partial": lambda k: holding(partial(F.leaky_relu, negative_slope=k)),
    "config": lambda k: holding(SimpleNamespace(sizes={"a": [1, str(k)]})),
    "unregistered layer": lambda k: holding([nn.LeakyReLU(k)]),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_stack_refuses_what_sets_cannot_hold(name):
    make = SWEEPS[name]
    assert all(len(rows) == 2 for rows in hl.stack([make(1), make(1)]).values())
    with pytest.raises(ValueError, match=rf"For '{name if '.' in name else '.*'}', modules\[0\]"):
        hl.stack([make(0), make(1)])


def used(module):
    module(torch.randn(random.randint(1, 9), 3))
    return module


def test_a_function_that_reads_what_stack_left_out_is_refused():
    modules, x = [used(Stateful(only_stores)) for _ in range(3)], torch.randn(5, 3)
    target, sets = hl.Target(modules[0]), hl.stack(modules)
    with pytest.raises(ValueError, match="reads 'last', in which the stacked modules differed"):
        target.loss(sets, lambda model: model.last.sum())
    close(target(sets, x), torch.stack([module(x) for module in modules]))
    states = [module.state_dict() for module in modules]  # What the error suggests.
    found = target.loss(states, lambda model, x: model(x).sum() + model.last.sum(), x)
    close(found, torch.stack([2 * module(x).sum() for module in modules]))


def masked():
    module = mlp()
    hl.pruning.apply_mask(module, {"0.weight": torch.rand(4, 3) < 0.5})
    return used(module)


def refers_to_itself():
    module = mlp()
    module.extras = [module[0], module[0].weight, module.forward, threading.Lock(), float("nan")]
    return module


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: used(Stateful(only_stores)),
        lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
        lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: prune.random_unstructured(nn.Linear(3, 2), "weight", 0.5),
        lambda: prune.l1_unstructured(nn.Linear(3, 2), "weight", random.random()),
        masked,
        lambda: nn.LSTM(3, 2),
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        refers_to_itself,
    ],
)
def test_stack_takes_modules_that_are_built_alike(make):
    assert all(len(rows) == 3 for rows in hl.stack(make() for _ in range(3)).values())
