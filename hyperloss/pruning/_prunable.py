"""Which weights `find_mask` prunes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from hyperloss._core.errors import listing, warn
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection, matching, select_names
from hyperloss.pruning._sparsities import Sparsity, read_sparsity

_DENSE_BY_DEFAULT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def read_selection(
    given: list[Any],
    inventory: Inventory,
    select: Selection,
    exclude: Selection,
    keep_last: bool,
    resumed: list[str],
) -> tuple[list[Sparsity], list[str]]:
    """The `given` sparsities, checked, and the weights that they prune.

    Args:
        resumed: The weights that a checkpoint prunes.
    """
    selected = {name: inventory.parameters[name] for name in select_names(inventory, select)}
    names = [name for name, weight in selected.items() if weight.ndim >= 2 and weight.numel()]
    if select is None:
        dense = select_names(inventory, _DENSE_BY_DEFAULT)
        # Release 0.1 pruned bare embeddings, and its checkpoints go on as they began.
        dense += [n for n in names if _is_bare_embedding(inventory, n) and n not in resumed]
        usual = [name for name in names if name not in dense]
        # A key that spells out a weight or its layer prunes it, even if it is dense by default.
        keys = [key for item in given if isinstance(item, Mapping) for key in item]
        named = [inventory.aliases.get(k) or inventory.aliases.get(f"{k}.weight") for k in keys]
        names = [name for name in names if name in [*(usual[:-1] if keep_last else usual), *named]]
    if exclude is not None:
        excluded = select_names(inventory, exclude, "exclude")
        names = [name for name in names if name not in excluded]
    if not names:
        raise ValueError(
            "There is nothing to prune: no weight with two or more axes is selected and not "
            f"excluded. The module has {listing(inventory.parameters) or 'no parameters'}."
        )

    sparsities = [read_sparsity(item, names, partial(matching, inventory)) for item in given]
    selections = [list(share) if isinstance(share, dict) else names for share in sparsities]
    if any(selection != selections[0] for selection in selections):
        raise ValueError(
            "The items of a list of sparsities must cover the same layers. In a dict, give 0 to "
            'the layers that stay dense, as with `"*": 0`.'
        )
    if derived := [name for name in selections[0] if _is_reparametrized(inventory, name)]:
        warn(
            f"A layer computes its weight from {listing(derived)}, as with weight_norm. With zeros "
            "in those, that weight may be dense or NaN, and `apply_mask` may refuse the mask. "
            "Remove the parametrization first, or pass them as `exclude`.",
            UserWarning,
        )
    return sparsities, selections[0]


def _is_bare_embedding(inventory: Inventory, name: str) -> bool:
    """A `[1, tokens, width]` parameter that is added to each example, as a ViT's positions are."""
    shape = inventory.parameters[name].shape
    return len(shape) > 2 and shape[0] == 1 and "weight" not in name.rpartition(".")[2]


def _is_reparametrized(inventory: Inventory, name: str) -> bool:
    if isinstance(inventory.owners[name], nn.utils.parametrize.ParametrizationList):
        return True
    return (
        name.endswith(("_g", "_v"))
        and {f"{name[:-1]}g", f"{name[:-1]}v"} <= inventory.aliases.keys()
    )
