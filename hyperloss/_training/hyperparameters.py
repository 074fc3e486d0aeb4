"""From hyper-parameters as users give them to their values for one step, set and parameter."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import lru_cache
from itertools import filterfalse
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyperloss._core.errors import listing, suggestion, warn
from hyperloss._core.factors import part_label, weight_of
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import matching
from hyperloss.optim import Muon, Optimizer

Optimizers = Optimizer | Mapping[str, Optimizer]  # One for all parameters, or several by glob.
T = TypeVar("T", bound=Optimizers)
Rows = slice | Sequence[int]

_NUMBERS = frozenset({float, int, bool})
_USUAL = _NUMBERS | {Tensor}


def checked(optimizer: T) -> T:
    """Check `optimizer` and return it. A dict is copied, so that the user cannot change it."""
    if isinstance(optimizer, Optimizer) or not isinstance(optimizer, Mapping):
        _check_optimizer(optimizer)
        return optimizer
    if not optimizer or not all(isinstance(key, str) for key in optimizer):
        raise TypeError(
            f"A dict of optimisers needs names or globs as keys, but has {list(optimizer)}."
        )
    for each in optimizer.values():
        _check_optimizer(each)
    return dict(optimizer)  # type: ignore[return-value]


def each_of(optimizer: Optimizers) -> Collection[Optimizer]:
    return [optimizer] if isinstance(optimizer, Optimizer) else optimizer.values()


def kind_of(optimizer: Optimizers) -> Any:
    """The name of its class, or a dict of those."""
    return mapped(optimizer, lambda each: type(each).__name__)


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        is_class = isinstance(optimizer, type)
        kind = optimizer if isinstance(optimizer, type) else type(optimizer)
        raise TypeError(
            "optimizer must come from `hyperloss.optim`, as in `hyperloss.optim.SGD(lr=0.1)`, "
            f"but got {'the class ' * is_class}{kind.__module__}.{kind.__name__}."
        )
    if type(optimizer).update is Optimizer.update:
        raise TypeError(
            f"{type(optimizer).__name__} must define `update(parameter, gradient, state, step)`."
        )


def check_clip_norm(clip_norm: object, count: int | None = None) -> None:
    """`count` is K, if that is known yet."""
    if isinstance(clip_norm, Tensor):
        if clip_norm.ndim > 1:
            raise ValueError(
                f"clip_norm must be a scalar or [K], but has shape {list(clip_norm.shape)}."
            )
        if count is not None:
            check_leading_axis("clip_norm", clip_norm, count)
    elif isinstance(clip_norm, bool) or not isinstance(clip_norm, Real | None):
        raise TypeError(f"clip_norm must be a number, a tensor or None, but got {clip_norm!r}.")
    elif clip_norm is not None and not float(clip_norm) > 0:
        raise ValueError(f"clip_norm must be above 0, but got {clip_norm}. None turns it off.")


def values_of(optimizer: Optimizers) -> dict[str, Any]:
    """Its hyper-parameters, by name. For a dict of optimisers, these are under its keys."""
    if not isinstance(optimizer, Optimizer):
        return {key: values_of(each) for key, each in optimizer.items()}
    found, may_be_scheduled = {}, _may_be_scheduled(optimizer.__class__)  # type: ignore[arg-type]
    for name in (*getattr(optimizer, "__dataclass_fields__", ()), *vars(optimizer)):
        if name not in found and name[0] != "_":
            value = getattr(optimizer, name, None)
            if type(value) in _USUAL or all(
                isinstance(leaf, Tensor | Real) or (callable(leaf) and name in may_be_scheduled)
                for leaf in leaves(value)
            ):
                found[name] = value
    return found


@lru_cache(maxsize=256)
def _may_be_scheduled(cls: Any) -> tuple[str, ...]:
    """The attributes in which a function is a schedule: `lr`, and those with numeric defaults."""
    names = ["lr"]
    for parent in cls.__mro__[:-1]:
        for name, parameter in inspect.signature(parent.__init__).parameters.items():
            if {*map(type, leaves(parameter.default))} in ({int}, {float}, {int, float}):
                names.append(name)
    return tuple(dict.fromkeys(names))


def leaves(value: Any) -> list[Any]:
    """The numbers, tensors and schedules in a hyper-parameter."""
    if type(value) in _USUAL or not isinstance(value, (tuple, list, Mapping)):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value
    return [leaf for item in items for leaf in leaves(item)]


def tensors_of(optimizer: Optimizers) -> list[Tensor]:
    """The tensors among all its attributes. That is much quicker than to go through `values_of`."""
    attributes = [vars(each).values() for each in each_of(optimizer)]
    found, pending = [], [v for values in attributes for v in values if type(v) not in _NUMBERS]
    for value in pending:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, Mapping)):
            items = value if isinstance(value, (tuple, list)) else value.values()
            pending += [item for item in items if type(item) not in _NUMBERS]
    return found


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A hyper-parameter with `change` applied to each of its leaves."""
    if type(value) in _USUAL:
        return change(value)
    if isinstance(value, Mapping):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple([mapped(item, change) for item in value])
    return change(value)


