"""The layers that stand in for those which cannot run at their new size.

Users' `torch.save` files name these classes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn


class Constant(nn.Module):
    """What is left of a module that has lost all its units: the constant that it still gave.

    Args:
        axis: The axis of the output that counts units. The others are those of the input.
        width: The size of that axis, which may be 0.
        items: If the module gave a tuple, its length. The other items are None.
    """

    constant: Tensor | None

    def __init__(self, axis: int, width: int, items: int, like: Tensor) -> None:
        super().__init__()
        self.axis, self.width, self.items = axis, width, items
        self.register_buffer("constant", like.new_zeros(width) if width else None)

    def mark_absence_of(self, name: str, weight: Tensor) -> None:
        """Keep a scalar under the name of a weight that the old module had.

        A loader that builds the old module then stops at the wrong shape. Mere missing keys would
        leave that module random, in `from_pretrained` and with `strict=False`.
        """
        *path, name = name.split(".")
        owner: nn.Module = self
        for step in path:
            owner.add_module(step, owner := nn.Module())
        owner.register_buffer(name, weight.new_zeros(()))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """The scalar's name does not matter here, and checkpoints of release 0.2 have none."""
        for key in [k for k, t in state_dict.items() if k.startswith(prefix) and not t.ndim]:
            del state_dict[key]
        state_dict.update({prefix + k: t for k, t in self.named_buffers() if not t.ndim})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        input = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor))
        shape = list(input.shape)
        shape[self.axis] = self.width
        output = input.new_zeros(shape)
        if self.constant is not None:
            output += self.constant.view(-1, *[1] * (-1 - self.axis))
        return (output, *[None] * (self.items - 1)) if self.items else output

    def __repr__(self) -> str:
        return f"Constant(width={self.width})"


class ResizedAttention(nn.MultiheadAttention):
    """A `MultiheadAttention` whose heads need not add up to `embed_dim`, as torch's own must."""

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.MultiheadAttention
            and layer.bias_k is None
            and not layer.add_zero_attn
        )

    @staticmethod
    def replace(layer: Any) -> None:
        """In place, so that hooks and references to the layer stay valid."""
        layer.__class__ = ResizedAttention
        layer._qkv_same_embed_dim = False  # Keeps TransformerEncoderLayer off its fused kernel.

    def relabel(self) -> None:
        self.embed_dim, inner = self.out_proj.weight.shape
        self.num_heads = inner // self.head_dim
        self.kdim, self.vdim = (weight.shape[1] for weight in self._weights()[1:])

    def _weights(self) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            return self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        return self.in_proj_weight.tensor_split(3)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_batched = query.ndim == 3
        axes = "t" if not is_batched else "b t" if self.batch_first else "t b"
        flat, split = f"{axes} (h d)", f"{'b' if is_batched else '1'} h t d"
        sizes = {"h": self.num_heads, "d": self.head_dim}
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.tensor_split(3)
        q, k, v = (
            rearrange(F.linear(x, weight, bias), f"{flat} -> {split}", **sizes)
            for x, weight, bias in zip((query, key, value), self._weights(), biases, strict=True)
        )
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only describes attn_mask, so pass that mask as well.")
        masks = []
        if attn_mask is not None:
            masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (len(q), -1)))
        if key_padding_mask is not None:
            masks.append(key_padding_mask[..., None, None, :])
        added = [m if m.is_floating_point() else torch.where(m, -torch.inf, 0) for m in masks]
        mask = sum(added[1:], added[0]).to(q.dtype) if added else None
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights or not self.num_heads:
            scores = q @ k.mT * self.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = weights @ v
            weights = weights.mean(1).nan_to_num() if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        output = self.out_proj(rearrange(heads, f"{split} -> {flat}"))
        return output, weights if need_weights else None
