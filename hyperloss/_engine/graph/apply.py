"""Running a program on K sets, as one node of autograd's graph.

The node keeps only its inputs. Its backward is the program's derivative, which is applied in the
same way, so there are derivatives of any order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import Overwritable
from hyperloss._engine.autograd_nodes import is_own, mark_own
from hyperloss._engine.backward.attach import by_autograd, scale_rows
from hyperloss._engine.backward.left_out import active_sets, without_left_out
from hyperloss._engine.devices import policy
from hyperloss._engine.graph.program import Program
from hyperloss._engine.graph.watch import Constant, checksum_of, unchanged
from hyperloss._engine.outcomes import Replan

_LARGEST_COPY = 2**26  # Bytes. Beside work on more than this, a wait for the device is short.


@dataclass(slots=True)
class Sets:
    """The sets that a program runs on."""

    count: int
    device: torch.device
    noise: Callable[[range], list[Tensor]] | None  # The first inputs: the draws for some sets.
    noise_bytes: int  # For each set.
    budget: int  # For the draws and the unsummed outputs of the sets that run together.
    active: Tensor | None = None  # In a backward pass, flags for the sets that have a gradient.


def run(
    program: Program, sets: Sets, inputs: Sequence[Tensor], overwritable: Overwritable | None = None
) -> list[Any]:
    """The program's outputs, outside autograd."""
    if sets.noise is None and not program.summed and sets.active is None:
        return _checked(program.kernel(inputs, sets.count, overwritable))
    threads = torch.get_num_threads()
    size = max(sets.budget // max(sets.noise_bytes + sum(program.summed.values()), 1), 1)
    size -= size % threads if size > threads else 0
    draws = len(program.per_set) - len(inputs)
    per_set = program.per_set[draws:]
    in_place = None
    if overwritable and size >= sets.count:  # A later tile might fail, after the inputs are lost.
        in_place = overwritable._replace(
            inputs={i: draws + j for i, j in overwritable.inputs.items()}
        )
    results: list[Any] = [None] * len(program.outputs)
    for start in range(0, sets.count, size):
        tile = range(start, min(start + size, sets.count))
        rows = slice(tile.start, tile.stop)
        given = [t[rows] if flag else t for t, flag in zip(inputs, per_set, strict=True)]
        found = _checked(
            program.kernel((sets.noise(tile) if sets.noise else []) + given, len(tile), in_place)
        )
        for i, part in enumerate(found):
            part = without_left_out(part, None if sets.active is None else sets.active[rows])
            if i in program.summed:
                results[i] = results[i].add_(part.sum(0)) if start else part.sum(0)
            elif part is None or len(tile) == sets.count:
                results[i] = part
            else:
                results[i] = results[i] if start else part.new_empty(sets.count, *part.shape[1:])
                results[i][rows] = part
    return results


def _checked(outputs: list[Any] | None) -> list[Any]:
    if outputs is None:  # The general path will raise torch's error, or take the other branch.
        raise Replan
    return outputs


def first_set(per_set: Sequence[bool], sets: Sets, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Inputs on which to trace a program. They have the strides that the recording had."""
    with _torch.plain_torch():
        tensors = [*(sets.noise(range(1)) if sets.noise else ()), *inputs]
        pairs = zip(tensors, per_set, strict=True)
        return [t.detach()[0].clone() if flag else _alias(t) for t, flag in pairs]


def _alias(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()


class Node(NamedTuple):
    """What autograd needs to know of one use of a program."""

    program: Callable[[Sequence[Tensor]], Program]  # Builds it from the inputs, if not done yet.
    sets: Sets
    differentiable: Sequence[bool] | None  # For each output. None is all that can be.
    # For a loss, a program that also gives its gradient in each input that requires one.
    with_gradients: Program | None = None
    private: int = 0  # How many of the last inputs the user cannot change before backward.
    needs_values: bool = True  # If not, the outputs are only there to run backward from.


def apply(node: Node, inputs: Sequence[Tensor]) -> Sequence[Any]:
    """The program's outputs, as a differentiable function of `inputs`."""
    private = [False] * (len(inputs) - node.private) + [True] * node.private
    if not policy.reads_values_cheaply(node.sets.device):
        # Comparing checksums in backward would wait for the device, so copies take their place.
        inputs = list(inputs)
        for i, tensor in enumerate(inputs):
            if not private[i] and _is_watched(node, tensor) and tensor.nbytes <= _LARGEST_COPY:
                inputs[i], private[i] = tensor.clone(), True
    return _torch.apply_untransformed(_Apply)((node, private), *inputs)


def _is_watched(node: Node, tensor: Tensor) -> bool:
    """Whether backward needs an input that the user might change unnoticed by autograd."""
    return not (tensor.requires_grad and (node.with_gradients or is_own(tensor.grad_fn)))


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        node, private = given
        program = node.with_gradients or node.program(inputs)
        outputs = run(program, node.sets, inputs) if node.needs_values else _blanks(program, node)
        count = len(outputs if node.differentiable is None else node.differentiable)
        mark_own(ctx)
        ctx.node, needs = node, ctx.needs_input_grad[1:]
        # The inputs that require no gradient are kept apart, since backward may not need them.
        ctx.constants = [
            Constant(tensor, private[i]) for i, tensor in enumerate(inputs) if not needs[i]
        ]
        variables = list(compress(inputs, needs))
        ctx.save_for_backward(*variables, *outputs[count:])
        # Plain autograd might not have saved the others either, as with a first layer's weight.
        ctx.checksums = [
            checksum_of(t) if not private[i] and _is_watched(node, t) else None
            for i, t in compress(enumerate(inputs), needs)
        ]
        ctx.set_materialize_grads(False)
        if node.differentiable is not None and not all(node.differentiable):
            pairs = zip(outputs, node.differentiable, strict=False)
            ctx.mark_non_differentiable(*(output for output, flag in pairs if not flag))
        return tuple(outputs[:count])

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        node, saved, needs = ctx.node, ctx.saved_tensors, ctx.needs_input_grad[1:]
        given = tuple([i for i, gradient in enumerate(grad_outputs) if gradient is not None])
        gradients = [grad_outputs[i] for i in given]
        if not given:
            return (None,) * (1 + len(needs))
        if node.with_gradients is not None and given == (0,) and not torch.is_grad_enabled():
            per_set = list(compress(node.with_gradients.per_set[-len(needs) :], needs))
            found = iter(_scaled(saved[len(per_set) :], per_set, gradients[0]))
            return None, *[next(found) if wants else None for wants in needs]
        variables, constants = map(unchanged, saved, ctx.checksums), iter(ctx.constants)
        inputs = [next(variables) if wants else next(constants).value() for wants in needs]
        program, sets = node.program(inputs), node.sets
        if program.summed.keys().isdisjoint(given):
            sets = replace(sets, active=active_sets(gradients, sets.active))
        if _torch.transformed() or not all(map(_torch.is_strided, gradients)):
            again = partial(_set_by_set, program, sets, given)
            pairs = zip(
                by_autograd(again, inputs, needs, gradients),
                program.per_set[-len(needs) :],
                strict=True,
            )
            return None, *[without_left_out(g, sets.active) if flag else g for g, flag in pairs]
        derived = derivative(program, sets, inputs, needs, given, fallback=True)
        if torch.is_grad_enabled():
            found = iter(apply(Node(lambda _: derived, sets, None), [*inputs, *gradients]))
        else:
            found = iter(run(derived, sets, [*inputs, *gradients]))
        return None, *[next(found) if wants else None for wants in needs]


def _blanks(program: Program, node: Node) -> list[Any]:
    return [
        value
        and torch.empty((), dtype=value.dtype, device=value.device).expand(
            node.sets.count, *value.shape
        )
        for value in program.outputs
    ]


def derivative(
    program: Program,
    sets: Sets,
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    given: tuple[int, ...],
    fallback: bool,
) -> Program:
    first = len(program.per_set) - len(inputs)
    wanted = tuple([first + i for i, wants in enumerate(needs) if wants])
    return program.derivative(
        wanted, given, partial(first_set, program.per_set, sets, inputs), fallback
    )


def _scaled(gradients: Sequence[Any], per_set: Sequence[bool], grad_output: Tensor) -> list[Any]:
    """The backward of K losses, given each one's gradient in a row of its own."""
    scaled = scale_rows(gradients, grad_output)
    return [g if flag or g is None else g.sum(0) for g, flag in zip(scaled, per_set, strict=True)]


def _set_by_set(
    program: Program, sets: Sets, given: Sequence[int], inputs: list[Tensor]
) -> list[Tensor]:
    """The `given` outputs by ordinary operations, which a batch of gradients can pass through."""
    tensors = [*(sets.noise(range(sets.count)) if sets.noise else ()), *inputs]
    pairs = zip(tensors, program.per_set, strict=True)
    columns = [
        [row.clone() for row in t.unbind()] if flag else [t] * sets.count for t, flag in pairs
    ]
    with _torch.plain_torch():
        rows: Any = [program.fn(*one_set) for one_set in zip(*columns, strict=True)]
    stacked = {i: torch.stack([row[i] for row in rows]) for i in given}
    return [output.sum(0) if i in program.summed else output for i, output in stacked.items()]