def with_values(optimizer: T, values: Mapping[str, Any]) -> T:
    """As `optimizer.replace`, without the checks."""
    if not isinstance(optimizer, Optimizer):
        return {key: with_values(o, values.get(key, {})) for key, o in optimizer.items()}  # type: ignore[return-value]
    new = copy.copy(optimizer)
    for name, value in values.items():
        object.__setattr__(new, name, value)
    return new


def schedules_of(optimizer: Optimizer) -> dict[str, Any]:
    """The hyper-parameters that hold any schedule, by name."""
    cls: Any = type(optimizer)
    found = {}
    for name in _may_be_scheduled(cls):
        if type(value := getattr(optimizer, name, 0)) not in _USUAL:
            is_flat = type(value) is tuple and _NUMBERS.issuperset(map(type, value))
            if not is_flat and (callable(value) or any(map(callable, leaves(value)))):
                found[name] = value
    return found


def has_schedule(optimizer: Optimizers) -> bool:
    return any(map(schedules_of, each_of(optimizer)))


def at_step(optimizer: Optimizers, step: int | Sequence[int], factor: float = 1.0) -> Any:
    """The optimiser at one step of its schedules, with any `lr` multiplied by `factor`.

    `step` may be a list, with the step of each set.
    """
    if not isinstance(optimizer, Optimizer):
        return {key: at_step(each, step, factor) for key, each in optimizer.items()}
    if schedules := schedules_of(optimizer):
        for name, value in schedules.items():
            schedules[name] = mapped(value, lambda x: _scheduled(x, step) if callable(x) else x)
        optimizer = optimizer.replace(**schedules)
    if factor == 1 or not hasattr(optimizer, "lr"):
        return optimizer
    return with_values(optimizer, {"lr": mapped(optimizer.lr, lambda x: factor * x)})


def _scheduled(schedule: Callable[[int], Any], step: int | Sequence[int]) -> Any:
    if isinstance(step, int):
        return schedule(step)
    places = {each: i for i, each in enumerate(dict.fromkeys(step))}
    return _merged([*map(schedule, places)], [places[each] for each in step])


def _merged(values: list[Any], places: list[int]) -> Any:
    """One hyper-parameter, in which set k has what `values[places[k]]` has for it."""
    first, count = values[0], len(places)
    if isinstance(first, Mapping):
        return {key: _merged([value[key] for value in values], places) for key in first}
    if isinstance(first, tuple | list):
        return tuple([_merged([*items], places) for items in zip(*values, strict=True)])
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(values) == 1 or (not tensors and values.count(first) == len(values)):
        return first
    if not tensors:
        return torch.tensor([values[i] for i in places], dtype=torch.float64, device="cpu")
    like, rows = max(tensors, key=Tensor.dim), []
    for value in (torch.as_tensor(v, dtype=like.dtype, device=like.device) for v in values):
        check_leading_axis("A schedule's value", value, count)
        value = value if value.ndim > 1 else value.reshape(-1, *[1] * (like.ndim - 1))
        rows.append(value.expand(count, *value.shape[1:]))
    return torch.stack(torch.broadcast_tensors(*rows))[places, range(count)]


def count_of(optimizer: Optimizers) -> int:
    """The K of the hyper-parameters, which is 1 if all sets share them."""
    values = leaves(values_of(at_step(optimizer, 0)))
    return max([len(t) for t in values if isinstance(t, Tensor) and t.ndim], default=1)


def for_rows(optimizer: Optimizers, rows: Rows, count: int) -> Any:
    """The optimiser for some of `count` sets. If all sets have the same values, that is itself."""
    if not isinstance(optimizer, Optimizer):
        return {key: for_rows(each, rows, count) for key, each in optimizer.items()}
    changes = {
        name: pick_rows(f"{type(optimizer).__name__}'s {name}", value, rows, count)
        for name, value in values_of(optimizer).items()
        if not all(isinstance(x, Real) or getattr(x, "ndim", 1) == 0 for x in leaves(value))
    }
    return with_values(optimizer, changes) if changes else optimizer


