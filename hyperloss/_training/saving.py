"""The state dict of a `Trainer`."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.errors import listing, warn
from hyperloss._core.factors import part_label, weight_of
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import divides
from hyperloss._core.numerics import is_continuous
from hyperloss._core.sets import in_parts
from hyperloss._core.stored import from_stored, to_stored
from hyperloss._training import hyperparameters, shared
from hyperloss._training.hyperparameters import ForRows, Optimizers
from hyperloss._training.roster import Roster
from hyperloss._training.run import Best, Run
from hyperloss._training.state import ABSENT, GATE, SKIPPED, State, copy_of, is_mask
from hyperloss.optim import Adam, Muon, Optimizer, _BuiltIn

# Version 2 added the slots of `uneven`, and a sketch of each factored weight's base. Version 3
# added settings, dicts of optimisers, and the last four entries.
_VERSION = 3
_KEYS = "version optimizer hyperparameters clip_norm steps sets masks state parameter_steps".split()  # noqa: SIM905
# A schedule is code. In its place stands a dict of this key and how `select` has reordered it.
_SCHEDULE = "<schedule>"


def state_dict(run: Run) -> dict[str, Any]:
    local = run.whole_state()._replace(starts={})
    whole = local.replaced(run.members.gather(local.flat())).map(_copy)
    slots: dict[str, dict[str, Tensor]] = {}
    for (name, slot), value in whole.slots.items():
        slots.setdefault(name, {})[slot] = value
    masks = {name: kept.pop(GATE) for name, kept in slots.items() if GATE in kept}
    for name in run.setup.bases:
        if part_label(name, "mask") in whole.weights:
            masks[name] = whole.weights[part_label(name, "mask")]
    unmasked = {key: t for key, t in whole.weights.items() if not is_mask(key)}
    inventory = run.current_inventory()
    sets = to_stored(run.assembled(unmasked | whole.buffers), inventory)
    trained = {*map(id, shared.parameters_of(run.options.shared))} if run.options.shared else ()
    for name in run.setup.bases:
        if id(inventory.parameters[name]) in trained:  # It is saved, and loaded after the sets.
            sets.pop(part_label(name, "base_sketch"), None)
    best = run.best and {
        "scores": _copy(run.best.scores),
        "sets": {key: _copy(t) for key, t in run.members.gather(run.best.tensors).items()},
    }
    return {
        "version": _VERSION,
        "optimizer": hyperparameters.kind_of(run.optimizer),
        "hyperparameters": hyperparameters.mapped(_values(run.optimizer), _plain),
        "clip_norm": _plain(run.options.clip_norm),
        "steps": run.steps,
        "sets": {
            k: _copy(t) if k == part_label(weight_of(k), "base") else t for k, t in sets.items()
        },
        "masks": masks,
        "state": {name: kept for name, kept in slots.items() if kept},
        "parameter_steps": dict(whole.steps),
        "member_steps": run.member_steps(),
        "seeds": list(run.roster.seeds),
        "best": best,
        "shared": run.options.shared and shared.state_dict(run.options.shared),
    }


def _values(optimizer: Optimizers) -> dict[str, Any]:
    """The hyper-parameters, with those of Muon's that are no numbers."""
    if not isinstance(optimizer, Optimizer):
        return {key: _values(each) for key, each in optimizer.items()}
    names = ("adjust_lr_fn", "ns_dtype") if isinstance(optimizer, Muon) else ()
    return hyperparameters.values_of(optimizer) | {name: getattr(optimizer, name) for name in names}


