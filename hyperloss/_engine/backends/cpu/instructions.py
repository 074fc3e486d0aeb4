"""The list of instructions that the C++ library runs, and the arena that they work in."""

import itertools
import math
import sys
from array import array
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from heapq import heappop, heappush
from typing import NamedTuple

from hyperloss._engine.ir.views import ARENA, Buffer, Level, Run, View
from hyperloss._engine.outcomes import Unsupported

_OPERANDS = 5  # As in instruction.h.
_WORDS = 8 + 6 * _OPERANDS
_ALIGNMENT = 16  # Elements: a cache line or two.
_MOST_INSTRUCTIONS = 500_000
STRIPS = 1  # The option of a loop whose instructions are all elementwise, and line up.


class Operand(NamedTuple):
    buffer: Buffer
    offset: int
    step: int
    strides: tuple[int, int, int]


class Instruction(NamedTuple):
    kernel: str
    sizes: tuple[int, int, int]  # Matrices, rows and columns.
    depth: int
    option: int
    operands: list[Operand]  # The first is the result.
    may_overwrite: bool = False  # Whether the result may take the place of an operand.
    table: tuple[int, ...] = ()  # Any further numbers that the kernel needs.


class Listing:
    """Each instruction goes into the outermost loop in which its operands exist."""

    def __init__(self) -> None:
        self._lists: list[list[Instruction]] = [[] for _ in Level]

    @contextmanager
    def repeated(self, rounds: int) -> Iterator[None]:
        """Within this, instructions at the level of a block form one loop."""
        yield
        body, self._lists[Level.BLOCK] = self._lists[Level.BLOCK], []
        self._lists[Level.SET] += [Instruction("repeat", (1, rounds, len(body)), 0, 0, []), *body]

    def add(
        self,
        kernel: str,
        views: Sequence[View],
        runs: Sequence[Run],
        depth: int = 0,
        option: int = 0,
        level: Level = Level.THREAD,
        may_overwrite: bool = False,
        table: tuple[int, ...] = (),
    ) -> None:
        """Run `kernel` over `runs`, of which the last two are the rows and the columns."""
        runs = [(1, (0,) * len(views))] * (3 - len(runs)) + list(runs)
        # An instruction has three axes. Any others, which had best be short, are written out.
        *outer, matrices = sorted(runs[:-2])
        sizes, strides = zip(matrices, *runs[-2:], strict=True)
        chosen = self._lists[max(level, *[view.level for view in views])]
        if len(chosen) + math.prod([size for size, _ in outer]) > _MOST_INSTRUCTIONS:
            raise Unsupported("one set takes too many instructions")
        for position in itertools.product(*[range(size) for size, _ in outer]):
            operands = []
            for i, (view, own) in enumerate(zip(views, zip(*strides, strict=True), strict=True)):
                shift = (
                    sum([at * run[1][i] for at, run in zip(position, outer, strict=True)])
                    if outer
                    else 0
                )
                operands.append(Operand(view.buffer, view.offset + shift, view.step, own))
            chosen.append(Instruction(kernel, sizes, depth, option, operands, may_overwrite, table))

    def finish(
        self, rewrite: Callable[[list[Instruction]], list[Instruction]]
    ) -> tuple[list[Instruction], int, int]:
        """The instructions, how many of them a thread runs only once, and the arena's size."""
        setup = self._lists[Level.THREAD]
        instructions = setup + rewrite(self._lists[Level.SET])
        return instructions, len(setup), _place_buffers(instructions, len(setup))


def encode(instructions: Sequence[Instruction], kernels: Mapping[str, int]) -> "array[int]":
    """As an array of the `Instruction` in instruction.h."""
    words: list[int] = []
    tables: list[int] = []  # These follow the instructions.
    places: dict[tuple[int, ...], int] = {}
    for kernel, sizes, depth, option, operands, _, table in instructions:
        if table not in places:
            places[table] = len(instructions) * _WORDS + len(tables)
            tables += table
        words += kernels[kernel], *sizes, depth, option, places[table] - len(words), len(operands)
        for buffer, offset, step, strides in operands:
            words += buffer.tensor, buffer.offset + offset, step, *strides
        words += [0] * 6 * (_OPERANDS - len(operands))
    return array("q", words + tables)


