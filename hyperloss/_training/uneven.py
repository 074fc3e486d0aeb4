"""Optimiser states that differ between members, because not all have taken the same steps.

`torch.optim` skips a parameter that has no gradient, and a member may be inactive or start afresh.
In a `State`, all members still have the same tensors. Two more kinds of slot say how many steps
each has skipped, and which tensors it lacks.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._distributed.ranks import Ranks
from hyperloss._engine import Tensors
from hyperloss._training.state import ABSENT, SKIPPED, State, is_about_members


def column(flags: Tensor, like: Tensor) -> Tensor:
    """`[K]` values, shaped to broadcast against the rows of `like`."""
    return flags.to(like.device).view(-1, *[1] * (like.ndim - 1))


def only_where_reached(state: State, updated: Tensors, reached: Mapping[str, Tensor]) -> Tensors:
    """An update of all members, undone for those whose loss did not reach the weight."""
    old, found = state.weights | state.slots, dict(updated)
    for key, new in updated.items():
        if (flags := reached.get(key if type(key) is str else key[0])) is not None:
            found[key] = torch.where(column(flags, new), new, old.get(key, 0))
            if type(key) is str:
                found[key, SKIPPED] = old.get((key, SKIPPED), 0) + (~flags).long()
    return found


def are_finite(gradients: Collection[Tensor]) -> Tensor:
    """For each member, whether all its gradients are finite."""
    flags = [g.to_dense().isfinite().reshape(len(g), -1).all(1) for g in gradients]
    return torch.stack(flags).all(0)


def alike(
    state: State, names: Collection[str], reached: Mapping[str, Tensor]
) -> Iterator[tuple[slice, list[str], State]]:
    """Runs of consecutive members with the same step counts, slots and `reached` flags in `names`.

    Each comes as its rows, the names that its losses reach, and its own weights and state.
    """
    marks: Tensors = {k: t for k, t in state.slots.items() if k[0] in names and is_about_members(k)}
    slots = {k: t for k, t in state.slots.items() if k[0] in names and k not in marks}
    marks |= reached
    with _torch.below_transforms():
        members = list(zip(*[_torch.physical(t).tolist() for t in marks.values()], strict=True))
    stop = 0
    for values, run in groupby(members):
        own = dict(zip(marks, values, strict=True))
        rows = slice(stop, stop := stop + len(list(run)))
        part = State(
            weights={name: state.weights[name][rows] for name in names},
            slots={k: t[rows] for k, t in slots.items() if not own.get((k[0], ABSENT + k[1]))},
            buffers={},
            starts={},
            steps={name: state.steps.get(name, 0) - own.get((name, SKIPPED), 0) for name in names},
        )
        yield rows, [name for name in names if own.get(name, True)], part


def joined(parts: list[State]) -> State:
    """The inverse of `alike`."""
    outlines = list(map(_outline, parts))
    flat = [_padded(part, outlines).flat() for part in parts]
    whole = {key: torch.cat([each[key] for each in flat]) for key in flat[0]}
    return State({}, {}, {}, {}, _most_steps(outlines)).replaced(whole)


def aligned(state: State, ranks: Ranks) -> State:
    """This rank's state, with the same slots and step counts as those of the other ranks."""
    if ranks.size == 1:
        return state
    return _padded(state, ranks.exchange("the optimiser's state", _outline(state)))


def with_rows(state: State, rows: Tensor, part: State, overwritable: Collection[Any]) -> State:
    """`state`, with the members of `part` at `rows`. The masks stay as they are."""
    masks = state.masks()
    both = [
        s._replace(slots={k: t for k, t in s.slots.items() if k not in masks})
        for s in (state, part)
    ]
    outlines = [*map(_outline, both)]
    state, part = (_padded(each, outlines) for each in both)
    new, flat = {}, state.flat()
    for key, value in part.flat().items():
        old = flat[key].to(torch.promote_types(flat[key].dtype, value.dtype))
        is_own = key.table in ("weights", "slots") and key.name in overwritable
        put = Tensor.index_copy_ if is_own else Tensor.index_copy
        new[key] = put(old, 0, rows.to(old.device), value.to(old.dtype))
    return state._replace(slots=state.slots | masks).replaced(new)


def simplified(state: State) -> State:
    """Drop the `SKIPPED` and `ABSENT` slots in which members agree, since they slow the steps."""
    slots, steps = dict(state.slots), dict(state.steps)
    for name, slot in filter(is_about_members, () if _torch.transformed() else state.slots):
        least, most = map(int, slots[name, slot].aminmax())
        if least == most and (slot == SKIPPED or not most):
            del slots[name, slot]
            steps[name] = steps.get(name, 0) - least
    slots = {key: t for key, t in slots.items() if steps.get(key[0]) != 0} | state.masks()
    return state._replace(slots=slots, steps={name: n for name, n in steps.items() if n})


def _outline(state: State) -> dict[str, Any]:
    slots = [[*key, [*t.shape[1:]], str(t.dtype)] for key, t in state.slots.items()]
    return {"slots": slots, "steps": dict(state.steps)}


def _most_steps(outlines: list[dict[str, Any]]) -> dict[str, int]:
    names = sorted({name for outline in outlines for name in outline["steps"]})
    return {name: max(outline["steps"].get(name, 0) for outline in outlines) for name in names}


def _padded(state: State, outlines: list[dict[str, Any]]) -> State:
    """`state`, with every slot that is needed to hold all the outlined states side by side."""
    slots, steps = dict(state.slots), _most_steps(outlines)
    held = [{(name, slot): kind for name, slot, *kind in each["slots"]} for each in outlines]

    def zeros(name: str, shape: list[int], dtype: str) -> Tensor:
        weight, kind = state.weights[name], getattr(torch, dtype.removeprefix("torch."))
        return torch.zeros(len(weight), *shape, dtype=kind, device=weight.device)

    for key, kind in {key: kind for each in held for key, kind in each.items()}.items():
        if key not in slots:
            slots[key] = zeros(key[0], *kind)
    for name, slot in [key for key in slots if not all(key in each for each in held)]:
        if not is_about_members((name, slot)):
            flags = slots.get((name, ABSENT + slot), zeros(name, [], "bool"))
            slots[name, ABSENT + slot] = flags | ((name, slot) not in state.slots)
    for name, most in steps.items():
        if any(outline["steps"].get(name, 0) < most for outline in outlines):
            if (name, SKIPPED) not in slots:
                slots[name, SKIPPED] = zeros(name, [], "int64")
            if behind := most - state.steps.get(name, 0):
                slots[name, SKIPPED] = slots[name, SKIPPED] + behind
    return state._replace(slots=dict(sorted(slots.items())), steps=steps)
