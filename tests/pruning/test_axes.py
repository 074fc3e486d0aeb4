"""Patterns run along the axis that a weight's product sums over."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperloss.pruning import find_mask, top_mask
from tests.helpers import Lambda, close


def mixtral(implementation):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 40}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": 3}
    config = transformers.MixtralConfig(**sizes, experts_implementation=implementation)
    return transformers.MixtralForCausalLM(config).float().eval()


def check_patterns(module, loader, name, axis):
    def along_inputs(pattern):
        mask = find_mask(module, None, loader, 0.5, "magnitude", pattern=pattern, select=name)
        return mask[name].movedim(axis, -1)

    sizes = module.get_parameter(name).abs().movedim(axis, -1)
    close(along_inputs("row"), sizes > sizes.median(-1, keepdim=True).values)
    fours, units = sizes.unflatten(-1, (-1, 4)), sizes.sum(-1, keepdim=True)
    close(along_inputs("2:4"), (fours > fours.median(-1, keepdim=True).values).flatten(-2))
    close(along_inputs("units"), (units > units.median(-2, keepdim=True).values).expand_as(sizes))


def test_fused_experts_need_no_data():
    module = mixtral("grouped_mm")
    check_patterns(module, None, "model.layers.0.mlp.experts.down_proj", 2)
    assert "model.layers.0.mlp.gate.weight" in find_mask(
        module, None, None, 0.5, "random", pattern="row"
    )


def test_transposed_experts_and_their_biases():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 20}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    module = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes))
    check_patterns(module, None, name := "model.layers.0.mlp.experts.down_proj", 1)
    assert f"{name}_bias" not in find_mask(module, None, None, 0.5, "random")
    mask = find_mask(module, None, None, 0.5, "random", pattern="units")
    close(mask[f"{name}_bias"], mask[name].any(1))


def with_weight(shape, forward):
    module = Lambda(lambda m, x: forward(x, m.weight))
    module.weight = nn.Parameter(torch.randn(shape))
    return module


@pytest.mark.parametrize(
    ("shape", "forward", "axis"),
    [
        ((8, 8), lambda x, w: x @ w, 0),
        ((8, 8), lambda x, w: F.linear(x, w * 0.5), 1),
        ((8, 8), lambda x, w: w @ x.T, 1),
        ((3, 8, 4), lambda x, w: x @ w[0] + x @ w[2], 1),
        ((3, 4, 8), lambda x, w: torch.einsum("bi,eoi->beo", x, w), 2),
        ((3, 8, 4), lambda x, w: torch.bmm(x.expand(3, -1, -1), w), 1),
    ],
)
def test_a_weight_of_ones_own_is_watched_in_use(shape, forward, axis):
    check_patterns(with_weight(shape, forward), [torch.randn(5, 8)], "weight", axis)


def test_a_convolution_of_ones_own_and_a_generator_that_loses_no_batch():
    layer, x = nn.ConvTranspose1d(8, 4, 3, groups=2), torch.randn(2, 8, 5)
    module = with_weight((), lambda x, w: F.conv_transpose1d(x, w, groups=2))
    module.weight = layer.weight
    close(*(find_mask(m, None, iter([x]), 0.5, "wanda") for m in (module, layer)))


@pytest.mark.parametrize("forward", [lambda x, w: x @ w @ w.T, lambda x, w: x + w])
def test_a_weight_without_one_known_axis_is_refused(forward):
    module = with_weight((8, 8), forward)
    with pytest.raises(ValueError, match=r"inputs of 'weight'\. Give `find_mask` a loader"):
        find_mask(module, None, None, 0.5, "magnitude", pattern="row")
    with pytest.raises(ValueError, match=r"inputs of 'weight'\. On the first batch"):
        find_mask(module, None, [torch.randn(8, 8)], 0.5, "magnitude", pattern="row")


def test_the_units_of_an_embedding_are_its_features():
    module = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 2))
    kept = find_mask(module, None, None, {"0": 0.5}, "magnitude", pattern="units")["0.weight"]
    assert kept.all(0).sum() == kept.any(0).sum() == 4


@pytest.mark.parametrize("sparsity", [None, {"*": 0.5}])
def test_layers_that_groups_of_four_do_not_fit_are_skipped_and_listed(sparsity):
    convolutions = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1)
    module = nn.Sequential(*convolutions, nn.Conv2d(4, 1, 1))
    listed = r"'0\.weight' has 3 inputs, '1\.weight' has 1 inputs"
    with pytest.warns(UserWarning, match=listed):
        mask = find_mask(module, None, None, sparsity, "magnitude", pattern="2:4", rounds=2)
    assert list(mask) == ["2.weight"] and (mask["2.weight"].view(-1, 4).sum(1) == 2).all()
    scores = {f"{i}.weight": layer.weight.abs() for i, layer in enumerate(convolutions)}
    with pytest.warns(UserWarning, match=listed):
        close(top_mask(scores, sparsity, "2:4", module=module), mask)
