"""Masks on disk."""

from collections.abc import Mapping

from torch import Tensor, nn

from hyperloss._core.masks import Mask, check_masks, check_plain, maskable
from hyperloss._core.sets import resolve_names
from hyperloss._io import storage

_VERSION = 1


def save_mask(mask: Mapping[str, Tensor], path: storage.PathLike) -> None:
    """Write `mask` as a safetensors file. If that fails, `path` is left as it was."""
    check_plain(mask)
    storage.save(mask, path, "mask", _VERSION)


def load_mask(path: storage.PathLike, module: nn.Module | None = None) -> Mask:
    """Read a mask that `save_mask` wrote.

    Given `module`, check that the mask fits it, and put the mask on its devices.
    """
    mask = storage.load(path, "mask", _VERSION)[0]
    if module is None:
        return mask
    inventory = maskable(module)
    try:
        check_masks(resolve_names(mask, inventory, "The mask"), inventory, stacked=False)
    except ValueError as error:
        raise ValueError(f"{path} does not fit this {type(module).__name__}. {error}") from None
    return {n: kept.to(inventory.tensors[inventory.aliases[n]].device) for n, kept in mask.items()}
