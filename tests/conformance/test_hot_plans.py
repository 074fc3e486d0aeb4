"""Each case, with each of its settings changed in turn after its plan is hot."""

import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import hyperloss as hl
from tests.conformance import executors
from tests.conformance.case import Trial
from tests.conformance.catalogue import CASES
from tests.helpers import needs_native, python_calls, seed

pytestmark = needs_native

NATIVE = [case for case in CASES if executors.by_default(case) == "native"]


def other_value(value):
    if type(value) is bool:
        return not value
    if type(value) in (int, float):
        return value + 1 if type(value) is int else 0.5 * value + 0.1
    return {"mean": "sum", "none": "tanh", "zeros": "replicate"}.get(value)


@contextmanager
def attribute_set(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


@contextmanager
def values_scaled(tensor):
    tensor.data *= 2
    yield
    tensor.data /= 2


def doubled(output):
    return 2 * output if isinstance(output, torch.Tensor) else output


def changes(trial):
    """Context managers. Of a large module, only the first few layers are changed."""
    for layer in list(trial.module.modules())[:4]:
        for name, value in list(vars(layer).items()):
            if type(value) in (bool, int, float, str) and (new := other_value(value)) is not None:
                yield partial(attribute_set, layer, name, new)
        forward = type(layer).forward
        patched = lambda *args, forward=forward, **kwargs: doubled(forward(*args, **kwargs))  # noqa: E731
        yield partial(attribute_set, type(layer), "forward", patched)
        yield partial(layer.register_forward_hook, lambda layer, args, output: doubled(output))
    arguments = [arg.value if isinstance(arg, hl.PerSet) else arg for arg in trial.args]
    for tensor in (*trial.module.buffers(), *arguments):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            yield partial(values_scaled, tensor)


def outcome(target, trial):
    """The outputs, or None if the change has broken the module."""
    seed(1)
    try:
        with torch.no_grad():
            return target.map(trial.sets, trial.case.call, *trial.args)
    except Exception:
        return None


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.slow] * bool(i % 16)) for i, c in enumerate(NATIVE)],
    ids=str,
)
def test_nothing_is_stale(case):
    trial = Trial(case)
    loop = hl.Target(trial.module, backend="loop")
    with warnings.catch_warnings(action="ignore"):
        for change in changes(trial):
            target = hl.Target(trial.module)
            with torch.no_grad():
                text = target.explain(trial.sets, case.call, *trial.args)
            if case.family.startswith("Hugging") or str(case) in executors.NOT_GUARDED:
                assert "checks:   your code runs against its record" in text
                return
            assert all(outcome(target, trial) is not None for _ in range(3))
            calls = python_calls(partial(outcome, target, trial))
            assert not any(file.endswith("planner.py") for file in calls), text
            with change():
                found, expected = outcome(target, trial), outcome(loop, trial)
            assert (found is None) == (expected is None), change
            torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
