"""Loading the checkpoint of a resized module into a fresh one."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.structure import (
    ATTRIBUTE,
    AWAY,
    FIRST_HEADS,
    attribute_of,
    records_in,
    removed_prefixes,
    restructure,
)
from hyperloss._editing.surgery import Change, commit, in_the_modules_mode

_MOST_REPEATED = 2**28  # The bytes that an expanded tensor may stand for.
_IMAGE_SIZES = 32, 28, 224, 64, *range(4, 25)  # Of the made-up inputs, in the order of trying.


@in_the_modules_mode
def load_resized(module: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Load the checkpoint of a resized module into a fresh one of its class; return `module`.

    Each tensor takes the shape that it has in the checkpoint. Make the optimiser afterwards. A
    checkpoint whose layers do not fit each other is refused, and the module is then unchanged.

    >>> hl.load_resized(nn.Linear(4, 8), nn.Linear(2, 3).state_dict())
    Linear(in_features=2, out_features=3, bias=True)
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, but got {type(state_dict).__name__}.")
    records = applicable(module, records_in(state_dict))
    gone = removed_prefixes(records)
    own, theirs = (
        {key for key in s if not key.startswith(gone)} for s in (module.state_dict(), state_dict)
    )
    if mismatched := sorted((own ^ theirs) - records.keys()):
        raise ValueError(f"Only one of the module and the checkpoint has {listing(mismatched)}.")
    shapes = {key: getattr(state_dict[key], "shape", None) for key in own - records.keys()}
    # A rehearsal, which takes no memory whatever sizes the checkpoint claims.
    fresh, resized = _without_values(module), _without_values(module)
    outlines = {key: _on_meta(key, value) for key, value in state_dict.items()}
    try:
        reshape(resized, shapes, records)
        resized.load_state_dict(outlines | records)
    except (RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"The checkpoint does not fit this module. {error}") from error
    _check_fit(fresh, resized)
    with uninterrupted():
        reshape(module, shapes, records)
        module.load_state_dict(state_dict)
    return module


def _on_meta(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if not value.is_sparse and value.nbytes > value.untyped_storage().nbytes() + _MOST_REPEATED:
        raise ValueError(f"{key!r} claims a shape of {list(value.shape)}, but has few values.")
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def reshape(module: nn.Module, shapes: Mapping[str, Any], records: Mapping[str, Tensor]) -> None:
    """Give the module these shapes, by key of its state dict, with zeros where they are new."""
    inventory, changes = Inventory(module), {}
    for key, old in module.state_dict().items():
        if key not in shapes or not isinstance(old, Tensor):
            continue
        if (shape := tuple(shapes[key] or ())) == old.shape:
            continue
        name = inventory.aliases.get(key, "")
        if len(shape) != old.ndim or not name or isinstance(inventory.owners[name], layers.FIXED):
            raise ValueError(
                f"No resize turns {key!r}, of shape {list(old.shape)}, into the checkpoint's."
            )
        if layers.is_weighted(inventory.owners[name]) and shape[2:] != old.shape[2:]:
            raise ValueError(f"{key!r} has another kernel size in the checkpoint.")
        zeros, carry = old.new_zeros(shape), partial(Tensor.new_zeros, size=shape)
        changes[name] = Change(name, inventory.tensors[name], zeros, carry)
    commit(list(changes.values()), [])
    restructure(module, records)


def applicable(module: nn.Module, records: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The records whose layer and attribute the module has."""
    by_path, found = dict(module.named_modules(remove_duplicate=False)), {}
    for key, record in records.items():
        path, _, name = key.rpartition(".")
        is_general = name in (layers.SIZES, AWAY, ATTRIBUTE + FIRST_HEADS)
        if path in by_path and (is_general or attribute_of(by_path[path], name) is not None):
            found[key] = record
    return found


def _without_values(module: nn.Module) -> nn.Module:
    """A copy on the meta device, in eval mode, and without the hooks of the user's forward."""
    memo: dict[int, Any] = {}
    for layer in module.modules():
        hooks = [vars(layer)[name] for name in _torch.HOOK_TABLES if "forward" in name]
        memo |= {id(table): type(table)() for table in hooks}
        for value in (*layer._parameters.values(), *layer._buffers.values(), *vars(layer).values()):
            if isinstance(value, Tensor):
                blank = torch.empty(value.shape, dtype=value.dtype, device="meta")
                is_parameter = isinstance(value, nn.Parameter)
                memo[id(value)] = nn.Parameter(blank, False) if is_parameter else blank
    return copy.deepcopy(module, memo).eval()


