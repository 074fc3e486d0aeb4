"""A step that runs code of the user's: a gradient `transform`, or an optimiser's own `update`.

That code is written for one model, so it goes through the engine as a loss does. It is batched,
recorded and checked in the same way, and its draws come from the sets' random streams.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core.errors import listing
from hyperloss._engine import PerSet, Tensors
from hyperloss._training import hyperparameters
from hyperloss._training.state import GATE, GRADIENT, State
from hyperloss._training.update import clipped
from hyperloss.optim import Optimizer

Transform = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class _Job(NamedTuple):
    keys: list[Any]  # Of the tensors. A hyper-parameter's is its id.
    optimizers: Mapping[str, Optimizer]
    steps: Mapping[str, int]
    clip_norm: float | Tensor | None


def call_for(
    optimizers: Mapping[str, Optimizer],
    clip_norm: float | Tensor | None,
    transform: Transform | None,
    before: State,
    gradients: Tensors,
    rows: slice | None = None,
) -> tuple[Callable[..., Tensors], tuple[PerSet, ...]]:
    """A function for `map` that gives the new weights and their state, and its arguments.

    Args:
        rows: Those of the hyper-parameters to use, if `before` holds only some of the members.
    """
    weights, slots = before.weights, before.slots
    optimizers = {name: optimizers[name] for name in gradients}
    tensors: Tensors = {name: weights[name] for name in gradients}
    tensors |= {(name, GRADIENT): gradient for name, gradient in gradients.items()}
    tensors |= {key: value for key, value in slots.items() if key[0] in gradients}
    like, distinct = weights[next(iter(gradients))], {id(o): o for o in optimizers.values()}
    values = [clip_norm, *map(hyperparameters.values_of, distinct.values())]
    for value in hyperparameters.leaves(values):
        if isinstance(value, Tensor):
            dtype = like.dtype.to_real() if value.is_floating_point() else value.dtype
            dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
            own = value[rows] if rows and value.ndim and len(value) > 1 else value
            tensors[id(value)] = own.to(like.device, dtype).expand(len(like), *value.shape[1:])
    job = _Job(list(tensors), optimizers, before.steps, clip_norm)
    # The user's functions are arguments, since those tell one kind of call from another.
    updates = {type(each).__name__: type(each).update for each in distinct.values()}
    fn = partial(_one_set, transform, job, **updates)
    return fn, tuple(map(PerSet, tensors.values()))


def _one_set(
    transform: Transform | None, job: _Job, model: nn.Module, /, *values: Tensor, **_: Any
) -> Tensors:
    tensors = dict(zip(job.keys, values, strict=True))
    states: dict[str, Tensors] = {name: {} for name in job.optimizers}
    for key in job.keys:
        if isinstance(key, tuple):
            states[key[0]][key[1]] = tensors[key]
    gates = {name: state.pop(GATE) for name, state in states.items() if GATE in state}
    gradients = {name: state.pop(GRADIENT) for name, state in states.items()}

    def own(value: Any) -> Any:
        return tensors[id(value)] if isinstance(value, Tensor) else value

    gradients |= {name: gradients[name] * gate for name, gate in gates.items()}
    if job.clip_norm is not None:
        gradients = clipped(gradients, own(job.clip_norm), set_axes=0)
    if transform is not None:
        gradients = _checked_gradients(transform(dict(gradients)), gradients)

    updated: Tensors = {}
    for name, optimizer in job.optimizers.items():
        weight, state = tensors[name], states[name]
        per_set = {
            key: hyperparameters.mapped(value, own)
            for key, value in hyperparameters.values_of(optimizer).items()
            if any(isinstance(leaf, Tensor) for leaf in hyperparameters.leaves(value))
        }
        optimizer = hyperparameters.with_values(optimizer, per_set) if per_set else optimizer
        given = weight.clone() if name in gates else weight  # It may be updated in place.
        new = optimizer.update(given, gradients[name], state, job.steps.get(name, 0) + 1)
        _check_update(f"{type(optimizer).__name__}.update", name, weight, new, state)
        new = new if new.dtype == weight.dtype else new.to(weight.dtype)
        # Noise must not bring a pruned weight back.
        updated[name] = torch.where(gates[name] == 0, weight, new) if name in gates else new
        updated |= {(name, slot): value for slot, value in state.items()}
    return updated


def _checked_gradients(found: object, given: Tensors) -> Tensors:
    if not isinstance(found, Mapping):
        raise TypeError(
            f"transform must return a dict of name to gradient, but got {type(found).__name__}."
        )
    if different := sorted(map(str, found.keys() ^ given.keys())):
        raise ValueError(
            f"transform must return the names that it gets, but only one has {listing(different)}."
        )
    for name, gradient in given.items():
        _check_like("transform", name, found[name], gradient)
    return dict(found)


def _check_update(what: str, name: str, weight: Tensor, new: object, state: Tensors) -> None:
    _check_like(what, name, new, weight)
    for slot, value in state.items():
        if not isinstance(slot, str) or not isinstance(value, Tensor):
            raise TypeError(
                f"{what} must keep tensors by name in `state`, but has {slot!r}: "
                f"{type(value).__name__}. The number of the step is an argument."
            )


def _check_like(what: str, name: str, found: object, like: Tensor) -> None:
    if not isinstance(found, Tensor):
        raise TypeError(
            f"{what} must return a tensor for {name!r}, but got {type(found).__name__}."
        )
    if found.shape != like.shape:
        raise ValueError(
            f"{what} returned shape {list(found.shape)} for {name!r}, "
            f"but expected {list(like.shape)}."
        )