def pick_rows(what: str, value: Any, rows: Rows, count: int) -> Any:
    def pick(leaf: Any) -> Any:
        if callable(leaf):
            return ForRows.of(leaf, what, rows, count)
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            return leaf
        check_leading_axis(what, leaf, count)
        return leaf if len(leaf) == 1 else leaf[rows if isinstance(rows, slice) else list(rows)]

    return mapped(value, pick)


@dataclass(frozen=True)
class ForRows:
    """A schedule that was written for `count` sets, for some of them."""

    schedule: Callable[[int], Any]
    what: str
    rows: list[int]
    count: int

    @classmethod
    def of(cls, schedule: Callable[[int], Any], what: str, rows: Rows, count: int) -> "ForRows":
        chosen = range(count)[rows] if isinstance(rows, slice) else rows
        if isinstance(schedule, ForRows):
            return cls(schedule.schedule, what, [schedule.rows[k] for k in chosen], schedule.count)
        return cls(schedule, what, list(chosen), count)

    def __call__(self, step: int) -> Any:
        return pick_rows(self.what, self.schedule(step), self.rows, self.count)


def check_leading_axis(what: str, value: Tensor, count: int) -> None:
    if value.ndim and len(value) not in (1, count):
        raise ValueError(
            f"{what} has shape {list(value.shape)}, but expected a scalar, one value for each set, "
            f"[{count}], or a parameter's axes behind a leading {count} or 1. If all sets share a "
            "value for each element, pass `value[None]`."
        )


