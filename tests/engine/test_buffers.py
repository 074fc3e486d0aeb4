import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, close, copies_of, mlp, mse, needs_script, regression_batches


@pytest.mark.parametrize("listed", [False, True])
def test_given_buffers_are_updated_once_a_call(target_of, listed):
    modules = [mlp(nn.BatchNorm1d(4, momentum=None)) for _ in range(3)]
    modules[1](torch.randn(5, 3))  # The counters differ, so the sets average at different rates.
    stacked = hl.stack(modules)
    copies = copies_of(modules[0], stacked)
    rows = [{name: value[k].clone() for name, value in stacked.items()} for k in range(3)]
    target = target_of(modules[0])
    for x, y in regression_batches(2):
        target.explain(rows if listed else stacked, mse, x, y)
        losses = target.loss(rows if listed else stacked, mse, x, y)
        torch.autograd.grad(losses.sum(), stacked["0.weight"], create_graph=True)
        for twin in copies:
            twin(x)
    for k, twin in enumerate(copies):
        for name, buffer in twin.named_buffers():
            close(rows[k][name] if listed else stacked[name][k], buffer)


def test_buffers_are_left_alone_if_any_set_fails():
    def forward(model, x):
        h = model.net(x)
        if model.net[0].bias[0] > 100:
            raise KeyError("the last set")
        return h

    module = Lambda(forward, net=mlp(nn.BatchNorm1d(4)))
    sets = {name: value.detach() for name, value in hl.stack([module] * 4).items()}
    sets["net.0.bias"][-1] = 101
    before = {name: value.clone() for name, value in sets.items()}
    with pytest.raises(KeyError, match="the last set"):
        hl.Target(module)(sets, torch.randn(5, 3))
    close(sets, before)


def test_expanded_buffers_are_refused_only_if_written():
    module, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    sets = {name: value.expand(2, *value.shape) for name, value in module.state_dict().items()}
    with pytest.raises(ValueError, match=r"'running_mean'.*share its memory"):
        hl.Target(module)(sets, x)
    assert module.num_batches_tracked == 0
    close(hl.Target(module.eval())(sets, x)[1], module(x))


def test_a_write_that_the_plan_did_not_see(target_of):
    def forward(model, x):
        if model.phase == "late":
            model.total[0] += x.sum()
        return model.fc(x) * model.total

    module = Lambda(forward, fc=nn.Linear(3, 1), phase="early")
    module.register_buffer("total", torch.ones(1))
    target, flat, x = target_of(module), torch.randn(3, 4), torch.ones(3)
    early = target(flat, x)
    module.phase = "late"
    close(target(flat, x), 4 * early)
    assert module.total == 1


@needs_script
def test_scripted_batch_norm_updates_only_the_sets():
    module, x = torch.jit.script(mlp(nn.BatchNorm1d(4))), torch.randn(5, 3)
    sets = hl.stack([module, module])
    hl.Target(module, backend="loop")(sets, x)
    assert not module.state_dict()["1.running_mean"].any()
    module(x)
    close(sets["1.running_mean"][1], module.state_dict()["1.running_mean"])


def test_an_inner_call_that_writes_to_the_outer_models_buffer():
    inner = hl.Target(nn.Linear(1, 1), backend="loop")

    def forward(model):
        return inner.map(model.sets, lambda layer: layer.bias + model.total.zero_())

    module = Lambda(forward, sets=nn.Parameter(torch.ones(2, 2)), total=torch.ones(1))
    close(hl.Target(module, backend="loop")(torch.full((3, 4), 5.0)), torch.full((3, 2, 1), 5.0))
    assert module.total == 1


def test_a_counter_that_differs_between_sets_is_not_left_unwritten():
    def forward(model, x):
        model.active.add_((model.fc(x) > 0).sum())
        return model.fc(x)

    modules, x = [Lambda(forward, fc=nn.Linear(3, 4)) for _ in range(3)], torch.randn(6, 3)
    for module in modules:
        module.register_buffer("active", torch.tensor(0))
    sets = hl.stack(modules)
    hl.Target(modules[0])(sets, x)
    assert sets["active"].tolist() == [int((module.fc(x) > 0).sum()) for module in modules]
