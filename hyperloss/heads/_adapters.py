"""Writing a low-rank set as a LoRA adapter, in the files that PEFT reads."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.factored import factors_of
from hyperloss._core.factors import GATES, Factors
from hyperloss._core.inventory import Inventory, unwrapped
from hyperloss._core.layers import CONVOLUTIONS, is_conv1d
from hyperloss._core.sets import SetsLike
from hyperloss._engine import Target
from hyperloss._export import read_by_name, read_index
from hyperloss._io import storage
from hyperloss.heads._peft_limits import check_adaptable

# Transformers gives these models a random head where the checkpoint has none.
_WITH_NEW_HEAD = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)$")


@_torch.entry_point
def save_adapter(
    target: Target, sets: SetsLike, folder: storage.PathLike, index: int | None = None
) -> None:
    """Write one low-rank set as a LoRA adapter.

    `PeftModel.from_pretrained(module, folder)` then gives the set's outputs. Writing it does not
    need PEFT. An adapter on `MultiheadAttention` loads in PEFT 0.22 or newer. The head of a
    Transformers model for classification or question answering is stored whole.

    PEFT adds to a layer's output and leaves its weight alone. So a layer is refused if it is used
    in two places, does more than a plain layer, or has its `.weight` read by a parent. So is one in
    a `TransformerEncoderLayer` that can take torch's fused kernel, unless you call
    `torch.backends.mha.set_fastpath_enabled(False)`, here and wherever the adapter is used.

    Args:
        target: The module that the adapter is for.
        sets: Every parameter in them must be a low-rank change to the module's, or be unchanged.
        folder: Gets `adapter_config.json` and `adapter_model.safetensors`. It is made if need be.
        index: Which set. It may be left out if K is 1.
    """
    named, count = read_by_name(target, sets, "save_adapter")
    index, inventory = read_index(index, count), Inventory(unwrapped(target.module))
    pairs: dict[str, tuple[Tensor, Tensor]] = {}  # A and B, by the name of their layer.
    whole = _task_head(inventory, named)
    for name, value in named.items():
        if name in whole:
            whole[name] = value[index]
            continue
        factors = _change_to(inventory.tensors[name], value, index)
        if factors is None:
            raise ValueError(
                f"{name!r} is not a low-rank change to the module's own, so an adapter cannot hold "
                "it. Pass the sets of `low_rank` or a low-rank head, or use `hyperloss.to_module`."
            )
        for layer in _layers(inventory, name) if factors.rank else ():
            pairs[layer] = _pair(inventory.root.get_submodule(layer), factors.left, factors.right)
    if not pairs:
        raise ValueError("The sets hold no low-rank change. Pass those of `low_rank` or of a head.")

    modules = dict(inventory.root.named_modules(remove_duplicate=False))
    for layer in pairs:
        check_adaptable(layer, modules)
    rank = max(len(a) for a, _ in pairs.values())
    tensors, targets = {f"base_model.model.{name}": t for name, t in whole.items()}, set()
    for layer, (a, b) in _with_whole_attention(pairs, modules).items():
        parent = layer.rpartition(".")[0]
        in_attention = isinstance(modules[parent], nn.MultiheadAttention)
        targets.add(parent if in_attention else layer)
        key = "base_model.model." + (f"{parent}.base_layer.out_proj" if in_attention else layer)
        is_table = isinstance(modules[layer], nn.Embedding)
        suffix = "lora_embedding_{}" if is_table else "lora_{}.weight"
        tensors[f"{key}.{suffix.format('A')}"] = _padded(a, 0, rank)
        tensors[f"{key}.{suffix.format('B')}"] = _padded(b, 1, rank)
    root = type(inventory.root)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        # Without a version, PEFT assumes an older format and rescales MultiheadAttention adapters.
        "peft_version": "0.22.0",
        "r": rank,
        "lora_alpha": rank,
        # A regular expression, because PEFT matches the entries of a list as suffixes.
        "target_modules": "|".join(map(re.escape, sorted(targets))),
        "modules_to_save": sorted({name.partition(".")[0] for name in whole}) or None,
        "fan_in_fan_out": any(is_conv1d(modules[layer]) for layer in targets),
        "base_model_name_or_path": getattr(modules[""], "name_or_path", None) or None,
        # How PEFT's Auto classes find the model's class, whatever its task.
        "auto_mapping": {"base_model_class": root.__name__, "parent_library": root.__module__},
        "inference_mode": True,
    }
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    with storage.replacing(path / "adapter_config.json") as temporary:
        temporary.write_text(json.dumps(config, indent=2), encoding="utf-8")
        storage.write_tensors(tensors, {"format": "pt"}, path / "adapter_model.safetensors")


def _task_head(inventory: Inventory, sets: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a Transformers model's task head, which PEFT stores whole beside a LoRA."""
    root = inventory.root
    if not (_WITH_NEW_HEAD.search(type(root).__name__) and hasattr(root, "base_model_prefix")):
        return {}
    body = f"{root.base_model_prefix}."
    head = {name: t for name, t in root.state_dict().items() if not name.startswith(body)}
    return head if sets.keys() - head.keys() else {}


def _change_to(weight: Tensor, sets: Tensor, index: int) -> Factors | None:
    """One set's factors, if it is `weight` plus their product."""
    factors = factors_of(sets)
    if factors is None:
        return Factors.of(weight, []) if sets[index].equal(weight) else None
    factors = factors.map(lambda part: part[index])
    gates_and_scale = {name: getattr(factors, name) for name in (*GATES, "scale")}
    rest = Factors.of(factors.base, [])._replace(**gates_and_scale)
    # A weighted mean of adapters has the module's weight but for rounding.
    return factors if rest.dense().allclose(weight, 4 * torch.finfo(weight.dtype).eps, 0) else None


def _layers(inventory: Inventory, name: str) -> list[str]:
    """The layers that hold this weight."""
    layers = [slot.path.rpartition(".")[0] for slot in inventory.slots if slot.name == name]
    if "" in layers:
        raise ValueError("PEFT adapts submodules only. Put the layer in an `nn.Sequential`.")
    return layers


def _pair(layer: nn.Module, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    if is_conv1d(layer) or isinstance(layer, nn.Embedding):
        return left.T, right.T
    if isinstance(layer, CONVOLUTIONS):
        ones = [1] * len(layer.kernel_size)
        return right.unflatten(1, layer.weight.shape[1:]), left.reshape(*left.shape, *ones)
    return right, left


def _with_whole_attention(
    pairs: dict[str, tuple[Tensor, Tensor]], modules: dict[str, nn.Module]
) -> dict[str, tuple[Tensor, Tensor]]:
    """PEFT adapts both projections of a MultiheadAttention or neither, so add any missing one.

    The added pair has rank 0, and is later padded with zeros.
    """
    pairs = dict(pairs)
    for name, module in modules.items():
        output = f"{name}.out_proj"
        if isinstance(module, nn.MultiheadAttention) and (name in pairs or output in pairs):
            for layer, weight in ((name, module.in_proj_weight), (output, module.out_proj.weight)):
                if weight is None:
                    raise ValueError(f"PEFT cannot adapt {name!r}, whose keys have their own size.")
                pairs.setdefault(layer, (weight[:0], weight[:, :0]))
    return pairs


def _padded(factor: Tensor, axis: int, rank: int) -> Tensor:
    shape = list(factor.shape)
    shape[axis] = rank - shape[axis]
    return torch.cat([factor, factor.new_zeros(shape)], axis)
