"""The kinds of Python object that guards can vouch for."""

import builtins
import collections
import functools
import operator
import types
import weakref
from typing import Any

import numpy as np
import torch

_C: Any = torch._C
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags.

_CONSTANTS = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
# Most specific first. An instance of a Python class holds nothing but one of these and attributes.
BASES: tuple[Any, ...] = (
    *(collections.OrderedDict, collections.defaultdict, dict, tuple, list, collections.deque),
    *(set, frozenset, types.SimpleNamespace, types.ModuleType, property, str, int, float, object),
)
C_FUNCTIONS = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
# These hand on a value that is held elsewhere, or compute one from their arguments.
_STATELESS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, np.ufunc),
    type(collections.namedtuple("Pair", "a").a),  # type: ignore[attr-defined]
)
# These reach attributes by names that are computed.
BY_ANY_NAME = frozenset(
    "getattr setattr delattr hasattr vars dir __dict__ __getattribute__ __getattr__ "  # noqa: SIM905
    "__setattr__ __delattr__ format format_map MATCH_CLASS".split()
)
# These reach objects that no name leads to.
INTROSPECTION = frozenset(
    "__globals__ __closure__ __code__ __defaults__ __kwdefaults__ __subclasses__ __mro__ "  # noqa: SIM905
    "__bases__ __reduce__ __reduce_ex__ __getstate__ __traceback__ gi_frame IMPORT_NAME".split()
)
_PURE = {
    *map(
        vars(builtins).get,
        """abs all any bool callable chr complex dict divmod enumerate filter float frozenset int
        isinstance issubclass iter len list map max min next object ord pow range repr reversed
        round set slice sorted str sum super tuple type zip""".split(),  # noqa: SIM905
    ),
    *BASES,
    *(functools.partial, functools.reduce, operator.itemgetter, types.FunctionType, weakref.ref),
    *(torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo),
    *(_C.TensorBase, _C._TensorMeta, _C._disabled_torch_function_impl),
    _C._disabled_torch_dispatch_impl,
    # What these ask of torch is the same for all calls of a kind.
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.is_inference_mode_enabled),
    *(torch.get_default_dtype, _C._get_tracing_state, _C._is_tracing, _C._log_api_usage_once),
    *(_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic),
    _C._is_key_in_tls,  # Behind `torch.compiler.is_compiling`, from torch 2.16.
}
# torch's own operators are on the tape, or among the calls on shared tensors.
_PURE_MODULES = ("math", "cmath", "_operator", "torch._C._nn", "torch._C._linalg")
_PURE_MODULES += ("torch._C._special", "torch._C._fft")  # type: ignore[assignment]


def is_constant(value: Any) -> bool:
    """Whether it is immutable, and the same as any other for which `same` holds."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    return type(value) in _CONSTANTS or issubclass(type(value), np.number | np.bool_)


def same(value: Any, constant: Any) -> bool:
    """Unlike `==`, this tells 1 from True and 0.0 from -0.0, and takes NaN to be NaN."""
    if type(value) is not type(constant):
        return False
    if type(value) is tuple:
        return len(value) == len(constant) and all(map(same, value, constant))
    return repr(value) == repr(constant)


def is_pure(value: Any) -> bool:
    """Whether it is a function or class in C that has no state and no effect outside torch."""
    if isinstance(value, _STATELESS):
        return True
    if isinstance(value, type):
        return value in _PURE or issubclass(value, BaseException) or value.__module__ == "itertools"
    if type(value) is not types.BuiltinFunctionType:
        return False
    module = value.__self__.__name__ if type(value.__self__) is types.ModuleType else None
    is_operator = value.__qualname__.startswith("_VariableFunctionsClass.")
    return is_operator or module in _PURE_MODULES or value in _PURE


def is_python_class(cls: type) -> bool:
    """Whether it was made by a `class` statement, so that it adds no state in C."""
    is_mutable = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_mutable and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType
