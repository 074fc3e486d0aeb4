"""The copy on which a resize is worked out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import check_count, listing, warn
from hyperloss._core.factors import spread
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import Mask, check_finite, check_masks, pruned_names
from hyperloss._core.sets import resolve_names
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.borrowing import borrow_for, in_float32, multiply
from hyperloss._editing.resize.check import Checker, layers_run
from hyperloss._editing.resize.comparing import agree
from hyperloss._editing.resize.edit import Edit, carried
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.masked import Emptying
from hyperloss._editing.resize.structure import replace_all_attention
from hyperloss._editing.resize.units import INPUT, Units
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._editing.surgery import Change


class Draft:
    """A borrowed copy of the module, and the edits made to it so far. Layers go by name."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("TorchScript has fixed sizes. Resize the module before you script it.")
        self.edits: list[Edit] = []
        self.warnings: list[str] = []
        training = example.in_mode(training=True)

        @torch.no_grad()
        def run(copy: nn.Module) -> None:
            try:
                example.run(replace_all_attention(copy).eval())
            except Exception as error:
                raise ValueError(f"The module does not run on its example: {error}") from error
            in_train, in_eval = (layers_run(copy, each) or set() for each in (training, example))
            # A layer that runs in train mode only, such as an auxiliary head, must follow too.
            self.example = training if in_train > in_eval else example
            self.in_eval = in_eval  # The weighted layers that run in eval mode.

        self.module = borrow_for(module, run)

    def follow(self, mask: Mapping[str, Tensor]) -> None:
        named, parameters = read_mask(mask, self.module), Inventory(self.module).parameters
        zeros = {name: kept == 0 for name, kept in named.items() if not kept.all()}
        # If all its zeros are there, the mask has been applied with its gates, as by `refit`.
        is_applied = zeros and not any(
            (parameters[n] != 0).logical_and(z).any() for n, z in zeros.items()
        )
        if not is_applied:
            for name, kept in named.items():
                multiply(parameters[name], kept)
        # In half precision, the rounding errors of a deep network would look like a mistake.
        example = self.example.in_mode(training=False).widened()
        expected = example.run(in_float32(self.module))
        emptying = Emptying(self.module, self.example, named)
        self.warnings += filter(None, [emptying.warning()])
        self.make(emptying.edit)
        dtypes = {p.dtype for p in parameters.values() if p.is_floating_point()}
        agree_in_dtypes = partial(agree, dtypes=dtypes)  # Constants were rounded into the biases.
        if not all(map(agree_in_dtypes, example.run(in_float32(self.module)), expected)):
            raise ValueError("Removing the mask's empty units would change the module's outputs.")

    def shrink(self, wanted: Mapping[str, Any]) -> None:
        unwanted = {name: _others(name, index, self._width(name)) for name, index in wanted.items()}
        if not any(flags.any() for flags in unwanted.values()):
            return
        units = Units(self.module, self.example)
        members = {n: self._members(units, n) for n in unwanted if unwanted[n].any() or n != INPUT}
        gone = units.flags(members[name][unwanted[name]] for name in members)
        if INPUT in unwanted:
            members[INPUT] = self._members(units, INPUT)
        for name, own in members.items():
            if lost := (gone[own] & ~unwanted[name]).nonzero()[:, 0].tolist():
                raise ValueError(
                    f"{name!r} is to keep units {listing(lost)}, but they are tied to units that "
                    "go, by a residual sum, an attention head or the like. Keep or remove them all."
                )
        for slot, own in units.slots.items():
            if gone[own].all():
                raise ValueError(f"The resize would leave {slot.layer!r} with no units.")
        self.make(Checker(self.module, self.example).complete(Edit(units, ~gone), exact=False))

    def grow(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            check_count(f"grow[{name!r}]", count, 0)
        goals = {name: self._width(name) + count for name, count in counts.items()}
        for name, goal in goals.items():
            # The layer may have grown already, along with one that it is summed with.
            if (count := goal - self._width(name)) > 0:
                units = Units(self.module, self.example)
                members = self._members(units, name)
                size = int((members == members[-1]).sum())
                if count % size:
                    raise ValueError(f"{name!r} can only grow by {size} units at a time.")
                edit = Edit(units, 1 + units.flags([members[-1]]) * (count // size))
                self.make(Checker(self.module, self.example).complete(edit, exact=False))
        if mismatched := [name for name, goal in goals.items() if self._width(name) != goal]:
            raise ValueError(
                f"{listing(mismatched)} is tied to a layer that is to grow by another number."
            )

    def cuts(self) -> dict[str, list[tuple[int, list[int]]]]:
        """For each tensor whose units change, the axis and the sources of each edit."""
        cuts: dict[str, list[tuple[int, list[int]]]] = {}
        for edit in self.edits:
            for slot, source in edit.cuts():
                cuts.setdefault(slot.name, []).append((slot.axis, source))
        return cuts

    def changes(self, inventory: Inventory) -> list[Change]:
        """A `Change` for each tensor of the user's module that differs from the draft's."""
        cuts, new = self.cuts(), Inventory(self.module).tensors

        def carry(name: str, values: Tensor) -> Tensor:
            for cut in cuts.get(name, ()):
                values = carried(values, *cut)
            return values

        return [
            Change(name, old, new[name], partial(carry, name))
            for name, old in inventory.tensors.items()
            if name in new
            if name in cuts or name in inventory.parameters or name.endswith("running_mean")
            if name in cuts or not is_same(old, new[name])
        ]

    def make(self, edit: Edit, made: nn.Module | None = None) -> None:
        """`made` is a borrowed copy that has had the edit already, and may have other weights."""
        self.module = self.module if made is None else made
        if edit.sources:
            sizes = {len(edit.units.slots[slot]) for slot in edit.sources}
            idle = edit.units.idle().items()
            if names := [name for name, weight in idle if sizes.intersection(weight.shape[:2])]:
                self.warnings.append(
                    f"{listing(names)} did not run on example_input, and did not follow the "
                    "resize. If it shares units with a resized layer, it will no longer run. "
                    "Pass an example that runs every layer."
                )
            if made is None:
                edit.apply(self.module, self.example)
            self.example = edit.example_after(self.example)
            self.edits.append(edit)

    def _width(self, name: str) -> int:
        if name == INPUT and self.example.features is not None:
            return self.example.features.shape[self.example.axis]
        return layers.width(self.module.get_submodule(name)) or 0

    def _members(self, units: Units, name: str) -> Tensor:
        """The unit at each output of a layer."""
        if name == INPUT:
            if units.recording.features not in units.recording.needed():
                raise ValueError("The example's features had no part in the module's output.")
            return units.slots[Slot(INPUT, self.example.axis)]
        layer = self.module.get_submodule(name)
        if problem := layers.why_unsupported(layer):
            raise ValueError(f"The resize reaches {name!r}, {problem}.")
        weight = units.inventory.names[id(layer.weight)]
        if not any(units.recording.names.get(v) == weight for v in units.recording.needed()):
            raise ValueError(
                f"Layer {name!r} had no part in the module's output for example_input."
            )
        members = units.slots[Slot(weight, layers.writing_axis(layer))]
        return members[torch.arange(size := self._width(name), device="cpu") * len(members) // size]


def is_same(a: Tensor, b: Tensor) -> bool:
    return _torch.memory_key(a) == _torch.memory_key(b) or a.equal(b)


def read_mask(mask: Mapping[str, Tensor], module: nn.Module) -> Mask:
    """The mask, checked, as tensors that broadcast against the module's parameters."""
    inventory = Inventory(module)
    check_unmasked(inventory)
    named = resolve_names(mask, inventory, "mask")
    check_masks(named, inventory, stacked=False)
    check_finite(named)
    return {name: spread(kept.detach(), inventory.parameters[name]) for name, kept in named.items()}


def check_unmasked(inventory: Inventory) -> None:
    if pruned_names(inventory):
        raise ValueError("The module has a mask applied. Call `pruning.make_permanent` first.")


def _others(name: str, index: Any, size: int) -> Tensor:
    """Flags the units that `index` leaves out."""
    left_out = torch.ones(size, dtype=torch.bool, device="cpu")
    what = "keep_inputs" if name == INPUT else f"keep[{name!r}]"
    try:
        index = sorted(index) if isinstance(index, set | tuple) else index
        index = index.cpu() if isinstance(index, Tensor) else index
        named = torch.arange(size, device="cpu")[index]
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        fix = " To choose pixels, flatten example_input." if name == INPUT else ""
        raise ValueError(f"{what} is not an index of its {size} units: {error}.{fix}") from None
    left_out[named] = False
    if not named.ndim:
        warn(
            f"{what} is an index and not a count, so only unit {int(named)} stays. "
            "For the first n units, pass `slice(n)`.",
            UserWarning,
        )
    elif named.numel() > (kept := int((~left_out).sum())):
        warn(
            f"{what} repeats some indices, so only {kept} of {size} units stay. "
            "If it is a mask of zeros and ones, convert it to bool.",
            UserWarning,
        )
    return left_out
