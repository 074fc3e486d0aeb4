"""`top_mask`: from any scores to a mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.masks import maskable, unpruned_entries, with_original_names
from hyperloss._core.sets import resolve_names
from hyperloss.pruning._patterns import as_float, check_ranked, fixed_sparsity, make_pattern
from hyperloss.pruning._sparsities import as_list, read_sparsity


def top_mask(
    scores: Mapping[str, Tensor],
    sparsity: float | Mapping[str, float] | Sequence[float | Mapping[str, float]] | None,
    pattern: str = "global",
    *,
    module: nn.Module | None = None,
) -> Any:
    """The mask that keeps the highest `scores`; for a list of sparsities, a list of masks.

    Ties go to the earlier entry, and every tensor keeps at least one. A tensor whose scores are
    all the same is refused.

    >>> hl.pruning.top_mask({"weight": torch.tensor([[4.0, 3.0], [2.0, 1.0]])}, 0.5, "row")
    {'weight': tensor([[ True, False],
            [ True, False]])}

    Args:
        scores: For each parameter to prune, a tensor with a score for each of its entries.
        sparsity: As for `find_mask`.
        pattern: As for `find_mask`.
        module: The one that the scores are for. With it, their shapes are checked, what is pruned
            already stays pruned, "units" includes the biases, and patterns run along each layer's
            inputs. Without it, scores must be laid out as `[outputs, inputs]`, or as for a Conv2d.
    """
    inventory = None if module is None else maskable(module)
    if not isinstance(scores, Mapping):
        raise TypeError(
            f"scores must be a dict of name to tensor, but got {type(scores).__name__}."
        )
    if not scores:
        raise ValueError("scores is empty. It needs an entry for at least one parameter.")
    named = resolve_names(scores, inventory, "scores") if inventory else scores
    named = {name: _checked(name, score) for name, score in named.items()}
    allowed = {name: torch.ones_like(score, dtype=torch.bool) for name, score in named.items()}
    if inventory:
        check_shapes(named, inventory.parameters, "scores")
        allowed = unpruned_entries(inventory, named)
        for name, kept in allowed.items():
            named[name] = named[name].to(kept.device).masked_fill(~kept, -torch.inf)

    given, several = as_list(fixed_sparsity(pattern) if sparsity is None else sparsity)
    masks = []
    for item in given:
        share = read_sparsity(item, list(named), inventory)
        chosen = {name: named[name] for name in share} if isinstance(share, dict) else named
        structure = make_pattern(pattern, chosen, inventory)
        structure.check(share)
        mask = structure.choose(chosen, share)
        for name in mask:
            mask[name] = mask[name] & allowed[name]
            check_ranked(repr(name), chosen[name], allowed[name], mask[name])
        if inventory:
            mask = with_original_names(structure.complete(mask), inventory)
        masks.append(mask)
    return masks if several else masks[0]


def check_shapes(scores: Mapping[str, Tensor], parameters: Mapping[str, Tensor], what: str) -> None:
    for name, score in scores.items():
        if name not in parameters:
            raise ValueError(f"Only parameters can be masked, but {name!r} is a buffer.")
        if score.shape != parameters[name].shape:
            raise ValueError(
                f"In {what}, {name!r} has shape {list(score.shape)}, but the parameter has "
                f"{list(parameters[name].shape)}. Give a score for each entry, as with `expand_as`."
            )


def _checked(name: object, score: object) -> Tensor:
    if not isinstance(name, str) or not isinstance(score, Tensor) or score.is_complex():
        kind = score.dtype if isinstance(score, Tensor) else type(score).__name__
        raise TypeError(f"scores must map names to real tensors, but maps {name!r} to {kind}.")
    if not score.numel():
        raise ValueError(f"The scores of {name!r} are empty.")
    if score.isnan().any():
        raise ValueError(f"The scores of {name!r} hold NaN.")
    return as_float(score.detach())
