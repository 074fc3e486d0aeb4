"""The autograd nodes of torch's layer norm and batch norm kernels."""

from typing import Any

import torch
from torch import Tensor

# Each kind of node has its own name for the inverse standard deviation.
_INVSTD = ("_saved_result2", "_saved_rstd", "_saved_save_invstd", "_saved_save_var")


def takes_statistics(node: Any) -> bool:
    """Whether `node` is of a kernel that normalises by its input's own mean and variance."""
    name = node.name()
    if name.endswith("BackwardBackward0"):
        return False
    return "LayerNorm" in name or ("BatchNorm" in name and getattr(node, "_saved_training", False))


def saved_by(node: Any) -> tuple[Tensor, Tensor | None, Tensor, int | None]:
    """The input, weight, inverse standard deviation and, for a layer norm, its number of axes.

    `node` is the kernel's, or that of its backward.
    """
    invstd = getattr(node, next(name for name in _INVSTD if hasattr(type(node), name)))
    shape = getattr(node, "_saved_normalized_shape", None)
    return node._saved_input, node._saved_weight, invstd, shape and len(shape)


def running_node() -> Any:
    """In a hook of an autograd node, that node. A hook that held it would keep it alive."""
    return torch._C._current_autograd_node()
