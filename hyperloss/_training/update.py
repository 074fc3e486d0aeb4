"""A step of a built-in optimiser on K sets, in the form in which the engine takes it."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial, reduce
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.numerics import safe_sqrt, widest_float
from hyperloss._engine import Tensors, UpdateRule, policy, row_by_row
from hyperloss._training import hyperparameters
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.state import ABSENT, GATE, GRADIENT, SKIPPED, State, copy_of
from hyperloss._training.uneven import column
from hyperloss.optim import SGD, Adam, Optimizer, _BuiltIn

_IS_NEW = ABSENT + "velocity"
_CLIP_GROUP = -1  # `clip_norm` is the one coefficient of a group that has no weights.
_CLIP = _CLIP_GROUP, "clip_norm"


class Group(NamedTuple):
    """What the weights with the same coefficients are updated by."""

    optimizer: type[_BuiltIn]
    options: frozenset[Any]
    slots: tuple[str, ...]


class Formula(NamedTuple):
    """All that the arithmetic of a step depends on, apart from tensors and numbers.

    Among the tensors, `(name, slot)` is a weight's optimiser state, `(name, GATE)` multiplies its
    gradient, and `(group, coefficient)` is a hyper-parameter. Weights with the same
    hyper-parameters and equally many steps are a group, and share their coefficients.
    """

    groups: tuple[Group, ...]
    weights: tuple[tuple[str, int], ...]  # Each weight's group.
    numbers: tuple[tuple[int, str], ...]  # The coefficients that are Python numbers, in order.

    def __call__(
        self,
        weights: Tensors,
        gradients: Tensors,
        tensors: Tensors,
        numbers: list[Any],
        set_axes: int = 1,
    ) -> Tensors:
        """The new weights by name, and their new state."""
        updated: Tensors = {}
        for name, *rest in self.inputs(gradients, tensors, numbers, set_axes):
            updated |= self.update(name, weights[name], *rest)
        return updated

    def may_fuse(self) -> bool:
        """Whether a backend should build it into a step. Matrix products are better batched."""
        return all(group.optimizer._IS_ELEMENTWISE for group in self.groups)

    def inputs(
        self, gradients: Tensors, tensors: Tensors, numbers: list[Any], set_axes: int = 1
    ) -> list[Any]:
        """For each weight that has a gradient, its arguments for `update`."""
        coefficients: dict[int, dict[str, Any]] = {}
        for (group, key), value in (*zip(self.numbers, numbers, strict=True), *tensors.items()):
            if isinstance(group, int):
                coefficients.setdefault(group, {})[key] = value
        gates = {name: tensors.get((name, GATE)) for name in gradients}
        if clips := _CLIP_GROUP in coefficients:
            gated = {n: g if (gate := gates[n]) is None else g * gate for n, g in gradients.items()}
            gradients = clipped(gated, coefficients[_CLIP_GROUP]["clip_norm"], set_axes)
        found = []
        for name, group in self.weights:
            if name in gradients:
                kind, gate = self.groups[group], gates[name]
                if gate is not None and clips:  # The gradient has already been multiplied by it.
                    gate = None if kind.optimizer._IS_ELEMENTWISE else gate != 0
                state = {slot: tensors[name, slot] for slot in kind.slots}
                found.append((name, gradients[name], gate, state, coefficients[group], kind))
        return found

    def update(
        self,
        name: str,
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: Tensors,
        coefficients: dict[str, Any],
        group: Group,
    ) -> Tensors:
        state, shaped = dict(state), {key: _shaped(c, weight) for key, c in coefficients.items()}
        new = group.optimizer._apply_formula(weight, gradient, gate, state, shaped, group.options)
        return {name: new} | {(name, slot): value for slot, value in state.items()}


def _shaped(value: Any, like: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.to(like)
    return value if value.ndim != 1 else value.reshape(-1, *[1] * (like.ndim - 1))


def clipped(gradients: Tensors, max_norm: Any, set_axes: int) -> Tensors:
    """As `clip_grad_norm_` does for each set. The tensors lead with 0 or 1 `set_axes`."""
    if not gradients:
        return gradients
    dtypes = [gradient.dtype.to_real() for gradient in gradients.values()]
    dtype = reduce(torch.promote_types, dtypes, torch.float32)
    squares = [
        (g.abs() if g.is_complex() else g)
        .to(dtype)
        .square()
        .reshape(*g.shape[:set_axes], -1)
        .sum(-1)
        for g in gradients.values()
    ]
    norm = safe_sqrt(reduce(torch.add, squares)) + 1e-6
    # In this form, the derivative is not NaN where `max_norm` is infinite.
    factor = norm.clamp(max=max_norm.to(norm) if isinstance(max_norm, Tensor) else max_norm) / norm
    return {
        name: g * (_shaped(factor, g) if set_axes else factor.to(g))
        for name, g in gradients.items()
    }


def has_formula(optimizer: Optimizers) -> bool:
    """Whether every update is one of ours, so that no code of the user's has to run."""
    if isinstance(optimizer, Optimizer):
        return type(optimizer).update is _BuiltIn.update
    return all(map(has_formula, optimizer.values()))


