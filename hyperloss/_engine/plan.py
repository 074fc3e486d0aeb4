"""Plans: all that is decided about running a recorded call, so that the next one only launches."""

from array import array
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core.in_place import InPlace, Overwritable
from hyperloss._engine import computation, outputs
from hyperloss._engine.backends import KernelBuilder, apply
from hyperloss._engine.backends.apply import Population
from hyperloss._engine.backends.program import Program, outputs_and_gradients
from hyperloss._engine.backends.saving import Halves, in_halves, saving_pays
from hyperloss._engine.call import LONGEST_LOOP, Call, Stepped, Update, UpdateRule
from hyperloss._engine.computation import Computation, StepLoop
from hyperloss._engine.constants import repeats
from hyperloss._engine.devices import policy
from hyperloss._engine.guards import Guards
from hyperloss._engine.outcomes import KernelFailed, Outcome, Unsupported
from hyperloss._engine.sandbox.draws import Draws, Request, Seed
from hyperloss._engine.trace.cache import Match
from hyperloss._engine.trace.check import Result
from hyperloss._engine.trace.tape import Record

# A loop is traced and lowered as a whole, at about 0.4 ms for each recorded operator of its steps,
# and three times that if they are differentiated. A first call may wait for the shorter kind.
_LOOP_OPERATORS, _HOT_LOOP_OPERATORS = 192, 1536
_LOOP_BYTES = 2**23  # Of one set's activations, over all steps.


class Programs:
    """What one backend has built for one computation."""

    def __init__(self, computation: Computation, backend: KernelBuilder) -> None:
        self.computation, self._build = computation, backend.build
        self.built_forward: Program | None = None
        self._overwritable: tuple[Any, Any] = None, ()
        self.prepared: dict[Hashable, tuple[Program, Program | None, Halves | None]] = {}

    def forward(self, sets: Population, inputs: Sequence[Tensor], required: bool = True) -> Program:
        if self.built_forward is None:
            fn, per_set = self.computation.fn, self.computation.per_set
            examples = apply.first_set(per_set, sets, inputs)
            self.built_forward = Program(fn, per_set, examples, self._build, required=required)
        return self.built_forward

    def overwritable(self, keys: Collection[Any]) -> tuple[tuple[int, int], ...]:
        """The pairs of a step's output and input that stand for the tensors with these keys."""
        if (known := self._overwritable)[0] is not keys:
            pairs = zip(self.computation.carried, self.computation.keys, strict=False)
            known = self._overwritable = keys, tuple([pair for pair, key in pairs if key in keys])
        return known[1]

    def prepare(
        self, sets: Population, inputs: Sequence[Tensor], needs: tuple[bool, ...], may_save: bool
    ) -> tuple[Program, Program | None, Halves | None]:
        """The program to launch, and the `with_gradients` and `halves` of its `Differentiable`."""
        own = self.computation
        at_once = own.is_loss and any(needs)
        if at_once:  # Each set then has a gradient of its own in each shared tensor.
            flags = zip(inputs, needs, own.per_set[own.draws :], strict=True)
            shared = sum([t.nbytes for t, wants, per_set in flags if wants and not per_set])
            at_once = shared * sets.size <= sets.budget
        if (found := self.prepared.get(key := (needs, at_once, may_save))) is not None:
            return found
        wanted = [own.draws + i for i, wants in enumerate(needs) if wants]
        examples, halves = partial(apply.first_set, own.per_set, sets, inputs), None
        if at_once:
            fn = partial(outputs_and_gradients, own.fn, wanted)
            program = Program(fn, own.per_set, examples(), self._build)
        else:
            program = self.forward(sets, inputs, required=False)
            given = tuple(i for i in own.wanted if program.outputs[i] is not None)
            if wanted and may_save and len(given) == 1:
                with suppress(Unsupported):
                    halves = in_halves(program, wanted, given[0], examples())
            if wanted and halves is None:  # Built now, while the backend may still decline.
                apply.derivative(program, sets, inputs, needs, given, required=False)
        found = self.prepared[key] = program, program if at_once else None, halves
        return found


