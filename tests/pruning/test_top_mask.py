import pytest
import torch
from torch import nn

from hyperloss.pruning import apply_mask, find_mask, summarize, top_mask
from tests.helpers import close
from tests.pruning.test_finding import top


def test_any_scores():
    scores = {"a": torch.randn(6, 8), "b.bias": torch.randperm(12) - 6}
    close(top_mask(scores, [0.5, 0.8]), [top(scores, 30), top(scores, 12)])
    close(top_mask(scores, {"b": 0.75}), top({"b.bias": scores["b.bias"]}, 3))
    assert summarize(top_mask(scores, 0.5, "layer")).kept == {"a": 24, "b.bias": 6}


@pytest.mark.parametrize("pattern", ["global", "layer", "row", "units", "2:4"])
def test_with_the_module_it_is_what_find_mask_chooses(pattern):
    module = nn.Sequential(nn.ConvTranspose1d(8, 4, 3), nn.Conv1d(4, 6, 3))
    scores = {f"{i}.weight": layer.weight.abs() for i, layer in enumerate(module)}
    apply_mask(module, find_mask(module, None, None, 0.1, "random"))
    expected = find_mask(module, None, None, 0.5, "magnitude", pattern=pattern, select=["0", "1"])
    close(top_mask(scores, 0.5, pattern, module=module), expected)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (torch.ones(3), {}, "must be a dict"),
        ({}, {}, "empty"),
        ({"a": [1.0]}, {}, "maps 'a' to list"),
        ({"a": torch.tensor([1.0, torch.nan])}, {}, "hold NaN"),
        ({"a": torch.ones(4)}, {"pattern": "row"}, "needs an axis of outputs"),
        ({"a": torch.ones(4, 6)}, {"pattern": "2:4"}, "fits no weight.*'a' has 6 inputs"),
        ({"a": torch.eye(4)[None]}, {"pattern": "row"}, "inputs of 'a'. Pass `module`"),
        ({"a": torch.eye(4), "b": torch.zeros(3)}, {}, "Every score of 'b' is 0"),
        ({"a": torch.ones(4, 4).int()}, {"pattern": "2:4"}, "Every score of 'a' is 1"),
        ({"weight": torch.ones(3, 1)}, {"module": nn.Linear(2, 3)}, r"the parameter has \[3, 2\]"),
    ],
)
def test_bad_input(scores, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        top_mask(scores, 0.5, **options)
