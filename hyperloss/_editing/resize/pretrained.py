"""Keeping the config of a Hugging Face model true after a resize, and loading such a model.

Where a config can describe the new sizes, the model gets that config, and plain `from_pretrained`
works. Otherwise the config keeps the old sizes, and gets an entry `_KEY` with the format's version,
the model's class, the shapes that differ, and the records that `structure` describes.
"""

import copy
import math
import re
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._editing.resize.attributes import EXPERT_COUNT
from hyperloss._editing.resize.loading import applicable, reshape
from hyperloss._editing.resize.replacements import Constant, OwnConfig
from hyperloss._editing.resize.rewriting import HEAD_COUNT
from hyperloss._editing.resize.structure import AWAY, attribute_of, records_in, removed_layers
from hyperloss._io.storage import PathLike

_KEY, _VERSION = "hyperloss_resized", 1
_INNER_WIDTH = re.compile(r"intermediate|inner|ffn|d_ff|hidden_dim|mlp_dim")
_WRAPPED = re.compile(r".*\.(?=(base_layer|original_module)\.)")
_MOST_CONFIGS = 64  # How many changed configs are tried, to find one that gives the new shapes.
# The arguments of `from_pretrained` that say where files come from, and what code may run.
_SOURCE = (
    "revision",
    "subfolder",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
    "proxies",
)
_CODE = "trust_remote_code", "code_revision"

Shapes = Mapping[str, tuple[int, ...]]


@_torch.entry_point
def load_pretrained(cls: Any, folder: PathLike, **kwargs: Any) -> nn.Module:
    """Load a Hugging Face model that was resized and then saved with `save_pretrained`.

    A folder that lacks any of the saved model's weights is refused.

    Args:
        cls: The model's class, or one such as `AutoModelForCausalLM`. It may be for another task,
            if only the base model was resized.
        folder: Where it was saved, or its name on a hub.
        kwargs: For `from_pretrained`, such as `dtype`.
    """
    from transformers import AutoConfig

    if isinstance(cls, nn.Module) or not hasattr(cls, "from_pretrained"):
        raise TypeError(f"cls must be a model class of Transformers, but got {cls!r}.")
    source, code = ({n: kwargs[n] for n in names if n in kwargs} for names in (_SOURCE, _CODE))
    if config_class := getattr(cls, "config_class", None):
        config = config_class.from_pretrained(folder, **source)
    else:
        config = AutoConfig.from_pretrained(folder, **source, **code)
    saved = getattr(config, _KEY, None)
    if saved is not None:
        _check_entry(saved, folder)
        if hasattr(cls, "from_config"):  # An Auto class.
            with torch.device("meta"):
                cls = type(cls.from_config(config, **code))
            kwargs.pop("code_revision", None)
        cls = _resizing(cls, saved, folder)
    model, report = cls.from_pretrained(folder, **kwargs | {"output_loading_info": True})
    _check_loaded(model, report, config, folder)
    if saved is not None:
        _allocate_cache_late(model)
    # torch's grouped product needs rows of whole 16 bytes, which a mask of one's own may not leave.
    stacks = [p for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name]
    if any(size * p.element_size() % 16 for p in stacks for size in p.shape[1:]):
        model.set_experts_implementation("eager")
    return (model, report) if kwargs.get("output_loading_info") else model  # type: ignore[return-value]


def _check_entry(saved: Any, folder: PathLike) -> None:
    try:
        if saved["version"] > _VERSION:
            raise ValueError(
                f"{str(folder)!r} was resized by a newer hyperloss. Upgrade to load it."
            )
        widths = (record[1] for key, record in saved["records"].items() if key.endswith(AWAY))
        largest = max([0, *map(math.prod, saved["shapes"].values()), *widths])
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"The {_KEY!r} in the config of {str(folder)!r} is damaged.") from error
    # Transformers would make the tensor before it compares shapes. An entry takes a bit at least.
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    if files and largest > 8 * sum(file.stat().st_size for file in files):
        raise ValueError(
            f"The config of {str(folder)!r} claims a weight with {largest:,} entries, "
            "which its files are too small to hold."
        )


