import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import (
    Lambda,
    close,
    copies_of,
    general_target,
    mlp,
    mse,
    random_sets,
    regression_batches,
)
from tests.training.marks import slow

SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.05}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True, "weight_decay": 0.05}),
    ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True}),
    ("RMSprop", {"maximize": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.5), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
settings = pytest.mark.parametrize(("name", "options"), SETTINGS)
# The quick run takes the setting of each optimiser that has the most terms.
fullest_settings = pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(*setting, marks=() if i in (3, 7, 9, 11) else pytest.mark.slow)
        for i, setting in enumerate(SETTINGS)
    ],
)


def train(module, optimizer, batches, scheduler=None):
    for batch in batches:
        optimizer.zero_grad()
        mse(module, *batch).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return dict(module.named_parameters())


@settings
@pytest.mark.parametrize("steps", [7, *slow(1, 2)])
@pytest.mark.parametrize("plain", [False, True])
def test_matches_torch(name, options, steps, plain):
    module, batches = mlp(), regression_batches(steps)
    module.register_parameter("unused", nn.Parameter(torch.ones(2)))  # It must not decay.
    sets = random_sets(module)
    target = (general_target if plain else hl.Target)(module)  # Plain steps there are in place.
    with torch.set_grad_enabled(not plain):
        found = hl.unroll(target, sets, mse, batches, getattr(hl.optim, name)(**options))
    for k, twin in enumerate(copies_of(module, sets)):
        expected = train(twin, getattr(torch.optim, name)(twin.parameters(), **options), batches)
        close({n: value[k] for n, value in found.items()}, expected)


def complex_network():
    """With real parameters before and after the complex ones."""
    return Lambda(
        lambda m, x: m.last(m.spectral(m.first(x).to(torch.cdouble)).tanh().abs()),
        first=nn.Linear(3, 4),
        last=nn.Linear(4, 2),
        spectral=nn.Linear(4, 4, dtype=torch.cdouble),
    )


@fullest_settings
@pytest.mark.parametrize("way", ["in place", "with a graph", "with a transform", "masked"])
@pytest.mark.filterwarnings("error:Casting complex")
def test_complex_parameters_match_torch(name, options, way):
    twins, batches, factors = (
        [complex_network(), complex_network()],
        regression_batches(3),
        [1, 0.5],
    )
    optimizer = getattr(hl.optim, name)(**scaled(options, torch.tensor(factors)))
    kept = torch.rand(2, 4, 4) < (0.5 if way == "masked" else 1)
    extra = {
        "with a transform": {"transform": dict},
        "masked": {"masks": {"spectral.weight": kept}},
    }.get(way, {})
    with torch.set_grad_enabled(way == "with a graph"):
        run = hl.Trainer(hl.Target(twins[0]), hl.stack(twins), mse, optimizer, **extra)
        for batch in batches:
            run.step(*batch)
    for k, twin in enumerate(twins):
        twin.spectral.weight.detach().mul_(kept[k])
        twin.spectral.weight.register_hook(kept[k].mul)
        reference = getattr(torch.optim, name)(twin.parameters(), **scaled(options, factors[k]))
        close({n: value[k] for n, value in run.sets.items()}, train(twin, reference, batches))


def test_the_gradient_through_adam_on_complex_parameters():
    module, batches = complex_network(), regression_batches(3)
    target, sets = hl.Target(module), hl.repeat(module, 2)

    def loss(lr):
        trained = hl.unroll(target, sets, mse, batches[:2], hl.optim.Adam(lr))
        return target.loss(trained, mse, *batches[2])

    assert torch.autograd.gradcheck(loss, torch.tensor([0.01, 0.05], requires_grad=True))


def test_the_habits_of_torch_optim_are_explained():
    module = mlp()
    with pytest.raises(TypeError, match=r"take no parameters. Write `Adam\(lr"):
        hl.optim.Adam(module.parameters(), lr=0.1)
    with pytest.raises(TypeError, match=r"got the class hyperloss\.optim\.Adam"):
        hl.Trainer(hl.Target(module), random_sets(module), mse, hl.optim.Adam)


