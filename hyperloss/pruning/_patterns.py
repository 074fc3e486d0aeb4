"""Turning scores into masks with an exact number of kept entries, in a given pattern."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import output_axis
from hyperloss._core.masks import Mask


def keep_top(scores: Tensor, count: int) -> Tensor:
    """True at the `count` highest scores along the last axis. Ties go to the lowest index."""
    threshold = scores.kthvalue(scores.shape[-1] - count + 1, keepdim=True).values
    above, tied = scores > threshold, scores == threshold
    return above | (tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdim=True)))


def _kept(sparsity: float, size: int) -> int:
    return round((1 - sparsity) * size)


class Pattern:
    """Each layer keeps the same share of its weights, and at least one."""

    def check(self, sparsity: float) -> None:
        """Raise if no mask of this pattern has that sparsity."""

    def choose(self, scores: Mask, sparsity: float) -> Mask:
        """One mask, from one score for each weight. Higher means keep."""
        return {name: self._choose(name, score, sparsity) for name, score in scores.items()}

    def complete(self, mask: Mask) -> Mask:
        """`mask`, with entries for any other parameters that are pruned along with its weights."""
        return mask

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        return keep_top(score.flatten(), max(_kept(sparsity, score.numel()), 1)).view(score.shape)


class Global(Pattern):
    """Keeps the best weight of each layer, then the highest scores over all layers."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.sizes = [weight.numel() for weight in weights.values()]

    def check(self, sparsity: float) -> None:
        kept = _kept(sparsity, sum(self.sizes))
        if kept < len(self.sizes):
            raise ValueError(
                f"A sparsity of {sparsity} keeps {kept} of {sum(self.sizes)} weights, which "
                f"would empty some of the {len(self.sizes)} layers. Lower it."
            )

    def choose(self, scores: Mask, sparsity: float) -> Mask:
        device = next(iter(scores.values())).device
        flat = torch.cat([score.flatten().to(device) for score in scores.values()])
        for layer in flat.split(self.sizes):
            layer[layer.argmax()] = torch.inf
        kept = keep_top(flat, _kept(sparsity, len(flat))).split(self.sizes)
        pieces = zip(scores.items(), kept, strict=True)
        return {name: piece.view(s.shape).to(s.device, copy=True) for (name, s), piece in pieces}


class NOfM(Pattern):
    """Of each M neighbouring inputs to a unit, N are kept."""

    def __init__(self, n: int, m: int, inventory: Inventory, names: list[str]) -> None:
        if not 0 < n <= m:
            raise ValueError(f'pattern="{n}:{m}" keeps N of every M, so it needs 0 < N <= M.')
        self.n, self.m = n, m
        self.axes = {name: 1 - output_axis(inventory.owners[name]) for name in names}
        for name, axis in self.axes.items():
            if (inputs := inventory.parameters[name].shape[axis]) % m:
                raise ValueError(
                    f"{name!r} has {inputs} inputs, which do not divide into groups of {m}. "
                    f"Leave it dense with exclude={name!r}."
                )

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def check(self, sparsity: float) -> None:
        if not math.isclose(sparsity, self.sparsity, abs_tol=5e-3):
            raise ValueError(
                f'pattern="{self.n}:{self.m}" has a sparsity of {self.sparsity:.4g}, '
                f"but got {sparsity}. Pass that, or None."
            )

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        groups = score.movedim(self.axes[name], -1).unflatten(-1, (-1, self.m))
        kept = keep_top(groups, max(_kept(sparsity, self.m), self.n))
        return kept.flatten(-2).movedim(-1, self.axes[name]).contiguous()


class Units(Pattern):
    """Each layer keeps the same share of its output units or channels, whole, and at least one."""

    def __init__(self, inventory: Inventory, names: list[str]) -> None:
        self.inventory = inventory
        self.axes = {name: output_axis(inventory.owners[name]) for name in names}

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        units = score.movedim(self.axes[name], -1)
        totals = units.flatten(0, -2).sum(0)
        kept = keep_top(totals, max(_kept(sparsity, len(totals)), 1))
        return kept.expand_as(units).movedim(-1, self.axes[name]).contiguous()

    def complete(self, mask: Mask) -> Mask:
        """Also prune each pruned unit's bias, so that the unit outputs zero."""
        completed = {}
        for name, kept in mask.items():
            completed[name] = kept
            units = kept.movedim(self.axes[name], -1).flatten(0, -2).any(0)
            before, _, after = name.removesuffix("_orig").rpartition("weight")
            bias = self.inventory.aliases.get(f"{before}bias{after}", "")
            if (
                bias in self.inventory.parameters
                and self.inventory.tensors[bias].shape == units.shape
            ):
                completed[bias] = units
        return completed


def make_pattern(pattern: str, inventory: Inventory, names: list[str]) -> Pattern:
    if isinstance(pattern, str) and (match := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", pattern)):
        return NOfM(int(match[1]), int(match[2]), inventory, names)
    if pattern == "global":
        return Global({name: inventory.parameters[name] for name in names})
    if pattern == "layer":
        return Pattern()
    if pattern == "units":
        return Units(inventory, names)
    raise ValueError(
        f"pattern must be 'global', 'layer', 'units' or N:M such as '2:4', but got {pattern!r}."
    )
