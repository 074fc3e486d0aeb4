import copy
import io

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, close, mlp, mse, regression_batches

exactly = {"rtol": 0, "atol": 0}


def counting(size=3, pushes=5, **options):
    """A history whose n-th push had the weight n."""
    module = nn.Linear(1, 1, bias=False)
    history = hl.History(module, size, **options)
    for value in range(pushes):
        nn.init.constant_(module.weight, value)
        history.push()
    return module, history


def values(sets):
    return sets["weight"].flatten().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_delay_is_ordinary_training(dtype):
    module = mlp(nn.BatchNorm1d(4)).to(dtype)
    plain, history = copy.deepcopy(module), hl.History(module, 2)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.05) for m in (module, plain)]
    for x, y in regression_batches(5):
        history.push()
        losses = history.backward(mse, x.to(dtype), y.to(dtype))
        loss = mse(plain, x.to(dtype), y.to(dtype))
        loss.backward()
        assert losses.tolist() == [loss.item()]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(module.state_dict(), plain.state_dict(), **exactly)


@pytest.mark.parametrize("delay", [2, [0, 3, 3], torch.tensor([1, 2])])
def test_delays_against_kept_copies(delay):
    module = mlp()
    plain, history, copies = copy.deepcopy(module), hl.History(module, 4), []
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (module, plain)]
    delays = torch.as_tensor(delay).flatten().tolist()
    for batch in regression_batches(9):
        history.push()
        copies.append(copy.deepcopy(plain))
        versions = [parameter._version for parameter in module.parameters()]
        history.backward(mse, *batch, delay=delay)
        assert versions == [parameter._version for parameter in module.parameters()]
        for one in delays:
            old = copies[max(len(copies) - 1 - one, 0)]
            found = torch.autograd.grad(mse(old, *batch) / len(delays), list(old.parameters()))
            torch.autograd.backward(list(plain.parameters()), found)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(module.state_dict(), plain.state_dict())


def test_gradients_add_up_and_reach_only_what_they_would():
    module = Lambda(lambda m, x: m.net(x), net=mlp(), spare=nn.Linear(1, 1))
    module.net[0].bias.requires_grad_(False)
    plain, history = copy.deepcopy(module), hl.History(module, 2, select=["net.0", "spare"])
    history.push()
    for batch in regression_batches(2):
        history.backward(mse, *batch)
        mse(plain, *batch).backward()
    close(*([p.grad for p in m.parameters()] for m in (module, plain)))


def test_the_ring_and_what_it_hands_out():
    module, history = counting(pushes=2)
    assert (len(history), values(history.stack())) == (2, [0, 1])
    module, history = counting()
    given = [history.stack(), history.sample(3, replacement=False)]
    state = history.state_dict()
    for _ in range(3):
        history.push()
    assert values(given[0]) == sorted(values(given[1])) == [2, 3, 4]
    assert state["sets.weight"].flatten().tolist() == [2, 3, 4]
    assert hl.Target(module)(history.stack(), torch.ones(1)).flatten().tolist() == [4] * 3


def test_samples_follow_their_generator():
    _, history = counting()
    state = torch.get_rng_state()
    draws = [history.sample(50, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2)]
    assert values(draws[0]) == values(draws[1]) != values(draws[2])
    assert set(values(draws[0])) == {2, 3, 4} and torch.get_rng_state().equal(state)


def test_a_smaller_dtype_and_another_device():
    module = mlp(nn.BatchNorm1d(4))
    history = hl.History(module, 2, dtype=torch.bfloat16)
    history.push()
    assert history.state_dict()["sets.0.weight"].dtype == torch.bfloat16
    close(history.stack()["0.weight"][0], module[0].weight.bfloat16().double(), **exactly)
    assert history.backward(mse, *regression_batches(1)[0]).dtype == torch.float64
    assert hl.History(module, 2, device="meta").state_dict()["sets.0.weight"].is_meta


@pytest.mark.parametrize(("size", "expected"), [(3, [3, 4, 9]), (2, [4, 9]), (5, [2, 3, 4, 9])])
def test_a_state_dict_goes_on_where_it_left_off(size, expected):
    file = io.BytesIO()
    torch.save(counting()[1].state_dict(), file)
    module, history = counting(size, pushes=1)
    history.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    nn.init.constant_(module.weight, 9)
    history.push()
    assert values(history.stack()) == expected


