"""The replay: the recorded graph, batched once by vmap, and then run as plain ATen operators.

A warm call goes through no transform, no torch function mode and no autograd. It reads no value and
allocates the same tensors each time, so it can be captured in a CUDA graph.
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
from hyperloss._engine.devices import cuda_graph, memory, policy
from hyperloss._engine.executors.protocol import Facts
from hyperloss._engine.executors.recorded import Recorded, why_not
from hyperloss._engine.executors.tile_plan import TilePlan
from hyperloss._engine.graph.batching import batched, straight_line
from hyperloss._engine.graph.graph import Graph, values_in
from hyperloss._engine.outcomes import Declined, Outcome, Replan, Unsupported
from hyperloss._torch.autocast import autocast_dtype

_BYTES_PER_THREAD = 2**25  # What a tile may allocate on the CPU.
_KEPT_SIZES = 8  # Of tile, for each of which a kernel keeps its code.
# If an operator makes more than this on average for all sets, Python is not where the time goes.
_SMALL_BYTES = 2**17


class Replayed(NamedTuple):
    recorded: Recorded

    @property
    def plan(self) -> TilePlan:
        return self.recorded.plan

    def run(self) -> Outcome:
        try:
            return self.recorded.run()
        except (RuntimeError, IndexError):
            # The general path raises it from the user's line, or needs less memory.
            raise Replan from None

    def describe(self) -> dict[str, str]:
        kernel, count = self.recorded.program.kernel, self.recorded.call.count
        assert isinstance(kernel, _Kernel)
        size = kernel.size(count)
        tile, tiles = kernel.tile(size), math.ceil(count / size)
        how = "a CUDA graph of " if tile.is_captured else ""
        runs = f"replay, as {how}{tile.operators} operators, in {tiles} tile{'s' * (tiles > 1)}"
        return {"runs": f"{runs} of {size} sets", "backward": self.recorded.describe_backward()}


def prepare(facts: Facts, captures: bool = False) -> Replayed | Declined:
    call, match = facts.call, facts.match("replay")
    if isinstance(match, Declined):
        return match
    build = partial(_Kernel, call.count, call.device, facts.limit, captures)
    try:
        return Replayed(Recorded(call, match, facts.limit, "replay", build))
    except (Unsupported, Exception) as error:
        return why_not(error)


def prepare_if_faster(facts: Facts) -> Replayed | Declined:
    """For `backend="auto"`, where the native executor has declined, as without a compiler."""
    call = facts.call
    if not policy.replays_by_default(call.device):
        return Declined('on this device, it needs backend="replay" or "cudagraphs"')
    if autocast_dtype(call.device) is not None:
        return Declined("autocast is on")
    if isinstance(match := facts.match("replay"), Declined):
        return match
    if call.update.grad_enabled if call.update else torch.is_grad_enabled() and not call.is_loss:
        return Declined("running each set again in backward would cost more than it gains")
    if match.record.bytes_per_operator * call.count > _SMALL_BYTES:
        return Declined("its operators are too large to gain from it")
    return prepare(facts)


class _Tile(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    operators: int
    is_captured: bool


class _Kernel:
    """Runs a graph on any number of sets, with code for each size of tile that it meets.

    Args:
        count: How many sets it is first meant for.
        limit: The user's bound on the memory.
        captures: Whether to use CUDA graphs where they can be used.
    """

    def __init__(
        self,
        count: int,
        device: torch.device,
        limit: int | None,
        captures: bool,
        graph: Graph,
        examples: Sequence[Tensor],
        per_set: Sequence[bool],
    ) -> None:
        self._device, self._per_set = device, per_set
        self._captures = captures and cuda_graph.is_available(device)
        self._present = [value is not None for value in graph.outputs]
        # vmap cannot batch an assertion, so what it asserts becomes one more output.
        checks = [node.args[0] for node in graph.nodes if node.op is _torch.ASSERT]
        nodes = [node for node in graph.nodes if node.op is not _torch.ASSERT]
        checked = replace(graph, nodes=nodes, outputs=[*graph.outputs, *checks])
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
        self._tiles = lru_cache(_KEPT_SIZES)(partial(_build_tile, for_size, most_captured))
        self.tile(self.size(count))

    def size(self, count: int) -> int:
        return math.ceil(count / math.ceil(count / self._most))

    def tile(self, size: int) -> _Tile:
        return self._tiles(size, self._captures and cuda_graph.stream_of(self._device))

    def __call__(
        self, inputs: Sequence[Tensor], count: int, _: Overwritable | None
    ) -> list[Any] | None:
        size = self.size(count)
        with _torch.below_autograd():
            if size == count:
                found = self.tile(size).run(*[tensor.contiguous() for tensor in inputs])
            else:
                found = self._in_tiles(inputs, count, size)
        outputs = iter(found)
        results = [next(outputs) if present else None for present in self._present]
        checks = [check.flatten() for check in outputs]
        return results if not checks or torch.cat(checks).all() else None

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
    most_captured: int,
    size: int,
    _stream: Hashable,
) -> _Tile:
    graph, examples = for_size(size)
    run, whole = straight_line(graph), None
    if graph.outputs and size <= most_captured:
        with _torch.plain_torch(), _torch.below_autograd():
            whole = cuda_graph.captured(run, examples)
    return _Tile(whole or run, len(graph.nodes), whole is not None)
