"""Members with lives of their own, against separate copies under `torch.optim`."""

import copy
import io
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from hyperloss._engine import behind
from tests.helpers import (
    close,
    finite_difference,
    mlp,
    mse,
    native_target,
    needs_compiler,
    python_calls,
    random_sets,
    regression_batches,
    seed,
)
from tests.training.test_hyperparameters import Adagrad
from tests.training.test_trainer import RATES, modes

OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "SGD": {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1},
}
FLAGS = [[1, 0, 1], [1, 0, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1], [0, 1, 1], [1, 1, 1]]
FLAGS = torch.tensor(FLAGS, dtype=torch.bool, device="cpu")


def make(slope=0.1):
    """Before a norm, a bias could have a gradient of mere rounding errors, which Adam scales up."""
    return mlp(nn.LeakyReLU(slope), nn.Tanh(), nn.BatchNorm1d(4))


def rate(step):
    return torch.tensor(RATES) / (1 + step)


class Member:
    """A module, its optimiser and its best state, as a user would keep them."""

    def __init__(self, module, name, lr):
        self.module, self.name, self.lr, self.steps = module, name, lr, 0
        self.optimizer = getattr(torch.optim, name)(module.parameters(), lr, **OPTIMIZERS[name])
        self.score, self.best = torch.inf, None

    def step(self, *batch):
        self.optimizer.param_groups[0]["lr"] = self.lr / (1 + self.steps)
        self.optimizer.zero_grad()
        with torch.enable_grad():
            (loss := mse(self.module, *batch)).backward()
        self.optimizer.step()
        self.steps += 1
        return loss.detach()

    def keep_best(self, score):
        if improved := score < self.score:
            self.score, self.best = score, copy.deepcopy(self.module)
        return improved


def population(name, target_of=hl.Target, **options):
    members = [Member(make(0.1 * k), name, RATES[k]) for k in range(3)]
    optimizer = getattr(hl.optim, name, Adagrad)(rate, **OPTIMIZERS[name])
    sets = hl.stack(member.module for member in members)
    return hl.Trainer(target_of(make(0.0)), sets, mse, optimizer, **options), members


def step_both(run, members, flags, sizes=None):
    batches = [regression_batches(1, size)[0] for size in sizes or [6]]
    batch = [*map(hl.Ragged, zip(*batches, strict=True))] if sizes else batches[0]
    expected = [
        member.step(*batches[k if sizes else 0]) if flag else torch.tensor(torch.nan)
        for k, (member, flag) in enumerate(zip(members, flags, strict=True))
    ]
    close(run.step(*batch, active=flags), torch.stack(expected), equal_nan=True, rtol=1e-6)


def check(run, members, which="module"):
    sets = run.sets if which == "module" else run.best
    for k, member in enumerate(members):
        module = getattr(member, which)
        close({n: sets[n][k] for n in module.state_dict()}, module.state_dict(), atol=1e-7)
        assert sets["1.negative_slope"][k] == module[1].negative_slope
    assert run.member_steps.tolist() == [member.steps for member in members]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@modes
@pytest.mark.parametrize("sizes", [None, [5, 3, 5]], ids=["shared", "ragged"])
def test_active_members(target_of, grad, options, sizes):
    run, members = population("AdamW", target_of, **options)
    with torch.set_grad_enabled(grad):
        for flags in FLAGS:
            step_both(run, members, flags, sizes)
    check(run, members)
    assert run.steps == len(FLAGS)


EVENTS = st.sampled_from(
    ["step"] * 4 + ["again"] * 3 + ["ragged", "reset", "select", "best", "save", "read"]
)


