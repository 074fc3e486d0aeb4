"""Reading and checking the three forms in which users give K parameter sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.derived import ReadOnly
from hyperloss._core.errors import listing, suggestion
from hyperloss._core.factored import factors_of
from hyperloss._core.factors import PARTS, Factors, part_label, spread, weight_of
from hyperloss._core.in_place import before_write_back
from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import warn_if_transposed
from hyperloss._core.layout import Layout
from hyperloss._torch.autocast import autocast_dtype

SetsLike = Tensor | Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]

# The key of flat sets. They stay whole until a tile runs, so their gradient is never split up
# and joined again.
FLAT = "<flat>"


@dataclass
class Sets:
    """K checked sets."""

    count: int
    tensors: dict[str, Tensor]  # Each has a leading K axis.
    # The caller's own buffers: one `[K, ...]` tensor, or K tensors for a list of dicts.
    buffers: dict[str, Tensor | list[Tensor]] = field(default_factory=dict)
    # For each sparse weight, the positions of the `[K, n]` values that `tensors` has for it.
    positions: dict[str, Tensor] = field(default_factory=dict)
    # For each factored weight that `tensors` has in parts, the base that all sets share.
    bases: dict[str, Tensor] = field(default_factory=dict)

    def settings(self, inventory: Inventory) -> tuple[str, ...]:
        """The keys of `tensors` that stand for plain attributes of the module."""
        others = [key for key in self.tensors if key not in inventory.tensors and key != FLAT]
        return tuple([key for key in others if weight_of(key) == key])

    @_torch.entry_point
    def write_back(self, updated: Mapping[str, Tensor]) -> None:
        """Copy new buffer values into the caller's tensors: all of them, or on an error none."""
        destinations = {name: own for name, own in self.buffers.items() if name in updated}
        for name, destination in destinations.items():
            if self.count > 1 and _overlaps(destination):
                raise ValueError(
                    f"Buffer {name!r} is updated in place, but the sets share its memory. "
                    "Give each set a real copy, as in `buffer.expand(K, ...).clone()`."
                )
        with torch.no_grad():
            for name, destination in destinations.items():
                if isinstance(destination, Tensor):
                    before_write_back([destination])
                    destination.copy_(updated[name])
                else:
                    before_write_back(destination)
                    for row, value in zip(destination, updated[name], strict=True):
                        row.copy_(value)


def _overlaps(destination: Tensor | list[Tensor]) -> bool:
    if isinstance(destination, Tensor):
        return destination.stride(0) == 0
    return len({_address(row) for row in destination}) < len(destination)


