"""One change of layer widths: which units are kept or added, and the resulting tensors."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.graph import INPUT, OUTPUT, Links
from hyperloss._editing.resize.layers import WEIGHTED, Place, axes, relabel, remember, width
from hyperloss._editing.surgery import Change, commit

NEW = -1


@dataclass
class Edit:
    """For each place, the old index of each unit that it will have, or `NEW`."""

    sources: dict[Place, list[int]]
    normed: bool = False  # Whether new units enter a LayerNorm.

    def cuts(self, module: nn.Module) -> Iterator[tuple[str, int, Place]]:
        """Yield (tensor name, axis, place) once for each axis that changes, output axes first."""
        inventory = Inventory(module)
        seen: dict[tuple[str, int], Place] = {}
        for place in sorted(self.sources.keys() - {INPUT}, key=lambda p: (p.side == "in", p.name)):
            for alias, axis in axes(module, place).items():
                key = inventory.aliases[alias], axis
                if seen.setdefault(key, place) == place:
                    yield *key, place
                elif self.sources[seen[key]] != self.sources[place]:
                    raise ValueError(f"{alias!r} is tied to a weight that must keep other units.")

    def apply(self, module: nn.Module) -> None:
        """Resize `module` in place. New units are initialised to preserve its function."""
        tensors = Inventory(module).tensors
        values: dict[str, Tensor] = {}
        for name, axis, place in self.cuts(module):
            old = values.get(name, tensors[name].detach()).movedim(axis, 0)
            source = torch.tensor(self.sources[place], device=old.device)
            if count := int((source == NEW).sum()):
                old = torch.cat(self._with_new(module, place, name, old, count))
                source[source == NEW] = torch.arange(len(old) - count, len(old), device=old.device)
            values[name] = old[source].movedim(0, axis)
        commit([Change(n, tensors[n], value, lambda t: t) for n, value in values.items()], [])
        self.relabel(module)

    def relabel(self, module: nn.Module) -> None:
        for place, source in self.sources.items():
            if place != INPUT and not isinstance(place.side, int):
                layer = module.get_submodule(place.name)
                groups = _groups(place, layer, source) if isinstance(layer, nn.GroupNorm) else 0
                remember(layer, len(source), groups)
                relabel(layer)

    def example_after(self, example: Example) -> Example:
        if INPUT not in self.sources or example.features is None:
            return example
        # For a new feature, `NEW` picks the last one again.
        features = example.features.movedim(example.axis, 0)[self.sources[INPUT]]
        return example.holding(features.movedim(0, example.axis).contiguous())

    def _with_new(
        self, module: nn.Module, place: Place, name: str, old: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The old slices, which lie along the first axis, and `count` new ones."""
        new, attribute = old.new_zeros(count, *old.shape[1:]), name.rpartition(".")[2]
        layer = None if isinstance(place.side, int) else module.get_submodule(place.name)
        if place.side == "in":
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
        if isinstance(layer, (*WEIGHTED, nn.Embedding)) and attribute == "weight":
            size = float(old.float().square().mean().sqrt()) or (3 * old[0].numel()) ** -0.5
            return old, new.uniform_(-math.sqrt(3) * size, math.sqrt(3) * size)
        if layer is None or isinstance(layer, nn.PReLU):
            return old, new + old.mean(0)
        return old, new + (attribute in ("weight", "running_var"))


def removal(module: nn.Module, example: Example, removed: Mapping[Place, Collection[int]]) -> Edit:
    sources = {}
    for place, indices in removed.items():
        if indices and (size := _size(module, example, place)) is not None:
            sources[place] = [i for i in range(size) if i not in indices]
            if not sources[place]:
                raise ValueError(f"The resize would leave {place.name!r} with no units.")
    return Edit(sources)


def addition(module: nn.Module, example: Example, root: Place, links: Links, count: int) -> Edit:
    """An edit that adds `count` units after the last unit of `root`."""
    last = max(unit for _, unit in links[root])
    sources: dict[Place, list[int]] = {}
    for place, pairs in links.items():
        if (size := _size(module, example, place)) is None:
            continue
        # After flattening, one unit is a run of indices, and each new unit needs a run as long.
        marked, run = {index for index, unit in pairs if unit == last}, 0
        source = sources[place] = []
        for index in range(size):
            source.append(index)
            run += index in marked
            if index + 1 not in marked:
                source += [NEW] * (run * count)
                run = 0
    layers = dict(module.named_modules())
    return Edit(sources, any(isinstance(layers.get(p.name), nn.LayerNorm) for p in sources))


def _size(module: nn.Module, example: Example, place: Place) -> int | None:
    if place in (INPUT, OUTPUT):
        return (
            None
            if place == OUTPUT or example.features is None
            else example.features.shape[example.axis]
        )
    if isinstance(place.side, int):
        return module.get_parameter(place.name).shape[place.side]
    axes(module, place)  # Raises if the layer cannot be resized.
    return width(module.get_submodule(place.name), place.side)


def _groups(place: Place, layer: nn.GroupNorm, source: list[int]) -> int:
    """A GroupNorm's new number of groups.

    Whole groups are added or removed where possible, which leaves the other groups unchanged.
    """
    size = layer.num_channels // layer.num_groups
    if len(source) == size * len({index // size for index in source}) and NEW not in source:
        return len(source) // size
    if NEW in source and len(source) % size:
        raise ValueError(f"{place.name!r} can only grow by whole groups, of {size} channels each.")
    if NEW not in source and len(source) % layer.num_groups:
        raise ValueError(
            f"The resize would leave {place.name!r} with {len(source)} channels, "
            f"which do not divide into its {layer.num_groups} groups."
        )
    return len(source) // size if NEW in source else layer.num_groups


def carried(values: Tensor, axis: int, source: list[int]) -> Tensor:
    """`values` after an edit of that axis, with zeros for new units."""
    rows = values.movedim(axis, 0)
    return torch.cat([rows, torch.zeros_like(rows[:1])])[source].movedim(0, axis)
