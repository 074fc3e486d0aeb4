"""Replacements for the torch operations that vmap gets wrong, refuses, or runs slowly.

There is one file for each family of operations. Importing a file registers its rules.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from hyperloss._engine.rules import (  # noqa: F401
    activation,
    attention,
    autocast,
    autograd,
    checkpoint,
    convolution,
    dropout,
    embedding,
    inplace,
    linear,
    losses,
    normalization,
    pooling,
    random,
    recurrent,
    script,
    values,
    views,
    weight_norm,
)


@contextmanager
def adapted(shell: list[nn.Module]) -> Iterator[None]:
    """The rules that no torch function can trigger, applied to the modules of a shell."""
    for module in shell:
        attention.adapt(module)
        normalization.adapt(module)
        recurrent.adapt(module)
    with checkpoint.bypassed(), script.unoptimized():
        yield
