"""Steps of `unroll` and `score_masks`, against separate copies and `torch.optim`."""

import pytest
import torch
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss._engine import planner
from tests.helpers import (
    Only,
    close,
    copies_of,
    dot,
    finite_difference,
    mlp,
    mse,
    native_target,
    needs_native,
    random_sets,
    regression_batches,
)

pytestmark = needs_native

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.01}),
    ("AdamW", {"lr": 0.05}),
    ("RMSprop", {"lr": 0.01}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_steps_and_their_meta_gradient(name, options):
    module, batches = mlp(nn.LayerNorm(4)), regression_batches(4)
    target, sets, optimizer = native_target(module), random_sets(module), getattr(hl.optim, name)

    def train(sets):
        return hl.unroll(target, sets, mse, batches[1:], optimizer(**options))

    trained = train(sets)
    for k, copy in enumerate(copies_of(module, sets)):
        reference = getattr(torch.optim, name)(copy.parameters(), **options)
        for batch in batches[1:]:
            reference.zero_grad()
            mse(copy, *batch).backward()
            reference.step()
        close({key: value[k] for key, value in trained.items()}, dict(copy.named_parameters()))

    direction = {key: torch.randn_like(value) for key, value in sets.items()}
    slope = finite_difference(lambda s: target.loss(train(s), mse, *batches[0]), sets, direction)
    target.loss(trained, mse, *batches[0]).sum().backward()
    close(dot({key: value.grad for key, value in sets.items()}, direction), slope, rtol=1e-5)


def test_a_schedule_and_a_step_count_need_no_new_kernel(recordings):
    module = mlp()
    optimizer = hl.optim.Adam(lambda step: 0.1 / (1 + step))
    with torch.no_grad():
        hl.unroll(
            native_target(module), random_sets(module), mse, regression_batches(30), optimizer
        )
    assert len(recordings) == 1


def test_scores(monkeypatch):
    module, batches = mlp(), regression_batches(3)
    masks = {"0.weight": torch.rand(5, 4, 3) < 0.5}
    expected = hl.pruning.score_masks(
        module, masks, mse, batches, hl.optim.SGD(0.1), backend="loop"
    )
    monkeypatch.setattr(planner.Planner, "kept_for", lambda *_: Only("native"))
    found = hl.pruning.score_masks(module, masks, mse, batches, hl.optim.SGD(0.1))
    close([found.losses, found.gradients], [expected.losses, expected.gradients])


def test_exact_steps_keep_no_activations():
    module = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 2))
    target, sets = native_target(module), random_sets(module)
    batches, activations = regression_batches(1, size=10_000) * 20, 3 * 10_000 * 64 * 8

    def run():
        hl.unroll(target, sets, mse, batches, hl.optim.SGD(0.1))["0.bias"].sum().backward()

    run()
    assert peak_bytes(run) < activations / 10


def test_a_bad_index_in_a_later_set_leaves_every_member_as_it_was():
    module, tokens = nn.Embedding(5, 3), torch.randint(5, (8, 4))
    target = hl.Target(module)

    def loss_fn(model, tokens):
        return model(tokens).square().mean()

    run = hl.Trainer(target, random_sets(module, 8), loss_fn, hl.optim.SGD(0.1))
    with torch.no_grad():
        for _ in range(2):  # From here on, a step overwrites the weights.
            run.step(hl.PerSet(tokens))
        assert "runs:     native" in target.explain(run.sets, loss_fn, hl.PerSet(tokens))
        before = run.sets["weight"].clone()
        tokens[-1, 0] = 5
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            run.step(hl.PerSet(tokens))
    assert torch.equal(run.sets["weight"], before)
