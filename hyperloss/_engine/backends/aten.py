"""The ATen backend: the recorded graph, batched once by vmap, and then run as torch's operators.

They run as straight-line code ("replay"), in a CUDA graph, or through `torch.compile`. A warm call
goes through no transform, no torch function mode and no autograd. It reads no value and allocates
the same tensors each time, which is what a CUDA graph needs.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import Overwritable
from hyperloss._engine.backends.batching import batched
from hyperloss._engine.backends.straight_line import straight_line
from hyperloss._engine.call import Call
from hyperloss._engine.devices import cuda_graph, memory, policy
from hyperloss._engine.outcomes import KernelFailed, Unsupported, unsupported
from hyperloss._engine.trace.graph import Graph, values_in
from hyperloss._engine.trace.tape import Record
from hyperloss._torch.autocast import autocast_dtype

aten = torch.ops.aten

SLOWER_COMPILED = "on this device, convolutions are faster under vmap than compiled"

_ASSERTIONS = _torch.ASSERT, _torch.ASSERT_WITH_MESSAGE
_BYTES_PER_THREAD = 2**25  # What a tile may allocate on the CPU.
_KEPT_SIZES = 8  # A kernel keeps the code for this many sizes of tile.
# If an operator makes more than this on average for all sets, Python is not where the time goes.
_SMALL_BYTES = 2**17
# On the CPU, up to this much for each set still gains, since fewer tensors are allocated.
_MEDIUM_BYTES = 2**17
# The operators that show a convolution, a recurrent layer or attention in one set's graph.
_FASTER_BY_RULE = (
    {aten.convolution.default},
    {aten.baddbmm.default},
    {aten.bmm.default, aten._softmax.default},
)


def check_call(call: Call) -> None:
    if autocast_dtype(call.device) is not None:
        raise Unsupported("autocast is on")


def check_replaying_pays(call: Call, record: Record, recomputes: bool) -> None:
    """`recomputes` says whether backward would have to run the forward pass again."""
    if record.bytes_per_operator * call.count <= _SMALL_BYTES:
        return
    if recomputes:
        raise Unsupported("running each set again in backward would cost more than it gains")
    # The general path has faster forms of some layers, and of products with shared weights.
    has_rule = any(operators <= record.operators.keys() for operators in _FASTER_BY_RULE)
    shares_weights = len(call.layout.shapes) - len(call.bases) < len(call.inventory.parameters)
    sizes = record.bytes_per_operator, *(value.nbytes for value in record.graph.inputs)
    is_medium = max(sizes) <= _MEDIUM_BYTES and policy.tiles_fit_the_cache(call.device)
    if has_rule or shares_weights or not is_medium:
        raise Unsupported("its operators are too large to gain from it")


def check_compiling_pays(call: Call, record: Record) -> None:
    convolves = aten.convolution.default in record.operators
    if convolves and not policy.compiles_convolutions(call.device):
        raise Unsupported(SLOWER_COMPILED)


class _Tile(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    description: str


class Kernel:
    """Runs a graph on any number of sets, with code for each size of tile that it meets.

    Args:
        way: "replay", "cudagraphs" or "compile".
        count: How many sets it is first meant for.
        limit: The user's bound on the memory.
    """

    def __init__(
        self,
        way: str,
        count: int,
        device: torch.device,
        limit: int | None,
        graph: Graph,
        examples: Sequence[Tensor],
        per_set: Sequence[bool],
    ) -> None:
        self._device, self._per_set = device, per_set
        self._captures = way == "cudagraphs" and cuda_graph.is_available(device)
        self._present = [value is not None for value in graph.outputs]
        # vmap cannot batch an assertion, so what it asserts becomes one more output.
        checks = [node.args for node in graph.nodes if node.op in _ASSERTIONS]
        nodes = [node for node in graph.nodes if node.op not in _ASSERTIONS]
        checked = replace(graph, nodes=nodes, outputs=[*graph.outputs, *(c[0] for c in checks)])
        # One with a message stands for an error, which an accelerator can raise without a wait.
        self._messages = [check[-1] for check in checks]
        self._waits = policy.reads_values_cheaply(device) or any(len(c) == 1 for c in checks)
        for_size = partial(batched, checked, [t.detach().clone() for t in examples], per_set)
        set_bytes = max(sum(value.nbytes for value in graph.allocated()), 1)

        cache = _BYTES_PER_THREAD * torch.get_num_threads()
        room = cache if policy.tiles_fit_the_cache(device) else memory.room_on(device)
        bounds = [bound // set_bytes for bound in (room, limit) if bound is not None]
        if most := policy.most_elements(device):
            values = [*graph.inputs, *(v for node in nodes for v in values_in(node.result))]
            bounds.append(most // max(*(math.prod(value.shape) for value in values), 1))
        self._most = max(min(bounds), 1)
        most_captured = cuda_graph.MOST_BYTES // set_bytes if self._captures else 0
        # Caching a method would make a cycle, and leave the CUDA graphs to the garbage collector.
        build = partial(_build_tile, for_size, way == "compile", most_captured)
        self._tiles = lru_cache(_KEPT_SIZES)(build)
        self.tile(self.size(count))
        memory.reuse_between_tiles()

    def size(self, count: int) -> int:
        return math.ceil(count / math.ceil(count / self._most))

    def tile(self, size: int) -> _Tile:
        return self._tiles(size, self._captures and cuda_graph.stream_of(self._device))

    def __call__(self, inputs: Sequence[Tensor], count: int, _: Overwritable | None) -> list[Any]:
        size = self.size(count)
        if size == count:
            found = self.tile(size).run(*map(Tensor.contiguous, inputs))
        else:
            found = self._in_tiles([tensor.detach() for tensor in inputs], count, size)
        outputs = iter(found)
        results = [next(outputs) if present else None for present in self._present]
        checks = [check.flatten() for check in outputs]
        if not self._waits:
            for check, message in zip(checks, self._messages, strict=True):
                _torch.ASSERT_WITH_MESSAGE(check.all(), message)
        elif checks and not torch.cat(checks).all():
            raise KernelFailed
        return results

    def describe(self, count: int) -> dict[str, str]:
        size = self.size(count)
        tiles = math.ceil(count / size)
        how = f"in {tiles} tile{'s' * (tiles > 1)} of {size} sets"
        return {"runs": f"{self.tile(size).description}, {how}"}

    def _in_tiles(self, inputs: Sequence[Tensor], count: int, size: int) -> list[Tensor]:
        results: list[Tensor] = []
        for start in range(0, count, size):
            # The last tile overlaps the one before it, so that the same code serves all.
            rows = slice(min(start, count - size), start + size)
            pairs = zip(inputs, self._per_set, strict=True)
            parts = self.tile(size).run(*[(t[rows] if own else t).contiguous() for t, own in pairs])
            results = results or [part.new_empty(count, *part.shape[1:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows].copy_(part)
        return results


def _build_tile(
    for_size: Callable[[int], tuple[Graph, list[Tensor]]],
    compiles: bool,
    most_captured: int,
    size: int,
    _stream: Hashable,
) -> _Tile:
    graph, examples = for_size(size)
    if compiles:
        try:
            with _torch.plain_torch(), torch.no_grad():
                compiled = compile_graph(graph, examples)
        except Exception as error:
            raise unsupported(error) from error
        return _Tile(partial(_run_compiled, compiled), "compiled by torch.compile")
    code, operators = straight_line(graph), f"{len(graph.nodes)} operators"
    if graph.outputs and size <= most_captured:
        with _torch.plain_torch():
            captured = cuda_graph.captured(partial(_torch.call_below_autograd, code), examples)
        if captured is not None:
            run = partial(_torch.call_below_autograd, captured)
            return _Tile(run, f"replay, as a CUDA graph of {operators}")
    return _Tile(partial(_torch.call_below_autograd, code), f"replay, as {operators}")


def compile_graph(graph: Graph, examples: Sequence[Tensor]) -> Callable[..., Any]:
    compiled = torch.compile(_torch.to_fx(graph, examples), dynamic=False)
    compiled(*examples)  # It compiles at its first call, which is where it may fail.
    return compiled


@_torch.entry_point
def _run_compiled(compiled: Callable[..., Any], *inputs: Tensor) -> Sequence[Tensor]:
    with _torch.plain_torch(), torch.no_grad():  # Other settings would make it compile again.
        return compiled(*[tensor.detach() for tensor in inputs])