def _check_loaded(model: Any, report: Mapping[str, Any], config: Any, folder: PathLike) -> None:
    """Only weights that the saved model did not have, such as a new task's head, may be new."""
    prefix = f"{model.base_model_prefix}."
    name = (config.architectures or [""])[0]
    cls: Any = type(model)
    if name != cls.__name__:
        cls = getattr(sys.modules["transformers"], name, None)
    had = {key.removeprefix(prefix) for key in shapes_of(_skeleton(cls, config, {}))}
    resized = {key.removeprefix(prefix) for key in getattr(config, _KEY, {}).get("shapes", ())}
    lost = [key for key in report["missing_keys"] if key.removeprefix(prefix) in had | resized]
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    lost += [key for key in mismatched if key.removeprefix(prefix) in resized]
    if lost:
        raise ValueError(
            f"{str(folder)!r} has no fitting weights for {listing(sorted(lost))}, which would be "
            "left random. Is it damaged, or is its config from another model?"
        )


def _resizing(cls: Any, saved: Mapping[str, Any], folder: PathLike) -> Any:
    """A subclass whose instances are of `cls`, and start with the saved shapes."""
    records = {key: torch.tensor(r, device="cpu") for key, r in saved["records"].items()}

    def initialise(model: Any, *args: Any, **kwargs: Any) -> None:
        model.__class__ = cls
        cls.__init__(model, *args, **kwargs)
        resize(model)
        # Folders of release 0.2 lack the scalars that mark removed layers.
        removed = [(path, m) for path, m in model.named_modules() if isinstance(m, Constant)]
        marks = [
            f"^{re.escape(n)}$" for p, m in removed for n, t in m.named_buffers(p) if not t.ndim
        ]
        ignored = model._keys_to_ignore_on_load_missing or ()
        model._keys_to_ignore_on_load_missing = {*ignored, *marks}

    def resize(model: Any) -> None:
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
    return type(cls.__name__, (cls,), members)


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
    records, shapes = records_in(model.state_dict()), shapes_of(model)
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    vars(config).pop(_KEY, None)
    changes = None if removed_layers(records) else config_changes(model, shapes)
    if changes is not None and _has_attributes(
        _skeleton(type(model), model.config, changes), records
    ):
        config.update(changes)
        for key in records:
            path, _, name = key.rpartition(".")
            delattr(layer := model.get_submodule(path), name)
            if isinstance(vars(layer).get("config"), OwnConfig):
                layer.config = layer.config.shared
    else:
        before = shapes_of(_skeleton(type(model), model.config, {}))
        saved = {"version": _VERSION, "class": type(model).__name__}
        saved["shapes"] = {key: list(s) for key, s in shapes.items() if s and before.get(key) != s}
        saved["records"] = {key: record.tolist() for key, record in as_merged(records).items()}
        setattr(config, _KEY, saved)
        _allocate_cache_late(model)
    for layer in model.modules():
        own = vars(layer).get("config")
        table, key = (
            (vars(own), "shared") if isinstance(own, OwnConfig) else (vars(layer), "config")
        )
        if id(table.get(key)) in copies:
            table[key] = copies[id(table[key])]


def _allocate_cache_late(model: Any) -> None:
    """Make `generate` size a static cache by the first keys that it gets, and not by the config."""
    if hasattr(model, "_get_static_cache_init_shape"):
        model._get_static_cache_init_shape = type(None)


