"""Differentiable optimisers for `Trainer` and `unroll`, which match `torch.optim` step for step.

An optimiser here is only its hyper-parameters, so one instance can serve any number of runs. Each
hyper-parameter is one of these, and tensors may require gradients:

- a number, or a scalar tensor;
- a `[K]` tensor, with a value for each set;
- a tensor with the parameter's axes behind a leading K or 1, with a value for each element;
- a dict of those by parameter name or glob, in which the first match wins;
- a schedule: a function of the step number, from 0, that returns any of the above.

A flag, such as `nesterov`, is a bool or a dict of them. Wherever an optimiser is expected, a dict
of optimisers by parameter name or glob works too.
"""

import copy
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import check_choice, check_count, suggestion
from hyperloss._core.numerics import is_differentiated, safe_sqrt
from hyperloss._torch.autocast import autocast_to
from hyperloss._torch.optim import fused_adam, fused_adamw

__all__ = ["SGD", "Adam", "AdamW", "Muon", "Optimizer", "RMSprop"]

_Value = Any  # A hyper-parameter. In a step, it is a number or a tensor.
_State = dict[str, Tensor]
_Coefficients = dict[str, Any]  # Each is a number or a tensor.
_Options = frozenset[Any]  # The flags that are on, and any other settings as pairs.


