"""What makes two calls alike enough to share a plan.

A signature holds shapes, types and code objects, and never a tensor or a function. So a cached
plan keeps none of the user's data alive, and a lambda that is made anew at each step still hits.
"""

from collections.abc import Hashable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.compact import Compact
from hyperloss._engine.call import Job
from hyperloss._engine.losses import Supervised
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._torch.autocast import autocast_dtype


def signature(job: Job) -> tuple[Any, ...]:
    """Everything that shapes the work of one set. K is no part of it."""
    arguments = job.arguments
    return (
        job.is_loss,
        _of(job.fn),
        tuple([(k, _of_tensor(v, skip=1)) for k, v in job.stacked.items() if k not in job.parts]),
        tuple([(name, _of_compact(form)) for name, form in job.compact.items()]),
        len(job.opening),
        arguments.node,
        tuple([_of(leaf) for i, leaf in enumerate(arguments.leaves) if i not in arguments.per_set]),
        tuple([_of_tensor(tensor) for tensor in job.inventory.tensors.values()]),
        tuple([(type(m), m.training) for m in job.inventory.modules.values()]),
        torch.is_grad_enabled(),
        autocast_dtype(job.device),
        _torch.transformed(),
        _torch.transforms(),
    )


def _of_compact(form: Compact) -> Hashable:
    """Sizes count only roughly, since no two sparse masks keep the same number of entries."""
    parts = [(p.shape[1:].numel().bit_length(), p.requires_grad) for p in form.parts().values()]
    return _of_tensor(form.base), *parts


def _of_tensor(tensor: Tensor, skip: int = 0) -> Hashable:
    shape = None if tensor.is_nested else tensor.shape[skip:]
    return shape, tensor.dtype, tensor.device, tensor.requires_grad


def _of(value: Any, depth: int = 3) -> Any:
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, bool | int):  # These may be sizes or switches. Floats rarely are.
        return value
    if depth == 0:
        return type(value)
    head: Any = type(value)
    parts: list[Any] = []
    if isinstance(value, FunctionType):
        head = value.__code__
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        parts = [*cell_values(value), *(value.__defaults__ or ())]
        parts += [part for part in named if isinstance(part, Tensor)]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts = [value.__func__]
    elif isinstance(value, Supervised):
        parts = [value.criterion]
    return head, *(_of(part, depth - 1) for part in parts)
