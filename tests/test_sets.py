import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import close, mlp, snapshot


def good(**changes):
    sets = {"weight": torch.ones(4, 3, 2), "bias": torch.ones(4, 3)} | changes
    return {name: value for name, value in sets.items() if value is not None}


def row(**changes):
    return {"weight": torch.ones(3, 2), "bias": torch.ones(3)} | changes


@pytest.mark.parametrize(
    ("sets", "error", "message"),
    [
        (good(weight=None, wieght=torch.ones(4, 3, 2)), ValueError, "'wieght'.*mean 'weight'"),
        (good(bias=None), ValueError, "missing 'bias'"),
        (good(bias=torch.ones(4, 1)), ValueError, r"'bias'.*\[4, 1\].*\[K, 3\].*broadcast"),
        (good(bias=torch.ones(4)), ValueError, r"'bias'.*\[4\].*\[K, 3\]"),
        (row(), ValueError, "K axis is missing"),
        (good(bias=torch.ones(5, 3)), ValueError, "unequal K: 4 for 'weight', but 5 for 'bias'"),
        (good(bias=torch.ones(4, 3).half()), TypeError, "'bias'.*float16.*float64"),
        (good(bias=torch.ones(4, 3, device="meta")), ValueError, "'bias'.*device meta.*cpu"),
        (good(bias=[1.0, 2.0]), TypeError, "'bias'.*must be a tensor"),
        (torch.ones(4, 8), ValueError, r"\[4, 8\].*P = 9"),
        (torch.ones(9, 4), ValueError, "Transpose"),
        (torch.ones(9), ValueError, "K axis is missing"),
        (torch.ones(2, 4, 9), ValueError, r"expected \[K, 9\]"),
        (torch.ones(0, 9), ValueError, "at least 1"),
        (torch.ones(4, 9).long(), TypeError, "int64"),
        (torch.ones(4, 9, device="meta"), ValueError, "device meta"),
        ([], ValueError, "at least 1"),
        ([row(), {"weight": torch.ones(3, 2)}], ValueError, r"sets\[1\].*missing 'bias'"),
        ([row(), row(bias=torch.ones(1))], ValueError, r"sets\[1\]\['bias'\] has shape \[1\]"),
        ([row(bias=torch.ones(1))], ValueError, r"'bias' has shape \[1\].*expected \[3\]"),
        ([nn.Linear(2, 3)], TypeError, r"hyperloss\.stack"),
        (torch.ones(4, 9).numpy(), TypeError, "ndarray"),
    ],
)
def test_bad_sets_are_refused_before_any_work(sets, error, message):
    module, calls = nn.Linear(2, 3).double(), []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    before = snapshot(module)
    widen = lambda t: t.double() if getattr(t, "dtype", None) == torch.float32 else t  # noqa: E731
    with pytest.raises(error, match=message):
        hl.Target(module)(torch.utils._pytree.tree_map(widen, sets), torch.ones(2))
    assert not calls
    assert snapshot(module) == before


def test_unselected_parameter_is_refused():
    with pytest.raises(ValueError, match=r"'bias'.*does not select"):
        hl.Target(nn.Linear(2, 3), "weight")(good(), torch.ones(2))


def test_stale_target():
    module = nn.Linear(2, 3)
    target = hl.Target(module)
    module.bias = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"'bias'.*stale"):
        target(good(), torch.ones(2))


def test_tied_weights_answer_to_either_name():
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    module[1].weight = module[0].weight
    target, w, x = hl.Target(module), torch.randn(3, 2, 2), torch.randn(2)
    for sets in ({"1.weight": w}, {"0.weight": w, "1.weight": w.clone()}):
        close(target(sets, x), w @ w @ x)
    close(target([module.state_dict()], x)[0], module(x))
    with pytest.raises(ValueError, match="tied"):
        target({"0.weight": w, "1.weight": w + 1}, x)


def test_stack_copies_parameters_and_buffers():
    modules, x = [mlp(nn.BatchNorm1d(4)) for _ in range(3)], torch.randn(5, 3)
    for module in modules:
        module(torch.randn(8, 3))
        module.eval()
    expected = torch.stack([module(x) for module in modules])
    sets = hl.stack(modules)
    assert set(sets) == set(modules[0].state_dict())
    assert sets["0.weight"].is_leaf
    assert sets["0.weight"].requires_grad
    close(hl.Target(modules[0])(sets, x), expected)
    close(hl.Target(modules[0])(torch.func.stack_module_state(modules), x), expected)
    assert "0.weight" not in hl.stack(modules, "3")


def test_stack_refuses_unlike_modules():
    with pytest.raises(ValueError, match=r"'weight'.*\[3, 2\].*modules\[1\].*\[4, 2\]"):
        hl.stack([nn.Linear(2, 3), nn.Linear(2, 4)])
    with pytest.raises(ValueError, match="at least one"):
        hl.stack([])
    with pytest.raises(TypeError, match="list of modules"):
        hl.stack(mlp())
