import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from hyperloss._engine import planner
from hyperloss._engine.trace import cache
from hyperloss.pruning import score_masks
from tests.helpers import close, dot, finite_difference, mlp, mse, regression_batches, snapshot

SGD = hl.optim.SGD(0.1, momentum=0.9)


def random_masks(module, count=3):
    return {
        n: torch.rand(count, *p.shape) < 0.7 for n, p in module.named_parameters() if p.ndim > 1
    }


def trained_copy(module, start, gates, batches):
    """The definition, with `torch.optim` on a real copy."""
    twin = copy.deepcopy(module)
    with torch.no_grad():
        for name, mask in start.items():
            twin.get_parameter(name).mul_(mask)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        mse(twin, *batch).backward()
        for name, gate in gates.items():
            if twin.get_parameter(name).grad is not None:
                twin.get_parameter(name).grad.mul_(gate)
        optimizer.step()
    return twin


def reference(module, starts, gates, batches):
    def row(masks, k):
        return {name: mask[k] for name, mask in masks.items()}

    count = len(next(iter(starts.values())))
    copies = [
        trained_copy(module, row(starts, k), row(gates, k), batches[:-1]) for k in range(count)
    ]
    return torch.stack([mse(twin, *batches[-1]) for twin in copies]), copies


@pytest.mark.parametrize(
    "options", [{}, {"memory_limit": 80_000}, {"checkpoint": True}, {"backend": "loop"}]
)
@pytest.mark.parametrize("masking", ["every_step", "first_step"])
@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm, nn.BatchNorm1d])
def test_against_finite_differences(norm, masking, options):
    module, batches = mlp(norm(4)), regression_batches(4)
    masks, before = random_masks(module, 5), snapshot(module)
    scores = score_masks(module, masks, mse, batches, SGD, masking=masking, **options)

    def losses_at(starts):
        return reference(module, starts, masks if masking == "every_step" else {}, batches)[0]

    point = {name: mask.double() for name, mask in masks.items()}
    direction = {name: torch.randn_like(value) for name, value in point.items()}
    close(scores.losses, losses_at(point))
    slope = finite_difference(losses_at, point, direction)
    close(dot(scores.gradients, direction), slope, rtol=1e-6, atol=1e-7)
    close(scores.saliency, {name: value.abs() for name, value in scores.gradients.items()})
    assert scores.best == scores.losses.argmin()
    assert snapshot(module) == before
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize(("steps", "first_order"), [(3, True), (0, False)])
def test_first_order_and_snip(steps, first_order):
    module, batches = mlp(), regression_batches(steps + 1)
    masks = random_masks(module)
    scores = score_masks(module, masks, mse, batches, SGD, first_order=first_order)
    losses, copies = reference(module, masks, masks, batches)
    for name in masks:
        last = torch.autograd.grad(
            losses.sum(), [c.get_parameter(name) for c in copies], retain_graph=True
        )
        close(scores.gradients[name], module.get_parameter(name) * torch.stack(last))


def test_without_gradients_from_a_list_and_a_generator():
    module, batches = mlp(), regression_batches(5)
    masks = random_masks(module)
    listed = [{name: mask[k] for name, mask in masks.items()} for k in range(3)]
    with torch.no_grad():
        scores = score_masks(module, listed, mse, iter(batches), SGD, gradients=False)
    close(scores.losses, reference(module, masks, masks, batches)[0])
    assert scores.gradients is None
    assert scores.saliency is None


def test_a_frozen_parameter_is_masked_but_not_trained():
    module, batches = mlp(), regression_batches(3)
    module[0].requires_grad_(False)
    masks = random_masks(module)
    scores = score_masks(module, masks, mse, batches, SGD)
    close(scores.losses, reference(module, masks, masks, batches)[0])
    assert scores.gradients["0.weight"].any()


