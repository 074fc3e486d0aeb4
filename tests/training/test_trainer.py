"""`Trainer`, against separate copies under `torch.optim`."""

import copy
import io
import operator
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks.measure import peak_bytes
from tests.helpers import (
    Lambda,
    close,
    copies_of,
    dot,
    finite_difference,
    general_target,
    make_target,
    mlp,
    mse,
    random_sets,
    regression_batches,
)

pytestmark = pytest.mark.filterwarnings("ignore:Exact unrolling keeps")

ADAM = hl.optim.Adam(0.05)
RATES = [0.01, 0.05, 0.1]
modes = pytest.mark.parametrize(
    ("grad", "options"),
    [(False, {}), (True, {}), (True, {"first_order": True}), (True, {"snapshots": 2})],
)


class Reference:
    """A real copy of the module and a real optimiser for each member."""

    def __init__(self, module, sets, make_optimizer):
        copies = copies_of(module, sets)
        self.members = [(twin, make_optimizer(twin, k)) for k, twin in enumerate(copies)]

    def step(self, *batch, loss_fn=mse, before_update=lambda twin, k: None):
        losses = []
        for k, (twin, optimizer) in enumerate(self.members):
            optimizer.zero_grad()
            own = [item.value[k] if isinstance(item, hl.PerSet) else item for item in batch]
            with torch.enable_grad():
                losses.append(loss_fn(twin, *own))
            losses[-1].backward()
            before_update(twin, k)
            optimizer.step()
        return torch.stack(losses).detach()

    def select(self, indices):
        self.members = [copy.deepcopy(self.members[k]) for k in indices]

    @property
    def sets(self):
        return hl.stack([twin for twin, _ in self.members])


def adam_for(twin, k):
    return torch.optim.Adam(twin.parameters(), RATES[k])


def stack_of(make, count=3):
    modules = [make() for _ in range(count)]
    return modules[0], hl.stack(modules)


@modes
def test_losses_and_sets_through_detach_and_select(target_of, grad, options):
    module, sets = stack_of(lambda: mlp(nn.Tanh(), nn.BatchNorm1d(4)))
    before = copy.deepcopy(sets)
    reference = Reference(module, sets, adam_for)
    run = hl.Trainer(target_of(module), sets, mse, hl.optim.Adam(torch.tensor(RATES)), **options)
    with torch.set_grad_enabled(grad):
        for i, batch in enumerate(regression_batches(6)):
            losses = run.step(*batch)
            close(losses, reference.step(*batch))
            assert losses.requires_grad == (grad and i < 4)
            if i == 1:
                run.select([2, 2, 0, -2])
                reference.select([2, 2, 0, 1])
            if i == 3:
                run.detach()
    close(run.sets, reference.sets)
    close(sets, before)
    assert (len(run), run.steps) == (4, 6)
    close(run.optimizer.lr, torch.tensor(RATES)[[2, 2, 0, 1]])


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"snapshots": 2}])
def test_the_losses_and_extras_of_all_steps_are_differentiable(target_of, options):
    module, batches = mlp(nn.LayerNorm(4)), regression_batches(4)
    target, sets = target_of(module), random_sets(module)

    def with_output(model, x, y):
        output = model(x)
        return F.mse_loss(output, y), {"mean": output.mean(), "signs": output > 0}

    def expected(sets):
        reference, total = Reference(module, sets, adam_for), 0
        for i, batch in enumerate(batches):
            if i == 2:
                reference.select([1, 0, 2])
            means = torch.stack([twin(batch[0]).mean() for twin, _ in reference.members])
            total = total + (means + reference.step(*batch))[[1, 0, 2] if i >= 2 else [0, 1, 2]]
        return total

    run = hl.Trainer(target, sets, with_output, hl.optim.Adam(torch.tensor(RATES)), **options)
    total = 0
    for i, batch in enumerate(batches):
        if i == 2:
            run.select(torch.tensor([1, 0, 2]))
        losses, extra = run.step(*batch)
        assert extra["signs"].shape == (3, 6, 2)
        total = total + (losses + extra["mean"])[[1, 0, 2] if i >= 2 else [0, 1, 2]]
    close(total, expected(sets))
    total.sum().backward()
    direction = {name: torch.randn_like(value) for name, value in sets.items()}
    found = dot({name: value.grad for name, value in sets.items()}, direction)
    close(found, finite_difference(expected, sets, direction), rtol=1e-5, atol=1e-6)


