"""A recomputation is the same computation, or it raises."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperloss as hl
from tests.helpers import (
    close,
    copies_of,
    gradients_of,
    make_target,
    mlp,
    mse,
    native_target,
    needs_native,
    random_sets,
)

CHANGES = {
    "new values": lambda x: x.copy_(torch.randn_like(x)),
    "sign": lambda x: x.neg_(),
    "order": lambda x: x.copy_(x.flip(0)),
    "one entry": lambda x: x[2, 1].add_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("unseen", [False, True])
def test_a_changed_input_raises(change, unseen):
    module, x = nn.Sequential(mlp(), nn.Softmax(-1)), torch.randn(6, 3)
    output = make_target("recomputed", module)(random_sets(module, 4), x)
    CHANGES[change](x.data if unseen else x)
    with pytest.raises(RuntimeError, match=r"different result|inplace operation"):
        output.square().sum().backward()


class Flipping:
    sign = 1.0

    def __call__(self, model, x):
        return (self.sign * model(x)).square().sum()


def test_a_callable_whose_state_changes_raises_although_its_result_does_not():
    module, fn = mlp(), Flipping()
    losses = make_target("recomputed", module).loss(random_sets(module, 4), fn, torch.randn(6, 3))
    fn.sign = -1.0
    with pytest.raises(RuntimeError, match="different result"):
        losses.sum().backward()


def test_one_diverged_set_hides_no_change():
    module, x = mlp(), torch.randn(6, 3)
    sets = random_sets(module, 4)
    sets["0.weight"].data[::2] = torch.nan
    target = make_target("recomputed", module)
    target(sets, x).sum().backward()
    assert sets["0.weight"].grad[1::2].isfinite().all()
    output = target(sets, x)
    x.data.neg_()
    with pytest.raises(RuntimeError, match="different result"):
        output.sum().backward()


def test_a_write_to_a_saved_tensor_raises_as_in_torch():
    module = mlp()
    target = make_target("recomputed", module)
    output = target.map(random_sets(module, 4), lambda m, x: m(x).exp().mul_(2), torch.randn(6, 3))
    with pytest.raises(RuntimeError, match="inplace operation"):
        output.sum().backward()


@pytest.mark.cpu_only
def test_it_has_the_default_device_of_the_call():
    def loss(model, x):
        seen.append(torch.get_default_device().type)
        return model(x).square().mean()

    module, x, seen = mlp(), torch.randn(6, 3), []
    sets = random_sets(module, 4)
    with torch.device("meta"):
        losses = make_target("recomputed", module).loss(sets, loss, x)
    seen.clear()
    losses.sum().backward()
    assert seen == ["meta"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
def test_inside_the_users_checkpoint(target_of, reentrant, steps):
    module, x, y = mlp(), torch.randn(6, 3, requires_grad=True), torch.randn(6, 2)
    target, sets = target_of(module), random_sets(module)

    def block(x):
        with torch.enable_grad():
            trained = hl.unroll(target, sets, mse, [(x, y)] * steps, hl.optim.SGD(0.1))
        return target.loss(trained, mse, x, y).sum().sin()

    checkpoint(block, x, use_reentrant=reentrant).backward()
    close(
        [x.grad, *(t.grad for t in sets.values())],
        torch.autograd.grad(block(x), [x, *sets.values()]),
    )


def test_running_out_of_memory_halves_the_tile():
    def loss(model, x):
        h = model(x)
        sizes.append(hl._torch.physical(h).numel() // h.numel())
        if sizes[-1] > 3:
            raise torch.OutOfMemoryError("out of memory")
        return h.square().sum()

    module, x, sizes = mlp(), torch.randn(6, 3), []
    target, sets = make_target("vmap", module), random_sets(module, 12)
    target.loss(sets, loss, x).sum().backward()
    assert [size for size in sizes if size > 3] == [12, 6]
    copies = copies_of(module, sets)
    sum(twin(x).square().sum() for twin in copies).backward()
    close({name: rows.grad for name, rows in sets.items()}, gradients_of(copies, sets))
    sizes.clear()
    target.loss(sets, loss, x)
    assert sizes == [3] * 4


def test_a_recomputation_that_fails_raises_an_ordinary_error():
    module = mlp()
    output = make_target("recomputed", module, "0")(random_sets(module, 4, "0"), torch.randn(6, 3))
    module.float()
    with pytest.raises(RuntimeError, match="run the model again"):
        output.sum().backward()


class TestNative:
    pytestmark = needs_native

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    @pytest.mark.parametrize("change", CHANGES)
    @pytest.mark.parametrize("changed", ["input", "sets", "shared"])
    def test_the_native_backward_sees_a_write_through_data(self, changed, change, dtype):
        module = nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 4)).to(dtype)
        target = native_target(module, "0")
        sets = torch.randn(4, target.layout.size, dtype=dtype, requires_grad=True)
        x = torch.randn(3000, 6, dtype=dtype)
        output = target(sets, x)
        tensor = {"input": x, "sets": sets, "shared": module[2].weight}[changed].data
        CHANGES[change](tensor)
        with pytest.raises(RuntimeError, match="inplace operation"):
            output.square().sum().backward()
