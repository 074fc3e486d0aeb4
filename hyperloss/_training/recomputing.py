"""Steps that keep no graph. Each is one autograd node, whose backward takes the step again.

The node's inputs are the state and whatever else the step turned out to use: hyper-parameters,
shared parameters, batches, and tensors that the loss closes over. The state itself is saved with
the node, or is recomputed from a snapshot. With several ranks, the node is also where the gradients
in shared tensors are added up.
"""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import InPlace
from hyperloss._core.operations import tensors_in
from hyperloss._distributed.digest import digest
from hyperloss._distributed.ranks import Ranks
from hyperloss._engine import (
    Arguments,
    Boundary,
    Pool,
    Setting,
    as_leaf,
    attach,
    frozen,
    memory,
    mismatch_error,
    outputs,
    partial_derivatives,
    without_extra,
)
from hyperloss._training import hyperparameters
from hyperloss._training.advancing import advance
from hyperloss._training.snapshots import Snapshots
from hyperloss._training.state import State
from hyperloss._training.step import Step, Taken

_SAMPLES = 16  # So many entries of each weight are compared, to check that a step has repeated.


class _StepRecord(NamedTuple):
    """What is needed to take a step again, and to tell that it came out the same."""

    step: Step
    setting: Setting
    witness: Tensor  # The losses, and perhaps a checksum of the new weights.
    tracked: frozenset[Any]  # The keys of the tensors that required a gradient after it.
    is_fused: bool  # If so, it rounds in the same way without a graph.


class _WithGraph(NamedTuple):
    """A step with its graph."""

    result: outputs.Tile
    after: State
    changed: list[Any]  # The keys of the state's new tensors.
    outputs: list[Tensor]  # The tensors of the result, and then those.
    boundary: Boundary
    is_fused: bool

    def shared(self, before: State) -> list[Tensor]:
        """The tensors beside the state that the outputs are differentiable in."""
        own = set(map(id, before.flat().values()))
        return [end for end in self.boundary.ends(self.outputs) if id(end) not in own]


