"""One list of instructions for all lengths up to some power of two.

The graph is lowered for lengths just above that. If three of the lists differ only in numbers that
are linear in the length, those are filled in for each call. The arena is that of the longest.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import count, islice

import numpy as np

from hyperloss._engine.backends.cpu.kernel import Kernel, Routine
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.translation import translate
from hyperloss._engine.trace.affine import Fit, Instance, Maker, NotAffine, require
from hyperloss._engine.trace.graph import Graph, Value, substitute

_SHORTEST = 64  # Below this, the layouts that are chosen depend much on the length.
# The other kinds have instructions in which some sizes are rounded.
_KINDS = {"argument", "constant", "pointwise", "product", "reduce", "cat", "gather", "scatter"}
_KINDS |= {"ranking", *ex.VIEWS}


def fit_kernel(fit: Fit, kernels: Sequence[Kernel]) -> Maker | None:
    require(len({*map(_on_scalars, kernels)}) == 1)
    if (graph_at := fit([kernel.graph for kernel in kernels])) is None:
        return None

    @cache
    def up_to(longest: int) -> Callable[[int, Graph], Kernel]:
        # No other size in the graph is likely to divide these, or to equal them.
        lengths = islice((n for n in count(longest) if math.gcd(n, 2 * 3 * 5 * 7) == 1), 5)
        # A layout may change between two of them, and `n * (1 / n)` is exactly 1 for only some.
        alike: dict[Hashable, dict[int, Routine]] = {}
        for n in lengths:
            routine, work = _lowered(kernels[0], graph_at(Instance(n)))
            form = len(routine.numbers), *[each.kernel for each in routine.instructions]
            (found := alike.setdefault(form, {}))[n] = routine
            if len(found) == 3:
                return _for_shorter(kernels[0], [*found], [*found.values()], work / n)
        raise NotAffine

    def made(at: Instance) -> Kernel:
        return up_to(max(1 << at.length.bit_length(), _SHORTEST))(at.length, graph_at(at))

    return made


def _on_scalars(kernel: Kernel) -> str:
    """The kernel's `scalars` graph as text, to check that it does not depend on the length."""
    nodes = kernel.scalars.nodes if kernel.scalars else []
    return repr([(node.op, substitute(node.args, Value, type)) for node in nodes])


def _lowered(like: Kernel, graph: Graph) -> tuple[Routine, int]:
    """The routine for `graph`, and the work of one set."""
    translation = translate(graph, like.per_set)
    order = ex.in_order([*filter(None, translation.outputs), *translation.failures])
    require(all(x.kind in _KINDS for x in order))
    routine = Routine(graph, translation, like.per_set, like.library, in_blocks=False)
    return routine, sum(ex.work(x) for x in order if x.per_set)


def _for_shorter(
    like: Kernel, lengths: list[int], routines: list[Routine], work: float
) -> Callable[[int, Graph], Kernel]:
    """`work` is that of one set, for each unit of the length."""
    longest = routines[-1]
    require(all(routine.used == longest.used for routine in routines))
    codes = [routine.code_in_arena_of(longest) for routine in routines]
    require(len({*map(len, codes)}) == 1)
    words = np.array(codes)
    slopes = (words[2] - words[0]) // (lengths[2] - lengths[0])
    starts = words[0] - slopes * lengths[0]
    require((words == starts + np.outer(lengths, slopes)).all())
    numbers_at = Fit(lengths)([routine.numbers for routine in routines])

    def made(length: int, graph: Graph) -> Kernel:
        code = array("q", (starts + slopes * length).tobytes())
        numbers = numbers_at(Instance(length)) if numbers_at else longest.numbers
        return like.with_routine(longest.rebound(graph, code, numbers), int(work * length))

    return made
