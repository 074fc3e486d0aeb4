"""Preparing a call from its record, for any executor that builds kernels from graphs."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.in_place import Overwritable
from hyperloss._engine import outputs
from hyperloss._engine.backward.per_tile import check_differentiable
from hyperloss._engine.call import Call, Rule, Stepped, Update
from hyperloss._engine.devices import policy
from hyperloss._engine.executors.tile_plan import TilePlan
from hyperloss._engine.graph import apply
from hyperloss._engine.graph.cache import Match
from hyperloss._engine.graph.graph import Graph
from hyperloss._engine.graph.program import Builder, Program, outputs_and_gradients
from hyperloss._engine.graph.record import Limits
from hyperloss._engine.outcomes import Declined, Outcome, Unsupported
from hyperloss._engine.sandbox.draws import Draws, Request

# For executors that run torch's own operators.
ANY_GRAPH = Limits(accepts=lambda node: True, operators=50_000, bytes=math.inf)


class Recorded:
    """A call's programs and their inputs. Making one raises `Unsupported` if `build` declines.

    Args:
        executor: What tells the programs that `build` makes from those of other builders.
    """

    def __init__(
        self, call: Call, match: Match, limit: int | None, executor: Hashable, build: Builder
    ) -> None:
        if call.update and not call.layout.shapes.keys().isdisjoint(match.result.buffers):
            # The code writes to its weights, and the update must start from what it wrote.
            call = call.with_stacked(call.stacked)
            call.update = call.update and call.update._replace(rule=None)
        self.call, self._match, self.inputs, self._limit = call, match, match.inputs, limit
        record, update = match.record, call.update
        noise, noise_bytes = None, 0
        if record.requests:
            noise = partial(_draw, call.draws(range(0)), record.requests)
            noise_bytes = sum(value.nbytes for value in record.graph.inputs[: len(record.requests)])
        budget = policy.scratch_bytes(call.device)
        budget = budget if limit is None else min(budget, limit // 4)
        self._sets = apply.Sets(call.count, call.device, noise, noise_bytes, budget)

        grad_enabled = torch.is_grad_enabled() and any(record.differentiable)
        key: Hashable = executor
        if update is not None:
            self.inputs, grad_enabled = _step_inputs(call, match, update), update.grad_enabled
            key = executor, update.trained, update.exact, update.rule and _key(update.rule)
        if key not in record.programs:
            record.programs[key] = _Programs(call, match, self.inputs, build)
        self.programs: _Programs = record.programs[key]
        needs = tuple([t.requires_grad for t in self.inputs]) if grad_enabled else ()
        self.differentiates = any(needs)
        self.program, self.derivative = self.programs.prepare(self._sets, self.inputs, needs)

    @property
    def plan(self) -> TilePlan:
        """No activations are kept. A step holds its inputs for backward, which gives as many."""
        set_bytes = 3 * sum(t.nbytes for t in self.call.stacked.values()) // self.call.count
        return TilePlan(None, "", set_bytes, 0, self._limit)

    def describe_backward(self) -> str:
        if not self.differentiates:
            return "none; nothing requires a gradient"
        if self.derivative is None:
            return "each set's gradient is taken at once, with its loss"
        return "each set runs again, so no activations are kept"

    def run(self) -> Outcome:
        if self.differentiates:
            return self._outcome(apply.apply(self._node(), self.inputs))
        return self._outcome(apply.run(self.program, self._sets, self.inputs, self._overwritable()))

    def _outcome(self, found: Sequence[Any]) -> Outcome:
        programs, sets, update = self.programs, self._sets, self.call.update
        leaves, structure, names = self._match.result
        end = len(self._match.record.graph.outputs)
        buffers = dict(zip(names, found[end - len(names) : end], strict=True)) if names else {}
        if structure is None and end > len(names):
            result = found[0]
        else:
            result = outputs.with_tensors(outputs.Tile(1, leaves, structure, {}), found, sets.count)
        if update is None:
            return result, buffers
        made = dict(zip(programs.keys, found[end:], strict=True))
        flags = self._match.record.differentiable
        if update.rule is None:
            return Stepped(result, gradients=made, differentiable=flags), buffers
        return Stepped(result, updated=made, differentiable=flags), buffers

    def _node(self) -> apply.Node:
        programs, update = self.programs, self.call.update
        forward = partial(programs.forward, self._sets, fallback=True)
        with_gradients = self.program if self.derivative is None else None
        node = apply.Node(forward, self._sets, programs.differentiable, with_gradients)
        if update is None:
            return node
        # The optimiser's state and numbers come last.
        private = len(self.inputs) - (0 if update.transient else len(self._match.inputs))
        return node._replace(private=private, needs_values=update.needs_values)

    def _overwritable(self) -> Overwritable | None:
        """For each output of a step that may take the memory of an input, that input."""
        update = self.call.update
        if update is None or update.rule is None or (step := update.rule.in_place) is None:
            return None
        inputs = {output: i for key, output, i in self.programs.successors if key in step.keys}
        return Overwritable(inputs, step, self._outcome)


def why_not(error: BaseException) -> Declined:
    """The answer after `Recorded` has raised. The general path reports any error of the user's."""
    _torch.raise_hidden_interrupt(error)
    if isinstance(error, Unsupported):
        return Declined(str(error))
    return Declined(f"torch could not trace or build it ({' '.join(str(error).split())[:200]})")


