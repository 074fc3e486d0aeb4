"""Which units must be resized together, from torch-pruning's dependency graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperloss._core.inventory import copy_module
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.layers import Place, width

# The module's own input features, and anything that it returns.
INPUT, OUTPUT = Place("<input>", "out"), Place("<output>", "out")
# For each place that depends on a root layer: pairs of (index at that place, unit of the root).
Links = dict[Place, list[tuple[int, int]]]
_MOST_VISITS = 100  # To one node, beyond a few for each concatenation.


class _Marker(nn.Module):
    """An identity layer that tells torch-pruning how many units its input has."""

    num_features = 0

    def forward(self, features: Tensor) -> Tensor:
        return (
            features.clone()
            if features.requires_grad
            else features.detach().requires_grad_().clone()
        )


class _Concatenations(TorchFunctionMode):
    """Rewrites calls of `cat` so that torch-pruning traces them correctly.

    torch-pruning infers the width of each piece from the preceding layer, which is wrong after
    flattening. It also treats only axes 1 and -1 as feature axes.
    """

    def __init__(self, markers: nn.ModuleList) -> None:
        super().__init__()
        self.markers, self.used = markers, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.cat, torch.concat, torch.concatenate) or not args or "out" in kwargs:
            return func(*args, **kwargs)
        pieces, axis = args[0], [*args[1:], *kwargs.values(), 0][0]
        axis = -1 if axis == pieces[0].ndim - 1 else axis
        flat = axis == -1 and all(p.ndim == 2 and p.is_floating_point() for p in pieces)
        return torch.cat([self._marked(piece) for piece in pieces] if flat else pieces, axis)

    def _marked(self, piece: Tensor) -> Tensor:
        if self.used == len(self.markers):
            self.markers.append(_Marker())
        marker: Any = self.markers[self.used]
        marker.num_features, self.used = piece.shape[1], self.used + 1
        return marker(piece)


class _Edges(list[Any]):
    """A node's dependencies. Around some cycles, torch-pruning would follow them for ever."""

    visits = 0

    def __iter__(self) -> Iterator[Any]:
        self.visits += 1
        if self.visits > _MOST_VISITS:
            raise ValueError(
                "The resize reaches units that are sliced and joined in another order, as in a "
                "rotary embedding. The dependency graph cannot tell which of them belong together."
            )
        return super().__iter__()


class _Probe(nn.Module):
    """The module with a marker on its input, which the graph would otherwise leave out."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        super().__init__()
        self.module, self.example = module, example
        self.entry, self.markers = _Marker(), nn.ModuleList()
        self.forward()  # The markers must exist before the tracing starts.

    def forward(self) -> list[Tensor]:
        example = self.example
        if example.features is not None:
            self.entry.num_features = example.features.shape[example.axis]
            example = example.holding(self.entry(example.features.detach()))
        with _Concatenations(self.markers):
            return [result.clone() for result in example.run(self.module) if result.requires_grad]


class Graph:
    """The dependency graph of a copy of the module: tracing needs gradients and sets the mode."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        try:
            import torch_pruning
        except ImportError as error:
            raise ImportError(
                'resize needs the `resize` extra: `pip install "torch-pruning>=1.6,<2"`.'
            ) from error

        class PassThrough(torch_pruning.BasePruningFunc):
            def prune_out_channels(self, layer: nn.Module, idxs: Any) -> None:
                raise AssertionError("Only the graph is used, and it prunes nothing.")

            def get_out_channels(self, layer: nn.Module) -> int | None:
                return width(layer)

            prune_in_channels, get_in_channels = prune_out_channels, get_out_channels

        self._probe = _Probe(copy := copy_module(module), example)
        for parameter in copy.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        with torch.enable_grad():
            self._graph = torch_pruning.DependencyGraph().build_dependency(
                self._probe,
                (),
                forward_fn=lambda probe, _: probe(),
                customized_pruners={_Marker: PassThrough(), nn.RMSNorm: PassThrough()},
                verbose=False,
            )
        kinds = torch_pruning.ops.OPTYPE
        self._output, self._concatenation = kinds.OUTPUT, kinds.CONCAT
        self._names = {
            id(part): name for name, part in (*copy.named_modules(), *copy.named_parameters())
        }

    def __contains__(self, root: Place) -> bool:
        return self._layer(root) in self._graph.module2node

    def links(self, root: Place) -> Links:
        """Every place that must be resized along with the outputs of `root`, including `root`."""
        graph, layer = self._graph, self._layer(root)
        if root not in self:
            what = "The example's features" if root == INPUT else f"Layer {root.name!r}"
            raise ValueError(f"{what} had no part in the module's output for example_input.")
        units = list(range(width(layer) or 0))
        handler = graph.get_pruner_of_module(layer).prune_out_channels
        links: Links = {}
        nodes = graph.module2node.values()
        concatenations = sum(node.type == self._concatenation for node in nodes)
        for node in nodes:
            node.dependencies = _Edges(node.dependencies[:])
            node.dependencies.visits = -4 * concatenations
        for item in graph.get_pruning_group(layer, handler, units):
            if place := self._place(item.dep):
                links.setdefault(place, []).extend(zip(item.idxs, item.root_idxs, strict=True))
        return links

    def _layer(self, root: Place) -> nn.Module:
        return self._probe.entry if root == INPUT else self._probe.module.get_submodule(root.name)

    def _place(self, dependency: Any) -> Place | None:
        node = dependency.target
        if node.module is self._probe.entry:
            return INPUT
        if id(node.module) not in self._names:  # An operation.
            return OUTPUT if node.type == self._output else None
        name = self._names[id(node.module)]
        if isinstance(node.module, Tensor):
            return Place(name, int(node.pruning_dim))
        return Place(
            name, "out" if self._graph.is_out_channel_pruning_fn(dependency.handler) else "in"
        )
