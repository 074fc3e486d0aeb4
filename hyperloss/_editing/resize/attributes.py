"""Which attributes of a module may hold a size that an edit changes, such as `num_heads`."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._editing.resize import layers
from hyperloss._editing.resize.rewriting import HEAD_COUNT, rewritten
from hyperloss._editing.resize.structure import ATTRIBUTE, FIRST_HEADS, OF_CONFIG
from hyperloss._editing.resize.units import Units
from hyperloss._engine import Value, values_in

EXPERT_COUNT = re.compile(r"(^|_)experts?$")
_QUERIES_FOR_EACH_KEY = re.compile(r"(key_value|kv)_groups$|^n_rep$|queries_per_kv$")

NewSize = Callable[[Tensor], int]  # From the units along an axis to its size after the edit.


class Attribute(NamedTuple):
    """An attribute of a module class. It follows an edit in all instances, or in none."""

    owner: type[nn.Module]
    name: str

    def is_count(self) -> bool:
        """Whether its name says that it follows, even if the example runs without that."""
        patterns = HEAD_COUNT, EXPERT_COUNT, _QUERIES_FOR_EACH_KEY
        return self.name != FIRST_HEADS and any(pattern.search(self.name) for pattern in patterns)


def candidates(units: Units, new_size: NewSize) -> dict[Attribute, dict[str, Tensor]]:
    """The attributes that equal a size which changes in their module's own forward.

    They may be equal by chance. Each comes with the records that would change it.
    """
    seen: dict[str, set[Value]] = {}
    for node, scope in zip(units.recording.nodes, units.recording.scopes, strict=True):
        seen.setdefault(scope, set()).update(node.operands(), values_in(node.result))
    found: dict[Attribute, dict[str, Tensor]] = {}
    for path in units.recording.calls:
        layer = units.inventory.root.get_submodule(path)
        if layers.is_weighted(layer) or isinstance(layer, (*layers.NORMS, nn.MultiheadAttention)):
            continue
        sizes = {name: value for name, value in _attributes(layer) if _is_size(value)}
        axes = (m for value in seen.get(path, ()) if sizes for m in units.axes(value).values())
        usual = _changes((len(members), new_size(members)) for members in axes)
        for name, old in sizes.items():
            new = usual
            if EXPERT_COUNT.search(name):
                near = (e for e in units.experts if layers.are_nested(path, e.block))
                new = _changes((len(e.units), new_size(e.units)) for e in near)
            elif _QUERIES_FOR_EACH_KEY.search(name):
                tables = (shared.queries for shared in units.shared if shared.scope == path)
                new = _changes((len(t[0]), max(map(new_size, t))) for t in tables)
            changed = new.get(old, old) if type(old) is int else [new.get(n, n) for n in old]
            if changed != (old if type(old) is int else list(old)):
                values = {name: changed}
                if HEAD_COUNT.search(name) and type(old) is int and _may_rewrite(layer, old):
                    values[FIRST_HEADS] = old
                for key, value in values.items():
                    records = found.setdefault(Attribute(type(layer), key), {})
                    records[layers.key(path, ATTRIBUTE + key)] = torch.tensor(value, device="cpu")
    return found


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """The layer's attributes, and the counts of heads that its forward reads from a config."""
    yield from vars(layer).items()
    if "config" in vars(layer):
        for name in filter(HEAD_COUNT.search, layers.names_in(type(layer).forward)):
            if name not in vars(layer):
                yield OF_CONFIG + name, getattr(layer.config, name, None)


def _may_rewrite(layer: Any, heads: int) -> bool:
    return not hasattr(layer, "made_with_heads") and rewritten(layer.__class__, heads) is not None


def _changes(pairs: Iterator[tuple[int, int]]) -> dict[int, int]:
    """Old size -> new size, for the sizes that change to the same new one in all the pairs."""
    options: dict[int, set[int]] = {}
    for old, new in pairs:
        if old != new:
            options.setdefault(old, set()).add(new)
    return {old: min(sizes) for old, sizes in options.items() if len(sizes) == 1}


def _is_size(value: Any) -> bool:
    is_list = type(value) in (list, tuple, torch.Size)
    return all(type(item) is int for item in value) if is_list else type(value) is int
