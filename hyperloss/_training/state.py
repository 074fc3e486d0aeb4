"""What one training step hands to the next."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._engine import Tensors

# The slots that are not an optimiser's: a weight's mask, and where a sparse weight's entries lie.
GATE, POSITIONS = "<gate>", "<positions>"
GRADIENT = "<gradient>"  # Stands beside the slots during an update, and is not kept.
# Slots with a value for each member, which exist only where members differ. See `uneven`.
SKIPPED = "<skipped>"  # How many of the weight's `steps` gave this member no gradient.
ABSENT = "<absent>"  # Before another slot's name: whether this member has no such tensor yet.


def is_about_members(key: tuple[str, str]) -> bool:
    return key[1] == SKIPPED or key[1].startswith(ABSENT)


def is_mask(key: str) -> bool:
    """Whether this key of `State.weights` is that of a factored weight's mask."""
    return key.endswith("::mask")


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class Key(NamedTuple):
    """Where a tensor of `State.flat()` belongs."""

    table: str  # The field of the `State`.
    name: Any  # Its key there.


_TABLES = "weights", "slots", "buffers", "starts"


class State(NamedTuple):
    """Every tensor leads with the sets' axis."""

    weights: Tensors  # A factored weight is here as its parts and its mask, by `part_label`.
    slots: Tensors  # The optimiser's state, and the masks. See `update.Formula`.
    buffers: Tensors  # Those that were given, with any settings, and any that the module writes to.
    starts: Tensors  # In first-order training, the starting weights that want a gradient.
    steps: Mapping[str, int]  # For each weight, the steps that gave any member a gradient.

    def flat(self) -> dict[Key, Tensor]:
        return {
            Key(table, name): t for table in _TABLES for name, t in getattr(self, table).items()
        }

    def replaced(self, flat: Mapping[Key, Tensor]) -> "State":
        tables = {table: dict(getattr(self, table)) for table in _TABLES}
        for (table, name), tensor in flat.items():
            tables[table][name] = tensor
        return State(**tables, steps=self.steps)

    def map(self, change: Callable[[Tensor], Tensor]) -> "State":
        tables = {
            table: {k: change(t) for k, t in getattr(self, table).items()} for table in _TABLES
        }
        return State(**tables, steps=self.steps)

    def detached(self) -> "State":
        return self._replace(starts={}).map(Tensor.detach)

    def has_graph(self) -> bool:
        return any([t.requires_grad for t in (*self.weights.values(), *self.slots.values())])  # noqa: C419

    def masks(self) -> Tensors:
        """The slots without the optimiser's."""
        return {key: t for key, t in self.slots.items() if key[1] in (GATE, POSITIONS)}

    def positions(self) -> Tensors:
        """For each weight that is held as a list of entries, their positions. See `sparse`."""
        return {key[0]: t for key, t in self.slots.items() if key[1] == POSITIONS}
