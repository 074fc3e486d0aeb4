"""Gamma, beta and Dirichlet draws as functions of plain noise, so that all sets draw at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.random import from_tensor, sampler

# A try is accepted with a probability of over 0.98. So all fail once in 10**7 or 10**14 draws.
_TRIES = {torch.float32: 4, torch.float64: 8}
_BOOST = 2  # What is added to the concentration, to make tries that likely to be accepted.


@sampler(*_torch.GAMMA_SAMPLERS)
def gamma(mode: Mode, op: Op, input: Tensor) -> Tensor:
    logs, limits = _log_gamma_draws(mode, input), torch.finfo(input.dtype)
    if op is _torch.SAMPLE_DIRICHLET:
        draws = logs.softmax(-1).to(input.dtype).clamp(limits.tiny, 1 - limits.eps / 2)
    else:
        draws = logs.exp().to(input.dtype).clamp(min=limits.tiny)
    if not (torch.is_grad_enabled() and _torch.requires_grad(input)):
        return draws
    if mode.recording:
        raise Unsupported(
            "it needs the gradient of a gamma, beta or Dirichlet draw. "
            "If you do not need it, call `sample` in place of `rsample`"
        )
    return _Reparameterized.apply(draws, input, _torch.GAMMA_SAMPLERS[op])


def _log_gamma_draws(mode: Mode, concentration: Tensor) -> Tensor:
    """By Marsaglia and Tsang's method. Without the logarithm, small draws would round to 0."""
    alpha = at_least_float32(concentration.detach())
    tries = _TRIES[alpha.dtype]
    normal = from_tensor(mode, torch.randn_like, alpha.expand(tries, *alpha.shape))
    uniform = from_tensor(mode, torch.rand_like, alpha.expand(_BOOST + tries, *alpha.shape))
    logs, scale = (1 - uniform).log(), alpha + (_BOOST - 1 / 3)
    step = normal * (9 * scale).rsqrt()
    log_cube = 3 * step.clamp(min=-1).log1p()
    bound = normal * normal / 2 + scale * (log_cube - step * (3 + step * (3 + step)))
    chosen = log_cube[0]
    for is_accepted, value in zip(logs[_BOOST:] < bound, log_cube, strict=True):
        chosen = torch.where(is_accepted, value, chosen)
    # A draw at any concentration is one at that plus 1, times a power of a uniform one.
    return scale.log() + chosen + sum(logs[i] / (alpha + i) for i in range(_BOOST))


class _Reparameterized(torch.autograd.Function):
    """Gives draws the gradient in their concentration that torch's own would have."""

    @staticmethod
    def forward(draws: Tensor, concentration: Tensor, backward: Callable[..., Tensor]) -> Tensor:
        return draws.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.formula = inputs[2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, ctx.formula(*ctx.saved_tensors, *grads), None

    @staticmethod
    def vmap(info: Any, axes: Any, *args: Any) -> tuple[Tensor, int]:
        pairs = zip(args[:2], axes, strict=False)
        tensors = [t[None] if axis is None else t.movedim(axis, 0) for t, axis in pairs]
        return _Reparameterized.apply(*torch.broadcast_tensors(*tensors), args[2]), 0
