"""Preserving a hypernetwork's outputs for earlier tasks, in continual learning."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hyperloss._core.errors import listing
from hyperloss._core.factored import factors_of
from hyperloss._core.factors import Factors
from hyperloss._torch.autocast import autocast_to


def output_penalty(
    sets: Tensor | Mapping[str, Tensor], stored: Tensor | Mapping[str, Tensor]
) -> Tensor:
    """The mean over K earlier tasks of the squared distance between their sets now and as stored.

    Add a multiple of it to the loss of a new task (von Oswald et al. 2020). With no earlier task it
    is 0. No gradient reaches `stored`, and low-rank sets stay factored.

    >>> hl.heads.output_penalty(torch.tensor([[1.0, 2.0], [0.0, 0.0]]), torch.zeros(2, 2))
    tensor(2.5000)

    Args:
        sets: What the hypernetwork gives now for all earlier tasks, from one call.
        stored: What it gave for them before the new task, in the same form: flat or a dict.
    """
    if isinstance(sets, Tensor) and isinstance(stored, Tensor):
        sets, stored = {"sets": sets}, {"sets": stored}
    if not isinstance(sets, Mapping) or not isinstance(stored, Mapping):
        raise TypeError(
            "sets and stored must both be flat tensors or both be dicts, "
            f"but got {type(sets).__name__} and {type(stored).__name__}."
        )
    if not sets or sets.keys() != stored.keys():
        raise ValueError(
            "sets and stored must have the same names, and at least one, "
            f"but one is missing {listing(sorted(sets.keys() ^ stored.keys())) or 'them all'}."
        )
    for name, value in sets.items():
        if value.shape != stored[name].shape:
            raise ValueError(
                f"{name!r} has shape {list(value.shape)} now, but {list(stored[name].shape)} as "
                "stored. Give the same tasks, in the same order."
            )
    distances = [_distance(value, stored[name].detach()) for name, value in sets.items()]
    return torch.stack(distances).sum() / max(len(next(iter(sets.values()))), 1)


def _distance(now: Tensor, before: Tensor) -> Tensor:
    a, b = factors_of(now), factors_of(before)
    if a and b and _have_one_base(a, b):
        # The difference is itself low-rank, so two small Gram matrices give its norm.
        left = torch.cat([a.left - b.left, b.left], -1)
        right = torch.cat([a.right, a.right - b.right], -2)
        with autocast_to(left.device, None):
            return ((left.mT @ left) * (right @ right.mT)).sum()
    return (now - before).square().sum()


def _have_one_base(a: Factors, b: Factors) -> bool:
    ungated = all(f.rows is None and f.columns is None for f in (a, b))
    return ungated and (a.rank, a.scale) == (b.rank, b.scale) and a.base.is_set_to(b.base)