class Optimizer:
    """The base of the optimisers. For one of your own, subclass it and write `update`.

    Its hyper-parameters are its public attributes that hold numbers, tensors or dicts of them. They
    take the same forms as those of the built-in ones. Other attributes are shared by all sets, so a
    learned optimiser keeps its network in one. A function counts as a schedule in `lr`, and in any
    attribute that has a number as its default in `__init__`.

    >>> class SignSGD(hl.optim.Optimizer):
    ...     def __init__(self, lr):
    ...         self.lr = lr
    ...
    ...     def update(self, parameter, gradient, state, step):
    ...         return parameter - self.lr * gradient.sign()
    """

    lr: _Value

    def update(self, parameter: Tensor, gradient: Tensor, state: _State, step: int) -> Tensor:
        """The new value of one parameter of one set, in ordinary single-model code.

        Each hyper-parameter of `self` holds its value for this parameter, set and step. Random
        draws follow the Target's `randomness`. Like a loss, this may run more than once a step.

        Args:
            state: The tensors that are kept for this parameter. It starts empty; assign to it.
            step: The number of this parameter's step, from 1, as in `torch.optim`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    @_torch.uncompiled
    def replace(self, **changes: Any) -> Self:
        """A copy with other hyper-parameters.

        >>> hl.optim.SGD(0.1, momentum=0.9).replace(lr=0.01).momentum
        0.9
        """
        new = copy.copy(self)
        for name, value in changes.items():
            if not hasattr(self, name):
                raise TypeError(
                    f"{type(self).__name__} has no hyper-parameter {name!r}. "
                    + suggestion(name, vars(self))
                )
            object.__setattr__(new, name, value)
        if isinstance(new, _BuiltIn):
            new._check(changes)
        return new


@dataclass(frozen=True, eq=False)
class _BuiltIn(Optimizer):
    """An optimiser whose step runs on all sets at once as it is written.

    A step is split in two, so that one recorded graph can serve every step of a run: a formula,
    and coefficients that are worked out beforehand, in the hyper-parameters' own precision.
    """

    lr: _Value
    # The tensors that it always keeps for each parameter, and those that an option turns on.
    _SLOTS: ClassVar[tuple[tuple[str, ...], dict[str, str]]]
    _IS_ELEMENTWISE: ClassVar[bool] = True

    @_torch.uncompiled
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if args and "lr" in kwargs and cls.__module__ == __name__:
            raise TypeError(f"These optimisers take no parameters. Write `{cls.__name__}(lr=...)`.")
        return super().__new__(cls)

    @_torch.uncompiled
    def __post_init__(self) -> None:
        self._check()

    def update(self, parameter: Tensor, gradient: Tensor, state: _State, step: int) -> Tensor:
        is_new: _Value = False
        if "velocity" in self._slots():
            is_new = state.pop("velocity is new", "velocity" not in state)
            if is_new is not False and (still := self._stays_new(is_new)) is not False:
                state["velocity is new"] = still
        state |= {slot: torch.zeros_like(parameter) for slot in self._slots() if slot not in state}
        c = self._coefficients(step, is_new)
        # As tensors, the numbers that change from step to step are inputs of the recorded graph.
        for key in c.keys() & {"step", "shrink"}:
            c[key] = torch.as_tensor(c[key], dtype=parameter.dtype, device=parameter.device)
        own = {slot: state[slot] for slot in self._slots()}  # A subclass may keep others.
        new = self._apply_formula(parameter, gradient, None, own, c, self._options())
        state |= own
        return new

    @classmethod
    def _apply_formula(
        cls,
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: _Options,
    ) -> Tensor:
        """As in `torch.optim`, a complex number is updated as two real ones."""
        if not weight.is_complex():
            return cls._formula(weight, gradient, gate, state, c, options)
        gate, c = None if gate is None else gate.real, {key: v.real for key, v in c.items()}
        real = {slot: value.real for slot, value in state.items()}
        imag = {slot: value.imag for slot, value in state.items()}
        new = torch.complex(
            cls._formula(weight.real, gradient.real, gate, real, c, options),
            cls._formula(weight.imag, gradient.imag, gate, imag, c, options),
        )
        state |= {slot: torch.complex(real[slot], imag[slot]) for slot in real}
        return new

    def _check(self, names: Container[str] | None = None) -> None:
        """Check the hyper-parameters in `names`, or all of them."""
        for field in fields(_built_in_class(self)):
            if names is not None and field.name not in names:
                continue
            what, value = f"{type(self).__name__}'s {field.name}", getattr(self, field.name)
            if field.type is _Value:
                _check(what, value, field.name)
            elif field.type is bool and (callable(value) or getattr(value, "ndim", 0) > 0):
                raise TypeError(
                    f"{what} is the same for all sets and steps. Give a bool, or a dict of them."
                )

    def _slots(self) -> tuple[str, ...]:
        """The names of the tensors that it keeps for each parameter. They start at zero."""
        slots, optional = self._SLOTS
        for slot, name in optional.items():
            value = getattr(self, name)
            if not _is_off(value) if name == "momentum" else value:
                slots += (slot,)
        return slots

    def _options(self) -> _Options:
        """What else its formula depends on."""
        return frozenset([flag for flag in ("nesterov", "maximize") if getattr(self, flag, False)])

    def _coefficients(self, step: _Value, is_new: _Value) -> _Coefficients:
        """The formula's numbers at a parameter's `step`, from 1. Terms that are off are left out.

        `is_new` says whether it has yet to take a step with a momentum other than 0. Both
        arguments are tensors if they differ between the sets.
        """
        raise NotImplementedError

    def _stays_new(self, is_new: _Value) -> _Value:
        """`is_new` for the next step, given that for this one."""
        momentum = getattr(self, "momentum", 0)
        return isinstance(momentum, Tensor) and _both(momentum == 0, is_new)

    @staticmethod
    def _formula(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: _Options,
    ) -> Tensor:
        """A real parameter after one step on `gradient * gate`. It assigns to `state`."""
        raise NotImplementedError


def _built_in_class(optimizer: _BuiltIn) -> Any:
    """Our class that it derives from. The fields that a user's subclass adds are not checked."""
    return next(cls for cls in type(optimizer).__mro__ if cls.__module__ == __name__)


@dataclass(frozen=True, eq=False)
class SGD(_BuiltIn):
    """Stochastic gradient descent, as `torch.optim.SGD`.

    >>> sweep = hl.optim.SGD(lr=torch.logspace(-3, 0, 8), momentum=0.9)  # For 8 sets.
    >>> no_decay_on_biases = hl.optim.SGD(0.1, weight_decay={"*.bias": 0, "*": 1e-4})
    """

    lr: _Value = 1e-3
    momentum: _Value = 0.0
    weight_decay: _Value = 0.0
    nesterov: bool = False
    _: KW_ONLY
    dampening: _Value = 0.0
    maximize: bool = False

    _SLOTS = (), {"velocity": "momentum"}

    @_torch.uncompiled
    def __post_init__(self) -> None:
        self._check()
        # As in `torch.optim`, a schedule may still take the momentum through 0, with `replace`.
        for_all = self.nesterov and not isinstance(self.nesterov, Mapping)
        if for_all and (_is_off(self.momentum) or not _is_off(self.dampening)):
            raise ValueError("SGD's nesterov=True needs a momentum above 0, and no dampening.")

    def _coefficients(self, step: _Value, is_new: _Value) -> _Coefficients:
        c = {"step": -self.lr} | _unless_off(decay=self.weight_decay)
        return c | _momentum_coefficients(self.momentum, self.dampening, is_new)

    @staticmethod
    def _formula(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: _Options,
    ) -> Tensor:
        if gate is not None and len(c) == 1 and not (options or isinstance(c["step"], Tensor)):
            return torch.addcmul(weight, gradient, gate, value=c["step"])  # In one pass.
        direction = _direction(weight, gradient, gate, c, options)
        if "momentum" in c:
            velocity = _next_velocity(direction, state, c)
            direction = (
                _plus(direction, c["momentum"], velocity) if "nesterov" in options else velocity
            )
        return _plus(weight, c["step"], direction)


