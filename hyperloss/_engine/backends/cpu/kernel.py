"""One graph as instructions for the C++ library, and running them on K sets."""

import math
import struct
from array import array
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import Overwritable
from hyperloss._core.sizes import format_bytes
from hyperloss._engine.backends.cpu import build, scalars
from hyperloss._engine.backends.cpu.instructions import encode, may_share_memory
from hyperloss._engine.backends.cpu.lowering import Lowering
from hyperloss._engine.backends.cpu.strips import in_strips
from hyperloss._engine.devices import memory, policy, pool
from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.translation import Translation, decompositions, translate
from hyperloss._engine.ir.views import CONSTANTS
from hyperloss._engine.outcomes import Declined, KernelFailed, Unsupported
from hyperloss._engine.trace.graph import Graph
from hyperloss._engine.trace.simplify import decomposed

# Work is counted in multiplications.
_WORK_FOR_A_THREAD = 2**17  # Less than this takes no longer than waking one.
_WORK_OF_A_LAUNCH = 2**32  # For each thread: about 0.2 s, which is how long Ctrl-C may wait.
# What the general path costs beyond that: for a call, and for each element that it writes.
_WORK_OF_A_CALL, _WORK_OF_AN_ELEMENT = 2**26, 32
_LEAST_TO_DIVIDE = 2**16  # As in interpreter.cpp.
_WORK_OF_A_WAIT = 2**16  # For the other threads, and for the values that they have made.
# Elements. A larger matrix does not stay in the cache, so torch multiplies it faster, unless it is
# small enough to stream from memory once and meets few rows or columns of the other operand.
_LARGEST_MATRIX, _LARGEST_STREAMED, _MOST_USES_OF_A_STREAM = 2**20, 2**23, 256
# Elements, in all and for each row or column that a set multiplies it by. Each set would read such
# a shared matrix again, whereas vmap makes one product for all sets.
_LARGE_SHARED_MATRIX, _SHARED_ELEMENTS_FOR_A_USE = 2**16, 2**12
_SHARE = struct.Struct("4q").pack  # The first four fields of the `Run` in interpreter.cpp.
_LARGEST_OWN_ARENA = 2**17  # Bytes.
_IS_CONTIGUOUS, _IS_NEG, _ADDRESS = Tensor.is_contiguous, Tensor.is_neg, Tensor.data_ptr


