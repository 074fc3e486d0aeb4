"""Exporting sets, as an ordinary module or as a file."""

from collections.abc import Mapping
from numbers import Integral

import torch
from torch import Tensor, nn

from hyperloss._core.compact import Factors
from hyperloss._core.inventory import Inventory, copy_module, unwrapped
from hyperloss._core.low_rank import LowRankTensor, low_rank
from hyperloss._core.sets import SetsLike, unflattened
from hyperloss._engine.target import Target, check_target, evaluator_of
from hyperloss._io import storage

_VERSION = 1
# A low-rank weight is stored as two tensors, with these suffixes.
_LEFT, _RIGHT = "::left", "::right"


def to_module(target: Target, sets: SetsLike, index: int | None = None) -> nn.Module:
    """A copy of the target's module that holds one set. For a state dict, call its `state_dict()`.

    The copy shares no memory with the sets or the module, and no gradient flows back from it.

    >>> target = hl.Target(nn.Linear(2, 1))
    >>> sets = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    >>> hl.to_module(target, sets, 1).state_dict()["bias"]
    tensor([6.])

    Args:
        target: The module, without any compiled or data-parallel wrapper in the copy.
        sets: Any form of sets. Buffers among them are copied too.
        index: Which set. It may be left out if K is 1.
    """
    named, count = read_by_name(target, sets, "to_module")
    index = read_index(index, count)
    copy = copy_module(unwrapped(target.module))
    tensors = Inventory(copy).tensors
    with torch.no_grad():
        for name, value in named.items():
            tensors[name].copy_(value[index])
    return copy


def save_sets(target: Target, sets: SetsLike, path: storage.PathLike) -> None:
    """Write `sets` as a safetensors file. If that fails, `path` is left as it was.

    Low-rank sets are stored as their factors, without the module's weights that they change.
    """
    named, _ = read_by_name(target, sets, "save_sets")
    module_tensors = Inventory(target.module).tensors
    tensors: dict[str, Tensor] = {}
    for name, value in named.items():
        if factors := own_factors(value, module_tensors[name]):
            tensors |= {name + _LEFT: factors.left, name + _RIGHT: factors.right}
        else:
            tensors[name] = value
    storage.save(tensors, path, "sets", _VERSION)


def load_sets(path: storage.PathLike, target: Target) -> dict[str, Tensor]:
    """Read what `save_sets` wrote, check that it fits `target`, and put it on the module's devices.

    Floating-point values take the module's dtype. Low-rank sets come back factored, as changes to
    the weights that the module has now.
    """
    check_target(target, "load_sets")
    stored, inventory = storage.load(path, "sets", _VERSION), Inventory(target.module)
    try:
        names = dict.fromkeys(key.removesuffix(_LEFT).removesuffix(_RIGHT) for key in stored)
        sets = {name: _restore(name, stored, inventory) for name in names}
        return read_by_name(target, sets, "load_sets")[0]
    except (ValueError, TypeError) as error:
        kind = type(target.module).__name__
        raise ValueError(f"{path} does not fit this Target of a {kind}. {error}") from None


def _restore(name: str, stored: Mapping[str, Tensor], inventory: Inventory) -> Tensor:
    like = inventory.tensors.get(inventory.aliases.get(name, ""))
    if like is None:
        return torch.empty(0)  # `read_by_name` reports the unknown name.
    if name in stored:
        both = stored[name].is_floating_point() and like.is_floating_point()
        return stored[name].to(like.device, like.dtype if both else None)
    left, right = (stored.get(name + suffix, torch.empty(0)).to(like) for suffix in (_LEFT, _RIGHT))
    fits = left.ndim == right.ndim == 3 and (len(left), left.shape[2]) == right.shape[:2]
    if fits and left.shape[2]:
        fits = like.ndim > 1 and (left.shape[1], right.shape[2]) == like.flatten(1).shape
    if not fits:
        raise ValueError(
            f"{name!r} has factors of shapes {list(left.shape)} and {list(right.shape)}, "
            f"which do not multiply to K of {list(like.shape)}."
        )
    return low_rank(like, left, right)


def own_factors(value: Tensor, weight: Tensor) -> Factors | None:
    """The factors of `value`, if it is a low-rank change to `weight` and not to another tensor."""
    if not isinstance(value, LowRankTensor):
        return None
    return (
        value.factors if value.factors.base is weight or value.factors.base.equal(weight) else None
    )


def read_by_name(target: Target, sets: SetsLike, caller: str) -> tuple[dict[str, Tensor], int]:
    """Checked sets in the dict form, and K."""
    checked = evaluator_of(target, caller).read(sets)[1]
    return unflattened(checked.tensors, target.layout), checked.count


def read_index(index: object, count: int) -> int:
    if index is None and count > 1:
        raise ValueError(f"There are {count} sets, so say which one with `index`.")
    if isinstance(index, Tensor) and index.numel() == 1:
        index = index.item()
    index = 0 if index is None else index
    if isinstance(index, bool) or not isinstance(index, Integral):
        raise TypeError(f"index must be an int, but got {index!r}.")
    if not -count <= int(index) < count:
        raise ValueError(f"index is {index}, but there are only {count} sets.")
    return int(index)
