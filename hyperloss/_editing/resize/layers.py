"""Which tensors and attributes of each kind of layer count its units."""

from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED, output_axis

WEIGHTED = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)
MIXING = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)  # Each output depends on other units too.
_PER_UNIT = (_torch.RunningNorm, nn.PReLU)
SIZES = "resized"  # The buffer in which a norm may keep its numbers of units and groups.


class Place(NamedTuple):
    """An axis that indexes units: a layer's inputs or outputs, or an axis of a bare parameter."""

    name: str
    side: Literal["in", "out"] | int


def is_depthwise(layer: Any) -> bool:
    return 1 < getattr(layer, "groups", 1) == layer.in_channels == layer.out_channels


def mixes_inputs(layer: nn.Module) -> bool:
    """Whether the layer makes units of its own, instead of passing each one through."""
    return isinstance(layer, WEIGHTED) and not is_depthwise(layer)


def axes(module: nn.Module, place: Place) -> dict[str, int]:
    """Tensor name -> axis, for each tensor of `module` that `place` indexes."""
    if isinstance(place.side, int):
        return {place.name: place.side}
    layer: Any = module.get_submodule(place.name)
    check_supported(place.name, layer)
    if isinstance(layer, nn.Embedding):
        by_attribute = {"weight": 1}
    elif mixes_inputs(layer):
        outputs = output_axis(layer)
        by_attribute = (
            {"weight": outputs, "bias": 0} if place.side == "out" else {"weight": 1 - outputs}
        )
    elif isinstance(layer, nn.PReLU) and layer.num_parameters == 1:
        by_attribute = {}
    else:
        by_attribute = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], 0)
    prefix = f"{place.name}." if place.name else ""
    return {
        prefix + key: axis
        for key, axis in by_attribute.items()
        if getattr(layer, key, None) is not None
    }


def check_supported(name: str, layer: Any) -> None:
    if not isinstance(layer, (*WEIGHTED, *MIXING, *_PER_UNIT, nn.Embedding)):
        problem = f"a {type(layer).__name__}, which cannot be resized"
    elif getattr(layer, "groups", 1) != 1 and not is_depthwise(layer):
        problem = "a grouped convolution, which cannot be resized unless it is depthwise"
    elif len(getattr(layer, "normalized_shape", ())) > 1:
        problem = "a norm over several axes, which cannot be resized"
    elif any(
        getattr(layer, key, None) is not None and key not in layer._parameters
        for key in ("weight", "bias")
    ):
        problem = (
            "whose weights are computed. Call `unfreeze`, `pruning.make_permanent` or "
            "`remove_parametrizations` first"
        )
    else:
        return
    raise ValueError(f"The resize reaches {name!r}, {problem}.")


def width(layer: Any, side: str = "out") -> int | None:
    """How many units a layer has on that side. None if it takes any number."""
    if isinstance(layer, nn.PReLU):
        return layer.num_parameters if layer.num_parameters > 1 else None
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.normalized_shape[-1]
    keys = f"{side}_features", f"{side}_channels", "num_features", "num_channels", "embedding_dim"
    return next((getattr(layer, key) for key in keys if hasattr(layer, key)), None)


def remember(layer: Any, units: int, groups: int) -> None:
    """Store a norm's sizes in its state dict, if its tensors' shapes do not determine them."""
    has_no_tensors = (
        getattr(layer, "weight", None) is None and getattr(layer, "running_mean", None) is None
    )
    regrouped = groups != getattr(layer, "num_groups", 0)
    if isinstance(layer, (*MIXING, *_PER_UNIT)) and (
        has_no_tensors or regrouped or hasattr(layer, SIZES)
    ):
        device = next(layer.parameters(), torch.empty(0)).device
        layer.register_buffer(SIZES, torch.tensor([units, groups], device=device))


def relabel(layer: Any) -> None:
    """Update a layer's size attributes, such as `in_features`, to match its tensors."""
    weight = layer._parameters.get("weight")
    if isinstance(layer, WEIGHTED) and weight is not None:
        outputs, inputs = weight.shape[:2]
        if isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = outputs, inputs
        elif is_depthwise(layer):
            layer.out_channels = layer.in_channels = layer.groups = outputs
        elif isinstance(layer, TRANSPOSED):
            layer.in_channels, layer.out_channels = outputs, inputs * layer.groups
        else:
            layer.out_channels, layer.in_channels = outputs, inputs * layer.groups
    elif isinstance(layer, nn.Embedding) and weight is not None:
        layer.num_embeddings, layer.embedding_dim = weight.shape
    elif isinstance(layer, (*MIXING, *_PER_UNIT)):
        tensor = getattr(layer, "running_mean", None) if weight is None else weight
        shape = None if tensor is None else tuple(tensor.shape)
        if hasattr(layer, SIZES):
            units, groups = getattr(layer, SIZES).tolist()
            shape = (units,)
            vars(layer).update({"num_groups": groups} if groups else {})
        for key in ("num_features", "num_channels", "num_parameters", "normalized_shape"):
            if shape and key in vars(layer):
                setattr(layer, key, shape if key == "normalized_shape" else shape[0])
