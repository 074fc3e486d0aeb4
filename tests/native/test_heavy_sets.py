"""Few sets with much work each: threads share a set, and backward reads saved activations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks.models import MLP
from tests.helpers import (
    call,
    check_against_copies,
    close,
    copies_of,
    native_target,
    needs_native,
    random_sets,
)

pytestmark = needs_native


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("count", "samples", "width"), [(1, 301, 150), (4, 9, 700)])
def test_threads_that_share_a_set_give_the_same_bits(count, samples, width, threads):
    module, found = MLP(7, width, width, 3, activation=F.gelu), []
    sets = random_sets(module, count, spread=0.01)
    batch, loss = (
        (torch.randn(samples, 7), torch.randint(3, (samples,))),
        hl.supervised(F.cross_entropy),
    )
    for number in (1, 3):
        threads(number)
        target = native_target(module)
        assert ("share 1 of the sets" in target.explain(sets, loss, *batch)) == (number > 1)
        losses = target.loss(sets, loss, *batch)
        found.append([losses, *torch.autograd.grad(losses.sum(), [*sets.values()])])
    assert all(map(torch.equal, *found))
    batch[1][-1] = 3
    with pytest.raises(IndexError, match="out of bounds"):
        hl.Target(module).loss(sets, loss, *batch)


def test_backward_reads_the_saved_activations():
    module = nn.Sequential(MLP(40, 96, 96, 20), nn.LayerNorm(20), nn.Tanh())
    target, x = native_target(module), torch.randn(70, 40, requires_grad=True)
    sets = random_sets(module, spread=0.1)
    assert "the activations are saved" in target.explain(sets, x)
    check_against_copies(target, call, x)

    def derivatives(outputs):
        [plain] = torch.autograd.grad(outputs.sin().sum(), x, retain_graph=True)
        [first] = torch.autograd.grad(outputs.sin().sum(), x, create_graph=True)
        return plain, first, torch.autograd.grad(first.square().sum(), x)

    expected = torch.stack([twin(x) for twin in copies_of(module, sets)])
    close(derivatives(target(sets, x)), derivatives(expected))


def test_saved_activations_are_not_changed_by_a_later_write():
    module, x = MLP(40, 96, 96, 20), torch.randn(70, 40)
    target, sets = native_target(module), random_sets(module)
    expected = torch.autograd.grad(target(sets, x).sum(), sets["hidden.0.weight"])
    outputs = target(sets, x)
    sets["hidden.0.bias"].data.add_(1), x.add_(1)  # torch's backward would not read the first.
    close(torch.autograd.grad(outputs.sum(), sets["hidden.0.weight"]), expected)
