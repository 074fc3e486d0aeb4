"""Turning scores into masks with an exact number of kept entries, in a given pattern."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing, warn
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import Mask
from hyperloss._core.numerics import widest_float
from hyperloss._engine import policy
from hyperloss.pruning._axes import Axes, declared_axes, outputs_first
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
    return scores if scores.is_floating_point() else scores.to(widest_float(scores.device))


def check_ranked(layer: str, scores: Tensor, eligible: Tensor, kept: Tensor) -> None:
    """Raise if `kept` prunes any of a layer whose `eligible` scores are all the same."""
    top = as_float(scores).masked_fill(~eligible, -torch.inf).amax()
    if ((scores == top) | ~eligible).all() and eligible.sum() > 1 and (eligible & ~kept).any():
        raise ValueError(
            f"Every score of {layer} is {float(top):g}, so nothing says what to keep. Scores "
            "vanish if a layer starts at zero, if the loss does not depend on it, or if the loss "
            "is at its minimum, as when the targets are the module's own outputs. Leave the layer "
            "dense with `exclude`, or use another loss or method."
        )


def _kept(sparsity: float, size: int) -> int:
    return round((1 - sparsity) * size)


def _keep_share(scores: Tensor, sparsity: float, least: int = 1) -> Tensor:
    """As `keep_top`, with the share to prune in place of the count."""
    return keep_top(scores, max(_kept(sparsity, scores.shape[-1]), least))


class Pattern:
    """Each layer keeps its share of its weights, and at least one.

    Args:
        weights: Those to prune, or tensors of their shapes.
        inventory: Of their module, if there is one.
        axes: Those of each weight, for the patterns that tell inputs from outputs.
    """

    def __init__(self, weights: Mask, inventory: Inventory | None, axes: dict[str, Axes]) -> None:
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.inventory, self.axes = inventory, axes

    def check(self, sparsity: Sparsity) -> None:
        """Raise if no mask of this pattern has that sparsity."""

    def choose(self, scores: Mask, sparsity: Sparsity) -> Mask:
        """One mask, from one score for each weight. Higher means keep."""
        shares = sparsity if isinstance(sparsity, dict) else dict.fromkeys(scores, sparsity)
        return {name: self._choose(name, scores[name], shares[name]) for name in self.shapes}

    def complete(self, mask: Mask) -> Mask:
        """`mask`, with entries for any other parameters that are pruned along with its weights."""
        return mask

    def _choose(self, name: str, score: Tensor, sparsity: float) -> Tensor:
        return _keep_share(score.flatten(), sparsity).view(score.shape)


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
        axes = self.axes[name]
        mask = torch.empty(score.shape, dtype=torch.bool, device=score.device)
        units, inputs = axes.by_unit(score), len(axes.inputs)
        kept = self._of_units(units.reshape(*units.shape[: units.ndim - inputs + 1], -1), sparsity)
        axes.by_unit(mask).copy_(kept.reshape(units.shape))
        return mask

    def _of_units(self, scores: Tensor, sparsity: float) -> Tensor:
        """From scores of shape `[groups, *units, inputs, kernel]`."""
        return _keep_share(scores.flatten(-2), sparsity)


class NOfM(Row):
    """Of each M neighbouring inputs to a unit, N are kept. Weights that do not fit are left out."""

    def __init__(self, n: int, m: int, weights: Mask, axes: dict[str, Axes]) -> None:
        inputs = {name: axes[name].count_inputs(weight) for name, weight in weights.items()}
        if odd := [f"{name!r} has {count} inputs" for name, count in inputs.items() if count % m]:
            why = f"{', '.join(odd)}, which do not divide into groups of {m}."
            if len(odd) == len(weights):
                raise ValueError(f'pattern="{n}:{m}" fits no weight that may be pruned: {why}')
            warn(f'pattern="{n}:{m}" leaves some weights dense: {why}', UserWarning)
        fitting = {name: weight for name, weight in weights.items() if not inputs[name] % m}
        super().__init__(fitting, None, axes)
        self.n, self.m = n, m

    def check(self, sparsity: Sparsity) -> None:
        for share in sparsity.values() if isinstance(sparsity, dict) else [sparsity]:
            if not math.isclose(share, 1 - self.n / self.m, abs_tol=5e-3):
                raise ValueError(
                    f'pattern="{self.n}:{self.m}" has a sparsity of {1 - self.n / self.m:.4g}, '
                    f"but got {share}. Pass that, or None."
                )

    def _of_units(self, scores: Tensor, sparsity: float) -> Tensor:
        groups = scores.mT.unflatten(-1, (-1, self.m))
        return _keep_share(groups, sparsity, least=self.n).flatten(-2).mT


class WholeUnits(Row):
    """Each layer or expert keeps its share of its output units or channels, and at least one."""

    def _of_units(self, scores: Tensor, sparsity: float) -> Tensor:
        rows = scores.flatten(-2).flatten(0, 1)
        # A unit is out of the running only if all its weights are.
        out = rows == -torch.inf
        totals = rows.masked_fill(out, 0).sum(-1).masked_fill(out.all(-1), -torch.inf)
        return _keep_share(totals, sparsity)[..., None].expand_as(rows)

    def complete(self, mask: Mask) -> Mask:
        """Also prune each pruned unit's bias, so that the unit outputs zero."""
        if (inventory := self.inventory) is None:
            return mask
        completed = {}
        for name, kept in mask.items():
            completed[name] = kept
            axes, plain = self.axes[name], name.removesuffix("_orig")
            units = axes.by_unit(kept).flatten(-len(axes.inputs)).any(-1).flatten(0, 1)
            before, found, after = plain.rpartition("weight")
            bias = inventory.aliases.get(f"{before}bias{after}" if found else f"{plain}_bias", "")
            if bias in inventory.parameters and inventory.tensors[bias].shape == units.shape:
                completed[bias] = units
        return completed


