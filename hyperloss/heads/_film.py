"""The head that gives a scale and a shift for each unit or channel."""

import copy
import re

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import output_axis
from hyperloss._core.selection import Selection
from hyperloss._engine import Target
from hyperloss._sharing import scaled
from hyperloss.heads._base import Anchor, Projection, SharingHead, scale_of
from hyperloss.heads._weights import fans, is_tied_to_a_table, weight_and_bias

_NORM = re.compile(r"Norm(\dd)?$")


class FiLM(SharingHead):
    """Turns the output y of each Linear, Conv and norm layer into `scale * y + shift`.

    There is one scale and one shift for each unit or channel. The weights are `scaled` sets, so the
    engine multiplies by the module's weight once for all sets. A layer without a bias has no shift.
    As with `LowRank`, the module's parameters are read live, and the initial sets are close to the
    module. See Perez et al. 2018.

    A norm is any layer whose class is named like `LayerNorm`, `LlamaRMSNorm` or `BatchNorm2d`. In
    training mode, a BatchNorm undoes the FiLM of the layer before it, so select the norms there.

    >>> target = hl.Target(nn.Conv2d(3, 64, 3).requires_grad_(False))
    >>> hl.heads.FiLM(target, in_features=16)(torch.randn(32, 16))["weight"]
    FactoredTensor(shape=[32, 64, 3, 3, 3], rank=0, rows=64)

    Args:
        target: What the sets are for.
        in_features: F, in features `[K, F]`.
        select: The part of the Target's parameters to give, as for `Target`. None is all of them.
            A layer is scaled if its weight is among them, and shifted if its bias is.
    """

    def __init__(self, target: Target, in_features: int, *, select: Selection = None) -> None:
        super().__init__(target, in_features, select)
        inventory, chosen = Inventory(target.module), self.layout.shapes
        self._gates: dict[str, tuple[int, ...]] = {}  # The shape of each weight's scales.
        self._biases: dict[str, str] = {}  # The weight of each bias that is shifted.
        for name in chosen:
            if (shape := _shape_of_gates(inventory, name)) is not None:
                self._gates[name] = shape
        self._around_one = [name for name in self._gates if _adds_one(inventory.owners[name])]
        for name, parameter in inventory.parameters.items():
            owner = inventory.owners[name]
            weight, bias = weight_and_bias(owner)
            if name in chosen and parameter is bias and (_is_norm(owner) or fans(inventory, name)):
                self._biases[name] = inventory.names.get(id(weight), "")
        if not (self._gates or self._biases):
            raise ValueError(
                "FiLM changes Linear, Conv and norm layers, but there is none among "
                f"{listing(chosen)}. Use `Dense` for other parameters."
            )
        starts = [inventory.parameters[n].new_ones(shape) for n, shape in self._gates.items()]
        starts += [torch.zeros_like(inventory.parameters[name]) for name in self._biases]
        scales = [1.0] * len(self._gates) + [scale_of(inventory, n) for n in self._biases]
        self.anchor = Anchor(starts, scales)
        self.projection = Projection(in_features, len(self.anchor.start), self.anchor.start)

    def _changed(self, features: Tensor, own: dict[str, Tensor]) -> dict[str, Tensor]:
        pieces = iter(self.projection(features, self.anchor))
        gates = {name: next(pieces).unflatten(1, shape) for name, shape in self._gates.items()}
        sets = {name: scaled(own[name], gate) for name, gate in gates.items()}
        sets |= {name: sets[name] + (gates[name] - 1).to(own[name]) for name in self._around_one}
        for name, weight in self._biases.items():
            bias = own[name].flatten()
            if weight in gates:  # The groups of a transposed convolution share their scales.
                scales = gates[weight].flatten(1)
                bias = bias * scales.repeat(1, len(bias) // scales.shape[1])
            sets[name] = (bias + next(pieces)).to(own[name].dtype).view(-1, *own[name].shape)
        return sets

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {len(self._gates)} scaled, {len(self._biases)} shifted"


def _is_norm(layer: nn.Module) -> bool:
    """By name, because libraries such as Transformers define norms of their own."""
    return any(_NORM.search(cls.__name__) for cls in type(layer).__mro__)


def _adds_one(layer: nn.Module) -> bool:
    """Whether this is a norm that multiplies by `1 + weight`, as Gemma's does."""
    if not _is_norm(layer):
        return False
    trial = copy.deepcopy(layer).eval().requires_grad_(False)
    for parameter in trial.parameters():
        parameter.zero_()
    weight = trial.get_parameter("weight")
    sample = torch.arange(2.0 * weight.numel()).view(1, 2, *weight.shape)
    try:
        return bool(trial.forward(sample.to(weight)).any())
    except Exception:  # It takes images, say. Those norms multiply by `weight` itself.
        return False


def _shape_of_gates(inventory: Inventory, name: str) -> tuple[int, ...] | None:
    owner, parameter = inventory.owners[name], inventory.parameters[name]
    if parameter is not weight_and_bias(owner)[0] or not parameter.numel():
        return None
    if _is_norm(owner):
        return tuple(parameter.shape)
    if fans(inventory, name) is None or is_tied_to_a_table(inventory, name):
        return None
    axis = output_axis(owner)
    return tuple(size if i == axis else 1 for i, size in enumerate(parameter.shape))
