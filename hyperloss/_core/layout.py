"""The correspondence between named parameters and one flat vector."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import Selection, select_names


class Layout:
    """Where each selected parameter lies in a flat vector.

    The order is that of `named_parameters()`, as in `parameters_to_vector`. Tied weights appear
    once, under their first name.

    >>> layout = hl.Layout(nn.Linear(2, 1))
    >>> layout.size
    3
    >>> layout.unflatten(torch.tensor([[1.0, 2.0, 3.0]]))
    {'weight': tensor([[[1., 2.]]]), 'bias': tensor([[3.]])}

    Args:
        module: The module whose parameters are laid out.
        select: Which parameters, as for `Target`. None is all of them.
    """

    def __init__(self, module: nn.Module, select: Selection = None) -> None:
        inventory = Inventory(module)
        if not inventory.parameters:
            raise ValueError(f"{type(module).__name__} has no parameters to select.")
        names = select_names(inventory, select)
        if not names:
            raise ValueError(
                f"select={select!r} matches no parameter, so the selection is empty. "
                f"The module has {listing(inventory.parameters)}."
            )
        self._shapes = {name: inventory.parameters[name].shape for name in names}
        self._sizes = [shape.numel() for shape in self._shapes.values()]

    @property
    def size(self) -> int:
        """P, the number of values in one set."""
        return sum(self._sizes)

    @property
    def shapes(self) -> Mapping[str, torch.Size]:
        """The shape of each selected parameter, by name, in order."""
        return MappingProxyType(self._shapes)

    def flatten(self, sets: Mapping[str, Tensor]) -> Tensor:
        """name -> `[*, *shape]` to `[*, P]`. Entries outside the layout are left out."""
        if not isinstance(sets, Mapping):
            raise TypeError(f"Expected a dict of name to tensor, but got {type(sets).__name__}.")
        pieces: list[Tensor] = []
        for name, shape in self._shapes.items():
            if name not in sets:
                others = [str(other) for other in sets if other not in self._shapes]
                hint = f" It has {listing(others)} instead." if others else ""
                raise ValueError(f"The dict is missing {name!r}.{hint}")
            value = sets[name]
            lead = pieces[0].shape[:-1] if pieces else value.shape[: value.ndim - len(shape)]
            if value.shape != lead + shape:
                raise ValueError(
                    f"{name!r} has shape {list(value.shape)}, but expected {list(lead + shape)}: "
                    f"the same leading axes for every name, then {list(shape)}."
                )
            pieces.append(value.reshape(*lead, shape.numel()))
        return torch.cat(pieces, dim=-1)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """`[*, P]` to name -> `[*, *shape]`, as views of `flat`."""
        self._check_width(flat)
        lead = flat.shape[:-1]
        pieces = zip(self._shapes.items(), flat.split(self._sizes, dim=-1), strict=True)
        return {name: piece.view(lead + shape) for (name, shape), piece in pieces}

    def _check_width(self, flat: Tensor) -> None:
        """Raise unless the last axis of `flat` has P entries."""
        if not isinstance(flat, Tensor):
            raise TypeError(f"Expected a flat tensor, but got {type(flat).__name__}.")
        if flat.shape[-1:] != (self.size,):
            transposed = flat.ndim == 2 and len(flat) == self.size
            usual = "Emit `target.layout.size` values a set, and pass the sets before the input."
            fix = "Transpose them." if transposed else usual
            raise ValueError(
                f"Flat sets have shape {list(flat.shape)}, but expected width P = {self.size}, "
                f"for {listing(self._shapes)}. {fix}"
            )

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {list(shape)}" for name, shape in self._shapes.items())
        return f"Layout(size={self.size}, {shapes})"
