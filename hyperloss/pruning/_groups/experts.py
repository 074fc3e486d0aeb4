"""Letting each expert of a stack lose units of its own."""

from functools import partial

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize.borrowing import change
from hyperloss.pruning._groups.catalogue import Catalogue


def sort_units(
    catalogue: Catalogue, module: nn.Module, members: Tensor, scores: Tensor
) -> Tensor | None:
    """Order each expert's units by its own scores, which does not change what it computes.

    A member is the same place in all experts, so it then stands for the unit of one rank in each.

    Args:
        module: A lazy copy of the catalogue's.
        members: Those along the columns of a stack of weights.
        scores: With a row for each expert, and a column for each of those.

    Returns:
        The members' new scores, or None if layers outside the stack have these units too.
    """
    tensors = Inventory(module).tensors
    slots = {s: m for s, m in catalogue.slot_members().items() if torch.isin(m, members).any()}
    for slot, own in slots.items():
        is_stacked = slot.axis > 0 and len(tensors[slot.name]) == len(scores)
        if not (is_stacked and own.unique().equal(members) and catalogue.size not in own):
            return None
    ranked = scores.sort(descending=True, stable=True)
    for slot, own in slots.items():
        tensor, places = tensors[slot.name], own.argsort(stable=True).view(len(members), -1)
        index = places.new_empty(len(scores), len(own))
        index[:, places] = places[ranked.indices]
        shape = [size if axis in (0, slot.axis) else 1 for axis, size in enumerate(tensor.shape)]
        index = index.view(shape).to(tensor.device).expand(tensor.shape)
        change(tensor, partial(torch.gather, dim=slot.axis, index=index))
    return ranked.values.sum(0)
