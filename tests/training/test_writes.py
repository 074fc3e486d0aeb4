"""A write to what a Trainer gives out reaches the run, or raises."""

import copy
import io
import operator

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import close, mlp, mse, regression_batches

# Each sets an item of the dict to twice its value plus one.
WRITES = {
    "item": lambda sets, name: operator.setitem(sets, name, 2 * sets[name] + 1),
    "update": lambda sets, name: sets.update({name: 2 * sets[name] + 1}),
    "|=": lambda sets, name: operator.ior(sets, {name: 2 * sets[name] + 1}),
    "+=": lambda sets, name: operator.setitem(sets, name, sets[name].add_(sets[name] + 1)),
    "rows": lambda sets, name: [sets[name][k].mul_(2).add_(1) for k in range(2)],
    "data": lambda sets, name: sets[name].data.mul_(2).add_(1),
    "data =": lambda sets, name: setattr(sets[name], "data", 2 * sets[name].data + 1),
}


def every_kind(**options):
    """A run with a sparse weight, a masked one, dense ones and buffers; its masks; and a batch."""
    module = nn.Sequential(nn.Linear(128, 64), nn.BatchNorm1d(64), nn.Linear(64, 2))
    masks = {"0.weight": torch.rand(2, 64, 128) < 0.05, "2.weight": torch.rand(2, 2, 64) < 0.5}
    target, optimizer = hl.Target(module), hl.optim.SGD(0.01, 0.5)
    run = hl.Trainer(target, hl.stack([module] * 2), mse, optimizer, masks=masks, **options)
    return target, run, masks, (torch.randn(4, 128), torch.randn(4, 2))


def values(sets):
    return {name: value.detach().clone() for name, value in sets.items()}


@pytest.mark.cpu_only
@pytest.mark.parametrize(("grad", "first_order"), [(False, False), (True, False), (True, True)])
def test_every_way_of_writing_reaches_every_kind_of_tensor(grad, first_order):
    with torch.set_grad_enabled(grad):
        target, run, masks, batch = every_kind(first_order=first_order)
        assert run._run.state.positions().keys() == {"0.weight"}
        for way, write in WRITES.items():
            run.step(*batch)
            expected = values(run.sets)
            for name in ("0.weight", "2.weight", "2.bias", "1.running_var"):
                write(run.sets, name)
                expected[name] = (2 * expected[name] + 1) * masks.get(name, 1)
            close(run.state_dict()["sets"], expected, msg=way)
            close(dict(run.sets), expected, msg=way)
            close(run.step(*batch), target.loss(expected, mse, *batch), msg=way)
            run.sets = {
                name: value / 4 if "num" not in name else value for name, value in expected.items()
            }


@pytest.mark.parametrize("name", ["0.weight", "2.bias", "1.running_var"])
def test_a_tensor_stays_the_runs_own_until_the_next_step(name):
    _, run, masks, batch = every_kind()
    run.step(*batch)
    held, expected = run.sets[name].detach(), values(run.sets)[name]
    for between in (
        run.state_dict,
        torch.no_grad()(lambda: run.sets),
        run.detach,
        lambda: run.sets,
    ):
        held += 1
        between()
    held += 1
    close(run.sets[name], (expected + 5) * masks.get(name, 1))
    sets = run.sets
    run.step(*batch)
    after = values(run.sets)
    sets[name].zero_()
    sets["1.bias"] = None
    del sets["2.weight"]
    close(dict(run.sets), after)


@pytest.mark.parametrize("options", [{}, {"snapshots": 2}, {"first_order": True}])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_write_is_differentiable(options, in_place):
    target, batches, found = hl.Target(mlp()), regression_batches(2), []
    gain = torch.tensor(0.5, requires_grad=True)
    for is_whole in (False, True):
        run = hl.Trainer(target, hl.repeat(target, 2), mse, hl.optim.SGD(0.1, 0.9), **options)
        run.step(*batches[0])
        if is_whole:
            run.sets = run.sets | {"0.bias": run.sets["0.bias"] + gain}
        elif in_place:
            run.sets["0.bias"].add_(gain)
        else:
            run.sets["0.bias"] = run.sets["0.bias"] + gain
        with torch.no_grad():
            run.state_dict()
        run.step(*batches[1])
        total = target.loss(run.sets, mse, *batches[0]).sum()
        found.append(torch.autograd.grad(total, [gain, *target.module.parameters()]))
    close(*found)


