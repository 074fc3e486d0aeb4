"""A forward that saves its activations, and a backward that reads them instead of repeating it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.backends.program import Program
from hyperloss._engine.trace.graph import Graph, Value, values_in
from hyperloss._engine.trace.simplify import functional_graph, pruned
from hyperloss._engine.trace.tape import Record

_FEWEST_MULTIPLICATIONS = 2**20  # For all sets. Fewer are quicker than allocating more outputs.
_MULTIPLICATIONS_FOR_A_BYTE = 2  # Below this, saving an activation costs more than making it.
_MOST_BYTES = 2**26  # Of the activations of all sets.


class Halves(NamedTuple):
    forward: Program  # It gives the outputs, and then the activations.
    backward: Program  # It takes the inputs, the activations, and the gradient of one output.


def saving_pays(record: Record, count: int) -> bool:
    """Whether saving beats recomputing. Not for images, whose layout it would change twice."""
    least = max(_MULTIPLICATIONS_FOR_A_BYTE * record.bytes, _FEWEST_MULTIPLICATIONS / count)
    is_small = count * record.bytes <= _MOST_BYTES
    convolves = torch.ops.aten.convolution.default in record.operators
    return is_small and not convolves and record.multiplications >= least


def in_halves(program: Program, wanted: Sequence[int], output: int, examples: list[Any]) -> Halves:
    """`program`, with the derivative of one output in its `wanted` inputs."""
    fn, per_set, inputs, summed = program.backward(wanted, [output], examples)
    graph = functional_graph(fn, inputs)
    *own, gradient = graph.inputs
    varying = {value for value, flag in zip(own, program.per_set, strict=True) if flag}
    late, activations = {gradient}, set[Value]()
    for node in graph.nodes:
        operands, results = [*node.operands()], [*values_in(node.result)]
        if not late.isdisjoint(operands):
            late.update(results)
        elif not varying.isdisjoint(operands):
            varying.update(results)
            is_view = node.op.is_view or node.op in _torch.VIEWS
            activations.update(() if is_view else results)

    nodes = [n for n in graph.nodes if n.result and activations.isdisjoint(values_in(n.result))]
    rest = pruned(replace(graph, nodes=nodes))
    needed = [*(value for node in rest.nodes for value in node.operands()), *graph.outputs]
    saved: list[Any] = [value for value in dict.fromkeys(needed) if value in activations]
    early = [node for node in graph.nodes if node.result and late.isdisjoint(node.operands())]
    saving = pruned(Graph(own, graph.constants, early, saved))

    def forward(*tensors: Tensor) -> list[Any]:  # A backend computes once what both have.
        return [*program.fn(*tensors), *saving(*tensors)]

    rest = replace(rest, inputs=[*own, *saved, gradient])
    per_set[-1:-1], inputs[-1:-1] = [True] * len(saved), [value.zeros() for value in saved]
    return Halves(
        Program(forward, program.per_set, examples, program.build),
        Program(rest, per_set, inputs, program.build, summed),
    )
