"""Sets that share one weight."""

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.factored import as_tensor, built, factors_of
from hyperloss._core.factored_operations import for_sets
from hyperloss._core.factors import Factors, as_part, spread
from hyperloss._core.masks import divides


@_torch.uncompiled
def low_rank(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """K weights `weight + left @ right`, held as these factors.

    The result acts as a `[K, *weight.shape]` tensor. The engine multiplies by `weight` once for all
    sets, and a `Trainer` trains `left` and `right`. Gradients reach all three.

    >>> hl.low_rank(torch.randn(300, 200), torch.randn(64, 300, 2), torch.randn(64, 2, 200))
    FactoredTensor(shape=[64, 300, 200], rank=2)

    Args:
        weight: A matrix `[rows, columns]`, or a kernel, which counts as `weight.flatten(1)`. It is
            not copied. It may also be the result of `low_rank` or `scaled`.
        left: `[K, rows, rank]`. The rows are the outputs of a Linear or Conv layer, the inputs of a
            transposed Conv or Hugging Face's Conv1D, and the ids of an Embedding.
        right: `[K, rank, columns]`. One of the two may have K = 1, if all sets share it.
    """
    form = _read("low_rank", weight, left=left, right=right)
    base = form.base
    if base.ndim < 2:
        raise ValueError(
            f"low_rank needs a matrix or a kernel, but weight has shape {list(base.shape)}. "
            "For a bias, give the sets as `bias + changes`."
        )
    rows, columns = base.flatten(1).shape
    if right.ndim > 3 and right.shape[2:] == base.shape[1:]:
        right = right.flatten(2)
    if not (
        left.ndim == 3 and left.shape[1] == rows and right.shape[1:] == (left.shape[2], columns)
    ):
        fix = ""
        if left.ndim == right.ndim == 2:
            fix = " The K axis is missing: for one set, pass `left[None]` and `right[None]`."
        elif (left.shape[1:2], right.shape[2:]) == ((columns,), (rows,)):
            fix = " They fit the transposed weight: pass `right.mT` and `left.mT`."
        raise ValueError(
            f"For a weight of shape {list(base.shape)}, expected left [K, {rows}, rank] and right "
            f"[K, rank, {columns}], but got {list(left.shape)} and {list(right.shape)}.{fix}"
        )
    count = _common_count(form, left=left, right=right)
    form = for_sets(form, count)
    dtype = torch.promote_types(left.dtype, right.dtype)
    left, right = (_for_sets(as_part(part.to(dtype), base), count) for part in (left, right))
    if form.rank:
        left, right = torch.cat([form.left, left], -1), torch.cat([form.right, right], -2)
    return as_tensor(form._replace(left=left, right=right) if left.shape[-1] else form)


@_torch.uncompiled
def scaled(weight: Tensor, gates: Tensor) -> Tensor:
    """K weights `weight * gates`, held as these factors.

    The result acts as a `[K, *weight.shape]` tensor. The engine applies the gates to a layer's
    inputs or outputs, and a `Trainer` trains them. Gradients reach both.

    >>> hl.scaled(torch.randn(768, 768), torch.rand(16, 1, 12) < 0.5)  # 12 blocks of columns.
    FactoredTensor(shape=[16, 768, 768], rank=0, columns=12)

    Args:
        weight: It is not copied. It may also be the result of `low_rank` or `scaled`.
        gates: Float or bool, with the axes of `weight` behind a K axis, as for masks: `[K, out, 1]`
            or `[K, 1, in]` for a Linear layer, and the other way round for Hugging Face's Conv1D.
            If an axis is shorter by a whole factor, each gate covers a block. The result is an
            ordinary tensor if `weight` is a vector, or the gates vary along two axes or a kernel.
    """
    form = _read("scaled", weight, gates=gates)
    shape = form.base.shape
    if gates.ndim != len(shape) + 1 or not all(map(divides, gates.shape[1:], shape)):
        raise ValueError(
            f"For a weight of shape {list(shape)}, expected gates with a K axis and {len(shape)} "
            f"more, but got {list(gates.shape)}. An axis may be shorter than the weight's only by "
            "a whole factor: give it size 1 if the gates are the same along it."
        )
    count = _common_count(form, gates=gates)
    form, gates = for_sets(form, count), _for_sets(gates, count)
    if (gated := form.gated(gates)) is not None:
        return as_tensor(gated)
    return built(form, "`scaled`") * spread(gates, form.base)


def _read(caller: str, weight: Tensor, **parts: Tensor) -> Factors:
    for name, value in ({"weight": weight} | parts).items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{caller}'s {name} must be a tensor, but got {type(value).__name__}.")
        if value.is_complex() or (name == "weight" and not value.is_floating_point()):
            raise TypeError(f"{caller} takes real floats, but {name} has dtype {value.dtype}.")
        if value.device != weight.device:
            raise ValueError(f"{name} is on {value.device}, but weight is on {weight.device}.")
        if value.layout != torch.strided:
            raise TypeError(f"{caller} takes dense tensors, but {name} has layout {value.layout}.")
    return factors_of(weight) or Factors.of(weight, [1])


def _common_count(form: Factors, **parts: Tensor) -> int:
    counts = {"weight": len(form.left)} | {name: len(part) for name, part in parts.items()}
    different = {name: count for name, count in counts.items() if count != 1}
    if len(set(different.values())) > 1:
        found = " and ".join(f"{count} in {name}" for name, count in different.items())
        raise ValueError(f"The number of sets must be the same, or 1, but it is {found}.")
    return next(iter(different.values()), 1)


def _for_sets(part: Tensor, count: int) -> Tensor:
    return part if len(part) == count else part.expand(count, *part.shape[1:])
