"""Who holds a tensor."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor


def _count(reference: "weakref.ref[Tensor]") -> int:
    tensor: Any = reference()
    # torch holds the Python object once for as long as anything in C++ holds the tensor.
    return 0 if tensor is None else sys.getrefcount(tensor) - (tensor._use_count() > 1)


_PROBE = torch.empty(0, device="cpu")
_HELD_ONCE = _count(weakref.ref(_PROBE))


def is_held_in_python(reference: "weakref.ref[Tensor]") -> bool:
    """False if the tensor is gone, or if only something in C++ keeps it, such as a graph."""
    return _count(reference) >= _HELD_ONCE