@pytest.mark.parametrize("name", OPTIMIZERS)
@settings(max_examples=12)
@given(st.lists(st.tuples(EVENTS, st.integers(0, 7)), min_size=8, max_size=16), st.booleans())
def test_any_life(name, events, grad):
    seed(0)
    (run, members), flags = population(name), [True, False, True]
    for event, number in events:
        chosen = [bool(number >> k & 1) for k in range(3)]
        with torch.set_grad_enabled(grad):
            if event in ("step", "again", "ragged"):
                flags = flags if event == "again" else chosen
                step_both(run, members, flags, [5, 3, 5] if event == "ragged" else None)
            elif event == "reset":
                fresh = {k: make(number / 10) for k in range(3) if chosen[k]}
                run.reset(chosen, hl.stack(fresh.values() or [make()]))
                for k, module in fresh.items():
                    members[k] = Member(module, name, members[k].lr)
                    members[k].best = copy.deepcopy(module)
            elif event == "select":
                run.select(order := [number % 3, 2, 0])
                members = [copy.deepcopy(members[k]) for k in order]
            elif event == "best":
                scores = torch.rand(3).tolist()
                assert run.keep_best(scores).tolist() == [*map(Member.keep_best, members, scores)]
                check(run, members, "best")
            elif event == "save":
                state, run = through_a_file(run.state_dict()), population(name)[0]
                run.load_state_dict(state)
            else:
                run.sets["0.bias"]
    step_both(run, members, [True] * 3)
    check(run, members)
    assert run.best_scores.tolist() == [member.score for member in members]


@torch.no_grad()
def test_inactive_members_do_not_run_and_keep_every_bit():
    module, counts = mlp(), []
    module.register_forward_hook(lambda *_: counts.append(1))

    def loss_fn(model, x, y):
        outputs = model(x)
        return F.mse_loss(outputs, y), {"hits": (outputs > 0).sum(), "outputs": outputs}

    sets = random_sets(module, 4)
    sets["0.weight"][1] = torch.nan
    run = hl.Trainer(hl.Target(module, backend="loop"), sets, loss_fn, hl.optim.AdamW())
    (x, y), flags = regression_batches(1)[0], [True, False, False, True]
    batch = hl.Ragged([x, None, None, x[:2]]), hl.Ragged([y, None, None, y[:2]])
    for _ in range(4):
        counts.clear()
        losses, extra = run.step(*batch, active=flags)
    assert len(counts) == 2
    assert losses.isnan().tolist() == [False, True, True, False] and not extra["hits"][1:3].any()
    assert [len(output) for output in extra["outputs"]] == [6, 0, 0, 2]
    close(
        {n: t[1:3] for n, t in run.sets.items()},
        {n: t[1:3] for n, t in sets.items()},
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    losses, extra = run.step(x, y, active=[False] * 4)
    assert losses.isnan().all() and extra["outputs"].shape == (4, 6, 2)


@needs_compiler
@pytest.mark.cpu_only
@pytest.mark.parametrize("seeds", [None, [1, 2, 3]])
@torch.no_grad()
def test_steps_of_the_same_members_only_check_guards_and_launch(seeds):
    modules, batch = [mlp(nn.Dropout(p)) for p in (0, 0.1, 0.2)], regression_batches(1)[0]
    optimizer = {"0": hl.optim.Adam(rate), "*": hl.optim.SGD(0.1, lambda step: 0.9)}
    run = hl.Trainer(native_target(modules[0]), hl.stack(modules), mse, optimizer, seeds=seeds)
    for flags in [FLAGS[0], *[FLAGS[6]] * 5]:
        files = python_calls(lambda flags=flags: run.step(*batch, active=flags))
    assert not any(file.endswith(("planner.py", "run.py")) for file in files)


@needs_compiler
@pytest.mark.cpu_only
@torch.no_grad()
def test_guards_outlast_a_change_of_k_but_not_a_wrong_length():
    module, (x, y) = mlp(), map(torch.stack, zip(*regression_batches(4), strict=True))
    target, sets = native_target(module), random_sets(module, 4)
    run = hl.Trainer(target, sets, mse, hl.optim.SGD(0.1))
    for _ in range(4):
        run.step(hl.PerSet(x), hl.PerSet(y))
        target.loss(sets, mse, hl.PerSet(x), hl.PerSet(y))
    for call in (run.step, lambda *batch: target.loss(sets, mse, *batch)):
        with pytest.raises(ValueError, match="must be K = 4"):
            call(hl.PerSet(x[:3]), hl.PerSet(y[:3]))
    files = python_calls(lambda: run.step(hl.PerSet(x), hl.PerSet(y), active=[False, *[True] * 3]))
    assert not any(file.endswith("check.py") for file in files)


@torch.no_grad()
def test_what_the_user_holds_stays_apart_from_inactive_members():
    run, members = population("SGD")
    for flags in FLAGS:
        held = run.sets
        before = copy.deepcopy(dict(held))
        step_both(run, members, flags)
        assert run.member_steps.max() <= run.steps
        close(dict(held), before)
        for tensor in held.values():
            tensor.zero_()
    check(run, members)


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"snapshots": 2}])
def test_gradients_go_through_inactive_steps_and_resets(target_of, options):
    module, batches = mlp(), regression_batches(len(FLAGS))
    target = target_of(module)

    def total(point):
        sets = {name: point[name] for name in target.layout.shapes}
        optimizer = hl.optim.Adam(lambda step: point["lr"] / (1 + step), eps_root=1e-4)
        run, found = hl.Trainer(target, sets, mse, optimizer, **options), 0
        for i, (batch, flags) in enumerate(zip(batches, FLAGS, strict=True)):
            found = found + run.step(*batch, active=flags)[flags].sum()
            if i == 2:
                run.reset([2], {name: rows[:1] for name, rows in sets.items()})
        return found + target.loss(run.sets, mse, *batches[0]).sum()

    point = random_sets(module) | {"lr": torch.tensor(RATES, requires_grad=True)}
    direction = {name: torch.randn_like(value) for name, value in point.items()}
    gradients = torch.autograd.grad(total(point), [*point.values()])
    slope = sum((g * d).sum() for g, d in zip(gradients, direction.values(), strict=True))
    close(slope, finite_difference(total, point, direction), rtol=1e-5)