def _copy(tensor: Tensor) -> Tensor:
    return copy_of(tensor.detach())


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _copy(value)
    if callable(value):
        return {_SCHEDULE: (value.rows, value.count) if isinstance(value, ForRows) else None}
    if value is None or isinstance(value, bool | str | torch.dtype):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def load_state_dict(run: Run, saved: Mapping[str, Any]) -> None:
    """Load `saved` into `run`, which an error may leave half changed."""
    _check_format(saved, hyperparameters.kind_of(run.optimizer))
    state, bases = _read_state(saved, run.current_inventory(), run.evaluator.layout.shapes)
    members = run.members._replace(total=len(next(iter(state.weights.values()))))
    device = next(iter(state.weights.values())).device
    optimizer = _read_optimizer(saved["hyperparameters"], run.optimizer, device)
    clip_norm = _restored("clip_norm", saved["clip_norm"], run.options.clip_norm, device)
    classes = run.setup.by_parameter.classes(optimizer, state.weights)
    _check_optimizer_state(state, classes, saved["steps"])
    hyperparameters.check_clip_norm(clip_norm, members.total)
    run.optimizer, run.options = optimizer, run.options._replace(clip_norm=clip_norm)
    run.restart_from_dense(state.replaced(members.scatter(state.flat())))
    run.members, run.steps = members, int(saved["steps"])
    run.roster = _read_roster(saved, members.total)
    run.best = saved.get("best") and _read_best(saved["best"], state, run)
    # A base that is still the same stays the user's own tensor, which may be getting gradients.
    same = {
        n: t for n, t in run.setup.bases.items() if n in bases and t.to(bases[n]).equal(bases[n])
    }
    run.renew_setup({name: same.get(name, base).to(base) for name, base in bases.items()})
    run.setup.by_parameter.check(optimizer, members.total)
    run.open_window()
    if (own := saved.get("shared")) is not None:  # Last, since it changes the user's objects.
        is_whole = isinstance(own, Mapping) and own.keys() >= {"optimizer", "state", "parameters"}
        _check(is_whole and all(map(torch.is_tensor, own["parameters"])), "'shared' is not whole")
        shared.load_state_dict(run.options.shared, own)


def _read_optimizer(saved: Any, present: Optimizers, device: torch.device) -> Any:
    _check(isinstance(saved, Mapping), "an optimiser has no hyper-parameters")
    if not isinstance(present, Optimizer):
        return {key: _read_optimizer(saved.get(key), o, device) for key, o in present.items()}
    values = {"eps_root": 0.0} if isinstance(present, Adam) else {}  # It came with version 3.
    values |= {n: _restored(n, v, getattr(present, n, None), device) for n, v in saved.items()}
    if missing := sorted(_values(present).keys() - values.keys()):
        raise ValueError(f"The state dict is for another optimiser: it has no {listing(missing)}.")
    return present.replace(**values)


def _read_roster(saved: Mapping[str, Any], count: int) -> Roster:
    steps, seeds = saved.get("member_steps", [saved["steps"]] * count), saved.get("seeds", [])
    for key, values in {"member_steps": steps, "seeds": seeds or [0] * count}.items():
        fits = isinstance(values, list | tuple) and len(values) == count
        _check(fits and all(map(_is_count, values)), f"{key!r} does not fit its {count} members")
    _check(max(steps) <= saved["steps"], "a member has taken more steps than the run")
    return Roster(tuple([int(saved["steps"] - own) for own in steps]), tuple(map(int, seeds)))


def _read_best(saved: Any, state: State, run: Run) -> Best:
    present, fault = state.weights | state.buffers, "'best' does not fit its sets"
    _check(isinstance(saved, Mapping) and isinstance(saved.get("sets"), Mapping), fault)
    scores, tensors = saved.get("scores"), saved["sets"]
    _check(isinstance(scores, Tensor) and scores.shape == (run.members.total,), fault)
    _check(state.weights.keys() <= tensors.keys() <= present.keys(), fault)
    _check(all(getattr(t, "shape", None) == present[k].shape for k, t in tensors.items()), fault)
    tensors = {key: _copy(tensor).to(present[key]) for key, tensor in tensors.items()}
    return Best(_copy(scores).to("cpu", torch.float64), run.members.scatter(tensors))


def _check_format(saved: object, optimizer: Any) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected the state dict of a Trainer, but got {type(saved).__name__}.")
    if isinstance(saved.get("version"), Real):
        check_version(saved["version"], _VERSION)
    if missing := [key for key in _KEYS if key not in saved]:
        raise ValueError(f"This is not the state dict of a Trainer: it has no {listing(missing)}.")
    if str(saved["optimizer"]) != str(optimizer):  # The order of a dict counts.
        raise ValueError(
            f"The state dict is for {saved['optimizer']}, but this Trainer has {optimizer}."
        )
    _check(_is_count(saved["version"]) and saved["version"] > 0, "its version is unknown")
    _check(_is_count(saved["steps"]), "'steps' is not a count")
    for key in ("hyperparameters", "sets", "masks", "state", "parameter_steps"):
        _check(isinstance(saved[key], Mapping), f"{key!r} is not a dict")
    tables = {"sets": saved["sets"], "masks": saved["masks"]} | dict(saved["state"])
    for key, table in tables.items():
        is_table = isinstance(table, Mapping) and all(isinstance(t, Tensor) for t in table.values())
        _check(is_table, f"{key!r} holds something other than tensors")


def check_version(version: float, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"The state dict has format version {version}, but this release reads up to "
            f"version {newest}. Upgrade hyperloss."
        )


