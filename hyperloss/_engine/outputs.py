"""Joining the results of tiles into one value whose tensors lead with K."""

import copy
import gc
from collections.abc import Iterable, Sequence
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from hyperloss._core.numerics import widest_float
from hyperloss._engine import structure, tensordicts
from hyperloss._engine.autograd import walking
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.sandbox.closures import cell_values


class Tile(NamedTuple):
    """What consecutive sets returned."""

    size: int
    leaves: list[Any]  # Each tensor among them has a leading axis of `size`.
    node: structure.Structure
    buffers: dict[str, Tensor]  # The new values of the buffers that the code writes.


def split(result: Any) -> tuple[list[Any], structure.Structure]:
    """Flatten one set's result into leaves, so that each tensor can take a leading K axis."""
    if type(result) is Tensor:
        return [result], None
    leaves, node = structure.flatten(result)
    if node is not None:
        built: list[Any] = []
        result = structure.unflatten(node, leaves, built)
        contained = _distributions(built)
        for distribution in contained:
            _align(distribution)
        if contained:
            leaves, node = structure.flatten(result)
    for leaf in leaves:
        if _hides_tensors(leaf):
            raise TypeError(
                f"The result holds a {type(leaf).__name__} whose tensors cannot be given a K "
                "axis. Use it inside the function that you pass to `map`, and return tensors."
            )
    return leaves, node


def merge(tiles: Sequence[Tile]) -> Tile:
    """One tile of all the sets."""
    first, sizes = tiles[0], [tile.size for tile in tiles]
    leaves = [join_column(column, sizes) for column in columns(tiles)]
    buffers = {name: join_column([t.buffers[name] for t in tiles], sizes) for name in first.buffers}
    return Tile(sum(sizes), leaves, first.node, buffers)


def columns(tiles: Sequence[Tile]) -> Iterable[tuple[Any, ...]]:
    """For each leaf of the result, its value in each tile."""
    if any(tile.node != tiles[0].node for tile in tiles):
        raise ValueError("The sets returned differently structured results, which cannot stack.")
    return zip(*(tile.leaves for tile in tiles), strict=True)


def join(tiles: Sequence[Tile]) -> Outcome:
    """The result for all sets, and their new buffers."""
    whole = merge(tiles)
    built: list[Any] = []
    result = structure.unflatten(whole.node, whole.leaves, built)
    tensordicts.add_axis(built, whole.size)
    for distribution in _distributions(built):
        distribution._batch_shape = torch.Size([whole.size, *distribution.batch_shape])
    return Outcome(result, whole.buffers)


def as_tile(result: Any, size: int) -> Tile:
    """The inverse of `join`, for a result whose tensors are to be replaced."""
    leaves, node = structure.flatten(result)
    if node is not None:
        built: list[Any] = []
        one_set = structure.unflatten(node, leaves, built)
        tensordicts.remove_axis(built)
        for distribution in _distributions(built):
            distribution._batch_shape = distribution.batch_shape[1:]
        leaves, node = structure.flatten(one_set)
    return Tile(size, leaves, node, {})


def with_tensors(tile: Tile, tensors: Iterable[Any], size: int) -> Any:
    """A result of the same structure as that of `tile`, around the tensors of `size` sets."""
    remaining = iter(tensors)
    leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in tile.leaves]
    return leaves[0] if tile.node is None else join([Tile(size, leaves, tile.node, {})]).result


def detached(result: Any) -> Any:
    return structure.map_tensors(lambda tensor: tensor.detach(), result)


def reaches_beyond(result: Any, leaves: Iterable[Tensor]) -> bool:
    """Whether a backward pass from `result` would reach any tensor but `leaves`."""
    tensors = [leaf for leaf in structure.flatten(result)[0] if isinstance(leaf, Tensor)]
    return not walking.ends_at(walking.behind(*tensors), leaves)


def join_column(column: Sequence[Any], sizes: list[int]) -> Any:
    first = column[0]
    if all(isinstance(value, Tensor) for value in column):
        for value in column:
            if value.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"The sets returned tensors of shapes {list(first.shape[1:])} and "
                    f"{list(value.shape[1:])}, which cannot stack. Pad them, or reduce them "
                    "inside the function that you pass to `map`."
                )
        if len(column) > 1:
            return torch.cat(list(column))
        return first.contiguous() if first.layout == torch.strided else first
    if all(value is first or _equal(value, first) for value in column):
        return first
    if all(isinstance(value, Number) for value in column):
        values = [value for value, size in zip(column, sizes, strict=True) for _ in range(size)]
        has_floats = any(isinstance(value, float) for value in column)
        widest = widest_float(torch.get_default_device())
        return torch.tensor(values, dtype=widest if has_floats else None)
    raise TypeError(
        f"The sets returned different values of type {type(first).__name__}, which cannot stack. "
        "Return tensors instead."
    )


def _equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, FunctionType):
        return a.__code__ is b.__code__
    return (a == b) is True


def _hides_tensors(leaf: Any) -> bool:
    if isinstance(leaf, MethodType):
        referents = [leaf.__self__]
    elif isinstance(leaf, FunctionType):
        referents = cell_values(leaf)
    elif isinstance(leaf, nn.Module):
        return True
    else:
        referents = [] if isinstance(leaf, Tensor | type | ModuleType) else gc.get_referents(leaf)
    return structure.holds_tensors(referents)


# A distribution becomes one distribution with batch shape `[K, *batch_shape]`.


def _distributions(objects: list[Any]) -> list[Distribution]:
    return [value for value in objects if isinstance(value, Distribution)]


# Attributes that torch stores without batch axes -> the number of their event axes.
_UNBROADCASTED = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}


def _align(distribution: Distribution) -> None:
    """Expand parameters to the full batch shape, or K would broadcast against a missing axis."""
    state, batch = vars(distribution), distribution.batch_shape
    for name, rank in _UNBROADCASTED.items():
        if name in state:
            state[name] = state[name].expand(batch + state[name].shape[-rank:])
    if isinstance(distribution, distributions.TransformedDistribution):
        shape = batch + distribution.event_shape
        distribution.transforms = [_aligned(part, shape) for part in distribution.transforms]
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape[: len(batch)] != batch:
            raise TypeError(_cannot_stack(distribution, name))


def _aligned(transform: distributions.Transform, shape: torch.Size) -> distributions.Transform:
    transform = copy.copy(transform)  # This drops its link to its inverse.
    elementwise = isinstance(
        transform, distributions.AffineTransform | distributions.PowerTransform
    )
    for name, value in list(vars(transform).items()):
        if name == "_cached_x_y":
            vars(transform)[name] = (None, None)
        elif elementwise and isinstance(value, Tensor):
            vars(transform)[name] = value.expand(shape)
        elif any(isinstance(leaf, Tensor) for leaf in structure.flatten(value)[0]):
            raise TypeError(_cannot_stack(transform, name))
    return transform


def _cannot_stack(owner: object, name: str) -> str:
    return (
        f"The result holds a {type(owner).__name__} whose {name!r} cannot be given a K axis. "
        "Call `log_prob` or `rsample` inside the function that you pass to `map` or `loss`."
    )
