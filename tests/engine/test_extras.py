"""A loss function that returns `(loss, extra)`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from tests.helpers import (
    close,
    copies_of,
    gradients_of,
    make_target,
    mlp,
    mse,
    native_target,
    needs_native,
    random_sets,
    regression_batches,
)


def with_extras(model, x, y):
    output = model[:2](x)
    loss = output.square().mean()
    return loss, {
        "rest": F.mse_loss(model[2](output), y),
        "again": loss,
        "best": output.argmax(),
        "n": 6,
    }


@pytest.mark.parametrize("used", [("loss",), ("rest",), ("loss", "rest", "again")])
@pytest.mark.parametrize("flat", [False, True])
def test_values_and_gradients_are_those_of_copies(target_of, used, flat):
    module, batch = mlp(), regression_batches(1)[0]
    target, sets = target_of(module), random_sets(module, 5)
    losses, extra = target.loss(target.layout.flatten(sets) if flat else sets, with_extras, *batch)
    copies = copies_of(module, sets)
    rows = [{"loss": loss, **more} for loss, more in (with_extras(twin, *batch) for twin in copies)]
    expected = {key: torch.stack([row[key] for row in rows]) for key in rows[0] if key != "n"}
    assert extra.pop("n") == 6
    found = {"loss": losses, **extra}
    close(found, expected)
    for results in (found, expected):
        sum(results[key].sin().sum() for key in used).backward()
    names = [name for name in sets if copies[0].get_parameter(name).grad is not None]
    close({name: sets[name].grad for name in names}, gradients_of(copies, names))
    assert flat or all(sets[name].grad is None for name in sets.keys() - names)


def test_an_extra_reaches_a_shared_parameter_that_the_loss_does_not(target_of):
    module, batch = mlp(), regression_batches(1)[0]
    sets = random_sets(module, 5, "0")
    target_of(module, "0").loss(sets, with_extras, *batch)[1]["rest"].sum().backward()
    found, module[2].weight.grad = module[2].weight.grad, None
    expected = sum(
        torch.autograd.grad(mse(t, *batch), t[2].weight)[0] for t in copies_of(module, sets)
    )
    close(found, expected)


def with_accuracy(model, x, y):
    output = model(x)
    return F.mse_loss(output, y), (output.detach() > y).double().mean()


def test_tiles_keep_no_activations():
    module = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 2))
    target, sets = make_target("tiled", module), random_sets(module, 20)
    batch = regression_batches(1, 500)[0]
    assert "each tile's gradient is taken at once" in target.explain(sets, with_accuracy, *batch)
    plain = peak_bytes(lambda: target.loss(sets, mse, *batch).sum().backward())
    assert (
        peak_bytes(lambda: target.loss(sets, with_accuracy, *batch)[0].sum().backward())
        < 1.2 * plain
    )


class TestNative:
    pytestmark = needs_native

    def test_the_gradient_is_still_taken_at_once(self):
        module = mlp()
        explained = native_target(module).explain(
            random_sets(module), with_accuracy, *regression_batches(1)[0]
        )
        assert "taken at once" in explained


def test_others_that_take_a_loss_drop_the_extra():
    module, batches, found = mlp(), regression_batches(3), []
    history = hl.History(module, 1)
    history.push()
    for loss_fn in (mse, with_accuracy):
        masks = [
            hl.pruning.find_mask(module, loss_fn, batches, 0.5, method=m)
            for m in ("grasp", "prospr")
        ]
        found.append([masks, history.backward(loss_fn, *batches[0])])
    close(*found)


@pytest.mark.parametrize(
    ("fn", "message"),
    [(lambda m, x: (m(x), 1), "must return a scalar"), (lambda m, x: (m(x).sum(), 1, 2), "pair")],
)
def test_bad_results(fn, message):
    module = mlp()
    with pytest.raises(ValueError, match=message):
        hl.Target(module).loss(random_sets(module), fn, torch.randn(2, 3))
