"""Which attributes of each kind of layer count its units."""

import inspect
from typing import Any

from torch import nn

from hyperloss import _torch
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED, is_conv1d, output_axis

NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _torch.RunningNorm)
FIXED = (nn.RNNBase, nn.RNNCellBase, nn.Bilinear, nn.EmbeddingBag)  # These cannot be resized.
SIZES = "resized"  # The buffer in which a norm may keep its numbers of units and groups.
# Attributes that repeat the width of one of their module's layers.
_INNER_WIDTHS = (
    *("all_head_size", "inner_dim", "attn_dim"),
    *("intermediate_size", "hidden_features", "ffn_dim", "d_ff"),
)
# Attributes that keep the width near a module's end, from which a new classifier is made.
_LAST_WIDTHS = ("num_features", "head_hidden_size", "in_features", "last_channel")


def key(path: str, attribute: str) -> str:
    """The state dict's key for an attribute of the submodule at `path`."""
    return f"{path}.{attribute}" if path else attribute


def is_in(path: str, outer: str) -> bool:
    """Whether a module is the `outer` one or a part of it."""
    return f"{path}.".startswith(key(outer, ""))


def are_nested(a: str, b: str) -> bool:
    return is_in(a, b) or is_in(b, a)


def is_weighted(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)) or is_conv1d(layer)


def argument_count(layer: nn.Module) -> int:
    return len(inspect.signature(layer.forward).parameters)


def names_in(forward: Any) -> tuple[str, ...]:
    """The attributes and globals that a forward's own code names."""
    return getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())


def channel_axis(layer: Any) -> int:
    """The axis of a weighted layer's input and output that counts units."""
    return -1 - len(getattr(layer, "kernel_size", ()))


def writing_axis(layer: nn.Module) -> int:
    """The axis of the weight of a weighted layer or an Embedding that counts the units it makes."""
    if isinstance(layer, nn.Embedding):
        return 1
    return 0 if getattr(layer, "groups", 1) > 1 else output_axis(layer)


def why_unsupported(layer: Any) -> str | None:
    if isinstance(layer, FIXED):
        return f"a {type(layer).__name__}, which cannot be resized"
    if (is_weighted(layer) or isinstance(layer, (*NORMS, nn.PReLU, nn.Embedding))) and any(
        getattr(layer, name, None) is not None and name not in layer._parameters
        for name in ("weight", "bias")
    ):
        return (
            "whose weights are computed. Call `unfreeze`, `pruning.make_permanent` or "
            "`remove_parametrizations` first"
        )
    if is_weighted(layer) and layer.weight.is_complex():
        return "whose weights are complex"
    return None


def width(layer: Any) -> int | None:
    """How many units a layer's attributes say that it gives."""
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.normalized_shape[0] if len(layer.normalized_shape) == 1 else None
    names = "out_features", "nf", "out_channels", "num_features", "num_channels", "embedding_dim"
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


def input_width(layer: Any) -> int | None:
    names = "in_features", "in_channels", "nx"
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


def needs_sizes(layer: Any, groups: int) -> bool:
    """Whether a norm's tensors would not show its sizes, once it has so many groups."""
    has_no_tensors = (
        getattr(layer, "weight", None) is None and getattr(layer, "running_mean", None) is None
    )
    return has_no_tensors or groups != getattr(layer, "num_groups", 0) or hasattr(layer, SIZES)


def relabel(module: nn.Module) -> None:
    """Update size attributes, such as `in_features`, to match the tensors, in every layer."""
    before = {layer: width(layer) for layer in module.modules() if is_weighted(layer)}
    inputs = {layer: input_width(layer) for layer in before}
    for layer in module.modules():
        _relabel(layer)
    for parent in module.modules():
        for name in vars(parent).keys() & _INNER_WIDTHS:
            value = vars(parent)[name]
            same = [c for c in parent.children() if type(value) is int and before.get(c) == value]
            if same:
                setattr(parent, name, width(same[0]))
        for name in vars(parent).keys() & _LAST_WIDTHS if parent not in before else ():
            inner = [layer for layer in parent.modules() if layer in before]
            value = vars(parent)[name]
            if type(value) is not int or name in names_in(parent.forward):
                continue  # What the forward reads follows as any other attribute does.
            # It may also be the width of the module's input.
            ends = [input_width(layer) for layer in inner[:1] if inputs[layer] == value] or [
                new(layer)
                for layer in inner
                for old, new in ((inputs, input_width), (before, width))
                if old[layer] == value
            ]
            vars(parent).update({name: ends[-1]} if ends else {})


def _relabel(layer: Any) -> None:
    weight = layer._parameters.get("weight")
    if isinstance(layer, (*NORMS, nn.PReLU)):
        tensor = getattr(layer, "running_mean", None) if weight is None else weight
        shape = None if tensor is None else tuple(tensor.shape)
        if hasattr(layer, SIZES):
            units, groups = getattr(layer, SIZES).tolist()
            shape = (units,)
            vars(layer).update({"num_groups": groups} if groups else {})
        for name in ("num_features", "num_channels", "num_parameters", "normalized_shape"):
            if shape and name in vars(layer):
                setattr(layer, name, shape if name == "normalized_shape" else shape[0])
    elif weight is None:
        return
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    elif isinstance(layer, nn.Embedding):
        layer.num_embeddings, layer.embedding_dim = weight.shape
    elif is_conv1d(layer):
        layer.nx, layer.nf = weight.shape
    elif isinstance(layer, (*CONVOLUTIONS, *TRANSPOSED)):
        first, second = "out_channels", "in_channels"
        first, second = (second, first) if isinstance(layer, TRANSPOSED) else (first, second)
        if layer.groups > 1:  # Groups come and go whole.
            layer.groups = len(weight) * layer.groups // getattr(layer, first)
        vars(layer).update({first: len(weight), second: weight.shape[1] * layer.groups})
