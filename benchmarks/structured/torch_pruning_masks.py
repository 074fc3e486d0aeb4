"""Masks by Torch-Pruning's own criteria, at a given share of the FLOPs.

It needs `pip install ".[peers]"`. Its scores come from its own dependency graph. It cannot follow
GPT-2's Conv1D, so there each attention and each MLP is handed to it as Linear layers.
"""

import copy
from itertools import islice

import torch
from torch import nn

from hyperloss._editing.resize.example import Example
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.costs import Cost
from hyperloss.pruning._groups.gates import mask_of

BATCHES = 64  # As many as our Fisher scores read.


class Branch(nn.Module):
    """The weights and gradients of two of GPT-2's layers, with units that are tied as in GPT-2."""

    def __init__(self, first, last):
        super().__init__()
        count = first.nf // last.nx
        self.firsts = nn.ModuleList(linear(first, part, count) for part in range(count))
        self.last = linear(last, 0, 1)

    def forward(self, x):
        return self.last(sum(layer(x) for layer in self.firsts))


def linear(conv1d, part, count):
    layer = nn.Linear(conv1d.nx, conv1d.nf // count, device=conv1d.weight.device)
    for new, old in zip(layer.parameters(), conv1d.parameters(), strict=True):
        new.data, new.grad = (
            t.detach().chunk(count, -1)[part].t().clone() for t in (old, old.grad)
        )
    return layer


class Scores:
    def __init__(self, task, criterion):
        import torch_pruning as tp

        example = Example.read(task.model, task.example)
        self.catalogue = Catalogue(task.model, example, task.select, None)
        self.cost = Cost(self.catalogue, "flops")
        model = copy.deepcopy(task.model).requires_grad_()
        for batch in islice(task.loader, BATCHES if criterion == "taylor" else 1):
            task.loss_fn(model, *(batch if isinstance(batch, tuple) else [batch])).backward()
        kinds = tp.importance
        importance = (
            kinds.GroupTaylorImportance if criterion == "taylor" else kinds.GroupMagnitudeImportance
        )()

        self.scores = []
        for name, size in zip(self.catalogue.names, self.catalogue.sizes, strict=True):
            network, layer, x = model, model.get_submodule(name), task.example
            if hasattr(layer, "nf"):
                network = Branch(layer, model.get_submodule(name.rpartition(".")[0]).c_proj)
                layer, x = network.firsts[0], layer.weight.new_ones(1, layer.nx)
            graph = tp.DependencyGraph().build_dependency(network, x)
            handler = graph.get_pruner_of_module(layer).prune_out_channels
            group = graph.get_pruning_group(layer, handler, list(range(len(layer.weight))))
            self.scores.append(importance(group).view(size, -1).mean(1).cpu())

    def mask(self, share, scope):
        """Its pruners drop the same share of each group, or else all below one threshold."""
        keys = [
            s if scope == "global" else (s.argsort().argsort() + 0.5) / len(s) for s in self.scores
        ]
        keys = [key.masked_fill(key == key.max(), torch.inf) for key in keys]  # No layer empties.
        for threshold in torch.cat(keys).unique():
            keep = [key >= threshold for key in keys]
            if self.cost(torch.stack([k.sum() for k in keep])) <= share * self.cost.dense:
                break
        return mask_of(self.catalogue, torch.cat(keep), None)
