"""Float32 matrix products on AMD processors.

There, torch's MKL leaves AVX-512 unused. oneDNN is over twice as fast on one large product, and the
fused kernel's product on a batch of small ones. The choice depends on the processor and the shapes,
never on timing, so results repeat from run to run.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.backward.attach import mark_own
from hyperloss._engine.native import product as kernel
from hyperloss._torch.autocast import autocast_dtype

# Fewer multiplications do not make up for the call.
_FEWEST_PRODUCTS = 2**22
# oneDNN first copies a transposed left side, which only this many columns on the right make up for.
_FEWEST_COLUMNS_TO_COPY = 256
# The kernel holds a panel of this many rows in the second-level cache, and fills this many lanes.
_DEEPEST, _NARROWEST = 2048, 8

Multiply = Callable[[Tensor, Tensor], Tensor]


def product(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """`addend + a @ b`, of two matrices or two equal batches of them, outside vmap's wrappers."""
    if (multiply := _faster_way(a, b)) is None:
        if addend is None:
            return a @ b
        return (torch.addmm if a.ndim == 2 else torch.baddbmm)(addend, a, b)
    with _torch.below_transforms():
        result = _Product.apply(a, b, multiply)
        return result if addend is None else result.add_(addend)


def shared_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` of tensors that are not batched, or None unless there is a faster way."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if torch.compiler.is_compiling() or not all(map(_is_plain, tensors)):
        return None
    if input.ndim < 2 or _faster_way(rows := input.flatten(0, -2), weight.T) is None:
        return None
    result = product(rows, weight.T, bias)
    return result if input.ndim == 2 else result.unflatten(0, input.shape[:-1])


def _faster_way(a: Tensor, b: Tensor) -> Multiply | None:
    if a.numel() * b.shape[-1] < _FEWEST_PRODUCTS or not _mkl_is_slow():
        return None
    fits = a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    plain = fits and _is_plain(a) and _is_plain(b) and _torch.only_vmap()
    # A dispatch mode, such as a FLOP counter, would know neither way.
    watched = _torch.operators_are_watched() and not _torch.is_recording()
    if not plain or watched or autocast_dtype(a.device) is not None:
        return None
    if a.ndim == 2:
        cheap = a.is_contiguous() or b.shape[1] >= _FEWEST_COLUMNS_TO_COPY
        return _by_onednn if cheap and torch.backends.mkldnn.enabled else None
    suits = min(a.shape[1], b.shape[2]) >= _NARROWEST and a.shape[2] <= _DEEPEST
    if not (suits and len(a) >= torch.get_num_threads() and kernel.is_available()):
        return None
    return kernel.bmm_operator() if _torch.is_recording() else kernel.bmm


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    return _torch.onednn_linear(a, b.T if b.is_contiguous() else b.T.contiguous())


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
    def forward(ctx: Any, a: Tensor, b: Tensor, multiply: Multiply) -> Tensor:
        mark_own(ctx)
        ctx.turned = a.stride(-1) > 1, b.stride(-1) > 1
        for_a, for_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
        return multiply(a, b)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (g,), (a, b) = incoming, ctx.saved_tensors
        # Each gradient gets its tensor's layout, so that the passes over both stay vectorised.
        in_a = in_b = None
        if b is not None:
            in_a = product(b, g.mT).mT if ctx.turned[0] else product(g, b.mT)
        if a is not None:
            in_b = product(g.mT, a).mT if ctx.turned[1] else product(a.mT, g)
        return in_a, in_b, None
