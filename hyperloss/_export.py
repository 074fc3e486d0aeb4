"""Exporting sets, as an ordinary module or as a file."""

from numbers import Integral

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory, copy_with
from hyperloss._core.sets import SetsLike, unflattened
from hyperloss._core.stored import from_stored, to_stored
from hyperloss._engine import Target, check_target, evaluator_of
from hyperloss._io import storage

# Version 1 can hold dense sets, and those of a `LowRank` head. Version 2 holds any factored weight,
# and version 3 adds a sketch of each base that is left out.
_VERSION = 3


@_torch.entry_point
def to_module(target: Target, sets: SetsLike, index: int | None = None) -> nn.Module:
    """A copy of the target's module that holds one set. For a state dict, call its `state_dict()`.

    The copy shares no memory with the sets or the module, and no gradient flows back from it.

    >>> target = hl.Target(nn.Linear(2, 1))
    >>> sets = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    >>> hl.to_module(target, sets, 1).state_dict()["bias"]
    tensor([6.])

    Args:
        target: The module, without any compiled or data-parallel wrapper in the copy.
        sets: Any form of sets. Buffers and settings among them are copied too.
        index: Which set. It may be left out if K is 1.
    """
    named, count = read_by_name(target, sets, "to_module")
    index = read_index(index, count)
    with torch.no_grad():
        return copy_with(target.module, {name: value[index] for name, value in named.items()})


def save_sets(target: Target, sets: SetsLike, path: storage.PathLike) -> None:
    """Write `sets` as a safetensors file. If that fails, `path` is left as it was.

    Factored weights are stored as their factors, without the module's weights that they change.
    """
    named, _ = read_by_name(target, sets, "save_sets")
    storage.save(to_stored(named, Inventory(target.module)), path, "sets", _VERSION)


def load_sets(path: storage.PathLike, target: Target) -> dict[str, Tensor]:
    """Read what `save_sets` wrote, check that it fits `target`, and put it on the module's devices.

    Floating-point values take the module's dtype. Factored weights come back factored. The module
    must have the weights that they were saved as changes to. A pickle, or a truncated or damaged
    file, is refused.
    """
    check_target(target, "load_sets")
    stored = storage.load(path, "sets", _VERSION)[0]
    try:
        sets = from_stored(stored, Inventory(target.module))
        return read_by_name(target, sets, "load_sets")[0]
    except (ValueError, TypeError, RuntimeError) as error:
        kind = type(target.module).__name__
        raise ValueError(f"{path} does not fit this Target of a {kind}. {error}") from None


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
