import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from tests.helpers import mlp

shapes = st.lists(st.integers(0, 3), max_size=3)


@given(st.lists(shapes, min_size=1, max_size=4), shapes)
def test_flatten_inverts_unflatten(own, lead):
    layout = hl.Layout(nn.ParameterList([torch.randn(shape) for shape in own]))
    flat = torch.randn(*lead, layout.size)
    named = layout.unflatten(flat)
    assert [list(value.shape) for value in named.values()] == [lead + shape for shape in own]
    assert torch.equal(layout.flatten(named), flat)


def test_order_is_that_of_parameters_to_vector_with_tied_weights_once():
    module = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    layout = hl.Layout(module)
    assert list(layout.shapes) == ["0.weight", "0.bias", "1.weight", "1.bias", "2.bias"]
    vector = nn.utils.parameters_to_vector(module.parameters())
    assert torch.equal(layout.flatten(dict(module.named_parameters())), vector)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("*.bias", ["0.bias", "1.bias", "3.bias"]),
        ("3", ["3.weight", "3.bias"]),
        (["3.bias", "0.w*"], ["0.weight", "3.bias"]),
        (nn.LayerNorm, ["1.weight", "1.bias"]),
        ((nn.LayerNorm, nn.Conv2d, "0.bias"), ["0.bias", "1.weight", "1.bias"]),
        (lambda name: name.startswith("0"), ["0.weight", "0.bias"]),
        (lambda name, parameter: parameter.ndim == 2, ["0.weight", "3.weight"]),
    ],
)
def test_select(select, expected):
    assert list(hl.Layout(mlp(nn.LayerNorm(4)), select).shapes) == expected


def test_select_by_submodule_or_parameter():
    module = mlp()
    assert list(hl.Layout(module, module[2]).shapes) == ["2.weight", "2.bias"]
    assert list(hl.Layout(module, module[0].parameters()).shapes) == ["0.weight", "0.bias"]
    with pytest.raises(ValueError, match="not among"):
        hl.Layout(module, nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("select", "error", "message"),
    [
        ([], ValueError, "selection is empty"),
        (nn.Conv2d, ValueError, "selection is empty"),
        (lambda name: False, ValueError, "selection is empty"),
        (["0.bias", "2.wieght"], ValueError, "Did you mean '2.weight'"),
        (3, TypeError, "name globs"),
    ],
)
def test_bad_selection(select, error, message):
    with pytest.raises(error, match=message):
        hl.Layout(mlp(), select)


def test_bad_module():
    with pytest.raises(ValueError, match="no parameters"):
        hl.Layout(nn.ReLU())
    with pytest.raises(TypeError, match=r"nn\.Module"):
        hl.Layout(nn.Linear)


def test_flatten_names_what_is_wrong():
    layout = hl.Layout(nn.Linear(2, 1))
    with pytest.raises(ValueError, match=r"missing 'bias'.*'bais'"):
        layout.flatten({"weight": torch.ones(1, 2), "bais": torch.ones(1)})
    with pytest.raises(ValueError, match=r"'bias' has shape \[3, 1\], but expected \[2, 1\]"):
        layout.flatten({"weight": torch.ones(2, 1, 2), "bias": torch.ones(3, 1)})
