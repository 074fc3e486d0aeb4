"""Sets as plain tensors by key, for files and state dicts.

A factored weight is stored as its parts. Its base is stored only if it is not the module's weight.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hyperloss._core.factored import as_tensor, factors_of
from hyperloss._core.factors import GATES, PARTS, Factors, as_part, part_label, weight_of
from hyperloss._core.inventory import Inventory


def to_stored(sets: Mapping[str, Tensor], inventory: Inventory) -> dict[str, Tensor]:
    stored = {}
    for name, value in sets.items():
        if (factors := factors_of(value)) is None:
            stored[name] = value
            continue
        parts = {"left": factors.left, "right": factors.right} | factors.parts()
        base, own = factors.unscaled().base, inventory.tensors[name]
        if base is not own and not base.equal(own):
            parts["base"] = base
        stored |= {part_label(name, part): tensor for part, tensor in parts.items()}
    return stored


def from_stored(
    stored: Mapping[str, Tensor], inventory: Inventory, unrolls_whole: bool = False
) -> dict[str, Tensor]:
    """The sets, with the module's devices and dtypes. Only the factors' shapes are checked."""
    sets = {}
    for name in dict.fromkeys(map(weight_of, stored)):
        like = inventory.tensors.get(inventory.aliases.get(name, ""))
        if like is None:
            sets[name] = torch.empty(0)  # The caller reports the unknown name.
        elif name in stored:
            both = stored[name].is_floating_point() and like.is_floating_point()
            sets[name] = stored[name].to(like.device, like.dtype if both else None)
        else:
            factors = _read_factors(name, stored, like)
            sets[name] = as_tensor(factors._replace(unrolls_whole=unrolls_whole))
    return sets


def _read_factors(name: str, stored: Mapping[str, Tensor], like: Tensor) -> Factors:
    labels = {part: part_label(name, part) for part in ("base", *PARTS)}
    parts = {n: as_part(stored[label], like) for n, label in labels.items() if label in stored}
    if not _fit(parts, like.shape):
        shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in parts.items())
        raise ValueError(
            f"{name!r} has factors of shapes {shapes}, "
            f"which do not multiply to K of {list(like.shape)}."
        )
    return Factors.of(parts.pop("base", like).to(like), [len(parts["left"])], parts)


def _fit(parts: Mapping[str, Tensor], shape: torch.Size) -> bool:
    if not all(name in parts and parts[name].ndim == 3 for name in ("left", "right")):
        return False
    count, _, rank = parts["left"].shape
    is_matrix = len(shape) > 1
    rows, columns = (shape[0], shape[1:].numel()) if rank and is_matrix else (0, 0)
    expected = {"base": shape, "left": (count, rows, rank), "right": (count, rank, columns)}
    for name, size in zip(GATES, shape if is_matrix else (), strict=False):
        if name in parts and (blocks := parts[name].shape[1:].numel()) and not size % blocks:
            expected[name] = count, blocks
    return all(tensor.shape == expected.get(name) for name, tensor in parts.items())
