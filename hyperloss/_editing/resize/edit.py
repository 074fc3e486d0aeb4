"""One change of layer widths: which units are kept or added, and the resulting tensors."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize import blocks, layers
from hyperloss._editing.resize.borrowing import assign, change, value_of
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.structure import removed_layers, removed_prefixes, restructure
from hyperloss._editing.resize.units import INPUT, Units
from hyperloss._editing.resize.units.labels import Slot

NEW = -1


class Edit:
    """A change of widths, for any borrowed copy of the module that the `units` were found in.

    Args:
        copies: For each unit, 0 to remove it, 1 to keep it, and more to add units of its shape.

    Attributes:
        sources: For each slot that changes, the old index of each of its new ones, or `NEW`.
        records: As for `restructure`. `Checker` adds those of the attributes that must follow.
    """

    def __init__(self, units: Units, copies: Tensor) -> None:
        self.units, self.copies = units, copies.long()
        self.copies[0] = 1
        for members, why in units.refused:
            if (self.copies[members] != 1).any():
                raise ValueError(f"These units cannot be resized: {why}.")
        changed = {slot: m for slot, m in units.slots.items() if (self.copies[m] != 1).any()}
        self.sources = {slot: self.source(members) for slot, members in changed.items()}
        self.grows = bool((self.copies > 1).any())
        self.records = blocks.removals(units, self.copies == 0)
        self.norms = {
            path: (layer, self.sources[slot])
            for path, layer in units.inventory.root.named_modules()
            if (slot := Slot(layers.key(path, layers.SIZES), 0)) in self.sources
            and not slot.name.startswith(removed_prefixes(self.records))
        }
        for path, (layer, source) in self.norms.items():
            groups = _groups(path, layer, source) if isinstance(layer, nn.GroupNorm) else 0
            if layers.needs_sizes(layer, groups):
                sizes = torch.tensor([len(source), groups], device="cpu")
                self.records[layers.key(path, layers.SIZES)] = sizes
        # Whether new units enter a LayerNorm.
        self.normed = self.grows and any(
            isinstance(layer, nn.LayerNorm) for layer, _ in self.norms.values()
        )

    def source(self, members: Tensor) -> list[int]:
        """For an axis with these units, the old index of each new one, or `NEW`."""
        copies = self.copies[members]
        if not (copies > 1).any():
            return copies.nonzero()[:, 0].tolist()
        # After flattening, one unit is a run of indices, and each new unit needs a run as long.
        source, run, counts = [], 0, [*copies.tolist(), 1]
        for index, count in enumerate(counts[:-1]):
            source.append(index)
            run += count - 1
            if counts[index + 1] == 1:
                source += [NEW] * run
                run = 0
        return source

    def new_size(self, members: Tensor) -> int:
        return int(self.copies[members].sum())

    def cuts(self) -> Iterator[tuple[Slot, list[int]]]:
        """Each axis of a tensor that changes, with its sources. The readers come last."""
        names = self.units.inventory.tensors
        for slot in sorted(self.sources, key=self.only_reads):
            if slot.name in names and not slot.name.endswith(f".{layers.SIZES}"):
                yield slot, self.sources[slot]

    def only_reads(self, slot: Slot) -> bool:
        return slot in self.units.readers and slot not in self.units.writers

    def disconnect(self, module: nn.Module, only_emptied: bool = False) -> None:
        """Zero the weights that read the units which are to go.

        Before `apply`, the layers that read nothing else need this, to give just their constant.
        """
        tensors = Inventory(module).tensors
        for slot in self.sources.keys() & self.units.readers:
            if only_emptied and self.sources[slot]:
                continue
            weight, gone = tensors[slot.name], self.copies[self.units.slots[slot]] == 0
            index = gone.nonzero()[:, 0].to(weight.device)
            change(weight, partial(torch.index_fill, dim=slot.axis, index=index, value=0))

    def apply(
        self, module: nn.Module, example: Example, records: Mapping[str, Tensor] | None = None
    ) -> None:
        """Resize `module` in place. New units are initialised to preserve its function."""
        records = self.records if records is None else records
        outputs = _outputs_of(module, example, removed_layers(records))
        inventory = Inventory(module)
        for slot, indices in self.cuts():
            tensor = inventory.tensors[slot.name]
            source = torch.tensor(indices, dtype=torch.long, device=tensor.device)
            if count := int((source == NEW).sum()):
                old = value_of(tensor).detach().movedim(slot.axis, 0)
                old = torch.cat(self._with_new(inventory.owners[slot.name], slot, old, count))
                source[source == NEW] = torch.arange(len(old) - count, len(old), device=old.device)
                assign(tensor, old[source].movedim(0, slot.axis))
            else:
                shape = [len(source) if a == slot.axis else n for a, n in enumerate(tensor.shape)]
                change(tensor, partial(torch.index_select, dim=slot.axis, index=source), shape)
        restructure(module, records, is_draft=True)
        for path, output in outputs.items():
            layer: Any = module.get_submodule(path)
            if layer.width:
                value = self.units.recording.calls[path][0].output
                (members,) = self.units.axes(value).values()
                rows = output.movedim(layer.axis, 0).reshape(len(members), -1)
                layer.constant.copy_(rows[self.source(members), 0])

    def example_after(self, example: Example) -> Example:
        source = self.sources.get(Slot(INPUT, example.axis))
        if source is None or example.features is None:
            return example
        # For a new feature, `NEW` picks the last one again.
        features = example.features.movedim(example.axis, 0)[source]
        return example.holding(features.movedim(0, example.axis).contiguous())

    def _with_new(
        self, layer: nn.Module, slot: Slot, old: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The old slices, which lie along the first axis, and `count` new ones."""
        new, attribute = old.new_zeros(count, *old.shape[1:]), slot.name.rpartition(".")[2]
        if self.only_reads(slot):
            return old, new
        # A new unit that equals the mean of the others keeps the LayerNorm's mean, but lowers its
        # variance. Scaling all units by `gain` restores the variance, and dividing the norm's
        # weight by `gain` cancels the factor.
        gain = math.sqrt(1 + count / len(old))
        if self.normed and isinstance(layer, nn.LayerNorm):
            # Random biases break the symmetry between the new units.
            return (old / gain, new + 1) if attribute == "weight" else (old, new.uniform_(0.1, 0.5))
        if self.normed:
            return gain * old, new + gain * old.mean(0)
        if slot in self.units.writers or (layers.is_weighted(layer) and attribute == "weight"):
            size = float(old.float().square().mean().sqrt()) or (3 * old[0].numel()) ** -0.5
            return old, new.uniform_(-math.sqrt(3) * size, math.sqrt(3) * size)
        if layers.is_weighted(layer) or isinstance(layer, layers.NORMS):
            return old, new + (attribute in ("weight", "running_var"))
        return old, new + old.mean(0)


