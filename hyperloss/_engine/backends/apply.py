"""Running a program on K sets, as one node of autograd's graph.

The node keeps its inputs. Its backward is the program's derivative, which is applied in the same
way, so there are derivatives of any order. An ordinary backward may use what the forward has saved.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import Overwritable
from hyperloss._engine.autograd.left_out import active_sets, without_left_out
from hyperloss._engine.autograd.node import attach, by_autograd
from hyperloss._engine.backends.program import Program
from hyperloss._engine.backends.saving import Halves
from hyperloss._engine.changes import Watched, check_unchanged, protect
from hyperloss._engine.devices import policy
from hyperloss._engine.outcomes import Unsupported


class Population(NamedTuple):
    """The sets that a program runs on."""

    size: int  # K.
    device: torch.device
    noise: Callable[[range], list[Tensor]] | None  # The first inputs: the draws for some sets.
    noise_bytes: int  # For each set.
    budget: int  # For the draws and the unsummed outputs of the sets that run together.
    active: Tensor | None = None  # In a backward pass, flags for the sets that have a gradient.

    def with_noise(self, tile: range, inputs: Sequence[Tensor]) -> list[Tensor]:
        """All of a program's inputs: the draws for the sets in `tile`, and then `inputs`."""
        return [*(self.noise(tile) if self.noise else ()), *inputs]


