"""Sets as plain tensors by key, for files and state dicts.

A factored weight is stored as its parts. Its base is stored only if it is not the module's weight.
Otherwise a sketch of it is stored, by which a module with other weights is told apart.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hyperloss._core.factored import as_tensor, factors_of
from hyperloss._core.factors import GATES, PARTS, Factors, as_part, part_label, weight_of
from hyperloss._core.inventory import Inventory
from hyperloss._core.settings import as_rows

_SKETCH_SIZE = 8
_CHUNK = 2**22  # This many entries are converted to float64 at a time.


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
        elif not own.is_meta:  # As bytes, which no change of dtype or device will round.
            parts["base_sketch"] = _sketch(own).view(torch.uint8)
        stored |= {part_label(name, part): tensor for part, tensor in parts.items()}
    return stored


def from_stored(stored: Mapping[str, Tensor], inventory: Inventory) -> dict[str, Tensor]:
    """The sets, with the module's devices and dtypes. Only factored weights are checked."""
    sets = {}
    for name in dict.fromkeys(map(weight_of, stored)):
        like = inventory.tensors.get(inventory.aliases.get(name, ""))
        if like is None and name in stored and name in inventory.settings:
            like = inventory.settings[name].value
            if not isinstance(like, Tensor):
                sets[name] = as_rows(stored[name].flatten().tolist(), inventory.device)
                continue
        if like is None:
            sets[name] = torch.empty(0)  # The caller reports the unknown name.
        elif name in stored:
            both = stored[name].is_floating_point() and like.is_floating_point()
            sets[name] = stored[name].to(like.device, like.dtype if both else None)
        else:
            sets[name] = as_tensor(_read_factors(name, stored, like))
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
    if (sketch := stored.get(part_label(name, "base_sketch"))) is not None:
        _check_base(name, like, sketch)
    return Factors.of(parts.pop("base", like).to(like), [len(parts["left"])], parts)


def _fit(parts: Mapping[str, Tensor], shape: torch.Size) -> bool:
    if not all(name in parts and parts[name].ndim == 3 for name in ("left", "right")):
        return False
    count, _, rank = parts["left"].shape
    if count >= 2**31:  # Empty factors can claim any number of sets.
        return False
    is_matrix = len(shape) > 1
    rows, columns = (shape[0], shape[1:].numel()) if rank and is_matrix else (0, 0)
    expected = {"base": shape, "left": (count, rows, rank), "right": (count, rank, columns)}
    for name, size in zip(GATES, shape if is_matrix else (), strict=False):
        if name in parts and (blocks := parts[name].shape[1:].numel()) and not size % blocks:
            expected[name] = count, blocks
    return all(tensor.shape == expected.get(name) for name, tensor in parts.items())


def _sketch(weight: Tensor) -> Tensor:
    """Some fixed sums in which every entry counts, then the dtype's precision and the norm."""
    matrix = torch.atleast_1d(weight.detach())[..., None].flatten(1)
    # The cosines of squares are as good as random numbers, and the same in every release.
    steps = torch.arange(sum(matrix.shape) * _SKETCH_SIZE, dtype=torch.float64, device="cpu")
    left, right = steps.square().cos().view(-1, _SKETCH_SIZE).split(list(matrix.shape))
    info, rows = torch.finfo(weight.dtype), max(_CHUNK // max(matrix.shape[1], 1), 1)
    sums, squares = steps.new_zeros(_SKETCH_SIZE), matrix.numel() * info.tiny**2
    for chunk, own in zip(matrix.split(rows), left.split(rows), strict=True):
        values = chunk.cpu().double().nan_to_num(0, 0, 0)
        sums, squares = sums + (values @ right * own).sum(0), squares + float(values.square().sum())
    return torch.cat([sums, sums.new_tensor([info.eps, squares**0.5])])


def _check_base(name: str, weight: Tensor, saved: Tensor) -> None:
    """The weight may differ from the saved base only by conversion to another dtype."""
    if weight.is_meta:
        return
    before, now = saved.cpu().clone().view(torch.float64), _sketch(weight)
    (old_eps, old_norm), (eps, norm) = before[-2:].tolist(), now[-2:].tolist()
    rounding = 0 if eps == old_eps else max(old_eps * old_norm, eps * norm) / 2
    if (before - now)[:-2].square().mean().sqrt() > max(rounding, 1e-11 * norm):
        raise ValueError(
            f"{name!r} was saved as a change to other weights than the module has now. "
            "First load the weights that the module had when the sets were saved."
        )