def test_first_order_losses_have_the_gradient_at_their_own_step(target_of):
    module, batches = mlp(), regression_batches(3)
    target = target_of(module, "2")
    run = hl.Trainer(target, hl.repeat(target, 2), mse, hl.optim.SGD(0.1), first_order=True)
    sum(run.step(*batch) for batch in batches).mean().backward()
    twin = copy.deepcopy(module)
    totals = [torch.zeros_like(p) for p in twin.parameters()]
    optimizer = torch.optim.SGD(twin[2].parameters(), 0.1)
    for batch in batches:
        twin.zero_grad()
        mse(twin, *batch).backward()
        totals = [total + p.grad for total, p in zip(totals, twin.parameters(), strict=True)]
        optimizer.step()
    close([p.grad for p in module.parameters()], totals)


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"snapshots": 2}])
def test_truncated_backward_with_a_learned_rate(target_of, options):
    module, batches = mlp(), regression_batches(5)
    target, sets = target_of(module), random_sets(module)
    lr = torch.tensor(0.05, requires_grad=True)
    run = hl.Trainer(target, sets, mse, hl.optim.SGD(lr, momentum=0.9), **options)
    for window in (batches[:2], batches[2:4]):
        saved = run.state_dict()
        for batch in window:
            run.step(*batch)
        lr.grad = None
        target.loss(run.sets, mse, *batches[4]).sum().backward()
        run.detach()

        def after(point, saved=saved, window=window):
            again = hl.Trainer(target, sets, mse, hl.optim.SGD(0.0))
            again.load_state_dict(saved)
            again.optimizer = again.optimizer.replace(lr=point["lr"])
            with torch.no_grad():
                for batch in window:
                    again.step(*batch)
                return target.loss(again.sets, mse, *batches[4]).sum()

        close(lr.grad, finite_difference(after, {"lr": lr}, {"lr": 1}), rtol=1e-6)


def test_no_graph_is_kept_if_nothing_wants_one(target_of):
    module = mlp()
    sets = {name: value.detach() for name, value in random_sets(module).items()}
    for options in ({}, {"first_order": True}, {"checkpoint": True}):
        run = hl.Trainer(target_of(module), sets, mse, ADAM, **options)
        assert not run.step(*regression_batches(1)[0]).requires_grad
        assert not any(value.requires_grad for value in run.sets.values())


@pytest.mark.parametrize("lr", [0.05, torch.tensor(RATES)])
@torch.no_grad()
def test_plain_steps_are_in_place_but_change_no_tensor_that_the_user_holds(target_of, lr):
    module, batches = mlp(), regression_batches(5)
    run = hl.Trainer(target_of(module), random_sets(module), mse, hl.optim.Adam(lr))

    def addresses():
        return [t.data_ptr() for t in (*run.sets.values(), *run._run.state.slots.values())]

    run.step(*batches[0])
    before = addresses()
    run.step(*batches[1])
    assert addresses() == before
    held = run.sets["0.weight"][1]
    values = held.clone()
    run.step(*batches[2])
    assert held.equal(values)
    assert not run.sets["0.weight"][1].equal(values)


@pytest.mark.parametrize("make_target", [hl.Target, general_target])
@torch.no_grad()
def test_plain_steps_take_less_memory_than_a_new_state(make_target):
    module = nn.Sequential(
        nn.Linear(3, 200), *(nn.Linear(200, 200) for _ in range(4)), nn.Linear(200, 2)
    )
    sets, batch = random_sets(module, 8), regression_batches(1)[0]
    run = hl.Trainer(make_target(module), sets, mse, ADAM)
    run.step(*batch)
    weights = sum(value.nbytes for value in sets.values())
    assert peak_bytes(lambda: [run.step(*batch) for _ in range(5)]) < 2 * weights


@torch.no_grad()
def test_a_step_that_fails_for_one_member_changes_none(target_of):
    module, x, labels = mlp(), torch.randn(6, 3), torch.randint(2, (3, 6))
    run = hl.Trainer(target_of(module), random_sets(module), hl.supervised(F.cross_entropy), ADAM)
    for _ in range(2):
        run.step(x, hl.PerSet(labels))
    before = run.state_dict()
    labels[2, 0] = 7
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        run.step(x, hl.PerSet(labels))
    after = run.state_dict()
    assert after["steps"] == 2
    close([after["sets"], after["state"]], [before["sets"], before["state"]], rtol=0, atol=0)


