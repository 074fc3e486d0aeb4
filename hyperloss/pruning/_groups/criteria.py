"""Scores for the members of groups. Higher means keep."""

import torch
from torch import Tensor

from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.gates import Gates


def magnitudes(catalogue: Catalogue) -> Tensor:
    """The sum of the squares of a member's weights, over the mean of those of its group."""
    total, parameters = (
        torch.zeros(catalogue.size + 1, device="cpu"),
        catalogue.units.inventory.parameters,
    )
    for slot, members in catalogue.slot_members().items():
        if (weight := parameters[slot.name]).ndim > 1:
            squares = weight.movedim(slot.axis, 0).flatten(1).float().square().sum(1)
            total.index_add_(0, members, squares.cpu().to(total.dtype))
    parts = total[:-1].split(catalogue.sizes)
    return torch.cat([part / part.mean() if part.any() else part for part in parts])


def fisher(gates: Gates, values: Tensor, gradients: Tensor) -> Tensor:
    """For each member, the mean square of the gradient in a factor on all its gates.

    Args:
        gradients: In the gates, at these `values`, with a row for each example.
    """
    by_member = gradients.new_zeros(len(gradients), gates.catalogue.size + 1)
    return by_member.index_add_(1, gates.members, gradients * values)[:, :-1].square().mean(0)
