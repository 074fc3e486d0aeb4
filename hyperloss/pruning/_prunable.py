"""Which weights `find_mask` prunes."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection, matches, matching, select_names, terms_of
from hyperloss.pruning._outputs import output_weights
from hyperloss.pruning._sparsities import Sparsity, read_sparsity

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def read_selection(
    given: list[Any],
    inventory: Inventory,
    select: Selection,
    exclude: Selection,
    by_units: bool,
    resumed: Collection[str],
) -> tuple[list[Sparsity], list[str]]:
    """The `given` sparsities, checked, and the weights that they prune.

    Args:
        by_units: Whether whole units go, which no default may do to the module's outputs.
        resumed: The weights of a checkpoint from a release that left fewer of them dense.
    """
    parameters = inventory.parameters
    matrices = [name for name, weight in parameters.items() if weight.ndim >= 2 and weight.numel()]
    norms = select_names(inventory, (nn.LayerNorm, nn.RMSNorm))
    weights = [name for name in matrices if name not in norms and not _is_added(inventory, name)]
    embeddings = select_names(inventory, _EMBEDDINGS)
    usual = [name for name in weights if name not in embeddings]
    last = output_weights(inventory.root, [parameters[name] for name in weights])
    outputs = [inventory.names[id(weight)] for weight in last] or (usual[-1:] if by_units else [])
    tied = [name for name in embeddings if _is_tied(inventory, name)]
    protected = {*outputs, *tied}
    terms = terms_of(select) if select is not None else []
    selected = select_names(inventory, terms) if select is not None else usual
    excluded = [] if exclude is None else select_names(inventory, exclude, "exclude")

    def asking_for(matched: list[str]) -> list[str]:
        """A term selects protected weights only if it matches no other weight."""
        return matched if protected.issuperset(set(matched).intersection(weights)) else []

    asked = [(term, asking_for(select_names(inventory, [term]))) for term in terms]
    if select is None and not by_units:  # A module that is all output layers, such as one Linear.
        asked = [("*", asking_for(weights))]

    def read(item: Any) -> tuple[Sparsity, list[str]]:
        keys = [key for key in item if isinstance(key, str)] if isinstance(item, Mapping) else []
        requests = asked + [(key, asking_for(matching(inventory, key))) for key in keys]
        named = {name for _, names in requests for name in names}.union(resumed)
        allowed = set(selected)
        if select is None:  # A key that spells out an embedding or a norm prunes it too.
            allowed |= {inventory.aliases.get(k + end, "") for k in keys for end in ("", ".weight")}
            allowed.update(resumed)
        allowed -= {*excluded, *(protected - named)}
        if not (names := [name for name in matrices if name in allowed]):
            raise ValueError(_nothing_to_prune(inventory, protected.difference(excluded)))
        share = read_sparsity(item, names, inventory)
        shares = share if isinstance(share, dict) else dict.fromkeys(names, share)
        for name in tied:
            if shares.get(name) and name not in resumed:
                _check_tie(inventory, name, [term for term, names in requests if name in names])
        return share, list(shares)

    sparsities, selections = zip(*map(read, given), strict=True)
    if any(selection != selections[0] for selection in selections):
        raise ValueError(
            "The items of a list of sparsities must cover the same layers. In a dict, give 0 to "
            'the layers that stay dense, as with `"*": 0`.'
        )
    if derived := [n for n in selections[0] if _is_reparametrized(inventory, n) and not resumed]:
        raise ValueError(
            f"A layer computes its weight from {listing(derived)}, as with weight_norm. With zeros "
            "in those, that weight may be dense or NaN. Remove the parametrization first, or "
            "pass them as `exclude`."
        )
    return list(sparsities), selections[0]


def _nothing_to_prune(inventory: Inventory, protected: set[str]) -> str:
    message = (
        "There is nothing to prune: no weight with two or more axes is selected and not "
        f"excluded. The module has {listing(inventory.parameters) or 'no parameters'}."
    )
    if protected:
        message += (
            " Output layers and tied embeddings stay dense unless `select` names them, and those "
            f"are {listing(sorted(protected))}."
        )
    return message


def _holders(inventory: Inventory, name: str) -> dict[str, nn.Module]:
    """The layers that hold a weight, by its path in each."""
    paths = [slot.path for slot in inventory.slots if slot.name == name]
    return {path: inventory.root.get_submodule(path.rpartition(".")[0]) for path in paths}


def _is_tied(inventory: Inventory, name: str) -> bool:
    return not all(isinstance(layer, _EMBEDDINGS) for layer in _holders(inventory, name).values())


def _check_tie(inventory: Inventory, name: str, terms: list[Any]) -> None:
    def is_named(path: str, layer: nn.Module, term: Any) -> bool:
        if isinstance(term, str):
            return matches(path.removesuffix("_orig"), term)
        return isinstance(term, Tensor) or (isinstance(term, nn.Module) and layer in term.modules())

    holders = _holders(inventory, name)
    if not all(any(is_named(*holder, term) for term in terms) for holder in holders.items()):
        raise ValueError(
            f"{listing(holders)} are tied, so pruning one of them prunes all. To do that, name "
            "each of them, or put the parameter itself in `select`. Otherwise name none."
        )


def _is_added(inventory: Inventory, name: str) -> bool:
    """The biases of fused experts, a `[1, tokens, width]` table, or a gain that is broadcast."""
    shape, attribute = inventory.parameters[name].shape, name.rpartition(".")[2]
    is_table = len(shape) > 2 and shape[0] == 1
    is_convolution = hasattr(inventory.owners[name], "kernel_size")
    if is_table and shape.numel() == max(shape) and not is_convolution:
        return True
    return "weight" not in attribute and (is_table or "bias" in attribute.split("_"))


def _is_reparametrized(inventory: Inventory, name: str) -> bool:
    if isinstance(inventory.owners[name], nn.utils.parametrize.ParametrizationList):
        return True
    stem, _, end = name.rpartition("_")
    has_both = {f"{stem}_g", f"{stem}_v"} <= inventory.aliases.keys()
    # weight_norm keeps the weight that it computes under the plain name.
    return end in ("g", "v") and has_both and hasattr(inventory.owners[name], stem.split(".")[-1])
