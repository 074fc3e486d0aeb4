"""A module that holds a head and a Target behaves as any other."""

import copy
import gc
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

import hyperloss as hl
from benchmarks import soak
from hyperloss._core.recent import Recent
from hyperloss._engine import planner, signature
from hyperloss._engine.sandbox import module_copy
from tests.helpers import close, mlp, mse

HEADS = ["Dense", "Chunked", "LowRank", "Gaussian"]


class Hypernetwork(nn.Module):
    """A set for each task. The target's last layer is shared, and is trained beside the head."""

    def __init__(self, head="Dense", *middle, **options):
        super().__init__()
        self.target = hl.Target(mlp(*middle), "0", **options)
        self.target.module[0].requires_grad_(head != "LowRank")
        self.body, self.head = nn.Linear(2, 5), getattr(hl.heads, head)(self.target, 5)

    def forward(self, z, x, y):
        sets = self.head(self.body(z))
        if isinstance(self.head, hl.heads.Gaussian):
            sets = (sets.mean + sets.stddev).to(x.dtype)
        return self.target.loss(sets, mse, hl.PerSet(x), hl.PerSet(y)).mean()


def tasks(count=6):
    return torch.randn(count, 2), torch.randn(count, 7, 3), torch.randn(count, 7, 2)


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
    return model


def test_it_lists_the_shared_parameters_but_saves_them_all():
    model = Hypernetwork("Dense", nn.BatchNorm1d(4))
    listed = [
        n.removeprefix("target.module.") for n, _ in model.named_parameters() if "target" in n
    ]
    assert listed == ["1.weight", "1.bias", "3.weight", "3.bias"]
    assert list(hl.Layout(model).shapes) == [name for name, _ in model.named_parameters()]
    assert {"target.module.0.weight", "target.module.1.running_var"} < model.state_dict().keys()
    model(*tasks()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_layer_that_is_selected_in_part_keeps_the_rest():
    target = hl.Target(nn.BatchNorm1d(3), "weight")
    assert [name for name, _ in target.named_parameters()] == ["module.bias"]
    assert len(list(target.buffers())) == 3


@pytest.mark.parametrize("order", [list, reversed])
def test_a_module_that_is_also_held_directly_is_listed_whole(order):
    module = mlp()
    parent = nn.ModuleList(order([hl.Target(module), module]))
    assert list(map(id, parent.parameters())) == list(map(id, module.parameters()))


def test_a_low_rank_head_does_not_own_its_target():
    assert not [key for key in Hypernetwork("LowRank").head.state_dict() if "target" in key]


def test_a_target_is_not_taken_for_its_module():
    with pytest.raises(TypeError, match=r"Pass `target\.module`"):
        hl.pruning.find_mask(hl.Target(mlp()), None, None, 0.5, "magnitude")


def test_modes_follow_the_parent():
    model, batch = Hypernetwork("Dense", nn.Dropout(0.5)), tasks()
    assert model.eval()(*batch) == model(*batch) != model.train()(*batch)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("start", [torch.float64, torch.bfloat16])
def test_to(head, start):
    torch.set_default_dtype(start)
    model, batch = Hypernetwork(head), tasks()
    expected = model(*batch)
    found = model.to(torch.float32)(*(part.float() for part in batch))
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, expected.float(), rtol=0.05, atol=0)
    assert model.to("meta").target.module[0].weight.is_meta


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_alike_and_apart(head, clone):
    model, batches = train(Hypernetwork(head), [tasks()]), [tasks(), tasks()]
    twin, before = clone(model), copy.deepcopy(model.state_dict())
    train(twin, batches)
    close(model.state_dict(), before)
    close(train(model, batches).state_dict(), twin.state_dict())


@pytest.mark.cpu_only
def test_in_a_spawned_worker():
    models, batch = [train(Hypernetwork(head), [tasks()]) for head in HEADS], tasks()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for model in models:
            assert pool.submit(loss_of, model, batch).result(120) == loss_of(model, batch)


def loss_of(model, batch):
    return model(*batch).item()


@pytest.mark.parametrize("head", HEADS)
def test_a_resumed_run_continues_identically(head):
    def start(seed):
        torch.manual_seed(seed)
        model = Hypernetwork(head, nn.Dropout(0.3))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    batches, (model, optimizer), file = [tasks() for _ in range(4)], start(0), io.BytesIO()
    train(model, batches[:2], optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    state = torch.get_rng_state()
    train(model, batches[2:], optimizer)

    resumed, optimizer = start(1)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    torch.set_rng_state(state)
    close(train(resumed, batches[2:], optimizer).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("head", HEADS)
def test_bfloat16_autocast(head):
    torch.set_default_dtype(torch.float32)
    model, batch, found = Hypernetwork(head), tasks(), []
    for enabled in (False, True):
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled):
            loss = model(*batch)
        wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
        found.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, wanted)]))
    assert 0 < (found[0] - found[1]).norm() < 0.05 * found[0].norm()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "MLP" else pytest.mark.slow) for n in soak.TARGETS]
)
def test_nothing_piles_up_as_batch_sizes_change(name, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(planner, "Recent", lambda: Recent(4))
    monkeypatch.setattr(module_copy, "_MOST_IDLE", 1)  # They are dropped all at once.
    step, counts = soak.trainer(name, str(torch.get_default_device())), []
    for sizes in (range(40, 170), range(170, 240)):  # The first is enough to fill every cache.
        for size in (*sizes, *range(8, 12)):  # What is kept for a call depends on its size.
            step(size)
        signature._rough_shape.cache_clear()  # It would take a thousand sizes to fill.
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < len(sizes)


def test_a_module_that_holds_a_target_can_be_a_target():
    models, batch = [Hypernetwork() for _ in range(3)], tasks()
    sets = hl.stack(models)
    losses = hl.Target(models[0])(sets, *batch)
    close(losses, torch.stack([model(*batch) for model in models]))
    losses.sum().backward()
    models[2](*batch).backward()
    for name, parameter in models[2].named_parameters():
        close(sets[name].grad[2], parameter.grad)


def test_inside_a_compiled_parent():
    model, batch = Hypernetwork(), tasks()
    close(torch.compile(model, backend="eager")(*batch), model(*batch))


def test_a_subclass_has_its_own_forward():
    class Mean(hl.Target):
        def forward(self, sets, x):
            return super().forward(sets, x).mean(0)

    assert Mean(nn.Linear(1, 1))(torch.ones(3, 2), x=torch.ones(1)).tolist() == [2]


def test_a_parent_lists_the_real_layers():
    module = mlp()
    parent = nn.ModuleDict({"target": hl.Target(module), "module": module})
    assert list(parent.modules()) == [parent, parent["target"], module, *module]
    assert (
        parent.get_submodule("target.module.0") is dict(parent.named_modules())["target.module.0"]
    )


def test_hooks_on_the_target_run():
    target = hl.Target(nn.Linear(1, 1))
    target.register_forward_hook(lambda target, args, output: output.sum())
    assert target(torch.ones(3, 2), torch.ones(1)) == 6
