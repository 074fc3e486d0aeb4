"""Taking the work that no training step changes out of a step's graph.

If only a head is trained, the body gives the same features at every step on the same batch. So the
graph is cut in two. The part that the trained weights do not reach runs first, under vmap if
the backend cannot build it. Its results are kept for as long as its inputs stay as they are. The
rest is a record like any other.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.inner_graph import InnerGraph, Rows, behind_one_node
from hyperloss._engine.backends import apply
from hyperloss._engine.backends.program import Build, Program
from hyperloss._engine.call import Call
from hyperloss._engine.changes import Watched
from hyperloss._engine.outcomes import KernelFailed, Unsupported
from hyperloss._engine.trace.cache import Match
from hyperloss._engine.trace.graph import Graph, Node, Value, values_in
from hyperloss._engine.trace.simplify import pruned
from hyperloss._engine.trace.tape import Record
from hyperloss._engine.vmap.per_tile import as_leaf

aten = torch.ops.aten

_WORTHWHILE = 2**22  # Multiplications, for all sets. Fewer take less time than the bookkeeping.
_TILE_BYTES = 2**25


class _Cut(NamedTuple):
    fixed: Graph
    sources: list[int]  # The positions of its inputs among a match's.
    per_set: list[bool]  # For each of those.
    work: int
    set_bytes: int
    rest: Record  # Its last inputs are the outputs of `fixed`.
    unused: list[int]  # The match's inputs that the rest does without.


def hoisted(
    call: Call, match: Match, build: Build, accepts: Callable[[Node], bool], limit: int | None
) -> Match:
    """A match for the rest of a step, or `match` itself if cutting it would not pay."""
    update, record = call.update, match.record
    assert update is not None and update.memo is not None
    key = "cut", *update.trained
    if key not in record.programs:
        record.programs[key] = _cut(call, record, update.trained)
    cut: _Cut = record.programs[key]
    if cut.work * call.count < _WORTHWHILE and all(map(accepts, cut.fixed.nodes)):
        return match
    if limit is not None and update.exact and cut.set_bytes * call.count > limit:
        return match

    sources = [match.inputs[i] for i in cut.sources]
    known, watched, results = update.memo.kept or (None, [], [])
    if known != (cut.rest, update.exact) or not all(map(Watched.stands_for, watched, sources)):
        update.memo.kept = results = None
        budget = min(_TILE_BYTES, limit or _TILE_BYTES)
        sets = apply.Population(call.count, call.device, noise=None, noise_bytes=0, budget=budget)
        with torch.set_grad_enabled(update.exact):
            results = _run(cut, sources, sets, build)
        watched = [Watched(source, update.memo.is_exposed) for source in sources]
        update.memo.kept = (cut.rest, update.exact), watched, results
    inputs, nothing = list(match.inputs), torch.empty(call.count, 0, device=call.device)
    for i in cut.unused:
        inputs[i] = nothing
    return Match(cut.rest, inputs + results, match.result)


def _run(cut: _Cut, sources: list[Tensor], sets: apply.Population, build: Build) -> list[Tensor]:
    if not any(cut.per_set):
        return [result.contiguous() for result in cut.fixed(*sources)]
    if "fixed" not in cut.rest.programs:
        cut.rest.programs["fixed"] = None
        if all(cut.rest.hoisted):
            with suppress(Unsupported):
                examples = apply.first_set(cut.per_set, sets, sources)
                cut.rest.programs["fixed"] = Program(cut.fixed, cut.per_set, examples, build)
    if (program := cut.rest.programs["fixed"]) is not None:
        with suppress(KernelFailed):  # A check on the values has failed. torch will say which.
            return list(apply.apply(program, sets, sources))
    return _under_vmap_as_one_node(cut, sources, sets)


def _under_vmap_as_one_node(
    cut: _Cut, sources: list[Tensor], sets: apply.Population
) -> list[Tensor]:
    """One node keeps a set that is left out of the loss out of the shared body's gradient."""
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in sources)):
        return _under_vmap(cut, sources, sets.size, sets.budget)
    leaves, flags = [*map(as_leaf, sources)], cut.rest.hoisted
    results = _under_vmap(cut, leaves, sets.size, sets.budget)

    def again(inputs: Sequence[Tensor], indices: Rows) -> list[Tensor]:
        rows = torch.tensor(indices or range(sets.size), device=sets.device)
        given = [t[rows] if flag else t for t, flag in zip(inputs, cut.per_set, strict=True)]
        found = zip(_under_vmap(cut, given, len(rows), sets.budget), results, flags, strict=True)
        return [torch.zeros_like(b).index_copy(0, rows, a) if flag else a for a, b, flag in found]

    return list(behind_one_node(InnerGraph(results, leaves, flags, cut.per_set, again), sources))


