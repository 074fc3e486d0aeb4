"""Watching the matrix products and convolutions that some weights enter."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from hyperloss import _torch
from hyperloss._core.layers import GROUPED_PRODUCTS, recurrence_spelled_out

_aten = torch.ops.aten
# Where the left factor is among the arguments of each matrix product. The right one follows it.
_LEFT = {
    _aten.mm.default: 0,
    _aten.bmm.default: 0,
    _aten.addmm.default: 1,
    _aten.baddbmm.default: 1,
}


class ProductWatcher(_torch.OperatorMode):
    """A dispatch mode, so that it also sees a weight that a parent reads, or a view of one.

    The weights must be a copy's, since it makes them contiguous.
    """

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        for weight in weights.values():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        self.weights = weights
        self.names = {w.untyped_storage().data_ptr(): name for name, w in weights.items()}

    def product(self, name: str, view: Tensor, summed: int, other: Tensor) -> None:
        """Called when a view of a weight is multiplied by `other`, along its axis `summed`."""

    def convolution(self, name: str, args: Any, output: Tensor) -> None:
        """Called with the arguments of `aten.convolution`."""

    def other(self, func: Any, args: Any, output: Any) -> None:
        """Called for every other operator."""

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        device = next(iter(self.weights.values())).device
        # Autocast would multiply by a copy of the weight, and so would the fused attention layers.
        no_autocast = torch.autocast(device.type, enabled=False)
        unfused = BaseTorchFunctionMode()  # They take their fused path only if no mode is active.
        with torch.no_grad(), no_autocast, unfused, recurrence_spelled_out(module), self:
            yield

    def name_of(self, tensor: Tensor) -> str | None:
        is_strided = _torch.is_strided(tensor)
        return self.names.get(tensor.untyped_storage().data_ptr()) if is_strided else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_grouped = func.overloadpacket.__name__ in GROUPED_PRODUCTS
        is_product = func in _LEFT or func is _aten.convolution.default or is_grouped
        if torch.is_inference_mode_enabled() and not is_product:
            with self:  # There, `linear` and the like arrive whole.
                if (output := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return output
        output = func(*args, **(kwargs or {}))
        if func in _LEFT:
            left, right = args[_LEFT[func] :][:2]
            for view, summed, other in (right, -2, left), (left, -1, right):
                if name := self.name_of(view):
                    self.product(name, view, summed, other)
        elif is_grouped and args[0].ndim == 2 and (name := self.name_of(args[1])):
            # Each matrix of the stack multiplies its own run of rows, as an expert does.
            ends = _torch.named_arguments(func, args, kwargs or {})["offs"].tolist()
            for view, rows in zip(args[1], args[0].tensor_split(ends), strict=False):
                self.product(name, view, -2, rows)
        elif is_grouped or not is_product:
            self.other(func, args, output)
        elif name := self.name_of(args[1]):
            self.convolution(name, args, output)
        return output
