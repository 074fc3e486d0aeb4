"""The weights that can be refitted, in the order in which the forward reaches them."""

import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn

from hyperloss._core.layers import TRANSPOSED
from hyperloss._editing.resize.blocks import dependent_values
from hyperloss._editing.resize.units import Units
from hyperloss._engine import Value, values_in

_GATHERS = ("index", "index_select", "gather", "masked_select")
_SCATTERS = ("index_add", "index_put", "scatter", "scatter_add", "index_copy")


class Site(NamedTuple):
    """A weight that the forward multiplies by activations."""

    name: str
    axis: int  # Along which it reads its inputs.
    is_kernel: bool
    nodes: range  # From its first product to its last, in the recording.
    # Whether it is used once, on rows that are the same in the dense module and in a pruned one.
    is_aligned: bool
    input: Value

    def matrix(self, weight: Tensor) -> Tensor:
        """A tensor like the weight, with a row for each output and a column for each input."""
        return weight.flatten(1) if self.is_kernel else weight.movedim(self.axis, -1).flatten(0, -2)

    def weight(self, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The reverse of `matrix`."""
        if self.is_kernel:
            return matrix.reshape(shape)
        others = [size for axis, size in enumerate(shape) if axis != self.axis]
        return matrix.reshape(*others, shape[self.axis]).movedim(-1, self.axis)


def sites_of(units: Units) -> list[Site]:
    """Weights tied to an embedding are no sites, nor are grouped and transposed kernels."""
    inventory, nodes = units.inventory, units.recording.nodes
    places = {value: i for i, node in enumerate(nodes) for value in values_in(node.result)}
    counts, routed = Counter(slot.name for slot in units.readers), _routed(units)
    embeddings = {id(m.weight) for m in inventory.modules.values() if isinstance(m, nn.Embedding)}
    inputs, sites = dependent_values(units, ()), []
    for (name, axis), results in units.readers.items():
        weight, node = inventory.parameters.get(name), nodes[places[results[0]]]
        if weight is None or counts[name] > 1 or id(weight) in embeddings:
            continue
        is_kernel = node.op.overloadpacket.__name__ == "convolution"
        if isinstance(inventory.owners[name], TRANSPOSED) or (is_kernel and axis != 1):
            continue
        input = next((value for value in node.operands() if value in inputs), None)
        if input is not None and (is_kernel or weight.ndim <= 3):
            is_aligned = (
                len(results) == 1 and input not in routed and (is_kernel or weight.ndim < 3)
            )
            span = range(places[results[0]], places[results[-1]] + 1)
            while input in places and nodes[places[input]].op.is_view:
                source = next(iter(nodes[places[input]].operands()))
                if math.prod(source.shape) != math.prod(input.shape):
                    break
                input = source
            sites.append(Site(name, axis, is_kernel, span, is_aligned, input))
    return sorted(sites, key=lambda site: site.nodes.start)


def stages_of(sites: list[Site]) -> list[list[Site]]:
    """Neighbours that read the same rows, as q, k and v do, are fitted in one stage."""
    stages: list[list[Site]] = []
    for site in sites:
        last = stages[-1][-1] if stages else None
        are_plain = last and all(s.is_aligned and not s.is_kernel for s in (last, site))
        if last and are_plain and last.input is site.input:
            stages[-1].append(site)
        else:
            stages.append([site])
    return stages


def _routed(units: Units) -> set[Value]:
    """The values whose rows a layer's outputs have chosen, as for one expert of a mixture."""
    computed, routed = {product.result for product in units.products}, set[Value]()
    for node in units.recording.nodes:
        name, operands = node.op.overloadpacket.__name__.strip("_"), [*node.operands()]
        if not computed.isdisjoint(operands):
            computed.update(values_in(node.result))
        is_chosen = name in _GATHERS and not computed.isdisjoint(operands[1:])
        if is_chosen or (name not in _SCATTERS and not routed.isdisjoint(operands)):
            routed.update(values_in(node.result))
    return routed
