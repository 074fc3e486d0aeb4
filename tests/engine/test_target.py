import copy
import pickle
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, close, copies_of, gradients_of, mlp, mse, random_sets


def test_hypernetwork_trains_with_the_known_gradients(target_of):
    w = torch.tensor([4.0], requires_grad=True)
    target, optimizer = target_of(nn.Linear(1, 1, bias=False)), torch.optim.SGD([w], lr=0.1)
    x, gradients = torch.arange(1.0, 11)[:, None], []
    for _ in range(5):
        optimizer.zero_grad()
        target.loss((w * 0.5 * 2)[None], mse, x, 2 * x).mean().backward()
        gradients.append(w.grad.item())
        optimizer.step()
    assert gradients == pytest.approx([154, -1031.8, 6913.06, -46317.5, 310327.3], rel=1e-6)


def test_the_three_forms_of_sets(target_of):
    flat = torch.tensor([[1.0, 2, 3], [4, 5, 6]], requires_grad=True)
    named = {"bias": flat[:, 2:], "weight": flat[:, None, :2]}
    listed = [{"weight": row[None, :2], "bias": row[2:]} for row in flat]
    for sets in (flat, named, listed):
        output = target_of(nn.Linear(2, 1))(sets, torch.tensor([[1.0, 10.0]]))
        assert output.tolist() == [[[24]], [[60]]]
        assert torch.autograd.grad(output.sum(), flat)[0].tolist() == [[1, 10, 1]] * 2


def test_one_set_keeps_its_axis(target_of):
    target, x = target_of(nn.Linear(2, 3)), torch.ones(5, 2)
    assert target(torch.ones(1, 9), x).shape == (1, 5, 3)
    assert target.loss(torch.ones(1, 9), mse, x, torch.ones(5, 3)).shape == (1,)


def test_gradients_reach_shared_parameters_inputs_and_closures(target_of):
    module = mlp(nn.LayerNorm(4))
    sets = random_sets(module, 5, "0")
    x, own = torch.randn(6, 3, requires_grad=True), torch.randn(5, 6, 2, requires_grad=True)
    source = torch.randn(2, requires_grad=True)
    gain, weights, hooked = source.exp(), torch.randn(5), []
    gain.register_hook(hooked.append)

    def loss_fn(model, x, y):
        return F.mse_loss(model(x) * gain + source, y)

    copies = copies_of(module, sets)
    total = sum(w * loss_fn(c, x, y) for w, c, y in zip(weights, copies, own, strict=True))
    total.backward(retain_graph=True)
    expected = [t.grad.clone() for t in (x, own, source)]
    x.grad = own.grad = source.grad = None

    (target_of(module, "0").loss(sets, loss_fn, x, hl.PerSet(own)) @ weights).backward()
    close([x.grad, own.grad, source.grad], expected)
    close({name: value.grad for name, value in sets.items()}, gradients_of(copies, sets))
    close(module[1].weight.grad, sum(c[1].weight.grad for c in copies))
    assert module[0].weight.grad is None
    assert len(hooked) == 2  # Once for the copies, and once for the engine.


