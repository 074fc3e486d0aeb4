"""Making a module's layers and attributes fit its tensors, after a resize or before a load.

What the tensors' shapes do not show is kept in integer buffers, called records, so that it travels
in the state dict:

- `resized`, on a norm: its numbers of units and of groups.
- `resized_<attribute>`: the new value of an attribute, such as `num_heads`.
- `resized_config_<attribute>`: likewise, for one that the layer reads from a shared config.
- `resized_first_heads`: the layer's forward is rewritten, and it was made with so many heads.
- `resized_away`: the layer is now a `Constant`, with these arguments.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._editing.resize import layers
from hyperloss._editing.resize.replacements import (
    Constant,
    OwnConfig,
    ResizedAttention,
    TensorConstant,
)
from hyperloss._editing.resize.rewriting import rewrite

AWAY = f"{layers.SIZES}_away"
ATTRIBUTE = f"{layers.SIZES}_"  # Before the attribute's name.
OF_CONFIG, FIRST_HEADS = "config_", "first_heads"


def records_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The entries of a state dict that are records."""
    return {
        key: value
        for key, value in state.items()
        if f"{key.rpartition('.')[2]}_".startswith(ATTRIBUTE)
        and isinstance(value, Tensor)
        and value.dtype == torch.long
    }


def removed_layers(records: Mapping[str, Tensor]) -> list[str]:
    return [key.removesuffix(f".{AWAY}") for key in records if key.endswith(f".{AWAY}")]


def removed_prefixes(records: Mapping[str, Tensor]) -> tuple[str, ...]:
    """The prefixes that the removed layers have in a state dict."""
    return tuple(f"{path}." for path in removed_layers(records))


def attribute_of(layer: nn.Module, record: str) -> Any:
    """The present value of the attribute that a record of this name sets, or None."""
    name = record.removeprefix(ATTRIBUTE)
    if name.startswith(OF_CONFIG):
        return getattr(vars(layer).get("config"), name.removeprefix(OF_CONFIG), None)
    return getattr(layer, name, None)


def restructure(module: nn.Module, records: Mapping[str, Tensor], is_draft: bool = False) -> None:
    """Act on the records and keep them, and then relabel every layer. New Constants hold zeros.

    In a draft, which is never saved, they hold nothing under the names of the weights that went.
    """
    for path in removed_layers(records):
        old = module.get_submodule(path)
        if not isinstance(old, Constant):
            axis, width, items = records[layers.key(path, AWAY)].tolist()
            name, weight = max(reversed([*old.named_parameters()]), key=lambda pair: pair[1].ndim)
            new = (Constant if items else TensorConstant)(axis, width, items, weight.detach())
            if not is_draft:
                new.mark_absence_of(name, weight.detach())
            new.train(old.training)
            for parent in list(module.modules()):
                parent._modules.update({n: new for n, c in parent._modules.items() if c is old})
    layers_and_records = [(*key.rpartition(".")[::2], record) for key, record in records.items()]
    for path, name, record in layers_and_records:
        layer = module.get_submodule(path)
        device = next(layer.parameters(), next(module.parameters(), record)).device
        layer.register_buffer(
            name, record.to("cpu" if device.type == "meta" else device, copy=True)
        )
    layers.relabel(module)
    for path, name, record in layers_and_records:
        layer, attribute = module.get_submodule(path), name.removeprefix(ATTRIBUTE)
        if attribute == FIRST_HEADS:
            rewrite(layer, int(record))
        elif attribute.startswith(OF_CONFIG):
            own = {attribute.removeprefix(OF_CONFIG): int(record)}
            vars(layer)["config"] = OwnConfig(layer.config, own)
        elif name not in (layers.SIZES, AWAY):
            setattr(layer, attribute, type(getattr(layer, attribute))(record.tolist()))
    _replace_attention(module)


def replace_all_attention(module: nn.Module) -> nn.Module:
    """Turn each MultiheadAttention of a copy into a `ResizedAttention`, to record or resize it."""
    for layer in filter(ResizedAttention.can_replace, module.modules()):
        ResizedAttention.replace(layer)
    return module


def _replace_attention(module: nn.Module) -> None:
    """Replace each MultiheadAttention that no longer suits torch's own code, and relabel it."""
    beside_constants = {
        child
        for parent in module.modules()
        if any(isinstance(child, Constant) for child in parent.children())
        for child in parent.children()
    }
    layer: Any
    for layer in module.modules():
        if ResizedAttention.can_replace(layer):
            keys = [w.shape[1] for w in (layer.k_proj_weight, layer.v_proj_weight) if w is not None]
            is_as_made = set(layer.out_proj.weight.shape) == {layer.embed_dim}
            keys_fit = keys in ([], [layer.kdim, layer.vdim])
            if not (is_as_made and keys_fit) or layer in beside_constants:
                ResizedAttention.replace(layer)
        if isinstance(layer, ResizedAttention):
            layer.relabel()
    for layer in module.modules():
        is_encoder = isinstance(layer, nn.TransformerEncoder)
        if is_encoder and any(isinstance(part, ResizedAttention) for part in layer.modules()):
            layer.use_nested_tensor = False  # Only torch's fused kernel takes nested tensors.
