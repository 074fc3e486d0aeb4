"""The groups of a module: its units that can go, sorted into those that are alike."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory, unwrapped
from hyperloss._core.selection import Selection, select_names
from hyperloss._editing.resize import layers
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

    Args:
        exact: Whether to offer only units that a mask can stand for. Otherwise, those that pass
            through a norm and whole experts are offered too.
        query_heads: Whether the members of a grouped-query attention are its heads of queries.

    Attributes:
        module: A borrowed copy, in eval mode.
        selected: The names of the parameters whose cost counts.
        sizes: The number of members of each group.
        slots: For each group, the slot of the first weight that makes its units.
        removable: For each group, whether all its members may go.
        is_exact: For each group, whether a mask can stand for its removal.
        steps: For each group, the number of which its size must be a multiple.
        fewest: For each group, how many members it must keep, unless all go.
        rows: For groups of query heads, a table of their places. Each row loses as many.
        left_out: For layers whose units belong to no group, the reason.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Example,
        select: Selection,
        exclude: Selection,
        *,
        exact: bool = True,
        query_heads: bool = False,
    ) -> None:
        inventory = Inventory(module := unwrapped(module))
        check_unmasked(inventory)
        self.selected = set(select_names(inventory, select))
        excluded = [] if exclude is None else select_names(inventory, exclude, "exclude")
        self.draft = draft = Draft(module, example)
        self.module, self.example = draft.module, draft.example
        self.units = units = Units(self.module, self.example, query_heads)
        self.checker = Checker(self.module, self.example)
        self.left_out = dict.fromkeys(units.idle(), "they did not run on the example")
        for name, layer in self.module.named_modules():
            if layers.is_weighted(layer) and (problem := layers.why_unsupported(layer)):
                self.left_out[name] = f"they belong to a layer {problem}"
        # The pieces of a chunk stay equally wide if they lose the units at the same places.
        self._merged = units.tied([*units.normalized, *(pieces.T for pieces in units.chunks)])
        self._writers = [slot for slot in units.slots if slot in units.writers]

        unwanted = [s for s in self._writers if s.name not in self.selected or s.name in excluded]
        able = self._flags([units.slots[slot] for slot in self._writers])
        able &= ~self._flags([units.slots[slot] for slot in unwanted])
        adapters = _adapter_weights(inventory)
        others = self._flags([units.slots[s] for s in self._writers if s.name not in adapters])
        self._leave_out(able & ~others, "they are the rank of an adapter, which its config states")
        able &= others & ~self._flags([shared.keys for shared in units.shared])
        self._mixed = self._flags([m for m, why in units.fixed if why in units.mixers])
        for members, why in units.fixed:
            if exact or why not in units.mixers:
                self._leave_out(able & (fixed := self._flags([members])), why)
                able &= ~fixed
        read = [units.slots[slot] for slot in units.readers]
        able &= self._flags([*read, *(experts.units for experts in units.experts)])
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
        self.is_exact = [not self._mixed[family].any() for family, _ in found]
        tables = [self._rows(family) for family, _ in found]
        self.rows = {group: table for group, table in enumerate(tables) if len(table) > 1}
        self.steps = [self._step(family) for family, _ in found]
        self.fewest = [self._fewest(family) for family, _ in found]

    def members(self, units: Tensor) -> Tensor:
        """The member that each of these units belongs to."""
        return self._numbers[units]

    def expert_groups(self) -> set[int]:
        """The numbers of the groups whose members are whole experts."""
        return {int(self.group_of[self.members(each.units[0])]) for each in self.units.experts}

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
        return self._checked(Edit(self.units, self.stays(keep)))

    def _checked(self, edit: Edit) -> Edit:
        return self.checker.complete(edit, exact=bool(edit.copies[self._mixed].all()))

    def _rows(self, family: Tensor) -> Tensor:
        for shared in self.units.shared:
            if (queries := self._merged[shared.queries]).flatten().sort().values.equal(family):
                return torch.searchsorted(family, queries)
        return torch.arange(len(family), device="cpu")[None]

    def _step(self, family: Tensor) -> int:
        """torch's grouped product needs rows of whole 16 bytes, in any dtype that experts get."""
        inventory, slots = self.units.inventory, self.units.slots
        is_stacked = any(
            torch.isin(family[0], slots[slot])
            for slot in self.units.readers
            if inventory.tensors[slot.name].ndim == 3
            if not layers.is_weighted(inventory.owners[slot.name])
        )
        return 8 if is_stacked and not len(family) % 8 else len(self._rows(family))

    def _fewest(self, family: Tensor) -> int:
        return max([1, *(e.fewest for e in self.units.experts if torch.isin(family[0], e.units))])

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

    def _that_can_shrink(self, families: list[Tensor]) -> list[Tensor]:
        """The families that pass a trial edit, in which each loses a random part.

        Each keeps two members if it can, since one would broadcast. Neighbours lose different
        numbers, in one block and from one block to the next, to show sizes that must be equal.
        """
        generator, parts = torch.Generator().manual_seed(0), []
        roles = [*map(self._role, families)]
        for number, (family, role) in enumerate(zip(families, roles, strict=True)):
            size, rows = len(family) // (step := self._step(family)), self._rows(family)
            turn, least = roles.index(role) + roles[:number].count(role), max(size // 3, 1)
            count = min(least + turn % max(size - 1 - least, 1), size - self._fewest(family))
            order = torch.randperm(rows.shape[1], generator=generator, device="cpu")
            parts.append(family[rows[:, order[: count * step // len(rows)]].flatten()])
        failures = self._failing(parts, roles)
        for index, error in failures.items():
            self._leave_out(self.units.flags([families[index]]), error[0].lower() + error[1:-1])
        return [family for index, family in enumerate(families) if index not in failures]

    def _that_can_go(self, families: list[Tensor]) -> list[bool]:
        likely, queries = [], self._flags([shared.queries for shared in self.units.shared])
        for index, family in enumerate(families):
            if not (self._mixed[family].any() or queries[family].any()):
                with suppress(ValueError):  # This costs no run of the module.
                    self._without([family])
                    likely.append(index)
        parts = [families[index] for index in likely]
        failures = self._failing(parts, [*map(self._role, parts)])
        able = {index for place, index in enumerate(likely) if place not in failures}
        return [index in able for index in range(len(families))]

    def _role(self, family: Tensor) -> str:
        """A name that groups share if they have the same place in different blocks."""
        return re.sub(r"\d+(?=\.)", "*", self._first_writer(family).name)

    def _failing(self, parts: list[Tensor], roles: list[str]) -> dict[int, str]:
        """As `failing`, but quick where the parts of one role all fail, as they usually do."""
        places = {role: [i for i, r in enumerate(roles) if r == role] for role in roles}

        def attempt(chosen: list[list[int]]) -> None:
            self._checked(self._without([parts[index] for indices in chosen for index in indices]))

        kinds, found = [*places.values()], dict[int, str]()
        failures = failing(kinds, attempt)
        accepted = [kind for place, kind in enumerate(kinds) if place not in failures]
        for place, error in failures.items():
            kind, errors = kinds[place], dict.fromkeys(range(len(kinds[place])), error)

            def beside_accepted(indices: list[int]) -> None:
                attempt([*accepted, indices])

            # If the first and the last each fail alone, those between are taken to fail too.
            if len(kind) > 1 and len(failing([kind[0], kind[-1]], beside_accepted)) < 2:
                errors = failing(kind, beside_accepted)
            found |= {kind[index]: message for index, message in errors.items()}
            accepted.append([index for index in kind if index not in found])
        return found


def _adapter_weights(inventory: Inventory) -> set[str]:
    """Those that PEFT has put beside a layer."""
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    return {
        inventory.names[id(parameter)]
        for layer in inventory.modules.values()
        if isinstance(layer, kind)
        for name, parameter in layer.named_parameters()
        if not name.startswith("base_layer.")
    }