class Plan(NamedTuple):
    """How to run calls that follow one record, with inputs of the same shapes and flags."""

    programs: Programs
    program: Program
    sets: Population
    draws: "_Noise | None"
    result: Result  # What one set returns, with tensors that have no values.
    recorded_flags: Sequence[bool]  # Whether each of those tensors requires a gradient.
    node: apply.Differentiable | None  # None if nothing requires a gradient.
    batches: int = 1

    def run(
        self,
        inputs: list[Tensor],
        seeds: Sequence[Seed],
        update: Update | None,
        in_place: InPlace | None = None,
    ) -> Outcome:
        """Launch the program. Raises `KernelFailed` if the general path must run the call."""
        sets, overwritable = self.sets, None
        if self.draws is not None:
            sets = sets._replace(noise=partial(self.draws.for_sets, seeds))
        if in_place is not None and in_place.keys:
            pairs = self.programs.overwritable(in_place.keys)
            overwritable = Overwritable(pairs, in_place, partial(self._outcome, update))
        try:
            if self.node is None:
                found: Sequence[Any] = apply.run(self.program, sets, inputs, overwritable)
            else:
                found = self.node(sets, inputs, update is None or update.needs_values)
        except (RuntimeError, IndexError):
            # The general path raises the error from the user's own line, or needs less memory.
            raise KernelFailed from None
        return self._outcome(update, found)

    def _outcome(self, update: Update | None, found: Sequence[Any]) -> Outcome:
        leaves, structure, names = self.result
        end = len(self.recorded_flags)
        buffers = dict(zip(names, found[end - len(names) : end], strict=True)) if names else {}
        if structure is None and end > len(names):
            result = found[0]
        else:
            one_set = outputs.Tile(1, leaves, structure, {})
            result = outputs.with_tensors(one_set, found, self.sets.size)
        if update is None:
            return Outcome(result, buffers)
        pairs = zip(self.programs.computation.keys, found[end:], strict=True)
        made = {key: tensor for key, tensor in pairs if tensor is not None}
        gradients, updated = (None, made) if update.rule else (made, None)
        stepped = Stepped(result, gradients, updated, {}, self.recorded_flags, self.batches)
        return Outcome(stepped, buffers)

    def describe(self) -> dict[str, str]:
        backward = "no activations are saved; backward recomputes the forward pass"
        if self.node is not None and self.node.with_gradients is not None:
            backward = "each set's gradient is taken at once, with its loss"
        elif self.node is not None and self.node.halves is not None:
            backward = "the activations are saved for it"
        elif self.node is None:
            backward = "none; nothing requires a gradient"
        return self.program.kernel.describe(self.sets.size) | {"backward": backward}


class GuardedPlan(NamedTuple):
    """A plan, with guards that tell whether it holds for the user's code and arguments."""

    guards: Guards
    plan: Plan
    update: Update | None
    bases: list[Tensor]  # As `Call.factored_bases`. A later call must have the same.
    constant: dict[str, int]  # As `Call.constant`. Each run checks that these are still constant.

    def run(
        self,
        sets: list[Tensor],
        module: nn.Module,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        seed: Seed,
        rule: UpdateRule | None = None,
        in_place: InPlace | None = None,
    ) -> Outcome | None:
        """None if the call must be planned. The caller vouches for `sets` and torch's settings."""
        guards, plan, update, bases, constant = self
        if (found := guards.inputs(module, fn, args, kwargs)) is None:
            return None
        per_set, shared, _ = found
        if per_set and not _lead_with(plan.sets.size, per_set):
            return None
        for name, i in reversed(constant.items()) if constant else ():
            if not repeats(sets.pop(i), module.get_buffer(name)):
                return None
        guards.hits += 1
        inputs = [*sets, *per_set, *bases, *shared]
        if rule is not None:
            inputs = step_inputs(inputs, rule, plan.sets.device)
        try:
            return plan.run(inputs, (seed,), update, in_place)
        except KernelFailed:
            return None


class Launch(NamedTuple):
    """A plan, with the inputs that one call has for it."""

    plan: Plan
    inputs: list[Tensor]
    seeds: Sequence[Seed]
    update: Update | None

    def run(self) -> Outcome:
        rule = self.update and self.update.rule
        return self.plan.run(self.inputs, self.seeds, self.update, rule.in_place if rule else None)

    def describe(self) -> dict[str, str]:
        return self.plan.describe()


