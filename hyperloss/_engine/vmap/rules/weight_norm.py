"""Weight normalisation and spectral normalisation, in both of torch's APIs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from hyperloss import _torch
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op


def adapt(module: nn.Module) -> None:
    """Recompute the weights that pre-hooks derive, which still come from the user's module.

    A hook runs only when its layer is called, but a parent module or a loss may read the weight
    without calling the layer.
    """
    for hook in _torch.pre_hooks(module).values():
        if isinstance(hook, WeightNorm | BasePruningMethod):
            hook(module, ())
        elif isinstance(hook, SpectralNorm):
            setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))


@rule(_torch.WEIGHT_NORM, always=True)
def weight_norm(mode: Mode, op: Op, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The second derivative of torch's kernel is wrong, with or without vmap."""
    # As in torch, -1 means the norm of the whole tensor, and not the last axis.
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    norm = torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()
    return v * (g / norm)


@rule(F.normalize)
def normalize(mode: Mode, op: Op, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """The power iteration of spectral norm passes `out=`, which vmap does not take."""
    result = op(*args, **kwargs)
    return result if out is None else out.copy_(result.detach())


@rule(torch.vdot)
def vdot(mode: Mode, op: Op, input: Tensor, other: Tensor) -> Tensor:
    return torch.dot(input.conj(), other)
