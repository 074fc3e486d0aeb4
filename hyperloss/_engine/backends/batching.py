"""From one set's graph to one for a tile of sets."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.backends.straight_line import simplified
from hyperloss._engine.trace.graph import Graph, Node, Value
from hyperloss._engine.trace.simplify import decomposed, functional_graph

aten = torch.ops.aten
# vmap multiplies a bias by 1, in a kernel of its own.
_SIMPLER = {
    aten.addmm.default: lambda bias, left, right, **scales: (
        NotImplemented if scales else torch.mm(left, right) + bias
    )
}


def _filled(old: Tensor, new: Tensor, *_: Any) -> Tensor:
    return new.to(old).expand(old.shape).clone()


# Functionalization brings these in, and vmap would run them once for each set.
_WITHOUT_BATCHING_RULES: dict[Any, Callable[..., Tensor]] = {
    aten.copy.default: _filled,
    aten.fill.Tensor: _filled,
    aten.fill.Scalar: torch.full_like,
}


class UnderVmap:
    """A kernel that runs any graph under vmap, an operator at a time."""

    def __init__(self, graph: Graph, examples: Sequence[Tensor], per_set: Sequence[bool]) -> None:
        self._graph = decomposed(graph, examples, _WITHOUT_BATCHING_RULES)
        self._axes = tuple(0 if flag else None for flag in per_set)

    def __call__(self, inputs: Sequence[Tensor], *_: Any) -> list[Any]:
        def one_set(*tensors: Tensor) -> list[Tensor]:
            return [output for output in self._graph(*tensors) if output is not None]

        outputs = self._graph.outputs
        with torch.no_grad():
            found = iter(torch.func.vmap(one_set, self._axes)(*inputs) if any(outputs) else ())
            return [None if value is None else next(found).contiguous() for value in outputs]

    def describe(self, count: int) -> dict[str, str]:
        return {"runs": "vmap over the recorded graph"}


def batched(
    graph: Graph, examples: Sequence[Tensor], per_set: Sequence[bool], size: int
) -> tuple[Graph, list[Tensor]]:
    """The operators that vmap runs for `size` sets, and inputs for them.

    The new graph takes contiguous inputs. Its outputs are those of `graph` that are not None. Each
    is contiguous, and has memory of its own.
    """
    kernel = UnderVmap(decomposed(graph, examples, _SIMPLER), examples, per_set)

    def run(*inputs: Tensor) -> list[Tensor]:
        return [output for output in kernel(inputs) if output is not None]

    with _torch.plain_torch(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        tile = [
            (example.expand(size, *example.shape) if flag else example).detach().contiguous()
            for example, flag in zip(examples, per_set, strict=True)
        ]
        return _with_own_outputs(simplified(functional_graph(run, tile)), tile), tile


def _with_own_outputs(graph: Graph, examples: Sequence[Tensor]) -> Graph:
    taken = set(map(_torch.memory_key, [*examples, *graph.constants.values()]))
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for i, output in enumerate(graph(*examples)):
        if _torch.memory_key(output) in taken or not output.is_contiguous():
            copy, options = Value(output), {"memory_format": torch.contiguous_format}
            nodes.append(Node(aten.clone.default, (outputs[i],), options, copy, False))
            outputs[i] = copy
        taken.add(_torch.memory_key(output))
    return replace(graph, nodes=nodes, outputs=outputs)