def run(
    program: Program,
    sets: Population,
    inputs: Sequence[Tensor],
    overwritable: Overwritable | None = None,
) -> list[Any]:
    """The program's outputs, outside autograd."""
    if sets.noise is None and not program.summed and sets.active is None:
        return program.kernel(inputs, sets.size, overwritable)
    inputs = [tensor if overwritable else tensor.detach() for tensor in inputs]
    threads = torch.get_num_threads()
    size = max(sets.budget // max(sets.noise_bytes + sum(program.summed.values()), 1), 1)
    size -= size % threads if size > threads else 0
    draws = len(program.per_set) - len(inputs)
    per_set = program.per_set[draws:]
    in_place = None
    if overwritable and size >= sets.size:  # A later tile might fail, after the inputs are lost.
        pairs = tuple([(i, draws + j) for i, j in overwritable.pairs])
        in_place = overwritable._replace(pairs=pairs)
    results: list[Any] = [None] * len(program.outputs)
    for start in range(0, sets.size, size):
        tile = range(start, min(start + size, sets.size))
        rows = slice(tile.start, tile.stop)
        given = [t[rows] if flag else t for t, flag in zip(inputs, per_set, strict=True)]
        for i, part in enumerate(program.kernel(sets.with_noise(tile, given), len(tile), in_place)):
            part = without_left_out(part, None if sets.active is None else sets.active[rows])
            if i in program.summed:
                results[i] = results[i].add_(part.sum(0)) if start else part.sum(0)
            elif part is None or len(tile) == sets.size:
                results[i] = part
            else:
                results[i] = results[i] if start else part.new_empty(sets.size, *part.shape[1:])
                results[i][rows] = part
    return results


def first_set(per_set: Sequence[bool], sets: Population, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The first set's inputs, to trace a program on. They have the strides of the recording."""
    with _torch.plain_torch():
        pairs = zip(sets.with_noise(range(1), inputs), per_set, strict=True)
        return [t.detach()[0].clone() if flag else _alias(t) for t, flag in pairs]


def _alias(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()


class Differentiable:
    """Runs a program as one autograd node, for inputs of which the same ones require a gradient.

    Args:
        program: Gives the program for some sets and inputs, and builds it if need be.
        needs: For each input, whether it requires a gradient.
        flags: For each output, whether it is differentiable. By default all are.
        with_gradients: For a loss, a program that also gives its gradient in each input that
            requires one. It runs in the other's place.
        halves: Programs that save the activations and use them, which likewise run in its place.
        private: The positions of the inputs that the user cannot change before backward.
    """

    def __init__(
        self,
        program: Callable[[Population, Sequence[Tensor]], Program],
        needs: Sequence[bool],
        flags: Sequence[bool] = (),
        with_gradients: Program | None = None,
        halves: Halves | None = None,
        private: Container[int] = (),
    ) -> None:
        self._program, self._needs, self._flags = program, needs, flags
        self.with_gradients, self.halves = with_gradients, halves
        self._first = halves.forward if halves else with_gradients
        # Plain autograd might not have saved an input, so the user may change it before backward.
        is_safe = halves.forward.per_set[-len(needs) :] if halves else [self._first] * len(needs)
        exposed = [i for i, wants in enumerate(needs) if not (wants and is_safe[i])]
        self._exposed = [i for i in exposed if i not in private]

    def __call__(
        self, sets: Population, inputs: Sequence[Tensor], needs_values: bool = True
    ) -> Sequence[Any]:
        """Without `needs_values`, the outputs are only there to run backward from."""
        inputs = list(inputs)
        watched = protect(inputs, self._exposed, policy.reads_values_cheaply(sets.device))
        first = self._first or self._program(sets, inputs)
        outputs = run(first, sets, inputs) if needs_values else _blanks(first, sets)
        count, variables = len(self._flags or outputs), [*compress(inputs, self._needs)]
        # The others are kept apart, since the first derivative of a loss does not need them.
        constants = [*compress(inputs, map(not_, self._needs))]
        backward = partial(self._backward, sets, constants, watched)
        saved, known = variables, outputs[count:]
        if self.halves is not None:
            saved, known = variables + known, []
        return attach(outputs[:count], variables, backward, saved, known, self._flags, is_pure=True)

    @_torch.entry_point
    def _backward(
        self,
        sets: Population,
        constants: Sequence[Tensor],
        watched: Iterable[Watched],
        _: Any,
        saved: Sequence[Tensor],
        grad_outputs: Sequence[Any],
    ) -> Sequence[Tensor | None]:
        given = tuple([i for i, gradient in enumerate(grad_outputs) if gradient is not None])
        gradients, needs = [grad_outputs[i] for i in given], self._needs
        check_unchanged(watched)
        sources = iter(constants), iter(saved)
        inputs = [next(sources[wants]) for wants in needs]
        program = self._program(sets, inputs)
        if program.summed.keys().isdisjoint(given):
            sets = sets._replace(active=active_sets(gradients, sets.active))
        if not _torch.transformed() and all(map(_torch.is_strided, gradients)):
            if self.halves is not None and not torch.is_grad_enabled():
                return run(self.halves.backward, sets, [*inputs, *sources[1], *gradients])
            with suppress(Unsupported):  # Autograd's formulas for it cannot be traced.
                derived = derivative(program, sets, inputs, needs, given, required=True)
                return apply(derived, sets, [*inputs, *gradients])
        found = by_autograd(partial(_set_by_set, program, sets, given), inputs, needs, gradients)
        pairs = compress(zip(found, program.per_set[-len(needs) :], strict=True), needs)
        return [without_left_out(g, sets.active) if flag else g for g, flag in pairs]


def apply(program: Program, sets: Population, inputs: Sequence[Tensor]) -> Sequence[Any]:
    """The program's outputs, with a graph if autograd is following any of `inputs`."""
    if torch.is_grad_enabled() and any(needs := [tensor.requires_grad for tensor in inputs]):
        return Differentiable(lambda *_: program, needs)(sets, inputs)
    return run(program, sets, inputs)


def _blanks(program: Program, sets: Population) -> list[Any]:
    return [
        v and torch.empty((), dtype=v.dtype, device=v.device).expand(sets.size, *v.shape)
        for v in program.outputs
    ]


def derivative(
    program: Program,
    sets: Population,
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    given: tuple[int, ...],
    required: bool,
) -> Program:
    first = len(program.per_set) - len(inputs)
    wanted = tuple([first + i for i, wants in enumerate(needs) if wants])
    examples = partial(first_set, program.per_set, sets, inputs)
    return program.derivative(wanted, given, examples, required)


def _set_by_set(
    program: Program, sets: Population, given: Sequence[int], inputs: list[Tensor]
) -> list[Tensor]:
    """The `given` outputs by ordinary operations, which a batch of gradients can pass through."""
    pairs = zip(sets.with_noise(range(sets.size), inputs), program.per_set, strict=True)
    columns = [
        [row.clone() for row in t.unbind()] if flag else [t] * sets.size for t, flag in pairs
    ]
    with _torch.plain_torch():
        rows: Any = [program.fn(*one_set) for one_set in zip(*columns, strict=True)]
    stacked = {i: torch.stack([row[i] for row in rows]) for i in given}
    return [output.sum(0) if i in program.summed else output for i, output in stacked.items()]
