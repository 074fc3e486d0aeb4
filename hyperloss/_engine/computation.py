"""What one set computes in a launch: a recorded call, a training step on it, or a loop of steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._engine.backends.program import Function, outputs_and_gradients
from hyperloss._engine.call import Call, Tensors, Update
from hyperloss._engine.trace.cache import Match
from hyperloss._engine.trace.graph import Graph
from hyperloss._engine.vmap.per_tile import check_differentiable


class Computation(NamedTuple):
    """A function of one set's tensors. Its first inputs are random draws, which positions omit."""

    fn: Function
    draws: int
    per_set: list[bool]  # For each input, with the draws: whether it has a leading K axis.
    differentiable: list[bool]  # For each output.
    wanted: tuple[int, ...]  # The outputs that a backward pass is expected to start from.
    is_loss: bool = False  # Whether the first output is a loss, and so has a gradient of its own.
    keys: tuple[Any, ...] = ()  # Of the last outputs of a step, which are None if not updated.
    carried: tuple[tuple[int, int], ...] = ()  # Each of those, with the input that it replaces.


def of_call(call: Call, match: Match) -> Computation:
    record, draws, own = match.record, len(match.record.requests), len(call.stacked)
    shared = len(match.inputs) - own - len(record.hoisted)
    per_set = [call.randomness != "same"] * draws + [True] * own + [False] * shared
    wanted = tuple(i for i, flag in enumerate(record.differentiable) if flag)
    per_set += record.hoisted
    return Computation(record.graph, draws, per_set, record.differentiable, wanted, call.is_loss)


def of_step(call: Call, match: Match, update: Update) -> Computation:
    """A training step, with the rule's tensors and numbers as its last inputs.

    Without a rule, it gives the gradients in place of the new weights.
    """
    loss, rule, labels = of_call(call, match), update.rule, list(call.stacked)
    check_differentiable(loss.differentiable[0])
    positions: dict[Any, int] = {name: labels.index(name) for name in update.trained}
    weights = {name: loss.draws + position for name, position in positions.items()}
    per_set, rule_keys = loss.per_set, list(rule.tensors) if rule else []
    if rule is not None:
        positions |= {key: len(match.inputs) + i for i, key in enumerate(rule_keys)}
        per_set = [*per_set, *(t.ndim > 0 for t in rule.tensors.values()), False]
    fn = partial(_step, match.record.graph, weights, rule and rule.apply, rule_keys, update.exact)
    outputs = range(len(loss.differentiable), len(loss.differentiable) + len(positions))
    return Computation(
        fn,
        loss.draws,
        per_set,
        differentiable=[f and update.exact for f in loss.differentiable] + [True] * len(outputs),
        wanted=tuple(outputs),
        keys=tuple(positions),
        carried=tuple(zip(outputs, positions.values(), strict=True)),
    )


def _step(
    graph: Graph,
    weights: dict[str, int],
    rule: Callable[..., Tensors] | None,
    rule_keys: list[Any],
    exact: bool,
    *tensors: Tensor,
) -> list[Any]:
    inputs, extra = tensors[: len(graph.inputs)], tensors[len(graph.inputs) :]
    with torch.set_grad_enabled(exact and torch.is_grad_enabled()):
        found = outputs_and_gradients(graph, list(weights.values()), *inputs)
    pairs = zip(weights, found[len(graph.outputs) :], strict=True)
    made = {name: gradient for name, gradient in pairs if gradient is not None}
    if rule is not None:
        own = {name: inputs[position] for name, position in weights.items()}
        state = dict(zip(rule_keys, extra[:-1], strict=True))
        made = rule(own, made, state, list(extra[-1].unbind()), set_axes=0)
    return [*found[: len(graph.outputs)], *map(made.get, (*weights, *rule_keys))]


class StepLoop(NamedTuple):
    """The shape of several steps in a row.

    Its inputs are the draws of all steps, the other inputs of the first step, and then the
    `changing` ones of each later step.
    """

    length: int
    changing: tuple[int, ...]
    buffers: tuple[tuple[int, int], ...]  # Like `Computation.carried`.
    ends_in_loss: bool  # Whether the last step only gives its loss.


def of_loop(loss: Computation, step: Computation, loop: StepLoop) -> Computation:
    """Several training steps in a row, with the outputs of the last one."""
    flags = step.per_set[step.draws :]
    per_set = step.per_set[: step.draws] * loop.length + flags
    per_set += [flags[i] for i in loop.changing] * (loop.length - 1)
    last = loss if loop.ends_in_loss else step
    fn = partial(_loop, step, last, loop)
    return last._replace(fn=fn, draws=step.draws * loop.length, per_set=per_set, carried=())


def _loop(step: Computation, last: Computation, loop: StepLoop, *tensors: Tensor) -> Sequence[Any]:
    remaining = iter(tensors)
    draws = [[next(remaining) for _ in range(step.draws)] for _ in range(loop.length)]
    inputs = [next(remaining) for _ in step.per_set[step.draws :]]
    for own in draws[:-1]:
        outputs = step.fn(*own, *inputs)
        for i in loop.changing:
            inputs[i] = next(remaining)
        for output, i in (*step.carried, *loop.buffers):
            if (tensor := outputs[output]) is not None:
                inputs[i] = tensor
    return last.fn(*draws[-1], *inputs[: len(last.per_set) - last.draws])
