"""Choosing the members of highest score for their cost, within a budget."""

import bisect
import math
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss._editing.resize import layers, pretrained
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.costs import Cost
from hyperloss.pruning._patterns import check_ranked
from hyperloss.pruning._problem import check_finite

TOLERANCE = 0.01  # By which share of the budget a mask may fall short of it.


class Budget:
    """Groups shrink in steps between allowed sizes. A *chain* is groups that keep the same size.

    Args:
        multiple: Each pruned width must be a multiple of this.
        uniform: Whether groups that have the same place in different blocks keep the same size.
    """

    def __init__(self, catalogue: Catalogue, cost: Cost, multiple: int, uniform: bool) -> None:
        self.catalogue, self.cost, self.multiple = catalogue, cost, multiple
        widths = catalogue.widths()
        chains: dict[Any, list[int]] = {}
        experts = catalogue.expert_groups()
        for group, (name, size) in enumerate(zip(catalogue.names, catalogue.sizes, strict=True)):
            without_block_number = re.sub(r"(^|\.)\d+(?=\.)", r"\1*", name, count=1)
            # The loss that balances the experts' load needs as many of them in every block.
            key = (without_block_number, size) if uniform or group in experts else group
            chains.setdefault(key, []).append(group)
        self.chains, self.allowed = list(chains.values()), []
        for first, *_ in self.chains:
            size, step = catalogue.sizes[first], multiple // math.gcd(multiple, widths[first])
            step = math.lcm(1 if first in experts else step, catalogue.steps[first])
            sizes = [n for n in range(step, size, step) if n >= catalogue.fewest[first]]
            self.allowed.append([0] * (catalogue.removable[first] and not uniform) + sizes + [size])
        self._chain_of = torch.empty(len(widths), dtype=torch.long, device="cpu")
        for number, chain in enumerate(self.chains):
            self._chain_of[chain] = number
        if uniform:
            self._keep_config_true(widths)
        self.smallest = self._counts([0] * len(self.chains))
        self.least = cost(self.smallest)

    def choose(self, scores: Tensor, eligible: Tensor, goal: float) -> Tensor:
        """Flags the `eligible` members that stay, at a cost of at most `goal`."""
        check_finite({"the groups": scores})
        parts = scores.double().masked_fill(~eligible, -torch.inf).split(self.catalogue.sizes)
        orders = [part.argsort(descending=True, stable=True) for part in parts]
        for group, rows in self.catalogue.rows.items():  # The best of each row, then the next.
            within = parts[group][rows].argsort(descending=True, stable=True)
            orders[group] = rows.gather(1, within).T.flatten()
        now = self.catalogue.counts(eligible)
        slopes = self.cost.slopes(now.clamp(min=1))
        # For each chain, what each step up is worth for its cost. These fall from step to step.
        worths = []
        for chain, allowed in zip(self.chains, self.allowed, strict=True):
            sizes = torch.tensor([n for n in allowed if n <= now[chain].min()], device="cpu")
            total = torch.stack([parts[group][orders[group]] for group in chain]).sum(0)
            sums = torch.cat([slopes.new_zeros(1), total.cumsum(0)])[sizes]
            worth = sums.diff() / (sizes.diff() * slopes[chain].sum())
            worths.append(worth.nan_to_num(torch.inf, torch.inf).cummin(0).values)
        owners = torch.repeat_interleave(torch.tensor([len(w) for w in worths], device="cpu"))
        order = owners[torch.cat(worths).sort(descending=True, stable=True).indices]

        def steps(count: int) -> list[int]:
            return order[:count].bincount(minlength=len(worths)).tolist()

        count = bisect.bisect_right(
            range(len(order) + 1), goal, key=lambda n: self._cost_of(steps(n))
        )
        taken, full = steps(count := max(count - 1, 0)), set()
        for number in order[count:].tolist():  # Cheaper steps may still fit.
            if number not in full:
                taken[number] += 1
                if self._cost_of(taken) > goal:
                    taken[number] -= 1
                    full.add(number)
        if self._cost_of(taken) < (1 - TOLERANCE) * goal:
            taken = self._traded(taken, worths, goal)
        counts = self._counts(taken)
        keep = torch.cat([own.argsort() < n for own, n in zip(orders, counts, strict=True)])
        self._check_ranked(scores, eligible, keep)
        return keep

    def _check_ranked(self, scores: Tensor, eligible: Tensor, keep: Tensor) -> None:
        """Pruning may cut off a group, which then rightly scores zero. It may not cut off all."""
        names, sizes = list(map(repr, self.catalogue.names)), self.catalogue.sizes
        if not eligible.all() or not scores.any():
            names, sizes = ["all groups"], [len(scores)]
        pieces = [tensor.split(sizes) for tensor in (scores, eligible, keep)]
        for name, *parts in zip(names, *pieces, strict=True):
            check_ranked(name, *parts)

    def _traded(self, taken: list[int], worths: list[Tensor], goal: float) -> list[int]:
        """Fill the budget by keeping one step that does not fit, and dropping smaller ones."""
        options, least = [], (1 - TOLERANCE) * goal
        for up in [chain for chain, steps in enumerate(taken) if steps < len(worths[chain])]:
            other = [steps + (chain == up) for chain, steps in enumerate(taken)]
            able = {chain for chain, steps in enumerate(taken) if steps and chain != up}
            lost = 0.0
            while able and (before := self._cost_of(other)) > goal:
                down = min(able, key=lambda chain: float(worths[chain][other[chain] - 1]))
                other[down] -= 1
                if (after := self._cost_of(other)) < least:
                    other[down] += 1
                else:
                    lost += float(worths[down][other[down]]) * (before - after)
                if after < least or not other[down]:
                    able.remove(down)
            if self._cost_of(other) <= goal:
                options.append((lost, other))
        return min(options)[1] if options else taken

    def _cost_of(self, taken: list[int]) -> float:
        return self.cost(self._counts(taken))

    def _counts(self, taken: list[int]) -> Tensor:
        sizes = [allowed[steps] for allowed, steps in zip(self.allowed, taken, strict=True)]
        return torch.tensor(sizes, device="cpu")[self._chain_of]

    def _keep_config_true(self, widths: list[int]) -> None:
        """For a Hugging Face model, allow only the sizes that its config can state."""
        for path, model in pretrained.models_in(self.catalogue.module):
            for number, chain in enumerate(self.chains):
                if not self.catalogue.names[chain[0]].startswith(layers.key(path, "")):
                    continue
                *smaller, whole = self.allowed[number]
                is_stated = partial(self._is_stated, model, chain)
                if widths[chain[0]] > 1:  # Heads, whose number a config may restrict.
                    smaller = list(filter(is_stated, smaller))
                elif smaller and not is_stated(smaller[-1]):
                    smaller = []
                self.allowed[number] = [*smaller, whole]

    def _is_stated(self, model: Any, chain: list[int], size: int) -> bool:
        """Whether the config can state the model's shapes, with this chain cut down to `size`."""
        keep = [
            torch.arange(whole, device="cpu") < (size if group in chain else whole)
            for group, whole in enumerate(self.catalogue.sizes)
        ]
        stays, units = self.catalogue.stays(torch.cat(keep)), self.catalogue.units
        shapes = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            shape, name = list(tensor.shape), units.inventory.names.get(id(tensor))
            for slot, along in units.slots.items():
                if slot.name == name:
                    shape[slot.axis] = int(stays[along].sum())
            shapes[key] = tuple(shape)
        return pretrained.config_changes(model, pretrained.as_merged(shapes)) is not None
