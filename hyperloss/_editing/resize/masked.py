"""Removing the units that a mask has emptied, without changing the module's outputs.

A unit is empty if the mask zeroes every weight that reads it, or if all the weights that make it
are zero. In the second case it still outputs its bias, after any batch norm and activation. That
constant is folded into the next layer's bias. If that layer has no bias, or its zero padding makes
a constant count less at the borders, one empty unit is kept to carry all the constants.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.layers import TRANSPOSED
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.borrowing import change
from hyperloss._editing.resize.check import Checker, failing
from hyperloss._editing.resize.edit import Edit
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.units import Units
from hyperloss._editing.resize.units.labels import Slot

_ONLY_PARTLY = (
    "the mask leaves other weights of the same units, as in a residual sum or an attention head. "
    '`find_mask(..., pattern="groups")` masks them together'
)


class Emptying:
    """Finds the `edit` that removes a mask's empty units, and folds their constants into `module`.

    Args:
        module: A borrowed copy, whose weights are masked already.
        mask: Tensors that broadcast against the parameters.
    """

    def __init__(self, module: nn.Module, example: Example, mask: Mapping[str, Tensor]) -> None:
        self.units = units = Units(module, example, query_heads=True)
        self._reasons: list[tuple[Tensor, str]] = []
        self._masked = {
            s: zeros_along(units, s, mask[s.name]) for s in units.slots if s.name in mask
        }
        unread = self._in_all({slot: self._masked.get(slot) for slot in units.readers})
        tensors = units.inventory.tensors
        unwritten = self._in_all({s: zeros_along(units, s, tensors[s.name]) for s in units.writers})
        self.going = unread | unwritten
        for keys, queries, _ in units.shared:
            self.going[keys] = self.going[queries].all(1)
        for members, why in units.fixed:
            self._spare(units.flags([members]), why)
        constants = _Constants(units, example, self.going & unwritten & ~unread)
        self._spare(constants.varying, "the next layer cannot take over what they output")
        self._spare(constants.carriers, "each carries the constant outputs of the units that went")
        self._spare_parts()
        self.edit = self._feasible(Checker(module, example))
        constants.fold(self.going)

    def warning(self) -> str | None:
        """Says which masked units stay, and why."""
        units, counts = self.units, dict[str, dict[str, int]]()
        gone = {slot.name for slot, members in units.slots.items() if self.going[members].all()}
        for slot, masked in self._masked.items():
            is_scale = units.inventory.tensors[slot.name].ndim == 1 and "bias" not in slot.name
            has_units = is_scale or slot in units.writers or slot in units.readers
            if slot.name in gone or not has_units:
                continue
            staying = units.slots[slot][masked & ~self.going[units.slots[slot]]]
            for flags, why in [*self._reasons, (~self.going, _ONLY_PARTLY)] if len(staying) else ():
                if count := int(flags[staying].sum()):
                    found = counts.setdefault(why, {})
                    found[slot.layer] = max(count, found.get(slot.layer, 0))
                    staying = staying[~flags[staying]]
        lines = [
            f"- {sum(found.values())} in {listing(found, 3)}: {why.rstrip('.')}."
            for why, found in counts.items()
        ]
        more = [f"- More, for {len(lines) - 6} other reasons."] if len(lines) > 6 else []
        title = "Some masked units stay in the module, as zeros:"
        return "\n".join([title, *lines[:6], *more]) if lines else None

    def _in_all(self, flags: Mapping[Slot, Tensor | None]) -> Tensor:
        """The units that have an index in any of these slots, and are flagged at all of those."""
        slots = self.units.slots
        others = (slots[s] if own is None else slots[s][~own] for s, own in flags.items())
        return self.units.flags(slots[slot] for slot in flags) & ~self.units.flags(others)

    def _spare(self, flags: Tensor, why: str) -> bool:
        """Let these units stay. Returns whether any of them was to go."""
        if not (flags := flags & self.going).any():
            return False
        self._reasons.append((flags, why))
        self.going = self.going & ~flags
        return True

    def _spare_parts(self) -> None:
        """A GroupNorm's groups go whole, and the pieces of a chunk must stay equally wide."""
        units, changed = self.units, True
        while changed:
            changed = False
            for groups in units.normalized:
                partial = groups[~self.going[groups].all(1)]
                why = "only whole groups of a GroupNorm can go"
                changed |= self._spare(units.flags([partial]), why)
            for pieces in units.chunks:
                counts = self.going[pieces].cumsum(1)
                why = "the pieces of a `chunk` or `split` must stay equally wide"
                changed |= self._spare(units.flags([pieces[counts > counts[:, -1].min()]]), why)
            for keys, queries, _ in units.shared:
                stays = ~(self.going[keys] & self.going[queries].all(1))
                self._spare(units.flags([keys[stays]]), _ONLY_PARTLY)
                counts = self.going[queries[stays]].cumsum(1)
                fewest = min([queries.shape[1] - 1, *counts[:, -1].tolist()])
                why = "every head of keys must serve as many heads of queries"
                changed |= self._spare(units.flags([queries[stays][counts > fewest]]), why)

    def _feasible(self, checker: Checker) -> Edit:
        units, edits = self.units, [Edit(self.units, torch.ones_like(self.going))]

        def attempt(parts: list[Tensor]) -> None:
            edits.append(checker.complete(Edit(units, ~units.flags(parts)), exact=True))

        heads = [torch.cat([keys, queries.flatten()]) for keys, queries, _ in units.shared]
        rows = (table.reshape(1, -1) for table in (*units.chunks, *heads))
        together = units.tied([*units.normalized, *rows])
        families = units.families(self.going)
        kinds = units.tied(together[family][None] for family in families)[together]
        parts = [
            (self.going & (kinds == kind)).nonzero()[:, 0] for kind in kinds[self.going].unique()
        ]
        failures = failing(parts, attempt)
        # Where a layer cannot be emptied, all its units but one may still go.
        retried = False
        for index, error in failures.items():
            part = units.flags([parts[index]])
            emptied = [members[:1] for members in units.slots.values() if part[members].all()]
            retried |= self._spare(units.flags(emptied), f"one unit must stay. {error}")
        if retried:
            self._spare_parts()
            parts = [part[self.going[part]] for part in parts]
            failures = failing(parts, attempt)
        for index, error in failures.items():
            self._spare(units.flags([parts[index]]), error[0].lower() + error[1:])
        return edits[-1] if self.going.any() else edits[0]


