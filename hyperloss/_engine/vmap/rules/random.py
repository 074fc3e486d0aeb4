"""Sampling operations and dropout, with values from the sets' own random streams.

A sampler with no rule here raises under vmap, so the call runs set by set on torch's global
generator.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32, widest_float
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, Rule, rule
from hyperloss._engine.vmap.rules.common import Op, require

# Alpha dropout sets dropped units to -_SELU_LIMIT, the limit of SELU.
_SELU_LIMIT = 1.7580993408473766
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FILLS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"


def sampler(*operations: Op) -> Callable[[Rule], Rule]:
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
    device = kwargs.get("device")  # It may be the index 0.
    return torch.get_default_device() if device is None else torch.device(device)


@sampler(torch.rand, torch.randn)
def from_shape(mode: Mode, op: Op, *size: Any, **kwargs: Any) -> Tensor:
    shape = kwargs.pop("size", size[0] if size and isinstance(size[0], Sequence) else size)
    requires_grad = kwargs.pop("requires_grad", False)
    noise = mode.draws.noise(
        lambda s, generator: op(s, generator=generator, **kwargs), shape, _device(kwargs)
    )
    return noise.requires_grad_() if requires_grad else noise


@sampler(torch.rand_like, torch.randn_like, torch.randint_like)
def from_tensor(mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype = kwargs.pop("dtype", None) or input.dtype
    device = input.device if kwargs.get("device") is None else _device(kwargs)
    kwargs.pop("device", None)
    requires_grad = kwargs.pop("requires_grad", False)

    def sample(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return op(
            torch.empty(shape, dtype=dtype, device=device), *args, generator=generator, **kwargs
        )

    noise = mode.draws.noise(sample, input.shape, device)
    return noise.requires_grad_() if requires_grad else noise


@sampler(*(getattr(Tensor, name) for name in _FILLS.split()))
def fill(mode: Mode, op: Op, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    probabilities = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if op is Tensor.bernoulli_ and probabilities:
        noise = bernoulli(mode, torch.bernoulli, probabilities[0].expand(tensor.shape))
        return mode.overwrite(tensor, noise.to(tensor.dtype))
    return mode.overwrite(tensor, from_tensor(mode, op, tensor, *args, **kwargs))


@sampler(torch.randint)
def integers(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    *bounds, size = (*args, kwargs.pop("size")) if "size" in kwargs else args

    def sample(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return op(*bounds, size=shape, generator=generator, **kwargs)

    return mode.draws.noise(sample, size, _device(kwargs))


# The next three are functions of plain noise, so all the sets of a tile draw at once.


@sampler(torch.normal)
def normal(
    mode: Mode, op: Op, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **kwargs: Any
) -> Tensor:
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    if not tensors:
        return from_shape(mode, partial(op, mean, std), size=size, **kwargs)
    if isinstance(std, Tensor):
        require(mode, std >= 0, "normal expects all elements of std >= 0.0")
    elif not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    noise = from_tensor(mode, torch.randn_like, torch.broadcast_tensors(*tensors)[0])
    return (mean + std * noise).detach().to(noise.dtype)


@sampler(torch.bernoulli, Tensor.bernoulli)
def bernoulli(mode: Mode, op: Op, input: Tensor, p: float | None = None) -> Tensor:
    if p is not None:
        return from_tensor(mode, op, input, p)
    require(mode, (input >= 0) & (input <= 1), "bernoulli expects probabilities from 0 to 1")
    dtype = torch.promote_types(input.dtype, torch.float32)
    return (from_tensor(mode, torch.rand_like, input, dtype=dtype) < input).to(input.dtype)


@sampler(torch.multinomial, Tensor.multinomial)
def multinomial(
    mode: Mode, op: Op, input: Tensor, num_samples: int, replacement: bool = False
) -> Tensor:
    is_usual = input.ndim in (1, 2) and input.is_floating_point() and num_samples > 0
    if not is_usual or input.shape[-1] < (1 if replacement else num_samples):
        return op(input, num_samples, replacement)  # Raises.
    weights = at_least_float32(input.detach())
    total = weights.sum(-1, keepdim=True)
    is_valid = (weights >= 0) & (total > 0) & total.isfinite()
    require(mode, is_valid, "multinomial expects finite weights >= 0, with a positive sum")
    if replacement and num_samples > 1:
        ends = weights.to(widest_float(input.device)).cumsum(-1).contiguous()
        like = ends[..., :1].expand(*ends.shape[:-1], num_samples)
        # These points lie above 0, so none falls on a class of no weight.
        points = (1 - from_tensor(mode, torch.rand_like, like)) * ends[..., -1:]
        return torch.searchsorted(ends, points.contiguous())
    # As in torch: a race of exponential clocks, whose rates are the weights.
    speeds = weights / total / from_tensor(mode, _exponential, weights)
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices


def _exponential(empty: Tensor, generator: torch.Generator) -> Tensor:
    return empty.exponential_(generator=generator).clamp_(min=torch.finfo(empty.dtype).tiny)


@sampler(torch.poisson, torch.binomial, torch.randperm)
def set_by_set(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """The other samplers, whose distribution may depend on tensors, and so on the set."""
    given = dict(enumerate(args)) | kwargs
    tensors = {key: value.detach() for key, value in given.items() if isinstance(value, Tensor)}

    def sample(*values: Tensor, generator: torch.Generator) -> Tensor:
        arguments = given | dict(zip(tensors, values, strict=True))
        named = {name: arguments[name] for name in kwargs}
        return op(*(arguments[i] for i in range(len(args))), generator=generator, **named)

    device = next((tensor.device for tensor in tensors.values()), None) or _device(kwargs)
    return mode.draws.each(sample, list(tensors.values()), device)


@sampler(torch.rrelu, torch.rrelu_)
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


def drop(mode: Mode, input: Tensor, p: float | Tensor) -> Tensor:
    """Ordinary dropout, for the rules of operations that have it built in."""
    return dropout(mode, torch.dropout, input, p, True)


class _Rate(float):
    """Carries a tensor past the checks in `torch.nn.functional`, which would branch on it."""

    tensor: Tensor


@rule(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, always=True)
@rule(F.alpha_dropout, F.feature_alpha_dropout, always=True)
def checked_dropout(mode: Mode, op: Op, input: Tensor, p: Any, **kwargs: Any) -> Tensor:
    if isinstance(tensor := p, Tensor):
        p = _Rate(0.5)
        p.tensor = tensor
    with mode:
        return _torch.enter(op, (), (input, p), kwargs)


@rule(*(getattr(torch, kind + end) for kind in _DROPOUTS for end in ("", "_")), always=True)
def dropout(mode: Mode, op: Op, input: Tensor, p: Any, train: bool) -> Tensor:
    """The rate `p` may be a tensor, which may differ between sets."""
    p, problem = getattr(p, "tensor", p), "The dropout probability must be between 0 and 1"
    if is_tensor := isinstance(p, Tensor):
        p = at_least_float32(p.detach().reshape(()))
        require(mode, (p >= 0) & (p <= 1), problem)
    elif not 0 <= p <= 1:
        raise ValueError(f"{problem}, but got {p}.")
    if not train or input.numel() == 0 or (not is_tensor and p == 0):
        # Later draws must be the same as if the set had run beside one with another rate.
        mode.draws.operations += bool(train)
        return input
    name = op.__name__
    shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if "feature" in name else input.shape
    wide = torch.promote_types(input.dtype, torch.float32)
    uniform = from_shape(mode, torch.rand, shape, dtype=wide, device=input.device)
    mask, keeps_any = (uniform >= p).to(input.dtype), p < 1
    p = p * keeps_any  # At a rate of 1, the mask is all that counts.
    if "alpha" in name:
        gain = ((_SELU_LIMIT**2 * p + 1) * (1 - p)) ** -0.5
        output = input * (mask * gain) + (mask + p - 1) * (_SELU_LIMIT * gain * keeps_any)
    else:
        output = input * (mask / (1 - p))
    output = output.to(input.dtype)  # Under vmap, a rate in float32 would widen it.
    return mode.overwrite(input, output) if name.endswith("_") else output
