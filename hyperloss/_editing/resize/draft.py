"""The copy on which a resize is worked out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import check_count, listing
from hyperloss._core.factors import spread
from hyperloss._core.inventory import Inventory, copy_module
from hyperloss._core.masks import check_finite, check_masks, pruned_names
from hyperloss._core.sets import resolve_names
from hyperloss._editing.resize import check, layers, masked
from hyperloss._editing.resize.edit import Edit, addition, carried, removal
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.graph import INPUT, Graph
from hyperloss._editing.resize.layers import Place
from hyperloss._editing.surgery import Change


class Draft:
    """A copy of the module, and the edits applied to it so far."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        self.module, self.example = copy_module(module).eval(), example
        self.edits: list[Edit] = []
        self.module.zero_grad()
        try:
            with torch.no_grad():
                example.run(self.module)
        except Exception as error:
            raise ValueError(f"The module does not run on example_input: {error}") from error
        # A layer that runs in train mode only, such as an auxiliary head, must follow too.
        training = example.in_mode(training=True)
        with torch.no_grad():
            if check.layers_run(self.module, training) > check.layers_run(self.module, example):
                self.example = training

    def follow(self, mask: Mapping[str, Tensor]) -> None:
        inventory = Inventory(self.module)
        if pruned_names(inventory):
            raise ValueError("The module has a mask applied. Call `pruning.make_permanent` first.")
        named = resolve_names(mask, inventory, "mask")
        check_masks(named, inventory, stacked=False)
        check_finite(named)
        for name, kept in named.items():
            inventory.parameters[name].mul_(spread(kept, inventory.parameters[name]))
        expected = self.example.in_mode(training=False).run(self.module)
        self._make(removal(self.module, self.example, masked.empty_out(self.module, self.example)))
        actual = self.example.in_mode(training=False).run(self.module)
        if not all(map(check.agree, actual, expected)):
            raise ValueError("Removing the mask's empty units would change the module's outputs.")

    def shrink(self, wanted: dict[Place, Any]) -> None:
        unwanted = {root: _others(root, index, self._width(root)) for root, index in wanted.items()}
        graph = Graph(self.module, self.example) if any(unwanted.values()) else None
        removed: dict[Place, set[int]] = {}
        for root, units in unwanted.items():
            for place, pairs in graph.links(root).items() if graph and units else ():
                removed.setdefault(place, set()).update(i for i, unit in pairs if unit in units)
        for root, units in unwanted.items():
            if lost := sorted(removed.get(root, set()) & set(range(self._width(root))) - units):
                raise ValueError(
                    f"{root.name!r} is to keep units {listing(lost)}, but they are tied to units "
                    "that go, by a residual sum or the like. Keep the same ones in both."
                )
        self._make(removal(self.module, self.example, removed))

    def grow(self, counts: dict[Place, int]) -> None:
        for root, count in counts.items():
            check_count(f"grow[{root.name!r}]", count, 0)
        goals = {root: self._width(root) + count for root, count in counts.items()}
        for root, goal in goals.items():
            # The layer may have grown already, along with one that it is summed with.
            if (count := goal - self._width(root)) > 0:
                links = Graph(self.module, self.example).links(root)
                self._make(addition(self.module, self.example, root, links, count))
        if mismatched := [root.name for root, goal in goals.items() if self._width(root) != goal]:
            raise ValueError(
                f"{listing(mismatched)} is tied to a layer that is to grow by another number."
            )

    def cuts(self) -> dict[str, list[tuple[int, list[int]]]]:
        """For each tensor whose units change, the axis and the sources of each edit."""
        cuts: dict[str, list[tuple[int, list[int]]]] = {}
        for edit in self.edits:
            for name, axis, place in edit.cuts(self.module):
                cuts.setdefault(name, []).append((axis, edit.sources[place]))
        return cuts

    def changes(self, inventory: Inventory) -> list[Change]:
        cuts = self.cuts()

        def carry(name: str, values: Tensor) -> Tensor:
            for cut in cuts.get(name, ()):
                values = carried(values, *cut)
            return values

        new = Inventory(self.module).tensors
        changed = [n for n, p in inventory.parameters.items() if n in cuts or not p.equal(new[n])]
        changed += [name for name in inventory.buffers if name in cuts]
        return [Change(n, inventory.tensors[n], new[n], partial(carry, n)) for n in changed]

    def _make(self, edit: Edit) -> None:
        if edit.sources:
            check.check(self.module, self.example, edit)
            edit.apply(self.module)
            self.example = edit.example_after(self.example)
            self.edits.append(edit)

    def _width(self, root: Place) -> int:
        if root == INPUT and self.example.features is not None:
            return self.example.features.shape[self.example.axis]
        return layers.width(self.module.get_submodule(root.name)) or 0


def _others(root: Place, index: Any, size: int) -> set[int]:
    """The units that `index` leaves out."""
    left_out = torch.ones(size, dtype=torch.bool, device="cpu")
    try:
        index = sorted(index) if isinstance(index, set | tuple) else index
        left_out[index.cpu() if isinstance(index, Tensor) else index] = False
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        what = "keep_inputs" if root == INPUT else f"keep[{root.name!r}]"
        fix = " To choose pixels, flatten example_input." if root == INPUT else ""
        raise ValueError(f"{what} is not an index of its {size} units: {error}.{fix}") from None
    return set(left_out.nonzero()[:, 0].tolist())
