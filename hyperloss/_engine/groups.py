"""Calls whose sets cannot all run together, split into groups that can.

The sets of a group have `Ragged` items of the same shapes, and the same answers to the questions
that the code has asked about their numbers (see `sandbox.numbers`). Each group is an ordinary call.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.recent import Recent
from hyperloss._engine import outputs, structure
from hyperloss._engine.arguments import Arguments, Marks, PerSet, Ragged, holds_ragged
from hyperloss._engine.call import Call, Observed, Stepped, Tensors
from hyperloss._engine.losses import without_extra
from hyperloss._engine.outcomes import CannotSplit, Outcome
from hyperloss._engine.sandbox import numbers
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._engine.sandbox.named import names_in
from hyperloss._engine.sandbox.numbers import Expression, NeedsAnswers
from hyperloss._engine.sandbox.outside import reach_of
from hyperloss._engine.signature import function_key, record_key
from hyperloss._engine.trace.cache import why_not_recordable
from hyperloss._engine.vmap.per_tile import unreached

T = TypeVar("T")

_MOST_QUESTIONS = 64  # With more, the code must be comparing with a number that keeps changing.
_MOST_PLANS = 4096


class Group(NamedTuple):
    rows: list[int]  # Its sets, among those of the whole call.
    shapes: tuple[Hashable, ...]  # For each `Ragged` argument.
    answers: tuple[tuple[Expression, Any], ...]


class Splitter:
    """Splits the calls of one Target, and remembers what it has learned of them."""

    def __init__(self) -> None:
        self._questions = Recent()  # By function.
        # A group may be one small set, which takes less time than planning it, so plans are kept.
        # Their keys hold a `SettingsGuard`, which stands for one kind of whole call.
        self._kinds, self._plans = Recent(), Recent(_MOST_PLANS)

    def with_groups(self, call: Call, work: Callable[["Split"], T]) -> T:
        """Run `work`, and repeat it with finer groups whenever the code asks a new question."""
        names = call.numbers()  # As questions, these ask for the value of each number.
        if (questions := self._questions.get(key := (function_key(call), names))) is None:
            questions = self._questions.put(key, names if _asks_for_types(call) else ())
        while True:
            try:
                return work(Split(call, _groups(call, questions)))
            except NeedsAnswers as needed:
                if not (new := [q for q in dict.fromkeys(needed.questions) if q not in questions]):
                    raise  # It comes from an outer call, whose model is making this one.
                questions = (*questions, *new) if len(questions) < _MOST_QUESTIONS else names
                self._questions.put(key, questions)

    def run(self, call: Call, run: Callable[[Call], Outcome]) -> Outcome:
        """`run` plans and runs the call of one group."""
        try:
            return self.with_groups(call, lambda split: self._run(split, run))
        except CannotSplit:
            if call.count != call.total or call.randomness == "same":
                raise
        # The code uses a generator or an iterator, from which the sets must take in their order.
        groups = _groups(call, call.numbers())
        alone = [group._replace(rows=[k]) for group in groups for k in group.rows]
        return self._run(Split(replace(call, total=1), sorted(alone, key=lambda g: g.rows)), run)

    def _run(self, split: "Split", run: Callable[[Call], Outcome]) -> Outcome:
        call = split.call
        if len(split.groups) == 1:
            only = run(whole := split.whole())
            call.observed.has_float16 = whole.observed.has_float16
            return only
        may_skip_planning = call.boundary is None
        may_skip_planning &= not (call.observed.unreached or why_not_recordable(call))
        kind, outcomes = self._kinds.get(key := split.key()), []
        if may_skip_planning and not (kind and kind.hold()):
            kind = self._kinds.put(key, _torch.SettingsGuard())
        module, bases = call.inventory.root, call.factored_bases()
        for group, stacked, given, seed in split.parts():
            key, outcome = (kind, len(group.rows), group.shapes, group.answers), None
            if may_skip_planning and (plan := self._plans.get(key)):
                plan = plan._replace(bases=bases) if bases else plan
                outcome = plan.run([*stacked.values()], module, call.fn, *given, seed)
            if outcome is None:
                outcome = run(part := split.call_for(group, stacked, given, seed))
                if may_skip_planning and (plan := part.observed.plan):
                    self._plans.put(key, plan._replace(constant={}))
                call.observed.has_float16 |= part.observed.has_float16
                _note_unreached(call, part, group, outcome)
            outcomes.append(outcome)
        return split.joined(outcomes)


class Split:
    """A call, with its groups."""

    def __init__(self, call: Call, groups: list[Group]) -> None:
        self.call, self.groups = call, groups
        order = [row for group in groups for row in group.rows]
        self._order = None if order == sorted(order) else torch.tensor(order, device="cpu")
        update = call.update  # The caller applies the rule, to all sets at once.
        self._update = update and update._replace(
            rule=None, needs_values=True, memo=None, lookahead=None
        )

    def key(self) -> Hashable:
        """What a group's guards do not check."""
        call = replace(self.call, arguments=Arguments((), {}, 1))
        return record_key(call), self._update, self._order is None, (*call.constant, call.total)

    def whole(self) -> Call:
        """The call itself, if there is only one group."""
        call, answers = self.call, self.groups[0].answers
        if not call.arguments.ragged:
            call.observed.has_answers = bool(answers)
            return replace(call, answers=answers) if answers else call
        update = call.update and call.update._replace(lookahead=None)
        observed = Observed(unreached=call.observed.unreached)
        return replace(self.first(), update=update, observed=observed)

    def first(self) -> Call:
        return self.call_for(*next(self.parts()))

    def parts(self) -> Iterator[tuple[Group, Tensors, Any, Seed]]:
        """For each group: its sets, its arguments and keywords, and its seed."""
        call, sizes = self.call, [len(group.rows) for group in self.groups]
        # One split, because the backward of each slice would fill a whole `[K, ...]` tensor.
        pieces = [_taken(t, self._order).split_with_sizes(sizes) for t in call.stacked.values()]
        per_set = [id(call.arguments.leaves[i]) for i in call.arguments.per_set]
        labels, marks = [*call.stacked][: len(pieces) - len(per_set)], Marks(*call.arguments.whole)

        is_apart = call.arguments.ragged and call.randomness != "same"
        common = call.seed.for_each() if is_apart else call.seed

        def for_group(mark: PerSet | Ragged) -> Any:
            if isinstance(mark, PerSet):
                return PerSet(structure.map_tensors(lambda tensor: rows[id(tensor)], mark.value))
            return _stacked([mark[call.arguments.first + k] for k in group.rows])

        for i, group in enumerate(self.groups):
            own = [piece[i] for piece in pieces]
            rows = dict(zip(per_set, own[len(labels) :], strict=True))
            seed = common.for_sets([call.first + k for k in group.rows])
            yield group, dict(zip(labels, own, strict=False)), marks.replaced(for_group), seed

    def call_for(self, group: Group, sets: Tensors, given: Any, seed: Seed) -> Call:
        arguments = Arguments(*given, count=len(group.rows))  # type: ignore[misc]
        return replace(
            self.call,
            arguments=arguments,
            stacked=sets | arguments.stacked(),
            count=len(group.rows),
            first=0,
            seed=seed,
            update=self._update,
            answers=group.answers,
            observed=Observed(unreached={name: set() for name in self.call.observed.unreached}),
        )

    def joined(self, outcomes: list[Outcome]) -> Outcome:
        call, results = self.call, [outcome.result for outcome in outcomes]
        places = None if self._order is None else self._order.argsort()

        def before(name: str, rows: list[int]) -> Tensor:
            if name in call.stacked:
                return call.stacked[name].detach()[rows]
            return (own := call.inventory.tensors[name].detach()).expand(len(rows), *own.shape)

        buffers = self._tables([outcome.buffers for outcome in outcomes], before, places)
        if call.update is None:
            return Outcome(self._result(results, places), buffers)
        gradients = self._tables(
            [step.gradients or {} for step in results],
            lambda name, rows: torch.zeros_like(before(name, rows)),
            places,
        )
        reached = {}
        for name in gradients:
            if any(name not in step.gradients or name in step.reached for step in results):
                flags = [
                    step.reached.get(name, torch.full((len(g.rows),), name in step.gradients))
                    for step, g in zip(results, self.groups, strict=True)
                ]
                reached[name] = _taken(torch.cat([f.to(call.device) for f in flags]), places)
        result = self._result([step.result for step in results], places)
        flags = results[0].differentiable
        if type(result) is not Tensor and holds_ragged(result):
            leaves = structure.flatten(result)[0]
            flags = [t.is_floating_point() for t in leaves if isinstance(t, Tensor)]
        return Outcome(Stepped(result, gradients, None, reached, flags), buffers)

    def _tables(self, tables: list[Tensors], missing: Any, places: Tensor | None) -> Tensors:
        """Join the groups' tensors by name. `missing(name, rows)` gives one that a group lacks."""
        joined, pairs = {}, [*zip(tables, self.groups, strict=True)]
        for name in {name: None for table in tables for name in table}:
            column = [t[name].to_dense() if name in t else missing(name, g.rows) for t, g in pairs]
            joined[name] = _taken(torch.cat(column), places)
        return joined

    def _result(self, results: list[Any], places: Tensor | None) -> Any:
        """Join the groups' results. Tensors whose shapes differ between them become a `Ragged`."""
        sizes = [len(group.rows) for group in self.groups]
        tiles, leaves = [*map(outputs.as_tile, results, sizes)], list[Any]()
        for column in outputs.columns(tiles):
            if len({t.shape[1:] for t in column if isinstance(t, Tensor)}) > 1:
                rows = [row for tensor in column for row in tensor.unbind()]
                in_order = rows if places is None else [rows[k] for k in places.tolist()]
                leaves.append(Ragged(in_order))
            else:
                whole = outputs.join_column(column, sizes)
                leaves.append(_taken(whole, places) if isinstance(whole, Tensor) else whole)
        return outputs.join([outputs.Tile(self.call.count, leaves, tiles[0].node, {})]).result