def _check_fit(fresh: nn.Module, resized: nn.Module) -> None:
    """Check that the shapes of `resized` fit each other. Both are copies `_without_values`.

    No example input is at hand, so inputs are made up. If the fresh module runs on one of them, the
    resized module must run on one too.
    """
    before = dict(fresh.named_modules())
    changed = [
        (path, before[path], new)
        for path, new in resized.named_modules()
        if path in before and isinstance(new, type(before[path]))  # Not what replaces a branch.
        if _shapes(before[path]) != _shapes(new)
    ]
    if any(layers.why_unsupported(layer) for _, _, layer in changed):
        return  # A weight that is computed, as under a mask, has its old shape until the next call.
    for path, old, layer in changed:
        if not _is_whole(layer) and _is_whole(old):
            raise ValueError(
                f"In the checkpoint, a tensor of {_named(path)} does not fit the rest of its "
                f"layer. The shapes are {_shapes(layer)}."
            )
    tried: list[str] = []  # The prefixes of the modules that have run, with all their layers.
    for path, old, layer in changed:
        if path.startswith(tuple(tried)) or (path and layers.argument_count(old) != 1):
            continue
        if first := next(filter(_input_width, old.modules()), None):
            width = _input_width(first)
            if _failure(old, _inputs(first, [width])) is None:
                widths = dict.fromkeys(filter(None, [*map(_input_width, layer.modules()), width]))
                if error := _failure(layer, _inputs(first, widths)):
                    raise ValueError(
                        f"In the checkpoint, the layers of {_named(path)} do not fit "
                        f"each other, so it could not run: {error}"
                    )
                tried.append(layers.key(path, ""))


def _named(path: str) -> str:
    return repr(path) if path else "the module"


def _shapes(module: nn.Module) -> dict[str, list[int]]:
    named = *module.named_parameters(), *module.named_buffers()
    return {name: list(tensor.shape) for name, tensor in named}


def _is_whole(layer: Any) -> bool:
    """Whether the tensors of one layer agree with its size attributes."""
    own = {name: shape for name, shape in _shapes(layer).items() if shape and "." not in name}
    if isinstance(layer, nn.MultiheadAttention):
        inner = layer.num_heads * layer.head_dim
        rows = {name: inner * (3 if "in_proj" in name else 1) for name in own if "proj" in name}
        return layer.out_proj.in_features == inner and all(own[n][0] == rows[n] for n in rows)
    if not (isinstance(layer, layers.NORMS) or layers.is_weighted(layer)):
        return True
    names = ["bias", "running_mean", "running_var"] + ["weight"] * isinstance(layer, layers.NORMS)
    shape = list(getattr(layer, "normalized_shape", [layers.width(layer)]))
    groups = getattr(layer, "num_groups", getattr(layer, "groups", 1))
    return all(own.get(n, shape) == shape for n in names) and groups > 0 and not shape[0] % groups


def _input_width(layer: Any) -> int:
    """The number of features or channels that a layer reads, 1 for ids, or 0 if it is unknown."""
    if isinstance(layer, nn.Embedding):
        return 1
    return (layers.is_weighted(layer) and layers.input_width(layer)) or 0


def _inputs(first: Any, widths: Iterable[int]) -> Iterator[Tensor]:
    """Batches that a module which starts with this layer may take."""
    if isinstance(first, nn.Embedding):
        yield torch.empty(2, 3, dtype=torch.long, device="meta")
        return
    axes = len(getattr(first, "kernel_size", ()))
    for size in _IMAGE_SIZES if axes else (0, 1):
        for width in widths:
            shape = (2, width, *[size] * axes) if axes else (2, *[3] * size, width)
            yield torch.empty(shape, dtype=first.weight.dtype, device="meta")


def _failure(module: nn.Module, inputs: Iterable[Tensor]) -> Exception | None:
    """The first error, unless the module runs on any of the inputs."""
    errors = []
    with torch.no_grad(), torch.device("meta"), warnings.catch_warnings(action="ignore"):
        for input in inputs:
            try:
                module(input)
                return None
            except Exception as error:  # A forward may reject an input with any error.
                _torch.raise_hidden_interrupt(error)
                errors.append(error)
    return errors[0]
