"""What makes two calls alike enough to share a plan or a record.

A key holds shapes, types and code objects, and never a tensor or a function. So a cached
plan keeps none of the user's data alive, and a lambda that is made anew at each step still hits.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.call import Call
from hyperloss._engine.devices import policy
from hyperloss._engine.losses import Supervised
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._engine.trace.tape import specification
from hyperloss._torch.autocast import autocast_dtype


def function_key(call: Call) -> tuple[Any, ...]:
    """What calls have in common if they only differ in their data."""
    return call.is_loss, call.update is None, torch.is_grad_enabled(), _of(call.fn, 3, False, len)


def plan_key(call: Call, is_rough: bool) -> tuple[Any, ...]:
    """Everything that shapes the work of one set. K is no part of it.

    If it `is_rough`, lengths up to the same power of two count as one, and need no new trials.
    """
    arguments, stacked = call.arguments, call.stacked.items()
    shape = _rough_shape if is_rough else tuple
    shared = [leaf for i, leaf in enumerate(arguments.leaves) if i not in arguments.per_set]
    return (
        call.is_loss,
        call.update is not None and call.update.exact,
        call.answers,
        _of(call.fn, shape=shape),
        tuple([(k, _of_tensor(t, shape, 1)[:3], call.requires_grad(k)) for k, t in stacked]),
        tuple([(name, _of_tensor(base)) for name, base in call.bases.items()]),
        arguments.node,
        arguments.keywords,
        tuple([_of(leaf, shape=shape) for leaf in shared]),
        tuple([_of_tensor(tensor) for tensor in call.inventory.tensors.values()]),
        call.blueprint.modes,
        torch.is_grad_enabled(),
        autocast_dtype(call.device),
        _torch.transformed(),
        _torch.transforms(),
        call.count > 1,
        torch.get_num_threads(),
    )


def record_key(call: Call) -> tuple[Any, ...]:
    """What a check of the code cannot see, and what tells calls apart that would not share a tape.

    It leaves out Python numbers, since a tape can take those that change as inputs.
    """
    trained = call.update.trained if call.update else ()
    parameters, arguments = call.inventory.parameters, call.arguments
    shared = [leaf for i, leaf in enumerate(arguments.leaves) if i not in arguments.per_set]
    selected = map(parameters.__getitem__, call.layout.shapes)
    per_set = [
        (k, t.shape[1:], t.stride()[1:], t.dtype, t.requires_grad or k in trained)
        for k, t in call.stacked.items()
    ]
    return (
        call.is_loss,
        call.keeps_writes,
        call.randomness,
        repr(call.answers),  # As text, so that 1 is not 1.0, and `lengths` finds no integer in it.
        call.update and (call.update.exact, call.hoists),
        _of(call.fn, numbers=False),
        tuple(per_set),
        tuple([(k, specification(t), t is parameters[k]) for k, t in call.bases.items()]),
        tuple([leaf.shape for leaf in shared if type(leaf) is Tensor and not leaf.is_nested]),
        tuple([(p.dtype, p.requires_grad, p.stride()) for p in selected]),
        call.blueprint.modes,
        call.device,
        policy.threads_per_set(call.count),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        _torch.default_device(),
        autocast_dtype(call.device),
    )


@lru_cache(maxsize=1024)
def _rough_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple([size if size < 2 else 2 ** (size - 1).bit_length() for size in sizes])


def _of_tensor(tensor: Tensor, shape: Any = tuple, skip: int = 0) -> tuple[Any, ...]:
    sizes = None if tensor.is_nested else shape(tensor.shape[skip:])
    return sizes, tensor.dtype, tensor.device, tensor.requires_grad


def _of(value: Any, depth: int = 3, numbers: bool = True, shape: Any = tuple) -> Any:
    if isinstance(value, Tensor):
        return _of_tensor(value, shape)
    if isinstance(value, bool) or (numbers and isinstance(value, int)):
        return value  # These may be switches or sizes. Floats rarely are.
    if depth == 0:
        return type(value)
    head: Any = type(value)
    parts: list[Any] = []
    if isinstance(value, FunctionType):
        head = value.__code__
        if value.__module__ == "torch.nn.functional":
            return head
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        parts = [*cell_values(value), *(value.__defaults__ or ())]
        parts += [part for part in named if isinstance(part, Tensor)]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts = [value.__func__]
    elif isinstance(value, Supervised):
        return _of(value.criterion, depth - 1, numbers, shape)
    return head, *[_of(part, depth - 1, numbers, shape) for part in parts]
