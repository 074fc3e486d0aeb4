"""`Ragged` arguments, against a loop over separate copies."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import (
    close,
    copies_of,
    gradients_of,
    mlp,
    mse,
    native_target,
    needs_compiler,
    python_calls,
    random_sets,
)

SIZES = [4, 7, 4, 2, 7]


def data(sizes=SIZES):
    return [torch.randn(n, 3) for n in sizes], [torch.randn(n, 2) for n in sizes]


@dataclass
class Batch:
    x: object
    y: object


FORMS = {
    "two": lambda xs, ys: (mse, hl.Ragged(xs), hl.Ragged(ys)),
    "pairs": lambda xs, ys: (lambda m, b: mse(m, *b), hl.Ragged(zip(xs, ys, strict=True))),
    "within": lambda xs, ys: (
        lambda m, b: mse(m, b["a"].x, b["a"].y),
        {"a": Batch(hl.Ragged(xs), hl.Ragged(ys))},
    ),
    "beside PerSet": lambda xs, ys: (
        lambda m, one, x, y, n: mse(m, x * one, y) * n / len(x),
        hl.PerSet(torch.ones(len(xs))),
        hl.Ragged(xs),
        hl.Ragged(ys),
        hl.Ragged(map(len, xs)),
    ),
}


@pytest.mark.parametrize("sizes", [SIZES, [3, 3, 3], [2, 3, 4], [5]], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_losses_gradients_and_buffers(target_of, form, sizes):
    modules = [mlp(nn.BatchNorm1d(4)) for _ in sizes]
    target, sets = target_of(copy.deepcopy(modules[0])), hl.stack(modules)
    names = list(target.layout.shapes)
    for _ in range(4):
        xs, ys = data(sizes)
        xs[-1].requires_grad_()
        expected = torch.stack([*map(mse, modules, xs, ys)])
        close(found := target.loss(sets, *FORMS[form](xs, ys)), expected)
        in_data, *gradients = torch.autograd.grad(
            found.sin().sum(), [xs[-1], *map(sets.get, names)]
        )
        nn.ModuleList(modules).zero_grad()
        expected.sin().sum().backward()
        close(dict(zip(names, gradients, strict=True)), gradients_of(modules, names))
        close(in_data, xs[-1].grad)
    close(sets, hl.stack(modules))


def test_results_stack_where_their_shapes_agree(target_of):
    module, (xs, _) = mlp(), data()
    target, sets = target_of(module), random_sets(module, 5)
    expected = [twin(x) for twin, x in zip(copies_of(module, sets), xs, strict=True)]
    found = target.map(
        sets, lambda m, x: {"all": m(x), "mean": m(x).mean(0), "n": len(x)}, x=hl.Ragged(xs)
    )
    assert type(found["all"]) is hl.Ragged and found["n"].tolist() == SIZES
    close(found["all"], expected)
    close(found["mean"], torch.stack([output.mean(0) for output in expected]))
    close(target(target.layout.flatten(sets), hl.Ragged(xs)), expected)
    assert "groups:   3, " in target.explain(sets, hl.Ragged(xs))


def test_second_derivatives_shared_parameters_and_factors(target_of):
    module, (xs, ys) = mlp(), data()
    target = target_of(module, "0.weight")

    def losses(left, bias):
        sets = {"0.weight": hl.low_rank(module[0].weight, left, torch.ones(5, 1, 3))}
        return target.loss(
            sets, lambda m, x, y, b: mse(m, x, y + b), *map(hl.Ragged, (xs, ys)), bias
        )

    inputs = torch.randn(5, 4, 1, requires_grad=True), torch.randn(2, requires_grad=True)
    torch.autograd.gradcheck(losses, inputs, fast_mode=True)
    torch.autograd.gradgradcheck(losses, inputs, fast_mode=True)
    gradient = torch.autograd.grad(losses(*inputs).sum(), inputs[0])[0]
    close(torch.func.grad(lambda left: losses(left, inputs[1]).sum())(inputs[0]), gradient)


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("way", ["auto", "tiled"])
def test_a_sparse_graph_for_each_set(target_of):
    module, (xs, _) = mlp(), data()
    graphs = [(torch.rand(n, n) < 0.5).double().to_sparse() for n in SIZES]
    sets = random_sets(module, 5)
    found = target_of(module).map(sets, lambda m, a, x: a @ m(x), hl.Ragged(graphs), hl.Ragged(xs))
    close(found, [a @ m(x) for m, a, x in zip(copies_of(module, sets), graphs, xs, strict=True)])


def test_a_sets_draws_do_not_depend_on_the_shapes_of_the_others(target_of):
    target, sets = target_of(mlp()), random_sets(mlp(), 3)
    xs = [hl.Ragged([torch.ones(n) for n in sizes]) for sizes in ([1, 2, 1], [1, 2, 3])]
    found = [(torch.manual_seed(0), target.map(sets, lambda m, x: torch.rand(2), x))[1] for x in xs]
    close(*found)
    assert len(found[0].unique()) == 6
    same = target_of(mlp(), randomness="same").map(sets, lambda m, x: torch.rand(2), xs[0])
    close(same, same[:1].expand(3, 2))


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_numpy_draws_come_in_the_order_of_a_loop():
    module, (xs, _) = mlp(), data()
    np.random.seed(0)
    expected = torch.tensor([n * np.random.rand() for n in SIZES])
    np.random.seed(0)
    fn = lambda model, x: torch.tensor(len(x) * np.random.rand())  # noqa: E731
    close(hl.Target(module).map(random_sets(module, 5), fn, hl.Ragged(xs)), expected)


@needs_compiler
@pytest.mark.cpu_only
def test_warm_groups_are_not_planned_again():
    module, batch = mlp(), [*map(hl.Ragged, data())]
    target, sets = native_target(module), random_sets(module, 5)
    for _ in range(4):
        target.loss(sets, mse, *batch)
    files = python_calls(lambda: target.loss(sets, mse, *batch))
    assert sum(file.endswith("planner.py") for file in files) == 1
    module[1] = nn.Sigmoid()
    expected = torch.stack([*map(mse, copies_of(module, sets), *batch)])
    close(target.loss(sets, mse, *batch), expected)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda xs: hl.Ragged(xs[:2]), ValueError, "has 2 items, but there are 5 sets"),
        (lambda xs: hl.Ragged({"x": xs}), TypeError, "a list with an item for each set"),
        (lambda xs: hl.Ragged(map(hl.PerSet, xs)), TypeError, "Mark each tensor once"),
        (lambda xs: hl.PerSet(hl.Ragged(xs)), TypeError, "Mark each tensor once"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        hl.Target(mlp())(random_sets(mlp(), 5), make(data()[0]))


def test_an_error_in_a_later_group_updates_no_buffer():
    modules = [mlp(nn.BatchNorm1d(4)) for _ in range(2)]
    sets = hl.stack(modules)
    with pytest.raises(ValueError, match="more than 1 value"):
        hl.Target(modules[0]).loss(sets, hl.supervised(F.mse_loss), *map(hl.Ragged, data([4, 1])))
    close(sets, hl.stack(modules))
