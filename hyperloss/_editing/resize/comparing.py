"""Comparing what the layers of an edited module give with what they gave before."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.edit import NEW, Edit
from hyperloss._editing.resize.example import Example, tensors_in

_SKETCH = 16  # Each unit's outputs are reduced to this many random sums over the positions.


class Differs(Exception):
    pass


class Expected:
    """What the layers of the unedited module give, to compare those of the edited one with.

    A module that mixes the units which go with the others cannot give the same. So its input is
    compared, and its output is replaced by what it gave before.
    """

    def __init__(self, before: nn.Module, example: Example, edit: Edit, exact: bool) -> None:
        units, self._edit, changed = edit.units, edit, edit.copies != 1
        mixers = {units.mixers[w] for m, w in units.fixed if w in units.mixers and changed[m].any()}
        self._mixers = set() if exact or edit.grows else mixers | edit.norms.keys()
        self._mixers -= {p for p, (n, _) in edit.norms.items() if isinstance(n, _torch.RunningNorm)}
        self._calls: dict[str, list[tuple[Tensor, ...]]] = {}
        results = example.watch(before, self.watched(before), self._keep)
        results = results if exact or edit.grows else []
        self.results = [(each.shape, sketch(torch.atleast_1d(each), -1)) for each in results]

    def watched(self, module: nn.Module) -> list[str]:
        return [
            *weighted_layers(module),
            *(n for n, _ in module.named_modules() if n in self._mixers),
        ]

    def _keep(self, name: str, arguments: Any, output: Any) -> None:
        if name in self._mixers:
            kept = tuple(tensors_in(value)[0].clone() for value in (arguments, output))
        else:
            kept = (sketch(output, self._axis(name)),)
        self._calls.setdefault(name, []).append(kept)

    def _axis(self, name: str) -> int:
        return layers.channel_axis(self._edit.units.inventory.root.get_submodule(name))

    def compare(self, seen: list[str], name: str, arguments: Any, new: Any) -> Any:
        edit, number, result = self._edit, seen.count(name), None
        if number >= len(self._calls.get(name, ())):
            raise Differs(name)
        calls = edit.units.recording.calls.get(name, [])
        call = calls[number] if number < len(calls) else None  # Random weights may route otherwise.
        old = self._calls[name][number]
        if call and name in self._mixers:
            input, output = map(self._sliced, old, (call.input, call.output))
            is_same = agree(tensors_in(arguments)[0], input)
            is_same &= tensors_in(new)[0].shape == output.shape
            result = (output, *new[1:]) if call.items else output
        else:
            members = edit.units.along(call.output if call else None, self._axis(name))
            source = list(range(len(old[0]))) if members is None else edit.source(members)
            is_same = len(source) == len(new := sketch(new, self._axis(name)))
            if is_same and not (edit.normed and NEW in source):  # Or else it was rescaled.
                staying = [i != NEW for i in source]
                is_same = agree(new[staying], old[0][[i for i in source if i != NEW]])
        if not is_same:
            raise Differs(name)
        seen.append(name)
        return result

    def _sliced(self, tensor: Tensor, value: Any) -> Tensor:
        for axis, members in self._edit.units.axes(value).items():
            if len(members) == tensor.shape[axis]:
                tensor = tensor.movedim(axis, 0)[self._edit.source(members)].movedim(0, axis)
        return tensor.clone(memory_format=torch.contiguous_format)


def sketch(output: Tensor, axis: int) -> Tensor:
    """A random projection of the output over its positions, with a row for each unit."""
    rows = output.movedim(axis, -1).reshape(-1, output.shape[axis] or 1)
    rows = rows if rows.sum().isfinite() else rows.nan_to_num(0, 0, 0)
    return rows.T[: output.shape[axis]] @ _factors(len(rows)).to(rows)


@lru_cache(8)
def _factors(count: int) -> Tensor:
    return torch.randn(count, _SKETCH, generator=torch.Generator().manual_seed(0), device="cpu")


def agree(actual: Tensor, expected: Tensor, dtypes: Iterable[torch.dtype] = ()) -> bool:
    """Whether they are equal within the rounding of their dtype, and of any further `dtypes`."""
    if actual.shape != expected.shape or not expected.numel():
        return actual.shape == expected.shape
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = max(torch.finfo(t).eps for t in (expected.dtype, *dtypes)) ** 0.45 * largest
    return actual.allclose(expected, 0, tolerance, equal_nan=True)


def weighted_layers(module: nn.Module) -> list[str]:
    return [name for name, layer in module.named_modules() if layers.is_weighted(layer)]
