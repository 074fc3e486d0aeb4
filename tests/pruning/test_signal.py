"""Scores that tell no weights apart are never ranked."""

import pytest
import torch.nn.functional as F
from torch import nn

from hyperloss.pruning import find_mask
from tests.helpers import Lambda, close, mse
from tests.pruning.test_finding import data, find_all, network


@pytest.mark.parametrize("method", ["snip", "iterative_snip", "force", "prospr", "movement"])
def test_a_loss_at_its_minimum(method):
    with pytest.raises(ValueError, match=r"Every score of '0\.weight' is -?0"):
        find_mask(network(), lambda m, x, y: F.mse_loss(z := m(x), z.detach()), data(), 0.5, method)


@pytest.mark.parametrize("pattern", ["global", "layer", "row", "2:4", "units"])
@pytest.mark.parametrize("method", ["snip", "grasp", "synflow", "wanda"])
def test_one_layer_without_a_signal(method, pattern):
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 4)}
    module = Lambda(lambda m, x: m.c(m.a(x) + m.b(0 * x)), **layers)
    with pytest.raises(ValueError, match=r"Every score of 'b\.weight' is -?0"):
        find_mask(module, mse, data(), 0.5, method, pattern=pattern, rounds=2)
    mask = find_mask(module, mse, data(), 0.5, method, pattern=pattern, rounds=2, exclude="b")
    assert mask["a.weight"].sum() == 32


def test_equal_scores_are_refused_only_if_the_layer_is_to_lose_weights():
    module = network()
    nn.init.constant_(module[0].weight, 2)
    assert find_all(module, None, None, 0.2, "magnitude")["0.weight"].all()
    with pytest.raises(ValueError, match=r"Every score of '0\.weight' is 2"):
        find_all(module, None, None, 0.5, "magnitude", rounds=10)


def test_a_network_that_pruning_has_cut():
    def until_pruned(model, *_):
        return {"0.weight": model[0].weight.abs() * model[0].weight.all()}

    with pytest.raises(ValueError, match="No signal gets through"):
        find_mask(network(), None, None, 0.5, until_pruned, rounds=2)


def test_a_unit_that_sees_no_data_keeps_its_largest_weights():
    module = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 4))
    module[0].bias.data[5] = -100
    sizes = module[0].weight[5].abs()
    mask = find_mask(module, mse, data(), 0.5, "snip", pattern="row")
    close(mask["0.weight"][5], sizes > sizes.median())
