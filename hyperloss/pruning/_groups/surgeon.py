"""What it costs to drop some columns of a weight, if the others are refitted.

For each weight W that reads units, let H be the Gram matrix of its inputs, C its inverse, and G the
covariance of the gradient in its outputs. Dropping the columns g then costs tr(G W_g C_gg⁻¹ W_gᵀ),
as in the Optimal Brain Surgeon (Hassibi and Stork 1993). The cheapest members are dropped first,
and W and C are updated, so a member's score is its cost once all cheaper ones are gone.
"""

import math
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._core.numerics import widest_float
from hyperloss._engine import matmul, memory
from hyperloss.pruning._refit.regression import penalties, solved

_LARGEST_IN_FLOAT64 = 1024  # Inputs. Small layers get small ridges, which need the digits.
_STEPS = 48  # In which a layer's members are dropped.


def without(weight: Tensor, gram: Tensor, dropped: Tensor, has_bias: bool, ridge: float) -> Tensor:
    """The weight refitted without these columns, and in a last column the change to its bias."""
    free = F.pad(~dropped.to(gram.device), (0, 1), value=has_bias)[None]
    weight = F.pad(weight, (0, 1))
    lost = matmul.product(weight * ~free, gram)
    return weight * free + solved(gram, lost, ridge * penalties(gram), free, torch.zeros_like(lost))


def whitened(weight: Tensor, covariance: Tensor) -> Tensor:
    """The rows R for which RᵀR is WᵀGW."""
    if covariance.ndim == 1:
        return weight * covariance.sqrt()[:, None]
    covariance = covariance.to(widest_float(weight.device), copy=True)
    covariance.diagonal().add_(1e-3 * covariance.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(covariance).T.to(weight.dtype) @ weight


def costs_of(
    weight: Tensor, gram: Tensor, members: Tensor, size: int, has_bias: bool, ridge: float
) -> Tensor:
    """Each member's cost, and a last 0 for none. The Gram matrix has a last column for the bias."""
    if not gram.sum().isfinite():
        raise ValueError("The module's activations on these batches are not finite.")
    while ridge < 1:
        with suppress(torch.linalg.LinAlgError):  # The ridge is too small for the dtype's digits.
            return _dropping_all(weight, gram, members, size, has_bias, ridge)
        ridge *= 10
    return _dropping_all(weight, gram, members, size, has_bias, ridge)


def _dropping_all(
    weight: Tensor, gram: Tensor, members: Tensor, size: int, has_bias: bool, ridge: float
) -> Tensor:
    count = len(gram) - (not has_bias)
    costs = torch.zeros(size + 1, dtype=torch.double, device="cpu")
    if count <= _LARGEST_IN_FLOAT64:
        gram, weight = (each.to(widest_float(gram.device)) for each in (gram, weight))
    scales = penalties(gram)[:count].sqrt()
    gram = (gram[:count, :count] / scales).div_(scales[:, None])
    gram.diagonal().add_(ridge)
    gram = torch.linalg.cholesky(gram)
    inverse = torch.cholesky_inverse(gram)
    del gram
    memory.trim_heap()
    members = F.pad(members, (0, int(has_bias)), value=size).to(weight.device)
    weight = F.pad(weight, (0, int(has_bias))) * scales
    step = math.ceil(len(members[members < size].unique()) / _STEPS)
    while (members < size).any():
        columns = _cheapest(weight, inverse, members, size, step)
        # With C_gg = LLᵀ, each column of W_g L⁻ᵀ is what one more dropped column adds to the error.
        block = inverse[columns][:, columns].to(widest_float(inverse.device))
        factor = torch.linalg.cholesky(block).to(inverse.dtype)
        errors = torch.linalg.solve_triangular(factor, weight[:, columns].T, upper=False)
        costs.index_add_(0, members[columns].cpu(), errors.square().sum(1).cpu().double())
        stays = torch.ones_like(members, dtype=torch.bool).index_fill_(0, columns, False)
        rest = stays.nonzero()[:, 0]
        moves = torch.linalg.solve_triangular(factor, inverse[columns][:, rest], upper=False)
        weight = weight.index_select(1, rest).addmm_(errors.T, moves, alpha=-1)
        inverse = inverse[rest]
        inverse = inverse.index_select(1, rest).addmm_(moves.T, moves, alpha=-1)
        members = members[rest]
    return costs


def _cheapest(weight: Tensor, inverse: Tensor, members: Tensor, size: int, count: int) -> Tensor:
    """The columns of so many members, from the one that costs least for each column."""
    order = members.argsort(stable=True)
    numbers, widths = members[order].unique_consecutive(return_counts=True)
    starts, costs = widths.cumsum(0) - widths, weight.new_full([len(numbers)], torch.inf)
    for width in widths[numbers < size].unique().tolist():
        alike = ((widths == width) & (numbers < size)).nonzero()[:, 0]
        columns = order[starts[alike, None] + torch.arange(width, device=order.device)]
        blocks = inverse[columns[:, :, None], columns[:, None]]
        if width == 1:
            costs[alike] = weight.square().sum(0)[columns[:, 0]] / blocks.flatten()
        else:
            rows = weight.T[columns]
            costs[alike] = (torch.linalg.inv(blocks) * (rows @ rows.mT)).sum((1, 2)) / width
    chosen = costs.argsort(stable=True)[: min(count, int((numbers < size).sum()))].tolist()
    return torch.cat([order[starts[i] : starts[i] + widths[i]] for i in chosen])