def update_generation(model: Any, cuts: Mapping[str, list[tuple[int, list[int]]]]) -> None:
    """Renumber the heads that Whisper's timestamps come from. `cuts` is as from a `Draft`."""
    old = getattr(getattr(model, "generation_config", None), "alignment_heads", None)
    if not old:
        return
    names = {layer: name for name, layer in model.named_modules()}
    places: dict[tuple[int, int], list[int]] = {}
    attentions = enumerate(block.encoder_attn for block in model.get_decoder().layers)
    staying = [pair for pair in attentions if not isinstance(pair[1], Constant)]
    for place, (number, layer) in enumerate(staying):
        sources = [s for axis, s in cuts.get(f"{names[layer]}.out_proj.weight", ()) if axis == 1]
        for head in range(layer.out_proj.in_features // layer.head_dim):
            column = head * layer.head_dim
            for source in reversed(sources):
                column = source[column] if column >= 0 else column
            places[number, column // layer.head_dim] = [place, head]
    kept = [places[layer, head] for layer, head in old if (layer, head) in places]
    model.generation_config = copy.deepcopy(model.generation_config)
    # If none is left, those of the later layers stand in, as for a model whose heads are not known.
    model.generation_config.alignment_heads = kept or [*places.values()][len(places) // 2 :]


def config_changes(model: Any, shapes: Shapes) -> dict[str, int] | None:
    """The changes to its config with which the model's class builds these shapes, if any do."""
    before = shapes_of(_skeleton(type(model), model.config, {}))
    if before.keys() != shapes.keys():
        return None
    sizes = {pair for key in shapes for pair in zip(before[key], shapes[key], strict=True)}
    sizes = {(old, new) for old, new in sizes if old != new}
    settings = model.config.to_dict()
    options: list[list[dict[str, int]]] = []
    for name, value in settings.items():
        # None stands for a default, as GPT-2's `n_inner` does.
        if _INNER_WIDTH.search(name) or (EXPERT_COUNT.search(name) and value):
            widths = sorted({new for old, new in sizes if value in (old, None)})
            options.append([{}, *({name: width} for width in widths)])
    heads = {n: v for n, v in settings.items() if HEAD_COUNT.search(n) and type(v) is int}
    size = next((vars(m)["head_dim"] for m in model.modules() if "head_dim" in vars(m)), None)
    size = None if isinstance(getattr(type(model.config), "head_dim", None), property) else size
    options.append([{}])
    for share in sorted({Fraction(new, old) for old, new in sizes}):
        for counts in (heads, {n: count for n, count in heads.items() if "key_value" not in n}):
            if counts and all((count * share).denominator == 1 for count in counts.values()):
                fewer = {name: int(count * share) for name, count in counts.items()}
                more = [fewer, fewer | {"head_dim": size}] if size else [fewer]
                options[-1] += [option for option in more if option not in options[-1]]
    for parts in islice(product(*options), _MOST_CONFIGS):
        changes = {name: value for part in parts for name, value in part.items()}
        if shapes_of(_skeleton(type(model), model.config, changes)) == shapes:
            return changes
    return None


def shapes_of(model: nn.Module | None) -> dict[str, tuple[int, ...]]:
    state = {} if model is None else model.state_dict()
    records = records_in(state)
    return as_merged(
        {key: tuple(value.shape) for key, value in state.items() if key not in records}
    )


def as_merged(state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are left once PEFT's adapters are merged, by the keys they then have."""
    wrappers = tuple({found[0] for key in state if (found := _WRAPPED.match(key))})
    own = re.compile(r"\.(base_layer|original_module)(?=\.)")
    return {
        own.sub("", k): v for k, v in state.items() if own.search(k) or not k.startswith(wrappers)
    }


def _skeleton(cls: Any, config: Any, changes: Mapping[str, int]) -> nn.Module | None:
    """A model without values, from the changed config as it would be read from a file."""
    try:
        config = type(config).from_dict(config.to_dict() | dict(changes))
        with torch.device("meta"):
            return cls(config)
    except Exception:  # Each class has its own checks, and its own errors.
        return None


def _has_attributes(model: Any, records: Mapping[str, torch.Tensor]) -> bool:
    for key, record in records.items():
        path, _, name = key.rpartition(".")
        value = attribute_of(model.get_submodule(path), name)
        if (list(value) if isinstance(value, tuple) else value) != record.tolist():
            return False
    return True
