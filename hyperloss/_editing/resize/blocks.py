"""Which modules give way to a `Constant` when a residual branch loses all its units."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from hyperloss._editing.resize.layers import argument_count, is_in, key
from hyperloss._editing.resize.replacements import ResizedAttention
from hyperloss._editing.resize.structure import AWAY
from hyperloss._editing.resize.units import INPUT, Units
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._editing.resize.units.recording import Call
from hyperloss._engine import Value, values_in


def removals(units: Units, gone: Tensor) -> dict[str, Tensor]:
    """The `AWAY` record of each outermost module whose output no longer depends on its input."""
    emptied = [slot for slot, members in units.slots.items() if gone[members].all()]
    if not emptied:
        return {}
    dependent = dependent_values(units, emptied)
    outputs = dependent_values(units, ()).intersection(units.recording.outputs)
    if any(slot.name == INPUT for slot in emptied) or not outputs <= dependent:
        raise ValueError(f"The resize would leave {emptied[0].layer!r} with no units.")

    inventory, records, done = units.inventory, {}, set[nn.Module]()
    names = {slot.name for slot in emptied}
    firsts = _first_of_each_type(inventory.root)
    for path, layer in inventory.root.named_modules():
        own = {inventory.names[id(parameter)]: parameter for parameter in layer.parameters()}
        if layer in done or not path or names.isdisjoint(own):
            continue
        if any(parameter.ndim > 1 and name not in names for name, parameter in own.items()):
            continue
        if any(getattr(part, "layer_idx", None) in firsts for part in layer.modules()):
            raise ValueError(
                f"The resize would remove {path!r}, from whose cached keys Transformers reads the "
                "length of the sequence."
            )
        calls = units.recording.calls.get(path, [])
        shapes = {_shape(units, call, gone, dependent) for call in calls}
        if isinstance(layer, ResizedAttention):  # It runs without heads, and its parent needs it.
            done.update(layer.modules())
        elif argument_count(layer) > 1 and not _attends(units, path):
            continue  # They may matter in another call. So its forward stays, and its layers go.
        elif len(shapes) == 1 and (shape := shapes.pop()):
            done.update(layer.modules())
            records[key(path, AWAY)] = torch.tensor(shape, device="cpu")
    return records


def _first_of_each_type(module: nn.Module) -> set[int]:
    """The numbers of a Hugging Face model's first full attention, first sliding one, and so on."""
    configs = (vars(layer).get("config") for layer in module.modules())
    lists = [getattr(config, "layer_types", None) or [] for config in configs]
    return {0} | {types.index(kind) for types in lists for kind in types}


def _attends(units: Units, path: str) -> bool:
    """Whether the layer multiplies activations. Such code seldom runs with no heads at all."""
    return any(p.weight is None and is_in(p.scope, path) for p in units.products)


def dependent_values(units: Units, emptied: Collection[Slot]) -> set[Value]:
    """The values that depend on the module's inputs, once those slots have no units."""
    uses = units.readers, units.writers
    cut = {result for slot in emptied for kind in uses for result in kind.get(slot, ())}
    dependent = set(units.recording.inputs)
    for node in units.recording.nodes:
        if not dependent.isdisjoint(node.operands()):
            dependent.update(value for value in values_in(node.result) if value not in cut)
    return dependent


def _shape(
    units: Units, call: Call, gone: Tensor, dependent: set[Value]
) -> tuple[int, int, int] | None:
    """The arguments of a `Constant` that gives what the call gave, if there is one."""
    axes = units.axes(call.output)
    if call.input is None or call.output is None or len(axes) != 1:
        return None
    ((axis, members),) = axes.items()
    before, after = (v.shape[:axis] + v.shape[axis + 1 :] for v in (call.input, call.output))
    width = int((~gone[members]).sum())
    if before != after or (width and call.output in dependent):
        return None
    return axis - len(call.output.shape), width, call.items