@modes
def test_hyper_parameters_change_between_steps(target_of, grad, options):
    module, batches = mlp(), regression_batches(5)
    sets, lr = random_sets(module), torch.tensor(RATES)
    reference = Reference(
        module, sets, lambda twin, k: torch.optim.SGD(twin.parameters(), RATES[k])
    )
    run = hl.Trainer(target_of(module), sets, mse, hl.optim.SGD(lr), **options)
    for i, batch in enumerate(batches):
        with torch.set_grad_enabled(grad):
            run.step(*batch)
        reference.step(*batch)
        lr *= 0.5
        changes = {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1 * i} if i else {}
        run.optimizer = run.optimizer.replace(**changes)
        for k, (_, optimizer) in enumerate(reference.members):
            optimizer.param_groups[0].update(changes, lr=lr[k].item())
    close(run.sets, reference.sets)
    if grad:
        run.sets["0.bias"].sum().backward()


def test_another_kind_of_optimizer_starts_afresh():
    module, batches = mlp(), regression_batches(4)
    target = hl.Target(module)
    run = hl.Trainer(target, random_sets(module), mse, hl.optim.RMSprop())
    run.step(*batches[0])
    expected = hl.unroll(target, run.sets, mse, batches[1:], ADAM)
    run.optimizer = ADAM
    for batch in batches[1:]:
        run.step(*batch)
    close(run.sets, expected)


@torch.no_grad()
def test_weights_are_assigned_or_written_between_steps(target_of):
    module, batches = mlp(), regression_batches(3)
    sets = random_sets(module)
    run = hl.Trainer(target_of(module), sets, mse, hl.optim.Adam(torch.tensor(RATES)))
    reference = Reference(module, sets, adam_for)
    for batch in batches:
        close(run.step(*batch), reference.step(*batch))
        run.sets = {name: 0.9 * value for name, value in run.sets.items()}
        run.sets["0.bias"].clamp_(min=0)
        for twin, _ in reference.members:
            torch._foreach_mul_(list(twin.parameters()), 0.9)
            twin[0].bias.clamp_(min=0)


def test_masks_schedules_and_clipping_follow_their_members():
    module, batches = mlp(), regression_batches(4)
    target, sets, order = hl.Target(module), random_sets(module), [2, 0, 0, 1]

    def trainer(rows):
        rates, elements = torch.tensor(RATES)[rows], torch.arange(36.0).view(3, 4, 3)[rows] / 300
        lr = {"0.weight": elements, "*": lambda step: rates / (1 + step)}
        masks = {"0.weight": (torch.arange(36).view(3, 4, 3) % 5 > 1)[rows]}
        start = {name: value[rows] for name, value in sets.items()}
        optimizer = hl.optim.Adam(lr, betas=(9 * rates, 0.99))
        return hl.Trainer(target, start, mse, optimizer, masks=masks, clip_norm=3 * rates)

    run, expected = trainer([0, 1, 2]), trainer(order)
    for i, batch in enumerate(batches):
        if i == 2:
            run.select([1, 2, 0])
            run.select(torch.tensor([True, True, True]))
            run.select([1, 2, 2, 0])
            resumed = trainer([0, 1, 2])
            resumed.load_state_dict(run.state_dict())
        for each in (run, expected, *([resumed] if i >= 2 else [])):
            each.step(*batch)
    close([run.sets, resumed.sets], [expected.sets] * 2)


@pytest.mark.parametrize("grad", [False, True])
def test_a_state_dict_resumes_identically_with_another_k(target_of, grad):
    module, sets = stack_of(lambda: mlp(nn.BatchNorm1d(4), nn.Dropout(0.2)))
    batches, file = regression_batches(6), io.BytesIO()
    run = hl.Trainer(target_of(module), sets, mse, hl.optim.AdamW(0.05, amsgrad=True))
    other = hl.Trainer(target_of(module), hl.repeat(module, 7), mse, hl.optim.AdamW())
    with torch.set_grad_enabled(grad):
        for batch in batches[:3]:
            run.step(*batch)
        torch.save(run.state_dict(), file)
        file.seek(0)
        other.load_state_dict(torch.load(file, weights_only=True))
        for each in (run, other):
            torch.manual_seed(1)
            for batch in batches[3:]:
                each.step(*batch)
    close(other.sets, run.sets, rtol=0, atol=0)
    assert (len(other), other.steps) == (3, 6)


