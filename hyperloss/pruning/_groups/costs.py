"""The FLOPs or parameters of a module, as a function of how many members each group keeps."""

import math
import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from hyperloss._core.layers import GROUPED_PRODUCTS
from hyperloss._editing.resize import layers
from hyperloss._editing.resize.units.labels import Slot
from hyperloss._engine import Node, Value, substitute, values_in
from hyperloss.pruning._groups.catalogue import Catalogue

# A cost, the units along the axes that it grows with, and its layer.
Term = tuple[int, list[Tensor], str]

# These are in `Units.products`.
_FOLLOWED = ("mm", "bmm", "addmm", "baddbmm", "convolution", *GROUPED_PRODUCTS)
_PRODUCT = re.compile(
    r"(mm|mv|dot|conv|convolution|attention|cdist|dist|rnn|lstm|gru)(_|$)|gemm|matmul|^_?(tri|bi)?linear"
)


class Cost:
    """A sum of terms, each of which is in proportion to the widths of at most three axes."""

    def __init__(self, catalogue: Catalogue, kind: str) -> None:
        self.kind = kind
        self.sizes = torch.tensor(catalogue.sizes, dtype=torch.double, device="cpu")
        whole = torch.cat([torch.zeros_like(self.sizes), self.sizes.new_ones(1)])
        factors, shares, self._layers = [], [], []
        for factor, axes, layer in _flops(catalogue) if kind == "flops" else _parameters(catalogue):
            counts = [catalogue.group_of[catalogue.members(units)] for units in axes]
            found = [c.bincount(minlength=len(whole)).double() / len(c) for c in counts]
            found = [share for share in found if share[:-1].any()]
            factors.append(factor)
            self._layers.append(layer)
            shares.append(torch.stack([*found, whole, whole, whole][:3]))
        self._factors = torch.tensor(factors, dtype=torch.double, device="cpu")
        # For each term and axis, the share of that axis in each group, and lastly in none.
        self._shares = torch.stack(shares) if shares else whole.new_zeros(0, 3, len(whole))
        self.dense = self(self.sizes)

    def __call__(self, counts: Tensor) -> float:
        return float(self._widths(counts).prod(1) @ self._factors)

    def slopes(self, counts: Tensor) -> Tensor:
        """For each group, about what one more member would cost."""
        widths = self._widths(counts)
        others = widths.roll(1, 1) * widths.roll(2, 1) * self._factors[:, None]
        return (others[..., None] * self._shares[..., :-1]).sum((0, 1)) / self.sizes

    def largest_at(self, counts: Tensor) -> str:
        """The layer that costs most at these sizes."""
        totals: Counter[str] = Counter()
        costs = self._widths(counts).prod(1) * self._factors
        for layer, cost in zip(self._layers, costs, strict=True):
            totals[layer] += round(float(cost))
        return totals.most_common(1)[0][0]

    def _widths(self, counts: Tensor) -> Tensor:
        return self._shares[..., :-1] @ (counts / self.sizes) + self._shares[..., -1]


def check_countable(catalogue: Catalogue) -> None:
    for node, scope in _other_products(catalogue):
        if _count(node) is None:
            raise ValueError(
                f"The FLOPs of `{node.op}` in {scope or 'the forward'!r} cannot be counted. "
                "Register them with `torch.utils.flop_counter.register_flop_formula`, leave that "
                'layer out of `select`, or use cost="parameters".'
            )


def _flops(catalogue: Catalogue) -> Iterator[Term]:
    """The FLOPs of products and convolutions in eval mode, with two for each multiply-add."""
    for product in catalogue.units.products:
        if _is_counted(catalogue, product.scope, product.weight):
            yield product.flops, product.widths, product.scope
    for node, scope in _other_products(catalogue):
        yield _count(node) or 0, [], scope  # As if no pruning made them cheaper.


def _is_counted(catalogue: Catalogue, scope: str, weight: str | None) -> bool:
    inventory, layer = catalogue.units.inventory, catalogue.module.get_submodule(scope)
    own = [inventory.names[id(parameter)] for parameter in layer.parameters()]
    names = [weight] if weight in inventory.parameters else own
    is_selected = not catalogue.selected.isdisjoint(names or inventory.parameters)
    return is_selected and (scope in catalogue.draft.in_eval or not layers.is_weighted(layer))


def _other_products(catalogue: Catalogue) -> Iterator[tuple[Node, str]]:
    """The products that `Units` does not follow. A custom operator on two matrices may be one."""
    recording = catalogue.units.recording
    for node, scope in zip(recording.nodes, recording.scopes, strict=True):
        name, is_custom = node.op.overloadpacket.__name__, node.op.namespace != "aten"
        matrices = sum(len(value.shape) > 1 for value in _factors(node))
        is_other = name not in _FOLLOWED and _PRODUCT.search(name)
        if (is_other or (is_custom and matrices > 1)) and _is_counted(catalogue, scope, None):
            yield node, scope


def _factors(node: Node) -> list[Value]:
    return [value for value in node.operands() if value.dtype.is_floating_point]


def _count(node: Node) -> int | None:
    name, factors = node.op.overloadpacket.__name__.strip("_"), _factors(node)
    size = math.prod(next(values_in(node.result)).shape)
    if name in ("mv", "addmv", "dot", "vdot"):
        return 2 * math.prod(factors[-2].shape)
    if name in ("addmm", "baddbmm", "addbmm"):  # The first two are the in-place forms.
        return 2 * math.prod(factors[1].shape) * factors[2].shape[-1]
    if name == "trilinear" and len(factors[1].shape) == 3:  # As for `nn.Bilinear`.
        return 2 * size * math.prod(factors[1].shape[1:])
    if name in ("cdist_forward", "euclidean_dist"):
        return 2 * size * factors[0].shape[-1]
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, which is slow.

    formula = FlopCounterMode(display=False).flop_registry.get(node.op.overloadpacket)
    args, named, result = substitute(
        (node.args, [*node.kwargs.values()], node.result),
        Value,
        lambda value: torch.empty(value.shape, dtype=value.dtype, device="meta"),
    )
    return formula and formula(*args, **dict(zip(node.kwargs, named, strict=True)), out_val=result)


def _parameters(catalogue: Catalogue) -> Iterator[Term]:
    slots = catalogue.units.slots
    for name, parameter in catalogue.units.inventory.parameters.items():
        if name in catalogue.selected:
            axes = [slots.get(Slot(name, axis)) for axis in range(parameter.ndim)]
            yield parameter.numel(), [units for units in axes if units is not None], name
