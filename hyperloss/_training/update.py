"""One optimiser step on K sets, in the form in which the engine takes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.call import Tensors
from hyperloss.optim import Optimizer

GATE = "<gate>"


@dataclass(frozen=True)
class Formula:
    """All that the arithmetic of a step depends on, apart from tensors and numbers.

    Among the tensors, `(name, slot)` is a weight's optimiser state, `(name, GATE)` multiplies its
    gradient, and `(group, coefficient)` is a hyper-parameter. Weights that have taken equally many
    steps are a group, and share their coefficients.
    """

    optimizer: type[Optimizer]
    options: frozenset[str]
    slots: tuple[str, ...]
    groups: tuple[tuple[str, int], ...]  # Each weight's.
    numbers: tuple[tuple[int, str], ...]  # The coefficients that are Python numbers, in order.

    def __call__(
        self, weights: Tensors, gradients: Tensors, tensors: Tensors, numbers: list[Any]
    ) -> Tensors:
        """The new weights by name, and their new state."""
        coefficients = dict(zip(self.numbers, numbers, strict=True))
        coefficients |= {key: value for key, value in tensors.items() if isinstance(key[0], int)}
        updated: Tensors = {}
        for name, group in self.groups:
            if name not in gradients:
                continue
            weight, state = weights[name], {slot: tensors[name, slot] for slot in self.slots}
            own = {
                key: _shaped(value, weight)
                for (g, key), value in coefficients.items()
                if g == group
            }
            gate = tensors.get((name, GATE))
            updated[name] = self.optimizer._update(
                weight, gradients[name], gate, state, own, self.options
            )
            updated |= {(name, slot): value for slot, value in state.items()}
        return updated


def _shaped(value: Any, weight: Tensor) -> Any:
    return (
        value.to(weight).reshape(-1, *[1] * (weight.ndim - 1))
        if isinstance(value, Tensor)
        else value
    )


def formula_for(
    optimizer: Optimizer, steps: Mapping[str, int], like: Tensor
) -> tuple[Formula, Tensors, list[float]]:
    """The next step of weights that have taken so many `steps`, and its coefficients."""
    counts = sorted(set(steps.values()))
    tensors: Tensors = {}
    numbers: dict[tuple[int, str], float] = {}
    for group, count in enumerate(counts):
        for key, value in optimizer._coefficients(count + 1).items():
            if isinstance(value, Tensor):
                tensors[group, key] = value.to(
                    like.device, torch.promote_types(like.dtype, torch.float32)
                )
            else:
                numbers[group, key] = float(value)
    groups = tuple([(name, counts.index(count)) for name, count in steps.items()])
    formula = Formula(
        type(optimizer), optimizer._options(), optimizer._slots(), groups, tuple(numbers)
    )
    return formula, tensors, list(numbers.values())