def _groups(call: Call, questions: tuple[Expression, ...]) -> list[Group]:
    """The call's groups, in the order of their first sets."""
    rows = slice(call.arguments.first, call.arguments.first + call.count)
    shapes = [[*map(_shapes, ragged[rows])] for ragged in call.arguments.ragged]
    if not (shapes or questions):
        return [Group([*range(call.count)], (), ())]
    names = {name for question in questions for name in numbers.names_in(question)}
    with _torch.below_transforms():
        values = {name: _torch.physical(call.stacked[name]).tolist() for name in names}
    found: dict[Any, list[int]] = {}
    for k in range(call.count):
        own = {name: column[k] for name, column in values.items()}
        answers = tuple([(question, numbers.value_of(question, own)) for question in questions])
        found.setdefault((tuple([column[k] for column in shapes]), answers), []).append(k)
    return [Group(rows, *key) for key, rows in found.items()]


def _shapes(item: Any) -> Any:
    """What must be the same in items that are stacked."""
    if isinstance(item, Tensor):
        is_plain = type(item) is Tensor and _torch.is_strided(item) and not item.is_nested
        return (item.shape, item.dtype, item.device) if is_plain else id(item)
    if type(item) in structure.ATOMS:
        return type(item), item
    leaves, node = structure.flatten(item)
    return id(item) if node is None else (node, *map(_shapes, leaves))