def test_gradcheck(target_of):
    target, y = target_of(mlp(nn.LayerNorm(4))), torch.randn(2, 2)
    inputs = [
        torch.randn(3, target.layout.size).requires_grad_(),
        torch.randn(3, 2, 3).requires_grad_(),
    ]

    def losses(flat, x):
        return target.loss(flat, mse, hl.PerSet(x), y)

    assert torch.autograd.gradcheck(
        losses, inputs, fast_mode=True, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(losses, inputs, fast_mode=True)


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Record:
    value: torch.Tensor
    note: str


def test_nested_and_keyword_arguments(target_of):
    def forward(model, batch, *, sets, fn):
        return model.fc(batch["x"][0] + batch["pair"].left.value) * sets + fn["shift"]

    module = Lambda(forward, fc=nn.Linear(3, 2))
    sets, x, own, shift = (
        random_sets(module),
        torch.randn(4, 3),
        torch.randn(3, 3),
        torch.randn(3, 2),
    )
    batch = {"x": [x], "pair": Pair(hl.PerSet(Record(own, "a")), None)}
    output = target_of(module)(sets, batch, sets=2, fn={"shift": hl.PerSet(shift)})
    copies = copies_of(module, sets)
    close(output, torch.stack([c.fc(x + own[k]) * 2 + shift[k] for k, c in enumerate(copies)]))


def test_loss_fn_has_the_models_methods_and_submodules(target_of):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def encode(self, x):
            return self.net[0](x)

    def loss_fn(model, x):
        assert isinstance(model, Coder)
        return model.encode(x).sum() + sum(p.square().sum() for p in model.parameters())

    module, x = Coder(), torch.randn(2, 3)
    sets = random_sets(module)
    expected = torch.stack([loss_fn(c, x) for c in copies_of(module, sets)])
    close(target_of(module).loss(sets, loss_fn, x), expected)


def test_the_module_itself_may_serve_as_teacher_and_anchor(target_of):
    def loss_fn(model, x, anchor):
        return (
            F.mse_loss(model(x), module(x)) + (model[0].weight - module[0].weight + anchor).norm()
        )

    module, x = mlp(), torch.randn(4, 3)
    sets = random_sets(module)
    expected = torch.stack([loss_fn(c, x, module[0].weight) for c in copies_of(module, sets)])
    close(target_of(module).loss(sets, loss_fn, x, module[0].weight), expected)


def test_follows_the_modules_mode_dtype_and_shared_values(target_of):
    module = mlp(nn.Dropout(1.0))
    target, x = target_of(module, "0"), torch.randn(4, 3)
    sets = random_sets(module, select="0")
    close(target(sets, x), module[3].bias.expand(3, 4, 2))
    module.eval().float()
    module[3].bias = nn.Parameter(torch.full((2,), 7.0).float())
    sets = {name: value.float() for name, value in sets.items()}
    torch.testing.assert_close(target(sets, x.float())[1], copies_of(module, sets)[1](x.float()))


def test_a_nan_set_does_not_spoil_the_others(target_of):
    module, x, y = mlp(nn.BatchNorm1d(4)), torch.randn(6, 3), torch.randn(6, 2)
    target = target_of(module)
    flat = torch.randn(4, target.layout.size, requires_grad=True)
    spoilt = flat.detach().index_fill(0, torch.tensor(1), torch.nan).requires_grad_()
    clean, dirty = (target.loss(sets, mse, x, y) for sets in (flat, spoilt))
    (clean.sum() + dirty.sum()).backward()
    assert dirty[1].isnan()
    close(dirty[[0, 2, 3]], clean[[0, 2, 3]])
    close(spoilt.grad[[0, 2, 3]], flat.grad[[0, 2, 3]])


def test_unused_parameters_get_no_gradient(target_of):
    module = mlp()
    sets = random_sets(module, 4)
    target_of(module).loss(sets, lambda model: model[0].bias.sum()).sum().backward()
    assert [value.grad is None for value in sets.values()] == [True, False, True, True]


@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (lambda model, x: model(x), ValueError, r"scalar.*\[4, 2\].*mean"),
        (lambda model, x: 1.0, TypeError, "scalar tensor.*float"),
        (lambda model, x: None, TypeError, "NoneType"),
        (F.mse_loss, TypeError, "supervised"),
        (nn.MSELoss(), TypeError, "supervised"),
        (mse, TypeError, r"two items, \(x, y\), but got 1"),
        ("mse", TypeError, "must be a function"),
    ],
)
def test_bad_loss_fn(target_of, loss_fn, error, message):
    module = mlp()
    with pytest.raises(error, match=message):
        target_of(module).loss(random_sets(module), loss_fn, torch.ones(4, 3))


def test_bad_per_set():
    with pytest.raises(ValueError, match=r"\[4, 3\].*K = 3"):
        hl.Target(mlp())(random_sets(mlp()), hl.PerSet(torch.ones(4, 3)))
    with pytest.raises(TypeError, match="as_tensor"):
        hl.PerSet([1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "fast"},
        {"randomness": True},
        {"memory_limit": -1},
        {"memory_limit": "lots"},
        {"memory_limit": [1]},
    ],
)
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        hl.Target(mlp(), **options)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_used_target_can_be_copied(clone):
    target, x = hl.Target(mlp(), "0"), torch.randn(2, 3)
    sets = random_sets(target.module, select="0")
    expected, twin = target(sets, x), clone(target)
    assert twin.module is not target.module
    close(twin(sets, x), expected)


def test_a_target_inside_a_target(target_of):
    inner = hl.Target(nn.Linear(3, 1))
    module = Lambda(lambda m, z, x: inner(m.emit(z), x), emit=nn.Linear(2, 4))
    sets, z, x = random_sets(module), torch.randn(5, 2), torch.randn(6, 3)
    close(target_of(module)(sets, z, x), torch.stack([c(z, x) for c in copies_of(module, sets)]))


def test_import_loads_no_extra():
    extras = {"matplotlib", "sklearn", "scipy", "transformers", "zuko", "torch._dynamo"}
    code = f"import sys, hyperloss; assert not {extras} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
