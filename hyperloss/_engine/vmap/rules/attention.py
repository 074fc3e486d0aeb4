"""Scaled dot-product attention.

torch's fused attention kernels have no batching rule and no second derivative, and they draw their
own dropout masks. So they get the sets as part of the batch, and attention is written out only for
dropout, short sequences, the user's transforms, and a backward that is differentiated again. For a
row that a mask fills with `finfo.min`, the fused CPU kernel gives too large a gradient, as it does
in the module itself. The written-out form gives the true one.

The fast paths of `MultiheadAttention` and the Transformer layers are off under a function mode, so
hooks reproduce their contiguous output and their zeros at padded positions. Two of their quirks are
not reproduced: reading a float mask as a boolean one, and the values of a wholly padded row.
"""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._engine.autograd.node import differentiable_twice
from hyperloss._engine.devices import policy
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.random import drop
from hyperloss._torch.autocast import autocast_to, lowered

_MOST_RECORDED_WEIGHTS = 2**22
# Up to so many keys for each feature of a head, batched products are faster and take little memory.
_SHORT = 4
_ARGUMENTS = "query", "key", "value", "key_padding_mask", "need_weights", "attn_mask"


def adapt(module: nn.Module) -> None:
    if isinstance(module, nn.MultiheadAttention) and module.batch_first and not module.training:
        _torch.add_forward_hook(module, _make_contiguous, first=True)
    if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
        # Otherwise the encoder inspects the mask for its fast path before finding that path off.
        module.use_nested_tensor = False
        if module.layers:
            _torch.add_forward_hook(module.layers[-1], partial(_zero_padding, module.layers[0]))


def _allows_fast_path(layer: nn.Module, output: Tensor) -> bool:
    if layer.training or output.ndim != 3:
        return False
    if torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    trainable = any(parameter.requires_grad for parameter in layer.parameters())
    return not (torch.is_grad_enabled() and (trainable or _torch.requires_grad(output)))


def _make_contiguous(layer: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """The fast path of self-attention gives a contiguous output, and the slow one a transpose."""
    if type(layer).forward is not nn.MultiheadAttention.forward:
        return result
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    masks = (given.get(name) for name in ("key_padding_mask", "attn_mask"))
    fast = (
        given["query"] is given["key"] is given["value"]
        and not any(mask is not None and mask.is_floating_point() for mask in masks)
        and layer.in_proj_bias is not None
        and not (layer.num_heads % 2 or layer.bias_k is not None or layer.add_zero_attn)
        and _allows_fast_path(layer, result[0])
    )
    return (result[0].contiguous(), result[1]) if fast else result


def _zero_padding(first: nn.Module, _: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    """Give zeros at padded positions, wherever a TransformerEncoder's fast path would."""
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or not _allows_fast_path(first, output):
        return output
    if not _torch.is_inside_encoder():
        return output
    padded = mask != 0
    only_at_the_end = ~(padded[:, :-1] & ~padded[:, 1:]).any()
    return output.masked_fill((padded & only_at_the_end)[..., None], 0)


@rule(F.scaled_dot_product_attention, always=True)
def attention(
    mode: Mode,
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options: Any = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    drops = isinstance(dropout_p, Tensor) or dropout_p != 0
    mode.draws.operations += not drops  # As in the rule for dropout.
    if not (drops or torch.is_grad_enabled() or mode.general()):
        return op(query, key, value, attn_mask, **options)
    if mode.recording and query.shape[:-1].numel() * key.shape[-2] > _MOST_RECORDED_WEIGHTS:
        raise Unsupported("its attention weights are too large to write out")
    tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    is_short = mode.level and key.shape[-2] <= _SHORT * key.shape[-1]
    if not (drops or mode.second_order or is_short) and mode.is_plain() and _can_fuse(tensors):
        return _fused(mode, op, tensors, options)
    dropout = partial(drop, mode, p=dropout_p) if drops else lambda weights: weights
    return _written_out(dropout, *tensors, **options)


def _can_fuse(tensors: list[Tensor]) -> bool:
    query, key, value, *mask = tensors
    alike = all(t.ndim == query.ndim and t.shape[:-3] == query.shape[:-3] for t in (key, value))
    is_plain = all(_torch.is_ordinary(_torch.physical(tensor)) for tensor in tensors)
    return alike and query.ndim <= 4 and is_plain and all(2 <= m.ndim <= query.ndim for m in mask)


def _fused(mode: Mode, op: Op, tensors: list[Tensor], options: Any) -> Tensor:
    inputs = [lowered(tensor)[(None,) * (4 - tensor.ndim)] for tensor in tensors]
    batch = len(inputs[0])
    varies = any(map(mode.varies, tensors))
    for i, tensor in enumerate(inputs) if varies else ():
        is_broadcast_mask = i == 3 and len(tensor) == 1 and not mode.varies(tensor)
        if not is_broadcast_mask:
            inputs[i] = mode.for_each(tensor.expand(batch, -1, -1, -1)).flatten(0, 1)
    with _torch.below_transforms():
        output = _in_parts(partial(op, **options), inputs)
        (output,) = differentiable_twice(
            [output], inputs, lambda inputs: [_written_out(lambda x: x, *inputs, **options)]
        )
    output = mode.unstacked(output.unflatten(0, (mode.count, batch))) if varies else output
    return output[(0,) * (4 - tensors[0].ndim)]


def _in_parts(op: Op, inputs: list[Tensor]) -> Tensor:
    """`op(*inputs)`, in as many calls as the size of the batch requires on this device."""
    batch, most = len(inputs[0]), policy.most_in_attention_batch(inputs[0].device)
    if batch <= most:
        return op(*inputs)
    parts = [tensor.split(most) if len(tensor) > 1 else repeat(tensor) for tensor in inputs]
    return torch.cat(list(map(op, *parts)))


def _written_out(
    dropout: Callable[[Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
) -> Tensor:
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
        earlier = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
        causal = _as_bias(earlier, math_dtype)
        bias = causal if bias is None else bias + causal
    # A fully masked query gets zeros, as in torch, and not the NaN of an empty softmax.
    empty_rows = None
    if attn_mask is not None and bias is not None:
        empty_rows = bias.isneginf().all(-1, keepdim=True)
        bias = bias.masked_fill(empty_rows, 0)

    with autocast_to(query.device, None):
        scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        output = dropout(weights) @ value
    return (output if empty_rows is None else output.masked_fill(empty_rows, 0)).to(dtype)


def _as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, -torch.inf)
