"""Float32 matrix products on AMD processors.

There, torch's MKL leaves AVX-512 unused, and oneDNN is over twice as fast on one large product, as
in the low-rank benchmark. The choice depends on the processor and the shapes, never on timing, so
results repeat from run to run.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.walking import mark_own
from hyperloss._torch.autocast import autocast_dtype

# Fewer multiplications do not make up for the call.
_FEWEST_PRODUCTS = 2**22
# oneDNN first copies a transposed left side, which only this many columns on the right make up for.
_FEWEST_COLUMNS_TO_COPY = 256


def product(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """`addend + a @ b`, of two matrices or two equal batches of them, outside vmap's wrappers."""
    if not _onednn_is_faster(a, b):
        if addend is None:
            return a @ b
        return (torch.addmm if a.ndim == 2 else torch.baddbmm)(addend, a, b)
    with _torch.below_transforms():
        result = _Product.apply(a, b)
        return result if addend is None else result.add_(addend)


def shared_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` of tensors that are not batched, or None unless there is a faster way."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if torch.compiler.is_compiling() or not all(map(_is_plain, tensors)):
        return None
    if input.ndim < 2 or not _onednn_is_faster(rows := input.flatten(0, -2), weight.T):
        return None
    result = product(rows, weight.T, bias)
    return result if input.ndim == 2 else result.unflatten(0, input.shape[:-1])


def _onednn_is_faster(a: Tensor, b: Tensor) -> bool:
    if a.ndim != 2 or a.numel() * b.shape[-1] < _FEWEST_PRODUCTS or not _mkl_is_slow():
        return False
    plain = b.shape[:-1] == a.shape[1:] and _is_plain(a) and _is_plain(b) and _torch.only_vmap()
    # A dispatch mode, such as a FLOP counter, would not know oneDNN's operator.
    if not plain or _torch.operators_are_watched() or autocast_dtype(a.device) is not None:
        return False
    cheap = a.is_contiguous() or b.shape[1] >= _FEWEST_COLUMNS_TO_COPY
    return cheap and bool(torch.backends.mkldnn.enabled)


def _is_plain(tensor: Tensor) -> bool:
    return _torch.is_ordinary(tensor) and tensor.is_cpu and tensor.dtype == torch.float32


@cache
def _mkl_is_slow() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        mark_own(ctx)
        ctx.transposed = a.stride(-1) > 1, b.stride(-1) > 1
        for_a, for_b = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        return _torch.onednn_linear(a, b.T if b.is_contiguous() else b.T.contiguous())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (g,), (a, b) = grad_outputs, ctx.saved_tensors
        # Each gradient gets its tensor's layout, so that the passes over both stay vectorised.
        grad_a = grad_b = None
        if b is not None:
            grad_a = product(b, g.mT).mT if ctx.transposed[0] else product(g, b.mT)
        if a is not None and a.shape[1] < min(_FEWEST_COLUMNS_TO_COPY, g.shape[1]):
            grad_b = product(a.mT.contiguous(), g)  # Copying these two is less than copying `g`.
            grad_b = grad_b.mT.contiguous().mT if ctx.transposed[1] else grad_b
        elif a is not None:
            grad_b = product(g.mT, a).mT if ctx.transposed[1] else product(a.mT, g)
        return grad_a, grad_b
