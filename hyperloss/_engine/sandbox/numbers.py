"""Python numbers that differ between the sets of a tile, such as a dropout rate.

The code gets a `Number` in the place of each. That holds a tensor, and stands in for a float or an
int wherever the tensor gives the same result: in arithmetic, and in the torch functions below. For
any other use, it asks a question, such as "is it above 0?" or "what is it?". The call then starts
again, in groups of sets that have the same answers.
"""

import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._core.numerics import widest_float
from hyperloss._core.settings import is_number
from hyperloss._engine import structure

# A setting's name, a constant, or the name of an operator followed by its operands.
Expression = Any

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_NEED_THE_VALUE = (
    "float int index complex round trunc floor ceil hash repr str format array reduce reduce_ex "
    "floordiv rfloordiv mod rmod divmod rdivmod and rand or ror xor rxor lshift rlshift rshift "
    "rrshift invert"
)
_MODE: ContextVar["_NumberMode | None"] = ContextVar("mode", default=None)


class NeedsAnswers(BaseException):
    """The call must start again, once the value of each of these expressions is known."""

    def __init__(self, questions: list[Expression]) -> None:
        self.questions = questions


def value_of(expression: Expression, settings: Mapping[str, Any]) -> Any:
    """Evaluate `expression` for one set, in Python's arithmetic. None if that raises."""
    if not isinstance(expression, tuple):
        return settings[expression] if isinstance(expression, str) else expression
    try:
        return getattr(operator, expression[0])(*(value_of(e, settings) for e in expression[1:]))
    except (ArithmeticError, TypeError):
        return None


def names_in(expression: Expression) -> list[str]:
    if isinstance(expression, tuple):
        return [name for operand in expression[1:] for name in names_in(operand)]
    return [expression] if isinstance(expression, str) else []


class Number:
    """A float or an int with a value for each set."""

    __slots__ = ("expression", "is_int", "tensor")

    def __init__(self, expression: Expression, tensor: Tensor, is_int: bool) -> None:
        self.expression, self.tensor, self.is_int = expression, tensor, is_int

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass of float would let C code read one set's value."""
        return int if self.is_int else float

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and hasattr(self.__class__, name):
            _need_values(self)
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this, torch hands a call to the mode before it tries to read the number."""
        _need_values(*args, *(kwargs or {}).values())

    def __bool__(self) -> bool:
        return self != 0

    def __pos__(self) -> "Number":
        return self

    def __neg__(self) -> "Number":
        return _operate("mul", self, -1)

    def __abs__(self) -> "Number":
        return Number(("abs", self.expression), _widened(self).abs(), self.is_int)


def _operate(name: str, a: Any, b: Any) -> Any:
    """One of Python's operators, of which at least one operand is a `Number`."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return _elementwise(getattr(operator, name), a, b)
    if not all(type(x) is Number or is_number(x) for x in (a, b)):
        if name in ("eq", "ne") and any(x is None or type(x) is str for x in (a, b)):
            return name == "ne"
        _need_values(a, b)
    expression = name, *(x.expression if type(x) is Number else x for x in (a, b))
    if name in _COMPARISONS:
        answers = _mode().answers
        if expression not in answers:
            _ask([expression])
        return _need_values(a, b) if answers[expression] is None else answers[expression]
    is_int = isinstance(a, int) and isinstance(b, int) and name != "truediv"
    # Here Python would raise, or give another type than a tensor does.
    if (name == "truediv" and b == 0) or (name == "pow" and (is_int or a <= 0)):
        _need_values(a, b)
    return Number(expression, getattr(operator, name)(_widened(a), _widened(b)), is_int)


def _widened(value: Any) -> Any:
    if type(value) is not Number:
        return float(value)
    return value.tensor.to(widest_float(value.tensor.device))


def _need_values(*values: Any) -> NoReturn:
    numbers = [leaf for leaf in structure.flatten(values)[0] if type(leaf) is Number]
    _ask([name for number in numbers for name in names_in(number.expression)])


def _ask(questions: list[Expression]) -> NoReturn:
    _mode().questions += questions  # C code may swallow the exception.
    raise NeedsAnswers(questions)


def _mode() -> "_NumberMode":
    if (mode := _MODE.get()) is None:
        raise RuntimeError(
            "This number differs between the sets, and has outlived their call. Return it from "
            "the function that you pass to `map`, or read it from the sets."
        )
    return mode


