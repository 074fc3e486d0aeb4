"""Loading the checkpoint of a resized module into a fresh one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.fit import check_fit, without_values
from hyperloss._editing.resize.structure import (
    ATTRIBUTE,
    AWAY,
    records_in,
    removed_layers,
    restructure,
)
from hyperloss._editing.surgery import Change, commit, in_the_modules_mode

_MOST_REPEATED = 2**28  # The bytes that an expanded tensor may stand for.


@in_the_modules_mode
def load_resized(module: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Load the checkpoint of a resized module into a fresh one of its class; return `module`.

    Each tensor takes the shape that it has in the checkpoint. Make the optimiser afterwards. A
    checkpoint whose layers do not fit each other is refused, and the module is then unchanged.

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
    # A rehearsal, which takes no memory whatever sizes the checkpoint claims.
    fresh, resized = without_values(module), without_values(module)
    outlines = {key: _on_meta(key, value) for key, value in state_dict.items()}
    try:
        reshape(resized, shapes, records)
        resized.load_state_dict(outlines | records)
    except (RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"The checkpoint does not fit this module. {error}") from error
    check_fit(fresh, resized)
    with uninterrupted():
        reshape(module, shapes, records)
        module.load_state_dict(state_dict)
    return module


def _on_meta(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if not value.is_sparse and value.nbytes > value.untyped_storage().nbytes() + _MOST_REPEATED:
        raise ValueError(f"{key!r} claims a shape of {list(value.shape)}, but has few values.")
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def reshape(module: nn.Module, shapes: Mapping[str, Any], records: Mapping[str, Tensor]) -> None:
    """Give the module these shapes, by key of its state dict, with zeros where they are new."""
    inventory, changes = Inventory(module), {}
    for key, old in module.state_dict().items():
        if key not in shapes or not isinstance(old, Tensor):
            continue
        if (shape := tuple(shapes[key] or ())) == old.shape:
            continue
        name = inventory.aliases.get(key, "")
        if len(shape) != old.ndim or not name or isinstance(inventory.owners[name], layers.FIXED):
            raise ValueError(
                f"No resize turns {key!r}, of shape {list(old.shape)}, into the checkpoint's."
            )
        if layers.is_weighted(inventory.owners[name]) and shape[2:] != old.shape[2:]:
            raise ValueError(f"{key!r} has another kernel size in the checkpoint.")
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
