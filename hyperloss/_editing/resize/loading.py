"""Loading the checkpoint of a resized module into a fresh one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.structure import (
    ATTRIBUTE,
    AWAY,
    records_in,
    removed_layers,
    restructure,
)
from hyperloss._editing.surgery import Change, commit, in_the_modules_mode


@in_the_modules_mode
def load_resized(module: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Load the checkpoint of a resized module into a fresh one of its class; return `module`.

    Each tensor takes the shape that it has in the checkpoint. Make the optimiser afterwards.

    >>> hl.load_resized(nn.Linear(4, 8), nn.Linear(2, 3).state_dict())
    Linear(in_features=2, out_features=3, bias=True)
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, but got {type(state_dict).__name__}.")
    records = applicable(module, records_in(state_dict))
    gone = tuple(f"{path}." for path in removed_layers(records))
    own, theirs = (
        {key for key in s if not key.startswith(gone)} for s in (module.state_dict(), state_dict)
    )
    if mismatched := sorted((own ^ theirs) - records.keys()):
        raise ValueError(f"Only one of the module and the checkpoint has {listing(mismatched)}.")
    shapes = {key: getattr(state_dict[key], "shape", None) for key in own - records.keys()}
    reshape(module, shapes, records)
    module.load_state_dict(state_dict)
    return module


def reshape(module: nn.Module, shapes: Mapping[str, Any], records: Mapping[str, Tensor]) -> None:
    """Give the module these shapes, by key of its state dict, with zeros where they are new."""
    inventory, changes = Inventory(module), {}
    for key, old in module.state_dict().items():
        if key not in shapes or not isinstance(old, Tensor):
            continue
        if (shape := tuple(shapes[key] or ())) == old.shape:
            continue
        if len(shape) != old.ndim or key not in inventory.aliases:
            raise ValueError(
                f"No resize turns {key!r}, of shape {list(old.shape)}, into the checkpoint's."
            )
        name = inventory.aliases[key]
        if layers.is_weighted(inventory.owners[name]) and shape[2:] != old.shape[2:]:
            raise ValueError(f"{key!r} has another kernel size in the checkpoint.")
        if isinstance(inventory.owners[name], nn.Linear) and key.endswith(("weight", "bias")):
            pair = (shapes.get(layers.key(key.rpartition(".")[0], n)) for n in ("weight", "bias"))
            if len({other[0] for other in pair if other}) > 1:
                raise ValueError(f"In the checkpoint, {key!r} does not fit the rest of its layer.")
        zeros = old.new_zeros(shape)
        changes[name] = Change(name, inventory.tensors[name], zeros, partial(_zeros, zeros))
    commit(list(changes.values()), [])
    restructure(module, records)


def applicable(module: nn.Module, records: Mapping[str, Tensor]) -> dict[str, Tensor]:
    by_path = dict(module.named_modules(remove_duplicate=False))
    return {key: record for key, record in records.items() if _applies(by_path, key)}


def _applies(by_path: Mapping[str, nn.Module], key: str) -> bool:
    """Whether the module has the layer and the attribute that a record is about."""
    path, _, name = key.rpartition(".")
    layer = by_path.get(path)
    is_about_layer = name in (layers.SIZES, AWAY)
    return layer is not None and (is_about_layer or hasattr(layer, name.removeprefix(ATTRIBUTE)))


def _zeros(like: Tensor, _: Tensor) -> Tensor:
    return torch.zeros_like(like)
