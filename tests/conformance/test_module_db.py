"""torch's own database of modules and sample inputs, as an outside reference."""

import copy
import random
from functools import partial

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

import hyperloss as hl
from tests.conformance.case import K, gradient
from tests.helpers import Lambda, copies_of, random_sets

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]
agree = partial(torch.testing.assert_close, rtol=1e-6, atol=1e-7, equal_nan=True)
# Its chunked form is an operator that vmap cannot run, so `backend="vmap"` refuses it.
SET_BY_SET = {"nn.LinearCrossEntropyLoss"}


def floats(value):
    return [t for t in tree_leaves(value) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def scaled(model, args, kwargs):
    """The input depends on the set, even if the layer has no parameters."""
    gain, first = model.gain.sigmoid(), args[0] if args else None
    if isinstance(first, torch.Tensor) and first.is_floating_point():
        args = tree_map(lambda value: value * gain if value is first else value, args)
    return [gain * output for output in floats(model.layer(*args, **kwargs))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("info", "training"),
    [
        pytest.param(info, training, id=f"{info.name}-{training}")
        for info in module_db
        for training in ([True, False] if info.train_and_eval_differ else [True])
    ],
)
def test_samples(info, training):
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": False}
    samples = [
        s for s in info.module_inputs_func(info, training=training, **options) if s.forward_input
    ]
    assert samples
    for sample in random.Random(0).sample(samples, min(len(samples), 16)):
        made, given = sample.constructor_input, sample.forward_input
        layer = info.module_cls(*made.args, **made.kwargs)
        module = Lambda(scaled, layer=layer, gain=torch.nn.Parameter(torch.zeros(())))
        inputs = tuple(given.args), given.kwargs
        module.train(training)(*copy.deepcopy(inputs))  # A lazy layer takes its shape.
        sets = random_sets(module, K, spread=0.1)
        copies = copies_of(module, sets)
        outputs = [twin(*copy.deepcopy(inputs)) for twin in copies]
        expected = [torch.stack(column) for column in zip(*outputs, strict=True)]
        rows = [
            gradient(sum(t.sin().sum() for t in output), dict(twin.named_parameters()))
            for twin, output in zip(copies, outputs, strict=True)
        ]
        for backend in ("auto",) if info.name in SET_BY_SET else ("auto", "vmap"):
            found = hl.Target(module, backend=backend)(sets, *inputs)
            agree(found, expected)
            gradients = gradient(sum(t.sin().sum() for t in found), sets)
            agree(gradients, {n: torch.stack([row[n] for row in rows]) for n in sets})
