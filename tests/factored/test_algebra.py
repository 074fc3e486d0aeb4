"""Factored tensors outside the engine, against the same weights written out."""

import copy
import warnings

import pytest
import torch

import hyperloss as hl
from hyperloss._engine.vmap.meter import Meter
from tests.factored.forms import FORMS, derivatives, gates_for, is_factored
from tests.helpers import close
from tests.writes import WRITES

SHAPES = {"matrix": (4, 6), "kernel": (4, 2, 3)}


def per_set(t):
    return torch.arange(1.0, 4.0).view(3, *[1] * (t.ndim - 1))


FACTORED = {
    "times": lambda t: 2.5 * t,
    "method": lambda t: t.mul(-2).div(4),
    "negated": lambda t: -t,
    "times each": lambda t: t * per_set(t) / per_set(t).flip(0),
    "times a scalar": lambda t: torch.tensor(3.0) * t,
    "times rows": lambda t: t * torch.arange(4.0).view(4, *[1] * (t.ndim - 2)),
    "sum": lambda t: torch.add(t, 2 * t, alpha=0.5),
    "difference": lambda t: t - t,
    "slice": lambda t: t[1:],
    "list": lambda t: t[[2, 0, 0]],
    "flags": lambda t: t[torch.tensor([True, False, True])],
    "index_select": lambda t: t.index_select(0, torch.tensor([2, 1])),
    "repeat_interleave": lambda t: t.repeat_interleave(2, dim=0),
    "split": lambda t: t.split(2)[1],
    "chunk": lambda t: torch.chunk(t, 2)[0],
    "cat": lambda t: torch.cat([t, t[:1]]),
    "antithetic": lambda t: torch.cat([t, -t]),
    "clone": lambda t: t.clone(),
    "converted": lambda t: t.to("cpu", torch.float64),
}
BUILT = {
    "one set": lambda t: t[1],
    "total": lambda t: (per_set(t) * t).sum(0),
    "mean": lambda t: (-t).mean(dim=0, keepdim=True),
    "another axis": lambda t: t.sum(1),
    "square": lambda t: t * t,
    "cat of rows": lambda t: torch.cat([t, t], 1),
    "plus every entry": lambda t: t + torch.arange(float(t.numel())).view(t.shape),
    "a new axis": lambda t: t * torch.arange(2.0).view(2, *[1] * t.ndim),
    "reciprocal": lambda t: 1 / (t.abs() + 1),
    "to_dense": lambda t: t.to_dense(),
    "floor": lambda t: t + torch.div(t, 0.5, rounding_mode="floor"),
    "own function": lambda t: Doubled.apply(t),
}


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda tensor: tensor.flatten() * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape))
    backward = staticmethod(lambda ctx, g: 2 * g.view(ctx.shape))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("form", FORMS)
def test_operations(form, shape):
    weight = torch.randn(SHAPES[shape], requires_grad=True)
    factored, dense, leaves = FORMS[form](weight)
    for name, operation in (FACTORED | BUILT).items():
        found, expected = operation(factored), operation(dense)
        assert is_factored(found) == (name in FACTORED), name
        close(*(derivatives(t.to_dense(), [weight, *leaves]) for t in (found, expected)))


@pytest.mark.parametrize("second", FORMS)
@pytest.mark.parametrize("first", FORMS)
def test_two_forms(first, second):
    weight = torch.randn(4, 6, requires_grad=True)
    (a, dense_a, of_a), (b, dense_b, of_b) = FORMS[first](weight), FORMS[second](weight)
    leaves = [weight, *of_a, *of_b]
    for operation in (lambda a, b: a - 3 * b[:1]), (lambda a, b: torch.cat([a, 2 * b])):
        found, expected = operation(a, b), operation(dense_a, dense_b)
        close(*(derivatives(t.to_dense(), leaves) for t in (found, expected)))
    assert is_factored(torch.cat([a, 2 * b]))
    one_axis = "everything" not in (first, second) and {first, second} != {"rows", "columns"}
    assert is_factored(a + b) == one_axis


def test_noise_around_a_weight():
    weight, left, right = torch.randn(4, 6), torch.randn(3, 4, 1), torch.randn(3, 1, 6)
    sigma, change = torch.rand(3, 1, 1), left @ right
    for noise in (
        hl.low_rank(torch.zeros(4, 6), left, right),
        hl.low_rank(weight, left, right) - weight,
    ):
        population = torch.cat([weight + sigma * noise, weight - sigma * noise, weight[None]])
        assert population.factors.parts().keys() == {"left", "right"}
        expected = torch.cat([weight + sigma * change, weight - sigma * change, weight[None]])
        close(population.to_dense(), expected)


def test_equal_bases_keep_their_own_gradients():
    first = torch.randn(4, 6, requires_grad=True)
    second, gates = first.detach().requires_grad_(), torch.ones(3, 4, 1)
    joined = torch.cat([hl.scaled(first, gates), hl.scaled(second, 2 * gates)])
    gradients = torch.autograd.grad(joined.sum(), [first, second])
    assert [gradient.unique().tolist() for gradient in gradients] == [[3], [6]]