def test_a_state_dict_of_version_1():
    _, history = counting()
    history.load_state_dict(
        {"version": torch.tensor(1), "sets.weight": torch.tensor([[[7.0]], [[8.0]]])}
    )
    assert values(history.stack()) == [7, 8]


def test_bad_input():
    batch = torch.ones(1), torch.ones(1)
    module, empty = counting(pushes=0)
    for call in (empty.stack, lambda: empty.sample(1), lambda: empty.backward(mse, *batch)):
        with pytest.raises(ValueError, match="is empty"):
            call()
    module, history = counting()
    saved = history.state_dict()
    for call, message in [
        (lambda: history.backward(mse, *batch, delay=3), "needs a History of size 4"),
        (lambda: history.backward(mse, *batch, delay=-1), "at least 0"),
        (lambda: history.backward(mse, *batch, delay=0.5), "must be an int"),
        (lambda: history.sample(4, replacement=False), "only 3"),
        (lambda: history.load_state_dict(module.state_dict()), "not the state dict of a History"),
        (lambda: history.load_state_dict({"version": torch.tensor(2)}), "Upgrade"),
        (
            lambda: history.load_state_dict(hl.History(nn.Linear(2, 1, False), 1).state_dict()),
            "shape",
        ),
        (lambda: history.load_state_dict(saved | {"sets.weight": [1.0]}), "not a stack of sets"),
        (
            lambda: history.load_state_dict(saved | {"sets.weight": torch.ones(1, 1, 1) > 0}),
            "dtype",
        ),
        (lambda: hl.History(module, 2, dtype=torch.int8), "floating-point"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert values(history.stack()) == [2, 3, 4] and module.weight.grad is None
    module.weight = nn.Parameter(torch.ones(2, 1))
    for call in (history.push, history.stack, lambda: history.backward(mse, *batch)):
        with pytest.raises(ValueError, match="changed shape"):
            call()


@pytest.mark.parametrize("duplicate", [lambda pair: pair, copy.deepcopy])
def test_it_is_stale_after_a_resize_to_the_same_shapes(duplicate):
    module, batch = mlp(), regression_batches(1)[0]
    history = hl.History(module, 2)
    history.push()
    module, history = duplicate((module, history))
    hl.resize(module, batch[0], keep={"0": [2, 3]}, grow={"0": 2})
    for use in (history.push, history.stack, lambda: history.backward(mse, *batch)):
        with pytest.raises(ValueError, match="has been resized"):
            use()


def test_it_is_stale_while_other_rows_are_frozen():
    module, batch = hl.freeze(mlp(), {"0.weight": [0, 1]}), regression_batches(1)[0]
    history = hl.History(module, 2)
    history.push()
    hl.freeze(hl.unfreeze(module), {"0.weight": [2, 3]})
    with pytest.raises(ValueError, match=r"Other parts of '0\.weight' are frozen"):
        history.backward(mse, *batch)
    with pytest.raises(ValueError, match=r"Other parts of '0\.weight' are frozen"):
        hl.History(module, 2).load_state_dict(history.state_dict())
    hl.freeze(hl.unfreeze(module), {"0.weight": [0, 1]})
    close(history.backward(mse, *batch)[0], mse(module, *batch))


def test_a_complex_buffer_gets_the_mean_over_the_delays():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("last", torch.zeros(1, 1, dtype=torch.cdouble))
    history = hl.History(module, 2)
    for value in (1, 3):
        nn.init.constant_(module.weight, value)
        history.push()

    def loss_fn(model):
        model.last = 1j * model.weight.detach()
        return model.weight.sum()

    history.backward(loss_fn, delay=[0, 1])
    assert module.last.item() == 2j


@pytest.mark.parametrize("delay", [0, [0, 1]])
def test_what_the_forward_writes_to_its_weights_reaches_the_live_ones(delay):
    module, rows, y = nn.Embedding(5, 2, max_norm=0.1), torch.tensor([0, 3]), torch.randn(2, 2)
    history = hl.History(module, 2)
    for _ in range(2):
        nn.init.normal_(module.weight)
        history.push()
    twin = copy.deepcopy(module)
    close(history.backward(mse, rows, y, delay=delay)[0], mse(twin, rows, y))
    close(module.weight, twin.weight)