def _check(is_sound: object, fault: str) -> None:
    if not is_sound:
        raise ValueError(f"The state dict is damaged: {fault}.")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _check_optimizer_state(state: State, classes: dict[str, Any], steps: int) -> None:
    """Whether the masks, the optimiser's tensors and the step counts fit the weights."""
    for name, count in state.steps.items():
        fits = name in state.weights and _is_count(count) and count <= steps
        _check(fits, f"the step count of {name!r} does not fit its sets and its {steps} steps")
    known = {name: cls._SLOTS for name, cls in classes.items() if cls.update is _BuiltIn.update}
    for (name, slot), value in state.slots.items():
        weight, count, is_built_in = state.weights[name], state.steps.get(name, 0), name in known
        always, optional = known.get(name, ((), ()))
        if slot == SKIPPED:
            fits = value.ndim == 1 and not is_continuous(value)
            fits = fits and bool(((value >= 0) & (value <= count)).all())
        elif slot.startswith(ABSENT) or (is_built_in and slot == "velocity is new"):
            fits = value.dtype == torch.bool and (value.ndim == 1 or value.shape == weight.shape)
        elif slot == GATE:  # A mask over units has axes of size 1.
            sizes = zip(value.shape, weight.shape, strict=False)
            fits = value.ndim == weight.ndim and all(size in (1, own) for size, own in sizes)
        else:
            is_like = value.shape == weight.shape and value.is_complex() == weight.is_complex()
            fits = count > 0 and (not is_built_in or (is_like and slot in (*always, *optional)))
        _check(fits, f"{slot!r} of {name!r} does not fit that weight")
    for name in filter(state.steps.get, known):
        for slot in known[name][0]:
            _check((name, slot) in state.slots, f"{name!r} has taken steps, but has no {slot!r}")


def _read_state(
    saved: Mapping[str, Any], inventory: Inventory, selected: Collection[str]
) -> tuple[State, dict[str, Tensor]]:
    """The state, and the bases of its factored weights."""
    names = set(map(weight_of, saved["sets"]))
    others = names - inventory.tensors.keys()
    settings = others and others & inventory.settings.keys()
    if different := sorted((names - inventory.buffers.keys() - settings) ^ set(selected)):
        raise ValueError(
            "The state dict is for another model or selection: only one of it and this Trainer has "
            f"{listing(different)}."
        )
    sets = from_stored({key: _copy(t) for key, t in saved["sets"].items()}, inventory)
    first = sets[next(iter(selected))]
    count = len(first) if first.ndim else 0
    _check(count, "it has no members")
    for name, value in sets.items():
        if name in selected and value.dtype != (dtype := inventory.tensors[name].dtype):
            raise ValueError(
                f"The state dict is for another model: {name!r} has dtype {value.dtype}, "
                f"but expected {dtype}."
            )
        like = inventory.settings[name].value if name in settings else inventory.tensors[name]
        if value.shape != (expected := (count, *getattr(like, "shape", ()))):
            raise ValueError(
                f"The state dict is for another model: {name!r} has shape {list(value.shape)}, "
                f"but expected {list(expected)}."
            )

    parts, bases = in_parts(sets)
    weights = {key: value for key, value in parts.items() if weight_of(key) in selected}

    def placed(key: str, value: Tensor) -> Tensor:
        """The module may have been moved or converted since."""
        like, before = inventory.tensors[weight_of(key)], saved["sets"].get(key, value)
        follows = value.dtype == before.dtype and is_continuous(value)
        return _copy(value).to(like.device, parts.get(key, like).dtype if follows else None)

    slots = {(name, GATE): mask for name, mask in saved["masks"].items()}
    slots |= {(name, slot): t for name, kept in saved["state"].items() for slot, t in kept.items()}
    for (name, slot), value in slots.items():
        is_known = name in weights or (name in bases and slot == GATE)
        fits = is_known and value.shape[:1] == (count,)
        if fits and name in bases:
            sizes, shape = value.shape[1:], bases[name].shape
            fits = len(sizes) == len(shape) and all(map(divides, sizes, shape))
        _check(fits, f"{slot!r} of {name!r} does not fit its {count} sets")
    slots = {key: placed(key[0], value) for key, value in slots.items()}
    weights |= {part_label(n, "mask"): slots.pop((n, GATE)) for n in bases if (n, GATE) in slots}
    buffers = {name: value for name, value in parts.items() if name not in weights}
    return State(weights, slots, buffers, {}, dict(saved["parameter_steps"])), bases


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
