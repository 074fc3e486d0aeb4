"""Criteria that are plain PyTorch code, which runs on a pruned copy of the module."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory, copy_module
from hyperloss._core.masks import Mask, maskable, pruned_names
from hyperloss._core.sets import resolve_names
from hyperloss.pruning._applying import make_permanent
from hyperloss.pruning._patterns import as_float
from hyperloss.pruning._problem import Problem
from hyperloss.pruning._top_mask import check_shapes

UserCriterion = Callable[[nn.Module, Any, Any], Mapping[str, Tensor]]


def plain_copy(inventory: Inventory, names: Iterable[str]) -> tuple[nn.Module, Mask]:
    """A copy of the module with no mask applied, and its weights of these names."""
    copy, originals = make_permanent(copy_module(inventory.root)), pruned_names(inventory)
    own = maskable(copy)
    return copy, {name: own.tensors[own.aliases[originals.get(name, name)]] for name in names}


def for_each_mask(
    problem: Problem, score: Callable[[nn.Module, Mask], Mask]
) -> Callable[[Mask], Mask]:
    """A criterion from `score(copy, weights)`. The copy has zeros where the mask prunes."""
    inventory = problem.scorer.inventory

    def score_one(mask: Mask) -> Mask:
        copy, weights = plain_copy(inventory, mask)
        with torch.no_grad():
            for name, weight in weights.items():
                weight.mul_(mask[name])
        copy.zero_grad()
        return score(copy, weights)

    def score_all(masks: Mask) -> Mask:
        rows = range(len(next(iter(masks.values()))))
        if all((mask == mask[:1]).all() for mask in masks.values()):  # As in the first round.
            scores = score_one({name: mask[0] for name, mask in masks.items()})
            return {name: scores[name].expand_as(mask) for name, mask in masks.items()}
        each = [score_one({name: mask[k] for name, mask in masks.items()}) for k in rows]
        return {name: torch.stack([scores[name] for scores in each]) for name in masks}

    return score_all


def by_user(criterion: UserCriterion, loader: Any, problem: Problem) -> Callable[[Mask], Mask]:
    inventory, what = problem.scorer.inventory, "the result of `method`"

    def score(module: nn.Module, weights: Mask) -> Mask:
        given = criterion(module, problem.scorer.loss_fn, loader)
        named = resolve_names(given, inventory, what)
        if missing := [name for name in weights if name not in named]:
            raise ValueError(
                f"`method` gave no scores for {listing(missing)}. Give them, or leave those "
                "weights dense with `select` or `exclude`."
            )
        scores = {name: named[name].detach().to(w.device) for name, w in weights.items()}
        check_shapes(scores, weights, what)
        return {name: as_float(score) for name, score in scores.items()}

    return for_each_mask(problem, score)
