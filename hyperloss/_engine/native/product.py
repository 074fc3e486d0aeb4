"""The kernel's matrix product, for batches of small and medium matrices."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from hyperloss._engine.native import build


class _Matrices(ctypes.Structure):
    _fields_: ClassVar = [
        ("data", ctypes.c_void_p),
        *((stride, ctypes.c_int64) for stride in ("next", "row", "column")),
    ]


def is_available() -> bool:
    return isinstance(build.library(), ctypes.CDLL)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm` of ordinary float32 tensors on the CPU, with any strides. No autograd."""
    result = a.new_empty(*a.shape[:2], b.shape[2])
    sizes = (*a.shape, b.shape[2], torch.get_num_threads())
    library = build.library()
    assert isinstance(library, ctypes.CDLL)
    library.batched_product(
        _Matrices(a.data_ptr(), *a.stride()),
        _Matrices(b.data_ptr(), *b.stride()),
        ctypes.c_void_p(result.data_ptr()),
        *map(ctypes.c_int64, sizes),
    )
    return result


@cache
def bmm_operator() -> Callable[[Tensor, Tensor], Tensor]:
    """`bmm` as an operator of torch's, which a recorded graph can hold."""
    operator = torch.library.custom_op("hyperloss::bmm", bmm, mutates_args=())
    operator.register_fake(lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]))
    return operator
