"""Differentiable optimisers for `unroll`, which match `torch.optim` step for step.

An optimiser here is only its hyper-parameters, so one instance can serve any number of runs. Each
hyper-parameter is a number, a scalar tensor, or a `[K]` tensor with a value for each set. Tensors
may require gradients. The learning rate may also be a function of the step number, from 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]

_Value = float | Tensor
_Rate = _Value | Callable[[int], _Value]
_State = tuple[Tensor, ...]  # Empty before a parameter's first step.


@dataclass(frozen=True, eq=False)
class Optimizer:
    """The base of the optimisers, for type annotations."""

    lr: _Rate

    def __post_init__(self) -> None:
        for name, value in self._values():
            if not (name == "lr" and callable(value)):
                _check(f"{type(self).__name__}'s {name}", value, name)

    def _update(self, weight: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        """One step of one `[K, ...]` parameter, with hyper-parameters that broadcast against it."""
        raise NotImplementedError

    def _values(self) -> Iterator[tuple[str, Any]]:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "betas":
                yield from (("betas", beta) for beta in value)
            elif field.type is not bool:
                yield field.name, value

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `change` applied to each tensor. Its values are not checked again."""

        def apply(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(apply, value))
            return change(value) if isinstance(value, Tensor) else value

        new = object.__new__(type(self))
        vars(new).update({name: apply(value) for name, value in vars(self).items()})
        return new

    def _at(self, step: int, count: int) -> Self:
        """This optimiser at one step of its schedule, checked against the number of sets."""
        now = replace(self, lr=self.lr(step)) if callable(self.lr) else self
        now._check_count(count)
        return now

    def _check_count(self, count: int) -> None:
        for name, value in self._values():
            if isinstance(value, Tensor) and value.shape not in ((), (count,)):
                raise ValueError(
                    f"{type(self).__name__}'s {name} has shape {list(value.shape)}, but expected "
                    f"a scalar or one value for each set, [{count}]."
                )

    def _for_rows(self, rows: slice, count: int) -> Self:
        """This optimiser for some of `count` sets."""

        def pick(value: Any) -> Any:
            return value[rows] if isinstance(value, Tensor) and value.ndim else value

        self._check_count(count)
        new = self._map(pick)
        if callable(self.lr):
            vars(new)["lr"] = lambda step: pick(self._at(step, count).lr)
        return new

    def _described(self) -> dict[str, Any]:
        values = {f"the optimizer's {name}": value for name, value in vars(self).items()}
        return {"the optimizer": type(self).__name__, **values}

    def _step(
        self, weight: Tensor, gradient: Tensor, state: _State, gate: Tensor | None
    ) -> tuple[Tensor, _State]:
        """As `_update`, with the gradient multiplied by any `gate`."""
        gradient = gradient if gate is None else gradient * gate
        axes = [1] * (weight.ndim - 1)
        shaped = self._map(lambda value: value.to(weight).reshape(-1, *axes))
        return shaped._update(weight, gradient, state)


