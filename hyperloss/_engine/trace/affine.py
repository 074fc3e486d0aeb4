"""From three objects that were made for three lengths, to the same object for any length.

They must be equal but for some integers, each of which is `a * length + b`, with whole `a` and `b`.
Two lengths decide those, and the third tells a line from a curve. A float may also be the
reciprocal of such a length, times a constant.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._engine.trace.graph import Graph, Value


@dataclass
class Instance:
    """One length, and the objects that have been made for it, by the id of the first original."""

    length: int
    made: dict[int, Any] = field(default_factory=dict)


Maker = Callable[[Instance], Any]


class NotAffine(Unsupported):
    def __init__(self) -> None:
        super().__init__("it does not simply grow with the length")


class Fit:
    """Call it with three objects. It gives their `Maker`, or None if the first serves for all.

    Args:
        special: For more classes, a function that is given this and three instances.
    """

    def __init__(self, lengths: Sequence[int], special: dict[type, Any] | None = None) -> None:
        self.lengths = lengths
        self._special = {Value: _value, Graph: Fit.attributes, Tensor: _tensor} | (special or {})
        self._known: dict[int, tuple[Sequence[Any], Maker | None]] = {}

    def __call__(self, items: Sequence[Any]) -> Maker | None:
        first, cls = items[0], Tensor if isinstance(items[0], Tensor) else type(items[0])
        require(all(isinstance(x, Tensor) if cls is Tensor else type(x) is cls for x in items))
        if cls in self._special:
            return self._once(self._special[cls], items)
        if cls is int:
            slope, rest = divmod(items[1] - first, self.lengths[1] - self.lengths[0])
            start = first - slope * self.lengths[0]
            require(not rest and items[2] == start + slope * self.lengths[2])
            return (lambda at: start + slope * at.length) if slope else None
        if cls is float:
            return None if len({*map(repr, items)}) == 1 else self._float(items)
        if cls is dict:
            return self.parts([[*item.items()] for item in items], dict)
        if cls is partial:
            parts = [(item.func, item.args, item.keywords) for item in items]
            return self.parts(parts, lambda made: partial(made[0], *made[1], **made[2]))
        if isinstance(first, list | tuple) and not callable(first):
            return self.parts(items, getattr(cls, "_make", cls))
        if cls is FunctionType and first is not items[1]:  # Samplers, whose closures must agree.
            require(not self([[item.__code__, *cell_values(item)] for item in items]))
            return None
        require(all(item is first or item == first for item in items))
        return None

    def parts(self, items: Sequence[Sequence[Any]], build: Callable[[Any], Any]) -> Maker | None:
        require(len({*map(len, items)}) == 1)
        first, makers = items[0], map(self, zip(*items, strict=True))
        changing = [(i, make) for i, make in enumerate(makers) if make]

        def made(at: Instance) -> Any:
            parts = list(first)
            for i, make in changing:
                parts[i] = make(at)
            return build(parts)

        return made if changing else None

    def attributes(self, items: Sequence[Any], names: Sequence[str] = ()) -> Maker | None:
        """Fit the attributes in `names`, or by default all. The others are those of the first."""
        first, names = items[0], names or [*vars(items[0])]

        def build(values: list[Any]) -> Any:
            vars(new := copy(first)).update(zip(names, values, strict=True))
            return new

        return self.parts([[getattr(item, name) for name in names] for item in items], build)

    def _float(self, values: Sequence[float]) -> Maker | None:
        """A count, such as that of a mean's terms, or some number over the length or one less."""
        if values[0] and _are_close(values):  # As `length * (1 / length)`.
            return None
        if all(map(float.is_integer, values)) and (whole := self([*map(int, values)])):
            return lambda at: float(whole(at))
        for shift in (0, 1):
            scales = [v * (n - shift) for v, n in zip(values, self.lengths, strict=True)]
            if _are_close(scales):
                scale = next((s for s in scales if s.is_integer()), scales[0])
                return lambda at: scale / (at.length - shift)
        raise NotAffine

    def _once(self, fit: Any, items: Sequence[Any]) -> Maker | None:
        """An object that is met twice is made once."""
        if (key := id(items[0])) not in self._known:
            make = fit(self, items)

            def made(at: Instance) -> Any:
                return at.made[key] if key in at.made else at.made.setdefault(key, make(at))

            self._known[key] = items, made if make else None
        before, maker = self._known[key]
        require(all(a is b for a, b in zip(before, items, strict=True)))
        return maker


def _are_close(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-14) for value in values)


def _value(fit: Fit, values: Sequence[Value]) -> Maker | None:
    def build(parts: list[Any]) -> Value:
        new = object.__new__(Value)
        new.shape, new.dtype, new.device = parts
        return new

    return fit.parts([(value.shape, value.dtype, value.device) for value in values], build)


def _tensor(fit: Fit, tensors: Sequence[Tensor]) -> Maker | None:
    """Fit a meta tensor on a tape. A graph's constant must be the same for all lengths."""
    first = tensors[0]
    require(all(t.dtype == first.dtype and (t.is_meta or t.equal(first)) for t in tensors))
    empty = partial(torch.empty_strided, dtype=first.dtype, device="meta")
    return fit.parts([(t.shape, t.stride()) for t in tensors], lambda parts: empty(*parts))


def require(condition: object) -> None:
    if not condition:
        raise NotAffine