def _outputs_of(module: nn.Module, example: Example, paths: list[str]) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}

    def keep(path: str, arguments: Any, output: Any) -> None:
        outputs[path] = (output[0] if isinstance(output, tuple) else output).clone()

    if paths:
        example.watch(module, paths, keep)
    return outputs


def _groups(path: str, layer: nn.GroupNorm, source: list[int]) -> int:
    """A GroupNorm's new number of groups.

    Whole groups are added or removed where possible, which leaves the other groups unchanged.
    """
    size = layer.num_channels // layer.num_groups
    if len(source) == size * len({index // size for index in source}) and NEW not in source:
        return len(source) // size
    if NEW in source and len(source) % size:
        raise ValueError(f"{path!r} can only grow by whole groups, of {size} channels each.")
    if NEW not in source and len(source) % layer.num_groups:
        raise ValueError(
            f"The resize would leave {path!r} with {len(source)} channels, "
            f"which do not divide into its {layer.num_groups} groups."
        )
    return len(source) // size if NEW in source else layer.num_groups


def carried(values: Tensor, axis: int, source: list[int]) -> Tensor:
    """`values` after an edit of that axis, with zeros for new units."""
    rows = values.movedim(axis, 0)
    return torch.cat([rows, torch.zeros_like(rows[:1])])[source].movedim(0, axis)