def _address(tensor: Tensor) -> tuple[Any, ...]:
    return _torch.memory_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def unflattened(tensors: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """`tensors`, with any flat sets among them split into views by name."""
    named = layout.unflatten(tensors[FLAT]) if FLAT in tensors else {}
    return named | {key: value for key, value in tensors.items() if key != FLAT}


def in_parts(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """`tensors` with the parts of each factored weight in its place, and the bases of those."""
    parts, bases = {}, {}
    for name, value in tensors.items():
        if (factors := factors_of(value)) is None:
            parts[name] = value
        else:
            bases[name] = factors.unscaled().base
            parts |= {part_label(name, part): t for part, t in factors.parts().items()}
    return parts, bases


def assembled(name: str, base: Tensor, parts: Mapping[str, Tensor], *lead: int) -> Factors | Tensor:
    """One weight from what `in_parts` gave, times its mask if `parts` has one."""
    found = {part: parts[label] for part in PARTS if (label := part_label(name, part)) in parts}
    factors = Factors.of(base, lead, found)
    if (mask := parts.get(part_label(name, "mask"))) is None:
        return factors
    return factors.gated(mask) or factors.dense() * spread(mask, base)


def check_current(layout: Layout, inventory: Inventory) -> None:
    for name, shape in layout.shapes.items():
        if name not in inventory.parameters or inventory.parameters[name].shape != shape:
            raise ValueError(
                f"The module no longer has a parameter {name!r} of shape {list(shape)}, "
                "so this Target is stale. Make a new one."
            )


def read_sets(sets: SetsLike, layout: Layout, inventory: Inventory) -> Sets:
    """Check `sets` against the module as it is now."""
    check_current(layout, inventory)
    if isinstance(sets, Tensor):
        return _read_flat(sets, layout, inventory)
    if isinstance(sets, tuple) and _is_stacked_state(sets):
        sets = {**sets[0], **sets[1]}

    named, rows = read_named(sets, inventory, "sets")
    _check_names(named, layout, inventory)
    for name, value in named.items():
        like = inventory.tensors[name] if name in inventory.tensors else inventory.settings[name][2]
        if not isinstance(like, Tensor):
            _check_numbers(name, value)
            _check_kind(f"sets[{name!r}]", value, value.dtype, inventory.device)
            continue
        if value.shape[1:] != like.shape or not value.ndim:
            _refuse_shape(name, value, like, listed=bool(rows))
        if value.dtype != like.dtype or value.device != like.device:
            _check_kind(f"sets[{name!r}]", value, like.dtype, like.device)
        if name not in inventory.tensors:
            named[name] = value.to_dense() if factors_of(value) else value
        elif type(value) is not Tensor and (factors := factors_of(value)):
            _check_gates(name, factors, inventory)
        elif issubclass(type(value), ReadOnly) and name in layout.shapes:
            with _torch.ignoring_subclasses():  # A call only reads it, and can record a plain one.
                named[name] = value.as_subclass(Tensor)
    buffers: dict[str, Tensor | list[Tensor]] = {
        name: [row[name] for row in rows] if rows else value
        for name, value in named.items()
        if name in inventory.buffers
    }
    return Sets(common_count(named, "sets"), named, buffers)


def _check_numbers(name: str, value: Tensor) -> None:
    if value.ndim != 1 or value.is_complex() or value.dtype == torch.bool:
        raise ValueError(
            f"{name!r} is a number in the module, so the sets need K real numbers for it, but "
            f"they have {describe(value)}."
        )
    if value.requires_grad:
        raise ValueError(
            f"sets[{name!r}] requires a gradient, but it stands for a Python number, which has "
            "none. Make that attribute a tensor in the module."
        )


def _check_gates(name: str, factors: Factors, inventory: Inventory) -> None:
    """Warn of gates on the wrong axis of a Conv1D. Only gates for blocks, such as heads, tell."""
    for axis, gates in enumerate((factors.rows, factors.columns)):
        if gates is not None and gates.shape[1] < factors.base.shape[axis]:
            warn_if_transposed(inventory, name, axis, gates.shape[1], "scaling")


def read_named(
    given: object, inventory: Inventory, what: str
) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
    """A dict of `[K, ...]` tensors from such a dict or from K dicts; and those K dicts, if any."""
    if isinstance(given, Mapping):
        return resolve_names(given, inventory, what), []
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(
            f"{what} must be a dict of name to [K, *shape] or a list of K dicts"
            f"{', or a [K, P] tensor' if what == 'sets' else ''}, but got {type(given).__name__}."
        )
    if not given:
        raise ValueError(f"{what} is an empty list, but K must be at least 1.")
    rows = [resolve_names(row, inventory, f"{what}[{k}]") for k, row in enumerate(given)]
    for k, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"{what}[{k}] and {what}[0] must have the same names, "
                f"but one is missing {listing(sorted(row.keys() ^ rows[0].keys()))}."
            )
        for name, value in row.items():
            if describe(value) != describe(rows[0][name]):
                raise ValueError(
                    f"{what}[{k}][{name!r}] has {describe(value)}, "
                    f"but {what}[0][{name!r}] has {describe(rows[0][name])}."
                )
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}, rows


def resolve_names(given: object, inventory: Inventory, what: str) -> dict[str, Tensor]:
    """The dict `given` with aliases resolved, in the module's order."""
    if not isinstance(given, Mapping):
        fix = " Use `hyperloss.stack(modules)`." if isinstance(given, nn.Module) else ""
        raise TypeError(
            f"{what} must be a dict of name to tensor, but got {type(given).__name__}.{fix}"
        )
    named: dict[str, Tensor] = {}
    has_settings = what.startswith("sets")  # Masks and scores have none.
    for alias, value in _flat_items(given):
        if alias not in inventory.aliases and not (has_settings and alias in inventory.settings):
            known = [*inventory.tensors, *(inventory.settings if has_settings else ())]
            raise ValueError(
                f"{what} has {alias!r}, but the module has no parameter or buffer of that name. "
                + suggestion(alias, known)
            )
        if not isinstance(value, Tensor):
            raise TypeError(f"{what}[{alias!r}] must be a tensor, but got {type(value).__name__}.")
        name = inventory.aliases.get(alias, alias)
        if name in named and not _interchangeable(named[name], value):
            raise ValueError(
                f"{alias!r} is tied to {name!r}, but {what} has two different tensors for them. "
                f"Give {name!r} only."
            )
        named.setdefault(name, value)
    ordered = {name: named[name] for name in inventory.tensors if name in named}
    if len(ordered) == len(named):
        return ordered
    return ordered | {name: named[name] for name in sorted(named.keys() - ordered.keys())}


