"""Reading the rows, the order of training and the candidate masks."""

from collections.abc import Iterable
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from hyperloss._engine import structure
from hyperloss._training.batches import Batch
from hyperloss._training.hyperparameters import Optimizers, each_of
from hyperloss.optim import SGD
from hyperloss.pruning._limits import MOST, check_memory, check_size

# Adam and its like take a whole step for the least gradient. So if only dropped examples reach some
# parameter, as with an embedding or a ReLU unit, the slope at a weight of 0 is about lr / eps.
_LEAST_WEIGHT = 0.1


class Table:
    """Tensors with the same number of rows, in a tuple that may hold dicts of them too."""

    def __init__(self, given: Any, argument: str, device: torch.device) -> None:
        given = given.tensors if isinstance(given, TensorDataset) else given
        spread = tuple(given) if isinstance(given, tuple | list) else (given,)
        leaves, self._node = structure.flatten(spread)
        self.tensors = [torch.tensor(t) if isinstance(t, np.ndarray) else t for t in leaves]
        for tensor in self.tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{argument} must be a tuple of whole tensors, such as `(x, y)`, but it has "
                    f"{type(tensor).__name__}. For data on disk, pass the indices as a tensor, "
                    "and load the rows in your function."
                )
        if len(lengths := {t.shape[:1] for t in self.tensors}) != 1 or lengths & {(), (0,)}:
            raise ValueError(
                f"The tensors in {argument} must have the same number of rows, at least one, but "
                f"their shapes are {[list(tensor.shape) for tensor in self.tensors[:6]]}."
            )
        self._device = device

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, rows: Tensor) -> Batch:
        """A copy of these rows, on the module's device."""
        picked = [t.detach()[rows.to(t.device)].to(self._device) for t in self.tensors]
        return tuple(structure.unflatten(self._node, picked))


def read_order(order: Iterable[Any], size: int) -> list[Tensor]:
    """Each step's indices into `size` rows."""
    expected = (
        f"order must give each step's row indices, as `torch.randperm({size}).split(32)` does"
    )
    try:
        steps = [torch.as_tensor(rows, device="cpu").clone() for rows in islice(order, MOST + 1)]
    except (TypeError, ValueError) as error:
        raise TypeError(f"{expected}. Put the steps of all epochs in one flat list.") from error
    if not 0 < len(steps) <= MOST:
        raise ValueError(f"order must have from 1 to {MOST:,} steps, but has {len(steps):,}.")
    for step, rows in enumerate(steps):
        if rows.ndim != 1 or not len(rows) or rows.dtype not in (torch.int64, torch.int32):
            raise ValueError(
                f"{expected}, but step {step} has {rows.dtype} of shape {list(rows.shape)}."
            )
        if len(outside := rows[(rows < 0) | (rows >= size)]):
            raise ValueError(f"Step {step} of order has row {outside[0]}, but data has {size}.")
    return [rows.long() for rows in steps]


def read_candidates(masks: int | Tensor, keep: float, size: int, optimizer: Optimizers) -> Tensor:
    """`[K, size]` weights on the CPU: the given ones, or random masks."""
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1:
        raise ValueError(f"keep must be a share above 0 and at most 1, but got {keep!r}.")
    if isinstance(masks, Tensor):
        if masks.shape[1:] != (size,) or not len(masks) or not masks.isfinite().all():
            raise ValueError(
                f"masks must be a count, or finite weights of shape [K, {size}], but has shape "
                f"{list(masks.shape)}."
            )
        return masks.detach().cpu()
    check_size("masks", masks, 1)
    count = 1 if keep == 1 else masks
    check_memory(f"{count:,} masks", 16 * count * size, torch.device("cpu"))
    # Each mask by itself is a random draw. Together they keep every row about equally often, which
    # takes some noise out of the mean.
    places = torch.rand(count, size, dtype=torch.float, device="cpu").argsort(0)
    kept = torch.rand(size, dtype=torch.float, device="cpu") < keep * count - places
    is_sgd = all(type(each) is SGD for each in each_of(optimizer))
    return kept if is_sgd else kept.double().clamp_(min=_LEAST_WEIGHT)
