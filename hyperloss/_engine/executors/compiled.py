"""`backend="compile"`: the recorded graph, batched by vmap and compiled by `torch.compile`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import Overwritable
from hyperloss._engine.devices import policy
from hyperloss._engine.executors.protocol import Facts
from hyperloss._engine.executors.recorded import Recorded, why_not
from hyperloss._engine.executors.tile_plan import TilePlan
from hyperloss._engine.graph.batching import batched
from hyperloss._engine.graph.graph import Graph
from hyperloss._engine.outcomes import Declined, Outcome, Unsupported

SLOWER = "on this device, convolutions are faster under vmap than compiled"


class Compiled(NamedTuple):
    recorded: Recorded
    plan: TilePlan
    size: int

    def run(self) -> Outcome:
        return self.recorded.run()

    def describe(self) -> dict[str, str]:
        runs = f"compiled by torch.compile, in tiles of {self.size} sets"
        return {"runs": runs, "backward": self.recorded.describe_backward()}


def prepare(facts: Facts) -> Compiled | Declined:
    call, match = facts.call, facts.match("compile")
    if isinstance(match, Declined):
        return match
    convolves = any(
        node.op is torch.ops.aten.convolution.default for node in match.record.graph.nodes
    )
    if convolves and not policy.compiles_convolutions(call.device):
        return Declined(SLOWER)
    # One compiled graph serves every tile, so they are made alike, and the last is padded.
    plan = facts.plan()
    size = math.ceil(call.count / len(plan.tiles(call.count)))
    try:
        recorded = Recorded(call, match, facts.limit, ("compile", size), partial(_Kernel, size))
    except (Unsupported, Exception) as error:
        return why_not(error)
    return Compiled(recorded, plan, size)


class _Kernel:
    def __init__(
        self, size: int, graph: Graph, examples: Sequence[Tensor], per_set: Sequence[bool]
    ) -> None:
        if any(node.op is _torch.ASSERT for node in graph.nodes):
            raise Unsupported("it reads the value of a tensor in Python")
        self._size, self._per_set = size, per_set
        self._present = [value is not None for value in graph.outputs]
        for_tile = batched(graph, examples, per_set, size)
        try:
            with _torch.plain_torch(), torch.no_grad():
                self._run = compile_graph(*for_tile)
        except Exception as error:
            raise Unsupported(why_not(error).reason) from error

    def __call__(self, inputs: Sequence[Tensor], count: int, _: Overwritable | None) -> list[Any]:
        with _torch.plain_torch(), torch.no_grad():  # Other settings would make it compile again.
            tiles = [self._run(*self._tile(inputs, start)) for start in range(0, count, self._size)]
        last = count - self._size * (len(tiles) - 1)
        tiles[-1] = [output[:last] for output in tiles[-1]]
        joined = map(torch.cat, zip(*tiles, strict=True))
        return [next(joined) if present else None for present in self._present]

    def _tile(self, inputs: Sequence[Tensor], start: int) -> list[Tensor]:
        """The inputs of the tile at `start`, padded with copies of its last set."""
        tile = []
        for tensor, per_set in zip(inputs, self._per_set, strict=True):
            tensor = tensor.detach()[start : start + self._size] if per_set else tensor.detach()
            if per_set and len(tensor) < self._size:
                tensor = torch.cat([tensor, *[tensor[-1:]] * (self._size - len(tensor))])
            tile.append(tensor.contiguous())
        return tile


def compile_graph(graph: Graph, examples: Sequence[Tensor]) -> Callable[..., Any]:
    compiled = torch.compile(_torch.to_fx(graph, examples), dynamic=False)
    compiled(*examples)  # It compiles at its first call, which is where it may fail.
    return compiled
