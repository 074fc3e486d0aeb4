"""Sampling operations, with values from the sets' own random streams.

A sampler with no rule here raises under vmap, so the call runs set by set on torch's global
generator.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, Rule, rule

Op = Callable[..., Tensor]


def _sampler(*operations: Op) -> Callable[[Rule], Rule]:
    """Register a rule for draws from the global generator, and handle an explicit `generator=`."""

    def register(replacement: Rule) -> Rule:
        @wraps(replacement)
        def checked(mode: Mode, op: Op, *args: Any, generator: Any = None, **kwargs: Any) -> Tensor:
            if generator is None:
                out = kwargs.pop("out", None)
                result = replacement(mode, op, *args, **kwargs)
                return result if out is None else mode.overwrite(out, result)
            # The sets must advance the user's generator one after another, as a loop would.
            mode.draws.check_allowed()
            if mode.level:
                raise Unbatchable(
                    "it draws from a generator of its own, which the sets must use in turn",
                    "Drop `generator=`, and seed with `torch.manual_seed` before the call.",
                )
            mode.pure = False
            generator = generator.clone_state() if mode.draws.trial else generator
            return op(*args, generator=generator, **kwargs)

        return rule(*operations, always=True)(checked)

    return register


def _device(kwargs: dict[str, Any]) -> torch.device:
    return torch.device(kwargs.get("device") or torch.get_default_device())


@_sampler(torch.rand, torch.randn)
def from_shape(mode: Mode, op: Op, *size: Any, **kwargs: Any) -> Tensor:
    shape = kwargs.pop("size", size[0] if size and isinstance(size[0], Sequence) else size)
    requires_grad = kwargs.pop("requires_grad", False)
    noise = mode.draws.noise(
        lambda s, generator: op(s, generator=generator, **kwargs), shape, _device(kwargs)
    )
    return noise.requires_grad_() if requires_grad else noise


@_sampler(torch.rand_like, torch.randn_like, torch.randint_like)
def from_tensor(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype = kwargs.pop("dtype", None) or input.dtype
    device = _device({"device": kwargs.pop("device", None) or input.device})
    requires_grad = kwargs.pop("requires_grad", False)

    def sample(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return op(
            torch.empty(shape, dtype=dtype, device=device), *args, generator=generator, **kwargs
        )

    noise = mode.draws.noise(sample, input.shape, device)
    return noise.requires_grad_() if requires_grad else noise


_FILLS = (
    "bernoulli",
    "cauchy",
    "exponential",
    "geometric",
    "log_normal",
    "normal",
    "random",
    "uniform",
)


@_sampler(*(getattr(Tensor, f"{name}_") for name in _FILLS))
def fill(mode: Mode, op: Op, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    probabilities = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if op is Tensor.bernoulli_ and probabilities:
        noise = from_values(mode, torch.bernoulli, probabilities[0].expand(tensor.shape))
        return mode.overwrite(tensor, noise.to(tensor.dtype))
    dtype, device = tensor.dtype, tensor.device

    def sample(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        empty = torch.empty(shape, dtype=dtype, device=device)
        return op(empty, *args, generator=generator, **kwargs)

    return mode.overwrite(tensor, mode.draws.noise(sample, tensor.shape, device))


@_sampler(torch.bernoulli, Tensor.bernoulli, torch.multinomial, Tensor.multinomial)
@_sampler(torch.normal, torch.poisson, torch.binomial, torch.randint, torch.randperm)
@_sampler(*_torch.DIFFERENTIABLE_SAMPLERS)
def from_values(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """Samplers whose distribution may depend on tensors, and so on the set."""
    given = dict(enumerate(args)) | kwargs
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    if op not in _torch.DIFFERENTIABLE_SAMPLERS:
        tensors = {key: value.detach() for key, value in tensors.items()}

    def sample(*values: Tensor, generator: torch.Generator) -> Tensor:
        arguments = given | dict(zip(tensors, values, strict=True))
        named = {name: arguments[name] for name in kwargs}
        return op(*(arguments[i] for i in range(len(args))), generator=generator, **named)

    device = next((tensor.device for tensor in tensors.values()), None) or _device(kwargs)
    return mode.draws.each(sample, list(tensors.values()), device)


@_sampler(torch.rrelu, torch.rrelu_)
def rrelu(
    mode: Mode,
    op: Op,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
) -> Tensor:
    slope: Any = (lower + upper) / 2
    if training:
        slope = lower + (upper - lower) * from_tensor(mode, torch.rand_like, input)
    source = input.clone() if op is torch.rrelu_ else input
    output = torch.where(source > 0, source, source * slope)
    return mode.overwrite(input, output) if op is torch.rrelu_ else output