@dataclass(frozen=True, eq=False)
class Adam(_BuiltIn):
    """Adam, as `torch.optim.Adam`.

    `eps_root` is added to the corrected second moment inside the square root, which makes a step
    smoother in the gradient. That helps when training is differentiated.
    """

    lr: _Value = 1e-3
    betas: _Value = (0.9, 0.999)
    eps: _Value = 1e-8
    weight_decay: _Value = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False
    eps_root: _Value = 0.0

    _SLOTS = ("mean", "square"), {"peak": "amsgrad"}

    def _check(self, names: Container[str] | None = None) -> None:
        for pair in self.betas.values() if isinstance(self.betas, Mapping) else [self.betas]:
            if not (callable(pair) or (isinstance(pair, tuple | list) and len(pair) == 2)):
                raise TypeError(f"{type(self).__name__}'s betas must be a pair, but got {pair!r}.")
        super()._check(names)

    def _coefficients(self, step: _Value, is_new: _Value) -> _Coefficients:
        first, second = self.betas
        decay = _unless_off(decay=self.weight_decay)
        if decay and self.decoupled_weight_decay:
            decay = {"shrink": -self.lr * self.weight_decay}
        return (
            decay
            | _unless_off(eps_root=self.eps_root)
            | {
                "step": self.lr / (first**step - 1),
                "beta1": first,
                "1 - beta1": 1 - first,
                "beta2": second,
                "1 - beta2": 1 - second,
                "correction": (1 - second**step) ** -0.5,
                "eps": self.eps,
            }
        )

    @staticmethod
    def _formula(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: _Options,
    ) -> Tensor:
        gradient = _direction(_kept(weight, gate, c), gradient, gate, c, options)
        if "shrink" in c:
            weight = _plus(weight, c["shrink"], weight)
        mean = state["mean"] = _plus(c["beta1"] * state["mean"], c["1 - beta1"], gradient)
        square = state["square"] = _plus(
            c["beta2"] * state["square"], c["1 - beta2"], gradient.square()
        )
        if "peak" in state:
            square = state["peak"] = torch.maximum(state["peak"], square)
        if "eps_root" in c:
            root = safe_sqrt(square * c["correction"] ** 2 + c["eps_root"])
        else:
            root = safe_sqrt(square) * c["correction"]
        return _plus(weight, c["step"], mean / (root + c["eps"]))

    def _fused_step(
        self, weight: Tensor, gradient: Tensor, state: _State, step: int
    ) -> Callable[[], None]:
        """A call that takes the same step in place, by torch's kernel, which takes only numbers."""
        return partial(
            fused_adamw if self.decoupled_weight_decay else fused_adam,
            [weight],
            [gradient],
            [state["mean"]],
            [state["square"]],
            [state["peak"]] if self.amsgrad else [],
            [torch.full((), step, dtype=torch.float32, device=weight.device)],
            amsgrad=bool(self.amsgrad),
            beta1=float(self.betas[0]),
            beta2=float(self.betas[1]),
            lr=float(self.lr),
            weight_decay=float(self.weight_decay),
            eps=float(self.eps),
            maximize=bool(self.maximize),
        )


@dataclass(frozen=True, eq=False)
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    weight_decay: _Value = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True


