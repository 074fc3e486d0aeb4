"""Training the factors, against one `torch.optim` run on each member's own factors."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import hyperloss as hl
from tests.factored.forms import is_factored
from tests.helpers import close, mlp, mse, regression_batches

RATES = [0.01, 0.03, 0.1]


def problem():
    module = mlp().requires_grad_(False)
    parts = {"left": (4, 2), "right": (2, 3), "gates": (1, 2), "bias": (2,)}
    start = {name: torch.randn(3, *shape) for name, shape in parts.items()}
    batches = [(hl.PerSet(torch.randn(3, 6, 3)), torch.randn(6, 2)) for _ in range(3)]
    return module, start, batches


SELECT = ["0.weight", "2"]


def as_sets(module, parts):
    return {
        "0.weight": hl.low_rank(module[0].weight, parts["left"], parts["right"]),
        "2.weight": hl.scaled(module[2].weight, parts["gates"]),
        "2.bias": parts["bias"],
    }


def written_out(module, own, mask=1):
    return {
        "0.weight": (module[0].weight + own["left"] @ own["right"]) * mask,
        "2.weight": module[2].weight * own["gates"].repeat_interleave(2, -1),
        "2.bias": own["bias"],
    }


def built(sets):
    return {name: value.to_dense() for name, value in sets.items()}


@pytest.mark.parametrize("mask", [None, (4, 1), (4, 3)])
def test_against_torch_optim(target_of, mask):
    module, start, batches = problem()
    masks = mask and {"0.weight": torch.rand(3, *mask) < 0.7}
    optimizer = hl.optim.AdamW({"2.weight": 0.2, "*": torch.tensor(RATES)})
    with torch.no_grad():
        options = {"masks": masks, "clip_norm": 0.5}
        run = hl.Trainer(
            target_of(module, SELECT), as_sets(module, start), mse, optimizer, **options
        )
        before = run.sets
        losses = torch.stack([run.step(*batch) for batch in batches])
    assert (
        is_factored(run.sets["2.weight"]) and run.sets["2.weight"].factors.base is module[2].weight
    )
    close(before["2.weight"].to_dense(), written_out(module, start)["2.weight"])

    for k, rate in enumerate(RATES):
        own = {n: t[k].clone().requires_grad_() for n, t in start.items()}
        kept = masks["0.weight"][k] if masks else 1
        groups = [{"params": [t], "lr": 0.2 if n == "gates" else rate} for n, t in own.items()]
        reference = torch.optim.AdamW(groups)
        for (x, y), found in zip(batches, losses, strict=True):
            reference.zero_grad()
            loss = F.mse_loss(
                functional_call(module, written_out(module, own, kept), x.value[k]), y
            )
            loss.backward()
            nn.utils.clip_grad_norm_(own.values(), 0.5)
            reference.step()
            close(found[k], loss.detach())
        close({name: value[k] for name, value in run.sets.items()}, written_out(module, own, kept))


def by_hand(module, start, batches, x):
    def one(k):
        own = {name: t[k] for name, t in start.items()}
        for inputs, y in batches:
            loss = F.mse_loss(functional_call(module, written_out(module, own), inputs.value[k]), y)
            gradients = torch.autograd.grad(loss, [*own.values()], create_graph=True)
            own = {n: t - 0.1 * g for (n, t), g in zip(own.items(), gradients, strict=True)}
        return functional_call(module, written_out(module, own), x).square().sum()

    return sum(map(one, range(3)))


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"snapshots": 2}])
def test_the_gradient_through_training(options):
    (module, start, batches), x = problem(), torch.randn(5, 3)
    module.requires_grad_()
    target, leaves = hl.Target(module, SELECT), [t.requires_grad_() for t in start.values()]
    leaves += [module[0].weight, module[0].bias, module[2].weight]

    def total(start):
        sets = {
            name: 0.5 * (t + t) for name, t in as_sets(module, start).items() if name == "2.weight"
        }
        sets = as_sets(module, start) | sets
        trained = hl.unroll(target, sets, mse, batches, hl.optim.SGD(0.1), **options)
        return target(trained, x).square().sum()

    expected = torch.autograd.grad(by_hand(module, start, batches, x), leaves)
    close(torch.autograd.grad(total(start), leaves), expected)
    if not options:
        close([*torch.func.grad(total)(start).values()], expected[:4])


def test_unroll_trains_the_factors_unless_asked_not_to():
    target, batches, optimizer = hl.Target(mlp()), regression_batches(2), hl.optim.SGD(0.1)
    sets = hl.heads.LowRank(target, 3, rank=1)(torch.randn(2, 3))
    whole = hl.unroll(target, built(sets), mse, batches, optimizer)
    close(hl.unroll(target, sets, mse, batches, optimizer, factors=False), whole)
    run = hl.Trainer(target, sets, mse, optimizer)
    for batch in batches:
        run.step(*batch)
    trained = hl.unroll(target, sets, mse, batches, optimizer)
    close(built(trained), built(run.sets))
    close(trained["0.bias"][0], target.module[0].bias)
    assert trained["0.weight"].factors.rank == 1


@torch.no_grad()
@pytest.mark.parametrize("masks", [None, {"2.weight": torch.tensor([[[1, 0]]] * 3).bool()}])
def test_selecting_saving_and_copying(masks):
    module, start, _ = problem()
    target, (first, second) = hl.Target(module, SELECT), regression_batches(2)
    sets = as_sets(module, start)
    sets["0.weight"] = sets["0.weight"] + 1  # A base that is not the module's.
    run = hl.Trainer(target, sets, mse, hl.optim.Adam(torch.tensor(RATES)), masks=masks)
    run.step(*first)
    file = io.BytesIO()
    torch.save(run.state_dict(), file)
    other = hl.Trainer(target, hl.repeat(target, 1), mse, hl.optim.Adam(1.0))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copied, chosen = copy.deepcopy(run), copy.deepcopy(run)
    chosen.select([2, 0])
    for each in run, other, copied, chosen:
        each.step(*second)
    close(built(other.sets), built(run.sets))
    close(built(copied.sets), built(run.sets))
    close(built(chosen.sets), {name: t[[2, 0]] for name, t in built(run.sets).items()})


@torch.no_grad()
def test_assigning_sets():
    module, start, batches = problem()
    target, other = hl.Target(module, SELECT), problem()[1]
    run = hl.Trainer(target, as_sets(module, start), mse, hl.optim.SGD(0.1))
    run.step(*batches[0])
    run.sets = as_sets(module, other)
    close(run.step(*batches[1]), target.loss(as_sets(module, other), mse, *batches[1]))
    for wrong in built(run.sets), {name: t + t for name, t in run.sets.items()}:
        with pytest.raises(ValueError, match="for other factors"):
            run.sets = wrong


def test_what_is_refused():
    module, start, batches = problem()
    target, sets = hl.Target(module, SELECT), as_sets(module, start)
    with pytest.raises(ValueError, match="trained as factors"):
        hl.Trainer(target, sets, mse, hl.optim.SGD({"0.*": torch.ones(1, 4, 3), "*": 0.1}))
    with pytest.raises(ValueError, match="is factored"):
        hl.implicit(target, sets, mse, *batches[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float32_factors_of_a_half_precision_weight_stay_float32(dtype, tmp_path):
    module = nn.Linear(16, 16, bias=False, dtype=dtype).requires_grad_(False)
    target, x = hl.Target(module), torch.randn(8, 16).to(dtype)
    parts = [torch.ones(16, 1), torch.zeros(16, 2), torch.randn(2, 16) / 4]
    gates, left, right = parts = [part.float() for part in parts]

    def loss_fn(model, x):
        return (model(x).float() - 1).square().mean()

    sets = {"weight": hl.low_rank(hl.scaled(module.weight, gates[None]), left[None], right[None])}
    hl.save_sets(target, sets, tmp_path / "sets")
    with torch.no_grad():
        run = hl.Trainer(target, hl.load_sets(tmp_path / "sets", target), loss_fn, hl.optim.Adam())
        for _ in range(30):
            run.step(x)
    optimizer = torch.optim.Adam([part.requires_grad_() for part in parts])
    for _ in range(30):
        optimizer.zero_grad()
        loss_fn(lambda x: x @ (module.weight * gates + left @ right).to(dtype).T, x).backward()
        optimizer.step()
    trained = run.sets["weight"]
    assert trained[0].dtype == trained.sum(0).dtype == trained.to_dense().dtype == dtype
    for name, part in {"rows": gates[:, 0], "left": left, "right": right}.items():
        # Each has moved by about 0.03.
        assert (getattr(trained.factors, name)[0] - part).abs().mean() < 0.002


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        (lambda a, gated: 4 * a, True),
        (lambda a, gated: hl.scaled(a, torch.rand(3, 4, 1)), True),
        (lambda a, gated: hl.scaled(gated, torch.rand(3, 4, 1)), True),
        (lambda a, gated: torch.cat([a, gated]), True),
        (lambda a, gated: torch.cat([a, a[:1]]), False),
        (lambda a, gated: hl.low_rank(gated, a.factors.left, a.factors.right), False),
        (lambda a, gated: hl.scaled(gated, torch.rand(3, 1, 3)), False),
    ],
)
def test_training_other_factors_than_were_given_warns(change, warns, recwarn):
    module, start, _ = problem()
    a, gated = as_sets(module, start)["0.weight"], hl.scaled(module[0].weight, torch.rand(3, 4, 1))
    hl.Trainer(hl.Target(module, "0.weight"), {"0.weight": change(a, gated)}, mse, hl.optim.SGD(1))
    assert any("has changed the factors" in str(w.message) for w in recwarn) == warns