class Kernel:
    """Raises `Unsupported` for a graph that it cannot run, or that torch would run faster.

    Args:
        count: How many sets it is first meant for.
        limit: The user's bound on the memory of the arenas.
    """

    def __init__(
        self,
        count: int,
        limit: int | None,
        graph: Graph,
        examples: Sequence[Tensor],
        per_set: Sequence[bool],
    ) -> None:
        graph = decomposed(graph, examples, decompositions())
        self.scalars, graph = scalars.split_off(graph, per_set)
        per_set = [*per_set, *[True] * (len(graph.inputs) - len(per_set))]
        translation = translate(graph, per_set)
        order = ex.in_order(x for x in translation.outputs if x is not None)
        self._work = sum(ex.work(x) for x in order if x.per_set)
        elements = sum(x.size for x in order if x.per_set and ex.work(x))
        works = [ex.work(x) for x in order if x.per_set and x.kind in ("product", "pointwise")]
        divided = [work for work in works if work >= _LEAST_TO_DIVIDE]
        self._divided, self._waits = sum(divided), _WORK_OF_A_WAIT * len(divided)
        threads = policy.threads_per_set(count)
        by_torch = (self._work + _WORK_OF_AN_ELEMENT * elements) / threads
        together = count * self._work_together(count * threads)
        if by_torch + _WORK_OF_A_CALL < min(self._work, together):
            raise Unsupported("there are too few sets to keep the threads busy")
        for x in order:
            if x.kind == "product":
                _check_product(x)
        library = build.library(translation.dtype)
        if isinstance(library, Declined):
            raise Unsupported(library.reason)

        self.graph, self.per_set, self.library = graph, per_set, library
        self._routine = Routine(graph, translation, per_set, library)
        arenas = min(count, torch.get_num_threads())
        if limit is not None and arenas * self._routine.arena_bytes > limit:
            raise Unsupported("a set for each thread would pass memory_limit")
        failures = ex.in_order(translation.failures)
        self._checks_are_cheap = sum(ex.work(x) for x in failures if x.per_set) < self._work / 8
        no_outputs = replace(graph, outputs=[]), translation._replace(outputs=[])
        self._checks = cache(partial(Routine, *no_outputs, per_set, library))
        memory.reuse_between_tiles()

    def with_routine(self, routine: "Routine", work: int) -> "Kernel":
        """A kernel for the same graph at another length."""
        new = copy(self)
        new._routine, new._work, new._divided, new._checks_are_cheap = routine, work, 0, False
        return new

    def __call__(
        self, inputs: Sequence[Tensor], count: int, overwritable: Overwritable | None
    ) -> list[Any]:
        threads, together = 1, 0
        if self.scalars is not None:
            inputs = [*inputs, *self.scalars(*inputs)]
        if count * self._work >= 2 * _WORK_FOR_A_THREAD:
            threads, together = self._threads(count)
        if overwritable and self._routine.may_fail_midway:
            # The sets before the one that fails would have been updated. So all are checked first.
            if self._checks_are_cheap:
                self._checks().run(inputs, count, threads, 0, count, None)
            else:
                overwritable = None
        at_once = threads * (_WORK_OF_A_LAUNCH // (self._work + 1) + 1)
        return self._routine.run(inputs, count, threads, together, at_once, overwritable)

    def _threads(self, count: int) -> tuple[int, int]:
        """How many threads to use, and how many leftover sets they should each run together."""
        threads = min(count * self._work // _WORK_FOR_A_THREAD or 1, torch.get_num_threads())
        if 0 < (rest := count % threads) * self._work_together(threads) < 0.8 * self._work:
            return threads, rest
        return min(threads, count), 0

    def _work_together(self, threads: int) -> float:
        """The time that one set takes on all these threads."""
        return self._work - self._divided + self._divided / threads + self._waits

    def describe(self, count: int) -> dict[str, str]:
        threads, together = self._threads(count)
        where = f"{threads} threads" if threads > 1 else "one thread"
        where += f", which share {together} of the sets" * (together > 0)
        return {
            "runs": f"native, in {len(self._routine.instructions)} instructions on {where}",
            "memory": f"{format_bytes(self._routine.arena_bytes)} a thread",
        }


class Routine:
    """The encoded instructions for one translation."""

    def __init__(
        self,
        graph: Graph,
        translation: Translation,
        per_set: Sequence[bool],
        library: build.Library,
        in_blocks: bool = True,
    ) -> None:
        lowering = Lowering(graph, translation, library, in_blocks)
        self.instructions, self._setup, self._arena_size = lowering.out.listing.finish(in_strips)
        self.arena_bytes = self._arena_size * translation.dtype.itemsize
        self.may_fail_midway = any(
            i.kernel == "assertion" for i in self.instructions[self._setup :]
        )
        self._run_sets, self._kernels = library.run_sets, library.kernels
        self._dtype, self._per_set, self.used = translation.dtype, per_set, lowering.used
        self._reusable: dict[Any, dict[int, int]] = {}
        self._bind(graph, encode(self.instructions, self._kernels), lowering.out.constants)

    def rebound(self, graph: Graph, code: "array[int]", numbers: list[float]) -> "Routine":
        """A copy with other sizes and constants."""
        (new := copy(self))._bind(graph, code, numbers)
        return new

    def code_in_arena_of(self, other: "Routine") -> "array[int]":
        """Its code, with each buffer where the same operand of `other` has it."""
        for own, theirs in zip(self.instructions, other.instructions, strict=False):
            for a, b in zip(own.operands, theirs.operands, strict=False):
                a.buffer.offset = b.buffer.offset
        return encode(self.instructions, self._kernels)

    def _bind(self, graph: Graph, code: "array[int]", numbers: list[float]) -> None:
        self._code, self.numbers = code, numbers
        self._constants = array("f" if self._dtype == torch.float32 else "d", numbers)
        self._absent = [i for i, value in enumerate(graph.outputs) if value is None]
        self._outputs = [
            (i, value.shape, _dense_strides(value.shape), value.dtype, value.nbytes)
            for i, value in enumerate(graph.outputs)
            if value is not None
        ]
        strides = [nbytes for *_, nbytes in self._outputs]
        strides += [self._per_set[i] * graph.inputs[i].nbytes for i in self.used]
        own_arena = self.arena_bytes if self.arena_bytes <= _LARGEST_OWN_ARENA else -1
        header = [code.buffer_info()[0], self._setup, len(self.instructions)]
        header += self._constants.buffer_info()[0], own_arena, len(strides)
        self._header, self._strides = array("q", header).tobytes(), array("q", strides).tobytes()

    def _reused(self, pairs: tuple[tuple[int, int], ...]) -> dict[int, int]:
        """Those of the pairs of an output and an input that may have the same memory."""
        if (found := self._reusable.get(pairs)) is None:
            places = {i: CONSTANTS + 1 + place for place, (i, *_) in enumerate(self._outputs)}
            first = CONSTANTS + 1 + len(places)
            found = self._reusable[pairs] = {
                o: i
                for o, i in pairs
                if o in places
                and (
                    i not in self.used
                    or may_share_memory(self.instructions, places[o], first + self.used.index(i))
                )
            }
        return found

    def run(
        self,
        inputs: Sequence[Tensor],
        count: int,
        threads: int,
        together: int,
        at_once: int,
        overwritable: Overwritable | None,
    ) -> list[Any]:
        """Python gets control back after every `at_once` sets, unless it overwrites its inputs."""
        reused = self._reused(overwritable.pairs) if overwritable else {}
        outputs = [
            inputs[reused[i]]
            if i in reused
            else _torch.empty_on_cpu((count, *shape), strides, dtype)
            if count * nbytes < pool.SMALLEST
            else pool.empty((count, *shape), dtype)
            for i, shape, strides, dtype, nbytes in self._outputs
        ]
        used, strides = [*map(inputs.__getitem__, self.used)], self._strides
        if not all(map(_IS_CONTIGUOUS, used)) or any(map(_IS_NEG, used)):
            used, strides = self._with_contiguous_sets(used)
        # The library has small arenas of its own. Each large one is allocated on its own, since
        # the allocator maps a very large block afresh each time.
        arenas = []
        if self.arena_bytes > _LARGEST_OWN_ARENA:
            arenas = [pool.empty([self._arena_size], self._dtype) for _ in range(threads)]
        # As the `Run` in interpreter.cpp.
        addresses = array("q", map(_ADDRESS, (*outputs, *used, *arenas)))
        rest = self._header + strides + addresses.tobytes()
        for position in self._absent:
            outputs.insert(position, None)  # type: ignore[arg-type]
        if reused and overwritable:
            whole = _SHARE(0, count, threads, together) + rest
            if not overwritable.launch(self._run_sets, whole, outputs):
                raise KernelFailed
            return outputs
        for start in range(0, count, at_once):
            end = min(start + at_once, count)
            if not self._run_sets(_SHARE(start, end, threads, together * (end == count)) + rest):
                raise KernelFailed
        return outputs

    def _with_contiguous_sets(self, used: list[Tensor]) -> tuple[list[Tensor], bytes]:
        """The stride from one set to the next may be anything, so `expand` costs no copy."""
        strides = array("q", self._strides)
        for i, tensor in enumerate(used):
            place, tensor = len(self._outputs) + i, tensor.resolve_neg()
            if strides[place] and tensor.stride()[1:] == _dense_strides(tensor.shape)[2:]:
                used[i], strides[place] = tensor, tensor.stride(0) * tensor.itemsize
            else:
                used[i] = tensor.contiguous()
        return used, strides.tobytes()


@lru_cache(maxsize=1024)
def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor of this shape with one more axis in front."""
    return tuple(math.prod(max(size, 1) for size in shape[i:]) for i in range(len(shape) + 1))


def _check_product(product: ex.Expression) -> None:
    left, right = product.args
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    least, middle, most = sorted((rows, depth, columns))
    is_streamed = least <= _MOST_USES_OF_A_STREAM and middle * most <= _LARGEST_STREAMED
    if middle**2 > _LARGEST_MATRIX and not is_streamed:
        raise Unsupported("its matrices are too large to gain from it")
    for shared, size, uses in ((left, rows * depth, columns), (right, depth * columns, rows)):
        is_large = size >= _LARGE_SHARED_MATRIX and size > _SHARED_ELEMENTS_FOR_A_USE * uses
        if product.per_set and not shared.per_set and is_large:
            raise Unsupported("a large shared matrix or batch is better multiplied once")
