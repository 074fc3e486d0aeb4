"""Which units go together, from torch-pruning's dependency graph."""

from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._inventory import copy_module
from hyperloss._resize.example import Example
from hyperloss._resize.layers import Place, width

# The module's own input features, and anything that it returns.
INPUT, OUTPUT = Place("<input>", "out"), Place("<output>", "out")
# For each place that some units reach: pairs of an index there, and the unit that it comes from.
Links = dict[Place, list[tuple[int, int]]]


class _Entry(nn.Module):
    """Stands for the input, which torch-pruning would otherwise leave out of its graph."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features

    def forward(self, features: Tensor) -> Tensor:
        return features.detach().requires_grad_().clone()


class _Probe(nn.Module):
    def __init__(self, module: nn.Module, example: Example) -> None:
        super().__init__()
        self.module, self.example, features = module, example, example.features
        self.entry = _Entry(0 if features is None else features.shape[example.axis])

    def forward(self) -> list[Tensor]:
        example = self.example
        if example.features is not None:
            example = example.holding(self.entry(example.features))
        return [result.clone() for result in example.run(self.module) if result.requires_grad]


class Graph:
    """Is built on a copy, because tracing changes the module's mode and needs gradients."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        try:
            import torch_pruning
        except ImportError as error:
            raise ImportError(
                'resize needs torch-pruning. Install it with `pip install "hyperloss[resize]"`.'
            ) from error

        class PassThrough(torch_pruning.BasePruningFunc):
            def prune_out_channels(self, layer: nn.Module, idxs: Any) -> None:
                raise AssertionError("Only the graph is used, and it prunes nothing.")

            def get_out_channels(self, layer: nn.Module) -> int | None:
                return width(layer)

            prune_in_channels, get_in_channels = prune_out_channels, get_out_channels

        self._probe = _Probe(twin := copy_module(module), example)
        for parameter in twin.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        with torch.enable_grad():
            self._graph = torch_pruning.DependencyGraph().build_dependency(
                self._probe,
                (),
                forward_fn=lambda probe, _: probe(),
                customized_pruners={_Entry: PassThrough(), nn.RMSNorm: PassThrough()},
                verbose=False,
            )
        self._output = torch_pruning.ops.OPTYPE.OUTPUT
        self._names = {
            id(part): name for name, part in (*twin.named_modules(), *twin.named_parameters())
        }

    def __contains__(self, root: Place) -> bool:
        return self._layer(root) in self._graph.module2node

    def links(self, root: Place) -> Links:
        """Everywhere that the outputs of `root` must be resized too, itself included."""
        graph, layer = self._graph, self._layer(root)
        if root not in self:
            what = "The example's features" if root == INPUT else f"Layer {root.name!r}"
            raise ValueError(f"{what} had no part in the module's output for example_input.")
        units = list(range(width(layer) or 0))
        handler = graph.get_pruner_of_module(layer).prune_out_channels
        found: Links = {}
        for item in graph.get_pruning_group(layer, handler, units):
            if place := self._place(item.dep):
                found.setdefault(place, []).extend(zip(item.idxs, item.root_idxs, strict=True))
        return found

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
