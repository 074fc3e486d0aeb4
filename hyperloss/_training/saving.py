"""The state dict of a `Trainer`."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.errors import listing, warn
from hyperloss._core.inventory import Inventory
from hyperloss._training import hyperparameters
from hyperloss._training.hyperparameters import ForRows
from hyperloss._training.state import GATE, State
from hyperloss._training.unrolling import Unrolling

_VERSION = 1
_KEYS = "version optimizer hyperparameters clip_norm steps sets masks state parameter_steps".split()  # noqa: SIM905
# A schedule is code. In its place stands a dict of this key and how `select` has reordered it.
_SCHEDULE = "<schedule>"


def state_dict(run: Unrolling) -> dict[str, Any]:
    local = run.dense_state()._replace(starts={})
    whole = local.replaced(run.members.gather(local.flat())).map(_copy)
    slots: dict[str, dict[str, Tensor]] = {}
    for (name, slot), value in whole.slots.items():
        slots.setdefault(name, {})[slot] = value
    return {
        "version": _VERSION,
        "optimizer": type(run.optimizer).__name__,
        "hyperparameters": hyperparameters.mapped(hyperparameters.values_of(run.optimizer), _plain),
        "clip_norm": _plain(run.options.clip_norm),
        "steps": run.steps,
        "sets": whole.weights | whole.buffers,
        "masks": {name: kept.pop(GATE) for name, kept in slots.items() if GATE in kept},
        "state": {name: kept for name, kept in slots.items() if kept},
        "parameter_steps": dict(whole.steps),
    }


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _copy(value)
    if callable(value):
        return {_SCHEDULE: (value.rows, value.count) if isinstance(value, ForRows) else None}
    if value is None or isinstance(value, bool):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def load_state_dict(run: Unrolling, saved: Mapping[str, Any]) -> None:
    """Everything is checked before anything changes."""
    _check_format(saved, type(run.optimizer).__name__)
    inventory = run.evaluator.latest.of(run.evaluator.module).inventory
    state = _read_state(saved, inventory, run.state)
    members = run.members._replace(total=len(next(iter(state.weights.values()))))
    device = next(iter(state.weights.values())).device
    values = {
        name: _restored(name, value, getattr(run.optimizer, name, None), device)
        for name, value in saved["hyperparameters"].items()
    }
    optimizer = run.optimizer.replace(**values)
    clip_norm = _restored("clip_norm", saved["clip_norm"], run.options.clip_norm, device)
    run.restart_from_dense(state.replaced(members.scatter(state.flat())))
    run.optimizer, run.options = optimizer, run.options._replace(clip_norm=clip_norm)
    run.members, run.steps = members, int(saved["steps"])


def _check_format(saved: object, optimizer: str) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected the state dict of a Trainer, but got {type(saved).__name__}.")
    if isinstance(saved.get("version"), Real) and saved["version"] > _VERSION:
        raise ValueError(
            f"The state dict has format version {saved['version']}, but this release reads up to "
            f"version {_VERSION}. Upgrade hyperloss."
        )
    if missing := [key for key in _KEYS if key not in saved]:
        raise ValueError(f"This is not the state dict of a Trainer: it has no {listing(missing)}.")
    if saved["optimizer"] != optimizer:
        raise ValueError(
            f"The state dict is for {saved['optimizer']}, but this Trainer has {optimizer}."
        )


def _read_state(saved: Mapping[str, Any], inventory: Inventory, present: State) -> State:
    sets, selected = saved["sets"], present.weights.keys()
    if different := sorted((sets.keys() - inventory.buffers.keys()) ^ selected):
        raise ValueError(
            "The state dict is for another model or selection: only one of it and this Trainer has "
            f"{listing(different)}."
        )
    count = len(sets[next(iter(selected))])
    for name, value in sets.items():
        if value.shape != (expected := (count, *inventory.tensors[name].shape)):
            raise ValueError(
                f"The state dict is for another model: {name!r} has shape {list(value.shape)}, "
                f"but expected {list(expected)}."
            )

    def placed(name: str, value: Tensor) -> Tensor:
        """The module may have been moved or converted since."""
        like = inventory.tensors[name]
        dtype = like.dtype if value.dtype == sets[name].dtype else value.dtype
        return _copy(value).to(like.device, dtype)

    slots = {(name, GATE): mask for name, mask in saved["masks"].items()}
    slots |= {(name, slot): t for name, kept in saved["state"].items() for slot, t in kept.items()}
    for (name, slot), value in slots.items():
        if name not in selected or value.shape[:1] != (count,):
            raise ValueError(
                f"The state dict is damaged: {slot!r} of {name!r} does not fit its {count} sets."
            )
    return State(
        {name: placed(name, sets[name]) for name in selected},
        {key: placed(key[0], value) for key, value in slots.items()},
        {name: placed(name, value) for name, value in sets.items() if name not in selected},
        {},
        dict(saved["parameter_steps"]),
    )


def _restored(what: str, saved: Any, present: Any, device: torch.device) -> Any:
    """A saved hyper-parameter, but the `present` one where that is code or is being learned."""
    if isinstance(saved, Mapping) and _SCHEDULE in saved:
        if not callable(present):
            raise ValueError(
                f"In the saved run, {what} was a function of the step. A state dict holds no code, "
                "so give this Trainer's optimiser the same function."
            )
        schedule = present.schedule if isinstance(present, ForRows) else present
        return schedule if saved[_SCHEDULE] is None else ForRows(schedule, what, *saved[_SCHEDULE])
    if callable(present):
        return present
    if isinstance(saved, Mapping):
        table = present if isinstance(present, Mapping) else {}
        return {k: _restored(f"{what}[{k!r}]", v, table.get(k), device) for k, v in saved.items()}
    if isinstance(saved, tuple | list):
        items = dict(enumerate(present)) if isinstance(present, tuple | list) else {}
        return tuple([_restored(what, v, items.get(i), device) for i, v in enumerate(saved)])
    if isinstance(present, Tensor) and present.requires_grad:
        if isinstance(saved, Tensor) and saved.to(present).equal(present):
            return present
        warn(
            f"This Trainer's {what} requires a gradient, but the saved one, which replaces it, has "
            "other values. To go on learning it, assign it again after loading.",
            UserWarning,
        )
    return _copy(saved).to(device) if isinstance(saved, Tensor) else saved