@pytest.mark.parametrize("shape", [(4, 1), (1, 3), (2, 1), (2, 3)])
def test_structured_masks_cover_blocks(shape):
    module, batches = mlp(), regression_batches(3)
    small, blocks = torch.rand(3, *shape), (4 // shape[0], 3 // shape[1])
    full = small.repeat_interleave(blocks[0], 1).repeat_interleave(blocks[1], 2)
    found, expected = (
        score_masks(module, {"0.weight": m}, mse, batches, SGD) for m in (small, full)
    )
    close(found.losses, expected.losses)
    summed = expected.gradients["0.weight"].view(3, shape[0], blocks[0], shape[1], blocks[1])
    close(found.gradients["0.weight"], summed.sum((2, 4)))


def test_all_candidates_see_the_same_dropout_in_any_tiling():
    module, batches = mlp(nn.Dropout()), regression_batches(3)
    masks, found = {"0.weight": torch.ones(9, 4, 3)}, []
    for limit in (None, 50_000):
        torch.manual_seed(2)
        found.append(score_masks(module, masks, mse, batches, SGD, memory_limit=limit).losses)
    close(found, [found[0][0].expand(9)] * 2)
    assert score_masks(module, masks, mse, batches, SGD).losses[0] != found[0][0]


def test_learning_rates_follow_their_candidates_across_tiles():
    module, batches, rates = mlp(), regression_batches(3), torch.linspace(0.01, 0.2, 7)
    masks = {"0.weight": torch.ones(7, 4, 3)}
    found = score_masks(module, masks, mse, batches, hl.optim.SGD(rates), memory_limit=50_000)
    alone = score_masks(module, {"0.weight": torch.ones(1, 4, 3)}, mse, batches, hl.optim.SGD(0.2))
    close(found.losses[-1:], alone.losses)


@pytest.mark.parametrize("kind", [hl.optim.Adam, hl.optim.RMSprop])
def test_weight_decay_does_not_blow_up_the_gradient_of_a_pruned_entry(kind):
    module, batches, masks = mlp(), regression_batches(9), {"0.weight": torch.rand(3, 4, 3) < 0.5}
    found, without = (
        score_masks(module, masks, mse, batches, kind(1e-3, weight_decay=decay)).gradients
        for decay in (1e-2, 0)
    )
    close(found, without, rtol=0, atol=0.05)


def test_a_diverged_candidate_is_reported_and_never_best():
    module, batches = mlp(), regression_batches(3)
    masks = {"2.weight": torch.tensor([torch.nan, 1, 1e300, 0.5]).view(4, 1, 1)}
    with pytest.warns(RuntimeWarning, match="candidates 0, 2"):
        scores = score_masks(module, masks, mse, batches, SGD)
    assert scores.diverged.tolist() == [True, False, True, False]
    assert set(scores.ranking[:2].tolist()) == {1, 3}
    assert scores.gradients["2.weight"][[1, 3]].isfinite().all()
    assert hl.pruning.Scores(torch.tensor([-torch.inf, 5.0]), None).best == 1
    with pytest.raises(ValueError, match="Every candidate diverged"):
        _ = hl.pruning.Scores(torch.tensor([torch.nan]), None).best


def test_a_candidate_whose_meta_gradient_is_not_finite_has_diverged():
    def loss_fn(model, x, y):  # Its second derivative is undefined at a row of zeros.
        return mse(model, x, y) + 0.01 * model[0].weight.norm(dim=1).sum()

    module, batches, masks = mlp(), regression_batches(3), torch.ones(3, 4, 3)
    masks[1, 2] = 0
    with pytest.warns(RuntimeWarning, match="candidates 1"):
        scores = score_masks(module, {"0.weight": masks}, loss_fn, batches, SGD)
    assert scores.losses.isfinite().all() and scores.diverged.tolist() == [False, True, False]
    assert scores.ranking[-1] == 1 and scores.saliency["0.weight"][[0, 2]].isfinite().all()
    large = {"weight": torch.full((2, 4), 6e4, dtype=torch.half)}  # Only their sum overflows.
    assert not hl.pruning.Scores(torch.ones(2), large).diverged.any()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("optimizer", [SGD, hl.optim.Adam()])
def test_working_memory_stays_under_the_limit(optimizer, gradients):
    module = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 2))
    masks, batches = random_masks(module, 100), regression_batches(4, size=32)
    results = 8 * gradients * sum(mask.numel() for mask in masks.values())
    options = {"gradients": gradients, "memory_limit": "8MB"}
    assert (
        peak_bytes(lambda: score_masks(module, masks, mse, batches, optimizer, **options))
        < 8e6 + results
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": {"0.wieght": torch.ones(2, 4, 3)}}, "Did you mean '0.weight'"),
        ({"masks": {"0.weight": torch.ones(4, 3)}}, "K axis is missing"),
        ({"masks": {"0.weight": torch.ones(2, 3, 4)}}, r"\[2, 3, 4\].*\[K, 4, 3\]"),
        ({"masks": {"0.bias": torch.ones(2, 4), "2.bias": torch.ones(3, 2)}}, "unequal K"),
        ({"masks": {}}, "empty"),
        ({"batches": []}, "batches is empty"),
        ({"eval_batches": []}, "eval_batches is empty"),
        ({"batches": [(hl.PerSet(torch.ones(3, 3)), torch.ones(2))]}, "same batches"),
        ({"batches": itertools.repeat(())}, "over 100,000 batches"),
        ({"masking": "always"}, "masking must be one of"),
        ({"optimizer": 0.1}, r"hyperloss\.optim"),
    ],
)
def test_bad_input(change, message):
    arguments = {"masks": random_masks(mlp()), "batches": regression_batches(2), "optimizer": SGD}
    with pytest.raises((TypeError, ValueError), match=message):
        score_masks(mlp(), loss_fn=mse, **(arguments | change))


