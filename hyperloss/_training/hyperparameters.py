"""From hyper-parameters as users give them to their values for one step, set and parameter."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from numbers import Real
from typing import Any, TypeVar

from torch import Tensor

from hyperloss._core.errors import listing, suggestion, warn
from hyperloss._core.factors import weight_of
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import matching
from hyperloss.optim import Optimizer

T = TypeVar("T", bound=Optimizer)
Rows = slice | Sequence[int]

_NUMBERS = frozenset({float, int, bool})
_USUAL = _NUMBERS | {Tensor}


def check_optimizer(optimizer: object) -> None:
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


def check_clip_norm(clip_norm: object) -> None:
    if isinstance(clip_norm, Tensor):
        if clip_norm.ndim > 1:
            raise ValueError(
                f"clip_norm must be a scalar or [K], but has shape {list(clip_norm.shape)}."
            )
    elif isinstance(clip_norm, bool) or not isinstance(clip_norm, Real | None):
        raise TypeError(f"clip_norm must be a number, a tensor or None, but got {clip_norm!r}.")
    elif clip_norm is not None and not float(clip_norm) > 0:
        raise ValueError(f"clip_norm must be above 0, but got {clip_norm}. None turns it off.")


def values_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its hyper-parameters, by name."""
    found = {}
    for name in (*getattr(optimizer, "__dataclass_fields__", ()), *vars(optimizer)):
        if name not in found and name[0] != "_":
            value = getattr(optimizer, name, None)
            if type(value) in _USUAL or all([_is_value(leaf, name) for leaf in leaves(value)]):  # noqa: C419
                found[name] = value
    return found


def _is_value(leaf: Any, name: str) -> bool:
    return isinstance(leaf, Tensor | Real) or (name == "lr" and callable(leaf))


def leaves(value: Any) -> list[Any]:
    """The numbers, tensors and schedules in a hyper-parameter."""
    if type(value) in _USUAL or not isinstance(value, (tuple, list, Mapping)):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value
    return [leaf for item in items for leaf in leaves(item)]


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    """The tensors among all its attributes. That is much quicker than to go through `values_of`."""
    found, pending = (
        [],
        [value for value in vars(optimizer).values() if type(value) not in _NUMBERS],
    )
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
    new = copy.copy(optimizer)
    for name, value in values.items():
        object.__setattr__(new, name, value)
    return new


def has_schedule(optimizer: Optimizer) -> bool:
    lr = getattr(optimizer, "lr", None)
    return type(lr) is not float and any(map(callable, leaves(lr)))


def at_step(optimizer: Optimizer, step: int, factor: float = 1.0) -> Optimizer:
    """The optimiser at one step of its schedules, with any `lr` multiplied by `factor`."""
    if has_schedule(optimizer):
        lr = mapped(optimizer.lr, lambda x: x(step) if callable(x) else x)
        optimizer = optimizer.replace(lr=lr)
    if factor == 1 or not hasattr(optimizer, "lr"):
        return optimizer
    return with_values(optimizer, {"lr": mapped(optimizer.lr, lambda x: factor * x)})


def count_of(optimizer: Optimizer) -> int:
    """For how many sets it has values. That is 1 if all sets share them."""
    values = leaves(values_of(at_step(optimizer, 0)))
    return max([len(t) for t in values if isinstance(t, Tensor) and t.ndim], default=1)


def for_rows(optimizer: Optimizer, rows: Rows, count: int) -> Optimizer:
    """The optimiser for some of `count` sets. If all sets have the same values, that is itself."""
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

    def __call__(self, optimizer: Optimizer, count: int) -> dict[str, Optimizer]:
        """Parameters whose values are the same objects get the same optimiser."""
        values, kind = values_of(optimizer), type(optimizer).__name__
        varied = {name: value for name, value in values.items() if not _fits_all(value, count)}
        if not varied:
            return dict.fromkeys(self._trained, optimizer)
        found, made = {}, {}
        for name in self._trained:
            own = {key: self._pick(f"{kind}'s {key}", v, name, count) for key, v in varied.items()}
            key = tuple([id(leaf) for leaf in leaves(own)])
            if key not in made:
                made[key] = with_values(optimizer, own)
            found[name] = made[key]
        return found

    def _pick(self, what: str, value: Any, name: str, count: int) -> Any:
        if isinstance(value, Mapping):
            key = self._key_for(what, tuple(value))[weight_of(name)]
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

    def _key_for(self, what: str, keys: tuple[str, ...]) -> dict[str, str]:
        """For each parameter, the first of a dict's keys that matches it."""
        if keys not in self._keys:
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
            if missing := [
                n for n in dict.fromkeys(map(weight_of, self._trained)) if n not in found
            ]:
                raise ValueError(
                    f'{what} has no value for {listing(missing)}. End the dict with "*" to give '
                    "all other parameters one."
                )
            self._keys[keys] = found
        return self._keys[keys]

    def _matches(self, what: str, key: str) -> list[str]:
        parameters, names = self._inventory.parameters, matching(self._inventory, key)
        if not names:
            raise ValueError(
                f"{what} has {key!r}, which matches no parameter. {suggestion(key, parameters)}"
            )
        if not any(name in self._selected or not parameters[name].requires_grad for name in names):
            raise ValueError(
                f"{what} has {key!r}, but this Target does not select {listing(names)}, so it "
                "would not be trained."
            )
        return names


def _fits_all(value: Any, count: int) -> bool:
    """Whether a hyper-parameter is the same for every parameter, and has a valid shape."""
    if type(value) is tuple:
        return all([_fits_all(item, count) for item in value])  # noqa: C419
    return type(value) in _NUMBERS or (isinstance(value, Tensor) and value.shape in ((), (count,)))


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """For a `digest`. Checkpoints of release 0.1 hold one, which has no keyword-only options."""
    declared: Any = fields(optimizer) if is_dataclass(optimizer) else ()
    defaults = {field.name: field.default for field in declared if field.kw_only}
    described: dict[str, Any] = {"the optimizer": type(optimizer).__name__}
    for name, value in values_of(optimizer).items():
        if isinstance(value, Mapping):
            described |= {f"the optimizer's {name}[{key!r}]": item for key, item in value.items()}
        elif not isinstance(value, Real) or value != defaults.get(name, MISSING):
            described[f"the optimizer's {name}"] = value
    return described