class ByParameter:
    """Gives each trained parameter an optimiser whose hyper-parameters are numbers and tensors.

    Args:
        selected: The parameters that make up a set. Some of them may not be trained.
    """

    def __init__(
        self, inventory: Inventory, selected: Collection[str], trained: Collection[str]
    ) -> None:
        self._inventory, self._selected, self._trained = inventory, selected, trained
        self._keys: dict[tuple[str, ...], dict[str, str]] = {}

    def __call__(self, optimizer: Optimizers, count: int) -> dict[str, Optimizer]:
        """Parameters whose values are the same objects get the same optimiser."""
        if isinstance(optimizer, Optimizer):
            return self._for(self._trained, optimizer, count)
        keys = self._key_for("The dict of optimisers", optimizer, self._trained)
        found: dict[str, Optimizer] = {}
        for key, each in optimizer.items():
            found |= self._for([name for name in self._trained if keys[name] == key], each, count)
        return {name: found[name] for name in self._trained}

    def check(self, optimizer: Optimizers, count: int) -> None:
        """Raise now what a step would. With a schedule, the values are only known at that step."""
        if not has_schedule(optimizer):
            self(optimizer, count)

    def classes(self, optimizer: Optimizers, names: Collection[str]) -> dict[str, Any]:
        """The optimiser's class for each of these weights that has an optimiser."""
        if isinstance(optimizer, Optimizer):
            return dict.fromkeys(names, type(optimizer))
        keys = self._key_for("The dict of optimisers", optimizer, self._trained)
        return {name: type(optimizer[keys[name]]) for name in names if name in keys}

    def _for(self, names: Collection[str], optimizer: Optimizer, count: int) -> dict[str, Any]:
        values, kind = values_of(optimizer), type(optimizer).__name__
        if isinstance(optimizer, Muon) and (others := [*filterfalse(self._is_matrix, names)]):
            raise ValueError(
                f"Muon trains only real matrices, and not {listing(others)}. Give those to another "
                'optimiser, as in `{"*.weight": hl.optim.Muon(), "*": hl.optim.AdamW()}`.'
            )
        varied = {name: value for name, value in values.items() if not _fits_all(value, count)}
        if not varied:
            return dict.fromkeys(names, optimizer)
        found, made = {}, {}
        for name in names:
            own = {key: self._pick(f"{kind}'s {key}", v, name, count) for key, v in varied.items()}
            key = tuple([id(leaf) for leaf in leaves(own)])
            if key not in made:
                made[key] = with_values(optimizer, own)
            found[name] = made[key]
        return found

    def _is_matrix(self, name: str) -> bool:
        weight = self._inventory.parameters[weight_of(name)]
        is_factor = name.endswith(("::left", "::right"))
        return not weight.is_complex() and (
            is_factor or (weight.ndim, weight_of(name)) == (2, name)
        )

    def _pick(self, what: str, value: Any, name: str, count: int) -> Any:
        if isinstance(value, Mapping):
            key = self._key_for(what, value, [name])[name]
            return self._pick(f"{what}[{key!r}]", value[key], name, count)
        if isinstance(value, tuple | list):
            return tuple([self._pick(what, item, name, count) for item in value])
        if isinstance(value, Tensor):
            check_leading_axis(what, value, count)
            if value.ndim > 1 and weight_of(name) != name:
                raise ValueError(
                    f"{what} has shape {list(value.shape)}, but {weight_of(name)!r} is trained as "
                    f"factors, which take a scalar or one value for each set, [{count}]."
                )
            shape = self._inventory.parameters[weight_of(name)].shape
            fits = all(size in (1, own) for size, own in zip(value.shape[1:], shape, strict=False))
            if value.ndim > 1 and not (fits and value.ndim == len(shape) + 1):
                expected = ", ".join([f"{count} or 1", *map(str, shape)])
                fix = " Pass `value[None]`." if value.shape == shape else ""
                raise ValueError(
                    f"{what} has shape {list(value.shape)}, but a value for each element of "
                    f"{name!r} must have shape [{expected}].{fix}"
                )
        return value

    def _key_for(self, what: str, table: Mapping[str, Any], needed: Collection[str]) -> Any:
        """For each parameter and factor, the first of a dict's keys that matches it."""
        if (keys := tuple(table)) not in self._keys:
            found: dict[str, str] = {}
            for key in keys:
                names = self._matches(what, key)
                if key != "*" and found.keys() >= set(names):
                    warn(
                        f"{what} has {key!r}, which has no effect: the first match wins, and "
                        f"{found[names[0]]!r} comes before it.",
                        UserWarning,
                    )
                found = dict.fromkeys(names, key) | found
            self._keys[keys] = found
        if missing := [name for name in needed if name not in self._keys[keys]]:
            raise ValueError(
                f'{what} has no value for {listing(missing)}. End the dict with "*" to give '
                "all other parameters one."
            )
        return self._keys[keys]

    def _matches(self, what: str, key: str) -> list[str]:
        """A key such as "*.weight::left" stands for one part of factored weights."""
        glob, _, part = key.partition("::")
        parameters, names = self._inventory.parameters, matching(self._inventory, glob)
        if not names:
            raise ValueError(
                f"{what} has {key!r}, which matches no parameter. {suggestion(key, parameters)}"
            )
        if not any(name in self._selected or not parameters[name].requires_grad for name in names):
            raise ValueError(
                f"{what} has {key!r}, but this Target does not select {listing(names)}, so it "
                "would not be trained."
            )
        parts = [label for label in self._trained if weight_of(label) in names]
        if not part:
            return names + parts
        if found := [label for label in parts if label == part_label(weight_of(label), part)]:
            return found
        raise ValueError(
            f"{what} has {key!r}, which matches no factor. The parts of a factored weight are "
            '"::left" and "::right" from `low_rank`, and "::rows" and "::columns" from `scaled`.'
        )


def _fits_all(value: Any, count: int) -> bool:
    """Whether a hyper-parameter is the same for every parameter, and has a valid shape."""
    if type(value) is tuple:
        return all([_fits_all(item, count) for item in value])  # noqa: C419
    return type(value) in _NUMBERS or (isinstance(value, Tensor) and value.shape in ((), (count,)))


def describe(optimizer: Optimizers) -> dict[str, Any]:
    """The hyper-parameters by label, for a `digest`.

    Keyword-only ones are left out at their defaults, to match the checkpoints of release 0.1.
    """
    if not isinstance(optimizer, Optimizer):
        tables = {key: describe(each) for key, each in optimizer.items()}
        return {f"{what} for {key!r}": v for key in tables for what, v in tables[key].items()}
    declared: Any = fields(optimizer) if is_dataclass(optimizer) else ()
    defaults = {field.name: field.default for field in declared if field.kw_only}
    described: dict[str, Any] = {"the optimizer": type(optimizer).__name__}
    for name, value in values_of(optimizer).items():
        if isinstance(value, Mapping):
            described |= {f"the optimizer's {name}[{key!r}]": item for key, item in value.items()}
        elif not isinstance(value, Real) or value != defaults.get(name, MISSING):
            described[f"the optimizer's {name}"] = value
    return described
