import copy
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import hyperloss as hl
from tests.helpers import Lambda, close, copies_of, mlp, mse, needs_script, random_sets, snapshot


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("calls_before", [0, 1, 2])
@pytest.mark.cpu_only  # A default device is a function mode too.
def test_a_failure_leaves_the_module_and_torch_as_they_were(target_of, error, calls_before):
    calls = []

    def forward(model, x):
        model.scratch = model.net(x)
        calls.append(1)
        if len(calls) > calls_before:
            raise error("stop")
        return model.scratch

    module = Lambda(forward, net=mlp(nn.BatchNorm1d(4)))
    before, target = snapshot(module), target_of(module)
    with pytest.raises(error, match="stop"):
        for _ in range(3):
            target(random_sets(module), torch.randn(4, 3))
    assert snapshot(module) == before
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_saving_and_copying_still_work(target_of):
    module = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.LSTM(3, 2))
    target_of(module)(random_sets(module), torch.randn(4, 3))
    torch.save(copy.deepcopy(module), io.BytesIO())
    pruned = prune.random_unstructured(nn.Linear(3, 3), "weight", 0.5)
    before = pruned.weight
    target_of(pruned)(random_sets(pruned), torch.randn(4, 3))
    assert pruned.weight is before


def test_the_callers_sets_are_not_written(target_of):
    module = nn.Embedding(4, 3, max_norm=0.1)
    flat = torch.ones(3, 12)
    assert target_of(module)(flat, torch.arange(4)).norm(dim=-1).max() <= 0.1
    assert (flat == 1).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.data.mul_(2),
        lambda p: setattr(p, "data", p.data * 2),
        lambda p: p.detach()[:].mul_(2),
        lambda p: torch.mul(p.detach(), 2, out=p.detach()),
        lambda p: p.detach().numpy().__imul__(2),
        lambda p: torch._foreach_mul_([p.detach()], 2),
        lambda p: nn.init.constant_(p, 2.0),
    ],
)
@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_writes_to_a_shared_parameter_stay_with_each_set(write):
    def forward(model):
        write(model.shared)
        return model.own * model.shared

    module = Lambda(forward, own=nn.Parameter(torch.ones(2)), shared=nn.Parameter(torch.ones(2)))
    close(hl.Target(module, "own")(torch.ones(3, 2)), torch.full((3, 2), 2.0))
    assert (module.shared == 1).all()


def test_threads_share_a_target_and_a_module(target_of):
    module, x, y = mlp(nn.BatchNorm1d(4), nn.GRUCell(4, 4)), torch.randn(5, 3), torch.randn(5, 2)
    target, before, start = target_of(module), snapshot(module), threading.Barrier(4)

    def work(sets):
        start.wait()
        for _ in range(10):
            losses = target.loss(sets, mse, x, y)
            torch.autograd.grad(losses.sum(), sets["0.weight"])
        return losses

    everyone = [random_sets(module) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for sets, losses in zip(everyone, pool.map(work, everyone), strict=True):
            close(losses, torch.stack([mse(c, x, y) for c in copies_of(module, sets)]))
    assert snapshot(module) == before


def test_hooks_fire_and_new_ones_stay_in_the_call(target_of):
    module, count = mlp(), 0

    def counting(layer, args, output):
        nonlocal count
        count += 1
        return output + module[2].bias.sum() * 0

    def features(model, x):
        seen = []
        model[1].register_forward_hook(lambda layer, args, output: seen.append(output))
        model(x)
        return seen[0]

    module[0].register_forward_hook(counting)
    sets, x = random_sets(module), torch.randn(4, 3)
    found = target_of(module).map(sets, features, x)
    close(found, (x @ sets["0.weight"].mT + sets["0.bias"][:, None]).tanh())
    assert count > 0
    assert not module[1]._forward_hooks


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_backward_hooks_see_each_sets_gradient():
    module, seen = mlp(), []
    module[2].register_full_backward_hook(lambda layer, inputs, outputs: seen.append(outputs[0]))
    with pytest.warns(hl.BatchingWarning):
        losses = hl.Target(module).loss(random_sets(module), lambda m: m(torch.ones(3)).sum())
    losses.backward(torch.tensor([1.0, 2.0, 3.0]))
    assert sorted(float(gradient[0]) for gradient in seen) == [1, 2, 3]


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compile_in_place(module):
    module.compile()
    return module


def compile_child(module):
    module[0] = torch.compile(module[0])
    return module


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        compile_in_place,
        compile_child,
        nn.DataParallel,
        nn.parallel.DistributedDataParallel,
    ],
)
def test_wrappers_take_the_plain_names(wrap, process_group):
    module, x = mlp(), torch.randn(4, 3)
    sets = random_sets(module)
    expected = torch.stack([c(x) for c in copies_of(module, sets)])
    wrapped = wrap(module)
    target = hl.Target(wrapped, backend="vmap")
    assert list(target.layout.shapes) == list(sets) == list(hl.stack([wrapped]))
    close(target(sets, x), expected)
    assert target([wrapped.state_dict()], x).shape == (1, 4, 2)


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_target_inside_a_compiled_function():
    module, x, y = mlp(), torch.randn(4, 3), torch.randn(4, 2)
    target, sets = hl.Target(module), random_sets(module)
    step = torch.compile(lambda sets: target.loss(sets, mse, x, y) * 2, backend="eager")
    close(step(sets), 2 * torch.stack([mse(c, x, y) for c in copies_of(module, sets)]))


