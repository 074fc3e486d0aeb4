import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hyperloss as hl
from tests.helpers import Lambda, close, copies_of, mlp, mse, random_sets, regression_batches

ALL = slice(None)
exactly = partial(close, rtol=0, atol=0)
PARTS = {
    "first rows": slice(0, 2),
    "last rows": slice(-1, None),
    "listed rows": [3, 0],
    "rows by mask": torch.tensor([False, True, False, True]),
    "first columns": (ALL, slice(0, 2)),
    "last column": (ALL, -1),
    "listed columns": (ALL, [0, 2]),
    "entries": ([0, 1, 3], [2, 0, 0]),
    "mask": torch.arange(12).view(4, 3) % 5 < 2,
    "all": ...,
    "none": [],
}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
LAYERS = {
    "linear": (lambda: nn.Linear(3, 4), (2, 5, 3)),
    "conv1d": (lambda: nn.Conv1d(3, 4, 2, bias=False), (3, 5)),
    "conv2d": (lambda: nn.Conv2d(3, 4, 3, 2, 1, padding_mode="circular"), (2, 3, 5, 5)),
    "grouped": (lambda: nn.Conv2d(6, 4, 1, groups=2), (2, 6, 2, 2)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 3, 2), (2, 4, 3)),
}


def mask_of(tensor, part):
    mask = torch.zeros_like(tensor, dtype=torch.bool)
    mask[part] = True
    return mask


def train(module, optimizer, batches, pinned=None):
    """With `pinned`, the slow way: put the frozen values back after each step."""
    start = {name: module.get_parameter(name).detach().clone() for name in pinned or ()}
    for batch in batches:
        optimizer.zero_grad()
        (loss := mse(module, *batch)).backward()
        optimizer.step()
        for name, value in start.items():
            module.get_parameter(name).data[pinned[name]] = value[pinned[name]]
    return loss


@each_part
@pytest.mark.parametrize("layer", LAYERS)
def test_outputs_and_gradients(layer, part):
    make, shape = LAYERS[layer]
    plain, x = make(), torch.randn(shape, requires_grad=True)
    frozen = hl.freeze(copy.deepcopy(plain), {"weight": part})
    exactly(frozen.weight, plain.weight)
    close(*([y := m(x), *torch.autograd.grad(y.sin().sum(), x)] for m in (frozen, plain)))
    for module in (frozen, plain):
        module(x).sin().sum().backward()
    gradient = hl.unfreeze(frozen).weight.grad
    expected = plain.weight.grad * ~mask_of(plain.weight, part)
    close(torch.zeros_like(expected) if gradient is None else gradient, expected)
    assert type(frozen) is type(plain) and vars(frozen).keys() == vars(plain).keys()
    assert not frozen._buffers


@each_part
@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
        partial(torch.optim.AdamW, lr=0.05, weight_decay=0.1, amsgrad=True),
    ],
)
def test_training_with_an_optimiser_that_is_carried_over(part, make):
    module, batches, parts = mlp(), regression_batches(6), {"0.weight": part, "2.bias": [1]}
    plain = copy.deepcopy(module)
    optimizer, reference = make(module.parameters()), make(plain.parameters())
    alive = train(module, optimizer, batches[:2])  # Its graph still has the old shapes.
    train(plain, reference, batches[:2])
    before = module[0].weight.detach().clone()
    hl.freeze(module, parts, optimizer=optimizer)
    train(module, optimizer, batches[2:])
    train(plain, reference, batches[2:], parts)
    close(module.state_dict(), plain.state_dict())
    mask = mask_of(before, part)
    exactly(module[0].weight[mask], before[mask])
    state = optimizer.state[next(module.parameters())].values()
    assert {value.numel() for value in state if value.ndim} == {int((~mask).sum())}

    hl.unfreeze(module, optimizer=optimizer)
    train(module, optimizer, batches)
    assert (module[0].weight != before).all() and alive.grad_fn