def saved_run():
    """The run in trainer-v1.pt, before its first step, and its batches."""
    torch.manual_seed(0)
    module, sets = stack_of(lambda: mlp(nn.BatchNorm1d(4)))
    optimizer = hl.optim.Adam({"*.bias": lambda step: 0.1 / (1 + step), "*": torch.tensor(RATES)})
    masks = {"0.weight": torch.rand(3, 4, 3) < 0.7}
    run = hl.Trainer(hl.Target(module), sets, mse, optimizer, masks=masks, clip_norm=0.5)
    return run, regression_batches(3)


@pytest.mark.cpu_only
def test_format_version_1_still_resumes():
    saved = torch.load(Path(__file__).with_name("trainer-v1.pt"), weights_only=True)
    run = saved_run()[0]
    run.load_state_dict(saved["state"])
    run.step(*saved["batch"])
    close(run.sets, saved["after"])


def test_a_rate_that_is_being_learned_survives_loading():
    module, lr = mlp(), torch.tensor(0.1, requires_grad=True)
    run = hl.Trainer(hl.Target(module), random_sets(module), mse, hl.optim.SGD(lr))
    saved = run.state_dict()
    run.load_state_dict(saved)
    assert run.optimizer.lr is lr
    lr.data += 1
    with pytest.warns(UserWarning, match="other values"):
        run.load_state_dict(saved)
    assert run.optimizer.lr == 0.1


def _damaged(*path, value):
    """The state of a run that has taken a step, with one item replaced, or for None removed."""
    module = mlp()
    run = hl.Trainer(hl.Target(module), random_sets(module, 2), mse, ADAM)
    run.step(*regression_batches(1)[0])
    saved = run.state_dict()
    table = reduce(operator.getitem, path[:-1], saved)
    table[path[-1]] = value
    if value is None:
        del table[path[-1]]
    return saved


def _state_of(module, optimizer=ADAM, select=None):
    target = hl.Target(module, select)
    return hl.Trainer(target, hl.repeat(target, 2), mse, optimizer).state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: _state_of(nn.Linear(3, 2)), "another model or selection"),
        (lambda: _state_of(mlp(), select="0"), "only one of it and this Trainer has '2.bias'"),
        (
            lambda: _state_of(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))),
            r"another model: '0.weight' has shape \[2, 5, 3\], but expected \[2, 4, 3\]",
        ),
        (lambda: _state_of(mlp(), hl.optim.SGD(0.1)), "for SGD, but this Trainer has Adam"),
        (lambda: _state_of(mlp(), hl.optim.Adam(lambda step: 0.1)), "same function"),
        (lambda: _state_of(mlp()) | {"version": 4}, "Upgrade hyperloss"),
        (lambda: mlp().state_dict(), "not the state dict of a Trainer"),
        (lambda: "run.pt", "but got str"),
        (lambda: _damaged("steps", value=-1), "'steps' is not a count"),
        (lambda: _damaged("steps", value=0), "step count of '0.weight'"),
        (lambda: _damaged("sets", "0.bias", value=[0]), "'sets' holds something other"),
        (lambda: _damaged("sets", "0.bias", value=torch.ones(2, 4).long()), "has dtype"),
        (lambda: _damaged("sets", "0.bias", value=torch.ones(3, 4)), "has shape"),
        (lambda: _damaged("masks", "0.weight", value=torch.ones(2, 3, 4)), "does not fit"),
        (lambda: _damaged("state", "0.bias", "mean", value=torch.ones(2, 1)), "does not fit"),
        (lambda: _damaged("state", "0.bias", "other", value=torch.ones(2, 4)), "does not fit"),
        (lambda: _damaged("state", "0.bias", "<skipped>", value=torch.tensor([0, 2])), "not fit"),
        (lambda: _damaged("state", "0.bias", value=None), "has taken steps, but has no 'mean'"),
        (lambda: _damaged("parameter_steps", "0.bias", value=None), "does not fit"),
        (lambda: _damaged("hyperparameters", "lr", value=torch.ones(3)), r"lr has shape \[3\]"),
        (lambda: _damaged("hyperparameters", "eps", value=None), "another optimiser"),
        (lambda: _damaged("clip_norm", value=torch.ones(3)), r"clip_norm has shape \[3\]"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(make, message):
    module = mlp()
    sets = random_sets(module)
    run = hl.Trainer(hl.Target(module), sets, mse, ADAM)
    with pytest.raises((TypeError, ValueError), match=message):
        run.load_state_dict(make())
    close(run.sets, sets)
    assert run.optimizer is ADAM and run.steps == 0


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: run.select([3]), "index 3, but there are 3 members"),
        (lambda run: run.select([]), "no member"),
        (lambda run: run.select(1), "list or a 1-D tensor"),
        (lambda run: run.select([0.0]), "integer indices"),
        (lambda run: run.select([True, False]), "2 flags"),
        (lambda run: setattr(run, "sets", random_sets(mlp(), 2)), "2 sets, but 3 members"),
        (lambda run: setattr(run, "optimizer", hl.optim.SGD(torch.ones(2))), r"shape \[2\]"),
        (lambda run: setattr(run, "clip_norm", 0), "above 0"),
        (lambda run: setattr(run, "clip_norm", torch.ones(4)), r"shape \[4\]"),
        (lambda run: torch.inference_mode()(run.step)(*regression_batches(1)[0]), "no_grad"),
    ],
)
def test_bad_input(use, message):
    module = mlp()
    run = hl.Trainer(hl.Target(module), random_sets(module), mse, ADAM)
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        use(run)
    assert run.step(*regression_batches(1)[0]).shape == (3,)


