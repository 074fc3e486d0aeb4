"""Running a chain of elementwise instructions over long tensors a strip at a time.

An optimiser's step on a large weight is such a chain. One pass for each instruction would go out to
the last cache or to memory, whereas a strip's intermediate values stay in the first.
"""

from collections import Counter, deque
from collections.abc import Sequence

from hyperloss._engine.backends.cpu.instructions import STRIPS, Instruction, Operand
from hyperloss._engine.ir.views import ARENA, Buffer, Level

_SHORTEST = 2**14  # Elements. Shorter tensors stay in the second cache as they are.
_WIDTHS = range(2048, 255, -1)
_FURTHEST = 200  # How many other instructions one may move past.


def in_strips(instructions: Sequence[Instruction]) -> list[Instruction]:
    uses = Counter(operand.buffer for each in instructions for operand in each.operands)
    pending, done = deque(instructions), list[Instruction]()
    while pending:
        first = pending.popleft()
        if first.kernel == "repeat":
            done += [first, *(pending.popleft() for _ in range(first.sizes[2]))]
        elif _is_long(first):
            chain = _chain_from(first, pending)
            done += _as_loop(chain, uses) if len(chain) > 1 else chain
        else:
            done.append(first)
    return done


def _is_long(instruction: Instruction) -> bool:
    matrices, rows, columns = instruction.sizes
    return instruction.may_overwrite and matrices == rows == 1 and columns >= _SHORTEST


def _chain_from(first: Instruction, pending: deque[Instruction]) -> list[Instruction]:
    """Take the instructions that can move up to `first` out of `pending`.

    Short ones that the chain needs, such as a step size, come first in the list.
    """
    chain, ahead, skipped = [first], list[Instruction](), list[Instruction]()
    in_chain, in_skipped = _Accesses(first), _Accesses()
    while pending and len(skipped) < _FURTHEST and pending[0].kernel not in ("repeat", "assertion"):
        later = pending.popleft()
        if in_skipped.hold_back(later):
            skipped.append(in_skipped.add(later))
        elif later.sizes == first.sizes and _is_long(later) and in_chain.line_up_with(later):
            chain.append(in_chain.add(later))
        elif later.sizes == (1, 1, 1) and not in_chain.hold_back(later):
            ahead.append(later)
        else:
            skipped.append(in_skipped.add(later))
    pending.extendleft(reversed(skipped))
    return ahead + chain


class _Accesses:
    """What some instructions read and write."""

    def __init__(self, *instructions: Instruction) -> None:
        self._written: set[Buffer] = set()
        self._operands: dict[Buffer, set[Operand]] = {}
        for instruction in instructions:
            self.add(instruction)

    def add(self, instruction: Instruction) -> Instruction:
        self._written.add(instruction.operands[0].buffer)
        for operand in instruction.operands:
            self._operands.setdefault(operand.buffer, set()).add(operand)
        return instruction

    def _shared_with(self, later: Instruction) -> list[Operand]:
        """Its operands in memory that either side writes."""
        result, *operands = later.operands
        found = [operand for operand in operands if operand.buffer in self._written]
        return found + [result] * (result.buffer in self._operands)

    def hold_back(self, later: Instruction) -> bool:
        return bool(self._shared_with(later))

    def line_up_with(self, later: Instruction) -> bool:
        """Whether each of its elements depends only on the same element in these."""
        return all(self._operands[x.buffer] == {x} for x in self._shared_with(later))


def _as_loop(instructions: list[Instruction], uses: Counter[Buffer]) -> list[Instruction]:
    chain = list(filter(_is_long, instructions))
    length = chain[0].sizes[2]
    width = next((width for width in _WIDTHS if length % width == 0), None)
    if width is None or len(chain) == 1:
        return instructions
    inside = Counter(operand.buffer for each in chain for operand in each.operands)
    results = [each.operands[0].buffer for each in chain]
    strips = {
        buffer: Buffer(Level.BLOCK, width)
        for buffer in results
        if buffer.tensor == ARENA and inside[buffer] == uses[buffer]
    }

    def in_strip(operand: Operand) -> Operand:
        if operand.buffer in strips:
            return operand._replace(buffer=strips[operand.buffer], offset=0)
        return operand._replace(step=width * operand.strides[2])

    body = [
        each._replace(sizes=(1, 1, width), operands=list(map(in_strip, each.operands)))
        for each in chain
    ]
    repeat = Instruction("repeat", (1, length // width, len(body)), 0, STRIPS, [])
    return [*instructions[: -len(chain)], repeat, *body]
