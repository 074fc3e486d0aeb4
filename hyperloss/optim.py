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

from hyperloss import _torch

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]

_Value = float | Tensor
_Rate = _Value | Callable[[int], _Value]
_State = dict[str, Tensor]
_Coefficients = dict[str, Any]  # Each is a number or a tensor.


@dataclass(frozen=True, eq=False)
class Optimizer:
    """The base of the optimisers, for type annotations."""

    lr: _Rate

    def __post_init__(self) -> None:
        for name, value in self._values():
            if not (name == "lr" and callable(value)):
                _check(f"{type(self).__name__}'s {name}", value, name)

    # A step is split in two, so that one recorded graph can serve every step of a run: a formula,
    # and coefficients that are worked out beforehand, in the hyper-parameters' own precision.

    def _slots(self) -> tuple[str, ...]:
        """The names of the tensors that it keeps for each parameter. They start at zero."""
        raise NotImplementedError

    def _options(self) -> frozenset[str]:
        """What else its formula depends on."""
        return frozenset()

    def _coefficients(self, step: int) -> _Coefficients:
        """For a parameter's `step`, counted from 1. Those of terms that are off are left out."""
        raise NotImplementedError

    @staticmethod
    def _update(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: frozenset[str],
    ) -> Tensor:
        """A `[K, ...]` parameter after one step on `gradient * gate`. It updates `state`."""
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
        for name, value in [
            *vars(self).items(),
            *(("betas", beta) for beta in getattr(self, "betas", ())),
        ]:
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

    def _slots(self) -> tuple[str, ...]:
        return () if _is_off(self.momentum) else ("velocity",)

    def _options(self) -> frozenset[str]:
        return frozenset(["nesterov"] if self.nesterov else [])

    def _coefficients(self, step: int) -> _Coefficients:
        return {"step": _negative(self.lr)} | _unless_off(
            momentum=self.momentum, decay=self.weight_decay
        )

    @staticmethod
    def _update(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: frozenset[str],
    ) -> Tensor:
        if gate is not None and len(c) == 1 and not isinstance(c["step"], Tensor):
            return torch.addcmul(weight, gradient, gate, value=c["step"])  # In one pass.
        direction = _direction(weight, gradient, gate, c)
        if "momentum" in c:
            velocity = state["velocity"] = _plus(direction, c["momentum"], state["velocity"])
            direction = (
                _plus(direction, c["momentum"], velocity) if "nesterov" in options else velocity
            )
        return _plus(weight, c["step"], direction)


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

    def _slots(self) -> tuple[str, ...]:
        return ("mean", "square", "peak") if self.amsgrad else ("mean", "square")

    def _decay(self) -> _Coefficients:
        return _unless_off(decay=self.weight_decay)

    def _coefficients(self, step: int) -> _Coefficients:
        first, second = self.betas
        return self._decay() | {
            "step": _negative(self.lr) / (1 - first**step),
            "beta1": first,
            "1 - beta1": 1 - first,
            "beta2": second,
            "1 - beta2": 1 - second,
            "correction": (1 - second**step) ** -0.5,
            "eps": self.eps,
        }

    @staticmethod
    def _update(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: frozenset[str],
    ) -> Tensor:
        gradient = _direction(weight, gradient, gate, c)
        if "shrink" in c:
            weight = _plus(weight, c["shrink"], weight)
        mean = state["mean"] = _plus(c["beta1"] * state["mean"], c["1 - beta1"], gradient)
        square = state["square"] = _plus(
            c["beta2"] * state["square"], c["1 - beta2"], gradient.square()
        )
        if "peak" in state:
            square = state["peak"] = torch.maximum(state["peak"], square)
        return _plus(weight, c["step"], mean / (_root(square) * c["correction"] + c["eps"]))


@dataclass(frozen=True, eq=False)
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    weight_decay: _Value = 1e-2

    def _decay(self) -> _Coefficients:
        return (
            {} if _is_off(self.weight_decay) else {"shrink": _negative(self.lr) * self.weight_decay}
        )


@dataclass(frozen=True, eq=False)
class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop`."""

    lr: _Rate = 1e-2
    alpha: _Value = 0.99
    eps: _Value = 1e-8
    weight_decay: _Value = 0.0
    momentum: _Value = 0.0
    centered: bool = False

    def _slots(self) -> tuple[str, ...]:
        return (
            "square",
            *["mean"] * bool(self.centered),
            *["velocity"] * (not _is_off(self.momentum)),
        )

    def _coefficients(self, step: int) -> _Coefficients:
        always = {"step": _negative(self.lr), "alpha": self.alpha, "1 - alpha": 1 - self.alpha}
        return (
            always
            | {"eps": self.eps}
            | _unless_off(momentum=self.momentum, decay=self.weight_decay)
        )

    @staticmethod
    def _update(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: frozenset[str],
    ) -> Tensor:
        gradient = _direction(weight, gradient, gate, c)
        variance = state["square"] = _plus(
            c["alpha"] * state["square"], c["1 - alpha"], gradient.square()
        )
        if "mean" in state:
            state["mean"] = _plus(c["alpha"] * state["mean"], c["1 - alpha"], gradient)
            variance = (variance - state["mean"].square()).relu()  # Rounding may take it below 0.
        direction = gradient / (_root(variance) + c["eps"])
        if "momentum" in c:
            direction = state["velocity"] = _plus(direction, c["momentum"], state["velocity"])
        return _plus(weight, c["step"], direction)


def _direction(weight: Tensor, gradient: Tensor, gate: Tensor | None, c: _Coefficients) -> Tensor:
    gradient = gradient if gate is None else gradient * gate
    return _plus(gradient, c["decay"], weight) if "decay" in c else gradient


def _unless_off(**values: _Value) -> _Coefficients:
    return {name: value for name, value in values.items() if not _is_off(value)}


def _is_off(value: _Value) -> bool:
    return not isinstance(value, Tensor) and value == 0


def _plus(tensor: Tensor, factor: _Value, other: Tensor) -> Tensor:
    """`tensor + factor * other`, in one pass."""
    if isinstance(factor, Tensor):
        return torch.addcmul(tensor, factor, other)
    return torch.add(tensor, other, alpha=factor) if factor else tensor


def _negative(lr: _Rate) -> _Value:
    assert not callable(lr)  # `_at` has resolved any schedule.
    return -lr


def _root(square: Tensor) -> Tensor:
    """A square root whose derivative at zero, where every masked weight sits, is 0 and not NaN."""
    if not (torch.is_grad_enabled() or _torch.transformed()):
        return square.sqrt()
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
