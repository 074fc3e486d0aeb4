"""Copies of a module that take no memory for their parameters.

A *borrowed* copy has Parameter objects of its own, over the original's memory. So its weights are
never written in place: `change` gives one a new value. A *lazy* change keeps only a function, which
computes the weight whenever the forward reads it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import copy_module
from hyperloss._core.operations import tensors_in

# Attributes of a borrowed Parameter.
_COMPUTE = "compute"  # Its function. The Parameter itself then has only the shape and dtype.
_OWNED = "is_owned"  # The forward writes to parameters, so each copy needs memory of its own.
_LAZY = "may_be_lazy"
_ORIGIN = "origin"  # On a computed weight: its Parameter.


class _ComputingParameters(dict[str, Any]):
    """Replaces a layer's `_parameters`, so that reading `layer.weight` computes a lazy weight."""

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return parameter if parameter is None else value_of(parameter)


def borrow(module: nn.Module, lazy: bool = False) -> nn.Module:
    """A copy whose parameters need no gradients. With `lazy`, its matrices change lazily."""
    copies: dict[int, Any] = {}
    for old in module.parameters():
        if type(old) is nn.Parameter:
            is_foreign = old.is_inference() != torch.is_inference_mode_enabled()
            data = old.data.clone() if _OWNED in vars(old) or is_foreign else old.data
            new = copies[id(old)] = nn.Parameter(data, requires_grad=False)
            vars(new).update({k: v for k, v in vars(old).items() if k in (_COMPUTE, _OWNED)})
    copy = copy_module(module, copies).requires_grad_(False)
    for layer in copy.modules() if lazy else ():
        if not isinstance(layer, torch.jit.ScriptModule):
            vars(layer)["_parameters"] = _ComputingParameters(layer._parameters)
            for parameter in layer.parameters(recurse=False):
                vars(parameter)[_LAZY] = parameter.ndim > 1 and _OWNED not in vars(parameter)
    return copy


def borrow_for(module: nn.Module, run: Callable[[nn.Module], object]) -> nn.Module:
    """A borrowed copy after `run(copy)`. If `run` writes to a parameter, it is a deep copy."""
    copy = borrow(module)
    before = [_torch.memory_key(parameter) for parameter in copy.parameters()]
    try:
        with _Guard(set(before)):
            run(copy)
        if before == [_torch.memory_key(parameter) for parameter in copy.parameters()]:
            return copy
    except _Written:
        pass
    copy = copy_module(module).requires_grad_(False)
    for parameter in copy.parameters():
        vars(parameter)[_OWNED] = True
    run(copy)
    return copy


class _Written(BaseException):
    pass


class _Guard(_torch.OperatorMode):
    def __init__(self, memory: set[int]) -> None:
        super().__init__()
        self.memory = memory

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(_torch.written_arguments(op, args, kwargs or {})):
            if _torch.memory_key(tensor) in self.memory:
                raise _Written
        return op(*args, **(kwargs or {}))


def value_of(tensor: Tensor) -> Tensor:
    if _COMPUTE not in vars(tensor):
        return tensor
    value: Tensor = vars(tensor)[_COMPUTE]()
    vars(value)[_ORIGIN] = tensor
    return value


def origin_of(value: Tensor) -> Tensor:
    """The reverse of `value_of`."""
    origin: Tensor = vars(value).get(_ORIGIN, value)
    return origin


def change(
    tensor: Tensor,
    function: Callable[[Tensor], Tensor],
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Give a copy's tensor the value `function(value)`, of this shape and dtype if those differ."""
    data, earlier = tensor.data, vars(tensor).get(_COMPUTE)
    replace(tensor, lambda: function(data if earlier is None else earlier()), shape, dtype)


def multiply(tensor: Tensor, factor: Tensor) -> None:
    change(tensor, lambda value: value.clone().mul_(factor))


def replace(
    tensor: Tensor,
    compute: Callable[[], Tensor],
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """As `change`, for a value that does not depend on the present one."""
    if not vars(tensor).get(_LAZY):
        return assign(tensor, compute())
    vars(tensor)[_COMPUTE] = compute
    tensor.data = tensor.new_zeros((), dtype=dtype).expand(tensor.shape if shape is None else shape)


def assign(tensor: Tensor, value: Tensor) -> None:
    vars(tensor).pop(_COMPUTE, None)
    tensor.data = value.contiguous()


def in_float32(module: nn.Module) -> nn.Module:
    """A lazy copy in which half-precision tensors are float32."""
    copy = borrow(module, lazy=True)
    for tensor in (*copy.parameters(), *copy.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            change(tensor, Tensor.float, dtype=torch.float32)
    return copy
