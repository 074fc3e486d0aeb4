"""What the heads share: the parameters that they generate, and how their outputs are scaled.

A head returns `start + scale * output`. `start` holds the target's own parameters, and `scale` the
typical magnitude of each. Adam moves every weight of a head by about the learning rate, whatever
its size. So with this scale, an Adam step changes every layer of the target by about the same
relative amount.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import check_count, listing
from hyperloss._core.factored import unchanged
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.numerics import widest_float
from hyperloss._core.selection import Selection, select_names
from hyperloss._core.sets import check_current
from hyperloss._engine import Target, check_target, matmul
from hyperloss._torch.autocast import autocast_dtype
from hyperloss.heads._weights import warn_of_computed_weights

# The initial distance of the sets from the target's own parameters, in units of `scale`, for
# features of unit variance. If it were 0, the body's first gradient would be 0 too.
FIRST_SPREAD = 1e-3
# Parameters such as norm scales are near 1, but should take steps no larger than a weight's.
_LARGEST_SCALE = 0.125
# If all of a projection's weights move together, its outputs move about this many times as far.
_SPEED = 16.0
# With this many values of one parameter in all sets, a pass over them costs more than a few calls.
_LARGE_PIECE = 2**16


class Head(nn.Module):
    """Base class of the heads. `layout` lists the parameters that the head generates."""

    def __init__(self, target: Target, in_features: int, select: Selection, least: int = 1) -> None:
        super().__init__()
        check_target(target, type(self).__name__)
        check_count("in_features", in_features, least)
        self.in_features = int(in_features)
        inventory = Inventory(target.module)
        chosen = select_names(inventory, select)
        names = [name for name in target.layout.shapes if name in chosen]
        if not names:
            raise ValueError(
                f"select={select!r} matches none of the Target's parameters, "
                f"which are {listing(target.layout.shapes)}."
            )
        if others := [name for name in names if not inventory.parameters[name].is_floating_point()]:
            raise TypeError(
                f"A head gives real numbers, so leave {listing(others)} out of `select`."
            )
        self.layout = Layout(target.module, [inventory.parameters[name] for name in names])
        # A head computes in its widest parameter's dtype, and in float32 at least. Outputs for a
        # narrower one are cast to the dtype of an empty buffer, which `to` changes as it does that
        # parameter's.
        widest = max(4, *(inventory.parameters[name].itemsize for name in names))
        self._narrow: dict[str, str] = {}
        for name in names:
            if (parameter := inventory.parameters[name]).itemsize < widest:
                like = self._narrow[name] = str(parameter.dtype).replace("torch.", "_like_")
                self.register_buffer(like, parameter.new_empty(0), persistent=False)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, P={self.layout.size}"

    def _checked(self, features: object) -> Tensor:
        if not isinstance(features, Tensor):
            raise TypeError(f"features must be a tensor, but got {type(features).__name__}.")
        if features.shape[1:] != (self.in_features,):
            lone = features.shape == (self.in_features,)
            raise ValueError(
                f"features has shape {list(features.shape)}, but expected [K, {self.in_features}]."
                + (" The K axis is missing: for one set, pass `features[None]`." if lone else "")
            )
        return features

    def _as_sets(self, pieces: Sequence[Tensor]) -> dict[str, Tensor]:
        named = zip(self.layout.shapes.items(), pieces, strict=True)
        sets = {name: piece.reshape(len(piece), *shape) for (name, shape), piece in named}
        return sets | {n: sets[n].to(getattr(self, like).dtype) for n, like in self._narrow.items()}


class SharingHead(Head):
    """A head whose sets share the module's parameters, which it reads anew in each call."""

    target: Target

    def __init__(self, target: Target, in_features: int, select: Selection) -> None:
        super().__init__(target, in_features, select)
        # Bypass submodule registration, or the state dict would include the target's module.
        vars(self)["target"] = target
        warn_of_computed_weights(Inventory(target.module), self.layout, type(self).__name__)

    @_torch.uncompiled
    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """From `[K, F]` to name -> `[K, *shape]`."""
        inventory, count = Inventory(self.target.module), len(self._checked(features))
        check_current(self.layout, inventory)
        own = {name: inventory.parameters[name] for name in self.layout.shapes}
        sets = self._changed(features, own)
        return {name: sets[name] if name in sets else unchanged(own[name], count) for name in own}

    def _changed(self, features: Tensor, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """The sets of those among the module's `own` parameters that this head changes."""
        raise NotImplementedError


class Anchor(nn.Module):
    """Maps outputs `[*, P]` to `start + scale * output`. Both buffers are in the state dict."""

    start: Tensor
    scales: Tensor

    def __init__(self, starts: Sequence[Tensor], scales: Sequence[float]) -> None:
        super().__init__()
        # In half precision, most of Adam's steps would be rounded away.
        dtype = reduce(torch.promote_types, (start.dtype for start in starts), torch.float32)
        self.sizes = [start.numel() for start in starts]
        self.register_buffer("start", torch.cat([s.detach().flatten().to(dtype) for s in starts]))
        self.register_buffer("scales", self.start.new_tensor(scales))

    @_torch.uncompiled
    def forward(self, outputs: Tensor) -> list[Tensor]:
        """Each parameter's values, as `[*, size]`. Outputs beyond the first P are left out."""
        # The backward of a slice would be two more passes over all outputs.
        *used, _ = outputs.split([*self.sizes, outputs.shape[-1] - len(self.start)], -1)
        pieces = zip(self.start.split(self.sizes), self.scales, used, strict=True)
        return [
            torch.addcmul(start, scale, piece.to(start.dtype)) for start, scale, piece in pieces
        ]

    def spread(self) -> Tensor:
        """The scale of each of the P values."""
        return torch.cat([s.expand(n) for s, n in zip(self.scales, self.sizes, strict=True)])


def anchor_of(inventory: Inventory, layout: Layout) -> Anchor:
    starts = [inventory.parameters[name] for name in layout.shapes]
    return Anchor(starts, [scale_of(inventory, name) for name in layout.shapes])


def scale_of(inventory: Inventory, name: str) -> float:
    """The parameter's root mean square, or for a bias, that of its layer's weight if larger."""
    parameter = inventory.parameters[name]
    siblings = inventory.owners[name].parameters(recurse=False) if parameter.ndim < 2 else ()
    sizes = [_rms(tensor) for tensor in (parameter, *siblings)]
    # A layer that starts at zero gets the size that torch's own initialisation would give it.
    default = (3 * max(parameter.shape[1:].numel(), 1)) ** -0.5
    return min(max(sizes) or default, _LARGEST_SCALE)


def _rms(tensor: Tensor) -> float:
    if not tensor.numel() or not tensor.is_floating_point():
        return 0.0
    return float(tensor.detach().to(widest_float(tensor.device)).square().mean().sqrt())


def _linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    faster = matmul.shared_linear(input, weight, bias)
    return F.linear(input, weight, bias) if faster is None else faster


class Projection(nn.Module):
    """A linear map whose outputs start near 0, and train at a rate independent of the fan-in."""

    def __init__(
        self, inputs: int, outputs: int, like: Tensor, spread: float = FIRST_SPREAD
    ) -> None:
        super().__init__()
        # A gain of 1 / inputs suits weight updates that are all aligned, and 1 / sqrt(inputs) suits
        # uncorrelated ones.
        self.gain = min(_SPEED / 4 / math.sqrt(max(inputs, 1)), 2 * _SPEED / max(inputs, 1))
        weight = like.new_empty(outputs, inputs).normal_()
        self.weight = nn.Parameter(weight.mul_(spread / self.gain / math.sqrt(max(inputs, 1))))
        self.bias = nn.Parameter(like.new_zeros(outputs))

    @_torch.uncompiled
    def forward(self, features: Tensor, anchor: Anchor | None = None) -> Any:
        """The outputs, or the list that `anchor` makes of them."""
        features = features.to(self.weight.dtype) * self.gain
        weight, bias = self.weight, self.bias * (_SPEED / 2)
        if anchor is None or not self._folds(features, anchor):
            outputs = _linear(features, weight, bias)
            return outputs if anchor is None else anchor(outputs)
        rows = (tensor.split(anchor.sizes) for tensor in (weight, bias, anchor.start))
        return [
            _linear(features * scale, weight, torch.addcmul(start, scale, bias))
            for scale, weight, bias, start in zip(anchor.scales, *rows, strict=True)
        ]

    def _folds(self, features: Tensor, anchor: Anchor) -> bool:
        """Whether each parameter should have a product of its own, which includes the anchor.

        That saves three passes over `[K, P]`, and costs one over the weight's gradient. In mixed
        precision it would round `start`.
        """
        count, width = features.shape
        is_large = count * len(anchor.start) >= _LARGE_PIECE * len(anchor.sizes)
        rounds = features.dtype != anchor.start.dtype or autocast_dtype(features.device) is not None
        return is_large and 2 * count >= width and not rounds

    def extra_repr(self) -> str:
        return "{1} -> {0}".format(*self.weight.shape)
