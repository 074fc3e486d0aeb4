"""K weights that share one base weight, and the algebra that keeps them in that form."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._torch.autocast import autocast_to

GATES = ("rows", "columns")  # For axes 0 and 1 of the base.
PARTS = ("left", "right", *GATES)


def part_label(name: str, part: str) -> str:
    """The key of one part of a weight, in a call, a run of training and a file."""
    return f"{name}::{part}"


def weight_of(label: str) -> str:
    """The name in a `part_label`, or any other name as it is."""
    name, separator, part = label.rpartition("::")
    return name if separator and part in (*PARTS, "base", "base_sketch", "mask") else label


class Factors(NamedTuple):
    """`scale * rows * base * columns + left @ right`.

    All sets share `base` and `scale`. The other tensors are the *parts*. They lead with a K axis,
    except inside the engine, where they belong to one set. Each gate in `rows` or `columns` covers
    a block of equal size along its axis. The product is that of the matrix `base.flatten(1)`.

    A method that returns None has no result in this form.
    """

    base: Tensor
    left: Tensor  # [*, base.shape[0], rank], or [*, 0, 0].
    right: Tensor  # [*, rank, base[0].numel()], or [*, 0, 0].
    rows: Tensor | None = None  # [*, blocks]
    columns: Tensor | None = None
    scale: float = 1.0
    # Whether arithmetic has changed the parts that the user gave. Training them gives a warning.
    is_rewritten: bool = False

    @classmethod
    def of(cls, base: Tensor, lead: Sequence[int], parts: Mapping[str, Tensor] = {}) -> "Factors":
        """With no parts, every set holds `base` itself, which may then have any shape."""
        empty = base.new_empty(*lead, 0, 0)
        return cls(base, empty, empty).with_parts(parts)

    @property
    def rank(self) -> int:
        return self.left.shape[-1]

    @property
    def shape(self) -> torch.Size:
        return self.left.shape[:-2] + self.base.shape

    def parts(self) -> dict[str, Tensor]:
        names = PARTS if self.rank else GATES
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    def with_parts(self, parts: Mapping[str, Any]) -> "Factors":
        return self._replace(**parts)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Factors":
        """With `change` applied to every tensor that has a K axis."""
        tensors = {"left": self.left, "right": self.right} | self.parts()
        return self.with_parts({name: change(part) for name, part in tensors.items()})

    def gates(self, axis: int) -> Tensor | None:
        """One gate for each index along an axis of the base."""
        gates = getattr(self, GATES[axis])
        return None if gates is None else _refined(gates, self.base.shape[axis])

    def cast(self) -> "Factors":
        """With the parts in the base's dtype, to compute with. See `as_part`."""
        return self.map(lambda part: part.to(self.base.dtype))

    def unscaled(self) -> "Factors":
        return self if self.scale == 1 else self._replace(base=self.base * self.scale, scale=1.0)

    def dense(self) -> Tensor:
        weight = self.unscaled().base
        for axis in range(2):
            if (gates := self.gates(axis)) is not None:
                weight = weight * self._along(axis, gates)
        if self.rank:
            with autocast_to(weight.device, None):
                weight = weight + (self.left @ self.right).unflatten(-1, self.base.shape[1:])
        return weight.to(self.base.dtype).expand(self.shape)

    def total(self) -> Tensor:
        """The sum over the K sets."""
        base, count = self.unscaled().base, len(self.left)
        with autocast_to(base.device, None):
            if self.rows is None and self.columns is None:
                total = count * base
            else:
                ones = base.new_ones(count, 1)
                rows, columns = (ones if g is None else g for g in map(self.cast().gates, range(2)))
                total = base * (rows.T @ columns)[(..., *[None] * (base.ndim - 2))]
            if not self.rank:
                return total
            product = self.left.transpose(0, 1).flatten(1) @ self.right.flatten(0, 1)
        return (total + product.view(base.shape)).to(base.dtype)

    def transposed(self) -> "Factors":
        """The factors of the transposed weights. The base must be a matrix."""
        swapped = self.base.T, self.right.mT, self.left.mT, self.columns, self.rows
        return Factors(*swapped, self.scale)

    def narrowed(self, start: int, length: int) -> "Factors":
        """Some of the rows of every weight."""
        rows, chosen = self.gates(0), slice(start, start + length)
        return self._replace(
            base=self.base[chosen],
            left=self.left[..., chosen, :],
            rows=None if rows is None else rows[..., chosen],
        )

    def times(self, number: float) -> "Factors":
        scaled = self._replace(scale=self.scale * number, left=self.left * number)
        return scaled._replace(is_rewritten=True) if self.rank and number != 1 else scaled

    def gated(self, gates: Tensor) -> "Factors | None":
        """Times `[*, *blocks]` gates, which must vary along one of the first two axes at most."""
        if (axis := gated_axis(gates.shape[gates.ndim - self.base.ndim :])) is None:
            return None
        gates = as_part(gates.flatten(-self.base.ndim), self.base)
        before = getattr(self, GATES[axis])
        parts: dict[str, Any] = {}
        if self.rank or before is not None:
            parts["is_rewritten"] = True
        if self.scale:
            parts[GATES[axis]] = gates if before is None else torch.mul(*_aligned([before, gates]))
        if self.rank and axis == 0:
            wide = _refined(gates, self.left.shape[-2]).to(self.left.dtype)
            parts["left"] = self.left * wide[..., None]
        elif self.rank:
            wide = _refined(gates, self.right.shape[-1]).to(self.right.dtype)
            parts["right"] = self.right * wide[..., None, :]
        return self.with_parts(parts)

    def plus(self, other: "Factors") -> "Factors | None":
        """Both must have the same shape."""
        total = self._gated_sum(other)
        if total is None:
            return None
        low_rank = [form for form in (self, other) if form.rank] or [self]
        return total._replace(
            left=torch.cat([form.left for form in low_rank], -1),
            right=torch.cat([form.right for form in low_rank], -2),
            is_rewritten=total.is_rewritten or self.is_rewritten or other.is_rewritten,
        )

    def _gated_sum(self, other: "Factors") -> "Factors | None":
        """A form whose base, scale and gates are those of the sum."""
        if _same(self.base, other.base):
            differing = [g for g in GATES if not _same(getattr(self, g), getattr(other, g))]
            if not differing:
                return self._replace(scale=self.scale + other.scale)
            if len(differing) == 1:
                gates = _aligned([form._scaled_gates(differing[0]) for form in (self, other)])
                summed = self.with_parts({differing[0]: torch.add(*gates)})
                return summed._replace(scale=1.0, is_rewritten=True)
        if other._has_no_base():
            return self
        if self._has_no_base():
            return other
        if all(getattr(form, g) is None for form in (self, other) for g in GATES):
            return self._replace(base=self.unscaled().base + other.unscaled().base, scale=1.0)
        return None

    def _has_no_base(self) -> bool:
        return not self.scale or (_is_constant(self.base) and not self.base.any())

    def _scaled_gates(self, name: str) -> Tensor:
        return self.scale * self._gates_or_ones(name)

    def _gates_or_ones(self, name: str) -> Tensor:
        gates = getattr(self, name)
        return self.base.new_ones(len(self.left), 1) if gates is None else gates

    def _along(self, axis: int, gates: Tensor) -> Tensor:
        return gates[(..., *[None] * axis, slice(None), *[None] * (self.base.ndim - axis - 1))]


