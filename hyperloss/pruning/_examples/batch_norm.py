"""The gradient through BatchNorm's running statistics, which autograd does not follow.

The running statistics depend on the training examples, and a query reads them in eval mode. So each
step also updates a differentiable copy of them, `[2, channels]` for each layer: mean and variance.
Only the derivative of that copy is used, so it starts at zero.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch

Statistics = dict[str, Tensor]  # By the layer's name.


def zero_statistics(module: nn.Module) -> Statistics:
    """For the layers that keep running statistics."""
    return {
        name: layer.running_mean.new_zeros(2, len(layer.running_mean))
        for name, layer in module.named_modules()
        if isinstance(layer, _torch.BatchNorm) and layer.track_running_stats
        if layer.running_mean is not None
    }


def updating(model: nn.Module, statistics: Statistics) -> AbstractContextManager[None]:
    """Within the block, each call of a layer also updates its entry in `statistics`."""

    def update(name: str, layer: Any, x: Tensor) -> Tensor:
        if layer.training:
            is_cumulative = not isinstance(layer.momentum, Real | Tensor)
            rate = 1 / (layer.num_batches_tracked + 1) if is_cumulative else layer.momentum
            old, axes = statistics[name], [0, *range(2, x.ndim)]
            variance, mean = torch.var_mean(x.to(old.dtype), axes)
            statistics[name] = old + (torch.stack([mean, variance]) - old) * rate
        return x

    return _changing_inputs(model, statistics, update)


def depending_on(model: nn.Module, statistics: Statistics) -> AbstractContextManager[None]:
    """Within the block, outputs keep their values, and gain their derivative in `statistics`."""

    def shift(name: str, layer: Any, x: Tensor) -> Tensor:
        if layer.training:
            return x
        shape = -1, *[1] * (x.ndim - 2)
        mean, variance = statistics[name] - statistics[name].detach()
        slope = (variance / (2 * (layer.running_var + layer.eps))).view(shape)
        return (x - mean.view(shape) - (x - layer.running_mean.view(shape)) * slope).to(x.dtype)

    return _changing_inputs(model, statistics, shift)


@contextmanager
def _changing_inputs(
    model: nn.Module, names: Iterable[str], change: Callable[[str, Any, Tensor], Tensor]
) -> Iterator[None]:
    def hook(name: str, layer: nn.Module, args: Any) -> Any:
        return change(name, layer, args[0]), *args[1:]

    with ExitStack() as hooks:
        for name in names:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
        yield
