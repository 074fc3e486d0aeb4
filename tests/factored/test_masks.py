"""Masks over units, which candidates apply to activations."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import hyperloss as hl
from benchmarks import measure
from hyperloss._engine.vmap.meter import Meter
from hyperloss.pruning import _scorer
from tests.factored.forms import spread
from tests.heads.test_low_rank import gpt2
from tests.helpers import close, mlp, mse, regression_batches


@pytest.fixture(autouse=True)
def always_shared(monkeypatch):
    monkeypatch.setattr(_scorer, "_FEWEST_SHARED", 1)


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.parametrize("backend", ["auto", "loop"])
def test_heads_and_units_without_an_optimizer(backend):
    model, tokens = gpt2(), torch.randint(11, (2, 6))
    shapes = {"attn.c_proj.weight": (2, 1), "mlp.c_fc.weight": (1, 32), "mlp.c_fc.bias": (32,)}
    shapes["mlp.c_proj.weight"] = 32, 8
    masks = {f"transformer.h.0.{n}": torch.rand(3, *shape) < 0.6 for n, shape in shapes.items()}
    scores = hl.pruning.score_masks(model, masks, next_token_loss, [tokens], backend=backend)
    weights = dict(model.named_parameters())
    for k in range(3):
        own = {name: mask[k : k + 1].double().requires_grad_() for name, mask in masks.items()}
        masked = {name: weights[name] * spread(m, weights[name])[0] for name, m in own.items()}
        loss = next_token_loss(lambda x: functional_call(model, masked, x), tokens)  # noqa: B023
        close(scores.losses[k], loss.detach())
        expected = torch.autograd.grad(loss, [*own.values()])
        close([gradient[k : k + 1] for gradient in scores.gradients.values()], list(expected))
    assert all(weight.grad is None for weight in weights.values())
    with pytest.raises(ValueError, match="batches to train on, but no optimizer"):
        hl.pruning.score_masks(model, masks, next_token_loss, [tokens] * 2)


@pytest.mark.parametrize("options", [{}, {"first_order": True}, {"snapshots": 1}])
@pytest.mark.parametrize("frozen", ["0", ""])
def test_a_frozen_weight_stays_shared_through_the_steps(frozen, options, monkeypatch):
    module, batches = mlp(), regression_batches(3)
    module.get_submodule(frozen).requires_grad_(False)
    masks = {"0.weight": torch.rand(3, 4, 1), "2.weight": torch.rand(3, 1, 4) < 0.7}
    found = hl.pruning.score_masks(module, masks, mse, batches, hl.optim.Adam(0.1), **options)
    monkeypatch.setattr(_scorer, "_FEWEST_SHARED", torch.inf)
    expected = hl.pruning.score_masks(module, masks, mse, batches, hl.optim.Adam(0.1), **options)
    close([found.losses, found.gradients], [expected.losses, expected.gradients])


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("backend", ["auto", "loop"])
def test_no_weight_is_copied_and_the_first_layers_run_once(backend, gradients):
    layers = nn.Linear(200, 300), nn.ReLU(True), nn.Linear(300, 300), nn.Linear(300, 2)
    module, masks = nn.Sequential(*layers), {"2.weight": torch.rand(6, 1, 300) < 0.5}
    batches, options = [(torch.randn(8, 200), torch.randn(8, 2))], {"backend": backend}

    def score():
        return hl.pruning.score_masks(module, masks, mse, batches, gradients=gradients, **options)

    for k, loss in enumerate(score().losses):
        pruned = hl.pruning.apply_mask(copy.deepcopy(module), {"2.weight": masks["2.weight"][k]})
        close(loss, mse(pruned, *batches[0]).detach())
    with Meter() as meter:
        score()
    assert meter.largest < module[2].weight.nbytes / 4
    if not gradients:
        with FlopCounterMode(display=False) as counter:
            score()
        assert counter.get_total_flops() == 2 * 8 * (200 * 300 + 6 * 300 * (300 + 2))


def test_first_layers_whose_input_differs_between_tiles_run_again():
    module, inputs = mlp(), []
    sets = {"2.weight": hl.scaled(module[2].weight, torch.rand(3, 2, 1))}

    def with_new_input(model):
        inputs.append(torch.tensor([[len(inputs), 1.0, -len(inputs)]]))
        return model(inputs[-1])

    with torch.no_grad():
        target = hl.Target(module, "2.weight", backend="loop")
        outputs = target.map(sets, with_new_input)
        for k, x in enumerate(inputs[-3:]):
            close(outputs[k], hl.to_module(target, sets, k)(x))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_of_large_logits_takes_no_second_copy(reduction):
    module, x = nn.Linear(2, 4096).requires_grad_(False), torch.randn(4, 50, 2)
    target, y = hl.Target(module, "weight"), torch.randint(4096, (200,))
    sets, y[::7] = {"weight": hl.scaled(module.weight, torch.rand(2, 1, 2))}, -100

    def losses(model):
        return F.cross_entropy(model(x).flatten(0, 1), y, reduction=reduction)

    expected = torch.stack([losses(hl.to_module(target, sets, k)) for k in range(2)])
    close(target.map(sets, losses), expected)
    assert measure.peak_bytes(lambda: target.map(sets, losses)) < 1.5 * 2 * 200 * 4096 * 8


def test_a_mask_that_was_meant_for_a_linear_layer_warns():
    model, tokens = gpt2(), torch.randint(11, (2, 6))
    name, heads = "transformer.h.0.attn.c_proj.weight", torch.tensor([[[True, False]]])
    weight, target = model.get_parameter(name), hl.Target(model, name)
    uses = [
        lambda mask: hl.pruning.score_masks(model, {name: mask}, next_token_loss, [tokens]),
        lambda mask: hl.pruning.apply_mask(copy.deepcopy(model), {name: mask[0]}),
        lambda mask: target.loss({name: hl.scaled(weight, mask)}, next_token_loss, tokens),
    ]
    for use in uses:
        with pytest.warns(UserWarning, match="outputs, which are the residual stream.*`.mT`"):
            use(heads)
        with warnings.catch_warnings(action="error", category=UserWarning):
            use(heads.mT)
