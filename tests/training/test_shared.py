"""`shared=`, against K models that hold one trunk."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import (
    close,
    mlp,
    mse,
    native_target,
    needs_compiler,
    random_sets,
    regression_batches,
)
from tests.training.test_members import FLAGS, through_a_file


def with_one_trunk(module, sets):
    """Copies that share all but their last layer, and an optimiser for each of those."""
    trunk = copy.deepcopy(module[:-1])
    models = [nn.Sequential(*trunk, copy.deepcopy(module[-1])) for _ in sets["2.bias"]]
    for k, model in enumerate(models):
        model.load_state_dict({name: rows[k] for name, rows in sets.items()}, strict=False)
    return trunk, models, [torch.optim.Adam(model[-1].parameters(), 0.05) for model in models]


def step_by_hand(trunk, shared, members, batches):
    losses = torch.stack(
        [mse(model, *batch) for (model, _), batch in zip(members, batches, strict=True)]
    )
    losses.sum().backward()
    for parameter in trunk.parameters():
        parameter.grad /= len(losses)
    for optimizer in (shared, *(optimizer for _, optimizer in members)):
        optimizer.step()
        optimizer.zero_grad()
    return losses.detach()


@pytest.mark.parametrize("sizes", [[6, 6, 6], [4, 6, 4]], ids=str)
def test_heads_on_one_trunk(target_of, sizes):
    module = mlp()
    sets = random_sets(module, select="2")
    trunk, models, optimizers = with_one_trunk(module, sets)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, 0.9, 0, 0.1) for m in (module, trunk))
    head = module[2].weight.clone()
    run = hl.Trainer(target_of(module, "2"), sets, mse, hl.optim.Adam(0.05), shared=ours)
    for flags in FLAGS:
        batches, rows = [regression_batches(1, n)[0] for n in sizes], flags.nonzero()[:, 0].tolist()
        losses = run.step(*map(hl.Ragged, zip(*batches, strict=True)), active=flags)
        assert not losses.requires_grad
        if rows:
            members = [(models[k], optimizers[k]) for k in rows]
            close(losses[flags], step_by_hand(trunk, theirs, members, [batches[k] for k in rows]))
    close(module[0].state_dict(), trunk[0].state_dict())
    close(run.sets["2.weight"], torch.stack([model[2].weight for model in models]))
    assert module[2].weight.equal(head) and module[0].weight.grad is None


def batch_ensemble(target_of, gates):
    torch.manual_seed(1)
    layer = nn.Linear(3, 2)
    weight = hl.scaled(hl.scaled(layer.weight, gates[0][..., None]), gates[1][:, None])
    sets = {"weight": weight, "bias": torch.zeros(3, 2)}
    shared = torch.optim.AdamW([layer.weight], 0.1)
    return hl.Trainer(target_of(layer), sets, mse, hl.optim.SGD(0.1), shared=shared), layer


def test_the_base_of_factored_weights_as_in_tabm(target_of):
    gates, batches = (torch.randn(3, 2), torch.randn(3, 3)), regression_batches(5)
    run, layer = batch_ensemble(target_of, gates)
    weight, rows, columns, bias = (
        t.detach().clone().requires_grad_() for t in (layer.weight, *gates, torch.zeros(3, 2))
    )
    optimizers = torch.optim.AdamW([weight], 0.1), torch.optim.SGD([rows, columns, bias], 0.3)
    for i, (x, y) in enumerate(batches):
        if i == 2:
            state, (run, layer) = through_a_file(run.state_dict()), batch_ensemble(target_of, gates)
            run.load_state_dict(state)
        if i == 4:
            run, layer = copy.deepcopy((run, layer))
        outputs = (x * columns[:, None]) @ weight.T * rows[:, None] + bias[:, None]
        losses = (outputs - y).square().mean((1, 2))
        close(run.step(x, y), losses)
        losses.mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(layer.weight, weight)


def raising(model, x, y):
    return F.binary_cross_entropy(model(x).sigmoid(), (y > 0).to(x.dtype))


@pytest.mark.filterwarnings("ignore:Members 1 seem")
@pytest.mark.parametrize("loss_fn", [mse, raising])
def test_a_member_that_has_diverged_is_left_out_of_the_mean(target_of, loss_fn):
    module, batches = mlp(), regression_batches(3)
    sets, twin = random_sets(module, select="2"), copy.deepcopy(module)
    sets["2.weight"].data[1] = torch.nan
    for each, rows in ((module, [0, 1, 2]), (twin, [0, 2])):
        own, shared = {n: t[rows] for n, t in sets.items()}, torch.optim.SGD(each.parameters(), 0.1)
        run = hl.Trainer(target_of(each, "2"), own, loss_fn, hl.optim.SGD(0.1), shared=shared)
        for batch in batches:
            run.step(*batch)
    close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("culprit", ["everywhere", "in the trunk", "input"])
def test_so_is_one_whose_gradient_or_data_is_nan(target_of, culprit):
    def loss_fn(model, x, y, flag):
        error = model[0](x) if culprit == "in the trunk" else model(x)
        x = x + torch.where((flag == 0) & (culprit == "input"), torch.nan, 0)
        return mse(model, x, y) + (flag * error.square().sum()).sqrt()

    module, batch = mlp(nn.BatchNorm1d(4)), regression_batches(1)[0]
    sets, twin = random_sets(module, select="3"), copy.deepcopy(module)
    flags = torch.tensor([1, 0, 1])
    for each, active in ((module, None), (twin, flags == 1)):
        shared = torch.optim.SGD(each.parameters(), 0.1)
        run = hl.Trainer(target_of(each, "3"), sets, loss_fn, hl.optim.SGD(0.1), shared=shared)
        run.step(*batch, hl.PerSet(flags), active=active)
        assert all(tensor.isfinite().all() for tensor in run.sets.values())
    close(module.state_dict(), twin.state_dict())


@needs_compiler
@pytest.mark.cpu_only
def test_a_trunk_with_batch_norm_runs_once_for_all():
    modules, (x, y) = [mlp(nn.BatchNorm1d(4))], regression_batches(1)[0]
    modules += [copy.deepcopy(modules[0]) for _ in range(2)]
    modules[1][1].running_mean += 1
    target, sets = native_target(copy.deepcopy(modules[0]), "3"), hl.stack(modules, "3")
    for _ in range(4):
        close(target.loss(sets, mse, x, y), torch.stack([mse(module, x, y) for module in modules]))
    close(sets, hl.stack(modules, "3"))
    with torch.profiler.profile() as profile:
        target.loss(sets, mse, x, y)
    assert sum(event.name == "aten::tanh" for event in profile.events()) == 1


def test_parameters_that_the_loss_does_not_use_give_a_warning():
    module, shared = mlp(), torch.optim.SGD(mlp().parameters())
    run = hl.Trainer(hl.Target(module), random_sets(module), mse, hl.optim.SGD(), shared=shared)
    with pytest.warns(RuntimeWarning, match="none of the parameters of `shared`"):
        run.step(*regression_batches(1)[0])


@pytest.mark.parametrize("way", ["auto", "vmap"])
def test_so_is_one_that_overflows_float16(target_of):
    module, (x, y) = mlp().float(), (t.float() for t in regression_batches(1)[0])
    sets, twin = random_sets(module, select="2"), copy.deepcopy(module)
    scales = torch.tensor([1, 1e9, 1]).float()

    def loss_fn(model, scale):
        return scale * F.mse_loss(model(x).float(), y)

    for each, active in ((module, None), (twin, scales == 1)):
        shared = torch.optim.SGD(each.parameters(), 0.1)
        run = hl.Trainer(target_of(each, "2"), sets, loss_fn, hl.optim.SGD(0.1), shared=shared)
        with torch.autocast(x.device.type, torch.float16):
            run.step(hl.PerSet(scales), active=active)
        assert run.sets["2.bias"][1].equal(sets["2.bias"][1])
    close(module.state_dict(), twin.state_dict(), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda m: hl.optim.SGD(0.1), TypeError, "from `torch.optim`"),
        (lambda m: torch.optim.LBFGS(m.parameters()), TypeError, "needs a closure"),
        (lambda m: torch.optim.SGD(m[2].parameters()), ValueError, "nothing to train"),
    ],
)
def test_bad_input(make, error, message):
    module = mlp()
    sets = random_sets(module, select="2")
    with pytest.raises(error, match=message):
        hl.Trainer(hl.Target(module, "2"), sets, mse, hl.optim.SGD(0.1), shared=make(module))


def test_earlier_members_are_not_paired_with_the_present_shared_parameters():
    module = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    shared, sets = torch.optim.SGD(module[0].parameters()), hl.stack([module] * 2, "1")
    run = hl.Trainer(hl.Target(module, "1"), sets, mse, hl.optim.SGD(0.1), shared=shared)
    with pytest.raises(ValueError, match="keep_best cannot be used with `shared=`"):
        run.keep_best([1.0, 2.0])
