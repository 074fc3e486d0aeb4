"""Looking into, and copying, the functions that users pass."""

from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

_EMPTY = object()


def cell_values(fn: FunctionType) -> list[Any]:
    """What `fn` closes over."""
    return [_read(cell) for cell in fn.__closure__ or ()]


def _read(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return _EMPTY


def with_cells(
    fn: FunctionType, cells: Sequence[CellType], namespace: dict[str, Any] | None = None
) -> FunctionType:
    """A copy of `fn` with another closure, and optionally other globals."""
    new = FunctionType(
        fn.__code__, namespace or fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells)
    )
    new.__kwdefaults__ = fn.__kwdefaults__
    vars(new).update(vars(fn))
    return new


def frozen(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with its free and global variables bound to their current values.

    A loss that is defined inside a loop closes over the loop's variables, which have changed by the
    time that backward reruns it.
    """
    if not isinstance(fn, FunctionType):
        return fn
    cells = [CellType() if value is _EMPTY else CellType(value) for value in cell_values(fn)]
    return with_cells(fn, cells, dict(fn.__globals__))