def _under_vmap(cut: _Cut, sources: list[Tensor], count: int, budget: int) -> list[Tensor]:
    """Run the fixed part under ordinary autograd, whose operators sum a shared gradient."""
    size, flags = max(budget // max(cut.set_bytes, 1), 1), cut.rest.hoisted
    axes: Any = [tuple(0 if flag else None for flag in each) for each in (cut.per_set, flags)]
    batched = torch.func.vmap(lambda *tensors: tuple(cut.fixed(*tensors)), *axes)
    pairs = zip(sources, cut.per_set, strict=True)
    columns = [t.split(size) if flag else [t] * -(-count // size) for t, flag in pairs]
    tiles = [batched(*tile) for tile in zip(*columns, strict=True)]
    return [
        torch.cat(parts) if flag and len(parts) > 1 else parts[0].contiguous()
        for parts, flag in zip(zip(*tiles, strict=True), flags, strict=True)
    ]


def _cut(call: Call, record: Record, trained: Collection[str]) -> _Cut:
    graph, draws = record.graph, len(record.requests)
    stacked = dict(zip(call.stacked, graph.inputs[draws:], strict=False))
    changing = [*graph.inputs[:draws], *map(stacked.__getitem__, trained), *record.changing]
    memory = _memory(graph)
    varies = _varying(graph, memory, {memory(value) for value in changing})
    fixed = [node for node, flag in zip(graph.nodes, varies, strict=True) if not flag]
    made_by = {value: node for node in fixed for value in values_in(node.result)}

    rest = [node for node, flag in zip(graph.nodes, varies, strict=True) if flag]
    pending = [*(value for node in rest for value in node.operands()), *graph.outputs]
    handed: dict[Value, None] = {}
    views: set[int] = set()  # The rest takes these itself, which spares it a copy.
    while pending:
        value = pending.pop()
        if value is not None and (node := made_by.get(value)) is not None:
            if node.op.is_view:
                views.add(id(node))
                pending += node.operands()
            else:
                handed[value] = None
    rest = [_on_a_copy(node) for node in fixed if id(node) in views] + rest

    before = pruned(Graph(graph.inputs, graph.constants, fixed, list(handed)))
    per_set = {memory(value) for value in stacked.values()}
    for node in before.nodes:
        if not per_set.isdisjoint(map(memory, node.operands())):
            per_set.update(map(memory, values_in(node.result)))
    inputs = graph.inputs[draws:]
    sources, used = _positions(inputs, before.nodes, ()), _positions(inputs, rest, graph.outputs)
    after = Graph([*graph.inputs, *handed], graph.constants, rest, graph.outputs)
    return _Cut(
        replace(before, inputs=[inputs[i] for i in sources]),
        sources,
        [memory(inputs[i]) in per_set for i in sources],
        before.multiplications(),
        sum(value.nbytes for value in before.allocated() if memory(value) in per_set),
        replace(record, graph=after, programs={}, hoisted=[memory(v) in per_set for v in handed]),
        [i for i, value in enumerate(inputs) if i not in used and value not in changing],
    )


def _memory(graph: Graph) -> Callable[[Value], Value]:
    """A function from each value to the first one in `graph` that has the same memory."""
    first: dict[Value, Value] = {}
    for node in graph.nodes:
        for base in node.args[:1] if node.op.is_view else _written(node)[:1]:
            first |= dict.fromkeys(values_in(node.result), first.get(base, base))
    return lambda value: first.get(value, value)


def _written(node: Node) -> list[Value]:
    return list(values_in(_torch.written_arguments(node.op, node.args, node.kwargs)))


def _varying(graph: Graph, memory: Callable[[Value], Value], varying: set[Value]) -> list[bool]:
    """For each operator, whether it must run at every step."""
    while True:
        flags, known, read = [], len(varying), set[Value]()
        for node in graph.nodes:
            operands, written = set(map(memory, node.operands())), map(memory, _written(node))
            # A write cannot move ahead of an operator that has read the earlier values.
            is_late = not read.isdisjoint(written)
            touched = operands.union(map(memory, values_in(node.result)))
            flags.append(is_late or node.result is None or not varying.isdisjoint(touched))
            if flags[-1]:
                read |= operands
                varying.update(map(memory, [*values_in(node.result), *_written(node)]))
        if len(varying) == known:
            return flags


def _on_a_copy(view: Node) -> Node:
    """The fixed part's results are contiguous, so a recorded `view` may need to be a `reshape`."""
    return view._replace(op=aten.reshape.default) if view.op in _torch.VIEWS else view


def _positions(inputs: list[Value], nodes: list[Node], outputs: Sequence[Any]) -> list[int]:
    used = {*(value for node in nodes for value in node.operands()), *outputs}
    return [i for i, value in enumerate(inputs) if value in used]
