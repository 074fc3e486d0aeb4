"""Mixed precision.

vmap splits an operation such as `addmm` into a product and a sum before autocast sees it. Autocast
lowers the product, but adding a float32 bias promotes the result again. Casting the operands first
gives the usual dtype. Other rules do the same for their own operands.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._torch.autocast import lowered

_PRODUCTS = ("addmm", "addbmm", "baddbmm", "mm", "bmm", "matmul", "prelu")
_CONVOLUTIONS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv1d", "conv3d")


@rule(*(getattr(torch, name) for name in (*_PRODUCTS, *_CONVOLUTIONS)))
@rule(*(getattr(Tensor, name) for name in _PRODUCTS))
def cast_operands(mode: Mode, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return op(*map(lowered, args), **{name: lowered(value) for name, value in kwargs.items()})
