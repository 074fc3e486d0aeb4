"""Average pooling, interpolation, and padding by reflection or replication.

Each is a fixed linear map of each spatial axis in turn, and its gradient is the transposed map. The
matrix is found by running torch's own operator on an identity matrix, so every option is torch's.
Its zeros are left out of the sums, so unlike in torch they pass on no NaN or infinity.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.geometry import Windows
from hyperloss._engine.ir.operators.table import operator, overload

_LONGEST_AXIS = 2048  # The identity matrix has the square of this many elements.
_AGREEMENT = 1e-3  # With torch, on a random image. Another choice of pixels is far beyond this.

# From an axis, the spatial shape of the identity and the operator's arguments, to arguments that
# leave every other axis alone.
Isolate = Callable[..., Sequence[Any]]


def _only(axis: int, values: Sequence[Any], neutral: Sequence[Any]) -> list[Any]:
    return [values[i % len(values)] if i == axis else other for i, other in enumerate(neutral)]


def _for_average(
    axis: int,
    shape: ex.Shape,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Sequence[Any]:
    ones = [1] * len(shape)
    windows = _only(axis, kernel, ones), _only(axis, stride or kernel, ones)
    padding = _only(axis, padding, [0] * len(shape))
    return *windows, padding, ceil_mode, count_include_pad, divisor and (1 if axis else divisor)


def _for_size(axis: int, shape: ex.Shape, size: Sequence[int], *options: Any) -> Sequence[Any]:
    """The options are `align_corners`, where the operator has that, and a scale for each axis."""
    flags = [option for option in options if isinstance(option, bool)]
    scales = [scale if i == axis else None for i, scale in enumerate(options[len(flags) :])]
    return _only(axis, size, shape), *flags, *scales


def _for_padding(axis: int, shape: ex.Shape, amounts: Sequence[int]) -> Sequence[Any]:
    return [[n if i // 2 == len(shape) - 1 - axis else 0 for i, n in enumerate(amounts)]]


@lru_cache(maxsize=64)
def _matrices(op: Any, isolate: Isolate, sizes: ex.Shape, args: tuple[Any, ...]) -> list[Tensor]:
    """For each spatial axis, `[positions of the result, positions of the input]`."""
    if max(sizes) > _LONGEST_AXIS:
        raise NotImplementedError
    matrices = []
    for axis, size in enumerate(sizes):
        shape = ex.resized((1,) * len(sizes), axis, size)
        identity = torch.eye(size, dtype=torch.float64, device="cpu").view(1, size, *shape)
        matrices.append(op(identity, *isolate(axis, shape, *args)).view(size, -1).T)
    return matrices


def _check(matrices: Sequence[Tensor], reference: Callable[[Tensor], Tensor]) -> None:
    """At some scales, which pixel torch takes for the nearest depends on the dtype and kernel."""
    shape = 1, 1, *(matrix.shape[1] for matrix in matrices)
    generator = torch.Generator().manual_seed(0)
    image = found = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
    for matrix in matrices:
        found = torch.tensordot(found, matrix, ([2], [1]))
    for expected in (reference(image), reference(image.float()).double()):
        if expected.shape != found.shape or not found.allclose(expected, _AGREEMENT, _AGREEMENT):
            raise NotImplementedError


def _mapped(x: Expression, matrices: Sequence[Tensor]) -> Expression:
    """The last axis has the shortest runs in memory, so it is done where there is less to do."""
    axes = list(enumerate(matrices, len(x.shape) - len(matrices)))
    for axis, matrix in axes[::-1] if len(matrices[-1]) > x.shape[-1] else axes:
        members: list[list[tuple[int, float]]] = [[] for _ in matrix]
        entries = matrix.nonzero().tolist(), matrix[matrix != 0].tolist()
        for (result, at), weight in zip(*entries, strict=True):
            members[result].append((at, weight))
        if members != [[(at, 1)] for at in range(x.shape[axis])]:
            x = ex.over_windows("sum", [x], axis, Windows.of(members, x.shape[axis]))
    return x


def _frozen(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)


def _forward(name: str, isolate: Isolate, rank: int, x: Expression, *args: Any) -> Expression:
    matrices = _matrices(overload(name), isolate, x.shape[-rank:], _frozen(args))
    _check(matrices, lambda image: overload(name)(image, *args))
    return _mapped(x, matrices)


def _backward(name: str, isolate: Isolate, rank: int, grad: Expression, *args: Any) -> Expression:
    """`args` has the input first, or else its shape second."""
    has_input = isinstance(args[0], Expression)
    sizes = tuple((args[0].shape if has_input else args[1])[-rank:])
    own = args[1:] if has_input else (args[0], *args[2:])
    found = _matrices(overload(name), isolate, sizes, _frozen(own or [grad.shape[-rank:]]))

    def reference(image: Tensor) -> Tensor:
        first = [image.new_zeros(1, 1, *sizes)] if has_input else [args[0], [1, 1, *sizes]]
        return overload(f"{name}_backward")(image, *first, *args[len(first) :])

    matrices = [matrix.T for matrix in found]
    _check(matrices, reference)
    return _mapped(grad, matrices)


for _names, _isolate in (
    ("avg_pool2d avg_pool3d", _for_average),
    ("_adaptive_avg_pool2d _adaptive_avg_pool3d", _for_size),
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", _for_size),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _for_size),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d", _for_size),
    ("reflection_pad1d reflection_pad2d reflection_pad3d", _for_padding),
    ("replication_pad1d replication_pad2d replication_pad3d", _for_padding),
):
    for _name in _names.split():
        operator(_name)(partial(_forward, _name, _isolate, int(_name[-2])))
        operator(f"{_name}_backward")(partial(_backward, _name, _isolate, int(_name[-2])))