def as_part(part: Tensor, base: Tensor) -> Tensor:
    """`part` on the base's device and in its dtype, but not cut down to half precision.

    In half precision, an optimiser's steps would be rounded away.
    """
    is_wider = part.is_floating_point() and part.itemsize > 2 == base.itemsize
    return part.to(base.device, torch.float32 if is_wider else base.dtype)


def gated_axis(blocks: Sequence[int]) -> int | None:
    """The one axis of a matrix or kernel along which gates of this shape vary: 0, 1 or None."""
    if len(blocks) < 2 or math.prod(blocks) != max(blocks[:2]):
        return None
    return int(blocks[1] > 1)


def spread(mask: Tensor, like: Tensor) -> Tensor:
    """A mask that broadcasts against `like`. An entry of a short axis covers a block of entries."""
    for axis in range(-like.ndim, 0):
        if mask.shape[axis] not in (1, like.shape[axis]):
            mask = mask.repeat_interleave(like.shape[axis] // mask.shape[axis], axis)
    return mask.to(like.device, like.dtype)


def concatenated(forms: Sequence[Factors]) -> Factors | None:
    """The sets of all `forms`, in order."""
    first = forms[0]
    if not all(_same(form.base, first.base) for form in forms):
        return None
    kinds = {(form.scale, form.rows is None, form.columns is None) for form in forms}
    parts: dict[str, Any] = {
        "is_rewritten": len(kinds) > 1 or any(form.is_rewritten for form in forms)
    }
    for name in GATES:
        if name == "rows" and any(form.scale != first.scale for form in forms):
            if first.base.ndim < 2:
                return None
            parts |= {name: torch.cat(_aligned([f._scaled_gates(name) for f in forms])), "scale": 1}
        elif any(getattr(form, name) is not None for form in forms):
            parts[name] = torch.cat(_aligned([form._gates_or_ones(name) for form in forms]))
    widest = max(forms, key=lambda form: form.rank)
    for name in ("left", "right"):
        shape = getattr(widest, name).shape[1:]
        parts[name] = torch.cat([_padded(getattr(form, name), shape) for form in forms])
    return first.with_parts(parts)


def _padded(part: Tensor, shape: torch.Size) -> Tensor:
    return F.pad(part, (0, shape[1] - part.shape[2], 0, shape[0] - part.shape[1]))


def _refined(gates: Tensor, blocks: int) -> Tensor:
    """The same gates, for a multiple of their number of blocks."""
    if gates.shape[-1] == blocks:
        return gates
    return gates[..., None].expand(*gates.shape, blocks // gates.shape[-1]).flatten(-2)


def _aligned(gates: Sequence[Tensor]) -> list[Tensor]:
    blocks = math.lcm(*(each.shape[-1] for each in gates))
    return [_refined(each, blocks) for each in gates]


def _is_constant(tensor: Tensor) -> bool:
    return not (tensor.requires_grad or tensor.is_meta or _torch.transformed())


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether one may stand for the other. If either wants a gradient, it must get its own."""
    if a is b or a is None or b is None:
        return a is b
    alike = a.dtype == b.dtype and a.device == b.device
    return alike and _is_constant(a) and _is_constant(b) and a.equal(b)
