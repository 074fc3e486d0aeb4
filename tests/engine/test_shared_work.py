"""What all sets share is done once, and keeps no call from the native executor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchdiffeq import odeint

import hyperloss as hl
from tests.helpers import (
    Lambda,
    check_against_copies,
    close,
    executor_of,
    mse,
    native_target,
    needs_native,
    random_sets,
)

pytestmark = needs_native


class Selecting(nn.Module):
    """It cannot be batched if each set has a mask of its own."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)
        self.register_buffer("keep", torch.tensor([True, False, True, True]))
        self.register_buffer("shift", torch.zeros(2))

    def forward(self, x):
        return self.fc(x[:, self.keep]) + 1 / self.shift.exp()


def outputs(modules, x):
    return torch.stack([module(x) for module in modules])


@pytest.mark.parametrize("whose", ["the module's", "one set's"])
def test_a_constant_buffer_is_shared_until_it_changes(whose):
    modules, x, module = [Selecting() for _ in range(3)], torch.randn(5, 4), Selecting()
    target, sets = native_target(module), hl.stack(modules)
    for _ in range(4):
        close(target(sets, x), outputs(modules, x))
    if whose == "one set's":
        sets["shift"].data[1] += 1
        modules[1].shift += 1
    else:
        module.shift.data += 1
    close(target(sets, x), outputs(modules, x))


def test_a_trainer_keeps_its_own_values_of_a_constant_buffer():
    modules, module = [Selecting() for _ in range(3)], Selecting()
    batch = torch.randn(5, 4), torch.randn(5, 2)
    run = hl.Trainer(native_target(module), hl.stack(modules), mse, hl.optim.SGD(0.1))
    optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), 0.1)
    for step in range(10):
        module.shift += step == 7
        (expected := torch.stack([mse(twin, *batch) for twin in modules])).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            close(run.step(*batch), expected)


def test_a_buffer_that_starts_equal_is_still_updated_for_each_set():
    def forward(m, x):
        return m.total.add_(m.fc(x).detach().sum()) * m.fc(x)

    modules, x = [Lambda(forward, fc=nn.Linear(3, 2)) for _ in range(4)], torch.randn(5, 3)
    for module in modules:
        module.register_buffer("total", torch.zeros(()))
    target, sets = hl.Target(modules.pop()), hl.stack(modules)
    for _ in range(4):
        close(target(sets, x), outputs(modules, x))
    close(sets["total"], torch.stack([module.total for module in modules]))
    assert target.module.total == 0


ROWS = torch.tensor([True, False, True, True, False])
BOTH = torch.tensor([[True, False], [True, True], [False, False], [False, True], [True, False]])


def assigned(h, index, value):
    h[index] = value
    return h


@pytest.mark.parametrize(
    "select",
    [
        lambda h: h[ROWS],
        lambda h: h[~BOTH],
        lambda h: h.T[None, :, ROWS],
        lambda h: h.expand(3, 5, 2)[..., BOTH],
        lambda h: h[ROWS, 1],
        lambda h: h[ROWS, torch.tensor([0, 1, 1])],
        lambda h: h.masked_select(BOTH),
        lambda h: assigned(h.sin(), ROWS, h[:3].cos()),
        lambda h: assigned(torch.zeros(5, 2), BOTH, h[:, 0]),
        lambda h: assigned(h.sin(), h > 0, 2.0),
        lambda h: assigned(h.T.sin(), (slice(None), ROWS), h.sum()),
    ],
)
def test_bool_masks(select):
    check_against_copies(
        native_target(nn.Linear(3, 2)), lambda m, x: select(m(x)), torch.randn(5, 3)
    )


def test_a_shared_mask_may_change():
    target, x, mask = native_target(nn.Linear(3, 2)), torch.randn(5, 3), ROWS.clone()
    for place in (0, 0, 0, 1, 2, 3):
        check_against_copies(target, lambda m: m(x)[mask])
        mask[place] = ~mask[place]