def zeros_along(units: Units, slot: Slot, values: Tensor) -> Tensor:
    """For each index of the slot, whether `values` are all zero there."""
    rows = values.movedim(slot.axis, 0)
    return rows.reshape(len(rows), -1).any(1).logical_not().cpu().expand(len(units.slots[slot]))


class _Constants:
    """Folds away the constant outputs of units whose weights are all zero.

    Args:
        empty: Flags the units whose weights are all zero.

    Attributes:
        varying: Flags those of them that cannot be folded away.
        carriers: Flags those that must stay to carry the others' constants.
    """

    def __init__(self, units: Units, example: Example, empty: Tensor) -> None:
        inventory, self._empty = units.inventory, empty
        paths = {layer: path for path, layer in inventory.root.named_modules()}
        varying, readers = [], {}
        for slot, members in units.slots.items():
            if slot not in units.readers or not empty[members].any():
                continue
            layer = inventory.owners[slot.name]
            calls = units.recording.calls.get(paths[layer], [])
            # Every product with the weight must be a call of its layer, for the bias to be added.
            if layers.is_weighted(layer) and len(calls) == len(units.readers[slot]):
                readers[paths[layer]] = _Reader(layer, slot.axis, members)
            else:
                varying.append(members)
        # One example may be too small to show that a unit varies.
        for run in (example, example.shifted()) if readers else ():
            run.watch(inventory.root, readers, lambda path, args, _: readers[path].observe(args[0]))
        self._readers = list(readers.values())
        self.varying = empty & units.flags([*varying, *(r.varying() for r in self._readers)])
        carriers = [reader.choose_carrier(empty & ~self.varying) for reader in self._readers]
        self.carriers = units.flags(carriers)

    def fold(self, going: Tensor) -> None:
        for reader in self._readers:
            reader.take_over(going & self._empty)


class _Reader:
    """A layer that takes some units as input. `members` has the unit of each of its columns."""

    def __init__(self, layer: Any, axis: int, members: Tensor) -> None:
        self.layer, self.axis, self.members = layer, axis, members
        self.inputs: list[Tensor] = []
        self.carrier: int | None = None

    def observe(self, input: Tensor) -> None:
        input = input.movedim(layers.channel_axis(self.layer), 0)
        self.inputs.append(input.reshape(len(input), -1).clone())

    @property
    def constants(self) -> Tensor:
        return self.inputs[0][:, 0]

    def varying(self) -> Tensor:
        steady = torch.cat(self.inputs, 1).isclose(self.constants[:, None]).all(1)
        return self.members[~steady.cpu()]

    def choose_carrier(self, going: Tensor) -> Tensor:
        """The unit that must stay to carry the constants, if the bias cannot; or no unit."""
        layer, sizes = self.layer, self.constants.abs().cpu() * going[self.members]
        padding = layer.padding if getattr(layer, "padding_mode", "") == "zeros" else "valid"
        padded = isinstance(layer, TRANSPOSED) or (padding != "valid" and any(padding))
        if not sizes.any() or (layer.bias is not None and not padded):
            return self.members[:0]
        self.carrier = int(sizes.argmax())
        return self.members[self.carrier]

    def take_over(self, going: Tensor) -> None:
        columns = going[self.members].nonzero()[:, 0].tolist()
        for parameter in self.layer.parameters(recurse=False):
            change(parameter, Tensor.clone)
        weight = self.layer.weight.transpose(1, self.axis)
        total = weight[:, columns].movedim(1, -1) @ self.constants[columns]
        if self.carrier is not None:
            weight[:, self.carrier] += total / self.constants[self.carrier]
        elif self.layer.bias is not None:
            self.layer.bias += total.reshape(len(total), -1).sum(1)
        weight[:, columns] = 0