_BY_NAME = {"global": Global, "layer": Pattern, "row": Row, "units": WholeUnits}


def fixed_sparsity(pattern: str) -> float | None:
    """The one sparsity that an N:M pattern has."""
    sizes = _group_sizes(pattern)
    return 1 - sizes[0] / sizes[1] if sizes else None


def make_pattern(
    pattern: str,
    weights: Mask,
    inventory: Inventory | None,
    observe: Callable[[list[str]], dict[str, Axes]] | None = None,
) -> Pattern:
    """`observe` finds the axes of weights by running the module, if there is data for that."""
    sizes = _group_sizes(pattern)
    if not (sizes or (isinstance(pattern, str) and pattern in _BY_NAME)):
        raise ValueError(
            "pattern must be 'global', 'layer', 'row', 'units' or N:M such as '2:4', "
            f"but got {pattern!r}. `find_mask` also takes 'groups'."
        )
    if pattern in ("global", "layer"):
        return _BY_NAME[pattern](weights, inventory, {})
    for name, weight in weights.items():
        if weight.ndim < 2:
            raise ValueError(
                f"pattern={pattern!r} needs an axis of outputs and one of inputs, "
                f"but {name!r} has shape {list(weight.shape)}."
            )
    if inventory is None:  # Three axes may be a convolution's, or those of fused experts.
        axes = {name: outputs_first(w.ndim) for name, w in weights.items() if w.ndim != 3}
    else:
        axes = declared_axes(inventory, weights)
        for name in axes if pattern == "units" else ():
            if isinstance(inventory.owners[name], nn.Embedding | nn.EmbeddingBag):
                axes[name] = Axes((0,))  # Its units are its features, and not its tokens.
    if observe and (unknown := [name for name in weights if name not in axes]):
        axes |= observe(unknown)
    if unknown := [name for name in weights if name not in axes]:
        if inventory is None:
            fix = "Pass `module`."
        elif observe:
            fix = "On the first batch, they enter no matrix product, or several kinds."
        else:
            fix = "Give `find_mask` a loader, so that it can watch them in use."
        raise ValueError(
            f"pattern={pattern!r} must know which axis counts the inputs of {listing(unknown)}. "
            f'{fix} You can also leave them dense, as with `exclude`, or use pattern="layer".'
        )
    if sizes:
        return NOfM(*sizes, weights, axes)
    return _BY_NAME[pattern](weights, inventory, axes)


def _group_sizes(pattern: object) -> tuple[int, int] | None:
    match = isinstance(pattern, str) and re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", pattern)
    if not match:
        return None
    n, m = int(match[1]), int(match[2])
    if not 0 < n <= m:
        raise ValueError(f'pattern="{n}:{m}" keeps N of every M, so it needs 0 < N <= M.')
    return n, m
