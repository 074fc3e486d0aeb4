"""Sets whose modules differ in numbers and plain tensors, against those modules."""

import copy
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import (
    Lambda,
    close,
    gradients_of,
    mlp,
    native_target,
    needs_compiler,
    python_calls,
    snapshot,
)

Pair = namedtuple("Pair", "low high")


@dataclass(frozen=True, slots=True)
class Config:
    gain: float
    bounds: Pair


class Reverse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, gain):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.gain * gradient, None


def using(fn):
    """A maker of modules that apply `fn(hidden, value)`."""
    return lambda value: mlp(Lambda(lambda self, x: fn(x, self.value), value=value))


def with_hook(x, gain):
    x.register_hook(lambda gradient: gain * gradient) if x.requires_grad else None
    return x


def guarded_inverse(x, value):
    try:
        return x * (1 / value)
    except ZeroDivisionError:
        return x


def in_place(x, gain):
    x = x.clone()
    x *= gain
    return x.add_(gain).clamp_(max=gain)


FLOATS, INTS = [0.25, 1.5, 0.75, 0.25], [2, 1, 3, 2]
# All sets of these run together.
TOGETHER = {
    "leaky": (lambda v: mlp(nn.LeakyReLU(v)), [0, 0.1, 0.5, 1]),
    "leaky in place": (lambda v: mlp(nn.LeakyReLU(v, inplace=True)), FLOATS),
    "elu": (lambda v: mlp(nn.ELU(v)), FLOATS),
    "celu": (lambda v: mlp(nn.CELU(v)), FLOATS),
    "softplus": (lambda v: mlp(nn.Softplus(v, threshold=1)), INTS),
    "omega": (using(lambda x, v: torch.sin(v * x)), [30, 10, 5, 1]),
    "numpy": (using(lambda x, v: x / v), [*np.linspace(1, 2, 4)]),
    "arithmetic": (using(lambda x, v: (1 - v) * x + 2**-v - abs(v - 1) / x.exp()), FLOATS),
    "reflected": (using(lambda x, v: (v - x) + (x - v) ** 2 + v**x + x.abs() ** v), FLOATS),
    "clamp": (using(lambda x, v: x.clamp(-v, 0.2) + torch.clamp(x, max=v / 3)), FLOATS),
    "choice": (using(lambda x, v: torch.where(x > v / 5, x, v).masked_fill(x < 0, v)), FLOATS),
    "in place": (using(in_place), FLOATS),
    "isinstance": (using(lambda x, v: x * v if isinstance(v, float) else x), FLOATS),
    "same branch": (using(lambda x, v: x * v if v and 2 * v > 0 and v is not None else x), FLOATS),
    "tensor": (using(lambda x, v: x @ v), [*torch.randn(4, 4, 4, dtype=torch.float64)]),
    "nested": (
        lambda v: using(lambda x, c: (x * c["a"].gain).clamp(*c["a"].bounds) + c["b"][1])(
            {"a": Config(v, Pair(-v, 1.0)), "b": [0, v]}
        ),
        FLOATS,
    ),
}
# With how many groups they need.
APART = {
    "branch": (using(lambda x, v: x.sin() if v > 0.5 else x * v), FLOATS, 2),
    "math": (using(lambda x, v: x * math.sqrt(v)), FLOATS, 3),
    "numpy function": (using(lambda x, v: x * np.sqrt(v)), FLOATS, 3),
    "range": (using(lambda x, v: sum(x.roll(i, 1) for i in range(v))), INTS, 3),
    "shape": (using(lambda x, v: x + x[:, :v].reshape(-1, v).sum()), INTS, 3),
    "table": (using(lambda x, v: x * {0.25: 1, 1.5: 2, 0.75: 3}[v]), FLOATS, 3),
    "type": (using(lambda x, v: x * v if type(v) is float else x), FLOATS, 3),
    "constructor": (using(lambda x, v: x * torch.tensor([v, 1, 1, v])), FLOATS, 3),
    "caught": (using(lambda x, v: x * float(f"{v:.1f}")), FLOATS, 3),
    "division": (using(guarded_inverse), [0.0, 2.0, 0.5, 0.0], 3),
    "eps": (lambda v: mlp(nn.LayerNorm(4, eps=v)), FLOATS, 3),
    "momentum": (lambda v: mlp(nn.BatchNorm1d(4, momentum=v / 2)), FLOATS, 3),
    "function": (using(Reverse.apply), FLOATS, 3),
}


