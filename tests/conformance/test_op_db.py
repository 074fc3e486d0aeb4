"""torch's own database of operators and sample inputs, against each operator run set by set.

Integers must be exact. A float32 result must be about as close to the float64 one as torch's is,
also when the inputs are very large, very small or far from zero.
"""

import random
from fnmatch import fnmatch
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import hyperloss as hl
from tests.helpers import executor_of, needs_native

pytestmark = [pytest.mark.slow, *needs_native, pytest.mark.filterwarnings("ignore")]

# How many samples of each operator to take, at most.
SAMPLES = {
    torch.float64: 12,
    torch.float32: 3,
    torch.int64: 2,
    torch.int32: 1,
    torch.uint8: 1,
    torch.bool: 1,
}


def scalings(*factors):
    return {f"times {factor:g}": partial(torch.mul, other=factor) for factor in factors}


# Each sample also runs with each of these applied to its inputs.
CHANGES = {
    torch.float32: scalings(1e-25, 1e-13, 20, 1e15, 1e25) | {"plus 10000": lambda x: x + 1e4},
    torch.int64: scalings(1021, 900_001, 2**55 + 1),
    torch.int32: scalings(900_001, 2**27 + 1),
}

# The exceptions: each reason, with patterns for the operators that it applies to.
LEFT_OUT = {
    "its result is uninitialised memory": "empty* new_empty*",
    "it draws random numbers, and a set's draws are not a copy's": """
        rand* normal* bernoulli multinomial uniform cauchy exponential geometric log_normal
        *dropout* *.rrelu *.fractional_max_pool?d *_lowrank *.multi_head_attention_forward
    """,
    "its inputs are sparse, and cannot be stacked": "sparse.*",
}
ONLY_AS_GIVEN = {
    "an input sets the amount of work": """
        special.*polynomial* bincount repeat_interleave *.one_hot linspace* logspace* *igamma*
    """,
}
# Each reason, with patterns for the disagreements that it explains.
EXPLAINED = {
    "torch's backward loses its digits on large inputs, unless they have no axes": [
        "logcumsumexp float32 times 1e+*: result 1 *",
        "logcumsumexp float32 plus 10000 *: result 1 *",
    ],
    "the gradient is beyond float32, and another part of it overflows first under vmap": [
        "*.binary_cross_entropy_with_logits float32 times 1e+[12]5 vmap: result 1 *"
    ],
    "the result is the difference of two distances that are equal but for rounding": [
        "*.triplet_margin*_loss float32 times 1e-25 *: result 1 of size 0.0e+00 *",
        "*.triplet_margin_loss int64 times 900001 auto: result 0 *",
    ],
    "torch's backward has 1/6 in float32": ["*.hardsigmoid float64 *: result 1 * off by ?.?e-09*"],
    "torch does not broadcast an empty batch of matrices against tolerances": [
        "linalg.pinv *: shapes or dtypes differ"
    ],
}
# For these, the default backend must be the native executor for some sample.
NATIVE = """
    add sum matmul addmm amax argmax where gather scatter_add var std logsumexp softmax
    linalg.vector_norm nn.functional.layer_norm nn.functional.group_norm nn.functional.normalize
""".split()  # noqa: SIM905


def is_listed(info, table):
    return any(fnmatch(info.full_name, name) for names in table.values() for name in names.split())


def is_explained(line):
    return any(fnmatch(line, pattern) for patterns in EXPLAINED.values() for pattern in patterns)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


