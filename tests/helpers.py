"""Independent references, and Targets that are made to run in a given way."""

import copy
import re
import shutil
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss._engine.planner import Planner

WAYS = ["auto", "vmap", "loop", "tiled", "recomputed"]
CAN_SCRIPT = hasattr(torch.jit, "script")

needs_script = pytest.mark.skipif(not CAN_SCRIPT, reason="this torch has no TorchScript")
needs_compiler = pytest.mark.skipif(
    not shutil.which("g++"), reason="the native executor needs a compiler"
)
needs_native = [pytest.mark.cpu_only, needs_compiler]
close = partial(torch.testing.assert_close, rtol=1e-8, atol=1e-10)
mse = hl.supervised(F.mse_loss)
# `torch.manual_seed` is slow: it formats the call stack for each accelerator that has not started.
seed = (
    torch.manual_seed if torch.accelerator.is_available() else torch.default_generator.manual_seed
)


def executor_of(target, sets, *args, **kwargs):
    """What `explain` says that a call runs on, such as "native", "vmap" or "set by set"."""
    return re.search(r"runs: +(set by set|[\w.]+)", target.explain(sets, *args, **kwargs))[1]


def python_calls(job):
    """The file of each Python function that `job()` calls, itself included."""
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        job()
    finally:
        sys.setprofile(None)
    return files


class General(Planner):
    """Neither the native executor nor the replay."""

    def __init__(self, backend="auto", limit=None):
        super().__init__(backend, limit)
        self.backends = tuple(name for name in self.backends if name == "compile")


class Only(Planner):
    """One backend and no other, so that a test of it cannot pass without it."""

    def __init__(self, backend, limit=None):
        super().__init__("auto" if backend == "native" else backend, limit)
        self.backends = (backend,)

    def attempt(self, call, work, reports=True):
        def insisting(attempt):
            planned = attempt.plan()
            assert not attempt.reasons, f"it declined: {attempt.reasons}"
            attempt.plan = lambda: planned
            try:
                return work(attempt)
            finally:
                del attempt.plan

        return super().attempt(call, insisting, reports)


class SmallTiles(General):
    """Two sets a tile, which the planner would choose only for a much larger model."""

    def __init__(self, recompute=False, backend="auto"):
        super().__init__(backend, None)
        self.recompute = recompute

    def make_tile_plan(self, call):
        plan = super().make_tile_plan(call)
        plan = replace(plan, tile=min(plan.tile, 2))
        if self.recompute:
            return replace(plan, per_tile=False, limit=plan.set_bytes + plan.shared_bytes)
        return plan


def general_target(module, select=None, **options):
    target = hl.Target(module, select, **options)
    target._planner = General(target._planner.backend, target._planner.limit)
    return target


def only(executor, module, select=None, **options):
    target = hl.Target(module, select, **options)
    target._planner = Only(executor, target._planner.limit)
    return target


native_target = partial(only, "native")


def make_target(way, module, select=None, **options):
    if way in ("auto", "vmap", "loop"):
        return hl.Target(module, select, backend=way, **options)
    target = hl.Target(module, select, **options)
    target._planner = SmallTiles(way == "recomputed", "compile" if way == "compile" else "auto")
    return target


class Lambda(nn.Module):
    """A module whose forward is `fn(self, *args)`, with the given attributes."""

    def __init__(self, fn, **attributes):
        super().__init__()
        self.fn = fn
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def regression_batches(count, size=6):
    return [(torch.randn(size, 3), torch.randn(size, 2)) for _ in range(count)]


def random_sets(module, count=3, select=None, spread=0.3):
    """Sets near the module's parameters, as leaves."""
    own = {n.replace("_orig_mod.", ""): p.detach() for n, p in module.named_parameters()}
    return {
        name: (
            own[name] + spread * torch.randn(count, *shape, dtype=own[name].dtype)
        ).requires_grad_()
        for name, shape in hl.Layout(module, select).shapes.items()
    }


def copies_of(module, sets):
    """One real copy of the module for each set."""
    made = []
    for k in range(len(next(iter(sets.values())))):
        twin = copy.deepcopy(module)
        tensors = dict(twin.named_parameters()) | dict(twin.named_buffers())
        with torch.no_grad():
            for name, value in sets.items():
                tensors[name].copy_(value[k])
        made.append(twin)
    return made


def gradients_of(copies, names):
    return {
        name: torch.stack([c.get_parameter(name).grad.to_dense() for c in copies]) for name in names
    }


def finite_difference(fn, point, direction, step=1e-6):
    """The derivative of `fn` at `point` along `direction`; both are dicts of tensors."""
    ahead, behind = (
        fn({name: value.detach() + sign * step * direction[name] for name, value in point.items()})
        for sign in (1, -1)
    )
    if isinstance(ahead, dict):
        return {name: (ahead[name] - behind[name]).detach() / (2 * step) for name in ahead}
    return (ahead - behind).detach() / (2 * step)


def dot(a, b):
    """For each set."""
    return sum((a[name] * b[name]).reshape(len(a[name]), -1).sum(1) for name in a)


def snapshot(module):
    """Equal before and after a call only if the module holds the same objects and values."""

    def shallow(value):
        if isinstance(value, dict):
            return {key: shallow(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [shallow(item) for item in value]
        if isinstance(value, torch.Tensor):
            return id(value), value.requires_grad, repr(value.tolist())
        return id(value)

    return [
        shallow(m.state_dict(keep_vars=True) if isinstance(m, torch.jit.ScriptModule) else vars(m))
        for m in module.modules()
    ]


def check_against_copies(target, fn, *args, make=None):
    """Values and gradients, in two calls. `make` builds copies that `deepcopy` would get wrong."""
    sets = random_sets(target.module)
    copies = [make() for _ in range(3)] if make else copies_of(target.module, sets)
    with torch.no_grad():
        for k, twin in enumerate(copies):
            for name, rows in sets.items():
                twin.get_parameter(name).copy_(rows[k])
    expected = torch.stack([fn(twin, *args) for twin in copies])
    trained = [name for name in sets if copies[0].get_parameter(name).requires_grad]
    expected.sin().sum().backward()
    for _ in range(2):
        found = target.map(sets, fn, *args)
        close(found, expected)
        gradients = torch.autograd.grad(found.sin().sum(), [sets[name] for name in trained])
        close(dict(zip(trained, gradients, strict=True)), gradients_of(copies, trained))


def call(model, *args):
    return model(*args)