def test_a_mask_of_the_wrong_shape_raises_as_in_torch():
    target = hl.Target(nn.Linear(3, 2))
    with pytest.raises(IndexError, match="shape of the mask"):
        target.map(random_sets(target.module), lambda m: m(torch.ones(6, 3))[ROWS])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("multiply", [torch.sparse.mm, torch.mm, torch.Tensor.__matmul__])
@pytest.mark.parametrize("layout", ["repeated entries", "csr"])
def test_a_product_with_a_shared_sparse_matrix(multiply, layout):
    places = torch.tensor([[0, 3, 3, 1, 3], [4, 2, 2, 0, 1]])
    matrix = torch.sparse_coo_tensor(places, torch.randn(5), (4, 5), check_invariants=True)
    matrix, x = matrix.to_sparse_csr() if layout == "csr" else matrix, torch.randn(5, 3)
    target = native_target(nn.Linear(3, 2))
    for _ in range(2):
        check_against_copies(target, lambda m, matrix: multiply(matrix, m(x)), matrix.mul_(2))


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_under_vmap_all_sets_share_one_sparse_product(convert):
    matrix, x = convert(torch.randn(4, 5).relu()), torch.randn(5, 3)
    target = hl.Target(nn.Linear(3, 2), backend="vmap")
    check_against_copies(target, lambda m, matrix: torch.sparse.mm(matrix, m(x)), matrix)


def test_a_sparse_buffer_from_stack_is_shared():
    matrix, x = torch.randn(5, 5).relu().to_sparse(), torch.randn(5, 3)
    modules = [Lambda(lambda m, x: m.graph @ m.fc(x), fc=nn.Linear(3, 2)) for _ in range(3)]
    for module in modules:
        module.register_buffer("graph", matrix.clone())
    close(native_target(modules[0])(hl.stack(modules), x), outputs(modules, x))


def test_a_solver_may_branch_on_its_shared_times():
    def solve(model, start, times):
        return odeint(lambda t, y: model(y).tanh() * t, start, times, method="rk4")

    target, start = native_target(nn.Linear(2, 2)), torch.randn(3, 2)
    for times in (torch.linspace(0, 1, 4), torch.linspace(2, 1, 4)):
        check_against_copies(target, solve, start, times)


def test_a_loss_with_autograd_may_branch_on_a_shared_value():
    def slopes(model, x):
        x = x.clone().requires_grad_()
        slope = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]
        return slope if x.sum() > 0 else -slope

    target, x = hl.Target(nn.Linear(3, 2)), torch.rand(5, 3)
    assert executor_of(target, random_sets(target.module), slopes, x) == "native"
    check_against_copies(target, slopes, x)
    with pytest.warns(hl.BatchingWarning, match="autograd inside"):
        check_against_copies(target, slopes, -x)


def test_factored_sets_read_the_base_of_each_call():
    module, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    target, sets = (
        native_target(module),
        hl.heads.LowRank(hl.Target(module), 2, 1)(torch.randn(3, 2)),
    )
    for step in range(8):
        if step > 3:  # Neither the weights' bases nor the biases are the module's any more.
            sets = {name: weight * 1.5 for name, weight in sets.items()}
        dense = [{name: weight[k] + 0 for name, weight in sets.items()} for k in range(3)]
        expected = [torch.func.functional_call(module, weights, x) for weights in dense]
        close(target(sets, x), torch.stack(expected))


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"ignore_index": 1}])
def test_label_smoothing_for_each_set(options, target_of):
    module, x, y = nn.Linear(3, 4), torch.randn(5, 3), torch.tensor([0, 1, 3, 3, 2])
    sets, amounts = random_sets(module), torch.tensor([0.0, 0.1, 1.0])

    def loss(logits, amount):
        return F.cross_entropy(logits, y, label_smoothing=amount, **options)

    target, own = target_of(module), hl.PerSet(amounts)
    found = target.map(sets, lambda m, amount: loss(m(x), amount), own)
    logits = x @ sets["weight"].mT + sets["bias"][:, None]
    expected = torch.stack([*map(loss, logits, amounts.tolist())])
    close(*([y, torch.autograd.grad(y.sum(), sets["weight"])] for y in (found, expected)))
