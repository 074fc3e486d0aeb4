"""Training the parameters that all members share, with an optimiser from `torch.optim`."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss._training.members import Members


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]


def check_shared(optimizer: object, replaced: Collection[Tensor]) -> None:
    """`replaced` has the module's parameters of which each member has its own."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            "shared must be an optimiser from `torch.optim`, as in "
            f"`torch.optim.AdamW(module.parameters())`, but got {type(optimizer).__name__}."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(f"shared cannot be {type(optimizer).__name__}, which needs a closure.")
    if set(map(id, trained_by(optimizer))) <= set(map(id, replaced)):
        raise ValueError(
            "shared has nothing to train: each of its parameters is frozen, or is replaced by the "
            "sets. Make the Target with a `select` that leaves the shared ones out."
        )


def mean_gradients(
    optimizer: torch.optim.Optimizer, sums: Sequence[Tensor | None], count: int, members: Members
) -> list[Tensor | None]:
    """From this rank's sums over `count` members, to the means over the members of all ranks."""
    if (ranks := members.ranks).size > 1:
        if not ranks.share(members.total):  # A rank with no share only repeats the first member.
            sums, count = [None] * len(sums), 0
        count = sum(ranks.exchange("the shared step", count))
        sums = ranks.add_present("the shared step", sums, trained_by(optimizer))
    return [None if each is None or not count else each / count for each in sums]


def step(optimizer: torch.optim.Optimizer, gradients: Sequence[Tensor | None]) -> None:
    optimizer.zero_grad()
    for parameter, gradient in zip(trained_by(optimizer), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    optimizer.zero_grad()


def state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    parameters = [parameter.detach().clone() for parameter in parameters_of(optimizer)]
    state = copy.deepcopy(optimizer.state_dict())
    return {"optimizer": type(optimizer).__name__, "state": state, "parameters": parameters}


def load_state_dict(optimizer: torch.optim.Optimizer | None, saved: Mapping[str, Any]) -> None:
    """Load the parameters and the optimiser's state. If they do not fit, nothing changes."""
    if optimizer is None:
        raise ValueError(
            "The saved run trained shared parameters. Give this Trainer `shared=` too."
        )
    parameters = parameters_of(optimizer)
    sides = (saved["optimizer"], saved["parameters"]), (type(optimizer).__name__, parameters)
    old, new = (f"{kind} of shapes {[[*t.shape] for t in tensors]}" for kind, tensors in sides)
    if old != new:
        raise ValueError(f"In the saved run, `shared` was {old}, but this Trainer has {new}.")
    optimizer.load_state_dict(copy.deepcopy(saved["state"]))
    with torch.no_grad():
        for parameter, value in zip(parameters, saved["parameters"], strict=True):
            parameter.copy_(value)