def test_a_long_run_with_gradients_on_drops_its_graph():
    run, members = population("SGD")
    for i in range(40):
        step_both(run, members, FLAGS[i // 5])
    check(run, members)
    assert len(behind(run.sets["0.weight"])) < 30
    with pytest.raises(RuntimeError, match="keep_graph=True"):
        run.sets["0.weight"].sum().backward()


def with_noise(gradients):
    return {name: g + torch.randn_like(g) for name, g in gradients.items()}


@pytest.mark.parametrize("transform", [None, with_noise])
@torch.no_grad()
def test_with_seeds_a_member_draws_as_it_would_alone(target_of, transform):
    modules = [mlp(nn.Dropout(p), nn.Dropout(0.3)) for p in (0, 0.2, 0.5)]
    batches, seeds, options = regression_batches(len(FLAGS)), [7, 0, 3], {"transform": transform}

    def start(rows):
        sets, own = hl.stack(modules[k] for k in rows), [seeds[k] for k in rows]
        return hl.Trainer(target_of(modules[0]), sets, mse, hl.optim.SGD(0.1), seeds=own, **options)

    run, alone, before = start([2, 0, 1]), [start([k]) for k in range(3)], torch.get_rng_state()
    run.select([1, 2, 0])
    for i, (batch, flags) in enumerate(zip(batches, FLAGS, strict=True)):
        if i == 4:
            run = copy.deepcopy(run)
            run.reset([1], hl.stack(modules[1:2]), seeds=[11])
            seeds[1] = 11
            alone[1] = start([1])
        expected = [alone[k].step(*batch) for k in range(3) if flags[k]]
        close(run.step(*batch, active=flags)[flags], torch.cat([torch.empty(0), *expected]))
    assert torch.get_rng_state().equal(before)


@torch.no_grad()
def test_seeded_draws_differ_between_members_and_steps():
    module = mlp(nn.Dropout())
    run = hl.Trainer(hl.Target(module), hl.repeat(module, 3), mse, hl.optim.SGD(0), seeds=[0, 1, 0])
    batch = regression_batches(1, 50)[0]
    losses = torch.stack([run.step(*batch) for _ in range(6)])
    assert losses[:, 0].equal(losses[:, 2]) and len(losses.unique()) == 12


@pytest.mark.parametrize("size", [4, 128], ids=["dense", "listed"])
@torch.no_grad()
def test_a_reset_member_keeps_its_mask_and_its_settings(size):
    def wide(slope):
        return nn.Sequential(nn.Linear(3, size), nn.LeakyReLU(slope), nn.Linear(size, size))

    masks, batch = (
        {"2.weight": torch.rand(2, size, size) < 0.08},
        (torch.randn(6, 3), torch.randn(6, size)),
    )
    target, sets = hl.Target(wide(0.1)), hl.stack([wide(0.2), wide(0.3)])
    run, fresh = (hl.Trainer(target, sets, mse, hl.optim.Adam(), masks=masks) for _ in range(2))
    for flags in ([True, True], [False, True], [True, True]):
        run.step(*batch, active=flags)
    run.reset([1], target.layout.flatten(sets)[1:])
    for _ in range(3):
        close(run.step(*batch)[1], fresh.step(*batch)[1])


def test_a_member_that_made_the_loss_raise_can_start_afresh():
    def loss_fn(model, x, y):
        return F.binary_cross_entropy(model(x).sigmoid(), (y > 0).double())

    modules, batch = [make(0.1 * k) for k in range(3)], regression_batches(1)[0]
    sets = hl.stack(modules)
    run, fresh = (hl.Trainer(hl.Target(make()), sets, loss_fn, hl.optim.Adam()) for _ in range(2))
    with torch.no_grad():
        run.sets["0.weight"][2] = torch.nan
        with pytest.warns(RuntimeWarning, match="Members 2 seem"):
            losses = run.step(*batch, active=[False, True, True])
        with pytest.warns(RuntimeWarning, match="Members 2 seem"):
            assert run.step(*batch, active=[False, False, True]).isnan().all()
        assert run.sets["1.negative_slope"].equal(sets["1.negative_slope"])
        run.reset(losses.isnan() & torch.tensor([False, True, True]), hl.stack(modules[2:]))
        close(run.step(*batch)[::2], fresh.step(*batch)[::2])


@torch.no_grad()
def test_the_best_sets_are_copies_and_nan_is_no_improvement():
    run, members = population("SGD")
    with pytest.raises(RuntimeError, match="keep_best"):
        _ = run.best
    start = copy.deepcopy(dict(run.sets))
    assert run.keep_best(torch.tensor([1, torch.nan, 1])).tolist() == [True, False, True]
    step_both(run, members, [True] * 3)
    hl.Target(make()).loss(run.best, mse, *regression_batches(1)[0])
    run.best["0.bias"].zero_()
    assert run.keep_best([1, torch.nan, 0.5]).tolist() == [False, False, True]
    close(run.best, {n: torch.cat([start[n][:2], t[2:]]) for n, t in run.sets.items()})


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda run, b: run.step(*b, active=[True, False]), ValueError, "2 flags, but there are 3"),
        (lambda run, b: run.step(*b, active=[0, 1, 2]), TypeError, "no indices"),
        (lambda run, b: run.step(*b, active=True), TypeError, "a bool for each member"),
        (lambda run, b: run.step(hl.PerSet(b[0][:2]), b[1], active=FLAGS[0]), ValueError, "K = 3"),
        (lambda run, b: run.step(b[0][:, :2], b[1], active=FLAGS[6]), RuntimeError, "shapes"),
        (lambda run, b: run.keep_best([1, 2]), ValueError, "each of the 3 members"),
        (lambda run, b: run.keep_best(FLAGS[0]), ValueError, "a real score"),
        (lambda run, b: run.reset([0, 0], hl.stack([make()])), ValueError, "twice"),
        (lambda run, b: run.reset([3], hl.stack([make()])), IndexError, "index 3"),
        (lambda run, b: run.reset([0], hl.repeat(make(), 2)), ValueError, "1 indices, but 2 sets"),
        (lambda run, b: run.reset([0], hl.stack([mlp()])), ValueError, "no parameter"),
        (lambda run, b: run.reset([0], hl.stack([make()]), seeds=[1]), ValueError, "without them"),
        (lambda run, b: run.to_torch(3), IndexError, "index 3"),
        (lambda run, b: population("SGD", seeds=[1, 2]), ValueError, "2 seeds, but 3 members"),
        (lambda run, b: population("SGD", seeds=[1, 2, 0.5]), TypeError, "seed must be an int"),
        (lambda run, b: population("SGD", seeds=5), TypeError, "as a list"),
    ],
)
@torch.no_grad()
def test_bad_input_leaves_the_run_as_it_was(action, error, message):
    run, members = population("AdamW")
    step_both(run, members, FLAGS[0])
    with pytest.raises(error, match=message):
        action(run, regression_batches(1)[0])
    step_both(run, members, [True] * 3)
    check(run, members)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
