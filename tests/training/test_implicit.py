"""`implicit`, against closed forms and finite differences of real minimisations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import close, finite_difference, mlp, mse, regression_batches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def ridge(model, x, y, strength):
    return (model(x)[:, 0] - y).square().sum() + strength * model.weight.square().sum()


def ridge_solutions(x, y, strengths):
    return torch.linalg.solve(
        x.T @ x + strengths[:, None, None] * torch.eye(x.shape[1]),
        (x.T @ y).expand(len(strengths), -1),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ridge_regression(target_of, dtype):
    x, y, strengths = torch.randn(20, 5), torch.randn(20), torch.tensor([0.01, 1, 100])
    inputs = [t.to(dtype).requires_grad_() for t in (x, y, strengths)]
    target, exact = (
        target_of(nn.Linear(5, 1, bias=False).to(dtype)),
        ridge_solutions(x, y, strengths),
    )
    found = hl.implicit(target, exact.detach().to(dtype), ridge, *inputs[:2], hl.PerSet(inputs[2]))
    close(found, exact.to(dtype))
    weights = torch.tensor([1e-30, 0, 1.0])[:, None] * torch.randn(3, 5)
    solutions = ridge_solutions(*(t.double() for t in inputs))
    expected = torch.autograd.grad((weights * solutions).sum(), inputs)
    tolerance = 1e-3 if dtype == torch.float32 else 1e-6
    found = torch.autograd.grad((weights * found).sum(), inputs)
    close(found, expected, rtol=tolerance, atol=tolerance / 100)
    assert found[2][0] != 0


def test_implicit_maml_with_a_shared_layer(target_of):
    module, (support, query) = mlp(nn.Linear(4, 4)), regression_batches(2)
    target, tasks = target_of(module, ["0", "3"]), torch.randn(2, 6, 2)
    meta = dict(module.named_parameters())

    def proximal(model, x, y):
        pull = sum((model.get_parameter(n) - meta[n]).square().sum() for n in target.layout.shapes)
        return mse(model, x, y) + pull, None

    @torch.no_grad()
    def minima():
        batches = [(support[0], hl.PerSet(tasks))] * 120
        return hl.unroll(
            hl.Target(module, ["0", "3"]),
            hl.repeat(target, 2),
            proximal,
            batches,
            hl.optim.SGD(0.2),
        )

    def outer(point):
        before = nn.utils.parameters_to_vector(module.parameters()).detach()
        module.load_state_dict(point)
        value = target.loss(minima(), mse, *query).sum()
        nn.utils.vector_to_parameters(before, module.parameters())
        return value

    sets = hl.implicit(target, minima(), proximal, support[0], hl.PerSet(tasks))
    target.loss(sets, mse, *query).sum().backward()
    direction = {name: torch.randn_like(p) for name, p in meta.items()}
    found = sum((p.grad * direction[name]).sum() for name, p in meta.items())
    close(found, finite_difference(outer, meta, direction), rtol=1e-5)


def quadratic(model, curvatures, centre):
    return (curvatures * (model.weight[0] - centre).square()).sum()


def through(sets, curvatures, **options):
    centre, target = torch.ones(3, requires_grad=True), hl.Target(nn.Linear(3, 1, bias=False))
    found = hl.implicit(target, sets, quadratic, hl.PerSet(curvatures), centre, **options)
    return torch.autograd.grad(found.sum(), centre)[0]


def test_a_set_that_is_not_stationary_is_named():
    sets = torch.ones(3, 3)
    sets[1] += 0.2
    with pytest.warns(RuntimeWarning, match="Sets 1 are not at a minimum"):
        through(sets, torch.ones(3, 3))


def test_a_steep_direction_hides_no_distance_in_a_shallow_one():
    with pytest.warns(RuntimeWarning, match="Sets 0 are not at a minimum"):
        through(torch.tensor([[1.001, 1.3, 1]]), torch.tensor([[1e4, 1, 1]]))


def test_a_saddle_is_named_and_damping_mends_a_flat_direction():
    with pytest.warns(RuntimeWarning, match="Sets 1 are not at a strict minimum"):
        through(torch.ones(2, 3), torch.tensor([[1.0, 2, 3], [1, -1, 3]]))
    found = through(torch.ones(1, 3), torch.tensor([[1.0, 0, 3]]), damping=2.0)
    close(found, torch.tensor([0.5, 0, 0.75]))


def test_a_solve_that_did_not_converge_is_named():
    with pytest.warns(RuntimeWarning, match="Sets 0 have a solve that did not converge in 2"):
        through(torch.ones(2, 3), torch.tensor([[1.0, 10, 100], [1, 1, 2]]), iterations=2)


def test_a_set_that_has_diverged_spoils_no_other():
    x, y, strengths = torch.randn(20, 5), torch.randn(20), torch.ones(2, requires_grad=True)
    exact = ridge_solutions(x, y, strengths)
    sets = exact.detach().index_fill(0, torch.tensor(1), torch.nan)
    with pytest.warns(RuntimeWarning, match="Sets 1"):
        found = hl.implicit(
            hl.Target(nn.Linear(5, 1, bias=False)), sets, ridge, x, y, hl.PerSet(strengths)
        )
    close(*(torch.autograd.grad(each.sum(), strengths)[0][0] for each in (found, exact)))


def test_buffers_are_left_alone_and_the_sets_own_graph_is_dropped():
    module, centre = nn.BatchNorm1d(2), torch.zeros(2, requires_grad=True)
    sets = hl.repeat(module, 2)

    def loss_fn(model, x):
        return F.mse_loss(model(x).mean(0), centre) + (model.weight - 1).square().sum()

    found = hl.implicit(hl.Target(module), sets, loss_fn, torch.randn(5, 2))
    close([found, sets], [hl.stack([module] * 2)] * 2)
    found["bias"].sum().backward()
    close(centre.grad, torch.full((2,), 2.0))
    assert module.bias.grad is None


def test_limits():
    centre, target = torch.ones(3, requires_grad=True), hl.Target(nn.Linear(3, 1, bias=False))

    def solve(centre, **options):
        return hl.implicit(
            target, torch.ones(1, 3), quadratic, torch.ones(3), centre, **options
        ).sum()

    with pytest.raises(RuntimeError, match="neither differentiated again"):
        torch.autograd.grad(solve(centre), centre, create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(solve)(centre)
    with pytest.raises(ValueError, match="damping"):
        solve(centre, damping=-1)
    assert not solve(centre.detach()).requires_grad


def test_softmax_regression_with_a_free_bias_in_float32():
    """Adding a constant to all biases changes nothing, so the Hessian is singular."""
    x, labels, found = torch.randn(200, 10) * torch.logspace(0, 1, 10), torch.randint(4, (200,)), []

    def loss_fn(model, x, labels, *, strength):
        return F.cross_entropy(model(x), labels) + (strength * model.weight.square()).sum()

    module, strength = nn.Linear(10, 4), torch.full((10,), 0.01, requires_grad=True)
    search = torch.optim.LBFGS(module.parameters(), 1, 500, None, 1e-12, 0, 100, "strong_wolfe")

    def closure():
        search.zero_grad()
        (loss := loss_fn(module, x, labels, strength=strength.detach())).backward()
        return loss

    search.step(closure)
    for dtype in (torch.float64, torch.float32):
        target, batch = hl.Target(module.to(dtype)), (x.to(dtype), labels)
        sets = hl.implicit(
            target, hl.repeat(module, 1), loss_fn, *batch, strength=strength.to(dtype)
        )
        outer = target.loss(sets, hl.supervised(F.cross_entropy), batch[0][:50], labels[:50])
        found.append(torch.autograd.grad(outer, strength)[0])
    close(*found, rtol=1e-3, atol=1e-6)