@dataclass(frozen=True, eq=False)
class RMSprop(_BuiltIn):
    """RMSprop, as `torch.optim.RMSprop`."""

    lr: _Value = 1e-2
    alpha: _Value = 0.99
    eps: _Value = 1e-8
    weight_decay: _Value = 0.0
    momentum: _Value = 0.0
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False

    _SLOTS = ("square",), {"mean": "centered", "velocity": "momentum"}

    def _coefficients(self, step: _Value, is_new: _Value) -> _Coefficients:
        c = {"step": -self.lr, "alpha": self.alpha, "1 - alpha": 1 - self.alpha, "eps": self.eps}
        c |= _unless_off(decay=self.weight_decay)
        return c | _momentum_coefficients(self.momentum, 0, is_new)

    @staticmethod
    def _formula(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: _Options,
    ) -> Tensor:
        gradient = _direction(_kept(weight, gate, c), gradient, gate, c, options)
        variance = state["square"] = _plus(
            c["alpha"] * state["square"], c["1 - alpha"], gradient.square()
        )
        if "mean" in state:
            state["mean"] = _plus(c["alpha"] * state["mean"], c["1 - alpha"], gradient)
            variance = (variance - state["mean"].square()).relu()  # Rounding may take it below 0.
        direction = gradient / (safe_sqrt(variance) + c["eps"])
        if "momentum" in c:
            direction = _next_velocity(direction, state, c)
        return _plus(weight, c["step"], direction)


@dataclass(frozen=True, eq=False)
class Muon(_BuiltIn):
    """Momentum whose steps are made nearly orthogonal, as `torch.optim.Muon`. It is for matrices.

    The Newton-Schulz iteration runs in `ns_dtype`, which is bfloat16 as in torch. None stands for
    the parameter's dtype, and gives accurate derivatives through the steps. The `ns_` settings and
    `adjust_lr_fn` are the same for all sets.

    >>> optimizer = {"*.weight": hl.optim.Muon(0.02), "*": hl.optim.AdamW()}
    """

    lr: _Value = 1e-3
    weight_decay: _Value = 0.1
    momentum: _Value = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    eps: _Value = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    _: KW_ONLY
    ns_dtype: torch.dtype | None = torch.bfloat16

    _SLOTS = ("mean",), {}
    _IS_ELEMENTWISE = False

    def _check(self, names: Container[str] | None = None) -> None:
        check_choice(
            "adjust_lr_fn", self.adjust_lr_fn or "original", ("original", "match_rms_adamw")
        )
        if not callable(self.ns_steps):
            check_count("ns_steps", self.ns_steps, 0)
        given: Any = self.ns_coefficients
        is_triple = isinstance(given, tuple | list) and len(given) == 3
        if not (callable(given) or (is_triple and all(isinstance(c, Real) for c in given))):
            raise TypeError(f"Muon's ns_coefficients must be three numbers, but got {given!r}.")
        if not (self.ns_dtype is None or getattr(self.ns_dtype, "is_floating_point", False)):
            raise TypeError(f"ns_dtype must be a floating-point dtype, but got {self.ns_dtype!r}.")
        super()._check(names)

    def _options(self) -> _Options:
        iteration = tuple(self.ns_coefficients), self.ns_steps, self.ns_dtype
        return super()._options() | {(self.adjust_lr_fn, iteration)}

    def _coefficients(self, step: _Value, is_new: _Value) -> _Coefficients:
        c = {"step": -self.lr, "momentum": self.momentum, "1 - momentum": 1 - self.momentum}
        shrink = {} if _is_off(self.weight_decay) else {"shrink": -self.lr * self.weight_decay}
        return c | shrink | {"eps": self.eps}

    @staticmethod
    def _formula(
        weight: Tensor,
        gradient: Tensor,
        gate: Tensor | None,
        state: _State,
        c: _Coefficients,
        options: _Options,
    ) -> Tensor:
        ((adjustment, iteration),) = options - {"nesterov"}
        gradient = _direction(weight, gradient, gate, c, options)
        mean = state["mean"] = state["mean"].lerp(gradient, c["1 - momentum"])
        direction = gradient.lerp(mean, c["momentum"]) if "nesterov" in options else mean
        with autocast_to(weight.device, None):
            direction = _orthogonalized(direction, c["eps"], *iteration).to(weight.dtype)
        if gate is not None:  # The iteration fills in the pruned entries.
            direction = direction * (gate != 0)
        rows, columns = weight.shape[-2:]
        if adjustment == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        if "shrink" in c:
            weight = _plus(weight, c["shrink"], weight)
        return _plus(weight, c["step"] * scale, direction)