def test_plans_last_between_calls_but_not_beyond_the_module(monkeypatch):
    made, make_plan, record = [], planner.make_plan, cache.record
    monkeypatch.setattr(planner, "make_plan", lambda *args: made.append(1) or make_plan(*args))
    monkeypatch.setattr(cache, "record", lambda *args: made.append(1) or record(*args))
    module, counts = mlp(), []
    for _ in range(2):
        masks = {"0.weight": torch.rand(3, 4, 3) < 0.5}
        hl.pruning.score_masks(module, masks, mse, regression_batches(2), hl.optim.SGD(0.1))
        counts.append(len(made))
    assert counts[0] == counts[1] > 0
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is None


def test_the_gradient_in_the_mask_of_a_complex_weight_is_real():
    module, x = nn.Linear(3, 2, dtype=torch.cdouble), torch.randn(5, 3, dtype=torch.cdouble)
    masks = (torch.rand(2, 2, 3) < 0.7).double().requires_grad_()
    by_hand = (x @ (module.weight * masks).mT + module.bias).abs().mean((1, 2))
    scores = score_masks(module, {"weight": masks}, lambda model, x: model(x).abs().mean(), [x])
    close(scores.gradients["weight"], torch.autograd.grad(by_hand.sum(), masks)[0])


@pytest.mark.parametrize(
    "options",
    [{}, {"first_order": True}, {"snapshots": 2}, {"gradients": False}, {"backend": "vmap"}],
    ids=str,
)
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("count", [1, 3])
def test_eval_batches_give_the_mean_of_their_scores(count, steps, options):
    module, batches = mlp(nn.BatchNorm1d(4)), regression_batches(steps)
    module[0].weight.requires_grad_(False)
    held_out = regression_batches(count - 1) + regression_batches(1, size=4)
    masks, optimizer = random_masks(module), SGD if steps else None
    scores = score_masks(
        module, masks, mse, batches, optimizer, eval_batches=iter(held_out), **options
    )
    each = [score_masks(module, masks, mse, [*batches, b], SGD, **options) for b in held_out]
    expected = [reference(module, masks, masks, [*batches, batch])[0] for batch in held_out]
    close(scores.losses, sum(expected).detach() / count)
    for name in masks if options.get("gradients", True) else ():
        close(scores.gradients[name], sum(one.gradients[name] for one in each) / count)


def test_eval_batches_with_weights_that_the_candidates_share():
    module = nn.Sequential(nn.Linear(3, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 2))
    masks, held_out = {"2.weight": torch.rand(3, 1, 400) < 0.5}, regression_batches(3)
    scores = score_masks(module, masks, mse, eval_batches=held_out)
    whole = score_masks(module, masks, mse, [tuple(map(torch.cat, zip(*held_out, strict=True)))])
    close((scores.losses, scores.gradients), (whole.losses, whole.gradients))


@pytest.mark.cpu_only
def test_the_activations_of_eval_batches_do_not_add_up():
    module, batch = mlp(), regression_batches(1, size=5000)

    def peak(count):
        options = {"eval_batches": batch * count, "backend": "vmap"}
        return peak_bytes(lambda: score_masks(module, random_masks(module), mse, **options))

    assert peak(20) < 1.5 * peak(2)
