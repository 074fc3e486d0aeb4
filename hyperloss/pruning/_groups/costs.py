"""The FLOPs or parameters of a module, as a function of how many members each group keeps."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hyperloss._editing.resize import layers
from hyperloss.pruning._groups.catalogue import Catalogue

Term = tuple[int, list[Tensor]]  # A cost, and the units along the axes that it grows with.


class Cost:
    """A sum of terms, each of which is in proportion to the widths of at most two axes."""

    def __init__(self, catalogue: Catalogue, kind: str) -> None:
        self.kind, self.sizes = (
            kind,
            torch.tensor(catalogue.sizes, dtype=torch.double, device="cpu"),
        )
        whole = torch.cat(
            [torch.zeros_like(self.sizes), torch.ones(1, dtype=torch.double, device="cpu")]
        )
        factors, shares = [], []
        for factor, axes in _flops(catalogue) if kind == "flops" else _parameters(catalogue):
            counts = [catalogue.group_of[catalogue.members(units)] for units in axes]
            found = [c.bincount(minlength=len(whole)).double() / len(c) for c in counts]
            found = [share for share in found if share[:-1].any()]
            factors.append(factor)
            shares.append(torch.stack([*found, whole, whole][:2]))
        self._factors = torch.tensor(factors, dtype=torch.double, device="cpu")
        # For each term and axis, the share of that axis in each group, and lastly in none.
        self._shares = torch.stack(shares) if shares else whole.new_zeros(0, 2, len(whole))
        self.dense = self(self.sizes)

    def __call__(self, counts: Tensor) -> float:
        return float(self._widths(counts).prod(1) @ self._factors)

    def slopes(self, counts: Tensor) -> Tensor:
        """For each group, about what one more member would cost."""
        others = self._widths(counts).flip(1) * self._factors[:, None]
        return (others[..., None] * self._shares[..., :-1]).sum((0, 1)) / self.sizes

    def _widths(self, counts: Tensor) -> Tensor:
        return self._shares[..., :-1] @ (counts / self.sizes) + self._shares[..., -1]


def _flops(catalogue: Catalogue) -> Iterator[Term]:
    """Of products and convolutions in eval mode, with two for each multiply-add."""
    module, inventory = catalogue.module, catalogue.units.inventory
    for product in catalogue.units.products:
        layer = module.get_submodule(product.scope)
        own = [inventory.names[id(parameter)] for parameter in layer.parameters()]
        names = [product.weight] if product.weight in inventory.parameters else own
        is_selected = not catalogue.selected.isdisjoint(names or inventory.parameters)
        if is_selected and (product.scope in catalogue.in_eval or not layers.is_weighted(layer)):
            yield product.flops, product.widths


def _parameters(catalogue: Catalogue) -> Iterator[Term]:
    slots = catalogue.units.slots
    for name, parameter in catalogue.units.inventory.parameters.items():
        if name in catalogue.selected:
            axes = [slots.get((name, axis)) for axis in range(parameter.ndim)]  # type: ignore[call-overload]
            yield parameter.numel(), [units for units in axes if units is not None]
