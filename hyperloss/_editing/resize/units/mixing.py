"""Modules whose outputs change when units go, but only a little: norms, and mixtures of experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperloss._editing.resize import layers
from hyperloss._editing.resize.units.following import Follower
from hyperloss._editing.resize.units.labels import Slot, varying
from hyperloss._editing.resize.units.recording import Recording

_STATISTICS = ("native_layer_norm", "mean", "var", "var_mean", "std", "linalg_vector_norm")


class Experts(NamedTuple):
    """Experts whose weights are stacked along a first axis, with the router's output for each."""

    units: Tensor
    fewest: int  # So many are chosen for each token.
    block: str  # The module that holds the router and the experts.


def norms(found: Follower, recording: Recording) -> dict[str, str]:
    """For each reason to fix units that lies in a norm of any class, that norm."""
    with_products = {product.scope for product in found.products}
    return {
        why: scope
        for why, (name, scope, _) in found.causes.items()
        if name in _STATISTICS and scope and scope not in with_products
        if not any(found.inventory.root.get_submodule(scope).children())
        if all(call.output in found.labels for call in recording.calls[scope])
    }


def experts(found: Follower) -> tuple[list[Experts], dict[str, str]]:
    """Tie each router's outputs to its experts. The routers' reasons are as from `norms`."""
    mixtures, reasons, root = [], dict[str, str](), found.inventory.root
    for labels, why in found.fixed:
        name, scope, node = found.causes.get(why, ("", "", None))
        if name != "topk" or node is None or len(varying(labels)) != 1:
            continue
        count = len(labels := labels.flatten())
        for block in (scope, scope.rpartition(".")[0]):
            owners = [
                layer
                for layer in root.get_submodule(block).modules()
                if not layers.is_weighted(layer)
                if any(p.ndim == 3 and len(p) == count for p in layer.parameters(recurse=False))
            ]
            inside = {w: n for w, (n, s, _) in found.causes.items() if layers.is_in(s, block)}
            choices = [w for _, w in found.fixed if inside.get(w) == "topk"]
            if block and owners and len(choices) == 1:  # Two choices mean groups of experts.
                stacked = [p for layer in owners for p in layer.parameters(recurse=False)]
                names = [found.inventory.names[id(p)] for p in stacked if p.shape[:1] == (count,)]
                own = [found.slots[Slot(name, 0)] for name in names]
                found.ties.join([torch.stack([labels, *own], 1)])
                mixtures.append(Experts(labels, node.args[1], block))
                routing = ("topk", "_softmax", "gather", "sum")
                reasons |= {w: block for w, name in inside.items() if name in routing}
                break
    return mixtures, reasons
