"""A hot call runs none of the user's Python, and yet nothing that the code reads is ever stale."""

import abc
import argparse
import copy
import dataclasses
import enum
import functools
import gc
import logging
import math
import subprocess
import sys
import time
import types
import weakref
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hyperloss as hl
from tests.helpers import close, copies_of, mlp, mse, needs_native, python_calls, random_sets

pytestmark = needs_native

PRELUDE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)
    def forward(self, x):
        return self.fc(x)
net, x = Net(), torch.randn(4, 3)
"""
NAMES = {
    **{m.__name__: m for m in (argparse, dataclasses, enum, functools, logging, math, time, types)},
    **{"torch": torch, "nn": nn, "F": F, "np": np, "hl": hl, "sys": sys, "abc": abc},
    **{"namedtuple": namedtuple, "OrderedDict": OrderedDict},
}


class Notebook:
    """Cells that share their global variables. `loss(model, x)` is evaluated at 3 sets of `net`."""

    def __init__(self, cell, backend="auto"):
        self.variables = {"__name__": "notebook", **NAMES}
        self.run(PRELUDE + cell)
        self.target = hl.Target(self.variables["net"], backend=backend)
        self.sets = random_sets(self.target.module)

    def run(self, cell):
        exec(compile(cell, "<cell>", "exec"), self.variables)

    def losses(self):
        return self.target.loss(self.sets, self.variables["loss"], self.variables["x"])

    def explain(self):
        return self.target.explain(self.sets, self.variables["loss"], self.variables["x"])

    def runs_python(self):
        return any(file == "<cell>" for file in python_calls(self.losses))

    def check(self):
        """Against copies of the module. Returns the losses."""
        loss, x = self.variables["loss"], self.variables["x"]
        copies = copies_of(self.target.module, self.sets)
        expected = torch.stack([loss(twin, x) for twin in copies])
        expected.sum().backward()
        found = self.losses()
        close(found, expected)
        gradient = torch.autograd.grad(found.sum(), self.sets["fc.weight"])[0]
        close(gradient, torch.stack([twin.fc.weight.grad for twin in copies]))
        return found.detach()

    def warm_up(self):
        for _ in range(4):
            before = self.check()
        return before


def scaled_by(expression, setup=""):
    return f"{setup}\ndef loss(model, x): return (model(x) * ({expression})).sin().sum()\n"


PLAIN = scaled_by("1")
CONFIG = "class Config:\n    gain = 2.0\nconfig = Config()"
# The first cell, and one that changes what its code computes.
CHANGES = {
    "global": (scaled_by("gain", "gain = 2.0"), "gain = 3.0"),
    "int to bool": (scaled_by("2 if gain is True else 3", "gain = 1"), "gain = True"),
    "sign of zero": (scaled_by("math.copysign(2, gain)", "gain = 0.0"), "gain = -0.0"),
    "shadowed built-in": (scaled_by("abs(-2)"), "abs = lambda value: 5"),
    "NumPy scalar": (scaled_by("np.sqrt(gain)", "gain = np.float64(2)"), "gain = np.float64(5)"),
    "string": (scaled_by("len(kind)", "kind = 'ab'"), "kind = 'abc'"),
    "global tensor": (scaled_by("gain", "gain = torch.randn(2)"), "gain = torch.randn(2)"),
    "tensor in place": (scaled_by("gain", "gain = torch.randn(2)"), "gain.mul_(2)"),
    "tensor's data": (scaled_by("gain", "gain = torch.randn(2)"), "gain.data = torch.randn(2)"),
    "tensor's shape": (scaled_by("len(gain)", "gain = torch.ones(2)"), "gain.resize_(3)"),
    "tensor's value": (scaled_by("gain.max().item()", "gain = torch.rand(2)"), "gain += 1"),
    "branch on a tensor": (scaled_by("2 if on else 3", "on = torch.tensor(True)"), "on.zero_()"),
    "shared work": (scaled_by("gain.exp().cumsum(0)", "gain = torch.rand(2)"), "gain += 1"),
    "shape from values": (
        scaled_by("len(gain[gain > 0])", "gain = torch.tensor([1.0, -1, 1])"),
        "gain.abs_()",
    ),
    "tensor over an array": (
        scaled_by("gain", "array = np.ones(2); gain = torch.from_numpy(array)"),
        "array *= 2",
    ),
    "tensor's attribute": (
        scaled_by("getattr(gain, 'extra', 2)", "gain = torch.ones(2)"),
        "gain.extra = 3",
    ),
    "tensor's grad": (
        scaled_by("2 if gain.grad is None else 3", "gain = torch.ones(2, requires_grad=True)"),
        "gain.grad = torch.ones(2)",
    ),
    "registered with an ABC": (
        scaled_by("2 if isinstance(config, Kind) else 3", f"{CONFIG}\nclass Kind(abc.ABC): pass"),
        "Kind.register(Config)",
    ),
    "argument": (PLAIN, "x = torch.randn(4, 3)"),
    "argument's shape": (PLAIN, "x = torch.randn(5, 3)"),
    "argument's strides": (PLAIN, "x = torch.randn(3, 4).T"),
    "argument is a global": (scaled_by("2 if x is other else 3", "other = x.clone()"), "x = other"),
    "closure": (
        "def make(gain):\n"
        "    def loss(model, x): return (gain * model(x)).sin().sum()\n"
        "    return loss\n"
        "loss = make(2.0)",
        "loss.__closure__[0].cell_contents = 3.0",
    ),
    "new closure": (
        "def make(gain): return lambda model, x: (gain * model(x)).sin().sum()\nloss = make(2.0)",
        "loss = make(3.0)",
    ),
    "default": (
        "def loss(model, x, gain=2.0): return (gain * model(x)).sin().sum()",
        "loss.__defaults__ = (3.0,)",
    ),
    "keyword default": (
        "def loss(model, x, *, gain=2.0): return (gain * model(x)).sin().sum()",
        "loss.__kwdefaults__['gain'] = 3.0",
    ),
    "mutable default": (
        "gains = [2.0]\ndef loss(model, x, own=gains): return (own[0] * model(x)).sin().sum()",
        "gains[0] = 3.0",
    ),
    "partial": (
        "loss = functools.partial(lambda model, x, gain: (gain * model(x)).sin().sum(), gain=2.0)",
        "loss.keywords['gain'] = 3.0",
    ),
    "function's attribute": (scaled_by("loss.gain") + "loss.gain = 2.0", "loss.gain = 3.0"),
    "helper defined again": (scaled_by("gain()", "def gain(): return 2"), "def gain(): return 3"),
    "helper's code": (
        scaled_by("gain()", "def gain(): return 2"),
        "gain.__code__ = (lambda: 3).__code__",
    ),
    "helper's global": (scaled_by("gain()", "def gain(): return value\nvalue = 2"), "value = 3"),
    "global in a comprehension": (scaled_by("sum(gain for _ in 'ab')", "gain = 2"), "gain = 3"),
    "decorated helper": (
        scaled_by("gain()", "value = 2\n@torch.no_grad()\ndef gain(): return value"),
        "value = 3",
    ),
    "list item": (scaled_by("gains[1][0]", "gains = [0, [2.0]]"), "gains[1][0] = 3.0"),
    "list length": (scaled_by("len(gains)", "gains = [0]"), "gains.append(0)"),
    "empty list": (scaled_by("1 + len(gains)", "gains = []"), "gains.append(0)"),
    "dict item": (scaled_by("gains['a']", "gains = {'a': 2}"), "gains['a'] = 3"),
    "dict key": (scaled_by("gains.get('b', 5)", "gains = {'a': 2}"), "gains['b'] = gains.pop('a')"),
    "dict order": (
        scaled_by("next(iter(gains.values()))", "gains = OrderedDict(a=2, b=3)"),
        "gains.move_to_end('a')",
    ),
    "set": (scaled_by("2 if 'a' in on else 3", "on = {'a'}"), "on.clear(); on.add('b')"),
    "two names for one list": (scaled_by("2 if a is b else 3", "a, b = [1], [1]"), "a = b"),
    "named tuple": (
        scaled_by("pair.b", "Pair = namedtuple('Pair', 'a b'); pair = Pair(1, 2)"),
        "pair = Pair(1, 3)",
    ),
    "class attribute": (scaled_by("config.gain", CONFIG), "Config.gain = 3.0"),
    "attribute over the class's": (scaled_by("config.gain", CONFIG), "config.gain = 3.0"),
    "property over an attribute": (
        scaled_by("config.own", CONFIG + "; config.own = 2"),
        "Config.own = property(lambda self: 3)",
    ),
    "object's class": (
        scaled_by("config.gain", CONFIG),
        "config.__class__ = type('Other', (), {'gain': 3.0})",
    ),
    "class's bases": (
        scaled_by("Child.gain", CONFIG + "\nclass Child(Config): pass"),
        "Child.__bases__ = (type('Other', (), {'gain': 3.0}),)",
    ),
    "class's name": (scaled_by("len(Config.__name__)", CONFIG), "Config.__name__ = 'C'"),
    "list on a class": (
        scaled_by("Config.all[0]", CONFIG + "; Config.all = [2]"),
        "Config.all[0] = 3",
    ),
    "special method": (scaled_by("2 if config else 3", CONFIG), "Config.__len__ = lambda self: 0"),
    "what a special method reads": (
        scaled_by("config[0]", CONFIG + "; Config.__getitem__ = lambda self, i: value; value = 2"),
        "value = 3",
    ),
    "computed name": (
        scaled_by("getattr(config, 'o' + kind)", CONFIG + "; config.own = 2; kind = 'wn'"),
        "config.own = 3",
    ),
    "computed name on a class": (
        scaled_by("getattr(config, 'a' + kind)[0]", CONFIG + "; Config.all = [2]; kind = 'll'"),
        "Config.all[0] = 3",
    ),
    "vars": (
        scaled_by("sum(vars(config).values())", CONFIG + "; config.own = 2"),
        "config.own = 3",
    ),
    "format": (
        scaled_by("int('{0.own}'.format(config))", CONFIG + "; config.own = 2"),
        "config.own = 3",
    ),
    "__getattr__": (
        scaled_by("config.own", CONFIG + "; Config.__getattr__ = lambda self, name: table[name]")
        + "table = {'own': 2}",
        "table['own'] = 3",
    ),
    "slots": (
        scaled_by("config.gain", "class C: __slots__ = ('gain',)\nconfig = C(); config.gain = 2"),
        "config.gain = 3",
    ),
    "dataclass": (
        scaled_by("2 if a == b else 3", "C = dataclasses.make_dataclass('C', ['n'])")
        + "a, b = C(1), C(1)",
        "b.n = 2",
    ),
    "argparse": (
        scaled_by("options.gain", "options = argparse.Namespace(gain=2)"),
        "options.gain = 3",
    ),
    "namespace": (
        scaled_by("2 if a == b else 3", "a, b = (types.SimpleNamespace(n=1) for _ in 'ab')"),
        "b.n = 2",
    ),
    "enum": (
        scaled_by("2 if kind is Kind.A else 3", "Kind = enum.Enum('Kind', 'A B'); kind = Kind.A"),
        "kind = Kind.B",
    ),
    "Python module": (
        scaled_by("settings.gain", "settings = types.ModuleType('settings'); settings.gain = 2"),
        "settings.gain = 3",
    ),
    "Python module as a value": (
        scaled_by("[settings][0].all[0]", "settings = types.ModuleType('s'); settings.all = [2]"),
        "settings.all[0] = 3",
    ),
    "bound method": (
        "class Task:\n"
        "    def loss(self, model, x): return (self.gain * model(x)).sin().sum()\n"
        "task = Task(); task.gain, task.history, loss = 2.0, np.zeros(3), task.loss",
        "task.gain = 3.0",
    ),
    "built-in method": (
        scaled_by("get('a')", "table = {'a': 2}; get = table.get"),
        "table['a'] = 3",
    ),
    "criterion": (
        "criterion = nn.MSELoss()\ndef loss(model, x): return criterion(model(x), x[:, :2])",
        "criterion.reduction = 'sum'",
    ),
    "module's attribute": (scaled_by("model.gain", "net.gain = 2"), "net.gain = 3"),
    "module's property": (
        scaled_by("model.gain", "Net.gain = property(lambda self: self.own); net.own = 2"),
        "net.own = 3",
    ),
    "module's function": (scaled_by("model.act(x[:, :2])", "net.act = F.relu"), "net.act = F.gelu"),
    "module's buffer": (
        scaled_by("model.gain", "net.register_buffer('gain', torch.randn(2))"),
        "net.gain = torch.randn(2)",
    ),
    "train mode": (scaled_by("2 if model.training else 3"), "net.eval()"),
    "parameter's flag": (
        scaled_by("sum(p.requires_grad for p in model.parameters())"),
        "net.fc.bias.requires_grad_(False)",
    ),
    "new layer": (
        scaled_by("model.rest(x[:, :2])", "net.rest = nn.Sequential(nn.Tanh())"),
        "net.rest.append(nn.ReLU())",
    ),
    "replaced layer": (
        scaled_by("model.act(x[:, :2])", "net.act = nn.Tanh()"),
        "net.act = nn.ELU()",
    ),
    "forward on the class": (PLAIN, "Net.forward = lambda self, x: 2 * self.fc(x)"),
    "forward's code": (PLAIN, "Net.forward.__code__ = (lambda self, x: 2 * self.fc(x)).__code__"),
    "forward on the module": (PLAIN, "net.forward = types.MethodType(lambda m, x: -m.fc(x), net)"),
    "hook": (PLAIN, "net.fc.register_forward_hook(lambda layer, args, y: 2 * y)"),
    "pre-hook": (PLAIN, "net.register_forward_pre_hook(lambda layer, args: 2 * args[0])"),
    "what a hook reads": (
        PLAIN + "gain = 2; hook = net.fc.register_forward_hook(lambda layer, args, y: gain * y)",
        "gain = 3",
    ),
    "removed hook": (
        PLAIN + "hook = net.fc.register_forward_hook(lambda layer, args, y: 2 * y)",
        "hook.remove()",
    ),
    "distribution": (
        "prior = torch.distributions.Normal(torch.zeros(2), torch.ones(2))\n"
        "def loss(model, x): return prior.log_prob(model(x)).sum()",
        "prior.scale = 2 * prior.scale",
    ),
    "inside torch.func": (
        "gain = 2.0\ndef loss(model, x):\n"
        "    return torch.func.grad(lambda x: (gain * model(x)).sin().sum())(x).square().sum()",
        "gain = 3.0",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_plan_is_hot(name):
    notebook = Notebook(CHANGES[name][0])
    before = notebook.warm_up()
    assert not notebook.runs_python(), notebook.explain()
    notebook.run(CHANGES[name][1])
    assert not torch.allclose(notebook.check(), before)
    notebook.warm_up()


def global_hook(monkeypatch):
    hooks = OrderedDict({0: lambda layer, args, y: 2 * y})
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", hooks)


@pytest.mark.parametrize(
    "patch",
    [
        global_hook,
        lambda patch: patch.setitem(
            nn.modules.module._global_forward_pre_hooks, 0, lambda _, a: a[0] + 1
        ),
        lambda patch: patch.setattr(F, "linear", lambda x, w, b: x @ w.T),
        lambda patch: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T),
        lambda patch: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos),
        lambda patch: patch.setattr(math, "pi", 3.0),
    ],
)
def test_a_change_to_a_library(patch, monkeypatch):
    notebook = Notebook(scaled_by("math.pi"))
    before = notebook.warm_up()
    assert not notebook.runs_python()
    patch(monkeypatch)
    assert not torch.allclose(notebook.check(), before)


# The cell, a part of the reason that `explain` gives, and a change that must still be seen.
UNGUARDED = {
    "array": (scaled_by("float(array[0])", "array = np.ones(2)"), "`array`", "array *= 2"),
    "environment": (scaled_by("torch.get_num_threads() + n", "n = 1"), "get_num_threads", "n = 2"),
    "clock": (scaled_by("n + 0 * time.time()", "n = 1"), "`time`", "n = 2"),
    "globals": (scaled_by("globals()['n']", "n = 1"), "`globals`", "n = 2"),
    "eval": (scaled_by("eval('n')", "n = 1"), "`eval`", "n = 2"),
    "id": (scaled_by("table.get(id(x), 2)", "table = {}"), "`id`", "table[id(x)] = 3"),
    "cache": (
        scaled_by("get()", "n = 2; get = functools.cache(lambda: n)"),
        "`get`",
        "n = 3; get.cache_clear()",
    ),
    "getter": (
        scaled_by("get(config)", CONFIG + "; import operator; get = operator.attrgetter('gain')"),
        "`get`",
        "config.gain = 3",
    ),
    "import": (
        "n = 2\ndef loss(model, x):\n    import math\n    return (n * model(x)).sin().sum()",
        "`import`",
        "n = 3",
    ),
    "format under another name": (
        scaled_by("int(text(config))", CONFIG + "; config.own = 2; text = '{0.own}'.format"),
        "`text`",
        "config.own = 3",
    ),
    "long list": (scaled_by("gains[500]", "gains = [2] * 999"), "256 items", "gains[500] = 3"),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_what_guards_cannot_cover_stays_on_the_tape_check(name):
    cell, reason, change = UNGUARDED[name]
    notebook = Notebook(cell)
    before = notebook.warm_up()
    assert notebook.runs_python()
    assert "runs:     native" in notebook.explain()
    assert reason in notebook.explain().split("checks:")[1]
    notebook.run(change)
    assert not torch.allclose(notebook.check(), before)


@pytest.mark.parametrize(
    ("setup", "effect", "amount"),
    [
        ("log = []", "log.append(1)", "len(log)"),
        ("calls = 0", "global calls; calls += 1", "calls"),
        ("counts = {'calls': 0}", "counts['calls'] += 1", "counts['calls']"),
        (CONFIG + "; config.calls = 0", "config.calls += 1", "config.calls"),
        (CONFIG + "; Config.calls = 0", "Config.calls += 1", "Config.calls"),
        ("calls = torch.zeros(())", "calls.add_(1)", "int(calls)"),
        ("calls = torch.zeros(())", "calls.data.add_(1)", "int(calls)"),
        ("import io; file = io.StringIO()", "print(file=file)", "len(file.getvalue())"),
    ],
)
def test_a_side_effect_happens_once_in_every_warm_call(setup, effect, amount):
    notebook = Notebook(f"{setup}\ndef loss(model, x):\n    {effect}\n    return model(x).sum()")
    notebook.losses()
    before = eval(amount, notebook.variables)
    for calls in range(1, 12):
        notebook.losses()
        assert eval(amount, notebook.variables) == before + calls
    assert "checks:   your code runs against its record" in notebook.explain()


def test_a_result_that_is_stored_outside_follows_the_data():
    cell = "last = {}\ndef loss(model, x):\n    last['x'], last['mean'] = x, x.mean()\n"
    notebook = Notebook(cell + "    return model(x).sum()")
    for _ in range(8):
        notebook.run("x.add_(1)")
        notebook.losses()
        close(notebook.variables["last"]["mean"], notebook.variables["x"].mean())
    assert "side effect" in notebook.explain()


def test_new_lambdas_data_and_sets_keep_the_plan_hot():
    module = mlp()
    target = hl.Target(module)

    def step():
        sets, x, y = random_sets(module), torch.randn(5, 3), torch.randn(5, 2)
        expected = torch.stack([F.mse_loss(twin(x), y) for twin in copies_of(module, sets)])
        found = []
        calls = python_calls(lambda: found.append(target.loss(sets, lambda m: F.mse_loss(m(x), y))))
        close(found[0], expected)
        return Counter(calls)[__file__], weakref.ref(x)

    steps = [step() for _ in range(6)]
    assert [count > 1 for count, _ in steps] == [True] * 3 + [False] * 3
    gc.collect()
    assert not any(batch() for _, batch in steps), "The guards keep a batch alive."


@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_the_python_calls_of_a_warm_call(backend):
    module, x, y = mlp(*[nn.Tanh()] * 3), torch.randn(5, 3), torch.randn(5, 2)
    target, sets = hl.Target(module, backend=backend), random_sets(module)
    run = hl.Trainer(target, sets, mse, hl.optim.Adam(torch.full((3,), 0.1)))
    jobs = {
        torch.no_grad()(lambda: target(sets, x)): 35,
        lambda: target.loss(sets, mse, x, y).sum().backward(): 65,
        torch.no_grad()(lambda: run.step(x, y)): 70,
    }
    for job, most in jobs.items():
        for _ in range(6):
            job()
        assert len(python_calls(job)) <= most


def test_torchs_settings_are_followed():
    module, x = mlp().float(), torch.randn(5, 3).float()
    sets = {name: rows.float() for name, rows in random_sets(module).items()}
    target, loop = hl.Target(module), hl.Target(module, backend="loop")
    for _ in range(5):
        target(sets, x)
    for setting in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with setting():
            for _ in range(5):
                found, expected = target(sets, x), loop(sets, x)
                close(found, expected, rtol=0.05, atol=0.05)
                assert found.requires_grad == expected.requires_grad
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        target(sets, x)
    assert counter.get_total_flops() > 0
    batched = torch.func.vmap(lambda x: target(sets, x))(x.expand(2, 5, 3))
    close(batched[1], target(sets, x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(F, "relu"), (F, "layer_norm"), (F, "scaled_dot_product_attention"), (torch, "layer_norm")],
)
def test_an_operator_that_torch_itself_calls_may_be_replaced(owner, name, monkeypatch):
    module = mlp(nn.TransformerEncoderLayer(4, 2, 4, dropout=0), nn.ReLU())
    target, sets, x = hl.Target(module), random_sets(module), torch.randn(5, 3)
    for _ in range(8):
        before = target(sets, x)
    assert "checks:   guards" in target.explain(sets, x)
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, functools.wraps(original)(lambda *a, **k: 2 * original(*a, **k))
    )
    expected = torch.stack([twin(x) for twin in copies_of(module, sets)])
    assert not torch.allclose(expected, before)
    close(target(sets, x), expected)
    assert f"{name}`" in target.explain(sets, x)
    monkeypatch.undo()
    close(target(sets, x), before)
    assert "checks:   guards" in target.explain(sets, x)


def test_an_operator_may_be_replaced_before_the_import():
    program = """if True:
        import torch, torch.nn.functional as F
        original = F.layer_norm
        F.layer_norm = lambda *args, **kwargs: 2 * original(*args, **kwargs)
        import hyperloss as hl
        module, x = torch.nn.LayerNorm(3), torch.randn(3)
        torch.testing.assert_close(hl.Target(module)(hl.stack([module] * 2), x)[1], module(x))
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_bad_input_to_a_hot_plan_gets_the_usual_error():
    module, x, y = mlp(), torch.randn(5, 3), torch.tensor([0, 1, 0, 1, 1])
    target, sets, loss = hl.Target(module), random_sets(module), hl.supervised(F.cross_entropy)
    for _ in range(5):
        expected = target.loss(sets, loss, x, y)
    with pytest.raises(IndexError, match="out of bounds"):
        target.loss(sets, loss, x, y + 5)
    with pytest.raises(ValueError, match="unequal K"):
        target.loss(sets | {"0.bias": sets["0.bias"][:2]}, loss, x, y)
    with pytest.raises(TypeError, match="must be a tensor"):
        target.loss(sets | {"0.bias": None}, loss, x, y)
    close(target.loss(dict(reversed(sets.items())), loss, x, y), expected)
    module[0] = nn.Linear(3, 4, bias=False)
    with pytest.raises(ValueError, match="stale"):
        target.loss(sets, loss, x, y)


