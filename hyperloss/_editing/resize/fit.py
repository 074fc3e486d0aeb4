"""Whether the shapes that a checkpoint gives a module fit each other.

No example input is at hand, so inputs are made up. If the fresh module runs on one of them, the
resized module must run on one too. All this happens on the meta device.
"""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._editing.resize import layers

_IMAGE_SIZES = 32, 28, 224, 64, *range(4, 25)


def without_values(module: nn.Module) -> nn.Module:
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


def check_fit(fresh: nn.Module, resized: nn.Module) -> None:
    """Both are copies `without_values`."""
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
        if path.startswith(tuple(tried)) or (path and not _takes_one_input(old)):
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


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _input_width(layer: Any) -> int:
    """The number of features or channels that a layer reads, 1 for ids, or 0 if it is unknown."""
    if isinstance(layer, nn.Embedding):
        return 1
    names = ("in_features", "in_channels", "nx") if layers.is_weighted(layer) else ()
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), 0)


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
            except Exception as error:  # Each module has its own.
                _torch.raise_hidden_interrupt(error)
                errors.append(error)
    return errors[0]
