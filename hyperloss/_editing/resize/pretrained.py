"""Keeping the config of a Hugging Face model true after a resize, and loading such a model.

Where a config can describe the new sizes, the model gets that config, and plain `from_pretrained`
works. Otherwise the config keeps the old sizes, and lists what differs from them under `_KEY`.
"""

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import islice, product
from typing import Any

import torch
from torch import nn

from hyperloss._core.errors import listing
from hyperloss._editing.resize.attributes import HEAD_COUNT
from hyperloss._editing.resize.loading import applicable, reshape
from hyperloss._editing.resize.structure import ATTRIBUTE, records_in, removed_layers
from hyperloss._io.storage import PathLike

_KEY, _VERSION = "hyperloss_resized", 1
_INNER_WIDTH = re.compile(r"intermediate|inner|ffn|d_ff|hidden_dim|mlp_dim")
_MOST_CONFIGS = 64

Shapes = Mapping[str, tuple[int, ...]]


def load_pretrained(cls: Any, folder: PathLike, **kwargs: Any) -> nn.Module:
    """Load a Hugging Face model that was resized and then saved with `save_pretrained`.

    Args:
        cls: The model's class, or one such as `AutoModelForCausalLM`. It may be for another task,
            if only the base model was resized.
        folder: Where it was saved, or its name on a hub.
        kwargs: For `from_pretrained`, such as `dtype`.
    """
    from transformers import AutoConfig

    if isinstance(cls, nn.Module) or not hasattr(cls, "from_pretrained"):
        raise TypeError(f"cls must be a model class of Transformers, but got {cls!r}.")
    where = {
        n: v for n, v in kwargs.items() if n in ("revision", "subfolder", "token", "cache_dir")
    }
    config = (getattr(cls, "config_class", None) or AutoConfig).from_pretrained(folder, **where)
    if (saved := getattr(config, _KEY, None)) is None:
        return cls.from_pretrained(folder, **kwargs)
    if saved["version"] > _VERSION:
        raise ValueError(f"{str(folder)!r} was resized by a newer hyperloss. Upgrade to load it.")
    if hasattr(cls, "from_config"):  # An Auto class.
        with torch.device("meta"):
            cls = type(cls.from_config(config))
    records = {key: torch.tensor(r, device="cpu") for key, r in saved["records"].items()}

    def initialise(model: Any, *args: Any, **kwargs: Any) -> None:
        model.__class__ = cls
        cls.__init__(model, *args, **kwargs)
        if cls.__name__ == saved["class"]:
            return reshape(model, saved["shapes"], records)
        # For another task, all changes must lie in the base model that the two classes share.
        base = model.base_model
        prefix = "" if type(base).__name__ == saved["class"] else f"{cls.base_model_prefix}."
        if outside := [key for key in (*saved["shapes"], *records) if not key.startswith(prefix)]:
            raise ValueError(
                f"{str(folder)!r} holds a resized {saved['class']}, whose {listing(outside)} "
                f"is no part of the base model of a {cls.__name__}."
            )
        shapes, own = (
            {key.removeprefix(prefix): value for key, value in table.items()}
            for table in (saved["shapes"], records)
        )
        reshape(base, shapes, applicable(base, own))

    # Transformers builds the model and then fills it, and renames weights by the class's name.
    members = {"__init__": initialise, "__module__": cls.__module__}
    builder: Any = type(cls.__name__, (cls,), members)
    return builder.from_pretrained(folder, **kwargs)


def models_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost Hugging Face models in `module`, by name."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is not None and isinstance(module, library.PreTrainedModel):
        yield "", module
    elif library is not None:
        for name, child in module.named_children():
            yield from ((f"{name}.{path}".rstrip("."), model) for path, model in models_in(child))


def update_config(model: Any) -> None:
    """The model gets a new config, since other models may share the old one."""
    records = records_in(state := model.state_dict())
    shapes = {key: tuple(value.shape) for key, value in state.items() if key not in records}
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    vars(config).pop(_KEY, None)
    changes = None if removed_layers(records) else config_changes(model, shapes)
    if changes is not None and _has_attributes(_skeleton(model, changes), records):
        config.update(changes)
        for key in records:
            path, _, name = key.rpartition(".")
            delattr(model.get_submodule(path), name)
    else:
        before = shapes_of(_skeleton(model, {}))
        saved = {"version": _VERSION, "class": type(model).__name__}
        saved["shapes"] = {key: list(s) for key, s in shapes.items() if before.get(key) != s}
        saved["records"] = {key: record.tolist() for key, record in records.items()}
        setattr(config, _KEY, saved)
    for layer in model.modules():
        if id(vars(layer).get("config")) in copies:
            layer.config = copies[id(layer.config)]


def config_changes(model: Any, shapes: Shapes) -> dict[str, int] | None:
    """The changes to its config with which the model's class builds these shapes, if any do."""
    before = shapes_of(_skeleton(model, {}))
    if before.keys() != shapes.keys():
        return None
    sizes = {pair for key in shapes for pair in zip(before[key], shapes[key], strict=True)}
    sizes = {(old, new) for old, new in sizes if old != new}
    settings = model.config.to_dict()
    options: list[list[dict[str, int]]] = []
    for name, value in settings.items():
        if _INNER_WIDTH.search(name):  # None stands for a default, as GPT-2's `n_inner` does.
            widths = sorted({new for old, new in sizes if value in (old, None)})
            options.append([{}, *({name: width} for width in widths)])
    heads = {n: v for n, v in settings.items() if HEAD_COUNT.search(n) and type(v) is int}
    size = next((vars(m)["head_dim"] for m in model.modules() if "head_dim" in vars(m)), None)
    options.append([{}])
    for share in sorted({Fraction(new, old) for old, new in sizes}):
        if heads and all((count * share).denominator == 1 for count in heads.values()):
            fewer = {name: int(count * share) for name, count in heads.items()}
            options[-1] += [fewer, fewer | {"head_dim": size}] if size else [fewer]
    for parts in islice(product(*options), _MOST_CONFIGS):
        changes = {name: value for part in parts for name, value in part.items()}
        if shapes_of(_skeleton(model, changes)) == shapes:
            return changes
    return None


def shapes_of(model: nn.Module | None) -> dict[str, tuple[int, ...]]:
    state = {} if model is None else model.state_dict()
    return {
        key: tuple(value.shape)
        for key, value in state.items()
        if key not in records_in({key: value})
    }


def _skeleton(model: Any, changes: Mapping[str, int]) -> nn.Module | None:
    """A model without values, from the changed config as it would be read from a file."""
    try:
        config = type(model.config).from_dict(model.config.to_dict() | dict(changes))
        with torch.device("meta"):
            return type(model)(config)
    except Exception:  # Each class has its own checks, and its own errors.
        return None


def _has_attributes(model: Any, records: Mapping[str, torch.Tensor]) -> bool:
    for key, record in records.items():
        path, _, name = key.rpartition(".")
        value = getattr(model.get_submodule(path), name.removeprefix(ATTRIBUTE), None)
        if (list(value) if isinstance(value, tuple) else value) != record.tolist():
            return False
    return True
