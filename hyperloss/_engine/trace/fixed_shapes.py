"""Torch calls that a graph cannot hold as they are, though only a shared tensor stands in the way.

Each is spelled out in two parts: work on the shared tensor, which stays off the tape, and operators
whose results have fixed shapes. A BatchNorm of shared values is split in the same way, because its
per-set running statistics would otherwise put its output, and all that follows, on the tape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Varies = Callable[[Tensor], bool]

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_MASKED_SELECT = (torch.masked_select, Tensor.masked_select)
_PRODUCTS = (torch.sparse.mm, torch.spmm, torch.mm, Tensor.mm)
_PRODUCTS += (torch.matmul, Tensor.matmul, Tensor.__matmul__)  # type: ignore[assignment]
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def spelled_out(func: Any, args: Any, kwargs: Any, varies: Varies) -> Callable[[], Any] | None:
    """What to run in place of the call, if anything. A call that would raise is left alone."""
    if func is F.batch_norm and len(args) == 3 and len(kwargs) == 5:
        return _shared_batch_norm(varies, *args, **kwargs)
    if kwargs or len(args) < 2:
        return None
    if func in _INDEXING:
        return _by_positions(func, varies, *args)
    if len(args) > 2 or not (isinstance(args[0], Tensor) and isinstance(args[1], Tensor)):
        return None
    if func in _MASKED_SELECT and args[1].dtype == torch.bool and args[0].ndim == args[1].ndim:
        return _by_positions(Tensor.__getitem__, varies, *args)
    if func in _PRODUCTS and args[0].layout in _SPARSE and varies(args[1]):
        matrix, dense = args
        fits = matrix.shape[1:] == dense.shape[:1] and dense.ndim == 2 and not matrix.dense_dim()
        # The other products give the sparse matrix a dense gradient.
        has_same_gradient = not matrix.requires_grad or (func is _PRODUCTS[0] and matrix.is_sparse)
        if fits and has_same_gradient and matrix.dtype == dense.dtype:
            return partial(_sparse_product, matrix, dense)
    return None


def _shared_batch_norm(
    varies: Varies, input: Tensor, *running: Any, **options: Any
) -> Callable[[], Any] | None:
    """In training, the output does not depend on the running statistics, which each set has."""
    weight, bias, momentum, eps = (options[key] for key in ("weight", "bias", "momentum", "eps"))
    is_usual = options["training"] and type(momentum) is type(eps) is float and eps > 0
    if not (is_usual and all(t is not None and varies(t) for t in running)):
        return None
    if any(t is not None and varies(t) for t in (input, weight, bias)):
        return None
    if any(t.shape != input.shape[1:2] for t in running) or input.numel() <= input.shape[1]:
        return None

    def run() -> Tensor:
        found = [input.new_zeros(t.shape, dtype=t.dtype) for t in running]
        output = torch.batch_norm(input, weight, bias, found[0], found[1], True, 1.0, eps, True)
        for statistic, new in zip(running, found, strict=True):
            statistic.mul_(1 - momentum).add_(new * momentum)
        return output

    return run


def _sparse_product(matrix: Tensor, dense: Tensor) -> Tensor:
    matrix = matrix.to_sparse_coo().coalesce()
    rows, columns = matrix.indices()
    terms = dense.index_select(0, columns) * matrix.values()[:, None]
    return dense.new_zeros(len(matrix), dense.shape[1]).index_add(0, rows, terms)


def _by_positions(
    func: Any, varies: Varies, tensor: Tensor, index: Any, *value: Any
) -> Callable[[], Any] | None:
    """`tensor[mask]`, with the positions of the mask's true entries in its place."""
    items = index if type(index) is tuple else (index,)
    masks = [i for i, item in enumerate(items) if _is_mask(item)]
    if not masks or any(varies(items[i]) for i in masks):
        return None
    if value and not (isinstance(value[0], Tensor) and value[0].ndim):
        return None  # Filling in one value needs no positions.
    if not any(map(varies, (tensor, *value))):
        return None
    widths = [*map(_axes_taken, items)]
    if None in widths:
        return None
    for i in masks:
        from_the_end = any(item is ... for item in items[:i])
        first = tensor.ndim - sum(widths[i:]) if from_the_end else sum(widths[:i])  # type: ignore[arg-type]
        if first < 0 or tensor.shape[first : first + items[i].ndim] != items[i].shape:
            return None

    def run() -> Any:
        parts = [item.nonzero(as_tuple=True) if _is_mask(item) else (item,) for item in items]
        return func(tensor, sum(parts, ()), *value)

    return run


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.ndim > 0


def _axes_taken(item: Any) -> int | None:
    if isinstance(item, Tensor) and item.dtype != torch.uint8:
        return item.ndim if item.dtype == torch.bool else 1
    return 0 if item is None or item is ... else 1 if type(item) in (int, slice) else None
