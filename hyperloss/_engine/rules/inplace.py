"""In-place operations that vmap supports only out of place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hyperloss import _internals
from hyperloss._engine.mode import Mode, rule

_NAMES = ("addcdiv", "addcmul", "clamp", "clip", "index_copy", "lerp", "scatter", "tril", "triu")
_OUT_OF_PLACE = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _NAMES}


@rule(*_OUT_OF_PLACE)
def write(
    mode: Mode, op: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if not _internals.is_batched(tensor):
        return op(tensor, *args, **kwargs)
    # The clone is for backward, which may need the values that are overwritten.
    return tensor.copy_(_OUT_OF_PLACE[op](tensor.clone(), *args, **kwargs))
