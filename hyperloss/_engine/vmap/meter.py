"""Measuring what a piece of code allocates."""

from typing import Any

import torch

from hyperloss import _torch
from hyperloss._core.operations import tensors_in


class Meter(_torch.OperatorMode):
    """Counts the operators that allocate tensors, and the bytes allocated, ignoring frees."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.total = 0
        self.largest = 0
        self.most_elements = 0
        self.has_float16 = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with _torch.untransformed():
            input_keys = {_torch.memory_key(tensor) for tensor in tensors_in(args)}
            for tensor in tensors_in([result]):
                if tensor.layout == torch.strided and _torch.memory_key(tensor) not in input_keys:
                    self.operations += 1
                    self.total += tensor.nbytes
                    self.largest = max(self.largest, tensor.nbytes)
                    self.most_elements = max(self.most_elements, tensor.numel())
                    self.has_float16 |= tensor.dtype == torch.float16
        return result
