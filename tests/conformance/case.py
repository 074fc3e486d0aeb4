"""A conformance case, and what separate copies of its module say that it should give."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hyperloss as hl
from tests.helpers import dot, finite_difference, seed

K = 3


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    make: Callable  # () -> module
    inputs: Callable  # () -> args, of which some may be PerSet
    train: bool = True
    # `call(model, *args)` gives a tensor, or a tuple of tensors.
    call: Callable = lambda model, *args: model(*args)
    batches: bool = True  # Whether hyperloss runs it under vmap.
    transforms: bool = True  # Whether it can run under the user's own torch.func transforms.
    recomputes: bool = True  # Whether torch allows it to be recomputed.
    random: bool = False
    smooth: bool = True  # Whether its gradient is the derivative of its value.
    twice: bool = True  # Whether torch gives the right second derivative for a plain copy.
    second: bool = True  # If not, a second derivative raises torch's own error.
    linear: bool = True  # Whether its backward is linear in the incoming gradient.
    tolerance: float = 1e-8  # Looser where the model rounds to float32 inside.

    def __str__(self):
        return f"{self.name}{'' if self.train else '-eval'}"


def flat_tensors(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, tuple | list):
        return [tensor for part in output for tensor in flat_tensors(part)]
    return []


def total_of(outputs):
    """A number that depends on each element of each output in its own way."""
    total = 0
    for output in outputs:
        phases = torch.arange(output.numel(), dtype=output.dtype).view(output.shape)
        total = total + (output + phases).sin().sum()
    return total


class Trial:
    """A case with its module, inputs and sets, and a scalar loss that tests every output."""

    def __init__(self, case):
        self.case = case
        self.module = self.build()
        self.args = case.inputs()
        self.sets = {
            name: p.detach() + 0.1 * torch.randn(K, *p.shape)
            for name, p in self.module.named_parameters()
        }
        self.direction = {name: torch.randn_like(value) for name, value in self.sets.items()}

    def build(self):
        seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some layers are deprecated.
            return self.case.make().train(self.case.train)

    def outputs(self, model, *args):
        return flat_tensors(self.case.call(model, *args))

    def loss(self, model, *args):
        return total_of(self.outputs(model, *args))

    def leaves(self):
        return {name: value.clone().requires_grad_() for name, value in self.sets.items()}

    def buffers(self):
        return {n: b.expand(K, *b.shape).clone() for n, b in self.module.named_buffers()}

    def copies(self, sets):
        """K modules, each built anew, with their own arguments."""
        for k in range(K):
            module = self.build()
            with torch.no_grad():
                for name, parameter in module.named_parameters():
                    parameter.copy_(sets[name][k])
            yield module, [_own(arg, k) for arg in self.args]

    def losses_and_gradients_at(self, sets):
        """The gradients by name, and the losses under the key None."""
        rows = []
        for module, args in self.copies(sets):
            loss = self.loss(module, *args)
            loss.backward()
            rows.append({None: loss} | {n: _dense(p.grad, p) for n, p in module.named_parameters()})
        return _stack(rows)

    @cached_property
    def expected_values(self):
        """The outputs, and the buffers after them."""
        copies = list(self.copies(self.sets))
        outputs = [self.outputs(module, *args) for module, args in copies]
        stacked = [torch.stack(column).detach() for column in zip(*outputs, strict=True)]
        return stacked, _stack([dict(module.named_buffers()) for module, _ in copies])

    @cached_property
    def _at_the_sets(self):
        return self.losses_and_gradients_at(self.sets)

    @cached_property
    def _differences(self):
        return finite_difference(self.losses_and_gradients_at, self.sets, self.direction)

    @property
    def expected_losses(self):
        return self._at_the_sets[None]

    @property
    def expected_gradients(self):
        return {name: self._at_the_sets[name] for name in self.sets}

    @cached_property
    def expected_curvatures(self):
        """The Hessian times `direction`, from each valid oracle, with its tolerance."""
        found = []
        if self.case.smooth:
            found.append(({name: self._differences[name] for name in self.sets}, 1e-5))
        if self.case.twice:
            rows = []
            for k, (module, args) in enumerate(self.copies(self.sets)):
                parameters = dict(module.named_parameters())
                direction = {name: value[k] for name, value in self.direction.items()}
                with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
                    rows.append(curvature(self.loss(module, *args), parameters, direction))
            found.append((_stack(rows), self.case.tolerance))
        assert found, "A case needs at least one oracle for second derivatives."
        return found

    def check_gradients(self, gradients):
        agree(gradients, self.expected_gradients, self.case.tolerance)
        if self.case.smooth:
            agree(dot(gradients, self.direction), self._differences[None], 1e-5)

    def check_curvature(self, found):
        for expected, tolerance in self.expected_curvatures:
            agree(found, expected, tolerance)


@lru_cache(maxsize=1)
def trial_of(case):
    """The tests of one case follow one another, and share the results of its copies."""
    return Trial(case)


def takes_inner_steps(trial):
    """Where a norm may be. `torch.func.grad` forbids any module to update its buffers."""
    if trial.case.family not in ("Normalisation", "Random compositions"):
        return False
    return not (trial.case.train and list(trial.module.buffers()))


def gradient(total, leaves, create_graph=False):
    found = torch.autograd.grad(
        total, list(leaves.values()), create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))


def curvature(total, leaves, direction):
    first = gradient(total, leaves, create_graph=True)
    return gradient(sum((first[name] * direction[name]).sum() for name in leaves), leaves)


def agree(found, expected, tolerance):
    """To within `tolerance` of the largest expected value."""
    values = expected.values() if isinstance(expected, dict) else flat_tensors(expected)
    scale = max([1.0, *(float(value.detach().abs().max()) for value in values if value.numel())])
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)


def _own(arg, k):
    if isinstance(arg, hl.PerSet):
        return arg.value[k].clone()
    return arg.clone() if isinstance(arg, torch.Tensor) else arg


def _dense(grad, like):
    return torch.zeros_like(like) if grad is None else grad.to_dense()


def _stack(rows):
    return {name: torch.stack([row[name] for row in rows]).detach() for name in rows[0]}


class Behind(nn.Module):
    """Feeds a layer an input that depends on the set, even if the layer has no parameters."""

    def __init__(self, layer, width, prepare=None):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.2 * torch.randn(width))
        self.shift = nn.Parameter(0.2 * torch.randn(width))
        self.layer = layer
        self.prepare = prepare or (lambda x: x)

    def forward(self, x, *args, **kwargs):
        return self.layer(self.prepare(x * self.gain + self.shift), *args, **kwargs)
