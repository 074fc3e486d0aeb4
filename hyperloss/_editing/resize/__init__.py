"""Shrinking and growing layers during training.

All the work is done on a copy, in edits that are each checked. Only then does the module change.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import check_count, suggestion, warn
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory, unwrapped
from hyperloss._editing.resize import layers, pretrained
from hyperloss._editing.resize.draft import Draft
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.structure import removed_layers, restructure
from hyperloss._editing.resize.units import INPUT
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._editing.surgery import (
    Optimizers,
    commit,
    forget,
    holders_outside,
    in_the_modules_mode,
    read_optimizers,
)
from hyperloss._training.history import units_changed


@in_the_modules_mode
def resize(
    module: nn.Module,
    example_input: Any,
    keep: Mapping[str, Any] | None = None,
    optimizer: Optimizers = None,
    *,
    grow: Mapping[str, int] | None = None,
    keep_inputs: Any = None,
    grow_inputs: int = 0,
    mask: Mapping[str, Tensor] | None = None,
) -> Tensor | None:
    """Remove units from layers, or add some, in place. The layers that depend on them follow.

    Parameters stay the same objects, so an optimiser's groups and scheduler stay intact. If the
    resize is refused, nothing has changed. It is refused if it reaches a recurrent layer, a frozen,
    masked or parametrized weight, part of an attention head, a softmax across the units, or a size
    that is written into the forward. A layer that does not run on the example does not follow.

    >>> module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> hl.resize(module, torch.ones(1, 4), keep={"0": [0, 2, 5]}, keep_inputs=[1, 3])
    tensor([1, 3])
    >>> module[0].weight.shape, module[2].weight.shape
    (torch.Size([3, 2]), torch.Size([2, 3]))

    Args:
        module: The network.
        example_input: A batch that it runs on: a tensor, a tuple of arguments, or a dict of them.
        keep: For Linear, Conv and Embedding layers by name, which output units or channels stay: a
            list, slice or bool mask. They keep their order.
        optimizer: One or several that have already taken steps. Their state is sliced to match,
            and is zero for new entries.
        grow: For such layers, how many units to add after those that stay. The module's function
            does not change.
        keep_inputs: Which features or channels of the input stay.
        grow_inputs: How many to add at its end. The module ignores them until it has trained.
        mask: In place of the above, a mask such as `find_mask(..., pattern="groups")` gives. It is
            multiplied into the weights, and the units that it empties are removed. The outputs are
            those of the masked module in eval mode. If any masked unit has to stay, a warning says
            why.

    Returns:
        The indices of the input's features that stay, or None if the input is not of floats.
    """
    module, optimizers = unwrapped(module), read_optimizers(optimizer)
    check_count("grow_inputs", grow_inputs, 0)
    if mask is not None and (keep or grow or grow_inputs or keep_inputs is not None):
        raise ValueError("Pass either mask, or keep and grow. They would count units differently.")
    draft = Draft(module, Example.read(module, example_input))
    features, axis = draft.example.features, draft.example.axis
    wanted = {_root(module, "keep", name): index for name, index in _items("keep", keep)}
    counts = {_root(module, "grow", name): count for name, count in _items("grow", grow)}
    wanted |= {} if keep_inputs is None else {INPUT: keep_inputs}
    counts |= {INPUT: grow_inputs} if grow_inputs else {}
    if features is None and INPUT in wanted | counts:
        raise ValueError("The input can be resized only if its first tensor is of floats.")

    with torch.no_grad():
        if mask is not None:
            draft.follow(mask)
        draft.shrink(wanted)
        kept = None if features is None else torch.arange(features.shape[axis], device="cpu")
        if kept is not None and draft.edits:
            kept = kept[draft.edits[0].sources.get(Slot(INPUT, axis), slice(None))]
        draft.grow(counts)
    adopt(module, draft, optimizers)
    return kept


def adopt(module: nn.Module, draft: Draft, optimizers: list[torch.optim.Optimizer]) -> None:
    """Make the module what its draft has become. If that is refused, nothing has changed."""
    inventory = Inventory(module)
    changes, cuts = draft.changes(inventory), draft.cuts()
    if outside := holders_outside(inventory, cuts):
        raise ValueError(
            f"The resize reaches a weight that is tied to a {type(outside[0]).__name__} outside "
            "the module. Pass a module that holds both layers."
        )
    for warning in dict.fromkeys(draft.warnings):  # Before any change, in case warnings are errors.
        warn(warning, UserWarning)
    with uninterrupted():
        commit(changes, optimizers)
        units_changed(inventory.tensors[name] for name in cuts)
        for edit in draft.edits:
            restructure(module, edit.records)
            for path in removed_layers(edit.records):
                module.get_submodule(path).load_state_dict(
                    draft.module.get_submodule(path).state_dict()
                )
        staying = set(module.parameters())
        forget({p for p in inventory.parameters.values() if p not in staying}, optimizers)
        for path, model in pretrained.models_in(module) if draft.edits else ():
            pretrained.update_config(model)
            prefix = layers.key(path, "")
            pretrained.update_generation(
                model, {n.removeprefix(prefix): c for n, c in cuts.items()}
            )


def _items(argument: str, given: Mapping[str, Any] | None) -> Any:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict by layer name, but got {type(given).__name__}.")
    return (given or {}).items()


def _root(module: nn.Module, argument: str, name: str) -> str:
    """The first name of the layer that has this one."""
    modules = dict(module.named_modules(remove_duplicate=False))
    known = {
        layer: path
        for path, layer in module.named_modules()
        if layers.is_weighted(layer) or isinstance(layer, nn.Embedding)
    }
    if modules.get(name) not in known:
        is_parameter = argument == "keep" and name in dict(module.named_parameters())
        raise ValueError(
            f"{argument} has {name!r}, which is not a Linear, Conv or Embedding layer. "
            + suggestion(name, list(known.values()))
            + " A mask is passed as `mask=`." * is_parameter
        )
    return known[modules[name]]
