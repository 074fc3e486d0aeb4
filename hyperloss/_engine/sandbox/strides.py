"""Giving tensors the strides that they have in a single model.

Strides decide whether `reshape` and `contiguous` copy, and whether `view` works. A rule or vmap may
give a result other strides than torch's own kernel would. Those are found by running that kernel
once, on zeros.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.recent import Recent
from hyperloss._engine import structure
from hyperloss._engine.devices import policy
from hyperloss._engine.sandbox.placeholder import Placeholder

Strides = tuple[int, ...]
_OPTIONS = structure.ATOMS | {torch.Size, torch.layout, torch.memory_format, type(...)}
_BY_OUTLINE = Recent()  # What `_strides_in_torch` gave for the first sizes that had each outline.


def outermost_first(strides: Strides) -> list[int]:
    """The axes, in their order in memory. An expanded tensor counts as contiguous."""
    axes = range(len(strides))
    return list(axes) if 0 in strides else sorted(axes, key=lambda axis: -strides[axis])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def span(shape: Sequence[int], strides: Strides) -> int:
    """How many elements of memory lie from a tensor's first to its last, inclusive."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def unexpanded(tensor: Tensor) -> Tensor:
    """A view without the repeats along expanded axes."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    sizes = [
        size if step else min(size, 1) for size, step in zip(tensor.shape, strides, strict=True)
    ]
    return tensor.as_strided(sizes, strides)


def laid_out(tensor: Tensor, strides: Strides) -> Tensor:
    """`tensor`, or a copy if its last axes do not have these strides."""
    lead, own = tensor.ndim - len(strides), tensor.stride()
    if own[lead:] == strides or all(
        size == 1 or a == b
        for size, a, b in zip(tensor.shape[lead:], own[lead:], strides, strict=True)
    ):
        return tensor
    order = [*range(lead), *(lead + axis for axis in outermost_first(strides))]
    return tensor.permute(order).contiguous().permute(inverse(order))


def as_in_torch(
    result: Any, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], any_size: bool = False
) -> Any:
    """The `result` of a call, with the strides that torch would give it.

    Args:
        any_size: Whether the CPU's kernel orders the axes in the same way for all sizes. It then
            need not run again for each new batch length.
    """
    several = isinstance(result, tuple) and any(isinstance(part, Tensor) for part in result)
    if not (several or isinstance(result, Tensor)):
        return result
    try:
        described = _describe((args, tuple(kwargs.items())))[1:]  # type: ignore[index]
    except TypeError:
        return result
    results = list(result) if several else [result]
    outline = (func, _outline(described, [])) if any_size else None
    if outline is None or (found := _BY_OUTLINE.get(outline)) is None:
        found = _strides_in_torch(func, *described)
        if outline is not None and found:
            _BY_OUTLINE.put(outline, found)
    for i, (part, strides) in enumerate(zip(results, found, strict=False)):
        if strides is None or not isinstance(part, Tensor) or part.ndim != len(strides):
            continue
        if not (any_size and _is_dense(part.shape, part.stride(), outermost_first(strides))):
            results[i] = laid_out(part, strides)
    return type(result)(results) if several else results[0]


class _Example(NamedTuple):
    shape: torch.Size
    strides: Strides
    dtype: torch.dtype
    device: torch.device


def _describe(value: Any) -> Hashable:
    cls: Any = type(value)
    if cls in _OPTIONS:
        return cls, value
    if cls in (tuple, list):
        return cls, *map(_describe, value)
    if cls is slice:
        return cls, *map(_describe, (value.start, value.stop, value.step))
    if cls is Placeholder:
        return _describe(value.held.base)
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return _Example(value.shape, value.stride(), value.dtype, value.device)
    raise TypeError(f"There is no example of a {cls.__name__}.")


def _outline(described: Any, widths: list[int]) -> Hashable:
    """A cache key for `described` that leaves out the sizes of dense CPU tensors.

    It keeps the order of their axes, and which have fewer than two entries. Attention chooses its
    kernel by whether the last axes are equal, so `widths` collects those.
    """
    if type(described) is not _Example:
        is_nested = type(described) is tuple and described[0] not in _OPTIONS
        return tuple([_outline(part, widths) for part in described]) if is_nested else described
    shape, strides, dtype, device = described
    if not (shape and device.type == "cpu" and _is_dense(shape, strides, outermost_first(strides))):
        return described
    widths.append(shape[-1])
    sizes = [min(size, 2) for size in shape]
    return *sizes, *outermost_first(strides), dtype, widths.index(shape[-1])


def _is_dense(shape: Sequence[int], strides: Strides, order: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def _example(described: Any, made: list[Tensor]) -> Any:
    if type(described) is _Example:
        shape, strides, dtype, device = described
        zeros = torch.zeros(max(span(shape, strides), 0), dtype=dtype, device=device)
        made.append(zeros)
        return zeros.as_strided(shape, strides)
    cls, *parts = described
    if cls in _OPTIONS:
        return parts[0]
    parts = [_example(part, made) for part in parts]
    return slice(*parts) if cls is slice else cls(parts)


@lru_cache(maxsize=128)
def _strides_in_torch(func: Callable[..., Any], args: Any, kwargs: Any) -> list[Strides | None]:
    """The strides of each result of `func` on zeros, or None for a view of an argument."""
    made: list[Tensor] = []
    with _torch.plain_torch():
        try:
            args, kwargs = _example(args, made), dict(_example(kwargs, made))
            with policy.seeded_generators(0, made[0].device if made else torch.device("cpu")):
                result = func(*args, **kwargs)
        except Exception:  # Zeros do not suit it, as with a matrix inverse.
            return []
        given = set(map(_torch.memory_key, made))
        return [
            part.stride()
            if isinstance(part, Tensor)
            and _torch.is_strided(part)
            and _torch.memory_key(part) not in given
            else None
            for part in (result if isinstance(result, tuple) else [result])
        ]
