"""Running the module with gates on its units, for K sets of gates at once.

Each column that reads a unit has a gate, so a unit whose gates are zero is as good as gone. The
gates are `scaled` sets, which share the module's weights.
"""

from typing import Any

import torch
from torch import Tensor

from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import Mask, mark_entrywise
from hyperloss._editing.resize.borrowing import borrow
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._engine import LossFn, PerSet, Target, evaluator_of, structure
from hyperloss._sharing import scaled
from hyperloss._training.batches import Batch
from hyperloss.pruning._groups.catalogue import Catalogue
from hyperloss.pruning._groups.costs import Cost

_SHRINK_AT = 0.85  # The working copy is cut down once that would leave this share of its FLOPs.
_SPLIT_TOLERANCE = 0.25  # The relative gap allowed between a batch's loss and its examples' losses.


class Gates:
    """Gates are `[K, columns]` tensors on the CPU, over all the slots that read any member.

    Attributes:
        members: The member that each column reads.
    """

    def __init__(self, catalogue: Catalogue, loss_fn: LossFn, options: dict[str, Any]) -> None:
        self.catalogue, self._loss_fn, self._options = catalogue, loss_fn, options
        self._slots = _gated_slots(catalogue)
        self.members = torch.cat(list(self._slots.values()))
        self._flops = Cost(catalogue, "flops")
        self._present = torch.zeros(catalogue.size, dtype=torch.bool, device="cpu")
        self._present_flops = 0.0
        self._splits: bool | None = None

    def flags(self, keep: Tensor) -> Tensor:
        """For each column, whether its member is kept."""
        return torch.cat([keep, keep.new_ones(*keep.shape[:-1], 1)], -1)[..., self.members]

    def focus(self, keep: Tensor) -> None:
        """Say which members have gates other than zero from now on. The others may be cut out."""
        parts = [part.clone() for part in keep.split(self.catalogue.sizes)]
        for part in parts:
            part[0] |= not part.any()  # A block that is gone would have no weight to gate.
        keep = torch.cat(parts)
        flops = self._flops(self.catalogue.counts(keep))
        if not (keep & ~self._present).any() and flops >= _SHRINK_AT * self._present_flops:
            return
        module, example = borrow(self.catalogue.module), self.catalogue.example
        if not keep.all():
            with torch.no_grad():
                self.catalogue.edit(keep).apply(module, example)
        self._present, self._present_flops = keep, flops
        self._weights = Inventory(module.eval()).parameters
        weights = [self._weights[slot.name] for slot in self._slots]
        self._target = Target(module, weights, randomness="same", **self._options)
        evaluator_of(self._target, "find_mask").planner.is_repeatable = True

    def losses(self, gates: Tensor, batch: Batch) -> Tensor:
        present = self.flags(self._present)
        sizes = [len(members) for members in self._slots.values()]
        counts = [int(part.sum()) for part in present.split(sizes)]
        device = next(iter(self._weights.values())).device
        sets: Mask = {}
        by_slot = gates[:, present].to(device).split(counts, 1)
        for slot, own in zip(self._slots, by_slot, strict=True):
            weight = sets.get(slot.name, self._weights[slot.name])
            sets[slot.name] = scaled(weight, _along(own, slot, self._weights[slot.name].ndim))
        return self._target.loss(sets, self._loss_fn, *batch).cpu()

    def gradients(self, gates: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss of each set of gates, and its gradient."""
        gates = gates.detach().requires_grad_()
        losses = self.losses(gates, batch)
        if not losses.requires_grad:
            raise ValueError(
                "loss_fn has no gradient in the module's weights, so it ranks nothing."
            )
        return losses.detach(), torch.autograd.grad(losses.sum(), gates)[0]

    def example_gradients(self, gates: Tensor, batch: Batch) -> Tensor:
        """The gradient in one set of gates, for each example of the batch if it can be split."""
        count, examples = _split(batch)
        if self._splits is None:
            self._splits = count > 1 and self._is_sum_of_parts(gates, batch)
        if not self._splits:
            count, examples = 1, batch
        return self.gradients(gates.expand(count, -1), examples)[1]

    @torch.no_grad()
    def _is_sum_of_parts(self, gates: Tensor, batch: Batch) -> bool:
        """False if the examples are not along the first axes, or if the loss compares them."""
        whole, (count, examples) = self.losses(gates[None], batch)[0], _split(batch)
        try:
            parts = self.losses(gates.expand(count, -1), examples)
        except Exception:  # The user's code may reject a batch of one in any way.
            return False
        totals = torch.stack([parts.mean(), parts.sum()])
        return bool(totals.isclose(whole, rtol=_SPLIT_TOLERANCE).any())


def _gated_slots(catalogue: Catalogue) -> dict[Slot, Tensor]:
    return {s: m for s, m in catalogue.slot_members().items() if s in catalogue.units.readers}


def _along(values: Tensor, slot: Slot, ndim: int) -> Tensor:
    """`values`, reshaped so that its last axis lies along the slot's axis of the weight."""
    shape = [values.shape[-1] if axis == slot.axis else 1 for axis in range(ndim)]
    return values.reshape(*values.shape[:-1], *shape)


def _split(batch: Batch) -> tuple[int, Batch]:
    """The batch with one example for each set, and their number. It is 1 if that is unclear."""
    leaves, node = structure.flatten(batch)
    lengths = {len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim}
    if len(lengths) != 1:
        return 1, batch
    split = [PerSet(x[:, None]) if isinstance(x, Tensor) and x.ndim else x for x in leaves]
    return lengths.pop(), structure.unflatten(node, split)


def mask_of(catalogue: Catalogue, keep: Tensor, gates: Tensor | None) -> Mask:
    """Zero for every entry of the members that go, and any gates where the others are read."""
    stays, parameters = torch.cat([keep, keep.new_ones(1)]), catalogue.units.inventory.parameters
    factors = {slot: stays[members] for slot, members in catalogue.slot_members().items()}
    if gates is not None:
        gated = _gated_slots(catalogue)
        for slot, own in zip(gated, gates.split([*map(len, gated.values())]), strict=True):
            factors[slot] = factors[slot] * own
    mask: Mask = {}
    for slot, factor in factors.items():
        parameter = parameters[slot.name]
        factor = _along(factor, slot, parameter.ndim).to(parameter.device)
        mask[slot.name] = mask[slot.name] * factor if slot.name in mask else factor
    return mark_entrywise(mask)
