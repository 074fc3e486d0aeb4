import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.backends import aten
from tests.helpers import Lambda, close, make_target, mlp, mse, only, random_sets


def compare(target, call, inputs):
    """`call(target)` and its gradients against the loop's, with the same draws."""
    found = []
    for way in (target, hl.Target(target.module, list(target.layout.shapes), backend="loop")):
        torch.manual_seed(1)
        result = call(way)
        total = result.sin().sum()
        found.append([result, *torch.autograd.grad(total, inputs, retain_graph=True)])
    close(*found)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
def test_with_the_real_compiler():
    module = mlp(nn.LayerNorm(4), nn.Dropout(0.2))
    sets, x, y = random_sets(module, 5), torch.randn(6, 3), torch.randn(6, 2)
    target = only("compile", module)
    compare(target, lambda target: target.loss(sets, mse, x, y), list(sets.values()))
    assert "compiled by torch.compile" in target.explain(sets, mse, x, y)


def test_through_torch_compile_without_generating_code(monkeypatch):
    graphs, compile = [], torch.compile
    backend = {"backend": lambda graph, _: graphs.append(graph) or graph}
    monkeypatch.setattr(
        torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs | backend)
    )
    module = mlp()
    sets, x, y = random_sets(module, 5), torch.randn(6, 3), torch.randn(6, 2)
    compare(only("compile", module), lambda t: t.loss(sets, mse, x, y), list(sets.values()))
    assert len(graphs) == 1


def test_new_data_draws_and_closures_reuse_the_graph(compiled_graphs):
    module = mlp(nn.Dropout(0.5))
    target = make_target("compile", module)
    for count in (4, 4, 4, 4):
        sets, x, y = random_sets(module, count), torch.randn(6, 3), torch.randn(6, 2)

        def call(target, sets=sets, x=x, y=y):
            return target.loss(sets, lambda model, x: F.mse_loss(model(x), y), x)

        compare(target, call, list(sets.values()))
    assert len(compiled_graphs) == 1


def test_gradients_reach_shared_parameters_inputs_and_closures(compiled_graphs):
    module = mlp()
    sets, x = random_sets(module, 5, "0"), torch.randn(6, 3, requires_grad=True)
    gain = module[2].bias.exp()  # So one input is computed from another.
    inputs = [*sets.values(), x, *module[2].parameters()]

    def call(target):
        return target.map(sets, lambda model, x: model(x) * gain, x)

    def slope(target):
        return torch.autograd.grad(call(target).square().sum(), module[2].bias, create_graph=True)[
            0
        ]

    compare(make_target("compile", module, "0"), call, inputs)
    assert len(compiled_graphs) == 2
    compare(make_target("compile", module, "0"), slope, inputs)


def test_an_unused_parameter_gets_no_gradient(compiled_graphs):
    module = Lambda(lambda m, x: m.fc(x), fc=nn.Linear(3, 2), spare=nn.Linear(1, 1))
    sets = random_sets(module)
    target = make_target("compile", module)
    target(sets, torch.randn(3)).sum().backward()
    target.loss(sets, mse, torch.randn(3), torch.randn(2)).sum().backward()
    assert [value.grad is None for value in sets.values()] == [False, False, True, True]


def test_a_number_that_changes_before_backward(compiled_graphs):
    module, settings = mlp(), {"gain": 2.0}
    sets, x, found = random_sets(module), torch.randn(6, 3), []
    for way in ("compile", "loop"):
        settings["gain"] = 2.0
        outputs = make_target(way, module).map(sets, lambda model: settings["gain"] * model(x))
        settings["gain"] = 3.0
        found.append(torch.autograd.grad(outputs.sum(), list(sets.values())))
    close(*found)


def test_one_set_of_code_that_cannot_be_batched(compiled_graphs):
    module = Lambda(lambda m, x: m.fc(x) * m.fc.bias[0].item(), fc=nn.Linear(3, 2))
    sets, x = random_sets(module, 1), torch.randn(3)
    with pytest.warns(hl.BatchingWarning, match="reads the value of a tensor"):
        compare(make_target("compile", module), lambda t: t(sets, x), list(sets.values()))


def test_autocast(compiled_graphs):
    module = mlp().float()
    sets, x, found = {n: v.float() for n, v in random_sets(module).items()}, torch.randn(6, 3), []
    for way in ("compile", "tiled"):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = make_target(way, module)(sets, x.float())
        found.append([outputs, *torch.autograd.grad(outputs.sum(), list(sets.values()))])
    close(*found, rtol=0.02, atol=0.02)  # The two round to bfloat16 at different points.


def test_a_compiler_that_fails_gives_a_warning_and_the_right_result(monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(aten, "compile_graph", broken)
    module = mlp()
    sets, x = random_sets(module), torch.randn(6, 3)
    with pytest.warns(hl.BatchingWarning, match="no compiler"):
        compare(make_target("compile", module), lambda t: t(sets, x), list(sets.values()))
