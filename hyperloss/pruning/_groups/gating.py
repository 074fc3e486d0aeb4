"""The last step of `shrink`: training a gate on each row and column of the weights, and the biases.

The gates are `scaled` sets, so no weight needs a gradient or an optimiser's state.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize.borrowing import assign
from hyperloss._engine import LossFn
from hyperloss._sharing import scaled
from hyperloss._training.batches import Stream
from hyperloss.optim import Adam
from hyperloss.pruning._calls import losses_of
from hyperloss.pruning._refit.sites import Site

_RATE = 0.02  # Adam's learning rate at the first step.
_HELD_OUT = 4  # Batches, by which the trained gates are judged.


@torch.no_grad()
def train_gates(
    module: nn.Module, sites: list[Site], loss_fn: LossFn, stream: Stream, steps: int, bar: Any
) -> None:
    """Multiply the gates into these weights of a borrowed copy, unless that raises the loss."""
    parameters = Inventory(module).parameters
    is_kernel = {site.name: site.is_kernel for site in sites}
    weights = {name: w for name, w in parameters.items() if name in is_kernel and w.numel()}
    biases = {name.removesuffix("weight") + "bias" for name in weights} & parameters.keys()
    shapes = [
        (name, [size if axis == own else 1 for axis, size in enumerate(weight.shape)])
        for name, weight in weights.items()
        for own in ((0, 1) if is_kernel[name] else (weight.ndim - 2, weight.ndim - 1))
    ] + [(name, [*parameters[name].shape]) for name in parameters if name in biases]
    old = {name: parameters[name].data for name, _ in shapes}
    sizes, held_out = [math.prod(shape) for _, shape in shapes], stream.take(_HELD_OUT)
    if not old:
        return

    def sets_of(values: Tensor) -> dict[str, Tensor]:
        sets: dict[str, Tensor] = {name: parameters[name] for name in old}
        for (name, shape), own in zip(shapes, values.split(sizes), strict=True):
            own, like = own.view(1, *shape), old[name]
            if name in biases:
                sets[name] = (like + own * like.square().mean().sqrt()).to(like.dtype)
            else:
                sets[name] = scaled(sets[name], (1 + own).to(like.dtype))
        return sets

    def held_out_loss(values: Tensor) -> float:
        losses = [losses_for(sets_of(values), loss_fn, *batch) for batch in held_out]
        return float(torch.cat(losses).nanmean())

    losses_for = losses_of(module, [parameters[name] for name in old])
    values = torch.zeros(sum(sizes), device=next(iter(old.values())).device, dtype=torch.float)
    optimizer, state, before = Adam(_RATE), dict[str, Tensor](), held_out_loss(values)
    if not math.isfinite(before):
        raise ValueError("loss_fn is not finite. Check it and the data for NaN.")
    for step, batch in enumerate(stream.read(steps)):
        with torch.enable_grad():
            leaf = values.clone().requires_grad_()
            loss = losses_for(sets_of(leaf), loss_fn, *batch)
            if not loss.requires_grad:
                raise ValueError("loss_fn has no gradient in the module's weights.")
            (gradient,) = torch.autograd.grad(loss.sum(), leaf)
        if gradient.isfinite().all():  # A batch may have no labels at all, say.
            stepped = optimizer.update(values, gradient, state, step + 1)
            values = values.lerp(stepped, 1 - step / steps)  # The rate falls to zero.
        bar.update(1 / steps)
    if held_out_loss(values) < before:
        for name, value in sets_of(values).items():
            assign(parameters[name], value.to_dense()[0])