def test_buffers_among_the_sets_are_updated():
    module = mlp(nn.BatchNorm1d(4))
    target, sets = hl.Target(module), hl.stack([copy.deepcopy(module) for _ in range(3)])
    copies = copies_of(module, sets)
    for _ in range(6):
        x, found = torch.randn(5, 3), []
        calls = python_calls(lambda x=x, found=found: found.append(target(sets, x)))
        close(found[0], torch.stack([twin(x) for twin in copies]))
    assert not any(file.endswith("batchnorm.py") for file in calls)
    close(sets["1.running_var"], torch.stack([twin[1].running_var for twin in copies]))
    assert sets["1.num_batches_tracked"].tolist() == [6] * 3


def test_gradients_reach_shared_layers_through_a_hot_plan():
    module = mlp(nn.LayerNorm(4))
    target, loop = (hl.Target(module, "3", backend=backend) for backend in ("auto", "loop"))
    sets, x = random_sets(module, select="3"), torch.randn(5, 3, requires_grad=True)
    assert "checks:   guards" in target.explain(sets, x)

    def derivatives(target):
        inputs = [x, *module[:2].parameters()]
        first = torch.autograd.grad(target(sets, x).sin().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), inputs)

    for _ in range(3):
        close(derivatives(target), derivatives(loop))


