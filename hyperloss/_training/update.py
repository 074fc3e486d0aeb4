"""A step of a built-in optimiser on K sets, in the form in which the engine takes it."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from hyperloss._core.numerics import safe_sqrt
from hyperloss._engine.call import Rule, Tensors
from hyperloss._engine.devices import policy
from hyperloss._training import hyperparameters
from hyperloss._training.state import GATE
from hyperloss.optim import Optimizer, _BuiltIn

_CLIP = -1, "clip_norm"


class Formula(NamedTuple):
    """All that the arithmetic of a step depends on, apart from tensors and numbers.

    Among the tensors, `(name, slot)` is a weight's optimiser state, `(name, GATE)` multiplies its
    gradient, and `(group, coefficient)` is a hyper-parameter. Weights with the same
    hyper-parameters and equally many steps are a group, and share their coefficients.
    """

    optimizer: type[_BuiltIn]
    groups: tuple[tuple[frozenset[str], tuple[str, ...]], ...]  # The options and slots of each.
    weights: tuple[tuple[str, int], ...]  # Each weight's group.
    numbers: tuple[tuple[int, str], ...]  # The coefficients that are Python numbers, in order.

    def __call__(
        self, weights: Tensors, gradients: Tensors, tensors: Tensors, numbers: list[Any]
    ) -> Tensors:
        """The new weights by name, and their new state."""
        updated: Tensors = {}
        for name, *rest in self.inputs(gradients, tensors, numbers):
            updated |= self.update(name, weights[name], *rest)
        return updated

    def inputs(self, gradients: Tensors, tensors: Tensors, numbers: list[Any]) -> list[Any]:
        """For each weight that has a gradient, its arguments for `update`."""
        coefficients: dict[int, dict[str, Any]] = {}
        for (group, key), value in (*zip(self.numbers, numbers, strict=True), *tensors.items()):
            if isinstance(group, int):
                coefficients.setdefault(group, {})[key] = value
        gates = {name: tensors.get((name, GATE)) for name in gradients}
        if _CLIP[0] in coefficients:
            gated = {n: g if (gate := gates[n]) is None else g * gate for n, g in gradients.items()}
            gradients = clipped(gated, coefficients[_CLIP[0]][_CLIP[1]], set_axes=1)
            gates = dict.fromkeys(gates)
        found = []
        for name, group in self.weights:
            if name in gradients:
                options, slots = self.groups[group]
                state = {slot: tensors[name, slot] for slot in slots}
                found.append(
                    (name, gradients[name], gates[name], state, coefficients[group], options)
                )
        return found

    def update(
        self,
        name: str,
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: Tensors,
        coefficients: dict[str, Any],
        options: frozenset[str],
    ) -> Tensors:
        state, shaped = dict(state), {key: _shaped(c, weight) for key, c in coefficients.items()}
        new = self.optimizer._apply_formula(weight, gradient, gate, state, shaped, options)
        return {name: new} | {(name, slot): value for slot, value in state.items()}


def _shaped(value: Any, like: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.to(like)
    return value if value.ndim > 1 else value.reshape(-1, *[1] * (like.ndim - 1))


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


def has_formula(optimizer: Optimizer) -> bool:
    return type(optimizer).update is _BuiltIn.update


def rule_for(
    optimizers: Mapping[str, Any],
    clip_norm: float | Tensor | None,
    weights: Tensors,
    slots: Tensors,
    steps: Mapping[str, int],
) -> Rule:
    """The next step of weights that have their `optimizers`, and have taken so many `steps`."""
    groups: dict[tuple[Any, ...], int] = {}
    kinds, members = [], []
    coefficients: dict[tuple[int, str], Any] = {} if clip_norm is None else {_CLIP: clip_norm}
    state: Tensors = {}
    previous = None
    for name, optimizer in optimizers.items():
        if optimizer is not previous:
            previous, kept = optimizer, optimizer._slots()
        weight, is_new = weights[name], False
        for slot in kept:
            if (value := slots.get((name, slot))) is None:
                value, is_new = torch.zeros_like(weight[:1].detach()).expand_as(weight), True
            state[name, slot] = value
        if (name, GATE) in slots:
            state[name, GATE] = slots[name, GATE]
        key = id(optimizer), steps.get(name, 0), is_new
        if key not in groups:
            group = groups[key] = len(groups)
            kinds.append((optimizer._options(), kept))
            found = _aligned(optimizer)._coefficients(key[1] + 1, is_new)
            coefficients |= {(group, term): value for term, value in found.items()}
        members.append((name, groups[key]))

    dtype, numbers = torch.promote_types(weight.dtype.to_real(), torch.float32), {}
    for label, value in coefficients.items():
        if not isinstance(value, Tensor):
            numbers[label] = float(value)
        elif value.ndim:
            state[label] = value.to(weight.device, dtype).expand(len(weight), *value.shape[1:])
        else:
            state[label] = value.to(weight.device, dtype)
    formula = Formula(type(optimizer), tuple(kinds), tuple(members), tuple(numbers))
    return Rule(cast(Any, formula), state, list(numbers.values()))


def _tensors_of(optimizer: Optimizer) -> list[Tensor]:
    """Quicker than `hyperparameters.tensors_of`, for a built-in one whose dicts are resolved."""
    values = *vars(optimizer).values(), *getattr(optimizer, "betas", ())
    return [value for value in values if type(value) is not float and isinstance(value, Tensor)]


def _aligned(optimizer: _BuiltIn) -> _BuiltIn:
    """A `[K]` hyper-parameter must broadcast against one that has a value for each element."""
    rank = max([tensor.ndim for tensor in _tensors_of(optimizer)], default=0)
    if rank < 2:
        return optimizer

    def align(value: Any) -> Any:
        return value.view(-1, *[1] * (rank - 1)) if getattr(value, "ndim", 0) == 1 else value

    values = hyperparameters.mapped(hyperparameters.values_of(optimizer), align)
    return hyperparameters.with_values(optimizer, values)


def apply_in_place(
    rule: Rule,
    optimizers: Mapping[str, Any],
    weights: Tensors,
    gradients: Tensors,
    steps: Mapping[str, int],
) -> Tensors:
    """As `rule.apply`, but into the tensors that it may overwrite, one weight at a time."""
    formula: Any = rule.apply
    own = rule.in_place.keys if rule.in_place else ()
    updated: Tensors = {}
    for name, gradient, gate, state, *rest in formula.inputs(gradients, rule.tensors, rule.numbers):
        optimizer = optimizers[name]
        old = {name: weights[name]} | {(name, slot): value for slot, value in state.items()}
        if _may_fuse(optimizer, [gradient, *old.values()]):
            # Even a step that must copy takes this way, so that its rounding is always the same.
            new = {key: _writable(t, key in own) for key, t in old.items()}
            gradient = (gradient if gate is None else gradient * gate).contiguous()
            state = {slot: new[name, slot] for slot in state}
            optimizer._fused_step(new[name], gradient, state, steps.get(name, 0) + 1)
        else:
            new = formula.update(name, weights[name], gradient, gate, state, *rest)
            new = {k: old[k].copy_(t) if k in own else t for k, t in new.items()}
        updated |= new
    return updated


def _may_fuse(optimizer: _BuiltIn, tensors: Iterable[Tensor]) -> bool:
    return (
        hasattr(optimizer, "_fused_step")
        and not _tensors_of(optimizer)
        and all(map(policy.has_fused_optimizers, tensors))
    )


def _writable(tensor: Tensor, is_own: bool) -> Tensor:
    return tensor if is_own else tensor.clone(memory_format=torch.contiguous_format)