def _stacked(items: list[Any]) -> Any:
    """A group's argument. An item that all of its sets have is passed as it is."""
    if len(items) == 1 or all(item is items[0] for item in items):
        return items[0]
    if isinstance(items[0], Tensor):
        return PerSet(torch.stack(items))
    flat = [*map(structure.flatten, items)]
    columns = [*zip(*(leaves for leaves, _ in flat), strict=True)]
    stacks = [isinstance(c[0], Tensor) and not isinstance(_shapes(c[0]), int) for c in columns]
    leaves = [PerSet(torch.stack(c)) if s else c[0] for c, s in zip(columns, stacks, strict=True)]
    return structure.unflatten(flat[0][1], leaves)


def _taken(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows.to(tensor.device))


def _asks_for_types(call: Call) -> bool:
    """`type(x)` is the one question that a `Number` would answer wrongly."""
    if not call.numbers():
        return False
    code = reach_of(call.blueprint, call.fn, (), libraries=False).code
    return any("type" in names_in(each)[0] for each in code)


def _note_unreached(call: Call, part: Call, group: Group, outcome: Outcome) -> None:
    known: Mapping[str, set[int]] = call.observed.unreached
    if known and call.update is None:
        unused = unreached(without_extra(outcome.result), {n: part.stacked[n] for n in known})
        for name, rows in known.items():
            own = range(part.count) if name in unused else part.observed.unreached[name]
            rows.update(group.rows[k] for k in own)