def _flat_items(given: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Nested dicts, such as `TensorDict.from_modules` makes, spell a name one part at a time."""
    items = []
    for key, value in given.items():
        if isinstance(value, Tensor) or not isinstance(value, Mapping):
            items.append((key, value))
        else:
            items += [(f"{key}.{rest}", inner) for rest, inner in _flat_items(value)]
    return items


def common_count(named: Mapping[str, Tensor], what: str) -> int:
    """The length of the leading axis that all of `named` share."""
    first, count = next((name, len(value)) for name, value in named.items())
    for name, value in named.items():
        if value.shape[0] != count:
            raise ValueError(
                f"{what} have unequal K: {count} for {first!r}, but {len(value)} for {name!r}."
            )
    if count == 0:
        raise ValueError(f"{what} are empty, but K must be at least 1.")
    return count


def describe(tensor: Tensor) -> str:
    return f"shape {list(tensor.shape)}, {tensor.dtype}, on {tensor.device}"


def _interchangeable(a: Tensor, b: Tensor) -> bool:
    # Two equal tensors that want gradients are not: only one of them would get any.
    return a is b or (not (a.requires_grad or b.requires_grad) and torch.equal(a, b))


def _is_stacked_state(pair: tuple[Any, ...]) -> bool:
    """Whether this is the (parameters, buffers) that `stack_module_state` returns."""
    dicts = len(pair) == 2 and all(isinstance(part, Mapping) for part in pair)
    return dicts and not pair[0].keys() & pair[1].keys()


def _read_flat(flat: Tensor, layout: Layout, inventory: Inventory) -> Sets:
    if flat.ndim != 2:
        one = flat.shape == (layout.size,)
        fix = " The K axis is missing: for one set, pass `sets[None]`." if one else ""
        raise ValueError(
            f"Flat sets have shape {list(flat.shape)}, but expected [K, {layout.size}].{fix}"
        )
    layout._check_width(flat)
    parameters = [inventory.parameters[name] for name in layout.shapes]
    dtype = reduce(torch.promote_types, {p.dtype for p in parameters})
    for device in {p.device for p in parameters}:
        _check_kind("sets", flat, dtype, device)
    return Sets(common_count({FLAT: flat}, "sets"), {FLAT: flat})


def _check_names(named: Mapping[str, Tensor], layout: Layout, inventory: Inventory) -> None:
    selected = layout.shapes
    if named.keys() == selected.keys():
        return
    if extra := [n for n in named if n in inventory.parameters and n not in selected]:
        raise ValueError(
            f"sets has {listing(extra)}, which this Target does not select. Leave them out "
            "(`stack` and `repeat` take `select` too), or widen the Target's `select`."
        )
    if missing := [name for name in selected if name not in named]:
        raise ValueError(
            f"sets is missing {listing(missing)}. Give every selected parameter, or narrow "
            "the Target's `select`, so that the others are read from the module."
        )


def _refuse_shape(name: str, value: Tensor, like: Tensor, listed: bool) -> NoReturn:
    if listed:
        raise ValueError(
            f"{name!r} has shape {list(value.shape[1:])} in each dict of the list, "
            f"but expected {list(like.shape)}."
        )
    if value.shape == like.shape:
        fix = "The K axis is missing: for one set, pass `[sets]` or `tensor[None]`."
    else:
        fix = "Shapes must match exactly; nothing is broadcast."
    expected = ", ".join(["K", *map(str, like.shape)])
    raise ValueError(
        f"sets[{name!r}] has shape {list(value.shape)}, but expected [{expected}]. {fix}"
    )


def _check_kind(what: str, value: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(
            f"{what} is on device {value.device}, but the module is on {device}. "
            f"Move it with `.to({str(device)!r})`, or move the module."
        )
    if value.dtype == dtype:
        return
    # Under autocast, a hypernetwork emits half precision for a module that is kept in float32.
    if not (dtype == torch.float32 and value.dtype == autocast_dtype(device)):
        raise TypeError(
            f"{what} has dtype {value.dtype}, but the module has {dtype}. "
            f"Convert it with `.to({dtype})`, or convert the module."
        )
