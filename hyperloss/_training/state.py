"""What one training step hands to the next."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from hyperloss._engine.call import Tensors

# The slots that are not an optimiser's: a weight's mask, and where a sparse weight's entries lie.
GATE, POSITIONS = "<gate>", "<positions>"


class State(NamedTuple):
    """Every tensor leads with the sets' axis."""

    weights: Tensors  # A factored weight is here as its parts and its mask, by `part_label`.
    slots: Tensors  # The optimiser's state, and the masks. See `update.Formula`.
    buffers: Tensors  # Those that were given, and later any that the module writes to.
    starts: Tensors  # In first-order training, the starting weights that want a gradient.
    steps: Mapping[str, int]  # For each weight, the steps that gave it a gradient.

    def flat(self) -> dict[tuple[int, Any], Tensor]:
        return {(i, key): t for i, table in enumerate(self[:4]) for key, t in table.items()}

    def replaced(self, flat: Mapping[tuple[int, Any], Tensor]) -> "State":
        tables: list[Any] = [dict(table) for table in self[:4]]
        for (i, key), tensor in flat.items():
            tables[i][key] = tensor
        return State(*tables, self.steps)  # type: ignore[call-arg]

    def map(self, change: Callable[[Tensor], Tensor]) -> "State":
        return self.replaced({key: change(tensor) for key, tensor in self.flat().items()})

    def masks(self) -> Tensors:
        """The slots without the optimiser's."""
        return {key: t for key, t in self.slots.items() if key[1] in (GATE, POSITIONS)}

    def positions(self) -> Tensors:
        """Of each weight that is held as a list of its entries. See `sparse`."""
        return {key[0]: t for key, t in self.slots.items() if key[1] == POSITIONS}