@torch.no_grad()
def test_evaluating_in_train_mode_updates_only_the_users_buffers():
    target, run, _, (x, y) = every_kind()
    run.step(x, y)
    run.sets["1.running_var"].fill_(2)
    before, sets = values(run.sets), run.sets
    target(sets, x)
    assert sets["1.num_batches_tracked"].tolist() == [2, 2]
    target({name: value[:1] for name, value in run.sets.items()}, x)
    with torch.inference_mode():
        target.loss(run.sets, mse, x, y)
    close(dict(run.sets), before)
    run.sets = sets
    assert run.sets["1.num_batches_tracked"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda run: run.sets.update({"0.bias": torch.zeros(2, 4), "0.bais": None}), "'0.bais'"),
        (lambda run: run.sets.update({"0.bias": torch.zeros(4)}), "K axis is missing"),
        (lambda run: run.sets.update({"0.bias": torch.zeros(3, 4)}), "unequal K"),
        (lambda run: run.sets.setdefault("extra", torch.zeros(2)), "'extra'"),
        (lambda run: run.sets.pop("0.bias"), r"dict\(run.sets\)"),
        (lambda run: operator.delitem(run.sets, "0.bias"), "Nothing can be removed"),
        (lambda run: run.sets.popitem(), "Nothing can be removed"),
        (lambda run: run.sets.clear(), "Nothing can be removed"),
        (lambda run: [setattr(run.sets["0.bias"], "data", torch.ones(9)), run.sets], "has shape"),
        (lambda run: setattr(run, "lr", 0.5), "no attribute 'lr'"),
        (lambda run: setattr(run, "steps", 5), "no setter"),
        (lambda run: setattr(run.optimizer, "lr", 0.5), "cannot assign"),
    ],
)
def test_a_write_that_cannot_reach_the_run_raises(write, message):
    target = hl.Target(mlp())
    run = hl.Trainer(target, hl.repeat(target, 2), mse, hl.optim.SGD(0.1))
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        write(run)
    close(dict(run.sets), hl.repeat(target, 2))


@torch.no_grad()
def test_writes_to_factors():
    module = nn.Linear(3, 2, bias=False)
    target, left, right = hl.Target(module), torch.randn(2, 2, 1), torch.randn(2, 1, 3)
    arguments = target, {"weight": hl.low_rank(module.weight, left, right)}, mse, hl.optim.SGD(0.1)
    run = hl.Trainer(*arguments)
    run.sets["weight"].factors.left.mul_(2)
    close(run.sets["weight"].to_dense(), module.weight + 2 * left @ right)
    run.sets["weight"] = hl.low_rank(module.weight, left, -right)
    close(run.sets["weight"].to_dense(), module.weight - left @ right)
    with pytest.raises(TypeError, match="held as factors"):
        run.sets["weight"].zero_()

    masks = {"weight": torch.rand(2, 2, 3) < 0.5}
    run = hl.Trainer(*arguments, masks=masks)
    run.sets["weight"].add_(1)
    with pytest.raises(ValueError, match="is factored and has a mask"):
        run.step(*regression_batches(1)[0])
    close(run.sets["weight"], (module.weight + left @ right) * masks["weight"])


@torch.no_grad()
def test_the_sets_serve_as_an_ordinary_dict():
    target, file, x = hl.Target(mlp()), io.BytesIO(), torch.randn(3)
    run = hl.Trainer(target, hl.repeat(target, 2), mse, hl.optim.SGD(0.1))
    torch.save(run.sets, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for own in loaded, copy.copy(run.sets), copy.deepcopy(run.sets), run.sets.copy(), run.sets | {}:
        close(own, hl.repeat(target, 2))
        own["0.bias"] = None
        del own["2.bias"]
    outputs = torch.func.vmap(lambda own: torch.func.functional_call(target.module, own, x))(
        run.sets
    )
    close(outputs, target(run.sets, x))
    biases = target.map(run.sets, lambda model, own: own["0.bias"], hl.PerSet(run.sets))
    close(biases, hl.repeat(target, 2)["0.bias"])


@pytest.mark.parametrize("grad", [False, True])
def test_a_frozen_weight_is_the_users_too_after_a_step(grad):
    module = mlp()
    module[0].requires_grad_(False)
    with torch.set_grad_enabled(grad):
        run = hl.Trainer(hl.Target(module), hl.repeat(module, 2), mse, hl.optim.SGD(0.1))
        earlier = run.sets
        run.step(*regression_batches(1)[0])
        earlier["0.weight"].zero_()
        run.sets["0.bias"].zero_()
    close([run.sets["0.weight"][0], earlier["0.bias"][0]], [*module[0].parameters()])
