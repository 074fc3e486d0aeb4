"""One graph as instructions for the C++ library, and running them on K sets."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.devices import memory, policy
from hyperloss._engine.executors.native import build
from hyperloss._engine.executors.native import expressions as ex
from hyperloss._engine.executors.native.instructions import encode
from hyperloss._engine.executors.native.lowering import Lowering
from hyperloss._engine.executors.native.translation import decompositions, translate
from hyperloss._engine.graph.graph import Graph
from hyperloss._engine.graph.simplify import decomposed
from hyperloss._engine.outcomes import Declined, Unsupported

_CPU = torch.device("cpu")
# Work is counted in multiplications.
_WORK_FOR_A_THREAD = 2**17  # Less than this takes no longer than waking one.
_WORK_TO_SPLIT = 2**26  # From here on, torch does better with several threads on one set.
# Elements. A larger matrix does not stay in the cache, and torch's products copy it in panels.
_LARGEST_MATRIX = 2**20
_LARGE_SHARED_MATRIX = 2**16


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
        if policy.leaves_threads_idle(count) and self._work > _WORK_TO_SPLIT:
            raise Unsupported("there are too few sets to keep the threads busy")
        for x in order:
            if x.kind == "product":
                _check_product(x)
        library = build.library(translation.dtype)
        if isinstance(library, Declined):
            raise Unsupported(library.reason)

        lowering = Lowering(graph, translation, library.lanes)
        self.instructions, setup, self._arena_size = lowering.listing.finish()
        self.arena_bytes = self._arena_size * translation.dtype.itemsize
        if limit is not None and self.arena_bytes * min(count, torch.get_num_threads()) > limit:
            raise Unsupported("a set for each thread would pass memory_limit")
        self._run_sets, self._dtype = library.run_sets, translation.dtype
        self._code = encode(self.instructions, library.kernels)
        self._header = [self._code.buffer_info()[0], setup, len(self.instructions)]
        self._constants = torch.tensor(lowering.constants, dtype=torch.float64, device=_CPU).to(
            self._dtype
        )
        self._inputs = [(i, per_set[i] * graph.inputs[i].nbytes) for i in lowering.used]
        self._outputs = [None if v is None else (v.shape, v.dtype, v.nbytes) for v in graph.outputs]
        memory.reuse_between_tiles()

    def __call__(self, inputs: Sequence[Tensor], count: int) -> list[Any] | None:
        threads = max(
            min(torch.get_num_threads(), count, count * self._work // _WORK_FOR_A_THREAD), 1
        )
        arenas = torch.empty(threads * self._arena_size, dtype=self._dtype, device=_CPU)
        tensors = [arenas.data_ptr(), self.arena_bytes, self._constants.data_ptr(), 0]
        outputs: list[Any] = []
        for description in self._outputs:
            if description is None:
                outputs.append(None)
            else:
                shape, dtype, nbytes = description
                outputs.append(output := torch.empty(count, *shape, dtype=dtype, device=_CPU))
                tensors += output.data_ptr(), nbytes
                if count * nbytes >= memory.FRESH_BYTES:
                    memory.prefer_huge_pages(output)
        held = []  # Copies must outlive the run.
        for i, stride in self._inputs:
            tensor = inputs[i]
            if not tensor.is_contiguous() or tensor.is_neg():
                held.append(tensor := _with_contiguous_sets(tensor.resolve_neg(), stride > 0))
                stride = stride and tensor.stride(0) * tensor.itemsize
            tensors += tensor.data_ptr(), stride
        # As the `Run` in interpreter.cpp.
        run = array("q", [*self._header, count, threads, len(tensors) // 2, *tensors])
        return outputs if self._run_sets(run.buffer_info()[0]) else None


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
            raise Unsupported("a large shared matrix is better multiplied once, for all sets")
