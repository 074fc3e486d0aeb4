"""Masks and pruned models on disk."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.masks import Mask, check_masks, check_plain, maskable
from hyperloss._core.sets import resolve_names
from hyperloss._io import packing, storage
from hyperloss.pruning._applying import pruned_attributes

_MASK_VERSION = 2  # Version 1 is not packed.
_MODEL_VERSION = 1
_SAME_AS = "same_as"  # The part of a tied weight: the position of the first name that it has.


def save_mask(mask: Mapping[str, Tensor], path: storage.PathLike) -> None:
    """Write `mask` as a safetensors file, in a bit or less for each entry if it holds only 0 and 1.

    If that fails, `path` is left as it was.
    """
    check_plain(mask)
    storage.save(packing.packed(mask), path, "mask", _MASK_VERSION, checksum=True)


def load_mask(path: storage.PathLike, module: nn.Module | None = None) -> Mask:
    """Read a mask that `save_mask` wrote.

    Given `module`, check that the mask fits it, and put the mask on its devices.
    """
    stored, version = storage.load(path, "mask", _MASK_VERSION)
    mask = stored if version == 1 else packing.unpacked(stored, path)
    if module is None:
        return mask
    inventory = maskable(module)
    try:
        check_masks(resolve_names(mask, inventory, "The mask"), inventory, stacked=False)
    except ValueError as error:
        raise ValueError(f"{path} does not fit this {type(module).__name__}. {error}") from None
    return {n: kept.to(inventory.tensors[inventory.aliases[n]].device) for n, kept in mask.items()}


def save_pruned(module: nn.Module, path: storage.PathLike) -> None:
    """Write the module's state dict in a file whose size follows its nonzero weights.

    It may be masked, or have had `make_permanent`. Either way the file has the plain names, with
    zeros for the pruned weights. The module is not changed, nor is `path` if the write fails.
    """
    state = _plain_state(module)
    unique: dict[tuple[object, ...], str] = {}  # Tied weights are stored once.
    tensors = {}
    for name, (tensor, mask) in state.items():
        key = _identity(tensor), None if mask is None else id(mask)
        if (first := unique.setdefault(key, name)) != name:
            tensors[f"{name}/{_SAME_AS}"] = torch.tensor(list(state).index(first), device="cpu")
        else:
            tensors |= packing.packed({name: tensor if mask is None else tensor * mask})
    storage.save(tensors, path, "pruned", _MODEL_VERSION, checksum=True)


def load_pruned(path: storage.PathLike) -> dict[str, Tensor]:
    """The state dict that `save_pruned` wrote, as dense tensors on the CPU.

    Pass it to `load_state_dict` of a module with no mask applied.
    """
    stored = storage.load(path, "pruned", _MODEL_VERSION)[0]
    names = list(dict.fromkeys(key.rpartition("/")[0] for key in stored))
    ties = {name: stored.pop(key) for name in names if (key := f"{name}/{_SAME_AS}") in stored}
    tensors = packing.unpacked(stored, path)
    try:
        return {name: tensors[names[ties[name]] if name in ties else name] for name in names}
    except (IndexError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged: a tied weight has no values.") from None


def _plain_state(module: nn.Module) -> dict[str, tuple[Tensor, Tensor | None]]:
    """The state dict under the names that it had before pruning, with each tensor's mask."""
    maskable(module)  # For its checks.
    state = module.state_dict()
    if others := [n for n, t in state.items() if getattr(t, "layout", None) != torch.strided]:
        raise TypeError(f"Only dense tensors can be saved, but the module has {listing(others)}.")
    owners = module.named_modules(remove_duplicate=False)
    plain = [f"{path}.{a}".lstrip(".") for path, owner in owners for a in pruned_attributes(owner)]
    originals = {f"{name}_orig": name for name in plain}
    masks = {n: state.pop(f"{originals[n]}_mask") for n in list(state) if n in originals}
    # Each place that holds a tied weight has a mask of its own.
    first: dict[object, Tensor] = {}
    for name, mask in masks.items():
        known = first.setdefault(_identity(state[name]), mask)
        masks[name] = known if known is mask or torch.equal(known, mask) else mask
    return {originals.get(name, name): (tensor, masks.get(name)) for name, tensor in state.items()}


def _identity(tensor: Tensor) -> object:
    if not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