def is_elementwise(optimizer: Optimizers) -> bool:
    """Whether the update is ours, and works on a list of entries as it does on a weight."""
    if isinstance(optimizer, Optimizer):
        return has_formula(optimizer) and optimizer._IS_ELEMENTWISE  # type: ignore[attr-defined]
    return all(map(is_elementwise, optimizer.values()))


class Recipe:
    """Makes the rules for a state's next steps, from one set of hyper-parameters.

    Args:
        optimizers: For each weight to train.
        is_later: Whether it is for steps after the next, in which every weight has been updated.
    """

    def __init__(
        self, optimizers: Mapping[str, Any], clip_norm: Any, before: State, is_later: bool = False
    ) -> None:
        self._clip_norm, self._before = clip_norm, before
        # For each group: its optimiser, one of its weights, its step and `_is_new`.
        self._groups: list[tuple[Any, Tensor, Any, Any]] = []
        self.is_predictable = True  # If not, only a step tells which members have started.
        places: dict[tuple[Any, ...], int] = {}
        kinds, members, previous = [], [], None
        for name, optimizer in optimizers.items():
            if optimizer is not previous:
                previous, kept = optimizer, optimizer._slots()
            step: Any = before.steps.get(name, 0) + 1
            skipped = before.slots.get((name, SKIPPED))
            is_new = "velocity" in kept and _is_new(before.slots, name)
            if is_new is not False:
                self.is_predictable &= not isinstance(optimizer.momentum, Tensor) and is_new is True
            key = id(optimizer), step, skipped is not None and _counts(skipped), _identity(is_new)
            if key not in places:
                places[key] = len(places)
                if skipped is not None:
                    step = step - skipped.to(widest_float(skipped.device))
                self._groups.append(
                    (optimizer, before.weights[name], step, not is_later and is_new)
                )
                kinds.append(Group(type(optimizer), optimizer._options(), kept))
            members.append((name, places[key]))
        self._formula = tuple(kinds), tuple(members)
        self._like = weight = before.weights[name]
        self._dtype = torch.promote_types(weight.dtype.to_real(), torch.float32)

    def first(self) -> UpdateRule:
        """For the next step."""
        (tensors, numbers), slots, state = self._coefficients(0), self._before.slots, {}
        formula: Any = Formula(*self._formula, tuple(numbers))
        for name, group in formula.weights:
            for slot in formula.groups[group].slots:
                if (value := slots.get((name, slot))) is None:
                    weight = self._before.weights[name].detach()
                    value = torch.zeros_like(weight[:1]).expand_as(weight)
                state[name, slot] = value
            if (name, GATE) in slots:
                state[name, GATE] = slots[name, GATE]
        return UpdateRule(formula, state | tensors, [*numbers.values()], self._dtype)

    def later(self, rule: UpdateRule, ahead: int) -> UpdateRule | None:
        """`rule`, with the coefficients for the step that comes `ahead` steps after the next.

        None if that step needs another formula, or tensors of other shapes.
        """
        tensors, numbers = self._coefficients(ahead)
        formula: Any = rule.apply
        if not self.is_predictable or formula != (*self._formula, tuple(numbers)):
            return None
        shapes = {key: t.shape for key, t in rule.tensors.items() if type(key[0]) is int}
        if shapes != {key: tensor.shape for key, tensor in tensors.items()}:
            return None
        return UpdateRule(formula, rule.tensors | tensors, [*numbers.values()], self._dtype)

    def _coefficients(self, ahead: int) -> tuple[Tensors, dict[Any, float]]:
        """Those that are tensors, and those that are numbers."""
        found = [] if self._clip_norm is None else [(_CLIP_GROUP, {"clip_norm": self._clip_norm})]
        for group, (optimizer, weight, step, is_new) in enumerate(self._groups):
            aligned, step, is_new = _aligned(optimizer, weight, step + ahead, is_new)
            found.append((group, aligned._coefficients(step, is_new)))
        like, tensors, numbers = self._like, {}, {}
        for group, coefficients in found:
            for term, value in coefficients.items():
                if type(value) is float or not isinstance(value, Tensor):
                    numbers[group, term] = float(value)
                    continue
                if value.dtype != self._dtype or value.device != like.device:
                    value = value.to(like.device, self._dtype)
                if value.shape[:1] == (1,):
                    value = value.expand(len(like), *value.shape[1:])
                tensors[group, term] = value
        return tensors, numbers