def plan_call(call: Call, match: Match, backend: KernelBuilder) -> Launch:
    """Plan a call or one training step. Builds any missing program, or raises `Unsupported`."""
    update, inputs = call.update, match.inputs
    if update is None:
        grad_enabled = torch.is_grad_enabled() and any(match.record.differentiable)
        programs = _programs(match, backend, None, partial(computation.of_call, call))
        plan = _plan(call, match, backend, programs, inputs, grad_enabled)
        return Launch(plan, inputs, (call.seed,), None)
    if not call.layout.shapes.keys().isdisjoint(match.result.buffers):
        # The code writes to its weights, so the caller must apply the rule to the new values.
        update = update._replace(rule=None)
    inputs = step_inputs(_tracked(call, inputs, update), update.rule, call.device)
    make = partial(computation.of_step, call, update=update)
    programs = _programs(match, backend, _step_key(update), make)
    private = frozenset(range(0 if update.transient else len(match.inputs), len(inputs)))
    plan = _plan(call, match, backend, programs, inputs, update.grad_enabled, private)
    return Launch(plan, inputs, (call.seed,), update)


def loop_length(call: Call, match: Match, is_hot: bool) -> int:
    """How many batches one launch should take, counting the call's own."""
    update, graph = call.update, match.record.graph
    if update is None or update.rule is None or (ahead := update.lookahead) is None:
        return 1
    if not match.result.buffers.keys() <= call.stacked.keys() - call.layout.shapes.keys():
        return 1  # The step writes to weights, or gives each set buffers that it does not have yet.
    operators = (1 + len(graph.nodes)) * (3 if update.grad_enabled else 1)
    budget = _HOT_LOOP_OPERATORS if is_hot else _LOOP_OPERATORS
    most = min(budget // operators, _LOOP_BYTES // (match.record.bytes + 1), LONGEST_LOOP)
    if ahead.total <= most:
        return 1 + len(ahead.batches)
    # A long loop goes in equal parts, and any rest step by step. Both must be built.
    length = min(most // 4, 4)
    return length if 1 < length <= 1 + len(ahead.batches) else 1


def recomputes(call: Call, match: Match, length: int) -> bool:
    """Whether backward would run the call again, because it is no loss with a known gradient."""
    if (update := call.update) is None:
        return torch.is_grad_enabled() and any(match.record.differentiable) and not call.is_loss
    if update.grad_enabled and (ahead := update.lookahead) is not None and ahead.ends_in_loss:
        return length <= len(ahead.batches)
    return update.grad_enabled


def plan_loop(
    call: Call, match: Match, guards: Guards, length: int, backend: KernelBuilder
) -> Launch | None:
    """Plan the call's step and those of its lookahead, `length` in all. None if they differ."""
    update, sets = call.update, len(call.stacked) - len(call.arguments.per_set)
    assert update is not None and update.rule is not None and update.lookahead is not None
    ahead, module = update.lookahead, call.inventory.root
    ends_in_loss = ahead.ends_in_loss and length > len(ahead.batches)
    steps = [step_inputs(_tracked(call, match.inputs, update), update.rule, call.device)]
    inputs, previous = match.inputs, call.arguments.given and call.arguments.given[0]
    for i, batch in enumerate(ahead.batches[: length - 1]):
        if len(batch) != len(previous or ()) or not all(map(is_, batch, previous or ())):
            found = guards.inputs(module, call.fn, batch, {})
            if found is None or not _lead_with(call.count, found[0]):
                return None
            inputs = [*match.inputs[:sets], *found[0], *call.factored_bases(), *found[1]]
            previous = batch
        if (rule := update.rule if ends_in_loss and i == length - 2 else ahead.rule(i)) is None:
            return None
        own = step_inputs(_tracked(call, inputs, update), rule, call.device)
        steps.append([*steps[0][:sets], *own[sets:]])
    guards.hits += length

    columns = enumerate(zip(*steps, strict=True))
    changing = tuple([i for i, column in columns if len(set(map(id, column))) > 1])
    inputs = [*steps[0], *(step[i] for step in steps[1:] for i in changing)]
    labels, names = list(call.stacked), match.result.buffers
    first_buffer = len(match.record.differentiable) - len(names)
    buffers = tuple([(i, labels.index(name)) for i, name in enumerate(names, first_buffer)])
    loop = StepLoop(length, changing, buffers, ends_in_loss)

    def make(match: Match) -> Computation:
        step = computation.of_step(call, match, update)
        return computation.of_loop(computation.of_call(call, match), step, loop)

    programs = _programs(match, backend, (_step_key(update), loop), make)
    places = enumerate([*range(len(steps[0])), *changing * (length - 1)])
    private = frozenset([i for i, place in places if place >= len(match.inputs)])
    plan = _plan(call, match, backend, programs, inputs, update.grad_enabled, private, length)
    return Launch(plan, inputs, [call.seed, *ahead.seeds[: length - 1]], update)


def _lead_with(count: int, per_set: list[Tensor]) -> bool:
    """Whether these tensors have `count` rows. Guards do not check that, and so hold for any K."""
    return all([tensor.shape[0] == count for tensor in per_set])  # noqa: C419


def step_inputs(
    inputs: list[Tensor], rule: UpdateRule | None, device: torch.device
) -> list[Tensor]:
    """The loss's inputs, followed by the rule's tensors and one tensor of its numbers."""
    if rule is None:
        return inputs
    return [*inputs, *rule.tensors.values(), _as_tensor(tuple(rule.numbers), rule.dtype, device)]


def _tracked(call: Call, inputs: list[Tensor], update: Update) -> list[Tensor]:
    """In a first-order step, the gradients are constants. Only the weights' own graph goes on."""
    if update.exact or not update.grad_enabled:
        return inputs
    kept = {i for i, label in enumerate(call.stacked) if label in update.trained}
    return [t.detach() if t.requires_grad and i not in kept else t for i, t in enumerate(inputs)]


@lru_cache(maxsize=1)  # Many optimisers have the same numbers at every step.
def _as_tensor(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not numbers:
        return torch.empty(0, dtype=dtype, device=device)
    values = array("d" if dtype == torch.float64 else "f", numbers)
    return policy.sent(torch.frombuffer(values, dtype=dtype), device)


def _step_key(update: Update) -> Hashable:
    rule = update.rule
    tensors = rule and tuple([(k, t.dtype, t.shape[1:], t.ndim) for k, t in rule.tensors.items()])
    return update.trained, update.exact, rule and rule.apply, tensors


def _programs(match: Match, backend: KernelBuilder, key: Hashable, make: Any) -> Programs:
    known, key = match.record.programs, (backend.name, key)
    if (found := known.get(key)) is None:
        graph = replace(match.record.graph, formulas=backend.formulas())
        made = make(match._replace(record=replace(match.record, graph=graph)))
        found = known[key] = Programs(made, backend)
    return found


def _plan(
    call: Call,
    match: Match,
    backend: KernelBuilder,
    programs: Programs,
    inputs: list[Tensor],
    grad_enabled: bool,
    private: frozenset[int] = frozenset(),
    batches: int = 1,
) -> Plan:
    record, budget = match.record, policy.scratch_bytes(call.device)
    budget = budget if backend.limit is None else min(budget, backend.limit // 4)
    draws, noise, noise_bytes = None, None, 0
    if record.requests:
        draws = _Noise(record.requests, call.randomness, call.first, call.total)
        noise = partial(draws.for_sets, [Seed(0)] * batches)  # For tracing.
        noise_bytes = batches * sum(v.nbytes for v in record.graph.inputs[: len(record.requests)])
    sets = Population(call.count, call.device, noise, noise_bytes, budget)
    needs = tuple([t.requires_grad for t in inputs]) if grad_enabled else ()
    program, known, halves = programs.prepare(sets, inputs, needs, _may_save(call, record, backend))
    node = None
    if any(needs):
        flags = programs.computation.differentiable
        node = apply.Differentiable(programs.forward, needs, flags, known, halves, private)
    return Plan(programs, program, sets, draws, match.result, record.differentiable, node, batches)


def _may_save(call: Call, record: Record, backend: KernelBuilder) -> bool:
    """Whether the forward should save its activations for backward."""
    if call.is_loss or not torch.is_grad_enabled() or backend.limit is not None:
        return False
    return backend.name != "compile" and saving_pays(record, call.count)


class _Noise(NamedTuple):
    """The random draws of a record, for the sets of one call."""

    requests: Sequence[Request]
    randomness: str
    first: int
    total: int

    def for_sets(self, seeds: Sequence[Seed], sets: range) -> list[Tensor]:
        places = range(self.first + sets.start, self.first + sets.stop)
        streams = [Draws(seed, self.randomness, places, None, False, self.total) for seed in seeds]
        return [draws.draw(request) for draws in streams for request in self.requests]
