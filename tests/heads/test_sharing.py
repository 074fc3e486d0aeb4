"""`SharedLowRank` and `FiLM`."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm

import hyperloss as hl
from benchmarks import models
from tests.factored.test_layers import run
from tests.heads.test_heads import EVERY
from tests.heads.test_low_rank import gpt2
from tests.helpers import close, mlp


def size(head):
    return sum(parameter.numel() for parameter in head.parameters())


def test_the_shared_head_is_small_and_tells_layers_apart():
    shallow, deep = (hl.Target(models.mlp(*[512] * widths)) for widths in (7, 25))
    head = hl.heads.SharedLowRank(shallow, 16)
    assert 10 * size(head) < size(hl.heads.LowRank(shallow, 16))
    assert size(hl.heads.SharedLowRank(deep, 16)) < 1.05 * size(head)
    sets = head(torch.randn(2, 16))
    rights = torch.cat([sets[f"{i}.weight"].factors.right for i in (0, 2, 4)]).flatten(1)
    assert torch.pdist(rights).min() > 0.1 * rights.norm(dim=1).min()


def test_film_against_hooks():
    module = nn.Sequential(
        *(nn.Conv1d(2, 4, 2, groups=2), nn.BatchNorm1d(4).eval(), nn.Tanh()),
        *(
            nn.ConvTranspose1d(4, 3, 2),
            nn.Flatten(),
            nn.LayerNorm(15),
            nn.Linear(15, 2, bias=False),
        ),
    )
    nn.init.normal_(module[1].bias)
    target, x = hl.Target(module), torch.randn(3, 2, 5)
    head = hl.heads.FiLM(target, 3)
    nn.init.normal_(head.projection.weight)
    features = torch.randn(1, 3)
    pieces = [piece[0] for piece in head.projection(features, head.anchor)]
    hooked = copy.deepcopy(module)
    for i, scale, shift in zip(
        (0, 1, 3, 5, 6), pieces[:5], [*pieces[5:], 0 * x[0, :, 0]], strict=True
    ):
        shape = (-1, 1) if i < 4 else (-1,)
        scale, shift = scale.view(shape), shift.view(shape)
        hooked[i].register_forward_hook(lambda _, __, y, a=scale, b=shift: a * y + b)
    close(target(head(features), x)[0], hooked(x))
    assert (hooked(x) - module(x)).abs().max() > 0.1


@pytest.mark.parametrize("name", ["SharedLowRank", "FiLM"])
def test_on_gpt2(name):
    model, tokens = gpt2(), torch.randint(11, (2, 5))
    target = hl.Target(model)
    head = EVERY[name](target, 3)
    close(
        target.map(head(torch.randn(1, 3)), run, tokens)[0], run(model, tokens), rtol=0, atol=5e-3
    )
    for parameter in head.parameters():
        nn.init.normal_(parameter, std=0.1)
    sets = head(torch.randn(3, 3))
    assert "built:" not in target.explain(sets, run, tokens)
    expected = [run(hl.to_module(target, sets, k), tokens) for k in range(3)]
    close(target.map(sets, run, tokens), torch.stack(expected))
    close(sets["transformer.wte.weight"][0], model.lm_head.weight)


@pytest.mark.parametrize("name", ["SharedLowRank", "FiLM"])
def test_saved_state_dicts_give_the_same_sets(name):
    saved = safetensors.torch.load_file(Path(__file__).with_name("sharing-v1.safetensors"))

    def part(prefix):
        return {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}

    module = mlp()
    module.load_state_dict(part("module."))
    head = EVERY[name](hl.Target(module), 3)
    head.load_state_dict(part(f"{name}.state."))
    close({n: t.to_dense() for n, t in head(saved["features"]).items()}, part(f"{name}.sets."))


@pytest.mark.parametrize("name", ["SharedLowRank", "FiLM"])
def test_nothing_to_change(name):
    with pytest.raises(ValueError, match="there is none among 'weight'"):
        EVERY[name](hl.Target(nn.Embedding(4, 3)), 3)


def test_film_scales_a_norm_that_adds_one_to_its_weight():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

    outputs, x = [], torch.randn(5, 4)
    for norm in (GemmaRMSNorm(4), nn.RMSNorm(4, 1e-6)):
        torch.manual_seed(0)
        head = hl.heads.FiLM(hl.Target(norm), 3)
        for parameter in head.parameters():
            nn.init.normal_(parameter, std=3)
        outputs.append(hl.Target(norm)(head(torch.ones(1, 3)), x)[0])
        assert not outputs[-1].allclose(norm(x), atol=0.01)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["LowRank", "SharedLowRank", "FiLM"])
@pytest.mark.parametrize("compute", [lambda m: prune.identity(m, "weight"), weight_norm])
def test_a_weight_that_its_layer_computes_is_named(name, compute):
    module = mlp()
    compute(module[0])
    with pytest.warns(UserWarning, match=r"leaves '0\..*orig.* unchanged"):
        EVERY[name](hl.Target(module), 3)
