"""Keeping integers exact, although the kernels hold them in floats.

Every integer that a run reads or makes must be small. Then the sum of two is exact, and no dtype
wraps around. A run that meets a larger one fails a check, and torch runs the call instead.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression, pointwise
from hyperloss._engine.trace.graph import Node, Value

LIMIT = 2**23  # Up to twice this, float32 holds every integer. movement.h has it too.


def is_small(x: Expression) -> Expression:
    return pointwise("abs", x) < LIMIT


def truncated(x: Expression) -> Expression:
    # An integer has no -0, and adding 0 removes it.
    return ex.make("pointwise", ex.broadcast(pointwise("trunc", x), 0), x.shape, "add")


def intermediates(result: Expression, operands: Iterable[Expression]) -> Iterator[Expression]:
    """Bounds on the products and partial sums within one operator, which may cancel in `result`."""
    for x in ex.in_order([result], set(operands)):
        adds_up = (
            x.kind == "product"
            or (x.kind == "reduce" and x.option[0] == "sum")
            or (x.kind == "scatter" and x.option[1] == "scatter_add")
        )
        if adds_up:
            yield ex.make(x.kind, [pointwise("abs", arg) for arg in x.args], x.shape, x.option)
        elif ex.is_pointwise(x, "mul"):
            yield x


def converted_to(node: Node, constants: Mapping[Value, Tensor]) -> torch.dtype | None:
    """The dtype that torch gives a pointwise operator's operands, if that may change a value.

    So `x > -1` compares bytes with 255, and `x > 1.99999999` compares integers with 2.
    """
    if torch.Tag.pointwise not in node.op.tags or not isinstance(node.result, Value):
        return None
    dtype = node.result.dtype
    if dtype == torch.bool and len(node.args) == 2:
        dtype = torch.result_type(*map(_example, node.args))
    elif dtype.is_floating_point:
        return None
    return None if all(_survives(arg, dtype, constants) for arg in node.args) else dtype


def _example(operand: Any) -> Any:
    """An empty tensor of the dtype and rank of `operand`, which decide how torch promotes it."""
    if not isinstance(operand, Value):
        return operand
    return torch.empty([0] * len(operand.shape), dtype=operand.dtype, device="cpu")


def _survives(operand: Any, dtype: torch.dtype, constants: Mapping[Value, Tensor]) -> bool:
    """Whether the kernels hold the value that it has in `dtype`, whichever float they use."""
    if operand is None or dtype == torch.bool:
        return True
    if dtype.is_floating_point or dtype.is_complex:
        if isinstance(operand, Value):
            return dtype.itemsize >= 4 and not operand.dtype.is_floating_point
        return torch.tensor(operand, dtype=torch.float32, device="cpu").item() == operand
    limits = torch.iinfo(dtype)
    if not isinstance(operand, Value):
        return limits.min <= operand <= limits.max
    if torch.promote_types(operand.dtype, dtype) == dtype:
        return True
    if operand in constants:  # Only a tensor without axes is ever narrowed.
        return limits.min <= constants[operand].item() <= limits.max
    return limits.max >= LIMIT