def scaled(options, factor):
    """Every number among the options, times `factor`."""

    def scale(value):
        if isinstance(value, tuple):
            return tuple(map(scale, value))
        return value if isinstance(value, bool) else value * factor

    return {key: scale(value) for key, value in ({"lr": 0.01} | options).items()}


@fullest_settings
def test_hyper_parameters_for_each_set(name, options):
    module, batches, factors = mlp(), regression_batches(3), [1.0, 0.5, 0.25]
    sets = random_sets(module)
    optimizer = getattr(hl.optim, name)(**scaled(options, torch.tensor(factors)))
    found = hl.unroll(hl.Target(module), sets, mse, batches, optimizer)
    for k, twin in enumerate(copies_of(module, sets)):
        reference = getattr(torch.optim, name)(twin.parameters(), **scaled(options, factors[k]))
        close({n: value[k] for n, value in found.items()}, train(twin, reference, batches))


@fullest_settings
def test_gradients_to_sets_and_hyper_parameters(name, options):
    target, batches = hl.Target(mlp()), regression_batches(4)

    def outer(flat, factors):
        optimizer = getattr(hl.optim, name)(**scaled(options, factors))
        return target.loss(hl.unroll(target, flat, mse, batches[:-1], optimizer), mse, *batches[-1])

    inputs = [torch.randn(2, target.layout.size), torch.tensor([0.9, 0.6])]
    assert torch.autograd.gradcheck(outer, [t.requires_grad_() for t in inputs], fast_mode=True)


@fullest_settings
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_nan_where_the_gradient_is_zero(name, options, dtype):
    module = mlp(nn.ReLU()).to(dtype)
    batches = [[t.to(dtype) for t in batch] for batch in regression_batches(4)]
    masks = {"0.weight": torch.rand(3, 4, 3) < 0.4}
    optimizer = getattr(hl.optim, name)(**options)
    scores = hl.pruning.score_masks(module, masks, mse, batches, optimizer)
    assert scores.gradients["0.weight"].isfinite().all()
    assert scores.gradients["0.weight"].any()


def test_schedule():
    module, batches = mlp(), regression_batches(4)
    optimizer = hl.optim.SGD(lambda step: 0.1 * 0.5**step, momentum=0.9)
    found = hl.unroll(hl.Target(module), hl.stack([module]), mse, batches, optimizer)
    reference = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    expected = train(module, reference, batches, torch.optim.lr_scheduler.StepLR(reference, 1, 0.5))
    close({name: value[0] for name, value in found.items()}, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hl.optim.SGD(-1), "lr must be finite and not negative"),
        (lambda: hl.optim.SGD(mlp().parameters(), 0.1), "take no parameters"),
        (lambda: hl.optim.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: hl.optim.SGD([0.1, 0.2]), r"torch\.tensor\(values"),
        (lambda: hl.optim.SGD(0.1, maximize=torch.ones(2) > 0), "same for all sets"),
        (lambda: hl.optim.SGD(0.1, nesterov=1), "needs a momentum"),
        (lambda: hl.optim.SGD({0: 0.1}), "names or globs as keys"),
        (lambda: hl.optim.SGD({"*": -1}), r"lr\['\*'\] must be finite"),
        (lambda: hl.optim.SGD(0.1, 0.9, nesterov=True, dampening=0.1), "no dampening"),
        (lambda: hl.optim.SGD(0.1).replace(rate=1), "no hyper-parameter 'rate'"),
        (lambda: hl.optim.SGD(0.1).replace(lr=-1), "must be finite"),
        (lambda: hl.optim.Adam(betas=(0.9, 1.0)), "below 1"),
        (lambda: hl.optim.Adam(betas=0.9), "pair"),
        (lambda: hl.optim.RMSprop(eps=0), "above 0"),
    ],
)
def test_bad_hyper_parameters(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