def check(target_of, make, values, own=0):
    modules, x = [make(value) for value in values], torch.randn(5, 3)
    template = modules[own] if isinstance(own, int) else make(own)
    target, sets, before = target_of(template), hl.stack(modules), snapshot(template)
    copies, names = copy.deepcopy(modules), list(target.layout.shapes)
    for _ in range(4):
        for twin in copies:
            twin.zero_grad()
        (expected := torch.stack([twin(x) for twin in copies])).sin().sum().backward()
        close(found := target(sets, x), expected)
        gradients = torch.autograd.grad(found.sin().sum(), [sets[name] for name in names])
        close(dict(zip(names, gradients, strict=True)), gradients_of(copies, names))
    close({name: sets[name][1] for name in copies[1].state_dict()}, copies[1].state_dict())
    assert snapshot(template) == before
    close(hl.to_module(target, sets, 2)(x), copies[2](x))
    return target, sets, x


@pytest.mark.parametrize("name", TOGETHER)
def test_settings_that_batch(target_of, name):
    target, sets, x = check(target_of, *TOGETHER[name])
    assert "groups:" not in target.explain(sets, x)


@needs_compiler
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", TOGETHER)
def test_they_run_natively_and_under_guards(name):
    target, sets, x = check(native_target, *TOGETHER[name])
    assert __file__ not in python_calls(lambda: target(sets, x))[1:]


@pytest.mark.parametrize("name", APART)
def test_sets_run_in_groups_where_the_code_reads_the_number(target_of, way, name):
    make, values, groups = APART[name]
    target, sets, x = check(target_of, make, values)
    if way != "loop":
        assert f"groups:   {groups}, " in target.explain(sets, x)


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("way", ["auto", "tiled"])
def test_a_hook_that_reads_the_number_in_backward(target_of):
    check(target_of, using(with_hook), FLOATS)


