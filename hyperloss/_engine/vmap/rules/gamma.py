"""Gamma, beta and Dirichlet draws as functions of plain noise, so that all sets draw at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.random import from_tensor, sampler

_TRIES = 8  # Each is accepted with a probability of over 0.95, so all fail once in 10**10 draws.


@sampler(*_torch.GAMMA_SAMPLERS)
def gamma(mode: Mode, op: Op, input: Tensor) -> Tensor:
    logs, limits = _log_gamma_draws(mode, input), torch.finfo(input.dtype)
    if op is _torch.SAMPLE_DIRICHLET:
        draws = logs.softmax(-1).to(input.dtype).clamp(limits.tiny, 1 - limits.eps / 2)
    else:
        draws = logs.exp().to(input.dtype).clamp(min=limits.tiny)
    if not (torch.is_grad_enabled() and _torch.requires_grad(input)):
        return draws
    return _Reparameterized.apply(draws, input, _torch.GAMMA_SAMPLERS[op])


def _log_gamma_draws(mode: Mode, concentration: Tensor) -> Tensor:
    """By Marsaglia and Tsang's method. Without the logarithm, small draws would round to 0."""
    alpha = at_least_float32(concentration.detach())
    normal = from_tensor(mode, torch.randn_like, alpha.expand(_TRIES, *alpha.shape))
    uniform = from_tensor(mode, torch.rand_like, alpha.expand(_TRIES + 1, *alpha.shape))
    logs, is_small = (1 - uniform).log(), alpha < 1
    scale = alpha + is_small - 1 / 3
    step = normal * (9 * scale).rsqrt()
    log_cube = 3 * step.clamp(min=-1).log1p()
    bound = normal * normal / 2 + scale * (log_cube - step * (3 + step * (3 + step)))
    first = (logs[1:] < bound).to(alpha.dtype).argmax(0, keepdim=True)
    # A draw at a concentration below 1 is one at that plus 1, times a power of a uniform one.
    return scale.log() + log_cube.gather(0, first)[0] + torch.where(is_small, logs[0] / alpha, 0)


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