@pytest.mark.parametrize("make", [lambda: nn.Linear(20, 30), lambda: nn.Conv2d(20, 30, 3)])
@pytest.mark.parametrize(
    "part", [slice(0, 27), list(range(3, 30)), (ALL, [*range(9), *range(11, 20)])]
)
def test_the_frozen_gradient_is_never_computed(make, part):
    def flops(layer):
        x = torch.randn(4, 20, *[5] * (layer.weight.ndim - 2), requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            layer(x).sum().backward()
        return counter.get_total_flops()

    # Forward and the input's gradient in full, and a tenth of the weight's.
    assert flops(hl.freeze(make(), {"weight": part})) * 30 == flops(make()) * 21


@pytest.mark.parametrize("part", [slice(0, 200), (ALL, slice(0, None, 2))])
def test_a_large_float32_layer(part):
    """It may take another library's products."""
    plain, x = nn.Linear(256, 400), torch.randn(2, 64, 256, requires_grad=True)
    frozen = hl.freeze(copy.deepcopy(plain).float(), {"weight": part})
    found, expected = (
        [y, *torch.autograd.grad(y.sin().sum(), [x, *m.parameters()])]
        for m, y in ((frozen, frozen(x.float())), (plain, plain(x)))
    )
    expected[2] = expected[2][~mask_of(plain.weight, part)].view_as(found[2])
    close(found, expected, rtol=0, atol=1e-3, check_dtype=False)


@each_part
def test_checkpoints_move_both_ways(part):
    frozen, plain, x = hl.freeze(mlp(), {"0.weight": part, "0.bias": 1}), mlp(), torch.randn(3)
    assert list(frozen.state_dict()) == list(plain.state_dict())
    frozen.load_state_dict(plain.state_dict())
    exactly(frozen.state_dict(), plain.state_dict())
    other = mlp()
    other.load_state_dict(frozen.state_dict())
    for twin in (other, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        close(twin(x), plain(x))
    close(frozen.float()(x.float()), plain.float()(x.float()), rtol=1e-5, atol=1e-6)


def test_checkpoints_that_do_not_fit():
    frozen = hl.freeze(nn.Linear(3, 4), {"weight": 0})
    assert tuple(frozen.load_state_dict({"bias": torch.ones(4)}, strict=False)) == (["weight"], [])
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        frozen.load_state_dict(nn.Linear(2, 4).state_dict())


@each_part
def test_as_a_target(part, target_of):
    module, (x, y) = hl.freeze(mlp(), {"0.weight": part}), regression_batches(1)[0]
    sets = random_sets(module)
    losses = target_of(module).loss(sets, mse, x, y)
    copies = [hl.unfreeze(twin) for twin in copies_of(module, sets)]
    close(losses, torch.stack([mse(twin, x, y) for twin in copies]))
    found = torch.autograd.grad(losses.sum(), list(sets.values()), materialize_grads=True)[0]
    free = ~mask_of(module[0].weight, part)
    expected = [torch.autograd.grad(mse(twin, x, y), twin[0].weight)[0][free] for twin in copies]
    close(found.flatten(1), torch.stack(expected))


def test_tied_weights_and_weights_that_a_parent_reads():
    def forward(m, ids):
        h = m.rnn(m.table(ids))[0]
        return m.head(m.attention(h, h, h)[0]) * m.gain

    plain = Lambda(
        forward,
        **{"table": nn.Embedding(5, 4), "rnn": nn.GRU(4, 4), "head": nn.Linear(4, 5)},
        **{"attention": nn.MultiheadAttention(4, 2), "gain": nn.Parameter(torch.tensor(2.0))},
    )
    plain.head.weight = plain.table.weight
    parts = {"head.weight": [1, 3], "rnn.weight_hh_l0": slice(4), "gain": ...}
    parts |= {"attention.out_proj.weight": (ALL, 0), "attention.in_proj_bias": slice(8)}
    module = hl.freeze(copy.deepcopy(plain), parts)
    batches = [(torch.arange(5), torch.randn(5, 5))] * 3
    train(module, torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1), batches)
    train(plain, torch.optim.SGD(plain.parameters(), 0.1, weight_decay=0.1), batches, parts)
    close(module.state_dict(), plain.state_dict())
    assert hl.unfreeze(module).head.weight is module.table.weight
    close(module(batches[0][0]), plain(batches[0][0]))


def test_a_second_call_adds_and_one_name_thaws():
    module = hl.freeze(mlp(), {"0.weight": 0, "2.weight": 0})
    assert hl.freeze(module, {"0.weight": 2})[0].weight_trainable.shape == (2, 3)
    assert hl.freeze(module, {"0.weight": (ALL, 1)})[0].weight_trainable.shape == (4,)
    names = [name for name, _ in hl.unfreeze(module, "0.weight").named_parameters()]
    assert names == ["0.weight", "0.bias", "2.weight_trainable", "2.bias"]
    with pytest.raises(AttributeError, match="partly frozen"):
        module[2].weight = nn.Parameter(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("parts", "make", "message"),
    [
        ({"0.wieght": 0}, torch.optim.Adam, "Did you mean '0.weight'"),
        ({"0.weight": [4]}, torch.optim.Adam, r"not an index of its shape, \[4, 3\]"),
        ({"0.weight": torch.ones(4, 3)}, torch.optim.Adam, "not an index"),
        ({"0.weight": PARTS["mask"]}, torch.optim.Adafactor, "cannot be carried over"),
    ],
)
def test_a_refusal_changes_nothing(parts, make, message):
    module = mlp()
    train(module, optimizer := make(module.parameters()), regression_batches(1))
    before = copy.deepcopy([dict(module.named_parameters()), optimizer.state_dict()["state"]])
    with pytest.raises(ValueError, match=message):
        hl.freeze(module, {"2.weight": 0} | parts, optimizer=optimizer)
    exactly([dict(module.named_parameters()), optimizer.state_dict()["state"]], before)