class Recomputer:
    """Takes consecutive steps. Each must start from the state that the one before gave.

    Args:
        snapshots: Where to hold some of the states. With None, each node holds its own.
    """

    def __init__(self, snapshots: Snapshots[State] | None, ranks: Ranks) -> None:
        self.snapshots, self.ranks = snapshots, ranks
        self.pooled = Pool().in_use if snapshots else nullcontext
        self.records: list[_StepRecord] = []  # Only with snapshots.
        self._confirmed: set[int] = set()  # The steps that have come out the same in this backward.

    def advance(self, state: State, step: Step) -> Taken:
        step, start = self._pinned(step), state.map(as_leaf)
        for _ in range(2):
            with self.pooled():
                taken = self.take(start, step)
            losses, is_fused = taken.outputs[0].detach(), taken.is_fused
            tracked = frozenset([key for key, t in taken.after.flat().items() if t.requires_grad])
            witness = self._witness(losses, taken.after, is_fused)
            flags = [output.requires_grad for output in taken.outputs]
            values: Sequence[Tensor] = [output.detach() for output in taken.outputs]
            result, changed, boundary = taken.result, taken.changed, taken.boundary
            result = result._replace(leaves=outputs.detached(result.leaves))
            slots = {key: t for key, t in state.slots.items() if key in taken.after.slots}
            after = state._replace(slots=slots, steps=taken.after.steps)
            # Leaves that the loss makes for itself die with the graph.
            found = [weakref.ref(tensor) for tensor in taken.shared(start)]
            del taken
            # Any other tensor that outlives it may be from another thread. A second try can tell.
            if all(tensor.is_leaf for tensor in boundary.survivors()):
                break
        record = _StepRecord(step, Setting(losses.device), witness, tracked, is_fused)
        places = [i for i, tensor in enumerate(found) if tensor() is not None]
        shared: list[Any] = [found[i]() for i in places]
        # Which weights a step changes may differ between the ranks.
        alike = [*flags[: len(flags) - len(changed)], any(flags)]
        self.ranks.agree("a training step", partial(_describe, shared, alike))

        if self.snapshots is not None:
            self.snapshots.offer(len(self.records), start)
            self.records.append(record)
        if any(flags):
            inputs = state.flat()
            layout = state._replace(weights={}, slots={}, buffers={}, starts={}), list(inputs)
            node = _StepNode(self, len(self.records) - 1, record, *layout, shared, places)
            every = [*inputs.values(), *shared]
            values = attach(
                values,
                every,
                partial(_backward_on_all_ranks, node),
                saved=every if self.snapshots is None else shared,
                differentiable=flags,
                is_pure=True,
                always=self.ranks.size > 1,  # Other ranks may have gradients to add.
            )
        new = dict(zip(changed, values[len(values) - len(changed) :], strict=True))
        return Taken(outputs.with_tensors(result, values, result.size), after.replaced(new))

    def _pinned(self, step: Step) -> Step:
        """The step with its code and options pinned, as the user may change them for the next."""
        evaluator = step.setup.evaluator
        values = hyperparameters.mapped(hyperparameters.values_of(step.optimizer), _copy_if_small)
        return step._replace(
            following=None,
            loss_fn=frozen(step.loss_fn),
            transform=step.transform and frozen(step.transform),
            optimizer=hyperparameters.with_values(step.optimizer, values),
            clip_norm=_copy_if_small(step.clip_norm),
            blueprint=evaluator.latest.of(evaluator.module),
        )

    def take(self, state: State, step: Step, needs_values: bool = True) -> _WithGraph:
        boundary, before = Boundary(), state.flat()
        boundary.note(before.values())
        boundary.note(tensors_in([step.clip_norm, hyperparameters.tensors_of(step.optimizer)]))
        boundary.note(tensors_in(Arguments(step.batch, step.keywords, step.total).leaves))
        # On a GPU, the gradients' own graph would otherwise be made on another thread.
        with _torch.saving_unseen(), torch.autograd.set_multithreading_enabled(False):
            taken = advance(state, step._replace(boundary=boundary, needs_values=needs_values))
        result, after, is_fused = taken.result, taken.state, taken.is_fused
        if self.snapshots is not None and not is_fused:  # Only a fused step uses the pool.
            memory.release_holes(without_extra(result).device)
        tile = outputs.as_tile(result, len(next(iter(state.weights.values()))))
        new = {key: t for key, t in after.flat().items() if t is not before.get(key)}
        return _WithGraph(
            tile, after, list(new), [*tensors_in(tile.leaves), *new.values()], boundary, is_fused
        )

    def take_again(
        self, state: State, record: _StepRecord, needs_values: bool = True
    ) -> _WithGraph:
        with record.setting.restored():
            taken = self.take(state, record.step, needs_values)
        if needs_values:
            confirm(self._witness(taken.outputs[0], taken.after, record.is_fused), record.witness)
        return taken

    def before(self, index: int) -> tuple[State, bool]:
        """The state before a step, and whether that step is known to come out the same."""
        assert self.snapshots is not None
        state = self.snapshots.before(index, self._repeat)
        is_confirmed = index in self._confirmed
        self._confirmed.discard(index)
        return state, is_confirmed

    def _witness(self, losses: Tensor, after: State, is_fused: bool) -> Tensor:
        if is_fused and self.snapshots is not None:  # The next step's losses vouch for the update.
            return losses.detach().clone()
        rows = [weight.detach().reshape(len(weight), -1) for weight in after.weights.values()]
        samples = torch.cat([row[:, :: row.shape[1] // _SAMPLES + 1] for row in rows], 1)
        return torch.stack([losses.detach(), samples.abs().sum(1)])

    def _repeat(self, state: State, steps: range) -> State:
        """The state after some steps, taken again for their values."""
        own: set[Any] = set()
        for i in steps:
            if not (record := self.records[i]).is_fused:
                state = state if i == steps.start else _as_leaves(state, self.records[i - 1])
                state, own = self.take_again(state, record).after, set()
                continue
            before = state.weights | state.slots
            with record.setting.restored(), torch.no_grad():
                result, state, *_ = advance(state, record.step, in_place := InPlace(own))
            in_place.close()
            confirm(self._witness(without_extra(result), state, True), record.witness)
            own |= {k for k, t in (state.weights | state.slots).items() if t is not before.get(k)}
        self._confirmed.update(steps)
        return _as_leaves(state, record)


class _StepNode(NamedTuple):
    recomputer: Recomputer
    position: int  # Among the recomputer's records.
    record: _StepRecord
    empty: State
    keys: list[Any]  # Of the state's tensors, which are the first inputs.
    shared: list[Tensor]  # The other inputs.
    places: list[int]  # Where those were in `_WithGraph.shared`.


@_torch.entry_point
def _backward_on_all_ranks(node: _StepNode, _: Any, *tensors: Sequence[Any]) -> list[Any]:
    with node.recomputer.ranks.together(), node.recomputer.pooled():
        return _backward(node, *tensors)


def _backward(node: _StepNode, saved: Sequence[Tensor], grad_outputs: Sequence[Any]) -> list[Any]:
    recomputer, create_graph = node.recomputer, torch.is_grad_enabled()
    if create_graph and (recomputer.snapshots is not None or recomputer.ranks.size > 1):
        raise RuntimeError(
            "With `snapshots` or several ranks, the gradient through training cannot be "
            "differentiated again. Go without `create_graph`, or use `checkpoint=True` on one rank."
        )
    with _torch.below_transforms():
        if recomputer.snapshots is None:
            state = node.empty.replaced(dict(zip(node.keys, saved, strict=False)))
            state = state.map((lambda t: t.view_as(t)) if create_graph else as_leaf)
            is_confirmed = False
        else:
            state, is_confirmed = recomputer.before(node.position)
        for _ in range(2):  # See `Recomputer.advance`.
            taken = recomputer.take_again(state, node.record, needs_values=not is_confirmed)
            if (shared := _counterparts(node, taken.shared(state))) is not None:
                break
        else:
            raise mismatch_error()
    flat = state.flat()
    inputs = [*(flat[key] for key in node.keys), *shared]
    gradients = partial_derivatives(taken.outputs, inputs, grad_outputs, create_graph)
    first = len(node.keys)
    step = "the backward of a training step"
    return gradients[:first] + recomputer.ranks.add_present(step, gradients[first:], shared)


def _counterparts(node: _StepNode, found: list[Tensor]) -> list[Tensor] | None:
    """What the step has used this time for each shared input, which may be an equal tensor."""
    if set(map(id, node.shared)) <= set(map(id, found)):
        return node.shared
    matched = [found[i] for i in node.places if i < len(found)]
    is_equal = len(matched) == len(node.shared) and all(map(torch.equal, matched, node.shared))
    return matched if is_equal else None


def _copy_if_small(value: Any) -> Any:
    """The user may change a hyper-parameter in place. Small ones are cheap to copy."""
    is_small = isinstance(value, Tensor) and value.ndim < 2 and not value.requires_grad
    return value.clone() if is_small else value


def _as_leaves(state: State, made_by: _StepRecord) -> State:
    flat = state.flat().items()
    return state.replaced(
        {key: t.detach().requires_grad_(key in made_by.tracked) for key, t in flat}
    )


def confirm(found: Tensor, expected: Tensor) -> None:
    """Raise unless a repeat matches, up to the last digits in which atomic kernels vary."""
    tolerance = torch.finfo(expected.dtype).eps ** 0.6
    if expected.is_meta or found.equal(expected):
        return
    if not torch.allclose(found, expected, tolerance, tolerance**2, equal_nan=True):
        raise mismatch_error()


def _describe(shared: list[Tensor], flags: list[bool]) -> Any:
    tensors = {f"shared tensor {i} that wants a gradient": t for i, t in enumerate(shared)}
    return digest(tensors | {"what is differentiable": flags})
