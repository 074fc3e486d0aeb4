"""From inside a call, the model cannot be told from a copy of the module."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import (
    Lambda,
    call,
    check_against_copies,
    close,
    copies_of,
    mlp,
    native_target,
    needs_native,
    random_sets,
)


def penalty(model):
    return sum(p.square().sum() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sets_want", [False, True])
def test_flags_are_the_modules_own(target_of, context, sets_want):
    module = mlp()
    target = target_of(module)
    sets = {name: t.detach().requires_grad_(sets_want) for name, t in random_sets(module).items()}
    for frozen in (module[0], module[2].bias):
        frozen.requires_grad_(False)
        expected = torch.stack([penalty(twin) for twin in copies_of(module, sets)])
        with context():
            close(target.loss(sets, penalty), expected)


def test_parameters_are_leaf_parameters_with_their_attributes(target_of):
    def describe(model):
        weight = model.get_parameter("0.weight")
        assert type(weight) is nn.Parameter and weight.is_leaf
        assert weight.grad_fn is None and weight.grad is None
        return weight.sum() * getattr(weight, "scale", 1.0)

    module = mlp()
    target, sets = target_of(module), random_sets(module)
    close(target.loss(sets, describe), sets["0.weight"].sum((1, 2)))
    module[0].weight.scale = 3.0
    close(target.loss(sets, describe), 3 * sets["0.weight"].sum((1, 2)))


def test_low_rank_weights_are_parameters():
    target = hl.Target(mlp())
    sets = hl.heads.LowRank(target, 2, rank=1)(torch.randn(3, 2))
    count = target.map(sets, lambda m: sum(isinstance(p, nn.Parameter) for p in m.parameters()))
    assert count == 4


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return 2 * result if func is F.linear else result


def test_a_parameter_keeps_its_class(target_of):
    module = nn.Linear(3, 2)
    module.weight = Doubling(module.weight.detach())
    check_against_copies(target_of(module), call, torch.randn(4, 3))


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("sets_want", [False, True])
def test_a_gradient_in_the_parameters_whatever_the_sets_want(context, sets_want):
    @torch.enable_grad()
    def gradient_norm(model, x):
        gradients = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        return sum(gradient.square().sum() for gradient in gradients)

    module, x = mlp(), torch.randn(4, 3)
    sets = {name: t.detach().requires_grad_(sets_want) for name, t in random_sets(module).items()}
    expected = torch.stack([gradient_norm(twin, x) for twin in copies_of(module, sets)])
    with context():
        close(hl.Target(module).loss(sets, gradient_norm, x), expected)


def test_freezing_inside_a_call(target_of):
    def loss(model, x):
        model[0].requires_grad_(False)
        return model(x).sum() + penalty(model)

    module, x = mlp(), torch.randn(4, 3)
    sets = random_sets(module)
    with torch.no_grad():
        expected = torch.stack([loss(twin, x) for twin in copies_of(module, sets)])
        close(target_of(module).loss(sets, loss, x), expected)
    with pytest.raises(RuntimeError, match="turns off a parameter's `requires_grad`"):
        target_of(module).loss(sets, loss, x)
    assert all(parameter.requires_grad for parameter in module.parameters())


class Option:
    def __init__(self, name):
        self.name = name


FAST, SLOW, RELU, DEFAULTS = Option("fast"), Option("slow"), nn.ReLU(), {"depth": 1}
GAINS = {FAST: 10.0}

# Each gives attributes for a module with a `layer`, and a test that is true of that module.
IDENTITIES = {
    "layer as key": (lambda m: {"t": {m.layer: 1}}, lambda m: m.layer in m.t),
    "parameter as key": (lambda m: {"t": {m.layer.bias: 1}}, lambda m: m.layer.bias in m.t),
    "tuple as key": (lambda m: {"t": {(m.layer, "a"): 1}}, lambda m: (m.layer, "a") in m.t),
    "id as key": (lambda m: {"t": {id(m.layer): 1}}, lambda m: id(m.layer) in m.t),
    "set of ids": (lambda m: {"t": {id(m.layer.bias)}}, lambda m: id(m.layer.bias) in m.t),
    "set of layers": (lambda m: {"t": {m.layer}}, lambda m: m.layer in m.t),
    "weak keys": (
        lambda m: {"t": weakref.WeakKeyDictionary({m.layer: 1})},
        lambda m: m.layer in m.t,
    ),
    "weak reference": (lambda m: {"t": weakref.ref(m.layer)}, lambda m: m.t() is m.layer),
    "own object as key": (
        lambda m: {"key": (key := Option("own")), "t": {key: 1}},
        lambda m: m.key in m.t,
    ),
    "global object": (lambda m: {"mode": FAST}, lambda m: m.mode is FAST),
    "key of a global": (lambda m: {"mode": FAST}, lambda m: m.mode in GAINS),
    "global dict": (lambda m: {"options": DEFAULTS}, lambda m: m.options is DEFAULTS),
    "global layer": (lambda m: {"activation": RELU}, lambda m: m.activation is RELU),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_identity_holds(target_of, name):
    attributes, holds = IDENTITIES[name]

    def make():
        module = Lambda(lambda m, x: m.layer(x) * (10 if holds(m) else 1), layer=nn.Linear(3, 2))
        for key, value in attributes(module).items():
            setattr(module, key, value)
        assert holds(module)
        return module

    check_against_copies(target_of(make()), call, torch.randn(4, 3), make=make)


def test_identity_follows_a_variable_that_changes(target_of):
    module = Lambda(lambda m: m.layer.bias * (m.mode is wanted), layer=nn.Linear(1, 2), mode=FAST)
    target, sets = target_of(module), random_sets(module)
    for wanted in (SLOW, FAST, SLOW):
        close(target(sets), sets["layer.bias"] * (wanted is FAST))


def test_identity_of_arguments(target_of):
    module = Lambda(lambda m, a, b: m.layer.bias * (a is m.task and b is FAST))
    module.layer, module.task = nn.Linear(1, 2), Option("own")
    sets = random_sets(module)
    close(target_of(module)(sets, module.task, b=FAST), sets["layer.bias"])


def test_an_object_that_no_code_names_is_still_private(target_of):
    def forward(m):
        m.state.name = "changed"
        return m.layer.bias

    module = Lambda(forward, layer=nn.Linear(1, 2), state=Option("own"))
    target_of(module)(random_sets(module))
    assert module.state.name == "own"


class Batch:
    """A container that says how it is pickled, as those of graph libraries do."""

    def __init__(self, **tensors):
        self.tensors = tensors

    def __getitem__(self, key):
        return self.tensors[key]

    def __setitem__(self, key, value):
        self.tensors[key] = value

    def __getstate__(self):
        return vars(self)


def test_a_container_that_is_passed_in_is_private(target_of):
    def update(model, batch):
        batch["h"] = model(batch["h"])
        return batch["h"]

    module, x = nn.Linear(3, 3), torch.randn(4, 3)
    sets, batch = random_sets(module), Batch(h=x)
    expected = torch.stack([twin(x) for twin in copies_of(module, sets)])
    close(target_of(module).map(sets, update, batch), expected)
    assert batch["h"] is x


@pytest.mark.parametrize("per_set", [False, True])
def test_tensordicts_as_arguments_results_and_sets(target_of, per_set):
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    copies = [TensorDictModule(nn.Linear(3, 3), ["h"], [("next", "h")]) for _ in range(4)]
    x = torch.randn(4, 5, 3) if per_set else torch.randn(5, 3)
    batch = TensorDict({"h": x}, x.shape[:-1], names=["set", "row"][-x.ndim + 1 :])
    expected = torch.stack(
        [m((batch[k] if per_set else batch).clone()) for k, m in enumerate(copies)]
    )
    target = target_of(copies[0])
    found = target(TensorDict.from_modules(*copies), hl.PerSet(batch) if per_set else batch)
    assert found.batch_size == found["next"].batch_size == (4, 5)
    assert found.names == [None, "row"] and list(batch.keys()) == ["h"]
    close(found.to_dict(), expected.to_dict())


class TestNatively:
    pytestmark = needs_native

    def test_questions_about_parameters_and_objects_are_recorded(self):
        module = Lambda(lambda m: penalty(m) * GAINS[m.mode], layers=mlp(), mode=FAST)
        module.layers[0].requires_grad_(False)

        def make():
            twin = Lambda(module.fn, layers=mlp(), mode=FAST)
            twin.layers[0].requires_grad_(False)
            return twin

        check_against_copies(native_target(module), call, make=make)


def test_a_parameter_may_be_assigned_to_another_layer(target_of):
    def tied(model, x):
        model[1].weight = model[0].weight
        return model(x)

    module, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(5, 3)
    sets = random_sets(module)
    expected = torch.stack([tied(twin, x) for twin in copies_of(module, sets)])
    close(target_of(module).map(sets, tied, x), expected)
    assert module[1].weight is not module[0].weight


def doubles_the_first(model, first, second):
    first.mul_(2)
    return model(second)


@pytest.mark.parametrize("mark", [lambda x: x[0], hl.PerSet])
def test_a_write_to_arguments_that_overlap_is_refused(target_of, mark):
    module, x = mlp(), torch.randn(3, 8, 3)
    target, sets = target_of(module), random_sets(module)
    # Rows that alternate are apart, and give a record that the overlapping ones would match.
    found = target.map(sets, doubles_the_first, mark(x[:, :6:2]), mark(x[:, 1:7:2]))
    close(found, target(sets, mark(x[:, 1:7:2])))
    with pytest.raises(ValueError, match="shares its memory"):
        target.map(sets, doubles_the_first, mark(x[:, :6:2]), mark(x[:, 2::2]))


def test_a_write_to_a_buffer_with_a_view_is_refused(target_of):
    def forward(model, x):
        model.memory.copy_(x)
        return model.layer(model.last)

    module = Lambda(forward, layer=mlp(), memory=nn.Buffer(torch.zeros(4, 3)))
    module.last = module.memory[-1]
    with pytest.raises(ValueError, match="shares its memory"):
        target_of(module)(random_sets(module), torch.randn(4, 3))


def test_a_buffer_that_is_passed_in_is_not_the_copys(target_of):
    def drift(model, x, before):
        return model(x).sum() + (model.running_mean - before).sum()

    module, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    sets = random_sets(module)
    expected = [drift(twin, x, module.running_mean) for twin in copies_of(module, sets)]
    close(target_of(module).map(sets, drift, x, module.running_mean), torch.stack(expected))