@modes
def test_a_member_that_diverges_spoils_no_other(target_of, grad, options):
    module, batches = mlp(nn.LayerNorm(4)), regression_batches(4)
    sets, lr = random_sets(module), torch.tensor([0.1, 1e200, 0.05])
    run = hl.Trainer(target_of(module), sets, mse, hl.optim.SGD(lr), **options)
    reference = Reference(module, sets, lambda twin, k: torch.optim.SGD(twin.parameters(), lr[k]))
    with torch.set_grad_enabled(grad):
        for batch in batches:
            losses = run.step(*batch)
            close(losses[::2], reference.step(*batch)[::2])
    assert not losses[1].isfinite()
    if grad:
        losses[::2].sum().backward()
        assert all(value.grad[::2].isfinite().all() for value in sets.values())


def test_the_complex_weights_of_a_member_that_raises_become_nan():
    module, x = nn.Linear(2, 1, dtype=torch.cdouble), torch.ones(1, 2, dtype=torch.cdouble)
    sets = {name: torch.stack([0.1 * p, 1e3 + p]) for name, p in module.named_parameters()}

    def loss_fn(model, x):
        return torch.linalg.cholesky(9 - model(x).abs()).sum()

    run = hl.Trainer(hl.Target(module), sets, loss_fn, ADAM)
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="Members 1 seem to have diverged"):
        run.step(x)
    assert run.sets["weight"].isnan().flatten().tolist() == [False, False, True, True]


def test_repeat():
    module = mlp(nn.BatchNorm1d(4))
    sets = hl.repeat(module, 4)
    close(sets, hl.stack([module] * 4))
    assert sets["0.weight"].data_ptr() == module[0].weight.data_ptr()
    hl.Target(module).loss(sets, mse, *regression_batches(1)[0]).sum().backward()
    assert module[0].weight.grad.any()
    assert sets["1.num_batches_tracked"].tolist() == [1] * 4
    assert module[1].num_batches_tracked == 0
    assert (
        [*hl.repeat(mlp(), 2, "2")]
        == [*hl.repeat(hl.Target(mlp(), "2"), 2)]
        == ["2.weight", "2.bias"]
    )
    with pytest.raises(ValueError, match="k must be at least 1"):
        hl.repeat(module, 0)


@modes
def test_a_member_whose_weights_make_the_loss_raise_spoils_no_other(target_of, grad, options):
    def likelihood(model, x, y):
        return -torch.distributions.Normal(model(x), 1, validate_args=True).log_prob(y).mean(), x[0]

    module, batches = mlp(), regression_batches(6)
    sets, lr = random_sets(module), torch.tensor([0.1, torch.inf, 0.05], requires_grad=True)
    run = hl.Trainer(target_of(module), sets, likelihood, hl.optim.SGD(lr), **options)
    healthy = {name: value[::2] for name, value in sets.items()}
    expected = hl.Trainer(target_of(module), healthy, likelihood, hl.optim.SGD(lr[::2]), **options)
    with torch.set_grad_enabled(grad), pytest.warns(RuntimeWarning, match="Members 1 seem") as seen:
        results = [(run.step(*batch)[0], expected.step(*batch)[0]) for batch in batches]
    assert len([warning for warning in seen if warning.category is RuntimeWarning]) == 1
    losses, reference = results[-1]
    close(losses[::2], reference)
    assert losses[1].isnan()
    if grad:
        close(*(torch.autograd.grad(each.sum(), lr)[0][::2] for each in (losses[::2], reference)))
    run.select([0, 0, 2])
    assert run.step(*batches[0])[0].isfinite().all()


