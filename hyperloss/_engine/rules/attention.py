"""Scaled dot-product attention.

torch's fused attention kernels have no batching rule, no second derivative and no gradient for a
learned mask, and they draw their own dropout masks. The fast paths of `MultiheadAttention` and the
Transformer layers need no rule: torch turns them off under a function mode.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss._engine.rules.dropout import drop
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._torch.autocast import autocast_to, lowered


def adapt(module: nn.Module) -> None:
    if isinstance(module, nn.TransformerEncoder):
        # Otherwise the encoder inspects the mask for its fast path before finding that path off.
        module.use_nested_tensor = False


@rule(F.scaled_dot_product_attention, always=True)
def attention(
    mode: Mode,
    op: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not (dropout_p or torch.is_grad_enabled() or mode.general()):
        return op(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)

    dtype = lowered(query).dtype
    math_dtype = torch.promote_types(dtype, torch.float32)
    query, key, value = (lowered(tensor).to(math_dtype) for tensor in (query, key, value))
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))

    bias = attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = _as_bias(bias, math_dtype)
    if is_causal:
        shape = (query.shape[-2], key.shape[-2])
        causal = _as_bias(
            torch.ones(shape, dtype=torch.bool, device=query.device).tril(), math_dtype
        )
        bias = causal if bias is None else bias + causal
    # A fully masked query gets zeros, as in torch, and not the NaN of an empty softmax.
    empty_rows = (
        None if attn_mask is None or bias is None else bias.isneginf().all(-1, keepdim=True)
    )
    if empty_rows is not None and bias is not None:
        bias = bias.masked_fill(empty_rows, 0)

    with autocast_to(query.device, None):
        scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        output = drop(mode, weights, dropout_p) @ value
    return (output if empty_rows is None else output.masked_fill(empty_rows, 0)).to(dtype)


def _as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, -torch.inf)
