"""The example input, and running a module on it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED
from hyperloss._engine import structure
from hyperloss._engine.devices import policy


@dataclass(frozen=True)
class Example:
    """Flattened arguments. The first tensor, if it is floating-point, holds the input features."""

    leaves: list[Any]
    node: structure.Structure
    position: int | None
    axis: int
    # Whether the module takes the branches of train mode. torch's own layers stay in eval mode.
    training: bool = False

    @staticmethod
    def read(module: nn.Module, given: Any) -> "Example":
        args = () if isinstance(given, Mapping) else given if type(given) is tuple else (given,)
        leaves, node = structure.flatten((args, dict(given) if isinstance(given, Mapping) else {}))
        first = next((i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)), None)
        if first is None:
            raise TypeError(
                "example_input must be a tensor, a tuple of arguments or a dict of them, "
                f"but got {type(given).__name__} with no tensor."
            )
        if leaves[first].is_floating_point() and leaves[first].ndim < 2:
            raise ValueError("example_input needs a batch axis. Pass `example_input[None]`.")
        images = any(isinstance(m, (*CONVOLUTIONS, *TRANSPOSED)) for m in module.modules())
        last = leaves[first].shape[-1] if leaves[first].ndim else 0
        reads_last = any(getattr(m, "in_features", None) == last for m in module.modules())
        position = first if leaves[first].is_floating_point() else None
        return Example(leaves, node, position, -1 if reads_last and not images else 1)

    @property
    def features(self) -> Tensor | None:
        return None if self.position is None else self.leaves[self.position]

    def holding(self, features: Tensor) -> "Example":
        return replace(
            self, leaves=[features if i == self.position else v for i, v in enumerate(self.leaves)]
        )

    def in_mode(self, training: bool) -> "Example":
        return replace(self, training=training)

    def widened(self) -> "Example":
        """The example with half-precision tensors as float32, for a module converted likewise."""
        return replace(self, leaves=[_widened(leaf) for leaf in self.leaves])

    def run(self, module: nn.Module) -> list[Tensor]:
        """`module` must be a copy, since this sets its mode."""
        for layer in module.modules():
            layer.training = self.training and not _is_torch_layer(layer)
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        args, kwargs = structure.unflatten(self.node, leaves)
        with policy.seeded_generators(0), _WithoutDropout() if self.training else nullcontext():
            results = structure.flatten(module(*args, **kwargs))[0]
        return [leaf for leaf in results if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _is_torch_layer(layer: nn.Module) -> bool:
    return isinstance(layer, _torch.RunningNorm) or type(layer).__module__.startswith("torch.")


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        return func(*args, **(kwargs or {}))


def _widened(leaf: Any) -> Any:
    is_half = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_half else leaf
