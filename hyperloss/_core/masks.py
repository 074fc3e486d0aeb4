"""Reading and checking masks: for each of some parameters, which entries are kept."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.factors import gated_axis
from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import output_axis, warn_if_transposed
from hyperloss._core.sets import common_count, read_named

Mask = dict[str, Tensor]
MasksLike = Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]

_EMPTY = "The mask is empty. It needs an entry for at least one parameter."
_ENTRYWISE = "hyperloss_entrywise"  # A tensor's attribute, which `deepcopy` and `torch.save` keep.


def mark_entrywise(mask: Mask) -> Mask:
    """Note that the mask has no blocks: each of its axes has size 1, or that of the parameter.

    By its shape alone, the mask of a narrower model would pass for a mask of blocks.
    """
    for kept in mask.values():
        setattr(kept, _ENTRYWISE, True)
    return mask


def is_entrywise(kept: Tensor) -> bool:
    return hasattr(kept, _ENTRYWISE)


def pruned_names(inventory: Inventory) -> dict[str, str]:
    """For each parameter that `torch.nn.utils.prune` has renamed, the name that it had before."""
    return {
        alias: alias.removesuffix("_orig")
        for alias in inventory.aliases
        if alias.endswith("_orig") and alias.removesuffix("orig") + "mask" in inventory.aliases
    }


def maskable(module: nn.Module) -> Inventory:
    """The module's inventory, with each pruned parameter's original name as an alias."""
    inventory = Inventory(module)
    for alias, before in pruned_names(inventory).items():
        inventory.aliases[before] = inventory.aliases[alias]
    return inventory


def with_original_names(mask: Mask, inventory: Inventory) -> Mask:
    """A mask that was found for this module, as the user gets it."""
    originals = pruned_names(inventory)
    return mark_entrywise({originals.get(name, name): kept for name, kept in mask.items()})


def unpruned_entries(inventory: Inventory, names: Iterable[str]) -> Mask:
    """For each of these parameters, the entries that no earlier mask has pruned."""
    originals = pruned_names(inventory)
    return {
        name: inventory.tensors[inventory.aliases[f"{originals[name]}_mask"]] != 0
        if name in originals
        else torch.ones_like(inventory.parameters[name], dtype=torch.bool)
        for name in names
    }


def read_masks(masks: MasksLike, inventory: Inventory) -> tuple[Mask, int]:
    """K checked masks, as name -> `[K, ...]`, and K."""
    named, rows = read_named(masks, inventory, "masks")
    mark_entrywise({n: named[n] for n in named if any(is_entrywise(row[n]) for row in rows)})
    check_masks(named, inventory, stacked=True)
    return named, common_count(named, "masks")


def check_masks(named: Mask, inventory: Inventory, stacked: bool) -> None:
    if not named:
        raise ValueError(_EMPTY)
    if buffers := [name for name in named if name not in inventory.parameters]:
        raise ValueError(f"Only parameters can be masked, but {listing(buffers)} is a buffer.")
    for name, mask in named.items():
        shape = inventory.parameters[name].shape
        mask_shape = mask.shape[stacked:]
        fits = _broadcasts if is_entrywise(mask) else divides
        if mask.ndim != len(shape) + stacked or not all(map(fits, mask_shape, shape)):
            if stacked and mask.shape == shape:
                fix = "The K axis is missing: for one mask, pass `[mask]`."
            elif not stacked and mask.shape[1:] == shape:
                fix = "It has a K axis: pick one mask, as in `{n: m[k] for n, m in masks.items()}`."
            elif len(mask_shape) == 1 and mask_shape[0] in shape[:2]:
                fix = "For a mask over units, give it the weight's other axes, with size 1."
            elif is_entrywise(mask):
                fix = "It was found for another model. Find a mask for this one."
            else:
                fix = "Is it for another model? An axis may be shorter only by a whole factor."
            expected = ", ".join(["K"] * stacked + [str(size) for size in shape])
            raise ValueError(
                f"The mask for {name!r} has shape {list(mask.shape)}, "
                f"but expected [{expected}]. {fix}"
            )
        if mask.is_complex():
            raise TypeError(f"The mask for {name!r} has dtype {mask.dtype}. Use bool or float.")
        if (axis := gated_axis(mask_shape)) is not None:
            warn_if_transposed(inventory, name, axis, mask_shape[axis], "mask")
    _check_not_narrower(named, inventory, stacked)


def _check_not_narrower(named: Mask, inventory: Inventory, stacked: bool) -> None:
    """Refuse a mask that lacks some outputs of one layer, and the same share of another's inputs.

    That is how a narrower model's mask looks. Real blocks do not turn round from layer to layer.
    """
    blocks: dict[tuple[int, ...], str] = {}
    for name, mask in named.items():
        sizes, shape = mask.shape[stacked:], inventory.parameters[name].shape
        if len(shape) > 1 and min(sizes[:2]) > 1:
            block = shape[0] // sizes[0], shape[1] // sizes[1]
            blocks[block[::-1] if output_axis(inventory.owners[name]) else block] = name
    for (outputs, inputs), name in blocks.items():
        if inputs == 1 < outputs and (other := blocks.get((1, outputs))):
            raise ValueError(
                f"The mask is for a narrower model: it has 1/{outputs} of the outputs of {name!r} "
                f"and of the inputs of {other!r}. If each entry is meant to cover a block, give it "
                "the parameter's shape with `repeat_interleave`."
            )


def _broadcasts(mask_size: int, size: int) -> bool:
    return mask_size in (1, size)


def divides(mask_size: int, size: int) -> bool:
    return mask_size == size or (0 < mask_size < size and size % mask_size == 0)


def check_finite(named: Mask) -> None:
    for name, mask in named.items():
        if mask.is_floating_point() and not torch.isfinite(mask).all():
            raise ValueError(f"The mask for {name!r} holds NaN or infinity.")


def check_plain(mask: object) -> None:
    """Check a mask for which there is no module to compare with."""
    if not isinstance(mask, Mapping):
        raise TypeError(f"mask must be a dict of name to tensor, but got {type(mask).__name__}.")
    if not mask:
        raise ValueError(_EMPTY)
    for name, value in mask.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise TypeError(
                f"mask must be a dict of name to tensor, "
                f"but maps {name!r} to {type(value).__name__}."
            )