def test_a_copy_or_a_pickle_goes_on_alike():
    module, batches, file = mlp(), regression_batches(3), io.BytesIO()
    optimizer = hl.optim.Adam(torch.tensor(RATES))
    run = hl.Trainer(hl.Target(module), random_sets(module), mse, optimizer, clip_norm=0.1)
    run.step(*batches[0])
    run.select([2, 0])
    torch.save(run, file)
    file.seek(0)
    copies = [torch.load(file, weights_only=False), copy.deepcopy(run), copy.copy(run)]
    for each in (run, *copies):
        each.step(*batches[1])
    close([each.sets for each in copies], [run.sets] * 3)


def _constrained(module, x):
    module.net[2].weight.data = torch.renorm(module.net[2].weight.data, 2, 0, 0.5)
    return module.net(x)


def _clamped(module, x):
    with torch.no_grad():
        module.net[2].weight.clamp_(-0.2, 0.2)
    return module.net(x)


@modes
@pytest.mark.parametrize("forward", [_constrained, _clamped, "max_norm"])
@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_what_the_forward_writes_to_its_weights_stays(way, grad, options, forward):
    module, batches = Lambda(forward, net=mlp()), regression_batches(4)
    if forward == "max_norm":
        module = nn.Embedding(5, 2, max_norm=0.5)
        batches = [(torch.randint(5, (6,)), y) for _, y in batches]
    sets = random_sets(module)
    reference = Reference(module, sets, adam_for)
    target = make_target(way, module)
    run = hl.Trainer(target, sets, mse, hl.optim.Adam(torch.tensor(RATES)), **options)
    with torch.set_grad_enabled(grad):
        for batch in batches:
            losses = run.step(*batch)
            close(losses, reference.step(*batch))
    close(run.sets, reference.sets)
    if grad:
        losses.sum().backward()


@modes
def test_freezing_and_unfreezing_between_steps(grad, options):
    module = mlp()
    sets = random_sets(module)
    run = hl.Trainer(hl.Target(module), sets, mse, hl.optim.Adam(torch.tensor(RATES)), **options)
    reference = Reference(module, sets, adam_for)
    for i, batch in enumerate(regression_batches(5)):
        for each in (module, *(twin for twin, _ in reference.members)):
            each[0].requires_grad_(i not in (1, 2))
        with torch.set_grad_enabled(grad):
            close(run.step(*batch), reference.step(*batch))
    module.requires_grad_(False)
    with torch.set_grad_enabled(grad):
        losses = run.step(*batch)
    close(run.sets, reference.sets)
    assert losses.requires_grad == grad


@modes
@pytest.mark.filterwarnings("error:The loss depends on none")
def test_a_loss_that_calls_the_users_own_module_is_reported(way, grad, options):
    module, (batch,) = mlp(), regression_batches(1)

    def loss_fn(model, x, y, uses_model):
        return mse(model if uses_model else module, x, y)

    run = hl.Trainer(make_target(way, module), random_sets(module), loss_fn, ADAM, **options)
    with torch.set_grad_enabled(grad):
        with pytest.warns(RuntimeWarning, match="none of the trained parameters"):
            run.step(*batch, False)
        run.step(*batch, True)
        run.step(*batch, False)  # By now it is only another branch.


@pytest.mark.parametrize("shape", [(4, 1), (2, 3)])
def test_a_state_dict_with_a_mask_of_units_or_blocks_loads(shape):
    module, masks = mlp(), {"0.weight": torch.rand(3, *shape) < 0.5}
    run = hl.Trainer(hl.Target(module), random_sets(module), mse, ADAM, masks=masks)
    first, second = regression_batches(2)
    run.step(*first)
    close(copy.copy(run).step(*second), run.step(*second))
