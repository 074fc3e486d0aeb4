"""Replacements for the torch operations that vmap gets wrong, refuses, or runs slowly.

There is one file for each family of operations. Importing a file registers its rules.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._engine.vmap.rules import (  # noqa: F401
    activation,
    attention,
    autograd,
    convolution,
    embedding,
    factored,
    gamma,
    inplace,
    linear,
    losses,
    normalization,
    pooling,
    promotion,
    random,
    recurrent,
    script,
    values,
    views,
    weight_norm,
)


def adapt(modules: Iterable[nn.Module]) -> None:
    """Make the fixes that a torch function mode cannot, in these private copies of modules."""
    for module in modules:
        attention.adapt(module)
        normalization.adapt(module)
        recurrent.adapt(module)
        weight_norm.adapt(module)


def call(modules: Iterable[nn.Module], fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, once the `modules` that it uses are adapted.

    Activation checkpointing would rerun part of the model during backward, outside the vmap that
    its tensors belong to and without the set's random stream. It changes no value, so it is
    bypassed. `memory_limit` trades time for memory instead: it recomputes whole tiles.
    """
    adapt(modules)
    grad_enabled = torch.is_grad_enabled()
    try:
        # From its second call on, TorchScript's optimising executor gives wrong second derivatives.
        with _torch.bypassing(), _torch.scripts_unoptimized():
            return fn(*args, **kwargs)
    finally:  # The engine may stop the code between two of its own `set_grad_enabled` calls.
        if torch.is_grad_enabled() != grad_enabled:
            torch.set_grad_enabled(grad_enabled)
