"""Which attributes of a module may hold a size that an edit changes, such as `num_heads`."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._editing.resize import layers
from hyperloss._editing.resize.structure import ATTRIBUTE
from hyperloss._editing.resize.units import Units
from hyperloss._engine import Value, values_in

HEAD_COUNT = re.compile(r"heads|^(n|num)_?(\w+_)?head$")


class Attribute(NamedTuple):
    """It means the same in all modules of a class, so it changes in all of them or in none."""

    owner: type[nn.Module]
    name: str

    def counts_heads(self) -> bool:
        return bool(HEAD_COUNT.search(self.name))


def candidates(
    units: Units, new_size: Callable[[Tensor], int]
) -> dict[Attribute, dict[str, Tensor]]:
    """The attributes that equal a size which changes in their module's own forward.

    That may be chance. With each come the records that would change it.

    Args:
        new_size: From the units along an axis to the size of that axis after the edit.
    """
    seen: dict[str, set[Value]] = {}
    for node, scope in zip(units.recording.nodes, units.recording.scopes, strict=True):
        seen.setdefault(scope, set()).update(node.operands(), values_in(node.result))
    found: dict[Attribute, dict[str, Tensor]] = {}
    for path, values in seen.items():
        layer = units.inventory.root.get_submodule(path)
        if layers.is_weighted(layer) or isinstance(layer, (*layers.NORMS, nn.MultiheadAttention)):
            continue
        sizes = {name: value for name, value in vars(layer).items() if _is_size(value)}
        changes: dict[int, set[int]] = {}
        for value in values if sizes else ():
            for members in units.axes(value).values():
                if (size := new_size(members)) != len(members):
                    changes.setdefault(len(members), set()).add(size)
        new = {old: min(options) for old, options in changes.items() if len(options) == 1}
        for name, old in sizes.items():
            changed = new.get(old, old) if type(old) is int else [new.get(n, n) for n in old]
            if changed != (old if type(old) is int else list(old)):
                records = found.setdefault(Attribute(type(layer), name), {})
                records[layers.key(path, ATTRIBUTE + name)] = torch.tensor(changed, device="cpu")
    return found


def _is_size(value: Any) -> bool:
    is_list = type(value) in (list, tuple, torch.Size)
    return all(type(item) is int for item in value) if is_list else type(value) is int
