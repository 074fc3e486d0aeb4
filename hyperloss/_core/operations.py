"""What can be told about a torch operation before it runs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

# These read no values, so any tensor of the right shape will do.
METADATA = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested")
    ]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
)

_AUGMENTED = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
# `numpy` and hooks count as writes, because the model can use them to change a tensor later without
# a torch operation.
_WRITES_FIRST = _AUGMENTED | {"__setitem__", "__set__", "numpy", "__array__", "register_hook"}


@lru_cache(maxsize=4096)
def writes_first_argument(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]  # Operators add their overload's name.
    return name in _WRITES_FIRST or (name.endswith("_") and not name.endswith("__"))
