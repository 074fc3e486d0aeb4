"""The tensor that users get for `Factors`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core import factored_operations
from hyperloss._core.derived import ReadOnly, marked
from hyperloss._core.errors import BatchingWarning, warn
from hyperloss._core.factors import Factors
from hyperloss._core.operations import AUGMENTED, METADATA, overwritten, replaced

_OWN = METADATA | {getattr(Tensor, n).__get__ for n in ("requires_grad", "grad_fn", "is_leaf")}
_LARGE = 2**26  # Building several sets of this many bytes in all is likely to be an accident.


def as_tensor(factors: Factors) -> "FactoredTensor":
    if _torch.transformed():  # torch.func can wrap only a tensor that has values.
        tensor = factors.dense().as_subclass(FactoredTensor)
    else:
        tensor = _Assemble.apply(factors, factors.base, *factors.parts().values())
    tensor.factors = factors
    return tensor


def unchanged(base: Tensor, count: int) -> "FactoredTensor":
    """`base` for each of `count` sets, which the engine shares between them."""
    return as_tensor(Factors.of(base, [count]))


def factors_of(value: object) -> Factors | None:
    return value.factors if isinstance(value, FactoredTensor) else None


class FactoredTensor(Tensor):
    """The engine computes with `factors`, and so do the `factored_operations`.

    Any other use builds the tensor, differentiably.
    """

    factors: Factors
    # The result of arithmetic is the caller's own, so a write turns it into an ordinary tensor.
    # That cannot be done for a view, or for a tensor that stands for the caller's factors.
    is_computed = False
    is_view = False

    def __repr__(self) -> str:  # type: ignore[override]
        parts = self.factors.parts()
        gates = "".join(f", {n}={parts[n].shape[1]}" for n in ("rows", "columns") if n in parts)
        return f"FactoredTensor(shape={list(self.shape)}, rank={self.factors.rank}{gates})"

    @classmethod
    @_torch.uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OWN or _only_observes(func, args):
            with _torch.ignoring_subclasses():
                return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if func is Tensor.register_hook:
            raise TypeError(
                "This set is held as factors, so it gets no gradient of its own. "
                "Register the hook on one of its `.factors`, or call `to_dense()` first."
            )
        sets_flag = name in ("requires_grad_", "detach_", "__set__")
        for tensor in args[:1] if sets_flag else overwritten(func, args, kwargs):
            _build_in_place(tensor, name)

        operation = factored_operations.TABLE.get(func)
        result = operation and operation.apply(
            *replaced((args, kwargs), FactoredTensor, factors_of)
        )
        if operation is None or result is None:
            return _with_built(func, args, kwargs)
        if isinstance(result, Tensor):
            return marked(result, _Built) if operation.is_view else result
        if args and result is factors_of(args[0]):  # A conversion that changes nothing.
            return args[0]
        is_computed = operation.computes or args[0].is_computed
        tensors = [as_tensor(f) for f in ([result] if isinstance(result, Factors) else result)]
        for tensor in tensors:
            tensor.is_computed, tensor.is_view = is_computed, operation.is_view
        return tensors[0] if isinstance(result, Factors) else tuple(tensors)


def _augmented(name: str) -> Any:
    """torch would hide the TypeError, and Python would then take `a += b` for `a = a + b`."""

    def method(self: Tensor, other: Any) -> Any:
        _build_in_place(self, name)
        return getattr(self, name)(other)

    return method


for _name in AUGMENTED:
    setattr(FactoredTensor, _name, _augmented(_name))


class _Hollow(FactoredTensor):
    """A factored tensor that has no storage, as all have outside `torch.func` transforms."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(map(factors_of, overwritten(func, args, kwargs))):
            raise RuntimeError(_Built.refusal)
        return _with_built(func, args, kwargs, lock_views=False)


class _Built(ReadOnly):
    """What would be a view of a factored tensor, if that had memory."""

    refusal = (
        "This is built from a set that is held as factors, so a write to it would not change the "
        "set. Write to the set's `.factors`, or to a copy from `clone()` or `to_dense()`."
    )


def _only_observes(func: Any, args: Any) -> bool:
    """`register_multi_grad_hook`, which `FlopCounterMode` uses, allows for a missing gradient."""
    return func is Tensor.register_hook and args[1].__module__ == torch.autograd.graph.__name__


def _with_built(func: Any, args: Any, kwargs: dict[str, Any], lock_views: bool = True) -> Any:
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name == "__get__" else name
    sources = []

    def build(tensor: FactoredTensor) -> Tensor:
        is_hollow = isinstance(tensor, _Hollow)
        sources.append(built(tensor.factors, f"`{name}`") if is_hollow else tensor)
        return sources[-1]

    args, kwargs = replaced((args, kwargs), FactoredTensor, build)
    with _torch.ignoring_subclasses() if any(map(factors_of, sources)) else nullcontext():
        result = func(*args, **kwargs)
        return _Built.with_views_locked(result, sources) if lock_views else result


def built(factors: Factors, cause: str) -> Tensor:
    size = factors.shape.numel() * factors.base.element_size()
    if size >= _LARGE and len(factors.left) > 1 and factors.parts():
        warn(
            f"{cause} builds a factored weight of shape {list(factors.shape)} in full, which takes "
            f"{size / 1e6:,.0f} MB. Pick one set first, as in `weight[k]`, or call "
            "`weight.to_dense()` to build all without this warning.",
            BatchingWarning,
        )
    return factors.dense()


def _build_in_place(tensor: object, operation: str) -> None:
    if not isinstance(tensor, FactoredTensor):
        return
    if not tensor.is_computed or (tensor.is_view and operation != "requires_grad_"):
        raise TypeError(
            f"This set is held as factors, so `{operation}` cannot change it in place. "
            "Use an operation that gives a new tensor, such as `+`, or call `to_dense()` first."
        )
    with torch.set_grad_enabled(tensor.requires_grad), _torch.ignoring_subclasses():
        dense = built(tensor.factors, f"`{operation}`")
        torch.utils.swap_tensors(tensor, dense.clone(memory_format=torch.contiguous_format))


class _Assemble(torch.autograd.Function):
    """An autograd node, so that gradients reach the factors even if code uses the tensor itself."""

    @staticmethod
    def forward(ctx: Any, factors: Factors, *tensors: Tensor) -> FactoredTensor:
        ctx.parts, ctx.scale = list(factors.parts()), factors.scale
        ctx.save_for_backward(*tensors)
        return _torch.hollow(_Hollow, factors.shape, factors.base)

    @staticmethod
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        def dense(base: Tensor, *parts: Tensor) -> Tensor:
            named = dict(zip(ctx.parts, parts, strict=True))
            factors = Factors.of(base, grad_outputs[0].shape[:1], named)
            return factors._replace(scale=ctx.scale).dense()

        return None, *torch.func.vjp(dense, *ctx.saved_tensors)[1](grad_outputs[0])