def _add_operators() -> None:
    def method(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
        return lambda a, b: _operate(name, b, a) if is_reflected else _operate(name, a, b)

    for name in (*_ARITHMETIC, *_COMPARISONS):
        setattr(Number, f"__{name}__", method(name, False))
    for name in _ARITHMETIC:
        setattr(Number, f"__r{name}__", method(name, True))
    for name in _NEED_THE_VALUE.split():
        setattr(Number, f"__{name}__", lambda *args, **_: _need_values(*args))


_add_operators()


def call_with_numbers(
    names: list[str], answers: Mapping[Any, Any], fn: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    """`fn(*args, **kw)`, for a module that has a `Number` for each of `names`."""
    token = _MODE.set(mode := _NumberMode(names, answers))
    try:
        with mode:
            result = fn(*args, **kw)
        if any(type(leaf) is Number for leaf in structure.flatten(result)[0]):
            _need_values(result)
    finally:
        _MODE.reset(token)
        if mode.questions:
            raise NeedsAnswers(mode.questions)
    return result


class _NumberMode(TorchFunctionMode):
    """Turns each `Number` into a tensor before the engine's other modes see the call."""

    def __init__(self, names: list[str], answers: Mapping[Any, Any]) -> None:
        super().__init__()
        self.names, self.answers, self.questions = names, answers, list[Expression]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.register_hook or _torch.is_custom_function_call(func):
            _ask(self.names)  # A backward of the user's may read any of them, after the call.
        given = [*args, *kwargs.values()]
        if Number not in map(type, given):
            lists = [value for value in given if type(value) in (list, tuple)]
            if lists and Number in map(type, structure.flatten(lists)[0]):
                _need_values(lists)
            return func(*args, **kwargs)
        if func in _ENTERED:
            with self:
                return _torch.enter(func, types, args, kwargs)
        return _RULES[func](func, *args, **kwargs) if func in _RULES else _need_values(args, kwargs)


def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Call `op` with each number as a tensor, keeping the dtype that Python's numbers give."""
    given = (*args, *kwargs.values())
    tensors = [t for t in given if isinstance(t, Tensor) and t.dtype != torch.bool]
    others = [x for x in given if not (isinstance(x, Tensor) or x is None)]
    is_usual = all(type(x) is Number or is_number(x) for x in others)
    has_floats = any(isinstance(x, float) for x in others)
    if not is_usual or len({t.dtype for t in tensors}) > 1 or "out" in kwargs:
        _need_values(given)
    if "alpha" in kwargs and op not in _ACTIVATIONS.values():  # It cannot be a tensor.
        _need_values(given)
    if tensors and tensors[0].is_floating_point():
        dtype = tensors[0].dtype
    elif has_floats and not any(t.is_complex() for t in tensors):
        dtype = torch.get_default_dtype()
    else:
        _need_values(given)
    wide = torch.promote_types(dtype, torch.float32)  # In which torch's kernels compute.
    if dtype != wide and op.__name__.strip("_") in ("pow", "softplus", *_COMPARISONS):
        _need_values(given)  # These round otherwise in half precision, or under autocast.
    like = next(x for x in given if type(x) is Number).tensor

    def converted(value: Any) -> Any:
        if type(value) is Number or is_number(value):
            return _as_tensor(value, wide, like)
        return value.to(wide) if any(value is t for t in tensors) else value

    result = op(*map(converted, args), **{key: converted(value) for key, value in kwargs.items()})
    return result.to(dtype) if result.is_floating_point() else result


def _as_tensor(value: Any, dtype: torch.dtype, like: Tensor) -> Tensor:
    if type(value) is Number:
        return value.tensor.to(dtype)
    return torch.full((), value, dtype=dtype, device=like.device)


def _in_place(out_of_place: Any, op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not tensor.is_floating_point():
        _need_values(args, kwargs)
    return tensor.copy_(_elementwise(out_of_place, tensor.clone(), *args, **kwargs))


def _rate(name: str, position: int, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Pass the argument `name` as a tensor, which the vmap rule of `op` accepts there."""
    given = dict(enumerate(args)) | kwargs
    key = name if name in kwargs else position
    if any(type(value) is Number for k, value in given.items() if k != key):
        _need_values(args, kwargs)
    like = next(value for value in given.values() if isinstance(value, Tensor))
    given[key] = given[key].tensor.to(torch.promote_types(like.dtype, torch.float32))
    return op(*map(given.get, range(len(args))), **{k: given[k] for k in kwargs})


def _recurrent(op: Any, *args: Any) -> Tensor:
    """A packed sequence takes two arguments, which moves the dropout rate one place on."""
    return _rate("dropout", 5 if isinstance(args[3], bool) else 6, op, *args)


def _by_formula(formula: Any, op: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not input.is_floating_point():
        _need_values(args, kwargs)
    if not kwargs.pop("inplace", False):
        return _elementwise(formula, input, *args, **kwargs)
    return _in_place(formula, op, input, *args, **kwargs)


def _softplus(x: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    is_linear = x * beta > threshold
    return torch.where(is_linear, x, (x * beta).masked_fill(is_linear, 0).exp().log1p() / beta)


def _filled(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """With a value for each set, `masked_fill` has no batching rule."""
    return torch.where(mask, value, x)


# Each has torch's derivative at its corners too.
_ACTIVATIONS = {
    F.leaky_relu: lambda x, negative_slope: torch.where(x > 0, x, x * negative_slope),
    F.elu: lambda x, alpha: torch.where(x > 0, x, alpha * x.clamp(max=0).expm1()),
    F.celu: lambda x, alpha: torch.where(x > 0, x, alpha * (x.clamp(max=0) / alpha).expm1()),
    F.softplus: _softplus,
}
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_ELEMENTWISE = (
    "add sub mul div true_divide pow lt le gt ge eq ne clamp clip clamp_min clamp_max where lerp"
)
# These are written in Python, with the functions above.
_ENTERED = (F.multi_head_attention_forward, F.gumbel_softmax)
_RULES: dict[Any, Any] = {op: partial(_by_formula, f) for op, f in _ACTIVATIONS.items()}
_RULES |= {getattr(F, name): partial(_rate, "p", 1) for name in _DROPOUTS.split()}
_RULES[F.scaled_dot_product_attention] = partial(_rate, "dropout_p", 4)
_RULES |= dict.fromkeys([torch.masked_fill, Tensor.masked_fill], partial(_by_formula, _filled))
_RULES |= dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrent)
_RULES[F.cross_entropy] = partial(_rate, "label_smoothing", 7)
for _name in _ELEMENTWISE.split():
    _spellings = (torch, _name), (Tensor, _name), (Tensor, f"__{_name}__")
    _RULES |= {getattr(*pair): _elementwise for pair in _spellings if hasattr(*pair)}
    if hasattr(Tensor, f"{_name}_"):
        _RULES[getattr(Tensor, f"{_name}_")] = partial(_in_place, getattr(Tensor, _name))
