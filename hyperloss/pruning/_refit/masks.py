"""`refit`: applying a mask, and fitting the weights that stay."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory, unwrapped
from hyperloss._editing.resize.borrowing import borrow, multiply, value_of
from hyperloss._editing.resize.draft import Draft, is_same, read_mask
from hyperloss._editing.resize.masked import zeros_along
from hyperloss._editing.resize.units import Units
from hyperloss._editing.surgery import in_the_modules_mode
from hyperloss._engine import LossFn
from hyperloss._io.progress import progress_bar
from hyperloss.pruning._calls import device_of, examples_in, own_modes, seeded
from hyperloss.pruning._limits import check_effort
from hyperloss.pruning._refit.calibration import Calibration
from hyperloss.pruning._refit.data import Data
from hyperloss.pruning._refit.fitting import Pruned, fit


@in_the_modules_mode
def refit(
    module: nn.Module,
    mask: Mapping[str, Tensor],
    loader: Iterable[Any],
    loss_fn: LossFn | None = None,
    *,
    effort: float = 1.0,
    seed: int | None = None,
    progress: bool = True,
) -> nn.Module:
    """Write a mask's zeros into `module`, and fit the weights that stay to its dense activations.

    The masked layers are fitted, with their biases, and so are the layers that read a unit which
    the mask has emptied. The module changes in place and is returned. Its zeros are plain zeros:
    `apply_mask` keeps them through training, and `resize` removes the units that are empty.

    >>> module, x = nn.Linear(2, 1), torch.randn(8, 32, 1).expand(8, 32, 2)  # Two equal inputs.
    >>> dense = module(x)
    >>> _ = hl.pruning.refit(module, {"weight": torch.tensor([[True, False]])}, x.unbind())
    >>> module.weight[0, 1].item() == 0, torch.allclose(module(x), dense, atol=1e-3)
    (True, True)

    Args:
        module: The dense network. It is run in eval mode.
        mask: Any mask, of single weights or of whole units.
        loader: As for `shrink`.
        loss_fn: Only to say how the module is called: its first `model(...)` on each batch is used.
        effort: A factor on the amount of data that is read.
        seed: Makes the result repeatable, and leaves torch's random state as it was.
        progress: Whether to show a progress bar once the work has lasted two seconds.
    """
    check_effort(effort)
    root, device = unwrapped(module), device_of(module)
    named = read_mask(mask, root)
    with seeded(seed, device), progress_bar("refit", 2, progress) as bar, own_modes(device):
        examples = examples_in(root, loader, loss_fn)
        dense = Draft(root, first := next(examples)).module
        units = Units(dense, first)
        data = Data(dense, units, chain([first], examples), effort)
        calibration, pruned = Calibration(data), borrow(dense, lazy=True)
        tensors = Inventory(pruned).tensors
        for name, kept in named.items():
            multiply(tensors[name], kept)
        calibration.measure((), bar)
        affected = _affected(units, named)
        fit(calibration, [Pruned(pruned, {}, named)], affected, len(data.pieces), bar)
        own, before = Inventory(root), Inventory(dense).tensors
        values = {
            name: value_of(tensors[name])
            for name in own.tensors
            if name in own.parameters or name.endswith("running_mean")
        }
    with uninterrupted(), torch.no_grad():
        for name, value in values.items():
            if not is_same(value, before[name]):
                own.tensors[name].copy_(value)
    return module


def _affected(units: Units, mask: Mapping[str, Tensor]) -> set[str]:
    masked = [slot for slot in units.slots if slot.name in mask and slot not in units.readers]
    emptied = units.flags(units.slots[s][zeros_along(units, s, mask[s.name])] for s in masked)
    readers = {slot.name for slot in units.readers if emptied[units.slots[slot]].any()}
    return readers | {name for name, kept in mask.items() if (kept != 1).any()}