def _aligned(optimizer: _BuiltIn, weight: Tensor, *others: Any) -> tuple[Any, ...]:
    """The optimiser and some more numbers or tensors, such that all of them broadcast.

    A `[K]` tensor must do so against one that has a value for each element.
    """
    tensors = hyperparameters.tensors_of(optimizer)
    tensors += [value for value in others if type(value) not in (int, bool)]
    by_element = any([tensor.ndim > 1 for tensor in tensors])  # noqa: C419
    if not (by_element or (len(tensors) > 1 and len({tensor.device for tensor in tensors}) > 1)):
        return optimizer, *others

    def align(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return column(value, weight) if by_element and value.ndim == 1 else value.to(weight.device)

    values = hyperparameters.mapped(hyperparameters.values_of(optimizer), align)
    return hyperparameters.with_values(optimizer, values), *map(align, others)


def _is_new(slots: Tensors, name: str) -> bool | Tensor:
    """Whether the weight has yet to take a step with momentum, for all members or for each."""
    return slots.get((name, _IS_NEW), (name, "velocity") not in slots)


def _counts(skipped: Tensor) -> Any:
    """Equal for weights whose members have skipped equally many steps, if that is cheap to tell."""
    is_cheap = policy.reads_values_cheaply(skipped.device) and not _torch.transformed()
    return tuple(skipped.tolist()) if is_cheap else _torch.memory_key(skipped)


def _identity(flags: bool | Tensor) -> Any:
    return _torch.memory_key(flags) if isinstance(flags, Tensor) else flags


def still_new(
    optimizers: Mapping[str, Any], before: State, updated: Tensors, reached: Mapping[str, Tensor]
) -> dict[Any, Tensor | None]:
    """What a step makes of the flags that `_is_new` reads. None removes them.

    Equal flags stay one tensor, so that their weights stay in one group.
    """
    # Any other tensor starts at zero, so it makes no difference whether a member lacks it.
    stale = [key for key in before.slots if key[1].startswith(ABSENT) and key[1] != _IS_NEW]
    found: dict[Any, Tensor | None] = {key: None for key in stale if key[0] in updated}
    known: dict[Any, Tensor | None] = {}
    for name, optimizer in optimizers.items():
        if (name, "velocity") not in updated or (is_new := _is_new(before.slots, name)) is False:
            continue
        weight, used = before.weights[name], reached.get(name, True)
        by_element = getattr(optimizer.momentum, "ndim", 0) > 1 or getattr(is_new, "ndim", 0) > 1
        key = id(optimizer.momentum), _identity(is_new), _identity(used), by_element and name
        if key not in known:
            aligned, is_new, used = _aligned(optimizer, weight, is_new, used)
            flags = aligned._stays_new(is_new)
            if used is not True:
                flags = flags | (is_new & ~used)
            if flags is not False and (by_element or flags.shape != weight.shape[:1]):
                flags = flags.expand(weight.shape if by_element else len(weight)).contiguous()
            known[key] = (
                None if flags is False else _deduplicated(flags.to(weight.device), known.values())
            )
        found[name, _IS_NEW] = known[key]
    return found


def _deduplicated(flags: Tensor, others: Iterable[Tensor | None]) -> Tensor | None:
    """An equal tensor among `others`, or None if no flag is set, as far as is cheap to tell."""
    if _torch.transformed() or flags.is_meta or not policy.reads_values_cheaply(flags.device):
        return flags
    if not flags.any():
        return None
    return next((other for other in others if other is not None and other.equal(flags)), flags)


def apply(rule: UpdateRule, weights: Tensors, gradients: Tensors) -> Tensors:
    """As `rule.apply`, with a backward in which a member that is left out does no harm."""
    formula: Any = rule.apply
    has_own_numbers = any(isinstance(group, int) for group, _ in rule.tensors)
    is_sgd = all(group.optimizer is SGD for group in formula.groups)
    if is_sgd and not (has_own_numbers or _CLIP in formula.numbers):
        # The step is linear, so its backward reads no member's values.
        return formula(weights, gradients, rule.tensors, rule.numbers)
    count = len(next(iter(gradients.values())))
    stacked = {key: t if t.ndim else t.expand(count) for key, t in rule.tensors.items()}
    stacked |= {name: weights[name] for name in gradients}
    stacked |= {(name, GRADIENT): gradient for name, gradient in gradients.items()}

    def updated(own: Tensors) -> Tensors:
        own_gradients = {name: own[name, GRADIENT] for name in gradients}
        return rule.apply(own, own_gradients, {k: own[k] for k in rule.tensors}, rule.numbers)

    return row_by_row(updated, stacked)


def apply_in_place(
    rule: UpdateRule, optimizers: Mapping[str, Any], before: State, gradients: Tensors
) -> Tensors:
    """As `rule.apply`, but into the tensors that it may overwrite, one weight at a time.

    After an interrupt, a second call with the same `rule` does what the first has left undone.
    """
    formula: Any = rule.apply
    own, begun = (rule.in_place.keys, rule.in_place.begun) if rule.in_place else ((), {})

    def prepare(
        name: str, gradient: Tensor, gate: Tensor | None, state: Tensors, *rest: Any
    ) -> tuple[Tensors, Iterator[Any]]:
        """The weight's next tensors, and an iterator that gives them their values as it is read."""
        optimizer, weight = optimizers[name], before.weights[name]
        old = {name: weight} | {(name, slot): value for slot, value in state.items()}
        if (name, SKIPPED) not in before.slots and _may_fuse(optimizer, [gradient, *old.values()]):
            # Even a step that must copy takes this way, so that its rounding is always the same.
            new = {key: t if key in own else copy_of(t) for key, t in old.items()}
            gradient = (gradient if gate is None else gradient * gate).contiguous()
            state, step = {slot: new[name, slot] for slot in state}, before.steps.get(name, 0) + 1
            return new, map(call, [optimizer._fused_step(new[name], gradient, state, step)])
        new = formula.update(name, weight, gradient, gate, state, *rest)
        copies = [partial(old[key].copy_, t) for key, t in new.items() if key in own]
        return {key: old[key] if key in own else t for key, t in new.items()}, map(call, copies)

    for name, *arguments in formula.inputs(gradients, rule.tensors, rule.numbers):
        if name not in begun:
            begun[name] = prepare(name, *arguments)
        with _torch.ignoring_function_modes():  # A mode is Python, which could be interrupted.
            list(begun[name][1])
    return {key: t for new, _ in begun.values() for key, t in new.items()}


def _may_fuse(optimizer: _BuiltIn, tensors: Iterable[Tensor]) -> bool:
    return (
        isinstance(optimizer, Adam)
        and not (hyperparameters.tensors_of(optimizer) or optimizer.eps_root)
        and all(map(policy.has_fused_optimizers, tensors))
    )
