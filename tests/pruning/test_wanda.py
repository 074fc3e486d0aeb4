import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperloss.pruning import apply_mask, find_mask
from tests.conformance import hugging_face
from tests.helpers import close, snapshot
from tests.pruning.test_axes import mixtral


def by_row(weight, inputs, sparsity=0.5):
    """For a `[out, in]` weight, and all its `[..., in]` inputs."""
    scores = weight.abs() * inputs.flatten(0, -2).norm(dim=0)
    return scores > scores.kthvalue(round(sparsity * weight.shape[1]), keepdim=True).values


def inputs_of(module, run):
    seen = {}
    for name, layer in (module := copy.deepcopy(module)).named_modules():
        layer.register_forward_pre_hook(
            lambda _, args, n=name: seen.setdefault(n, []).extend(args[:1])
        )
    run(module)
    return {f"{name}.weight": torch.cat(found) for name, found in seen.items() if found}


def test_linear_layers_over_one_pass_of_uneven_batches():
    module = nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4))
    apply_mask(module, {"0.bias": torch.rand(12) < 0.5})
    batches, before = (torch.randn(35, 8) * torch.rand(8)).split(16), snapshot(module)
    inputs = inputs_of(module, lambda twin: [twin(x) for x in batches])
    expected = {n: by_row(module.get_parameter(n), inputs[n]) for n in ("0.weight", "3.weight")}
    loader = ((x, "label") for x in batches)
    close(find_mask(module, None, loader, 0.5, "wanda", select=["0", "3"]), expected)
    assert snapshot(module) == before


def test_gpt2_has_its_weights_transposed():
    module, (ids, _) = hugging_face.gpt2().eval().requires_grad_(False), hugging_face.text()
    inputs = inputs_of(module, lambda twin: twin(ids))
    mask = find_mask(module, None, [{"input_ids": ids}], 0.5, "wanda")
    assert len(mask) == 8
    close(mask, {n: by_row(module.get_parameter(n).T, inputs[n]).T for n in mask})
    groups = find_mask(module, lambda m, x: m(x), [ids], None, "wanda", pattern="2:4")
    for name, kept in groups.items():
        scores = module.get_parameter(name).T.abs() * inputs[name].flatten(0, 1).norm(dim=0)
        scores = scores.reshape(-1, 4)
        close(kept.T.reshape(-1, 4), scores > scores.kthvalue(2, keepdim=True).values)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_is_a_product_with_patches(memory_format):
    module, x = nn.Conv2d(4, 5, 3, 2, 1).to(memory_format=memory_format), torch.randn(3, 4, 6, 6)
    expected = by_row(module.weight.flatten(1), F.unfold(x, 3, padding=1, stride=2).mT)
    close(find_mask(module, None, [x], 0.5, "wanda")["weight"].flatten(1), expected)


def test_the_slices_of_attention_have_their_own_inputs():
    module = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    query, memory = (torch.randn(3, 5, 8) * torch.rand(8) for _ in range(2))
    mask = find_mask(module, lambda m, q, k: m(q, k, k), [(query, memory)], 0.5, "wanda")
    weight = module.in_proj_weight
    close(
        mask["in_proj_weight"], torch.cat([by_row(weight[:8], query), by_row(weight[8:], memory)])
    )
    twin = copy.deepcopy(module)
    nn.init.eye_(twin.out_proj.weight)
    close(mask["out_proj.weight"], by_row(module.out_proj.weight, twin(query, memory, memory)[0]))


def test_an_encoder_layer_that_torch_would_fuse():
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 5, 8)
    mask = find_mask(module, None, [x], 0.5, "wanda")
    close(mask["self_attn.in_proj_weight"], by_row(module.self_attn.in_proj_weight, x))


def test_under_inference_mode():
    module, x = nn.Sequential(nn.Conv1d(4, 6, 3), nn.Linear(8, 5)), torch.randn(3, 4, 10)
    expected = find_mask(module, None, [x], 0.5, "wanda")
    close(find_mask(module, torch.inference_mode()(lambda m, x: m(x)), [x], 0.5, "wanda"), expected)
    with torch.inference_mode():
        close(find_mask(module, None, [x], 0.5, "wanda"), expected)


def test_padding_is_left_out():
    module, ids = hugging_face.gpt2().eval(), hugging_face.text()[0][:2]
    attention = torch.ones_like(ids)
    attention[1, 2:] = 0
    expected = find_mask(module, None, [ids[:1], ids[1:, :2]], 0.5, "wanda")
    batch = {"input_ids": ids, "attention_mask": attention}
    close(find_mask(module, None, [batch], 0.5, "wanda"), expected)


def test_an_lstm():
    module, x = nn.LSTM(6, 4).float(), (torch.randn(5, 3, 6) * torch.rand(6)).float()
    expected = {"weight_ih_l0": x, "weight_hh_l0": module(x)[0][:-1]}
    expected = {name: by_row(module.get_parameter(name), t) for name, t in expected.items()}
    close(find_mask(module, None, [x], 0.5, "wanda"), expected)


def test_a_weight_that_meets_no_input_is_refused():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"no input for '1\.weight'.*exclude"):
        find_mask(module, lambda m, x: m[0](x), [torch.randn(2, 4)], {"1": 0.5}, "wanda")


def test_experts_in_their_grouped_form_are_scored_as_one_by_one():
    module, loader = mixtral("grouped_mm"), [torch.randint(40, (4, 16))]
    grouped = find_mask(module, None, loader, 0.5, "wanda")
    module.set_experts_implementation("eager")
    assert any("down_proj" in name for name in grouped)
    close(grouped, find_mask(module, None, loader, 0.5, "wanda"))
