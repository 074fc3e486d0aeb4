"""Freezing part of a parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from hyperloss import _torch
from hyperloss._core.derived import Indices, marked
from hyperloss._core.errors import suggestion
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory
from hyperloss._editing.freeze.split import (
    FROZEN,
    ORDER,
    SOURCES,
    TRAINABLE,
    Frozen,
    Split,
    frozen_class,
)
from hyperloss._editing.surgery import (
    Change,
    Optimizers,
    commit,
    holders_outside,
    in_the_modules_mode,
    read_optimizers,
)


@in_the_modules_mode
def freeze(
    module: nn.Module, parts: Mapping[str, Any], *, optimizer: Optimizers = None
) -> nn.Module:
    """Freeze parts of parameters, in place, and return `module`. A second call adds to them.

    A frozen part becomes a buffer, so no optimiser changes it or keeps state for it. The rest stays
    a parameter, the same object as before, with `_trainable` added to its name. The attribute and
    the state dict still give the whole tensor. If whole rows or whole columns of a Linear or
    ungrouped Conv are frozen, their gradient is never computed. Tied weights stay tied.

    The attribute is read-only, so write to `weight_trainable` or to the state dict's entry.
    Scripted and parametrized layers are refused. Wrap the module for DDP only after freezing.

    >>> layer = hl.freeze(nn.Linear(4, 10), {"weight": slice(0, 8)})
    >>> layer.weight.shape, layer.weight_trainable.shape
    (torch.Size([10, 4]), torch.Size([2, 4]))

    Args:
        module: The network.
        parts: For each parameter's name, any index of it: a slice, a list or bool mask of rows,
            `(slice(None), columns)`, a bool mask of its shape, or `...` for all.
        optimizer: One or several that have already taken steps. Their state is carried over.
            `LBFGS` is refused, as is `Adafactor` if single entries are frozen.
    """
    if not isinstance(parts, Mapping):
        raise TypeError(f"parts must be a dict of name to index, but got {type(parts).__name__}.")
    inventory, optimizers = Inventory(module), read_optimizers(optimizer)
    masks: dict[str, Tensor] = {}
    for alias, index in parts.items():
        name = _resolve(inventory, alias)
        mask = masks.setdefault(name, _frozen_mask(*_places(inventory, name)[0]))
        try:
            mask[index.cpu() if isinstance(index, Tensor) else index] = True
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"The part of {alias!r} is not an index of its shape, {list(mask.shape)}: {error}"
            ) from None
    _resplit(inventory, masks, optimizers)
    return module


@in_the_modules_mode
def unfreeze(module: nn.Module, *names: str, optimizer: Optimizers = None) -> nn.Module:
    """Undo `freeze`, in place, for the named parameters or else for all; return `module`.

    Args:
        optimizer: As for `freeze`. Entries that were frozen start with a state of zeros.
    """
    inventory, optimizers = Inventory(module), read_optimizers(optimizer)
    chosen = [_resolve(inventory, alias) for alias in names] or list(inventory.parameters)
    places = {name: _places(inventory, name)[0] for name in chosen}
    frozen = {name: place for name, place in places.items() if _split_of(*place)}
    _resplit(inventory, {n: _frozen_mask(*p).zero_() for n, p in frozen.items()}, optimizers)
    return module


def _resolve(inventory: Inventory, alias: str) -> str:
    for spelling in (alias, f"{alias}{TRAINABLE}", f"{alias}_orig"):
        if inventory.aliases.get(spelling) in inventory.parameters:
            return inventory.aliases[spelling]
    known = [name.removesuffix(TRAINABLE) for name in inventory.parameters]
    raise ValueError(f"The module has no parameter {alias!r}. {suggestion(alias, known)}")


def _places(
    inventory: Inventory, name: str, outside: Sequence[nn.Module] = ()
) -> list[tuple[nn.Module, str]]:
    """Each module that holds the parameter, with the attribute name of the whole tensor."""
    return [
        (owner, key.removesuffix(TRAINABLE) if isinstance(owner, Frozen) else key)
        for owner in (*inventory.modules.values(), *outside)
        for key, parameter in owner._parameters.items()
        if parameter is inventory.parameters[name]
    ]


def _split_of(owner: nn.Module, attribute: str) -> Split | None:
    return owner._splits.get(attribute) if isinstance(owner, Frozen) else None


def _frozen_mask(owner: nn.Module, attribute: str) -> Tensor:
    """A bool mask of the entries that are frozen now, on the CPU."""
    if (split := _split_of(owner, attribute)) is None:
        return torch.zeros(getattr(owner, attribute).shape, dtype=torch.bool, device="cpu")
    frozen, trainable, order = (
        getattr(owner, attribute + suffix) for suffix in (FROZEN, TRAINABLE, ORDER)
    )
    return split.join(torch.ones_like(frozen), torch.zeros_like(trainable), order).bool().cpu()


class _Division:
    """The conversion of one parameter from its current split to the one that `mask` gives."""

    def __init__(
        self, inventory: Inventory, name: str, mask: Tensor, outside: Sequence[nn.Module]
    ) -> None:
        self.places = _places(inventory, name, outside)
        for owner, attribute in self.places:
            if isinstance(owner, torch.jit.ScriptModule) or is_parametrized(owner):
                raise ValueError(
                    f"{name!r} belongs to a scripted or parametrized module, whose class cannot be "
                    "changed. Freeze it before scripting, or freeze the parametrization's original."
                )
            taken = [attribute + suffix for suffix in (FROZEN, TRAINABLE, SOURCES, ORDER)]
            if not _split_of(owner, attribute) and any(hasattr(owner, key) for key in taken):
                raise ValueError(f"To freeze {name!r}, its module must not have any of {taken}.")
        owner, attribute = self.places[0]
        whole, old = getattr(owner, attribute).detach(), _split_of(owner, attribute)
        self.split, axis_mask = _split_for(mask)
        sources = axis_mask.logical_not().argsort(stable=True).to(whole.device)

        def carry(values: Tensor) -> Tensor:
            if old is not None:
                zeros = values.new_zeros(getattr(owner, attribute + FROZEN).shape)
                order = getattr(owner, attribute + ORDER).to(values.device)
                values = old.join(zeros, values, order)
            return divide(values)[1]

        def divide(values: Tensor) -> tuple[Tensor, Tensor]:
            if self.split is None:
                return values, values
            return self.split.divide(values, sources.to(values.device), int(axis_mask.sum()))

        frozen, trainable = divide(whole)
        self.buffers = {
            FROZEN: frozen,
            SOURCES: marked(sources.int(), Indices),
            ORDER: marked(sources.argsort().int(), Indices),
        }
        self.change = Change(name, inventory.parameters[name], trainable, carry)

    def install(self) -> None:
        for owner, attribute in self.places:
            splits = dict(vars(owner).pop("_splits", {}))
            if splits.pop(attribute, None):
                _torch.rename_parameter(owner, attribute + TRAINABLE, attribute)
                for suffix in self.buffers:
                    delattr(owner, attribute + suffix)
            if self.split is not None:
                _torch.rename_parameter(owner, attribute, attribute + TRAINABLE)
                for suffix, value in self.buffers.items():
                    owner.register_buffer(attribute + suffix, value, persistent=False)
                splits[attribute] = self.split
            plain = type(owner).__bases__[1] if isinstance(owner, Frozen) else type(owner)
            owner.__class__ = frozen_class(plain) if splits else plain
            vars(owner).update({"_splits": splits} if splits else {})


def _resplit(inventory: Inventory, masks: dict[str, Tensor], optimizers: list[Any]) -> None:
    outside = holders_outside(inventory, masks)
    divisions = [_Division(inventory, name, mask, outside) for name, mask in masks.items()]
    with uninterrupted():
        commit([division.change for division in divisions], optimizers)
        for division in divisions:
            division.install()


def _split_for(mask: Tensor) -> tuple[Split | None, Tensor]:
    """The simplest split that represents `mask`, and the mask along the axis of that split."""
    if not mask.any():
        return None, mask.flatten()
    axis, axis_mask = None, mask.flatten()
    for candidate in range(mask.ndim):
        slices = mask.movedim(candidate, 0).reshape(mask.shape[candidate], -1)
        if slices.any(1).equal(slices.all(1)):
            axis, axis_mask = candidate, slices[:, 0]
            break
    count = int(axis_mask.sum())
    position: Any = (
        "first" if axis_mask[:count].all() else "last" if axis_mask[-count:].all() else "scattered"
    )
    return Split(mask.shape, axis, position), axis_mask