def _orthogonalized(
    matrix: Tensor, eps: _Value, coefficients: Any, steps: int, dtype: torch.dtype | None
) -> Tensor:
    """Newton-Schulz steps X <- aX + (bG + cG²)X, with G = XXᵀ, for one matrix or a batch."""
    (a, b, c), is_tall = coefficients, matrix.shape[-2] > matrix.shape[-1]
    x = (matrix.mT if is_tall else matrix).to(dtype or matrix.dtype)
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps).to(x.dtype)
    add_product = torch.baddbmm if x.ndim == 3 else torch.addmm
    for _ in range(steps):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _direction(
    weight: Tensor, gradient: Tensor, gate: Tensor | None, c: _Coefficients, options: _Options
) -> Tensor:
    gradient = gradient if gate is None else gradient * gate
    gradient = -gradient if "maximize" in options else gradient
    return _plus(gradient, c["decay"], weight) if "decay" in c else gradient


def _kept(weight: Tensor, gate: Tensor | None, c: _Coefficients) -> Tensor:
    """The weight to decay in an adaptive step, with its pruned entries as constant zeros.

    At zero, such a step has a slope of `lr / eps`, by which their derivative would grow each time.
    """
    is_needed = gate is not None and "decay" in c and is_differentiated()
    return weight * (gate != 0) if is_needed else weight


def _momentum_coefficients(momentum: _Value, dampening: _Value, is_new: _Value) -> _Coefficients:
    """`torch.optim` leaves the velocity alone at a momentum of 0, and starts it undamped.

    Until it starts, the velocity here holds the last gradient. Only the derivative uses that, so
    that a momentum can be learned from 0.
    """
    if _is_off(momentum):
        return {}
    c, is_off = {"momentum": momentum}, momentum == 0
    if isinstance(is_new, Tensor):
        c["carried"] = momentum * (is_new == _both(is_new, is_off))
    has_started = ~is_new if isinstance(is_new, Tensor) else not is_new
    if isinstance(momentum, Tensor):
        c["is held"] = _both(is_off, has_started)
    if has_started is not False and not _is_off(dampening):
        c["1 - dampening"] = 1 - dampening * _both(momentum != 0, has_started)
    return c


def _both(a: _Value, b: _Value) -> _Value:
    """`a & b`. The native executor has no kernel for that between a tensor and a bool."""
    a, b = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(a, Tensor) and not isinstance(b, Tensor):
        return a if b else torch.zeros_like(a)
    return a & b


def _next_velocity(direction: Tensor, state: _State, c: _Coefficients) -> Tensor:
    damped = c["1 - dampening"] * direction if "1 - dampening" in c else direction
    old = state["velocity"]
    new = _plus(damped, c.get("carried", c["momentum"]), old)
    state["velocity"] = torch.where(c["is held"] != 0, old, new) if "is held" in c else new
    return new


def _unless_off(**values: _Value) -> _Coefficients:
    return {name: value for name, value in values.items() if not _is_off(value)}


def _is_off(value: _Value) -> bool:
    return not isinstance(value, Tensor) and value == 0


def _plus(tensor: Tensor, factor: _Value, other: Tensor) -> Tensor:
    """`tensor + factor * other`, in one pass."""
    if isinstance(factor, Tensor):
        return torch.addcmul(tensor, factor, other)
    return torch.add(tensor, other, alpha=factor) if factor else tensor


def _check(what: str, value: object, name: str) -> None:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"{what} must have names or globs as keys, but has {key!r}.")
            _check(f"{what}[{key!r}]", item, name)
    elif name == "betas" and isinstance(value, tuple | list):
        for beta in value:
            _check(what, beta, name)
    # A tensor is left alone: a learned one may stray, and reading it would wait for the device.
    elif not (isinstance(value, Tensor) or callable(value)):
        _check_number(what, value, name)


def _check_number(what: str, value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        fix = " These optimisers take no parameters." if name == "lr" else ""
        if isinstance(value, list | tuple) and all(isinstance(item, Real) for item in value):
            fix = " For a value for each set, pass `torch.tensor(values)`."
        fix = " Pass `torch.as_tensor(values)`." if hasattr(value, "__array__") else fix
        raise TypeError(
            f"{what} must be a number, tensor, dict or schedule, "
            f"but got {type(value).__name__}.{fix}"
        )
    number = float(value)
    if name == "eps" and not number > 0:
        raise ValueError(f"{what} must be above 0, or a zero gradient gives NaN, but got {value}.")
    if name in ("betas", "alpha") and not 0 <= number < 1:
        raise ValueError(f"{what} must be at least 0 and below 1, but got {value}.")
    if not 0 <= number < float("inf"):
        raise ValueError(f"{what} must be finite and not negative, but got {value}.")
