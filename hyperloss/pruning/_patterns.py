"""Turning scores into masks with an exact number of kept entries, in a given pattern."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import output_axis
from hyperloss._core.masks import Mask
from hyperloss._engine.devices import policy
from hyperloss.pruning._sparsities import Sparsity


def keep_top(scores: Tensor, count: int) -> Tensor:
    """True at the `count` highest scores along the last axis. Ties go to the lowest index."""
    may_read = policy.reads_values_cheaply(scores.device)
    if scores.ndim == 1 and may_read:
        # In a sparse mask, most entries are out of the running.
        running = (scores > -torch.inf).nonzero()[:, 0]
        if count <= len(running) < len(scores):
            kept = torch.zeros_like(scores, dtype=torch.bool)
            return kept.index_put_((running,), keep_top(scores[running], count))
    if may_read:
        threshold = scores.kthvalue(scores.shape[-1] - count + 1, keepdim=True).values
    else:  # On CUDA, `kthvalue` gives a whole row to one block of threads.
        threshold = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
    above, tied = scores > threshold, scores == threshold
    return above | (tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdim=True)))


def as_float(scores: Tensor) -> Tensor:
    """Integer scores get the dtype that tells the most of them apart."""
    return scores if scores.is_floating_point() else scores.to(policy.widest_float(scores.device))


def _kept(sparsity: float, size: int) -> int:
    return round((1 - sparsity) * size)


class Pattern:
    """Each layer keeps its share of its weights, and at least one.

    Args:
        weights: Those to prune, or tensors of their shapes.
        inventory: Of their module. Without one, the first axis of each counts its outputs.
    """

    def __init__(self, weights: Mapping[str, Tensor], inventory: Inventory | None) -> None:
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.inventory = inventory

    def check(self, sparsity: Sparsity) -> None:
        """Raise if no mask of this pattern has that sparsity."""

    def choose(self, scores: Mask, sparsity: Sparsity) -> Mask:
        """One mask, from one score for each weight. Higher means keep."""
        shares = sparsity if isinstance(sparsity, dict) else dict.fromkeys(scores, sparsity)
        return {name: self._choose(name, score, shares[name]) for name, score in scores.items()}

    def complete(self, mask: Mask) -> Mask:
        """`mask`, with entries for any other parameters that are pruned along with its weights."""
        return mask

    def _swapped(self, name: str, tensor: Tensor) -> Tensor:
        """From the weight's own layout to `[outputs, inputs of each, ...]`, or back."""
        if self.inventory is None or not output_axis(owner := self.inventory.owners[name]):
            return tensor
        groups = tensor.unflatten(0, (getattr(owner, "groups", 1), -1))
        return groups.transpose(1, 2).flatten(0, 1)

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        return keep_top(score.flatten(), max(_kept(sparsity, score.numel()), 1)).view(score.shape)


class Global(Pattern):
    """Keeps the best weight of each layer, then the highest scores over all layers."""

    def check(self, sparsity: Sparsity) -> None:
        size = sum(shape.numel() for shape in self.shapes.values())
        if not isinstance(sparsity, dict) and (kept := _kept(sparsity, size)) < len(self.shapes):
            raise ValueError(
                f"A sparsity of {sparsity} keeps {kept} of {size} weights, which "
                f"would empty some of the {len(self.shapes)} layers. Lower it."
            )

    def choose(self, scores: Mask, sparsity: Sparsity) -> Mask:
        if isinstance(sparsity, dict):
            return super().choose(scores, sparsity)
        device = next(iter(scores.values())).device
        sizes = [score.numel() for score in scores.values()]
        flat = torch.cat([score.flatten().to(device) for score in scores.values()])
        for layer in flat.split(sizes):
            if not policy.reads_values_cheaply(device):
                layer.scatter_(0, layer.argmax(0, keepdim=True), torch.inf)
            elif (best := layer.amax()) < torch.inf:  # On the CPU, this is faster than `argmax`.
                layer[(layer == best).nonzero()[0]] = torch.inf
        kept = keep_top(flat, _kept(sparsity, len(flat))).split(sizes)
        pieces = zip(scores.items(), kept, strict=True)
        return {name: piece.view(s.shape).to(s.device, copy=True) for (name, s), piece in pieces}