class _Programs:
    """What one executor has built from one record, or from a training step on it."""

    def __init__(self, call: Call, match: Match, inputs: Sequence[Tensor], build: Builder) -> None:
        record, update = match.record, call.update
        draws = len(record.requests)
        self._per_set = [call.randomness != "same"] * draws + [True] * len(call.stacked)
        self._per_set += [False] * (len(match.inputs) - len(call.stacked) - len(record.hoisted))
        self._per_set += record.hoisted
        self._fn: Callable[..., Any] = record.graph
        self._build, self._draws = build, draws
        self._is_loss = call.is_loss and update is None
        self.differentiable = list(record.differentiable)
        self._given = tuple(i for i, flag in enumerate(self.differentiable) if flag)
        self.keys: list[Any] = []  # Of the outputs that a step adds to those of the loss.
        self._positions: dict[Any, int] = {}  # Of its weights and its rule's tensors.
        if update is not None:
            check_differentiable(record.differentiable[0])
            self.differentiable = [flag and update.exact for flag in self.differentiable]
            labels, rule = list(call.stacked), update.rule
            self._positions = {name: labels.index(name) for name in update.trained}
            weights = {name: draws + position for name, position in self._positions.items()}
            keys = list(rule.tensors) if rule else []
            self._positions |= {key: len(match.inputs) + i for i, key in enumerate(keys)}
            if rule is not None:
                self._per_set += [*(t.ndim > 0 for t in rule.tensors.values()), False]
            step = partial(_step, record.graph, weights, rule and rule.apply, keys)
            self._fn = partial(step, update.exact, self.keys)
        self.successors: list[tuple[Any, int, int]] = []  # A key, its output and its input.
        self._forward: Program | None = None
        self._prepared: dict[Hashable, tuple[Program, Program | None]] = {}

    def forward(
        self, sets: apply.Sets, inputs: Sequence[Tensor], fallback: bool = False
    ) -> Program:
        if self._forward is None:
            examples = apply.first_set(self._per_set, sets, inputs)
            program = Program(self._fn, self._per_set, examples, self._build, fallback=fallback)
            if self.keys:
                first = len(program.outputs) - len(self.keys)
                self._given = tuple(range(first, len(program.outputs)))
                self.differentiable[first:] = [True] * len(self.keys)
                inputs_at = map(self._positions.__getitem__, self.keys)
                self.successors = list(zip(self.keys, self._given, inputs_at, strict=True))
            self._forward = program  # Last, so that an interrupt leaves nothing half made.
        return self._forward

    def prepare(
        self, sets: apply.Sets, inputs: Sequence[Tensor], needs: tuple[bool, ...]
    ) -> tuple[Program, Program | None]:
        """The program to run now, and the one for backward unless that needs none."""
        at_once = (
            self._is_loss
            and any(needs)
            and self._shared_bytes(inputs, needs) * sets.count <= sets.budget
        )
        if (needs, at_once) not in self._prepared:
            derivative = None
            if at_once:
                wanted = [self._draws + i for i, wants in enumerate(needs) if wants]
                fn = partial(outputs_and_gradients, self._fn, wanted)
                program = Program(
                    fn, self._per_set, apply.first_set(self._per_set, sets, inputs), self._build
                )
            else:
                program = self.forward(sets, inputs)
                if any(needs):
                    derivative = apply.derivative(
                        program, sets, inputs, needs, self._given, fallback=False
                    )
            self._prepared[needs, at_once] = program, derivative
        return self._prepared[needs, at_once]

    def _shared_bytes(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> int:
        flags = zip(inputs, needs, self._per_set[self._draws :], strict=True)
        return sum([t.nbytes for t, wants, per_set in flags if wants and not per_set])


def _draw(streams: Draws, requests: Sequence[Request], sets: range) -> list[Tensor]:
    draws = streams.for_sets(sets)
    return [draws.draw(request) for request in requests]


def _step_inputs(call: Call, match: Match, update: Update) -> list[Tensor]:
    inputs = match.inputs
    if update.grad_enabled and not update.exact:  # The gradients are constants.
        kept = [label in update.trained for label in call.stacked]
        inputs = [t if i < len(kept) and kept[i] else t.detach() for i, t in enumerate(inputs)]
    if update.rule is None:
        return inputs
    weight = call.stacked[update.trained[0]]
    dtype = torch.promote_types(weight.dtype, torch.float32)
    numbers = _as_tensor(tuple(update.rule.numbers), dtype, call.device)
    return [*inputs, *update.rule.tensors.values(), numbers]


def _key(rule: Rule) -> Hashable:
    return rule.apply, *[(key, t.dtype, t.shape[1:], t.ndim) for key, t in rule.tensors.items()]


@lru_cache(maxsize=1)  # Many optimisers have the same numbers at every step.
def _as_tensor(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return policy.sent(torch.tensor(numbers, dtype=dtype, device="cpu"), device)


def _step(
    graph: Graph,
    weights: dict[str, int],
    rule: Callable[..., dict[Any, Tensor]] | None,
    rule_keys: list[Any],
    exact: bool,
    keys: list[Any],
    *tensors: Tensor,
) -> list[Tensor]:
    """One set's training step: the outputs of `graph`, and then the updated tensors.

    Without a rule, the gradients take their place. The keys of either go into `keys`.
    """
    inputs, extra = tensors[: len(graph.inputs)], tensors[len(graph.inputs) :]
    with torch.set_grad_enabled(exact and torch.is_grad_enabled()):
        found = outputs_and_gradients(graph, list(weights.values()), *inputs)
    pairs = zip(weights, found[len(graph.outputs) :], strict=True)
    # The rule expects a leading K axis.
    made = {name: gradient[None] for name, gradient in pairs if gradient is not None}
    if rule is not None:
        made = rule(
            {name: inputs[position][None] for name, position in weights.items()},
            made,
            {key: tensor[None] for key, tensor in zip(rule_keys, extra[:-1], strict=True)},
            list(extra[-1].unbind()),
        )
    keys[:] = made
    return [*found[: len(graph.outputs)], *(tensor[0] for tensor in made.values())]
