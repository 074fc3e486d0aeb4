"""Checkpoints that `load_resized` must refuse."""

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, close, snapshot


def dense(a=8, b=8, c=8):
    return nn.Sequential(nn.Linear(3, a), nn.BatchNorm1d(b), nn.Tanh(), nn.Linear(c, 2))


def images(a=8, b=8, c=8):
    layers = nn.Conv2d(3, a, 3), nn.GroupNorm(2, b), nn.Conv2d(c, 4, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 6 * 6, 2))


def text(a=8, b=8, c=8):
    layers = {"table": nn.Embedding(5, a), "norm": nn.LayerNorm(b), "head": nn.Linear(c, 2)}
    return Lambda(lambda m, ids: m.head(m.norm(m.table(ids))), **layers)


def two_inputs(a=8, b=8, c=8):
    return Lambda(lambda m, x, y: m.inner(x) + y, inner=dense(a, b, c))


def check_refused(module, state, message):
    before, text = snapshot(module), repr(module)
    with pytest.raises(ValueError, match=message):
        hl.load_resized(module, state)
    assert snapshot(module) == before and repr(module) == text


@pytest.mark.parametrize("make", [dense, images, text, two_inputs])
def test_layers_must_fit_each_other(make):
    for widths in (6, 8, 8), (8, 6, 8), (6, 6, 8), (8, 8, 6):
        check_refused(make(), make(*widths).state_dict(), "layers of .* do not fit each other")
    state = make(6, 6, 6).state_dict()
    close(hl.load_resized(make(), state).state_dict(), state)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (dense, {"1.running_var": torch.ones(1)}, "tensor of '1' does not fit"),
        (images, {"0.bias": torch.ones(1)}, "tensor of '0' does not fit"),
        (images, {"1.resized": torch.tensor([8, 3])}, "tensor of '1' does not fit"),
        (images, {"1.resized": torch.tensor([8])}, "does not fit this module"),
        (text, {"norm.bias": torch.ones(1)}, "tensor of 'norm' does not fit"),
        (lambda: nn.MultiheadAttention(4, 2), {"in_proj_bias": torch.ones(6)}, "rest of its"),
        (lambda: nn.GRU(2, 2), {"bias_ih_l0": torch.ones(3)}, "No resize turns"),
        (dense, {"3.weight": torch.ones(()).expand(2**40, 8)}, "has few values"),
        (dense, {"3.resized_away": torch.tensor([-1, 2**40, 0])}, "does not fit this module"),
    ],
)
def test_a_damaged_entry_is_refused(make, change, message):
    check_refused(make(), make().state_dict() | change, message)


def test_the_trial_runs_none_of_the_users_hooks():
    module, calls = dense(), []
    module[0].register_forward_hook(lambda *args: calls.append(args))
    hl.load_resized(module, dense(6, 6, 6).state_dict())
    assert not calls
    module(torch.ones(2, 3))
    assert len(calls) == 1


def test_a_module_that_was_masked_after_its_resize():
    saved, fresh, x = dense(6, 6, 6).eval(), dense().eval(), torch.randn(2, 3)
    for module in saved, fresh:
        hl.pruning.apply_mask(module, {"0.weight": module[0].weight > 0})
    close(hl.load_resized(fresh, saved.state_dict())(x), saved(x))