def test_new_values_take_their_own_branches():
    make, x = APART["branch"][0], torch.randn(5, 3)
    target = hl.Target(make(0.0))
    for values in [[0.1, 0.2]] * 5 + [[0.7, 0.8], [0.3, 0.9]] * 3:
        modules = [make(value) for value in values]
        close(target(hl.stack(modules), x), torch.stack([module(x) for module in modules]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["auto", "vmap"])
def test_a_number_changes_no_dtype(target_of, dtype):
    def fn(model, x):
        value = model[1].value
        return model(x).sum() * value, (x > 0) * value, x.long() * value, x / value, value

    torch.set_default_dtype(torch.float32)
    modules, x = [using(torch.mul)(v).to(dtype) for v in FLOATS], torch.randn(5, 3).to(dtype)
    found = target_of(modules[0]).map(hl.stack(modules), fn, x)
    expected = [*zip(*(fn(module, x) for module in modules), strict=True)]
    torch.testing.assert_close(found[:4], (*map(torch.stack, expected[:4]),))
    assert found[4].tolist() == FLOATS


def attending(p):
    layer = nn.TransformerEncoderLayer(4, 2, 8, p, batch_first=True)
    return nn.Sequential(nn.Linear(3, 4), layer, nn.Dropout(0.5))


def recurrent(p):
    lstm = nn.LSTM(3, 4, num_layers=2, dropout=p)
    return Lambda(lambda self, x: F.dropout(self.lstm(x)[0], 0.5, self.training), lstm=lstm)


@pytest.mark.parametrize(
    "make", [lambda p: mlp(nn.Dropout(p), nn.Dropout(0.5)), attending, recurrent]
)
def test_each_set_drops_as_it_would_among_sets_of_its_own_rate(target_of, make):
    rates, x = [0, 0.2, 0.6], torch.randn(2, 5, 3)
    modules = [make(p) for p in rates]
    target, sets = target_of(modules[0]), hl.stack(modules)
    torch.manual_seed(0)
    found = target(sets, x)
    assert "groups:" not in target.explain(sets, x)
    close(target.eval()(sets, x)[2], copy.deepcopy(modules[2]).eval()(x))
    target.train()
    for k, module in enumerate(modules):
        torch.manual_seed(0)
        close(found[k], hl.Target(module, backend="loop")(hl.stack([module] * 3), x)[k])


def test_sets_in_groups_draw_as_they_would_one_by_one(target_of):
    make = using(lambda x, p: F.dropout(x, p) + torch.randperm(4) if p > 0 else x + torch.rand(()))
    modules, x = [make(p) for p in (0.2, 0, 0.5, 0)], torch.randn(5, 3)
    found = []
    for target in (target_of(modules[0]), hl.Target(modules[0], backend="loop")):
        torch.manual_seed(0)
        found.append(target(hl.stack(modules), x))
    close(*found)


def test_a_loss_reads_the_settings_too(target_of):
    modules = [Lambda(lambda self, x: self.net(x), net=mlp(), smoothing=v) for v in (0, 0.1, 0.3)]
    x, y = torch.randn(5, 3), torch.randint(2, (5,))

    def loss_fn(model, x, y):
        return F.cross_entropy(model(x), y, label_smoothing=model.smoothing)

    target, sets = target_of(modules[0]), hl.stack(modules)
    close(target.loss(sets, loss_fn, x, y), torch.stack([loss_fn(m, x, y) for m in modules]))
    assert "groups:" not in target.explain(sets, loss_fn, x, y)


@pytest.mark.parametrize("name", ["leaky", "tensor"])
def test_modules_that_agree_with_each_other_but_not_with_the_target(name):
    make, values = TOGETHER[name]
    target, x = hl.Target(make(values[0] + 0.0)), torch.randn(5, 3)
    modules = [make(values[1]) for _ in range(3)]
    expected, sets = torch.stack([module(x) for module in modules]), hl.stack(modules)
    for _ in range(4):
        target(hl.stack([target.module] * 3), x)
    slices = {name: rows[:2] for name, rows in sets.items()}
    for refused in (sets, slices, hl.repeat(modules[0], 3)):
        with pytest.raises(ValueError, match="since they all agree, the sets do not hold it"):
            target(refused, x)
    close(hl.to_module(target, sets, 1)(x), expected[1])
    run = hl.Trainer(target, sets, lambda model: model(x).sum(), hl.optim.SGD(0.1))
    close(target({name: rows.clone() for name, rows in run.sets.items()}, x), expected)


@pytest.mark.parametrize("other", [nn.Tanh(), nn.Softmax(0), nn.Sequential(nn.Softmax(1))])
def test_modules_of_another_structure_than_the_targets_are_refused(other):
    target, x = hl.Target(nn.Sequential(nn.Linear(3, 2), other)), torch.randn(5, 3)
    modules = [nn.Sequential(nn.Linear(3, 2), nn.Softmax(1)) for _ in range(2)]
    for use in (lambda sets: target(sets, x), lambda sets: hl.to_module(target, sets, 0)):
        with pytest.raises(ValueError, match="the modules that these sets came from have"):
            use(hl.stack(modules))
    found = target([module.state_dict() for module in modules], x)
    close(found[1], other(modules[1][0](x)))


def test_the_targets_mode_hooks_and_caches_are_its_own():
    def forward(self, x):
        self.table = torch.arange(2.0) if self.table is None else self.table
        return self.net(x) + self.table

    modules = [Lambda(forward, net=nn.Linear(3, 2), table=None) for _ in range(3)]
    own, x = modules.pop().eval(), torch.randn(5, 3)
    own(x), own.register_forward_hook(lambda module, args, output: 2 * output)
    close(hl.Target(own)(hl.stack(modules), x)[1], 2 * modules[1](x))


def test_ints_beside_floats_are_refused_if_the_code_tells_them_apart():
    class Top(nn.Linear):
        def forward(self, x):
            return x[: self.keep if isinstance(self.keep, int) else round(self.keep * len(x))]

    modules = Top(1, 1), Top(1, 1)
    modules[0].keep, modules[1].keep = 1, 0.5
    with pytest.raises(ValueError, match="'keep' is an int in some modules and a float in others"):
        hl.stack(modules)


def test_what_the_forward_has_stored_is_carried_too():
    modules = [Lambda(lambda self, x: setattr(self, "last", x), net=mlp()) for _ in range(2)]
    for module in modules:
        module(torch.randn(2))
    found = hl.Target(modules[0]).map(copy.deepcopy(hl.stack(modules)), lambda model: model.last)
    close(found, torch.stack([module.last for module in modules]))


def test_a_later_change_to_the_targets_module_holds_for_all():
    make, x = TOGETHER["leaky"][0], torch.randn(5, 3)
    modules, target = [make(0.1), make(0.1)], hl.Target(make(0.1))
    sets = hl.stack(modules)
    for module in (target.module, *modules):
        module[1].negative_slope = 0.4
    close(target(sets, x), torch.stack([module(x) for module in modules]))


@pytest.mark.parametrize("name", ["omega", "tensor", "nested"])
def test_files_keep_them(tmp_path, name):
    make, values = TOGETHER[name]
    target, sets = hl.Target(make(values[0]).float()), hl.stack(make(v).float() for v in values)
    hl.save_sets(target, sets, tmp_path / "sets")
    close(hl.load_sets(tmp_path / "sets", target), sets, rtol=0, atol=0)


def test_layers_that_share_an_object_still_do():
    def make(gain):
        config = Config(gain, Pair(0, 1))
        return mlp(*(using(lambda x, c: x * c.gain)(config)[1] for _ in range(2)))

    target, sets, _ = check(hl.Target, make, FLOATS)
    module = hl.to_module(target, sets, 1)
    assert module[1].value is module[2].value and module[1].value.gain == 1.5


def test_a_write_to_a_sets_plain_tensor_goes_to_a_copy(target_of):
    make, x = using(lambda x, v: x + v.mul_(2)), torch.randn(5, 3)
    modules = [make(torch.randn(4)) for _ in range(3)]
    sets = hl.stack(modules)
    before = sets["1.value"].clone()
    close(target_of(modules[0])(sets, x), torch.stack([copy.deepcopy(m)(x) for m in modules]))
    close(sets["1.value"], before)


def test_one_can_be_given_by_hand_and_a_tensor_gets_a_gradient():
    module, x = mlp(nn.LeakyReLU(), using(torch.mul)(torch.ones(()))[1]), torch.randn(5, 3)
    target, slopes = hl.Target(module), torch.tensor([0.0, 0.5], dtype=torch.float32)

    def outputs(gains):
        return target(hl.repeat(module, 2) | {"1.negative_slope": slopes, "2.value": gains}, x)

    torch.autograd.gradcheck(outputs, torch.rand(2, requires_grad=True))
    found = outputs(torch.ones(2))[1]
    module[1].negative_slope = 0.5
    close(found, module(x))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"1.negative_slop": torch.ones(2)}, "no parameter or buffer.*1.negative_slope"),
        ({"1.negative_slope": torch.ones(2, 1)}, "need K real numbers"),
        ({"1.negative_slope": torch.ones(3)}, "unequal K"),
        ({"1.negative_slope": torch.ones(2, requires_grad=True)}, "Make that attribute a tensor"),
    ],
)
def test_bad_settings(extra, message):
    module = mlp(nn.LeakyReLU())
    with pytest.raises(ValueError, match=message):
        hl.Target(module)(hl.repeat(module, 2) | extra, torch.randn(5, 3))