def test_nothing_large_is_made():
    weight = torch.randn(200, 300)
    sets = hl.low_rank(weight, torch.randn(16, 200, 1), torch.randn(16, 1, 300))
    with Meter() as meter:
        (torch.randn(32, 1, 1) * (torch.cat([sets, 2 * weight - sets]) - weight)).sum(0)
    assert meter.largest == weight.nbytes


def test_building_a_large_one_warns():
    sets = hl.scaled(torch.ones(1024, 1024), torch.ones(8, 1024, 1))
    with pytest.warns(hl.BatchingWarning, match=r"`mT` builds .* 67 MB") as caught:
        assert sets.mT.shape == sets.shape
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert sets[0].sum() * 8 == sets.to_dense().sum()


def test_a_write_builds_a_result_and_is_refused_elsewhere():
    factored, dense, leaves = FORMS["everything"](torch.randn(4, 6))
    result = 2 * factored
    result += 1
    result[0].zero_()
    expected = (2 * dense + 1) * (torch.arange(3) > 0).view(3, 1, 1)
    close(derivatives(result, leaves), derivatives(expected, leaves))
    assert (factored * 1).detach().requires_grad_().is_leaf
    for tensor in factored, factored.detach(), (2 * factored)[:2]:
        with pytest.raises(TypeError, match="cannot change it in place"):
            tensor.mul_(2)
    close(copy.deepcopy(factored.detach()), dense.detach())


@torch.no_grad()
@pytest.mark.parametrize("form", [*FORMS, "unchanged"])
def test_no_write_is_lost(form):
    weight = torch.randn(4, 6)
    if form == "unchanged":
        factored = hl.low_rank(weight, torch.ones(3, 4, 0), torch.ones(3, 0, 6))
    else:
        factored = FORMS[form](weight)[0]
    before = factored.to_dense()
    for name, write in WRITES.items():
        if form == "unchanged" and name in ("views", "contiguous"):
            continue  # As for any expanded tensor, there is no such view.
        for tensor in factored, factored[1:], factored[1]:
            with pytest.raises(Exception, match=r"held as factors|read-only"):
                write(tensor)
    factored[1].clone().zero_()
    factored.to_dense().zero_()
    close(factored.to_dense(), before)


@torch.no_grad()
@pytest.mark.parametrize("name", ["init", "index", "out", "foreach", "inplace", "no conversion"])
def test_a_write_reaches_the_result_of_arithmetic(name):
    factored, dense, _ = FORMS["everything"](torch.randn(4, 6))
    results = 2 * factored, 2 * dense
    for result in results:
        torch.default_generator.manual_seed(0)
        WRITES[name](result)
    close(*results)


def test_under_transforms():
    weight, left, right = torch.randn(4, 6), torch.randn(3, 4, 2), torch.randn(3, 2, 6)

    def factored(left):
        sets = 2 * hl.low_rank(weight, left, right)[1:]
        assert is_factored(sets)
        return sets

    def dense(left):
        return 2 * (weight + left @ right)[1:]

    for transform in torch.func.jacrev, torch.func.jacfwd:
        close(transform(factored)(left), transform(dense)(left))
    close(*(torch.func.vmap(f)(torch.stack([left, -left])) for f in (factored, dense)))


def test_what_the_constructors_take():
    weight, bias = torch.randn(4, 2, 3), torch.randn(4)
    left, right = torch.randn(3, 4, 2), torch.randn(1, 2, 2, 3)
    close(
        hl.low_rank(weight, left, right).to_dense(),
        weight + torch.einsum("kor,rih->koih", left, right[0]),
    )
    close(hl.low_rank(weight, left[..., :0], right[:, :0]).to_dense(), weight.expand(3, 4, 2, 3))
    flags = torch.rand(3, 4, 1, 1) < 0.5
    close(hl.scaled(weight, flags).to_dense(), weight * flags)
    close(hl.scaled(bias, flags.flatten(1)), bias * flags.flatten(1))
    every = torch.randn(3, 2, 2, 1)
    close(hl.scaled(weight, every), weight * every.repeat_interleave(2, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: hl.low_rank(w, torch.ones(4, 1), torch.ones(1, 6)), "K axis is missing"),
        (lambda w: hl.low_rank(w, torch.ones(3, 6, 1), torch.ones(3, 1, 4)), "transposed"),
        (lambda w: hl.low_rank(w, torch.ones(3, 4, 1), torch.ones(3, 2, 6)), r"\[K, rank, 6\]"),
        (lambda w: hl.low_rank(w, torch.ones(3, 4, 1), torch.ones(2, 1, 6)), "3 in left and 2"),
        (lambda w: hl.low_rank(w[0], torch.ones(3, 6, 1), torch.ones(3, 1, 1)), "For a bias"),
        (lambda w: hl.scaled(w, torch.ones(3, 4)), "K axis and 2 more"),
        (lambda w: hl.scaled(w, torch.ones(3, 1, 4)), "whole factor"),
        (lambda w: hl.scaled(w, [1.0]), "must be a tensor"),
        (lambda w: hl.scaled(w.long(), gates_for(w, 0)), "real floats"),
        (lambda w: hl.scaled(w, torch.ones(3, 4, 1, device="meta")), "is on meta"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(torch.ones(4, 6))