class Sample:
    """One call of an operator, as a function of its tensors of the dtype under test.

    By its `number`, the sets differ in all of those tensors, in the first or in the last.
    """

    def __init__(self, op, sample, dtype, number):
        kwargs = {name: 0.0 if name == "dropout_p" else v for name, v in sample.kwargs.items()}
        self.op = op
        self.leaves, self.spec = tree_flatten(([sample.input, *sample.args], kwargs))
        self.places = [i for i, x in enumerate(self.leaves) if getattr(x, "dtype", None) is dtype]
        varying = [self.places, self.places[:1], self.places[-1:]][number % 3]
        self.per_set = [i in varying for i in self.places]
        self.tracked = [self.leaves[i].requires_grad for i in self.places]
        self.inputs = [
            two_sets(self.leaves[i].detach(), i) if i in varying else self.leaves[i].detach()
            for i in self.places
        ]

    def __call__(self, *tensors, wide=False):
        leaves = [widened(x) if wide else x for x in self.leaves]
        leaves = [x.detach().clone() if torch.is_tensor(x) else x for x in leaves]
        for i, tensor in zip(self.places, tensors, strict=True):
            leaves[i] = tensor.clone()
        args, kwargs = tree_unflatten(leaves, self.spec)
        return [real(x) for x in tree_leaves(self.op(*args, **kwargs)) if torch.is_tensor(x)]

    def set_by_set(self, *inputs, wide=False):
        pairs = list(zip(inputs, self.per_set, strict=True))
        rows = [self(*(x[k] if own else x for x, own in pairs), wide=wide) for k in range(2)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    def results(self, run, inputs):
        """The outputs and the gradients, or else the error."""
        inputs = [x.clone().requires_grad_(t) for x, t in zip(inputs, self.tracked, strict=True)]
        sources = [x for x in inputs if x.requires_grad]
        gradients = [torch.zeros_like(x) for x in sources]
        try:
            with torch.set_grad_enabled(bool(sources)):
                outputs = run(*inputs)
            if weighted := [(y * phases(y)).sum() for y in outputs if y.requires_grad]:
                gradients = torch.autograd.grad(weighted, sources, materialize_grads=True)
        except Exception as error:
            return error
        return [y.detach().to_dense() for y in (*outputs, *gradients)]


class Through:
    """A sample in a Target. The module's weight gives a graph of integers its float dtype."""

    def __init__(self, sample, backend, dtype):
        floats = torch.float64 if dtype in (torch.float64, torch.int32) else torch.float32
        self.sample, self.sets = sample, torch.ones(2, 2, dtype=floats)
        self.target = hl.Target(nn.Linear(1, 1, dtype=floats), backend=backend)

    def arguments(self, inputs):
        pairs = zip(inputs, self.sample.per_set, strict=True)
        return self.sets, self.forward, *(hl.PerSet(x) if own else x for x, own in pairs)

    def forward(self, model, *tensors):
        return self.sample(*tensors), -model.weight

    def __call__(self, *inputs):
        try:
            return self.target.map(*self.arguments(inputs))[0]
        except hl.BatchingError:  # "vmap" raises it where the general path goes set by set.
            return hl.Target(self.target.module, backend="loop").map(*self.arguments(inputs))[0]

    def is_native(self):
        return executor_of(self.target, *self.arguments(self.sample.inputs)) == "native"


def two_sets(x, place):
    """The second differs, but stays in the operator's domain. Later integers may be indices."""
    if x.is_floating_point():
        return torch.stack([x, x * 0.75])
    return torch.stack([x, x if place else ~x if x.dtype == torch.bool else x // 2])


def real(x):
    x = x if x.layout == torch.strided else x.to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def widened(value):
    if torch.is_tensor(value):
        return value.double() if value.dtype == torch.float32 else value
    return torch.float64 if value is torch.float32 else value


def phases(like):
    return torch.arange(1.0, like.numel() + 1).cos().view(like.shape)


def largest(values):
    return values.max().item() if values.numel() else 0.0


def equal(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def errors(x, truth):
    distance = (x.double() - truth).abs().nan_to_num(torch.inf, torch.inf)
    return distance.masked_fill(equal(x, truth.to(x.dtype)), 0)


def disagreement(found, expected, exact):
    """What is wrong with our results, given torch's in the same dtype and in float64."""
    if isinstance(expected, Exception):
        return None if isinstance(found, Exception) else f"only torch raises {expected!r}"
    if isinstance(found, Exception):
        return f"raises {found!r}"
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return "shapes or dtypes differ"
    for i, (ours, theirs, truth) in enumerate(zip(found, expected, exact, strict=True)):
        differs = ~equal(ours, theirs)
        if not ours.is_floating_point():
            if (differs & (ours != truth)).any():
                return f"result {i} differs"
            continue
        size, error = largest(truth.abs().nan_to_num(0, 0)), largest(errors(ours, truth)[differs])
        # Where both give the same infinity or NaN, that excuses no other element.
        own = largest(errors(theirs, truth)[differs | theirs.isfinite()])
        limits = torch.finfo(ours.dtype)
        # In float64, the inputs are of size 1 to 10, and what cancels leaves rounding of that size.
        floor = 1e-12 if ours.dtype == torch.float64 else 100 * limits.tiny
        allowed = 20 * own + limits.eps**0.6 * size + floor
        if error > allowed and own <= size / 2:  # Beyond that, torch has no right digit.
            return f"result {i} of size {size:.1e} is off by {error:.1e}, and torch's by {own:.1e}"
    return None


@pytest.mark.parametrize(
    ("info", "dtype"),
    [
        pytest.param(info, dtype, id=f"{info.full_name}-{name_of(dtype)}")
        for info in op_db
        for dtype in SAMPLES
        if info.supports_dtype(dtype, "cpu") and not is_listed(info, LEFT_OUT)
    ],
)
def test_samples(info, dtype):
    torch.set_default_dtype(torch.float32)
    tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(enumerate(info.sample_inputs("cpu", dtype, tracked, set_seed=False)))
    chosen = random.Random(str(dtype)).sample(samples, min(len(samples), SAMPLES[dtype]))
    changes = {} if is_listed(info, ONLY_AS_GIVEN) else CHANGES.get(dtype, {})
    problems, defaults = [], []
    for number, (index, given) in enumerate(chosen):
        sample = Sample(info.op, given, dtype, number)
        ways = {backend: Through(sample, backend, dtype) for backend in ("auto", "vmap")}
        defaults.append(ways["auto"])
        for name, change in ({"as given": torch.clone} | changes).items():
            # Every other sample changes only its first input.
            inputs = [x if i and number % 2 else change(x) for i, x in enumerate(sample.inputs)]
            exact = expected = sample.results(sample.set_by_set, inputs)
            if dtype == torch.float32:
                wide = sample.results(partial(sample.set_by_set, wide=True), map(widened, inputs))
                exact = expected if isinstance(wide, Exception) else wide
            for backend, way in ways.items():
                problem = disagreement(sample.results(way, inputs), expected, exact)
                line = f"{info.full_name} {name_of(dtype)} {name} {backend}: {problem}"
                if problem and not is_explained(line):
                    problems.append(f"{line}, in sample {index}")
    assert not problems, "\n".join(problems)
    if info.full_name in NATIVE and dtype == torch.float64:
        assert any(way.is_native() for way in defaults)