def may_share_memory(instructions: Sequence[Instruction], output: int, input: int) -> bool:
    """Whether all of the run's tensor `input` has been read before `output` is written over it."""
    written, loop_end, in_strips = False, 0, False
    reads: list[Operand] = []  # Of this instruction, or of its loop so far.
    for position, (kernel, sizes, _, option, operands, may_overwrite, _) in enumerate(instructions):
        if kernel == "repeat":
            loop_end, in_strips, reads = position + 1 + sizes[2], option == STRIPS, []
            continue
        own = [operand for operand in operands if operand.buffer.tensor == input]
        reads = reads + own if position < loop_end else own
        if own and written:
            return False
        if operands[0].buffer.tensor == output:
            in_step = may_overwrite and all(read[1:] == operands[0][1:] for read in reads)
            if (position < loop_end and not in_strips) or (reads and not in_step):
                return False
            written = True
    return True


def _lifetimes(instructions: Sequence[Instruction], setup: int) -> dict[Buffer, list[float]]:
    """For each buffer in the arena, the first and the last instruction that needs its memory."""
    spans: dict[Buffer, list[float]] = {}
    loop = 0.0, 0.0
    for i, instruction in enumerate(instructions):
        if instruction.kernel == "repeat":
            loop = i, i + instruction.sizes[2] + 0.5
        for buffer, *_ in instruction.operands:
            if buffer.tensor == ARENA:
                first, last = loop if i < loop[1] and buffer.level < Level.BLOCK else (i, i)
                last = math.inf if buffer.level == Level.THREAD and i >= setup else last
                spans.setdefault(buffer, [first, last])[1] = last
    return spans


def _place_buffers(instructions: Sequence[Instruction], setup: int) -> int:
    """Give each buffer the lowest offset that is free. Reused memory is still in the cache."""
    spans = _lifetimes(instructions, setup)
    gaps = [[0, sys.maxsize]]  # The start and end of each stretch of free memory, in order.
    live: list[tuple[float, int, int]] = []  # A heap of last uses, with starts and ends.
    last_uses: dict[int, float] = {}  # By start. A buffer that is overwritten hands its place on.
    size = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        while live and live[0][0] < first:
            until, start, end = heappop(live)
            if last_uses.get(start) == until:
                del last_uses[start]
                _free(gaps, start, end)
        length = -(-buffer.size // _ALIGNMENT) * _ALIGNMENT or _ALIGNMENT
        if dying := _overwritten(instructions[int(first)], spans, first):
            buffer.offset = dying.offset
        else:
            place = next(i for i, (start, end) in enumerate(gaps) if end - start >= length)
            buffer.offset, end = gaps[place]
            rest = buffer.offset + length
            gaps[place : place + 1] = [[rest, end]] if rest < end else []
        last_uses[buffer.offset] = last
        heappush(live, (last, buffer.offset, buffer.offset + length))
        size = max(size, buffer.offset + length)
    return size


def _free(gaps: list[list[int]], start: int, end: int) -> None:
    place = bisect(gaps, [start, end])
    if gaps[place][0] == end:
        end = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        gaps[place - 1][1] = end
    else:
        gaps.insert(place, [start, end])


def _overwritten(
    instruction: Instruction, spans: dict[Buffer, list[float]], now: float
) -> Buffer | None:
    """A buffer that this instruction reads for the last time, just as it writes its result."""
    if not instruction.may_overwrite:
        return None
    result, *operands = instruction.operands
    for buffer, *_ in operands:
        dies = buffer in spans and spans[buffer][1] == now and buffer.size == result.buffer.size
        if dies and all(other[1:] == result[1:] for other in operands if other.buffer is buffer):
            return buffer
    return None
