"""The groups of a module: its units that can go, sorted into those that are alike."""

import re
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory, unwrapped
from hyperloss._core.selection import Selection, select_names
from hyperloss._editing.resize.check import Checker, failing
from hyperloss._editing.resize.draft import Draft, check_unmasked
from hyperloss._editing.resize.edit import Edit
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.units import Units
from hyperloss._editing.resize.units.labels import Slot


class Catalogue:
    """Each group is tried out on a copy, so that `resize` can remove whatever is chosen from it.

    A *member* is one unit of a group, or several that must go together, as those of one group of a
    GroupNorm do. The members of all groups are numbered in one row, group after group. The number
    `size` stands for all the units that stay in any case.

    Attributes:
        module: A private copy, in eval mode.
        selected: The names of the parameters whose cost counts.
        sizes: The number of members of each group.
        slots: For each group, the slot of the first weight that makes its units.
        removable: For each group, whether all its members may go.
        left_out: For layers whose units belong to no group, the reason.
    """

    def __init__(
        self, module: nn.Module, example: Example, select: Selection, exclude: Selection
    ) -> None:
        inventory = Inventory(module := unwrapped(module))
        check_unmasked(inventory)
        self.selected = set(select_names(inventory, select))
        excluded = [] if exclude is None else select_names(inventory, exclude, "exclude")
        draft = Draft(module, example)
        self.module, self.example = draft.module.requires_grad_(False), draft.example
        self.in_eval = draft.in_eval
        self.units = units = Units(self.module, self.example)
        self.checker = Checker(self.module, self.example)
        self.left_out = dict.fromkeys(units.idle(), "they did not run on the example")
        # The pieces of a chunk stay equally wide if they lose the units at the same places.
        self._merged = units.tied([*units.normalized, *(pieces.T for pieces in units.chunks)])
        self._writers = [slot for slot in units.slots if slot in units.writers]

        unwanted = [s for s in self._writers if s.name not in self.selected or s.name in excluded]
        able = self._flags([units.slots[slot] for slot in self._writers])
        able &= ~self._flags([units.slots[slot] for slot in unwanted])
        for members, why in units.fixed:
            self._leave_out(able & (fixed := self._flags([members])), why)
            able &= ~fixed
        able &= self._flags([units.slots[slot] for slot in units.readers])
        families = self._that_can_shrink(units.families(able, self._merged))
        found = []
        for family, can_go in zip(families, self._that_can_go(families), strict=True):
            if can_go or len(family) > 1:
                found.append((family, can_go))
            else:
                self._leave_out(units.flags([family]), "they can only go all together")
        found.sort(key=lambda pair: self._writers.index(self._first_writer(pair[0])))

        self.sizes, self.removable = [len(f) for f, _ in found], [can_go for _, can_go in found]
        self.slots = [self._first_writer(family) for family, _ in found]
        self.names = [slot.layer for slot in self.slots]
        self.size = sum(self.sizes)
        numbers = torch.full([units.count], self.size, device="cpu")
        in_order = torch.cat([numbers[:0], *(family for family, _ in found)])
        numbers[in_order] = torch.arange(self.size, device="cpu")
        self._numbers = numbers[self._merged]
        self.group_of = torch.repeat_interleave(torch.tensor([*self.sizes, 1], device="cpu"))

    def members(self, units: Tensor) -> Tensor:
        """The member that each of these units belongs to."""
        return self._numbers[units]

    def stays(self, keep: Tensor) -> Tensor:
        """For each unit, whether it stays if these members are kept."""
        return torch.cat([keep, keep.new_ones(1)])[self._numbers]

    def counts(self, keep: Tensor) -> Tensor:
        """How many members each group keeps."""
        return torch.stack([part.sum() for part in keep.split(self.sizes)])

    def slot_members(self) -> dict[Slot, Tensor]:
        """For each axis of a parameter that has any members, the member at each index."""
        parameters = self.units.inventory.parameters
        found = {s: self.members(u) for s, u in self.units.slots.items() if s.name in parameters}
        return {slot: members for slot, members in found.items() if (members < self.size).any()}

    def widths(self) -> list[int]:
        """For each group, how many outputs of its first layer one member has."""
        starts = torch.tensor([0, *self.sizes], device="cpu").cumsum(0)
        slots = self.units.slots
        readers = [self.members(slots[slot]) for slot in slots if slot in self.units.readers]
        found = []
        for slot, start in zip(self.slots, starts, strict=False):
            # A fused layer has several rows for a unit, and a flattened input several columns.
            counts = [int((m == start).sum()) for m in (self.members(slots[slot]), *readers)]
            found.append(min(count for count in counts if count))
        return found

    def edit(self, keep: Tensor) -> Edit:
        """The checked edit that removes the members which `keep` does not flag."""
        return self.checker.complete(Edit(self.units, self.stays(keep)), exact=True)

    def _flags(self, units: Sequence[Tensor]) -> Tensor:
        return self.units.flags(self._merged[some] for some in units)

    def _first_writer(self, family: Tensor) -> Slot:
        flags = self.units.flags([family])[self._merged]
        return next(slot for slot in self._writers if flags[self.units.slots[slot]].any())

    def _leave_out(self, flags: Tensor, why: str) -> None:
        if flags.any():
            self.left_out.setdefault(self._first_writer(flags.nonzero()[:, 0]).layer, why)

    def _without(self, parts: Sequence[Tensor]) -> Edit:
        return Edit(self.units, ~self.units.flags(parts)[self._merged])

    def _attempt(self, parts: Sequence[Tensor]) -> None:
        self.checker.complete(self._without(parts), exact=True)

    def _that_can_shrink(self, families: list[Tensor]) -> list[Tensor]:
        """Each loses a random part, and keeps two members if it can, since one would broadcast.

        Neighbours lose different numbers, in one block and from one block to the next. That shows
        any sizes which the code needs to be equal.
        """
        generator, parts = torch.Generator().manual_seed(0), []
        roles = [re.sub(r"\d+", "*", self._first_writer(family).name) for family in families]
        for number, (family, role) in enumerate(zip(families, roles, strict=True)):
            turn, least = roles.index(role) + roles[:number].count(role), max(len(family) // 3, 1)
            count = min(least + turn % max(len(family) - 1 - least, 1), len(family) - 1)
            order = torch.randperm(len(family), generator=generator, device="cpu")
            parts.append(family[order[:count]])
        failures = failing(parts, self._attempt)
        for index, error in failures.items():
            self._leave_out(self.units.flags([families[index]]), error[0].lower() + error[1:-1])
        return [family for index, family in enumerate(families) if index not in failures]

    def _that_can_go(self, families: list[Tensor]) -> list[bool]:
        likely = []
        for index, family in enumerate(families):
            with suppress(ValueError):  # This costs no run of the module.
                self._without([family])
                likely.append(index)
        failures = failing([families[index] for index in likely], self._attempt)
        able = {index for place, index in enumerate(likely) if place not in failures}
        return [index in able for index in range(len(families))]