class Row(Pattern):
    """Each output unit or channel keeps the same share of its inputs, and at least one."""

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        units = self._swapped(name, score)
        rows = units.flatten(1)
        kept = keep_top(rows, max(_kept(sparsity, rows.shape[1]), 1))
        return self._swapped(name, kept.reshape(units.shape)).contiguous()


class NOfM(Pattern):
    """Of each M neighbouring inputs to a unit, N are kept."""

    def __init__(
        self, n: int, m: int, weights: Mapping[str, Tensor], inventory: Inventory | None
    ) -> None:
        super().__init__(weights, inventory)
        self.n, self.m = n, m
        for name, weight in weights.items():
            if (inputs := self._swapped(name, weight.detach()).shape[1]) % m:
                fix = f"with exclude={name!r}" if inventory else "by leaving out its scores"
                raise ValueError(
                    f"{name!r} has {inputs} inputs, which do not divide into groups of {m}. "
                    f"Leave it dense {fix}."
                )

    def check(self, sparsity: Sparsity) -> None:
        for share in sparsity.values() if isinstance(sparsity, dict) else [sparsity]:
            if not math.isclose(share, 1 - self.n / self.m, abs_tol=5e-3):
                raise ValueError(
                    f'pattern="{self.n}:{self.m}" has a sparsity of {1 - self.n / self.m:.4g}, '
                    f"but got {share}. Pass that, or None."
                )

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        groups = self._swapped(name, score).movedim(1, -1).unflatten(-1, (-1, self.m))
        kept = keep_top(groups, max(_kept(sparsity, self.m), self.n))
        return self._swapped(name, kept.flatten(-2).movedim(-1, 1)).contiguous()


class Units(Pattern):
    """Each layer keeps its share of its output units or channels, whole, and at least one."""

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        units = self._swapped(name, score).movedim(0, -1)
        rows = units.flatten(0, -2)
        # A unit is out of the running only if all its weights are.
        out = rows == -torch.inf
        totals = rows.masked_fill(out, 0).sum(0).masked_fill(out.all(0), -torch.inf)
        kept = keep_top(totals, max(_kept(sparsity, len(totals)), 1))
        return self._swapped(name, kept.expand_as(units).movedim(-1, 0)).contiguous()

    def complete(self, mask: Mask) -> Mask:
        """Also prune each pruned unit's bias, so that the unit outputs zero."""
        if (inventory := self.inventory) is None:
            return mask
        completed = {}
        for name, kept in mask.items():
            completed[name] = kept
            units = self._swapped(name, kept).flatten(1).any(1)
            before, _, after = name.removesuffix("_orig").rpartition("weight")
            bias = inventory.aliases.get(f"{before}bias{after}", "")
            if bias in inventory.parameters and inventory.tensors[bias].shape == units.shape:
                completed[bias] = units
        return completed


_BY_NAME = {"global": Global, "layer": Pattern, "row": Row, "units": Units}


def fixed_sparsity(pattern: str) -> float | None:
    """The one sparsity that an N:M pattern has."""
    sizes = _group_sizes(pattern)
    return 1 - sizes[0] / sizes[1] if sizes else None


def make_pattern(
    pattern: str, weights: Mapping[str, Tensor], inventory: Inventory | None
) -> Pattern:
    sizes = _group_sizes(pattern)
    if not (sizes or (isinstance(pattern, str) and pattern in _BY_NAME)):
        raise ValueError(
            "pattern must be 'global', 'layer', 'row', 'units' or N:M such as '2:4', "
            f"but got {pattern!r}. `find_mask` also takes 'groups'."
        )
    for name, weight in weights.items():
        if weight.ndim < 2 and pattern not in ("global", "layer"):
            raise ValueError(
                f"pattern={pattern!r} needs an axis of outputs and one of inputs, "
                f"but {name!r} has shape {list(weight.shape)}."
            )
    return NOfM(*sizes, weights, inventory) if sizes else _BY_NAME[pattern](weights, inventory)


def _group_sizes(pattern: object) -> tuple[int, int] | None:
    if not (
        isinstance(pattern, str) and (match := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", pattern))
    ):
        return None
    n, m = int(match[1]), int(match[2])
    if not 0 < n <= m:
        raise ValueError(f'pattern="{n}:{m}" keeps N of every M, so it needs 0 < N <= M.')
    return n, m
