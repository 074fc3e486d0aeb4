"""`list_groups`: what can be removed from a module, what it costs, and what a mask keeps of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.selection import Selection
from hyperloss._editing.resize.draft import read_mask
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.masked import zeros_along
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.costs import Cost, check_countable
from hyperloss.pruning._summary import as_table, share_bars


class Group(NamedTuple):
    """Units that are alike: the channels of a residual sum, say, or the heads of one attention.

    Attributes:
        name: The first layer that makes them. `select` and `exclude` take it.
        kind: "heads", "channels", "units" or "experts".
        size: How many there are.
        kept: How many the mask keeps.
        width: The number of features or channels in each, which go together.
        flops: What removing one saves on the example.
        parameters: The parameters that go with one.
        removable: Whether all may go, and with them their residual branch.
    """

    name: str
    kind: str
    size: int
    kept: int
    width: int
    flops: int
    parameters: int
    removable: bool


@dataclass(frozen=True, repr=False)
class Groups:
    """The groups of a module. It prints as a table, and iterates over its rows.

    A row has the `name` of the first layer that makes the units, their `kind`, how many there are
    (`size`) and how many are `kept`. For one unit, it has the `width` in features or channels, and
    the `flops` and `parameters` that removing it saves. If a group is `removable`, all its units
    may go, and with them their residual branch.

    Attributes:
        groups: In the order of the module's parameters.
        flops: Of the selected layers on the example, under the mask and without it.
        parameters: Likewise.
        left_out: For layers whose units belong to no group, the reason.
        divergence: From `shrink`, how far the outputs moved on held-out batches, if any.
        measure: What `divergence` is.
        seconds: From `shrink`, the time of a forward on the first batch, now and before.
    """

    groups: list[Group]
    flops: tuple[int, int]
    parameters: tuple[int, int]
    left_out: dict[str, str]
    divergence: float | None = None
    measure: str = ""
    seconds: tuple[float, float] | None = None

    def __iter__(self) -> Iterator[Group]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def __repr__(self) -> str:
        header = "group", "kind", "kept", "of", "width", "FLOPs each", "parameters each", ""
        rows = []
        for group in self:
            numbers = group.kept, group.size, group.width, group.flops, group.parameters
            note = "removed" if not group.kept else "all may go" if group.removable else ""
            rows.append([group.name, group.kind, *(f"{n:,}" for n in numbers), note])
        reasons: dict[str, list[str]] = {}
        for name, why in self.left_out.items():
            reasons.setdefault(why, []).append(repr(name))
        notes = [f"Not pruned, in {', '.join(names)}: {why}." for why, names in reasons.items()]
        if self.seconds:
            now, before = (f"{1000 * seconds:.3g} ms" for seconds in self.seconds)
            notes.insert(0, f"A forward on the first batch takes {now}, and took {before}.")
            if self.divergence is None:
                notes.insert(0, "There was too little data to measure how far the outputs moved.")
            else:
                notes.insert(0, f"The outputs moved by a {self.measure} of {self.divergence:.3g}.")
        return "\n".join([as_table([header, *rows]), self._totals(), *notes])

    def plot(self, ax: Any = None) -> Any:
        """Draw the share that each group keeps, and return the matplotlib axes."""
        counts = [(f"{group.name} ({group.kind})", group.kept, group.size) for group in self]
        return share_bars(counts, self._totals(), ax)

    def _totals(self) -> str:
        totals = {"FLOPs": self.flops, "parameters": self.parameters}
        return ", ".join(
            f"{kept:,} {name}" + (f" ({kept / total:.1%})" if kept != total else "")
            for name, (kept, total) in totals.items()
        )


@_torch.entry_point
def list_groups(
    module: nn.Module,
    example_input: Any,
    mask: Mapping[str, Tensor] | None = None,
    *,
    select: Selection = None,
    exclude: Selection = None,
    query_heads: bool = False,
) -> Groups:
    """The groups among which `find_mask(..., pattern="groups")` chooses. The module is not changed.

    >>> module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> hl.pruning.list_groups(module, torch.ones(1, 4, device="cpu"))
    group   kind  kept  of  width  FLOPs each  parameters each
    0      units     8   8      1          12                7
    96 FLOPs, 58 parameters
    Not pruned, in '2': they are outputs of the module.

    Args:
        module: The network, before it is resized.
        example_input: As for `resize`.
        mask: One whose result to show. A unit counts as kept if any weight still reads it.
        select: As for `find_mask`.
        exclude: As for `find_mask`.
        query_heads: As for `find_mask`.
    """
    example = Example.read(module, example_input)
    catalogue = Catalogue(module, example, select, exclude, query_heads=query_heads)
    check_countable(catalogue)
    named = {} if mask is None else read_mask(mask, catalogue.module)
    units, keep = catalogue.units, torch.zeros(catalogue.size + 1, dtype=torch.bool, device="cpu")
    for slot in units.readers:
        members = catalogue.members(units.slots[slot])
        if slot.name in named:
            members = members[~zeros_along(units, slot, named[slot.name])]
        keep[members] = True
    kept = catalogue.group_of[keep].bincount(minlength=len(catalogue.sizes) + 1)[:-1]
    return groups_of(catalogue, kept)


def groups_of(catalogue: Catalogue, kept: Tensor) -> Groups:
    """`kept` is how many members each group keeps."""
    units, experts = catalogue.units, catalogue.expert_groups()
    costs = [Cost(catalogue, kind) for kind in ("flops", "parameters")]
    in_attention = _groups_in_attention(catalogue)
    groups = []
    for group, (slot, width) in enumerate(zip(catalogue.slots, catalogue.widths(), strict=True)):
        is_kernel = hasattr(units.inventory.owners[slot.name], "kernel_size")
        is_head = group in in_attention and width > 1
        kind = "heads" if is_head else "channels" if is_kernel else "units"
        kind = "experts" if group in experts else kind
        one_fewer = torch.tensor(catalogue.sizes, device="cpu")
        one_fewer[group] -= 1
        flops, parameters = (round(cost.dense - cost(one_fewer)) for cost in costs)
        numbers = catalogue.sizes[group], int(kept[group]), width, flops, parameters
        groups.append(Group(slot.layer, kind, *numbers, catalogue.removable[group]))
    all_flops, all_parameters = ((round(cost(kept)), round(cost.dense)) for cost in costs)
    return Groups(groups, all_flops, all_parameters, catalogue.left_out)


def _groups_in_attention(catalogue: Catalogue) -> set[int]:
    """The groups that enter a product of two activations."""
    widths = (w for p in catalogue.units.products if p.weight is None for w in p.widths)
    return {int(g) for w in widths for g in catalogue.group_of[catalogue.members(w)].unique()}
