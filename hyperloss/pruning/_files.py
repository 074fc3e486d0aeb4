"""Masks and pruned models on disk."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.masks import (
    Mask,
    check_masks,
    check_plain,
    is_entrywise,
    mark_entrywise,
    maskable,
)
from hyperloss._core.sets import resolve_names
from hyperloss._io import packing, storage
from hyperloss.pruning._applying import pruning_hooks

_MASK_VERSION = 3  # Version 1 is not packed, and version 2 does not say which masks are entry-wise.
_MODEL_VERSION = 1
_ENTRYWISE = "entrywise"  # An empty part, which a mask has if it must not be read as blocks.
_SAME_AS = "same_as"  # The part of a tied weight: the position of the first name that it has.


def save_mask(mask: Mapping[str, Tensor], path: storage.PathLike) -> None:
    """Write `mask` as a safetensors file, in a bit or less for each entry if it holds only 0 and 1.

    If that fails, `path` is left as it was.
    """
    check_plain(mask)
    flag = torch.empty(0, dtype=torch.bool, device="cpu")
    flags = {f"{name}/{_ENTRYWISE}": flag for name, kept in mask.items() if is_entrywise(kept)}
    storage.save(packing.packed(mask) | flags, path, "mask", _MASK_VERSION)


def load_mask(path: storage.PathLike, module: nn.Module | None = None) -> Mask:
    """Read a mask that `save_mask` wrote.

    Given `module`, check that the mask fits it, and put the mask on its devices. Without one, a
    file that would unpack to more than 256 MiB plus 1,024 times its own size is refused.
    """
    stored, version = storage.load(path, "mask", _MASK_VERSION)
    if version == 1:
        stored = {f"{name}/{packing.WHOLE}": kept for name, kept in stored.items()}

    def flagged(mask: Mask) -> Mask:
        mark_entrywise({n: kept for n, kept in mask.items() if f"{n}/{_ENTRYWISE}" in stored})
        return mask

    if module is None:
        packing.check_size(stored, path)
        return flagged(packing.unpacked(stored, path))
    inventory = maskable(module)

    def check(mask: Mask) -> None:
        try:
            check_masks(resolve_names(mask, inventory, "The mask"), inventory, stacked=False)
        except ValueError as error:
            raise ValueError(f"{path} does not fit this {type(module).__name__}. {error}") from None

    for name, outline in flagged(packing.outlines(stored, path)).items():
        check({name: outline})  # One at a time, as outlines for tied names cannot be compared.
    check(mask := packing.unpacked(stored, path))
    devices = {name: inventory.tensors[inventory.aliases[name]].device for name in mask}
    return flagged({name: kept.to(devices[name]) for name, kept in mask.items()})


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
    storage.save(tensors, path, "pruned", _MODEL_VERSION)


def load_pruned(path: storage.PathLike, module: nn.Module | None = None) -> dict[str, Tensor]:
    """The state dict that `save_pruned` wrote, as dense tensors on the CPU.

    Pass it to `load_state_dict` of a module with no mask applied. Given `module`, first check that
    the file has its names and shapes. The module is not changed. Without one, the size is limited
    as in `load_mask`.
    """
    stored = storage.load(path, "pruned", _MODEL_VERSION)[0]
    names = list(dict.fromkeys(key.rpartition("/")[0] for key in stored))
    ties = {name: stored.pop(key) for name in names if (key := f"{name}/{_SAME_AS}") in stored}

    def with_ties(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            return {name: tensors[names[ties[name]] if name in ties else name] for name in names}
        except (IndexError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged: a tied weight has no values.") from None

    if module is None:
        packing.check_size(stored, path)
    else:
        own = {name: tensor.shape for name, (tensor, _) in _plain_state(module).items()}
        theirs = {n: t.shape for n, t in with_ties(packing.outlines(stored, path)).items()}
        if different := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
            raise ValueError(
                f"{path} does not fit this {type(module).__name__}: one of them lacks "
                f"{listing(different)}, or has another shape there."
            )
    return with_ties(packing.unpacked(stored, path))


def _plain_state(module: nn.Module) -> dict[str, tuple[Tensor, Tensor | None]]:
    """The state dict under the names that it had before pruning, with each tensor's mask."""
    maskable(module)  # For its checks.
    state = module.state_dict()
    if others := [n for n, t in state.items() if getattr(t, "layout", None) != torch.strided]:
        raise TypeError(f"Only dense tensors can be saved, but the module has {listing(others)}.")
    owners = module.named_modules(remove_duplicate=False)
    plain = [f"{path}.{a}".lstrip(".") for path, owner in owners for a in pruning_hooks(owner)]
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