def test_a_debugger_sees_every_call():
    notebook, before = Notebook(PLAIN), sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        notebook.warm_up()
        assert notebook.runs_python()
        assert "debugger" in notebook.explain()
    finally:
        sys.settrace(before)


def test_shared_work_is_not_repeated_for_guards_that_fail_after_it():
    runs = []
    notebook = Notebook(scaled_by("2 if x.cumsum(0).max().item() > 99 else 3"))
    notebook.warm_up()
    assert not notebook.runs_python()
    for _ in range(24):
        notebook.run("x = torch.randn(4, 3)")
        with torch.profiler.profile() as profile:
            notebook.losses()
        runs.append(sum(event.name == "aten::cumsum" for event in profile.events()))
    assert runs[0] == 2 and runs.count(2) <= 8 and set(runs) == {1, 2}


def test_guards_that_keep_missing_are_seldom_made_again(monkeypatch):
    from hyperloss._engine.guards.source import Source

    made, compiled = [], Source.compiled
    monkeypatch.setattr(Source, "compiled", lambda *args: made.append(1) or compiled(*args))
    notebook = Notebook(scaled_by("gain", "gain = 2.0"))
    for _ in range(100):
        notebook.run("gain += 0.01")
        notebook.losses()
    notebook.check()
    assert 0 < len(made) <= 5
