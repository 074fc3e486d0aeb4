"""The tensor that users get for `Factors`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core import factored_operations
from hyperloss._core.errors import BatchingWarning, warn
from hyperloss._core.factors import Factors
from hyperloss._core.operations import METADATA, writes_first_argument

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
        if writes_first_argument(func) and args and name not in ("numpy", "__array__"):
            _build_in_place(args[0], name)
        _build_in_place(kwargs.get("out"), name)

        operation = factored_operations.TABLE.get(func)
        result = operation and operation.apply(*_replaced((args, kwargs), factors_of))
        if operation is None or result is None:
            return _with_built(func, args, kwargs)
        if isinstance(result, Tensor):
            return result
        is_computed = operation.computes or args[0].is_computed
        tensors = [as_tensor(f) for f in ([result] if isinstance(result, Factors) else result)]
        for tensor in tensors:
            tensor.is_computed, tensor.is_view = is_computed, operation.is_view
        return tensors[0] if isinstance(result, Factors) else tuple(tensors)


class _Hollow(FactoredTensor):
    """One that has no memory."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _with_built(func, args, kwargs or {})


def _only_observes(func: Any, args: Any) -> bool:
    """`register_multi_grad_hook`, which `FlopCounterMode` uses, allows for a missing gradient."""
    return func is Tensor.register_hook and args[1].__module__ == torch.autograd.graph.__name__


def _replaced(value: Any, replace: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, replace) for item in value)
    if type(value) is dict:
        return {key: _replaced(item, replace) for key, item in value.items()}
    return replace(value) if isinstance(value, FactoredTensor) else value


def _with_built(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name == "__get__" else name
    with_values = []

    def build(tensor: FactoredTensor) -> Tensor:
        if isinstance(tensor, _Hollow):
            return built(tensor.factors, f"`{name}`")
        with_values.append(tensor)
        return tensor

    args, kwargs = _replaced((args, kwargs), build)
    with _torch.ignoring_subclasses() if with_values else nullcontext():
        return func(*args, **kwargs)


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
