"""The table of ATen operators, and what its entries have in common."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, Operand, pointwise

F = TypeVar("F", bound=Callable[..., Any])
Dims = Sequence[int] | int | None

TABLE: dict[Any, Callable[..., Any]] = {}


class Checked(NamedTuple):
    """A result for which torch would raise an error, unless `condition` holds everywhere."""

    result: Any
    condition: Expression


def overload(name: str) -> Any:
    """`torch.ops.aten.<name>`, in its default overload unless the name has another."""
    space, _, name = name.rpartition("::")
    return attrgetter(name if "." in name else f"{name}.default")(
        getattr(torch.ops, space or "aten")
    )


def operator(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(map(overload, names.split()), function))
        return function

    return register


def where(condition: Expression, a: Operand, b: Operand) -> Expression:
    return pointwise("where", condition, a, b)


def positions(shape: ex.Shape, axis: int) -> Expression:
    """Each element's index along `axis`."""
    numbers = ex.constant(range(shape[axis]), (shape[axis],))
    return ex.axes(numbers, [0 if i == axis else None for i in range(len(shape))], shape)


def wrapped(x: Expression, dims: Dims) -> list[int]:
    """The axes of a reduction, counted from the front. None or an empty list means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % len(x.shape) for dim in dims] if dims and x.shape else list(range(len(x.shape)))


def squeezed(x: Expression, dims: Sequence[int]) -> Expression:
    return ex.axes(x, [i for i, size in enumerate(x.shape) if i not in dims or size > 1])