def test_a_compiled_function_inside_the_model(target_of):
    squash = torch.compile(lambda h: h.tanh() * 2, backend="aot_eager")
    module, x = Lambda(lambda m, x: squash(m.net(x)), net=mlp()), torch.randn(4, 3)
    sets = random_sets(module)
    expected = torch.stack([c.net(x).tanh() * 2 for c in copies_of(module, sets)])
    close(target_of(module)(sets, x), expected)


def test_lazy_modules_get_a_clear_message():
    module = nn.LazyLinear(2)
    with pytest.raises(ValueError, match=r"'weight'.*lazy.*Call the module once"):
        hl.Target(module)
    module(torch.ones(3))
    assert hl.Target(module).layout.size == 8


REACHED_GLOBALLY = nn.Linear(3, 2)


def test_a_reference_that_cannot_be_rebound_is_refused(target_of):
    module = Lambda(lambda m, x: REACHED_GLOBALLY(x.float()), fc=REACHED_GLOBALLY.float())
    with pytest.raises(RuntimeError, match=r"own 'fc\.weight' instead of the set's"):
        target_of(module)(torch.ones(3, 8).float(), torch.ones(3))


def test_an_unregistered_module_is_not_changed(target_of):
    norm = nn.BatchNorm1d(2)
    module = Lambda(lambda m, x: m.hidden[0](m.net(x)), net=mlp(), hidden=[norm])
    target_of(module)(random_sets(module), torch.randn(4, 3)).square().sum().backward()
    assert norm.num_batches_tracked == 0
    assert norm.weight.grad.all()


def test_cached_parametrizations_are_refused_outside_and_work_inside(target_of):
    module, x = parametrizations.weight_norm(nn.Linear(3, 2)), torch.ones(3)
    target, sets = target_of(module), random_sets(module)
    with parametrize.cached(), pytest.raises(RuntimeError, match="cached"):
        target(sets, x)
    close(target.map(sets, parametrize.cached()(lambda model: model(x))), target(sets, x))


@pytest.mark.parametrize(
    "derive",
    [lambda m: prune.identity(m, "weight"), nn.utils.weight_norm, nn.utils.spectral_norm],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_derived_weight_is_the_sets_before_its_layer_runs(target_of, derive):
    module = derive(nn.Linear(3, 3, bias=False)).eval()
    target, sets = target_of(module), random_sets(module)
    close(target.map(sets, lambda model: model.weight.T), target(sets, torch.eye(3)))


def test_layers_that_share_a_container_still_share_it(target_of):
    notes = {}
    writer = Lambda(lambda m, x: m.notes.update(h=m.fc(x)), fc=nn.Linear(3, 2), notes=notes)
    module = nn.Sequential(writer, Lambda(lambda m, _: m.notes["h"], notes=notes))
    sets, x = random_sets(module), torch.ones(3)
    close(target_of(module)(sets, x), sets["0.fc.weight"] @ x + sets["0.fc.bias"])
    assert not notes


@pytest.mark.parametrize("use", [torch.sin, lambda t: torch.stack([t, t]), torch.Tensor.tolist])
@pytest.mark.parametrize("backend", ["auto", "vmap"])
def test_a_tensor_that_escapes_gets_our_message(use, backend):
    module, x, kept = mlp(), torch.randn(5, 3), []
    target, sets = hl.Target(module, backend=backend), random_sets(module)
    target(sets, x)
    module[0].register_forward_hook(lambda layer, args, output: kept.extend([output, layer.bias]))
    target(sets, x).sum().backward()
    for tensor in kept[-2:]:
        assert "Target.map" in repr(tensor)
        with pytest.raises(RuntimeError, match="kept from inside a Target's call"):
            use(tensor)


def double_in_place(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return weight.detach().mul_(2.0).sum() + x.mul_(2.0).sum()


def as_an_operator(fn):
    def write(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return fn(weight, x)

    operator = torch.library.custom_op("safety::double", write, mutates_args=("weight", "x"))
    return lambda weight, x: operator(weight.detach(), x)


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("select", ["own", "*"])
@pytest.mark.parametrize(
    "hide", [pytest.param(lambda fn: torch.jit.script(fn), marks=needs_script), as_an_operator]
)
def test_writes_that_bypass_python_stay_with_each_set(hide, select):
    write, x = hide(double_in_place), torch.ones(2)
    parameters = {name: nn.Parameter(torch.ones(2)) for name in ("own", "other")}
    module = Lambda(lambda m, x: m.own * write(m.other, x), **parameters)
    target = hl.Target(module, select)
    sets = torch.ones(3, target.layout.size)
    for _ in range(2):
        close(target(sets, x), torch.full((3, 2), 8.0))
    assert (module.other == 1).all() and (x == 1).all() and (sets == 1).all()


def test_a_gradient_that_ddp_would_not_average_is_refused(process_group, monkeypatch):
    wrapped, x = nn.parallel.DistributedDataParallel(mlp()), torch.randn(4, 3)
    monkeypatch.setattr(wrapped, "process_group", SimpleNamespace(size=lambda: 2))
    whole, head = hl.Target(wrapped), hl.Target(wrapped, "2")
    for target, sets in ((whole, hl.repeat(wrapped, 2)), (head, hl.stack([wrapped], "2"))):
        with pytest.raises(RuntimeError, match=r"'0\.weight' a gradient that the Distributed"):
            target(sets, x)
        with torch.no_grad():
            close(target(sets, x)[0], wrapped.module(x))
    assert whole(hl.stack([wrapped]), x).requires_grad
