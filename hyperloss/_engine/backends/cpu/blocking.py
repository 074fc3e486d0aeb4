"""Splitting a long batch into blocks of samples, whose activations stay in the cache.

The axis of samples is followed through the expressions. Those that have it are computed block by
block, and a sum over it, such as a weight's gradient, is accumulated. Whatever needs such a sum
goes into a later loop, which computes its activations again.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression

_CACHED = 2**16  # Elements. A graph that makes fewer in all is left whole.
_BLOCK = 2**12  # Elements in one block of the widest activation.
_FEWEST_ROWS, _FEWEST_IMAGES = 64, 16  # In a block.
_CONVOLUTIONS = ("convolution", "sparse_convolution")
_MOST_TRIES = 6  # Guesses at the number of samples.
_MOST_LOOPS = 4
_MOST_WORK = 1.6  # With recomputation, relative to the graph as it was.


class Samples(NamedTuple):
    """Where the samples lie in a tensor: along `axis`, which runs through them `outer` times."""

    axis: int
    outer: int = 1

    def split(self, shape: ex.Shape) -> ex.Shape:
        """The shape with that axis in two. The second runs through the samples once."""
        return ex.resized(shape, self.axis, self.outer, shape[self.axis] // self.outer)


class Loop(NamedTuple):
    operands: list[Expression]  # What it needs whole.
    # What it gives whole. Each is accumulated (None), or put together from its blocks.
    targets: dict[Expression, Samples | None]
    rounds: int
    body: list[Expression]  # One block's part of each target.
    tail: list[Expression]  # The same for the samples that are left over, if any.


def loops_for(roots: Sequence[Expression]) -> list[Loop]:
    """The loops to run, in order, before the rest of `roots` is computed whole."""
    order = ex.in_order(roots)
    if _elements(order) < _CACHED:
        return []
    users = defaultdict(list)
    for expression in order:
        for arg in expression.args:
            users[arg].append(expression)
    # The first of the heaviest operations is in the forward pass, and has a row for each sample,
    # or several: the samples may be sequences. Some axis of an input says how many there are.
    heaviest = max(ex.work(x) for x in order if x.per_set)
    seed = next(x for x in order if x.per_set and 2 * ex.work(x) >= heaviest)
    if not seed.shape:
        return []
    axis = 0 if seed.kind in ("product", *_CONVOLUTIONS) else seed.shape.index(max(seed.shape))
    sizes = {size for x in order if x.kind == "argument" for size in x.shape} | {seed.shape[axis]}
    counts = [size for size in sizes if size > 1 and seed.shape[axis] % size == 0]
    for count in sorted(counts, reverse=True)[:_MOST_TRIES]:
        blocking = _Blocking(count, seed, axis, users)
        if blocking.consistent and 4 * _elements(blocking.blocked) >= 3 * _elements(order):
            return blocking.loops(roots, sum(map(ex.work, order)), seed.shape[axis] // count)
    return []


def _elements(expressions: Sequence[Expression] | set[Expression]) -> int:
    return sum(x.size for x in expressions if x.per_set and ex.work(x))


def _links(x: Expression) -> Iterator[tuple[int, int, int | None]]:
    """(Operand position, one of its axes, the axis of `x` that this becomes; None if summed)."""
    every, rank = range(len(x.shape)), len(x.shape)
    if x.kind == "axes":
        yield from ((0, source, axis) for axis, source in enumerate(x.option) if source is not None)
    elif x.kind == "reduce":
        yield from ((0, axis, None if axis in x.option[1] else axis) for axis in every)
    elif x.kind == "product":
        yield from ((i, axis, axis) for i in (0, 1) for axis in every[:-2])
        yield from ((0, rank - 2, rank - 2), (1, rank - 1, rank - 1))  # The rows and the columns.
        yield from ((0, rank - 1, None), (1, rank - 2, None))
    elif x.kind == "convolution":
        yield 1, 0, 0
    elif x.kind == "sparse_convolution":
        yield 2, 0, 0
    elif x.kind in ("weight_gradient", "sampled_gradient"):
        yield from ((0, 0, None), (len(x.args) - 1, 0, None))
    elif x.kind != "reshape":
        along = None
        if x.kind != "pointwise":  # The other kinds work along the axis that their option names.
            along = x.option[0] if isinstance(x.option, tuple) else x.option
        yield from ((i, axis, axis) for i in range(len(x.args)) for axis in every if axis != along)
        if x.kind == "gather":
            yield 1, x.option, x.option


class _Blocking:
    """The expressions that share one axis of `count` samples with a first one."""

    def __init__(
        self, count: int, seed: Expression, axis: int, users: dict[Expression, list[Expression]]
    ) -> None:
        self._count = count
        self.found = {seed: Samples(axis)}
        self.consistent = True  # False if a tensor has the axis twice, as attention's weights do.
        # For each expression that can be computed from blocks, the operands that come in blocks.
        self._split: dict[Expression, list[int]] = {}
        self._sums: set[Expression] = set()
        pending = [seed]
        while pending and self.consistent:
            x = pending.pop()
            neighbours = list(self._operands(x, self.found[x]))
            for user in users[x]:
                neighbours += self._from_operand(user, x)
            for other, samples in neighbours:
                if other not in self.found:
                    pending.append(other)
                self.consistent &= self.found.setdefault(other, samples) == samples
        self.consistent &= self._sums.isdisjoint(self.found)
        self._sums = {x for x in self._sums if x.per_set}
        self.blocked = {x for x in self._split if x.per_set and x in self.found}

    def _operands(
        self, x: Expression, samples: Samples, summed: bool = False
    ) -> Iterator[tuple[Expression, Samples]]:
        if x.kind == "reshape":
            inner = self._reshaped(samples, x.shape, x.args[0].shape)
            linked = {0: inner} if inner else {}
        else:
            own = None if summed else samples.axis
            linked = {i: samples._replace(axis=axis) for i, axis, to in _links(x) if to == own}
            linked = {0: samples} if summed and x.kind == "reduce" else linked
        if linked or x.kind == "axes":
            self._split[x] = list(linked)
        return ((x.args[i], inner) for i, inner in linked.items())

    def _from_operand(
        self, user: Expression, x: Expression
    ) -> Iterator[tuple[Expression, Samples]]:
        samples = self.found[x]
        if user.kind == "reshape" and (outer := self._reshaped(samples, x.shape, user.shape)):
            yield user, outer
        for i, axis, to in _links(user):
            if user.args[i] is x and axis == samples.axis:
                if to is None:
                    self._sums.add(user)
                    yield from self._operands(user, samples, summed=True)
                else:
                    yield user, samples._replace(axis=to)

    def _reshaped(self, samples: Samples, shape: ex.Shape, new: ex.Shape) -> Samples | None:
        before = math.prod(shape[: samples.axis]) * samples.outer
        for axis, size in enumerate(new):
            if size % (before * self._count) == 0:
                return Samples(axis, before)
            if before % size:
                break
            before //= size
        return None

    def loops(self, roots: Sequence[Expression], work: int, rows: int) -> list[Loop]:
        """An empty list if blocks would not pay. Each sample takes so many `rows` of a matrix."""
        widest = max(x.size for x in self.blocked if ex.work(x)) // self._count
        # A sparse linear layer is a convolution of single pixels, and needs long runs of them.
        pixels = [math.prod(x.shape[2:]) for x in self.blocked if x.kind in _CONVOLUTIONS]
        fewest = (
            _FEWEST_IMAGES if max(pixels, default=0) > 1 else _FEWEST_ROWS * (2 if pixels else 1)
        )
        size = max(_BLOCK // widest // 16 * 16, math.ceil(fewest / rows))
        looped = self.blocked | self._sums
        loops: list[Loop] = []
        pending, total = list(roots), 0
        while reached := self._reached(pending, looped):
            # Each target goes into the last loop that it can, to share that loop's activations.
            earlier = set(ex.in_order(self._contents(reached)[1]))
            targets = [x for x in reached if x not in earlier]
            inside, operands = self._contents(targets)
            total += sum(map(ex.work, inside))
            # Every block passes over the weights and their gradients.
            weights = sum(x.size for x in [*operands, *targets] if x not in self.found)
            too_costly = total > _MOST_WORK * work or weights > max(_elements(inside) // 4, _CACHED)
            if too_costly or len(loops) == _MOST_LOOPS or 3 * size > 2 * self._count:
                return []
            rounds, rest = divmod(self._count, size)
            body = self._block(inside, targets, size, None)
            tail = self._block(inside, targets, rest, rounds * size) if rest else []
            samples = {x: self.found.get(x) for x in targets}
            loops.append(Loop(operands, samples, rounds, body, tail))
            pending = operands + [x for x in reached if x in earlier]
        return loops[::-1]

    @staticmethod
    def _reached(roots: list[Expression], looped: set[Expression]) -> list[Expression]:
        """The looped expressions that `roots` need whole."""
        needed = roots + [arg for x in ex.in_order(roots, looped) for arg in x.args]
        return list(dict.fromkeys(x for x in needed if x in looped))

    def _contents(self, targets: list[Expression]) -> tuple[list[Expression], list[Expression]]:
        """What a loop for `targets` computes block by block, and what it needs whole."""
        inside, whole, pending = set(targets), {}, list(targets)
        while pending:
            x = pending.pop()
            for i, arg in enumerate(x.args):
                if i not in self._split[x] or arg not in self.blocked:
                    whole[arg] = True
                elif arg not in inside:
                    inside.add(arg)
                    pending.append(arg)
        return sorted(inside, key=lambda x: x.serial), list(whole)

    def _block(
        self, inside: list[Expression], targets: list[Expression], size: int, start: int | None
    ) -> list[Expression]:
        """The targets for `size` samples from `start`, or else for the loop's present block."""

        def shape_of(x: Expression) -> ex.Shape:
            if x not in self.found:
                return x.shape
            axis = self.found[x].axis
            return ex.resized(x.shape, axis, x.shape[axis] // self._count * size)

        def part_of(x: Expression) -> Expression:
            samples = self.found[x]
            split, axis = ex.reshape(x, samples.split(x.shape)), samples.axis + 1
            inner, shape = split.shape[axis] // self._count, samples.split(shape_of(x))
            if start is None:
                part = ex.make("window", [split], shape, axis)
            else:
                part = ex.make("slice", [split], shape, (axis, start * inner, 1))
            return ex.reshape(part, shape_of(x))

        parts: dict[Expression, Expression] = {}
        for x in inside:
            args = [
                (parts.get(arg) or part_of(arg)) if i in self._split[x] else arg
                for i, arg in enumerate(x.args)
            ]
            parts[x] = ex.make(x.kind, args, shape_of(x), x.option)
        return [
            ex.reshape(parts[x], self.found[x].split(parts[x].shape))
            if x in self.found
            else parts[x]
            for x in targets
        ]
