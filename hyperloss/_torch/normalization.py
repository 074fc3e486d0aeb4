"""The autograd nodes of torch's layer norm and batch norm kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Saved(NamedTuple):
    input: Tensor
    weight: Tensor | None
    invstd: Tensor
    rank: int | None  # How many axes a layer norm normalises. None for a batch norm.
    grad_output: Tensor | None  # In the node of a backward.


def takes_statistics(node: Any) -> bool:
    """Whether `node` is of a kernel that normalises by its input's own mean and variance."""
    name = node.name()
    if name.endswith("BackwardBackward0"):
        return False
    return "LayerNorm" in name or ("BatchNorm" in name and getattr(node, "_saved_training", False))


def saved_by(node: Any) -> Saved:
    """`node` is the kernel's, or that of its backward."""

    def saved(*names: str) -> Any:  # Each kind of node has its own names.
        found = (f"_saved_{name}" for name in names if hasattr(type(node), f"_saved_{name}"))
        return next((getattr(node, name) for name in found), None)

    invstd, shape = saved("result2", "rstd", "save_invstd", "save_var"), saved("normalized_shape")
    grad_output = saved("grad_out", "grad_output")
    return Saved(saved("input"), saved("weight"), invstd, shape and len(shape), grad_output)


def running_node() -> Any:
    """In a hook of an autograd node, that node. A hook that held it would keep it alive."""
    return torch._C._current_autograd_node()
