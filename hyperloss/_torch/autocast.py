"""Reading and setting torch's autocast state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

_CPU = torch.device("cpu")  # Comparing with it is quicker than reading `device.type`.


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of matrix products on `device` if autocast is on there, else None."""
    if not torch._C._is_any_autocast_enabled() and (device == _CPU or device.type == "cuda"):
        return None
    kind = device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Make `autocast_dtype(device)` give this."""
    if autocast_dtype(device) == dtype:
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def any_autocast() -> bool:
    """Whether autocast may be on for any device."""
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def autocast_operators(kind: str) -> frozenset[str]:
    """The names of the ATen operators that autocast handles on this kind of device."""
    key = f"Autocast{kind.upper()}"
    known = hasattr(torch._C.DispatchKey, key)
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key) if known else []
    return frozenset(name.removeprefix("aten::").partition(".")[0] for name in names)


def lowered(value: Any) -> Any:
    """An operand of a matrix product, cast as autocast would cast it."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
        dtype = autocast_dtype(value.device)
        return value if dtype is None else value.to(dtype)
    return value


@contextmanager
def uncached_autocast() -> Iterator[None]:
    """Casts that autocast remembers from earlier would enter a recorded graph as constants."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
