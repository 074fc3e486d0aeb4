"""One graph as instructions for the C++ library, and running them on K sets."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.in_place import Overwritable
from hyperloss._engine.devices import memory, policy, pool
from hyperloss._engine.executors.native import build
from hyperloss._engine.executors.native import expressions as ex
from hyperloss._engine.executors.native.instructions import encode, may_share_memory
from hyperloss._engine.executors.native.lowering import Lowering
from hyperloss._engine.executors.native.strips import in_strips
from hyperloss._engine.executors.native.translation import Translation, decompositions, translate
from hyperloss._engine.executors.native.views import CONSTANTS
from hyperloss._engine.graph.graph import Graph
from hyperloss._engine.graph.simplify import decomposed
from hyperloss._engine.outcomes import Declined, Unsupported

_CPU = torch.device("cpu")
# Work is counted in multiplications.
_WORK_FOR_A_THREAD = 2**17  # Less than this takes no longer than waking one.
# What the general path costs beyond that: for a call, and for each element that it writes.
_WORK_OF_A_CALL, _WORK_OF_AN_ELEMENT = 2**26, 32
# Elements. A larger matrix does not stay in the cache, and torch's products copy it in panels.
_LARGEST_MATRIX = 2**20
_LARGE_SHARED_MATRIX = 2**16
_LARGEST_BLOCK = 2**24  # Bytes.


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
        translation = translate(graph, per_set)
        order = ex.in_order(x for x in translation.outputs if x is not None)
        self._work = sum(ex.work(x) for x in order if x.per_set)
        elements = sum(x.size for x in order if x.per_set and ex.work(x))
        by_torch = (self._work + _WORK_OF_AN_ELEMENT * elements) / policy.threads_per_set(count)
        if by_torch + _WORK_OF_A_CALL < self._work:
            raise Unsupported("there are too few sets to keep the threads busy")
        for x in order:
            if x.kind == "product":
                _check_product(x)
        library = build.library(translation.dtype)
        if isinstance(library, Declined):
            raise Unsupported(library.reason)

        self._routine = _Routine(graph, translation, per_set, library)
        self.instructions, self.arena_bytes = self._routine.instructions, self._routine.arena_bytes
        if limit is not None and self.arena_bytes * min(count, torch.get_num_threads()) > limit:
            raise Unsupported("a set for each thread would pass memory_limit")
        failures = ex.in_order(translation.failures)
        self._checks_are_cheap = sum(ex.work(x) for x in failures if x.per_set) < self._work / 8
        no_outputs = replace(graph, outputs=[]), translation._replace(outputs=[])
        self._checks = cache(partial(_Routine, *no_outputs, per_set, library))
        memory.reuse_between_tiles()

    def __call__(
        self, inputs: Sequence[Tensor], count: int, overwritable: Overwritable | None
    ) -> list[Any] | None:
        threads = max(
            min(torch.get_num_threads(), count, count * self._work // _WORK_FOR_A_THREAD), 1
        )
        if overwritable and self._routine.may_fail_midway:
            # The sets before the one that fails would have been updated. So all are checked first.
            if not self._checks_are_cheap:
                overwritable = None
            elif self._checks()(inputs, count, threads, None) is None:
                return None
        return self._routine(inputs, count, threads, overwritable)


class _Routine:
    """The encoded instructions for one translation."""

    def __init__(
        self,
        graph: Graph,
        translation: Translation,
        per_set: Sequence[bool],
        library: build.Library,
    ) -> None:
        lowering = Lowering(graph, translation, library)
        self.instructions, setup, self._arena_size = lowering.out.listing.finish(in_strips)
        self.arena_bytes = self._arena_size * translation.dtype.itemsize
        self.may_fail_midway = any(i.kernel == "assertion" for i in self.instructions[setup:])
        self._run_sets, self._dtype = library.run_sets, translation.dtype
        self._code = encode(self.instructions, library.kernels)
        self._header = [self._code.buffer_info()[0], setup, len(self.instructions)]
        self._constants = torch.tensor(lowering.out.constants, dtype=torch.float64, device=_CPU).to(
            self._dtype
        )
        self._inputs = [(i, per_set[i] * graph.inputs[i].nbytes) for i in lowering.used]
        self._outputs = [None if v is None else (v.shape, v.dtype, v.nbytes) for v in graph.outputs]
        self._may_share = cache(self._may_share_uncached)

    def _may_share_uncached(self, output: int, input: int) -> bool:
        present = [i for i, description in enumerate(self._outputs) if description is not None]
        used, first = [i for i, _ in self._inputs], CONSTANTS + 1
        if input not in used:
            return True
        tensors = first + present.index(output), first + len(present) + used.index(input)
        return may_share_memory(self.instructions, *tensors)

    def __call__(
        self, inputs: Sequence[Tensor], count: int, threads: int, overwritable: Overwritable | None
    ) -> list[Any] | None:
        # The allocator maps a very large block afresh each time, so each thread then has its own.
        together = threads if threads * self.arena_bytes < _LARGEST_BLOCK else 1
        blocks = [
            _arenas(together, self._arena_size, self._dtype) for _ in range(threads // together)
        ]
        starts = [b.data_ptr() + i * self.arena_bytes for b in blocks for i in range(together)]
        arenas = array("q", starts)
        tensors = [arenas.buffer_info()[0], 0, self._constants.data_ptr(), 0]
        outputs: list[Any] = []
        reusable = overwritable.inputs if overwritable else {}
        for i, description in enumerate(self._outputs):
            if description is None:
                outputs.append(None)
                continue
            shape, dtype, nbytes = description
            if i in reusable and self._may_share(i, reusable[i]):
                output = inputs[reusable[i]]
            elif count * nbytes < pool.SMALLEST:
                output = torch.empty(count, *shape, dtype=dtype, device=_CPU)
            else:
                output = pool.empty((count, *shape), dtype)
            outputs.append(output)
            tensors += output.data_ptr(), nbytes
        held = []  # Copies must outlive the run.
        for i, stride in self._inputs:
            tensor = inputs[i]
            if not tensor.is_contiguous() or tensor.is_neg():
                held.append(tensor := _with_contiguous_sets(tensor.resolve_neg(), stride > 0))
                stride = stride and tensor.stride(0) * tensor.itemsize
            tensors += tensor.data_ptr(), stride
        # As the `Run` in interpreter.cpp.
        run = array("q", [*self._header, count, threads, len(tensors) // 2, *tensors])
        address = run.buffer_info()[0]
        if overwritable:
            return outputs if overwritable.launch(self._run_sets, address, outputs) else None
        return outputs if self._run_sets(address) else None


def _arenas(count: int, size: int, dtype: torch.dtype) -> Tensor:
    if count * size * dtype.itemsize < pool.SMALLEST:
        return torch.empty(count, size, dtype=dtype, device=_CPU)
    return pool.empty((count, size), dtype)


def _with_contiguous_sets(tensor: Tensor, per_set: bool) -> Tensor:
    """The stride from one set to the next may be anything, so an expanded tensor is not copied."""
    return tensor if per_set and tensor[0].is_contiguous() else tensor.contiguous()


def _check_product(product: ex.Expression) -> None:
    left, right = product.args
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if sorted((rows, depth, columns))[1] ** 2 > _LARGEST_MATRIX:
        raise Unsupported("its matrices are too large to gain from it")
    for shared, size, uses in ((left, rows * depth, columns), (right, depth * columns, rows)):
        if (
            product.per_set
            and not shared.per_set
            and size >= _LARGE_SHARED_MATRIX
            and size > 2**12 * uses
        ):
            raise Unsupported("a large shared matrix or batch is better multiplied once")
