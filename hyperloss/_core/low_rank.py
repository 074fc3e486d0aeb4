"""A tensor that is held as factors, for low-rank sets."""

from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.compact import Factors
from hyperloss._core.operations import METADATA, writes_first_argument

_NATIVE = frozenset(
    [getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")]
)


def low_rank(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The `[K, *base.shape]` tensor `base + left @ right`, without building it."""
    factors = Factors(base, left.to(base.dtype), right.to(base.dtype))
    if _torch.transformed():  # torch.func cannot wrap the subclass.
        return factors.dense()
    tensor = _Assemble.apply(*factors)
    tensor.factors = factors
    return tensor


def unchanged(base: Tensor, count: int) -> Tensor:
    """`base` for each of `count` sets, which the engine shares between them."""
    empty = base.new_empty(count, 0, 0)
    return low_rank(base, empty, empty)


class LowRankTensor(Tensor):
    """The engine computes with `factors`. Any other use materialises the tensor, differentiably.

    `detach`, `clone` and indexing several sets keep it factored. It cannot be changed in place.
    """

    factors: Factors

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LowRankTensor(shape={list(self.shape)}, rank={self.factors.rank})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA or func in _NATIVE or _only_observes(func, args):
            with _torch.ignoring_subclasses():
                return func(*args, **(kwargs or {}))
        first = args[0] if args else None
        if isinstance(first, cls) and not kwargs:
            base, left, right = first.factors
            if func is Tensor.detach:
                return low_rank(base.detach(), left.detach(), right.detach())
            if func is Tensor.clone:
                return low_rank(base, left.clone(), right.clone())
            if func is Tensor.__getitem__ and _indexes_sets(rows := args[1]):
                picked = Factors(base, left[rows], right[rows])
                return low_rank(*picked) if picked.left.ndim == 3 else picked.dense()
        name = getattr(func, "__name__", "")
        writes = isinstance(first, cls) and writes_first_argument(func)
        if (writes and name not in ("numpy", "__array__")) or isinstance(
            (kwargs or {}).get("out"), cls
        ):
            raise TypeError(
                f"A low-rank set is held as factors, so `{name}` cannot change it in place. "
                "Use an operation that gives a new tensor, such as `+`."
            )
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(
            *_materialized(args),
            **{key: _materialized(value) for key, value in (kwargs or {}).items()},
        )


def _only_observes(func: Any, args: Any) -> bool:
    """`register_multi_grad_hook`, which `FlopCounterMode` uses, allows for a missing gradient."""
    return func is Tensor.register_hook and args[1].__module__ == torch.autograd.graph.__name__


def _indexes_sets(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.ndim <= 1
    return type(index) in (int, slice) or (type(index) is list and set(map(type, index)) == {int})


def _materialized(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_materialized, value))
    return value.factors.dense() if isinstance(value, LowRankTensor) else value


class _Assemble(torch.autograd.Function):
    """An autograd node, so that gradients reach the factors even if code uses the tensor itself."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, left: Tensor, right: Tensor) -> LowRankTensor:
        ctx.save_for_backward(left, right)
        return _torch.hollow(LowRankTensor, (len(left), *base.shape), base)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,), (left, right) = grad_outputs, ctx.saved_tensors
        if not left.shape[-1]:
            return grad_output.sum(0), None, None
        matrices = grad_output.flatten(2)
        return grad_output.sum(0), matrices @ right.mT, left.mT @ matrices
