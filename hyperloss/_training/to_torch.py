"""One member as an ordinary module, with `torch.optim` optimisers that go on where it is."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory, copy_with
from hyperloss._training import hyperparameters, uneven
from hyperloss._training.run import Run
from hyperloss._training.state import ABSENT, State, copy_of

_ADAM = {"mean": "exp_avg", "square": "exp_avg_sq", "peak": "max_exp_avg_sq"}
# For each optimiser, torch's name for each of its slots.
_SLOTS = {
    "SGD": {"velocity": "momentum_buffer"},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "RMSprop": {"square": "square_avg", "mean": "grad_avg", "velocity": "momentum_buffer"},
    "Muon": {"mean": "momentum_buffer"},
}


def member_to_torch(run: Run, index: int) -> tuple[Any, ...]:
    """The module, and then one optimiser for each class."""
    if unusual := [*run.setup.bases, *(name for name, _ in run.state.masks())]:
        raise ValueError(
            f"torch.optim would train all of {listing(dict.fromkeys(unusual))}, of which this run "
            "trains only factors or unmasked entries. For the weights alone, use `to_module`."
        )
    with run.members.ranks.together() as ranks:
        state = run.whole_state()._replace(starts={})
        state = state.replaced(ranks.fetch(state.flat(), run.members.total, [index]))  # type: ignore[arg-type]
    state = uneven.simplified(state)
    module = copy_with(
        run.evaluator.module, {n: t[0] for n, t in (state.weights | state.buffers).items()}
    )
    own = hyperparameters.for_rows(run.optimizer, [index], run.members.total)
    step = run.roster.step_of(index, run.steps)
    try:
        own = hyperparameters.at_step(own, step)
    except LookupError:  # A table of values has ended with the last step.
        own = hyperparameters.at_step(own, max(step - 1, 0))
    optimizers, parameters = run.setup.by_parameter(own, 1), Inventory(module).parameters

    groups: dict[str, dict[int, dict[str, Any]]] = {}  # By class, and then by optimiser.
    for name, each in optimizers.items():
        group = groups.setdefault(type(each).__name__, {}).setdefault(id(each), _group(each))
        group["params"].append(parameters[name].requires_grad_())
    made = {kind: getattr(torch.optim, kind)([*found.values()]) for kind, found in groups.items()}
    for name, each in optimizers.items():
        if name in state.steps:
            made[type(each).__name__].state[parameters[name]] = _state(each, name, state)
    return module, *made.values()


def _group(optimizer: Any) -> dict[str, Any]:
    kind = type(optimizer).__name__
    if type(optimizer).__module__ != "hyperloss.optim":
        raise TypeError(f"torch.optim has no counterpart of your {kind}.")

    def number(value: Any) -> Any:
        if isinstance(value, Tensor) and value.numel() > 1:
            raise ValueError(f"{kind} has a value for each element, which torch.optim cannot take.")
        return value.item() if isinstance(value, Tensor) else value

    group = {field.name: getattr(optimizer, field.name) for field in fields(optimizer)}
    group = hyperparameters.mapped(group, number)
    if group.pop("eps_root", 0) or group.pop("ns_dtype", torch.bfloat16) != torch.bfloat16:
        raise ValueError(f"torch's {kind} has no `{'ns_dtype' if kind == 'Muon' else 'eps_root'}`.")
    return group | {"params": []}


def _state(optimizer: Any, name: str, state: State) -> dict[str, Tensor]:
    kind, found = type(optimizer).__name__, {}
    for slot in optimizer._slots():
        if (name, slot) in state.slots and (name, ABSENT + slot) not in state.slots:
            found[_SLOTS[kind][slot]] = copy_of(state.slots[name, slot][0])
        elif kind != "SGD":  # torch's SGD treats a missing momentum buffer differently from zeros.
            found[_SLOTS[kind][slot]] = torch.zeros_like(state.weights[name][0])
    if kind not in ("SGD", "Muon"):
        found["step"] = torch.tensor(float(state.steps[name]), device="cpu")
    return found
