"""Where values lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hyperloss._engine.ir.expressions import Expression, Shape, resized

ARENA, CONSTANTS = 0, 1  # The first two tensors of a run. The inputs and outputs follow.


class Level(IntEnum):
    """How often a value is computed."""

    THREAD = 0  # It is the same for all sets.
    SET = 1
    BLOCK = 2  # For each block of samples.


@dataclass(eq=False, slots=True)
class Buffer:
    level: Level
    size: int
    tensor: int = ARENA
    offset: int = 0  # In the arena, this is assigned last of all.


class View(NamedTuple):
    """Offsets and strides count elements. An axis of size 1 has stride 0."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    step: int = 0  # How far it moves from one block of samples to the next.

    @property
    def level(self) -> Level:
        return Level.BLOCK if self.step else self.buffer.level

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        strides = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.step)

    def permuted(self, sources: Sequence[int | None], shape: Sequence[int]) -> "View":
        strides = [0 if axis is None else self.strides[axis] for axis in sources]
        return self.with_axes(shape, strides)

    def transposed(self) -> "View":
        (*stack, rows, columns), (*strides, row, column) = self.shape, self.strides
        return self.with_axes([*stack, columns, rows], [*strides, column, row])

    def narrowed(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        stride = self.strides[axis]
        strides = resized(self.strides, axis, stride * step)
        return self.with_axes(resized(self.shape, axis, length), strides, start * stride)

    def window(self, axis: int, length: int) -> "View":
        """The part along `axis` that belongs to the present block of samples."""
        return self.narrowed(axis, 0, length)._replace(step=length * self.strides[axis])

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the strides do not allow it."""
        runs, strides = merged([self], range(len(self.shape))), []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and runs:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.with_axes(shape, strides[::-1])

    def of_operand(self, x: Expression) -> "View | None":
        """Given that this holds `x`, a permutation or reshape: a view of its operand, or None."""
        shape = x.args[0].shape
        if x.kind == "reshape":
            return self.reshaped(shape)
        sources = [x.option.index(axis) if axis in x.option else None for axis in range(len(shape))]
        return self.permuted(sources, shape) if x.size == x.args[0].size else None

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def canonical(self, inner: int, second: int | None = None) -> tuple["View", list[int | None]]:
        """What all its transposes and broadcasts have in common, and its own axes among those.

        `inner` comes last, and `second` before it. They are kept even if they are broadcast.
        """
        last = [inner] if second is None else [second, inner]
        kept = [axis for axis in self.order() if self.strides[axis] and axis not in last] + last
        sources = [kept.index(axis) if axis in kept else None for axis in range(len(self.shape))]
        return self.permuted(kept, [self.shape[axis] for axis in kept]), sources

    def order(self, inner: int | None = None) -> list[int]:
        """Its axes from the largest stride to the smallest, but with `inner` last."""
        strides = self.strides
        return sorted(range(len(strides)), key=lambda i: (i == inner, -strides[i] or -math.inf))


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    """A view with no gaps, whose axes lie in memory in the given `order`."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] > 1:
            strides[axis], stride = stride, stride * shape[axis]
    return View(buffer, 0, shape, tuple(strides))


# The size of an axis, and each view's stride along it.
Run = tuple[int, tuple[int, ...]]


def merged(views: Sequence[View], order: Sequence[int]) -> list[Run]:
    """The axes in `order`, with neighbours made one where every view's strides allow."""
    runs: list[Run] = []
    for axis in order:
        size = views[0].shape[axis]
        if size > 1:
            strides = tuple([view.strides[axis] for view in views])
            if runs and runs[-1][1] == tuple([stride * size for stride in strides]):
                size *= runs.pop()[0]
            runs.append((size, strides))
    return runs


def longest_last(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run[0])
