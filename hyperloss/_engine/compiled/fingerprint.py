"""Telling whether a job would run the same operations as one that was recorded.

The code may read any Python state, such as a temperature that is annealed. Rather than guess at
that state, each call runs one set as usual, and the operations that it makes are the key.
"""

from collections.abc import Hashable
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.sets import unflattened
from hyperloss._engine import structure
from hyperloss._engine.backward import per_tile
from hyperloss._engine.call import Job
from hyperloss._engine.executors.tile_plan import Plan
from hyperloss._engine.sandbox.draws import Request
from hyperloss._engine.sandbox.guard import tensors_in
from hyperloss._engine.trace import Trace

_CONSTANTS = (*structure.ATOMS, Number, Enum, torch.layout, torch.memory_format, type(...), type)


class NotCompilable(Exception):
    """The message says why."""


class Fingerprint(NamedTuple):
    key: Hashable
    shared: list[Tensor]  # Every tensor that the code may read, other than the stacked ones.
    requests: list[Request]  # Its random draws.
    foreign: int  # How many of `shared`, at its end, the code found by itself.


def take(job: Job, plan: Plan) -> Fingerprint:
    if _torch.transformed():
        raise NotCompilable("it runs under a torch.func transform")
    if job.blueprint.scripts or job.compact:
        raise NotCompilable("it has TorchScript modules, or low-rank or sparse weights")
    first = per_tile.as_leaves({n: v[:1] for n, v in unflattened(job.stacked, job.layout).items()})
    trace = Trace(job.device)
    with _torch.saving_unseen():
        tile = job.run_tile(first, range(1), plan.private, batched=True, trial=True, trace=trace)
    requests = [request for request in trace.draws if request is not None]
    if len(requests) < len(trace.draws):
        raise NotCompilable("it draws from a distribution whose parameters are tensors")

    describer = _Describer(trace)
    calls = [describer.call(*call) for call in trace.calls]
    result = describer.value(structure.flatten(trace.result)[0]), tile.node
    # The engine itself may copy or view these before the code gets them.
    known: list[Any] = [t for label, t in job.inventory.tensors.items() if label not in first]
    known += [leaf for i, leaf in enumerate(job.arguments.leaves) if i not in job.arguments.per_set]
    known += job.blueprint.leaves
    shared = {id(t): t for t in known if isinstance(t, Tensor)}
    foreign = {id(t): t for t in describer.foreign if id(t) not in shared}
    tensors = [*shared.values(), *foreign.values()]
    if not all(map(_torch.is_ordinary, [*tensors, *first.values()])):
        raise NotCompilable("it reads a sparse tensor, or a subclass")
    # The output of a custom function may look foreign. Then `capture` finds that it goes unused.
    nodes = per_tile.graph(*tensors_in(tile.leaves), until=[t.grad_fn for t in tensors])
    if not job.pure or per_tile.has_custom_backward(nodes):
        raise NotCompilable("it has a backward of its own, which may read any Python state")
    positions = {id(t): i for i, t in enumerate(tensors)}
    found = tuple(positions[id(t)] for t in (*known, *describer.foreign) if isinstance(t, Tensor))
    kinds = tuple((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors)
    key = (tuple(calls), result, found, kinds, plan.private, job.randomness)
    return Fingerprint(key, tensors, requests, len(foreign))


class _Describer:
    """Turns calls into hashable values, with each tensor as the number of its first appearance."""

    def __init__(self, trace: Trace) -> None:
        self.numbers: dict[int, Hashable] = {
            id(_torch.physical(tensor)): label for label, tensor in trace.inputs
        }
        self.foreign: list[Tensor] = []

    def call(self, op: Any, args: Any, kwargs: Any, result: Any, *state: Any) -> Hashable:
        return op, self.value(args), self.value(kwargs), self.value(result, made=True), state

    def value(self, value: Any, made: bool = False) -> Any:
        if isinstance(value, Tensor):
            plain = _torch.physical(value)
            if id(plain) not in self.numbers:
                self.numbers[id(plain)] = len(self.numbers)
                self.foreign += [] if made else [plain]
            return self.numbers[id(plain)], plain.shape
        if isinstance(value, _CONSTANTS):
            return type(value), repr(value)  # 1 and 1.0 differ, and NaN equals itself.
        if isinstance(value, slice):
            return slice, self.value([value.start, value.stop, value.step])
        if isinstance(value, dict):
            return tuple((key, self.value(item, made)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return type(value), tuple(self.value(item, made) for item in value)
        if isinstance(value, nn.Module):  # One of the shell's, which a rule passes to itself.
            return type(value)
        raise NotCompilable(f"it passes or returns a {type(value).__name__}")