@pytest.mark.parametrize("steps", [1, len(FLAGS)])
def test_a_member_goes_on_alone_under_torch(name, steps):
    run, members = population(name)
    for flags in FLAGS[:steps]:
        step_both(run, members, flags)
    for k, member in enumerate(members):
        twin = copy.copy(member)
        twin.module, twin.optimizer = run.to_torch(k)
        assert type(twin.optimizer) is type(member.optimizer)
        assert twin.optimizer.param_groups[0]["lr"] == pytest.approx(RATES[k] / (1 + member.steps))
        original = copy.deepcopy(member)
        for batch in regression_batches(3):
            close(twin.step(*batch), original.step(*batch), rtol=1e-6)
    check(run, members)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (Adagrad(0.1), {}, "no counterpart of your Adagrad"),
        (hl.optim.Adam(eps_root=0.1), {}, "has no `eps_root`"),
        (hl.optim.SGD({"0.bias": torch.ones(1, 4), "*": 1}), {}, "for each element"),
        (hl.optim.SGD(0.1), {"masks": {"0.weight": torch.ones(3, 4, 3)}}, "unmasked entries"),
    ],
)
def test_what_torch_cannot_go_on_with(optimizer, options, message):
    run = hl.Trainer(hl.Target(mlp()), random_sets(mlp()), mse, optimizer, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        run.to_torch(0)


@pytest.mark.parametrize("optimizer", [hl.optim.Adam(0.01), Adagrad(0.01)])
@pytest.mark.parametrize("way", ["auto", "vmap"])
@pytest.mark.parametrize("is_inside", [False, True])
@torch.no_grad()
def test_a_step_that_overflows_float16_is_skipped_for_that_member(target_of, optimizer, is_inside):
    module, (x, y) = mlp().float(), (t.float() for t in regression_batches(1)[0])
    sets, scales = random_sets(module), torch.tensor([[1, 1e9, 1], [1, 1, 1e9], [1, 1, 1]]).float()

    def loss_fn(model, scale):
        with torch.autocast(x.device.type, torch.float16) if is_inside else nullcontext():
            return scale * F.mse_loss(model(x).float(), y)

    run, twin = (hl.Trainer(target_of(module), sets, loss_fn, optimizer) for _ in range(2))
    with torch.autocast(x.device.type, torch.float16, enabled=not is_inside):
        for scale in [scales[2]] * 3 + [*scales]:
            run.step(hl.PerSet(scale))
            twin.step(torch.ones(()).float(), active=scale == 1)
    close(run.sets, twin.sets, atol=1e-4)
    assert all((run.sets[name] != sets[name]).flatten(1).any(1).all() for name in sets)


@torch.no_grad()
def test_a_rate_that_is_changed_in_place_reaches_the_active_members():
    lr, batch = torch.tensor(RATES), regression_batches(1)[0]
    for optimizer in (hl.optim.SGD(lr), Adagrad(lr)):
        run = hl.Trainer(hl.Target(mlp()), random_sets(mlp()), mse, optimizer)
        lr.fill_(0.1)
        for _ in range(4):
            run.step(*batch, active=FLAGS[0])
        lr.data.zero_()
        close(*[run.step(*batch, active=FLAGS[0]) for _ in range(2)], equal_nan=True)


@torch.no_grad()
def test_assigned_modules_bring_their_settings_and_a_bad_one_is_an_error():
    modules, batch = [mlp(nn.Dropout(p)) for p in (0.0, 0.2, 0.4)], regression_batches(1)[0]
    run = hl.Trainer(hl.Target(modules[0]), hl.stack(modules), mse, hl.optim.SGD([0.1].__getitem__))
    run.sets["1.p"][2] = 1.05
    with pytest.raises((RuntimeError, ValueError), match="between 0 and 1"):
        run.step(*batch)
    run.sets = hl.stack(mlp(nn.Dropout(0.0)) for _ in range(3))
    assert not run.sets["1.p"].any() and run.step(*batch).isfinite().all()
    assert run.to_torch(0)[1].param_groups[0]["lr"] == 0.1


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@torch.no_grad()
def test_a_cumulative_average_counts_each_members_own_batches(target_of):
    members = [Member(mlp(nn.BatchNorm1d(4, momentum=None)), "SGD", lr) for lr in RATES]
    sets, optimizer = hl.stack(m.module for m in members), hl.optim.SGD(rate, **OPTIMIZERS["SGD"])
    run = hl.Trainer(target_of(copy.deepcopy(members[0].module)), sets, mse, optimizer)
    for flags in FLAGS:
        step_both(run, members, flags)
    close(run.sets, hl.stack(member.module for member in members))


def saved_run(kind):
    """One of the runs in trainer-v3.pt, before its first step."""
    torch.manual_seed(0)
    modules = [mlp(nn.Dropout(p), nn.BatchNorm1d(4)) for p in (0, 0.2, 0.4)]
    optimizer = {"0.weight": hl.optim.Muon(rate, ns_dtype=None), "*": hl.optim.Adam(eps_root=0.1)}
    select, shared = ["0", "2"], torch.optim.AdamW(modules[0][-1].parameters())
    arguments = hl.Target(modules[0], select), hl.stack(modules, select), mse, optimizer
    run = hl.Trainer(*arguments, seeds=[4, 5, 6], shared=shared if kind == "shared" else None)
    return run, regression_batches(len(FLAGS))


def advance(kind, run, batches, steps):
    for i in steps:
        losses = run.step(*batches[i], active=FLAGS[i])
        if kind == "best":
            run.keep_best(losses)


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("kind", ["best", "shared"])
def test_format_version_3_resumes(kind, is_stored):
    (run, batches), (resumed, _) = saved_run(kind), saved_run(kind)
    advance(kind, run, batches, range(4))
    stored = torch.load(Path(__file__).with_name("trainer-v3.pt"), weights_only=True)
    resumed.load_state_dict(stored[kind] if is_stored else through_a_file(run.state_dict()))
    for each in (run, resumed):
        advance(kind, each, batches, range(4, len(FLAGS)))
    found, expected = (each.state_dict() for each in (resumed, run))
    for key in ("sets", "state", "member_steps", "seeds"):
        close(found[key], expected[key], **({} if is_stored else {"rtol": 0, "atol": 0}))
    part = "sets" if kind == "best" else "parameters"
    close(found[kind][part], expected[kind][part])


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("best", lambda state: state.update(member_steps=[1, 9, 1])),
        ("best", lambda state: state.update(seeds=[1])),
        ("best", lambda state: state["best"].update(scores=torch.ones(2))),
        ("best", lambda state: state["best"]["sets"].pop("0.bias")),
        ("shared", lambda state: state["shared"]["parameters"].pop()),
        ("shared", lambda state: state["shared"].pop("state")),
        ("shared", lambda state: state["hyperparameters"].pop("*")),
    ],
)
def test_a_damaged_state_changes_nothing(kind, damage):
    (run, batches), (other, _) = saved_run(kind), saved_run(kind)
    advance(kind, run, batches, range(2))
    damage(state := run.state_dict())
    with pytest.raises(ValueError, match=r"damaged|`shared` was"):
        other.load_state_dict(state)
    advance(kind, other, batches, range(2))
    close(other.sets, run.sets)
