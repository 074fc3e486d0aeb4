"""Which axes of a weight count its inputs: from its kind of layer, or else from a run."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED, is_conv1d
from hyperloss._engine import LossFn
from hyperloss._training.batches import Batch
from hyperloss.pruning._products import ProductWatcher

_OUTPUTS_FIRST = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Embedding, nn.EmbeddingBag, *CONVOLUTIONS),
)


class Axes(NamedTuple):
    inputs: tuple[int, ...]  # One unit sums over these. An N:M pattern runs along the first.
    groups: int = 1  # Of a transposed convolution, whose first axis has each group's inputs.

    def by_unit(self, tensor: Tensor) -> Tensor:
        """A view of shape `[groups, *units, *inputs]`."""
        grouped = tensor.unflatten(0, (self.groups, -1))
        return grouped.movedim([a + 1 for a in self.inputs], list(range(-len(self.inputs), 0)))

    def count_inputs(self, weight: Tensor) -> int:
        """The number of inputs that one unit has along the first of the `inputs` axes."""
        return self.by_unit(weight.detach()).shape[-len(self.inputs)]


def outputs_first(ndim: int) -> Axes:
    return Axes(tuple(range(1, ndim)))


def _transposed(ndim: int, groups: int = 1) -> Axes:
    return Axes((0, *range(2, ndim)), groups)


def declared_axes(inventory: Inventory, names: Iterable[str]) -> dict[str, Axes]:
    """The axes of those weights whose kind of layer fixes their layout."""
    found = {}
    for name in names:
        layer: Any = inventory.owners[name]
        ndim, is_weight = inventory.parameters[name].ndim, "weight" in name.rpartition(".")[2]
        is_hugging_face = type(layer).__module__.startswith("transformers.")
        if is_weight and (isinstance(layer, TRANSPOSED) or is_conv1d(layer)):
            found[name] = _transposed(ndim, getattr(layer, "groups", 1))
        elif is_weight and (isinstance(layer, _OUTPUTS_FIRST) or (is_hugging_face and ndim == 2)):
            found[name] = outputs_first(ndim)
        elif is_hugging_face and ndim == 3 and hasattr(layer, "is_transposed"):  # Fused experts.
            found[name] = Axes((1 if layer.is_transposed else 2,))
    return found


def observed_axes(
    module: nn.Module, weights: dict[str, Tensor], run: LossFn, batch: Batch
) -> dict[str, Axes]:
    """The axes of those weights of a copy that `run` multiplies by, always along the same axes."""
    watcher = _SummedAxes(weights)
    with watcher.watching(module):
        run(module, *batch)
    return {name: next(iter(seen)) for name, seen in watcher.seen.items() if len(seen) == 1}


class _SummedAxes(ProductWatcher):
    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__(weights)
        self.seen: dict[str, set[Axes]] = {name: set() for name in weights}
        self._copies: list[Tensor] = []  # They are held, so that no address is used twice.

    def product(self, name: str, view: Tensor, summed: int, other: Tensor) -> None:
        weight, step = self.weights[name], view.stride(summed)
        axes = [axis for axis in reversed(range(weight.ndim)) if weight.shape[axis] > 1]
        inputs = [a for a in axes if step <= weight.stride(a) < step * view.shape[summed]]
        single = [axis for axis in range(weight.ndim) if axis not in axes]
        if inputs or single:
            self.seen[name].add(Axes(tuple(inputs or single)))

    def convolution(self, name: str, args: Any, output: Tensor) -> None:
        weight, transposed, groups = args[1], args[6], args[8]
        if weight.squeeze().stride() == self.weights[name].squeeze().stride():
            ndim = self.weights[name].ndim
            self.seen[name].add(_transposed(ndim, groups) if transposed else outputs_first(ndim))

    def other(self, func: Any, args: Any, output: Any) -> None:
        """`weight * scale` and `weight.float()` have the layout of the weight."""
        if torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ == "_to_copy":
            for view in args if isinstance(output, Tensor) else ():
                name = isinstance(view, Tensor) and self.name_of(view)
                if name and (view.shape, view.stride()) == (output.shape, output.stride()):
                    self.names[output.untyped_storage().data_ptr()] = name
                    self._copies.append(output)