def viewing(k):
    module = mlp()
    module.view = module[0].weight.detach().t()
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda k: nn.Conv1d(2, 2, 1, stride=k + 1),
        lambda k: nn.MultiheadAttention(4, k + 1),
        lambda k: using(torch.mul)(bool(k)),
        lambda k: using(torch.mul)([None, 0.5][k]),
        lambda k: using(torch.mul)(torch.ones(k + 1)),
        lambda k: using(torch.mul)((k * torch.eye(2)).to_sparse()),
        viewing,
    ],
)
def test_what_is_structure_is_refused(make):
    with pytest.raises(ValueError, match=r"modules\[0\] has .* but modules\[1\] has"):
        hl.stack([make(0), make(1)])


@needs_compiler
@pytest.mark.cpu_only
def test_in_float32_numbers_are_native_and_keep_their_digits():
    torch.set_default_dtype(torch.float32)
    make = using(lambda x, v: x * ((1 - v) * 1e7 / len(x)))
    modules = [make(1 - 1e-7 * k) for k in (1, 2, 3)]
    target, sets = native_target(modules[0]), hl.stack(modules)
    for length in range(3, 9):
        x = torch.randn(length, 3)
        torch.testing.assert_close(target(sets, x), torch.stack([module(x) for module in modules]))