@dataclass(frozen=True, eq=False)
class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD`.

    >>> sweep = hl.optim.SGD(lr=torch.logspace(-3, 0, 8), momentum=0.9)  # For 8 sets.
    """

    momentum: _Value = 0.0
    weight_decay: _Value = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and _is_off(self.momentum):
            raise ValueError("SGD's nesterov=True needs a momentum above 0.")

    def _step(
        self, weight: Tensor, gradient: Tensor, state: _State, gate: Tensor | None
    ) -> tuple[Tensor, _State]:
        plain = _is_off(self.momentum) and _is_off(self.weight_decay)
        if gate is not None and plain and isinstance(self.lr, int | float):
            return torch.addcmul(weight, gradient, gate, value=-self.lr), state  # In one pass.
        return super()._step(weight, gradient, state, gate)

    def _update(self, weight: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        direction = _plus(gradient, self.weight_decay, weight)
        if not _is_off(self.momentum):
            velocity = _plus(direction, self.momentum, state[0]) if state else direction
            direction = _plus(direction, self.momentum, velocity) if self.nesterov else velocity
            state = (velocity,)
        return _descend(weight, self.lr, direction), state


@dataclass(frozen=True, eq=False)
class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`."""

    lr: _Rate = 1e-3
    betas: tuple[_Value, _Value] = (0.9, 0.999)
    eps: _Value = 1e-8
    weight_decay: _Value = 0.0
    amsgrad: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(
                f"{type(self).__name__}'s betas must be a pair, but got {self.betas!r}."
            )
        super().__post_init__()

    def _decay(self, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return weight, _plus(gradient, self.weight_decay, weight)

    def _update(self, weight: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        weight, gradient = self._decay(weight, gradient)
        zero = gradient.new_zeros(())
        # The count is on the CPU, so that reading it does not wait for a device.
        count, mean, square, peak = state or (torch.tensor(0, device="cpu"), zero, zero, zero)
        count = count + 1
        first, second = self.betas
        mean = _plus(first * mean, 1 - first, gradient)
        square = _plus(second * square, 1 - second, gradient.square())
        peak = torch.maximum(peak, square) if self.amsgrad else zero
        scale = _root(peak if self.amsgrad else square) / (1 - second ** int(count)) ** 0.5
        direction = mean / (1 - first ** int(count)) / (scale + self.eps)
        return _descend(weight, self.lr, direction), (count, mean, square, peak)


@dataclass(frozen=True, eq=False)
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    weight_decay: _Value = 1e-2

    def _decay(self, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return _descend(weight, self.lr, self.weight_decay * weight), gradient


@dataclass(frozen=True, eq=False)
class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop`."""

    lr: _Rate = 1e-2
    alpha: _Value = 0.99
    eps: _Value = 1e-8
    weight_decay: _Value = 0.0
    momentum: _Value = 0.0
    centered: bool = False

    def _update(self, weight: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        gradient = _plus(gradient, self.weight_decay, weight)
        square, mean, velocity = state or (gradient.new_zeros(()),) * 3
        variance = square = _plus(self.alpha * square, 1 - self.alpha, gradient.square())
        if self.centered:
            mean = _plus(self.alpha * mean, 1 - self.alpha, gradient)
            variance = square - mean.square()
        direction = gradient / (_root(variance) + self.eps)
        if not _is_off(self.momentum):
            direction = velocity = _plus(direction, self.momentum, velocity)
        return _descend(weight, self.lr, direction), (square, mean, velocity)


def _is_off(value: _Value) -> bool:
    return not isinstance(value, Tensor) and value == 0


def _plus(tensor: Tensor, factor: _Value, other: Tensor) -> Tensor:
    """`tensor + factor * other`, in one pass."""
    if isinstance(factor, Tensor):
        return torch.addcmul(tensor, factor, other)
    return torch.add(tensor, other, alpha=factor) if factor else tensor


def _descend(weight: Tensor, lr: _Rate, direction: Tensor) -> Tensor:
    assert not callable(lr)  # `_at` has resolved any schedule.
    return _plus(weight, -lr, direction)


def _root(square: Tensor) -> Tensor:
    """A square root whose derivative at zero, where every masked weight sits, is 0 and not NaN."""
    empty = square <= 0
    return square.masked_fill(empty, 1).sqrt().masked_fill(empty, 0)


def _check(what: str, value: object, name: str) -> None:
    if isinstance(value, Tensor):
        # Values are left alone: a learned one may stray, and reading it would wait for the device.
        if value.ndim > 1:
            raise ValueError(f"{what} must be a scalar or [K], but has shape {list(value.shape)}.")
        return
    if isinstance(value, bool) or not isinstance(value, Real):
        fix = " These optimisers take no parameters." if name == "lr" else ""
        raise TypeError(f"{what} must be a number or tensor, but got {type(value).__name__}.{fix}")
    number = float(value)
    if name == "eps" and not number > 0:
        raise ValueError(f"{what} must be above 0, or a zero gradient gives NaN, but got {value}.")
    if name in ("betas", "alpha") and not 0 <= number < 1:
        raise ValueError(f"{what} must be at least 0 and below 1, but got {value}.")
    if not 0 <= number < float("inf"):
        raise ValueError(f"{what} must be finite and not negative, but got {value}.")
