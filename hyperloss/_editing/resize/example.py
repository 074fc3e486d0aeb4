"""The example input, and running a module on it."""

import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED
from hyperloss._core.numerics import is_continuous
from hyperloss._engine import policy, structure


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
        return Example.of(module, args, dict(given) if isinstance(given, Mapping) else {})

    @staticmethod
    def of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Example":
        leaves, node = structure.flatten((args, kwargs))
        first = next((i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)), None)
        if first is None:
            raise TypeError(
                "example_input must be a tensor, a tuple of arguments or a dict of them, "
                "but it holds no tensor."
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

    def shifted(self) -> "Example":
        """Another example of the same shapes."""
        return self if self.features is None else self.holding(0.5 * self.features + 0.25)

    def widened(self) -> "Example":
        """The example with half-precision tensors as float32, for a module converted likewise."""
        return replace(self, leaves=[_widened(leaf) for leaf in self.leaves])

    def rows(self, rows: slice) -> "Example":
        return replace(self, leaves=[v[rows] if _has_rows(v) else v for v in self.leaves])

    def row_count(self) -> int:
        """The length that all tensors have, or 1 if they differ."""
        lengths = {len(leaf) for leaf in self.leaves if _has_rows(leaf)}
        return lengths.pop() if len(lengths) == 1 else 1

    def cloned(self) -> "Example":
        """With copies of the tensors. A forward needs those, since it may write to them."""
        return replace(
            self, leaves=[v.clone() if isinstance(v, Tensor) else v for v in self.leaves]
        )

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return structure.unflatten(self.node, self.leaves)

    def call(self, module: nn.Module) -> Any:
        """The module's result. What its forward draws depends only on the example."""
        args, kwargs = self.cloned().arguments()
        first = tensors_in(self.leaves)[0]
        start = first.flatten()[:8].tolist() if _torch.is_strided(first) else []
        with policy.seeded_generators(zlib.crc32(repr(start).encode()), first.device):
            return module(*args, **kwargs)

    def run(self, module: nn.Module) -> list[Tensor]:
        """`module` must be a copy, since this sets its mode."""
        for layer in module.modules():
            layer.training = self.training and not _is_torch_layer(layer)
        args, kwargs = self.cloned().arguments()
        device = next((p.device for p in module.parameters()), torch.device("cpu"))
        with policy.seeded_generators(0, device), _Plain():
            result = module(*args, **kwargs)
        return continuous_outputs(result)

    def watch(
        self, module: nn.Module, names: Iterable[str], hook: Callable[[str, Any, Any], Any]
    ) -> list[Tensor]:
        """`run`, with a call of `hook(name, arguments, output)` after each of these submodules.

        Unless it returns None, its result takes the place of the output.
        """

        def after(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            return hook(name, (*args, *kwargs.values()), output)

        with ExitStack() as stack:
            for name in names:
                register = module.get_submodule(name).register_forward_hook
                stack.enter_context(register(partial(after, name), with_kwargs=True))
            return self.run(module)


def continuous_outputs(result: Any) -> list[Tensor]:
    # A language model's cached keys have as many heads as the model, whatever that number is.
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    if isinstance(result, Mapping | tuple):
        items = result.values() if isinstance(result, Mapping) else result
        result = [item for item in items if not isinstance(item, cache)]
    return list(filter(is_continuous, tensors_in(result)))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in structure.flatten(value)[0] if isinstance(leaf, Tensor)]


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _is_torch_layer(layer: nn.Module) -> bool:
    return isinstance(layer, _torch.RunningNorm) or type(layer).__module__.startswith("torch.")


class _Plain(TorchFunctionMode):
    """Turns dropout off. Under any mode, torch's attention layers avoid their fused kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(func, "__name__", ""):
            return args[0]
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
            # The kernel of torch 2.11 divides by the number of heads, and that ends the process.
            if any(0 in tensor.shape[-3:-2] for tensor in tensors_in((args, kwargs))):
                raise ValueError("An attention would be left with no heads.")
        return func(*args, **kwargs)


def _widened(leaf: Any) -> Any:
    is_half = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_half else leaf
