"""The layers that stand in for those which cannot run at their new size.

Users' `torch.save` files name these classes.
"""

from typing import Any

import torch
import torch.nn.functional as F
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
        output = self.given(_tensors(*args, **kwargs))
        return (output, *[None] * (self.items - 1)) if self.items else output

    def given(self, inputs: list[Tensor]) -> Tensor:
        shape = list(inputs[0].shape)
        shape[self.axis] = self.width
        constant, output = self.constant, inputs[0].new_zeros(1)
        if constant is not None:
            output = constant.to(output.dtype).view([-1] + [1] * (-1 - self.axis))
        for input in inputs:
            # A sum of nothing. It gives the layers before this one, such as the branch's norm, the
            # gradient of zero without which DistributedDataParallel would wait for them.
            if input.requires_grad and input.dim() > 0:
                output = output + input[:0].sum().to(output.dtype)
        return output.expand(shape).clone(memory_format=torch.contiguous_format)

    def __repr__(self) -> str:
        return f"Constant(width={self.width})"


def _tensors(*args: Any, **kwargs: Any) -> list[Tensor]:
    """The arguments that are tensors, and the tensors in those that are lists."""
    lists = [a if isinstance(a, list | tuple) else [a] for a in (*args, *kwargs.values())]
    return [item for items in lists for item in items if isinstance(item, Tensor)]


class TensorConstant(Constant):
    """For a module that gave one tensor. TorchScript can compile this one.

    It cannot compile `*args`, so the forward names the arguments that an attention usually gets.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(_tensors(*args, **kwargs))

    def forward(
        self, input: Any, mask: Any = None, attn_mask: Any = None, is_causal: Any = None
    ) -> Tensor:
        if torch.jit.isinstance(input, list[Tensor]):
            return self.given(input)
        assert isinstance(input, Tensor)
        return self.given([input])


class OwnConfig:
    """One layer's view of the config that all layers share, with some values of its own."""

    def __init__(self, config: Any, values: dict[str, int]) -> None:
        vars(self).update(vars(config) if isinstance(config, OwnConfig) else {"shared": config})
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "shared":
            raise AttributeError(name)
        return getattr(self.shared, name)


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

    def _weights(self) -> list[Tensor]:
        fused = self.in_proj_weight
        weights: list[Tensor] = []
        if fused is not None:
            return list(fused.tensor_split(3))
        for weight in (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            assert weight is not None
            weights.append(weight)
        return weights

    def _heads(self, x: Tensor, part: int) -> Tensor:
        """The queries, keys or values, as `[batch, heads, tokens, head_dim]`."""
        bias = self.in_proj_bias
        x = F.linear(x, self._weights()[part], None if bias is None else bias.tensor_split(3)[part])
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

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
        q, k, v = self._heads(query, 0), self._heads(key, 1), self._heads(value, 2)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only describes attn_mask, so pass that mask as well.")
        mask: Tensor | None = None
        if attn_mask is not None:
            mask = _added(
                attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (len(q), -1)), q
            )
        if key_padding_mask is not None:
            padding = _added(key_padding_mask.unsqueeze(-2).unsqueeze(-2), q)
            mask = padding if mask is None else mask + padding
        dropout, is_batched = self.dropout if self.training else 0.0, query.dim() == 3
        weights: Tensor | None = None
        if need_weights or self.num_heads == 0:
            scores = q @ k.mT * self.head_dim**-0.5
            shares = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = shares @ v
            shares = shares.mean(1).nan_to_num() if average_attn_weights else shares
            weights = shares if is_batched else shares[0]
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        flat = heads.transpose(1, 2).flatten(2)
        flat = flat[0] if not is_batched else flat if self.batch_first else flat.transpose(0, 1)
        return self.out_proj(flat), weights if need_weights else None


def _added(mask: Tensor, like: Tensor) -> Tensor:
    """A mask as what is added to the scores."""
    return (mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0.0)).to(like.dtype)
